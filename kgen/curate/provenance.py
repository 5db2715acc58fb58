"""Decides which of two duplicates was derived from the other. No torch."""

import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kgen.curate.metadata import iterate_webp_chunks
from kgen.curate.quality_metrics import measure_blockiness
from kgen.media.images import flatten_alpha, open_image, read_image

MIN_IMAGING_CORRELATION = 0.25  # originals score below 0.15, and most upscaled images above 0.5
MAX_SPECTRUM_ROWS = 256
MAX_REENCODING_ERROR = 0.5  # as a fraction of the difference between the two images
MIN_BLOCKINESS_DIFFERENCE = 0.05
CROP_SIZE = 1024  # a multiple of JPEG's block size


def is_lossless(path: Path) -> bool:
    """Return whether the file stores full-color pixels exactly."""
    with open_image(path) as image:
        if image.format == "WEBP":
            return any(kind == b"VP8L" for kind, _ in iterate_webp_chunks(path.read_bytes()))
        is_quantized = image.mode == "P" or "jpeg" in str(image.info.get("compression"))
        return image.format in ("PNG", "TIFF", "BMP", "PPM", "TGA") and not is_quantized


def _measure_imaging(luma: Image.Image, source_width: int) -> float:
    """Return the correlation of the DCT coefficients on either side of index `source_width`.

    Interpolation leaves a mirrored copy of the source's spectrum above its Nyquist frequency
    (spectral imaging), whatever the kernel. Real detail at those frequencies is uncorrelated.
    """
    width = luma.width
    band = min(width - source_width - 1, source_width // 4)
    if band < 3:
        return 0
    row_count = max(1, min(luma.height // 4, MAX_SPECTRUM_ROWS))
    rows = np.asarray(luma.convert("F").resize((width, row_count), Image.Resampling.BOX))
    spectrum = np.fft.rfft(np.hstack([rows, rows[:, ::-1]]))[:, :width]
    dct = (spectrum * np.exp(-0.5j * np.pi * np.arange(width) / width)).real
    offsets = np.arange(band // 3, band)
    above, below = dct[:, source_width + offsets], dct[:, source_width - offsets]
    return float(-(above * below).sum() / (np.linalg.norm(above) * np.linalg.norm(below) + 1e-6))


def is_upscaled(image: Image.Image, source_size: tuple[int, int]) -> bool:
    luma = image.convert("L")
    horizontal = _measure_imaging(luma, source_size[0])
    vertical = _measure_imaging(luma.transpose(Image.Transpose.TRANSPOSE), source_size[1])
    return (horizontal + vertical) / 2 > MIN_IMAGING_CORRELATION


def _to_luma(image: Image.Image) -> NDArray[np.float32]:
    return np.asarray(image.convert("L"), np.float32)


def _measure_reencoding_error(path: Path, image: Image.Image, source: Image.Image) -> float:
    """Return how far `image` is from `source` encoded with the quantization tables of `path`."""
    with open_image(path) as opened_image:
        tables = getattr(opened_image, "quantization", None)
    if not tables:
        return np.inf
    source.save(buffer := io.BytesIO(), "JPEG", qtables=list(tables.values()), subsampling=0)
    return float(np.abs(_to_luma(Image.open(buffer)) - _to_luma(image)).mean())


def _is_grayscale(image: Image.Image) -> bool:
    return bool(np.ptp(np.asarray(image.reduce(4)), axis=2).max() <= 2)


def is_derived(path: Path, source_path: Path) -> bool:
    """Return whether the image at `path` is an upscaled, recompressed or grayscale copy.

    False also means that there is no evidence either way.
    """
    image, source = flatten_alpha(read_image(path)), flatten_alpha(read_image(source_path))
    if image.size != source.size:
        return is_upscaled(image, source.size)
    if _is_grayscale(image) != _is_grayscale(source):
        return _is_grayscale(image)
    blockiness_difference = measure_blockiness(image) - measure_blockiness(source)
    left, top = (max(0, length - CROP_SIZE) // 32 * 16 for length in image.size)
    box = left, top, min(image.width, left + CROP_SIZE), min(image.height, top + CROP_SIZE)
    image, source = image.crop(box), source.crop(box)
    difference = float(np.abs(_to_luma(image) - _to_luma(source)).mean())
    if not difference:  # a decoded JPEG that was saved losslessly
        return is_lossless(path) and not is_lossless(source_path)
    forward_error = _measure_reencoding_error(path, image, source)
    backward_error = _measure_reencoding_error(source_path, source, image)
    if min(forward_error, backward_error) < MAX_REENCODING_ERROR * difference:
        return forward_error < backward_error
    return blockiness_difference > MIN_BLOCKINESS_DIFFERENCE
