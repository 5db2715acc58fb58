"""No-reference image quality metrics on 8-bit pixel values (0 to 255). Does not import torch.

All metrics except blockiness are computed at the training resolution, because a defect that
downscaling removes does not affect training.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MAX_WORKING_SIZE = 1024  # of the longer side, in pixels
EDGE_RADIUS = 6  # pixels to either side of an edge
NOISE_TILE_SIZE = 16
JPEG_BLOCK_SIZE = 8
QUALITY_METRICS = "contrast", "glare", "blocks", "blur", "noise"

type GrayImage = NDArray[np.float32]


def _compute_top_mean(values: GrayImage, fraction: float) -> float:
    """Return the mean of the largest `fraction` of `values`."""
    count = max(1, round(values.size * fraction))
    return float(np.partition(values, -count, axis=None)[-count:].mean())


def _compute_shifted_difference(gray: GrayImage, offset_y: int, offset_x: int) -> GrayImage:
    height, width = gray.shape
    left, right = max(-offset_x, 0), max(offset_x, 0)
    return np.abs(
        gray[offset_y:, right : width - left] - gray[: height - offset_y, left : width - right]
    )


def _measure_edge_width(gray: GrayImage) -> float:
    """Return the width in pixels of the sharpest edges, maximized over four directions.

    This detects motion blur and ignores an out-of-focus background.
    """
    widths = []
    for offset_y, offset_x in (0, 1), (1, 0), (1, 1), (1, -1):
        edge_height = _compute_top_mean(
            _compute_shifted_difference(
                gray, 2 * EDGE_RADIUS * offset_y, 2 * EDGE_RADIUS * offset_x
            ),
            0.001,
        )
        slope = _compute_top_mean(_compute_shifted_difference(gray, offset_y, offset_x), 0.001)
        widths.append(edge_height / max(slope, 1))
    return max(widths)


def _estimate_noise_std(pixels: NDArray[np.uint8]) -> float:
    """Estimate the noise's standard deviation in the flattest tiles (Immerkær 1996)."""
    green = pixels[..., 1].astype(np.float32)
    residual = np.diff(np.diff(green, 2, axis=0), 2, axis=1) / 6
    rows, columns = (length // NOISE_TILE_SIZE for length in residual.shape)

    def average_tiles(values: GrayImage) -> GrayImage:
        return (
            values[: rows * NOISE_TILE_SIZE, : columns * NOISE_TILE_SIZE]
            .reshape(rows, NOISE_TILE_SIZE, columns, NOISE_TILE_SIZE)
            .mean((1, 3))
        )

    return float(np.sqrt(np.quantile(average_tiles(residual * residual), 0.05)))


def _measure_grid_ratio(image: Image.Image) -> float:
    """Return the ratio of pixel differences on the JPEG block grid to those off the grid."""
    left, top = (max(0, length - MAX_WORKING_SIZE) // 2 for length in image.size)
    center_crop = image.crop((left, top, image.width - left, image.height - top))
    gray = np.asarray(center_crop.convert("L"), np.float32)
    ratios = []
    for oriented_image in gray, gray.T:
        # Clamp the differences to limit the influence of real edges.
        differences = np.minimum(_compute_shifted_difference(oriented_image, 0, 1), 24).mean(0)
        phase_means = [
            differences[phase::JPEG_BLOCK_SIZE].mean() for phase in range(JPEG_BLOCK_SIZE)
        ]
        ratios.append((max(phase_means) + 1.5) / (np.median(phase_means) + 1.5))
    return float(np.mean(ratios))


def _measure_overexposure(pixels: NDArray[np.uint8]) -> float:
    """Return the fraction of pixels that are overexposed.

    A white background or a flat, saturated color is excluded: only overexposure leaves many other
    pixels with one channel clipped while another still varies.
    """
    red, green, blue = np.moveaxis(pixels[::2, ::2], 2, 0)
    min_channel = np.minimum(np.minimum(red, green), blue).astype(np.float32)
    clipped_mask = np.maximum(np.maximum(red, green), blue) >= 250
    is_nonwhite = min_channel < 240
    partially_clipped = (clipped_mask & is_nonwhite)[:, 1:] & (
        _compute_shifted_difference(min_channel, 0, 1) >= 3
    )
    return float(min(clipped_mask.mean(), 3 * partially_clipped.sum() / (is_nonwhite.sum() + 1)))


def _resize_to_working_size(image: Image.Image) -> Image.Image:
    scale = min(1, MAX_WORKING_SIZE / max(image.size))
    width, height = (max(2 * NOISE_TILE_SIZE, round(length * scale)) for length in image.size)
    return image.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=2)


def measure_blockiness(image: Image.Image) -> float:
    return _measure_grid_ratio(
        image if min(image.size) >= 2 * NOISE_TILE_SIZE else _resize_to_working_size(image)
    )


def measure_quality(image: Image.Image) -> dict[str, float]:
    """Return the quality metrics of a full-resolution RGB `image`, keyed by check name."""
    resized_image = _resize_to_working_size(image)
    pixels = np.asarray(resized_image)
    gray = np.asarray(resized_image.convert("L"), np.float32)
    darkest, lightest = np.quantile(gray[::2, ::2], (0.001, 0.999))
    return {
        "contrast": float(lightest - darkest),
        "glare": _measure_overexposure(pixels),
        "blocks": measure_blockiness(image),
        "blur": _measure_edge_width(gray),
        "noise": _estimate_noise_std(pixels),
    }
