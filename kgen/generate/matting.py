"""Cut an object out of an image, with a soft alpha edge and without its background's color.

A pixel near the mask's edge is modeled as `alpha * foreground + (1 - alpha) * background`, where
both colors are local means over the pixels that are certain.
"""

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from kgen.generate.mask_ops import compute_distance, get_padded_bounds

# Half the width of the uncertain band, as a fraction of the image's longer side. This is the
# segmenter's resolution.
BAND_FRACTION = 1 / 256
MIN_BAND_PIXELS = 2
# Where the two colors are closer than this, in 8-bit levels, alpha follows the mask instead.
MIN_COLOR_DISTANCE = 40
# The colors are trusted once their squared distance exceeds their variance by this factor.
TEXTURE_PENALTY = 20
ALPHA_NOISE = 0.1  # Texture makes an estimate within this of 0 or 1 meaningless.

type Array = NDArray[np.float32]


def _compute_local_statistics(pixels: Array, weight: Array, radius: int) -> tuple[Array, Array]:
    """Return the weighted mean color (H×W×3) and its variance (H×W) around each pixel."""
    moments = np.dstack([pixels, np.square(pixels).sum(-1)])
    sums, total_weight = moments * weight[..., None], weight
    for _ in range(2):
        sums, total_weight = (
            cv2.blur(array, (2 * radius + 1,) * 2).astype(np.float32, copy=False)
            for array in (sums, total_weight)
        )
    # Where no pixel has weight, the mean is the pixel's own color.
    means = (sums + 1e-4 * moments) / (total_weight[..., None] + 1e-4)
    return means[..., :3], (means[..., 3] - np.square(means[..., :3]).sum(-1)).clip(min=0)


def _estimate_matte(pixels: Array, region: NDArray[np.bool_], band: float) -> tuple[Array, Array]:
    """Return the foreground colors (H×W×3) and the alpha (H×W) of `region`."""
    outer_distance, inner_distance = compute_distance(region), compute_distance(~region)
    signed_distance = np.where(region, inner_distance - 0.5, 0.5 - outer_distance).clip(-band, band)
    # The blur removes the steps of the binary mask. -1 and 1 are certain.
    position = (1.1 * cv2.GaussianBlur(signed_distance / band, (0, 0), 0.7)).clip(-1, 1)
    # A part that is thinner than the band has no certain pixel, so its center counts a little.
    (foreground, foreground_variance), (background, background_variance) = (
        _compute_local_statistics(pixels, (sign * position).clip(0, 1) ** 4, round(band))
        for sign in (1, -1)
    )
    difference = foreground - background
    mask_alpha = (0.5 + position).clip(0, 1)
    mask_weight = MIN_COLOR_DISTANCE**2 + TEXTURE_PENALTY * (
        foreground_variance + background_variance
    )
    alpha = (((pixels - background) * difference).sum(-1) + mask_weight * mask_alpha) / (
        np.square(difference).sum(-1) + mask_weight
    )
    alpha = ((alpha - ALPHA_NOISE) / (1 - 2 * ALPHA_NOISE)).clip(
        (2 * position - 1).clip(0, 1), (2 * position + 2).clip(0, 1)
    )
    return foreground + alpha[..., None] ** 2 * (pixels - foreground), alpha


def create_cutout(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Return the masked part of an RGB or RGBA `image`. Transparent pixels keep no color."""
    band = max(MIN_BAND_PIXELS, BAND_FRACTION * max(image.size))
    cutout = Image.new("RGBA", image.size)
    if not (bounds := get_padded_bounds(mask, 3 * band)):
        return cutout
    crop = image.crop(bounds)
    pixels = np.asarray(crop.convert("RGB"), np.float32)
    colors, alpha = _estimate_matte(pixels, np.asarray(mask.crop(bounds)) > 127, band)
    alpha_channel = Image.fromarray((255 * alpha).round().astype(np.uint8))
    if crop.mode == "RGBA":
        alpha_channel = ImageChops.multiply(alpha_channel, crop.getchannel("A"))
    levels = np.dstack([colors.round().clip(0, 255).astype(np.uint8), np.asarray(alpha_channel)])
    cutout.paste(Image.fromarray(levels * (levels[..., 3:] > 0)), bounds)
    return cutout
