"""Converts user-drawn masks to grayscale images in which white marks the area to inpaint."""

from pathlib import Path

from PIL import Image, ImageChops, ImageFilter, ImageOps, ImageStat

from kgen.errors import InputError

COLOR_TOLERANCE = 64  # The maximum deviation from the mask's color, in 8-bit levels.
JPEG_NOISE_LEVELS = 8  # JPEG artifacts deviate from black or white by up to this many levels.


def _threshold_by_peak(gray: Image.Image, fraction: float) -> Image.Image:
    """Return a mask that is white where `gray` is at least `fraction` of its maximum."""
    threshold = max(1, fraction * ImageStat.Stat(gray).extrema[0][1])
    return gray.point(lambda level: 255 * (level >= threshold))


def _exceeds_color_tolerance(difference: Image.Image) -> bool:
    return any(maximum >= COLOR_TOLERANCE for _, maximum in ImageStat.Stat(difference).extrema)


def _extract_color_intensity(image: Image.Image) -> Image.Image | None:
    """Return the intensity of the image's single color, or None unless it is one color on black."""
    red, green, blue = image.split()
    strokes = _threshold_by_peak(ImageChops.lighter(ImageChops.lighter(red, green), blue), 0.8)
    color = ImageStat.Stat(image, strokes).median if strokes.getbbox() else [0]
    if (
        max(color) - min(color) <= JPEG_NOISE_LEVELS
    ):  # Gray is a partial weight, so it is not normalized.
        residual = ImageChops.difference(image, green.convert("RGB"))
        return None if _exceeds_color_tolerance(residual) else image.convert("L")
    gain = 255 / sum(level**2 for level in color)
    intensity = image.convert("L", (*(level * gain for level in color), 0))
    residual = ImageChops.difference(image, ImageOps.colorize(intensity, "black", tuple(color)))
    # JPEG's chroma subsampling shifts the color of pixels along each edge.
    if _exceeds_color_tolerance(residual.filter(ImageFilter.BoxBlur(2))) or not any(
        intensity.histogram()[:JPEG_NOISE_LEVELS]
    ):
        return None
    return intensity


def _has_white_strokes(layer: Image.Image) -> bool:
    histogram = layer.convert("L").histogram(_threshold_by_peak(layer.getchannel("A"), 0.5))
    return not any(histogram) or (
        any(histogram[224:]) and sum(histogram[32:224]) <= sum(histogram) / 2
    )


def convert_to_mask(image: Image.Image, path: Path, may_have_labels: bool = True) -> Image.Image:
    """Convert an RGB or RGBA `image` to mode L, compositing white strokes on black.

    Set `may_have_labels` to False for a lossy video, in which level 1 is noise and not a label.
    """
    if image.mode == "RGBA":
        # For other RGBA images, tools disagree on whether opaque or transparent pixels are masked.
        if not _has_white_strokes(image):
            raise InputError(
                f"the mask {path} has transparency, so it is ambiguous; draw it in white on "
                "black, or erase from the image itself and give no --mask"
            )
        image = ImageChops.multiply(image.convert("RGB"), image.getchannel("A").convert("RGB"))
    gray = _extract_color_intensity(image)
    if gray is None:
        raise InputError(f"the mask {path} is in color; draw it in white, or one color, on black")
    if may_have_labels and not any(gray.histogram()[2:]):  # A segmentation map of 0 and 1.
        return _threshold_by_peak(gray, 1)
    return gray.point(
        lambda level: (
            0 if level < JPEG_NOISE_LEVELS else 255 if level > 255 - JPEG_NOISE_LEVELS else level
        )
    )
