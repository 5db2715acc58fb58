"""Reads input images as 8-bit sRGB, with their EXIF orientation applied."""

import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from PIL import Image, ImageChops, ImageCms, ImageFile, ImageOps, PngImagePlugin

from kgen.core.types import MAX_IMAGE_PIXELS, Size, parse_path
from kgen.errors import InputError
from kgen.media.embedded_text import build_image_info
from kgen.media.image_streams import has_multiple_frames, read_trailing_bytes
from kgen.media.masks import convert_to_mask
from kgen.recipes.yaml_loader import STANDARD_STREAM, read_bytes

BACKGROUND_COLOR = 255, 255, 255  # Transparent pixels are composited on this for model input.
IMAGE_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".webp", ".avif", ".heic", ".heif", ".tif", ".tiff", ".bmp", ".ppm",
    ".pgm", ".tga", ".jp2", ".jfif",
)  # fmt: skip
MAX_PIPED_BYTES = 1_000_000_000
MAX_TEXT_BYTES = 64_000_000  # The limit on a PNG's decompressed text chunks.
# Some tools' workflow metadata exceeds Pillow's default limit of 1 MB per chunk.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = MAX_TEXT_BYTES

# An allowlist, because Pillow would pass PostScript to an external interpreter.
_FORMATS = "PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "TGA", "JPEG2000", "HEIF"
# The exceptions that Pillow's decoders raise for corrupt files.
_DECODE_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    RuntimeError,
    LookupError,
    TypeError,
    struct.error,
)


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a key that sorts `2.png` before `10.png`."""
    tokens = re.split(r"([0-9]+)", name.casefold())
    return [int(token) if n % 2 else token for n, token in enumerate(tokens)]


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppress Pillow's warnings about large images and malformed camera EXIF."""
    with warnings.catch_warnings(action="ignore"):
        yield


def _create_read_error(path: Path, error: Exception, default_message: str) -> InputError:
    if "MAX_TEXT" in str(error):  # Pillow raises a plain ValueError, which names its setting
        return InputError(f"the text in {path} is past the limit of {MAX_TEXT_BYTES / 1e6:g} MB")
    return InputError(default_message)


def _is_image(content: bytes) -> bool:
    with suppress(Image.DecompressionBombError, *_DECODE_ERRORS):
        return bool(content and Image.open(io.BytesIO(content), formats=_FORMATS))
    return False


@cache
def _register_heif() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()


@_suppress_warnings()
def open_image(path: Path, require_single: bool = False) -> ImageFile.ImageFile:
    """Decode only the header. Reject multiple images if `require_single` is set or for stdin."""
    _register_heif()
    is_piped = path == STANDARD_STREAM
    source = io.BytesIO(read_bytes(path, MAX_PIPED_BYTES)) if is_piped else parse_path(path)
    try:
        image = Image.open(source, formats=_FORMATS)
        has_multiple_images = (require_single or is_piped) and (
            has_multiple_frames(image) or _is_image(read_trailing_bytes(image, MAX_PIPED_BYTES))
        )
    except Image.UnidentifiedImageError:
        raise InputError(f"{path} is not a supported image; save it as PNG or JPEG") from None
    except Image.DecompressionBombError:
        raise InputError(
            f"{path} is past the limit of {MAX_IMAGE_PIXELS / 1e6:g} megapixels"
        ) from None
    except _DECODE_ERRORS as error:
        cause = getattr(error, "strerror", None) or error
        raise _create_read_error(path, error, f"cannot read {path}: {cause}") from None
    Size(*image.size).check_limits(MAX_IMAGE_PIXELS)
    if has_multiple_images:
        raise InputError(
            f"{path} holds more than one image; split them, as with `ffmpeg -i FILE "
            "%04d.png`, and give one at a time or list them for `kgen batch`; for a video, use "
            "`kgen vid2vid`"
        )
    return image


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Convert `image` to an 8-bit mode without alpha, to which an ICC profile can apply."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white
        gain = 255 / (1 if image.mode == "F" else 65_535)
        image = image.convert("I" if gain < 1 else "F").convert("F")
        return image.point(lambda level: level * gain + 0.5).convert("L")
    if image.mode in ("1", "LA"):
        return image.convert("L")
    if image.mode in ("CMYK", "L", "LAB", "RGB"):
        return image
    return image.convert("RGBA").convert("RGB")


def _convert_to_srgb(image: Image.Image, icc_profile: bytes) -> Image.Image:
    profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
    space = profile.profile.xcolor_space.strip().upper().replace("GRAY", "L")
    if space != image.mode:  # Editors leave a stale profile on conversion, which viewers ignore.
        return image
    srgb = ImageCms.createProfile("sRGB")
    return ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image


def read_image(path: Path, apply_profile: bool = True, keep_16_bit: bool = False) -> Image.Image:
    """Return an RGB image, or RGBA if any pixel is transparent.

    Set `apply_profile` to False for masks and depth maps, whose values are not colors. With
    `keep_16_bit`, a 16-bit grayscale file is returned in mode I;16.
    """
    with open_image(path, require_single=True) as opened_image:
        if keep_16_bit and opened_image.mode.startswith("I"):
            return _decode_upright(opened_image, path).convert("I").convert("I;16")
        return _decode_image(opened_image, path, apply_profile)


def read_draft_image(path: Path, min_side: int) -> tuple[Image.Image, Size]:
    """Return the image and its full size. A JPEG is decoded downscaled, to at least `min_side`."""
    with open_image(path, require_single=True) as opened_image:
        full_size = opened_image.size
        if opened_image.format in ("JPEG", "MPO"):
            opened_image.draft(None, (min_side, min_side))
        draft_size, image = opened_image.size, _decode_image(opened_image, path, apply_profile=True)
    return image, Size(*(full_size if image.size == draft_size else reversed(full_size)))


@_suppress_warnings()
def _decode_upright(opened: ImageFile.ImageFile, path: Path) -> Image.Image:
    try:
        return ImageOps.exif_transpose(opened)
    except _DECODE_ERRORS as error:
        raise _create_read_error(
            path, error, f"{path} is damaged ({error}); save it again"
        ) from None


@_suppress_warnings()
def _decode_image(opened: ImageFile.ImageFile, path: Path, apply_profile: bool) -> Image.Image:
    image = _decode_upright(opened, path)
    profile = image.info.get("icc_profile")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = _convert_to_8_bit(image)
    if profile and apply_profile:
        try:
            image = _convert_to_srgb(image, profile)
        except (ImageCms.PyCMSError, OSError):
            raise InputError(
                f"the color profile in {path} is damaged; save it again as sRGB"
            ) from None
    image = image.convert("RGB")
    if alpha and alpha.getextrema()[0] != 255:
        image.putalpha(alpha)
    image.info = build_image_info(opened)
    return image


def get_transparency_mask(image: Image.Image) -> Image.Image:
    """Return the inverted alpha channel: white where `image` is transparent."""
    return (
        ImageChops.invert(image.getchannel("A"))
        if image.mode == "RGBA"
        else Image.new("L", image.size)
    )


def flatten_alpha(
    image: Image.Image, color: tuple[int, int, int] = BACKGROUND_COLOR
) -> Image.Image:
    """Return `image` as 8-bit RGB, composited on `color` if it has an alpha channel."""
    if image.mode != "RGBA":
        return image if image.mode == "RGB" else _convert_to_8_bit(image).convert("RGB")
    background = Image.new("RGB", image.size, color)
    background.paste(image, mask=image)
    return background


def resize_and_center_crop(image: Image.Image, size: Size) -> Image.Image:
    """Scale `image` to cover `size`, and crop it at the center."""
    return image if image.size == size else ImageOps.fit(image, size, Image.Resampling.LANCZOS)


def read_mask(path: Path) -> Image.Image:
    return convert_to_mask(read_image(path, apply_profile=False), path)
