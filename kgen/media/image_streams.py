"""Detects and splits files and streams that contain multiple images."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from PIL import ExifTags, Image, ImageFile, ImageSequence, TiffImagePlugin

# Matches the end marker of a PNG or JPEG that is followed by the signature of another.
_IMAGE_BOUNDARY = re.compile(rb"(IEND\xaeB`\x82|\xff\xd9)(?=\x89PNG\r\n|\xff\xd8\xff)")
_CONCATENABLE_FORMATS = "PNG", "JPEG", "WEBP", "BMP", "PPM"
_IMAGE_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|RIFF....WE|BM|P[56]", re.DOTALL)


def has_multiple_frames(image: ImageFile.ImageFile) -> bool:
    """Return whether `image` is animated or multipage, ignoring previews, gain and depth maps."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        subfile_types = (
            image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) for _ in ImageSequence.Iterator(image)
        )
        page_count = sum(
            not subfile_type & 1 for subfile_type in subfile_types
        )  # the lowest bit marks a reduced copy
        image.seek(0)
        return page_count > 1
    # MPO and HEIF designate one of their images as the primary image.
    return image.format not in ("MPO", "HEIF") and getattr(image, "is_animated", False)


def read_trailing_bytes(image: ImageFile.ImageFile, max_bytes: int) -> bytes:
    """Return the bytes after the end of `image`, for formats that programs concatenate."""
    if image.format not in _CONCATENABLE_FORMATS or "mp" in image.info:
        return b""  # "mp" lists a JPEG's embedded images, such as a phone's gain map
    assert image.fp
    size = image.fp.seek(0, io.SEEK_END)
    image.fp.seek(0)
    image_bytes = image.fp.read(min(size, max_bytes))
    match image.format:
        case "WEBP":
            end = int.from_bytes(image_bytes[4:8], "little") + 8
        case "BMP":
            end = int.from_bytes(image_bytes[2:6], "little")
        case "PPM":
            end = image.tile[0].offset + image.width * image.height * len(image.getbands())
        case _:
            end = boundary.end() if (boundary := _IMAGE_BOUNDARY.search(image_bytes)) else size
    return image_bytes[end or size :]  # some writers leave a BMP's size at 0


def split_image_stream(head: bytes, stream: IO[bytes], max_bytes: int) -> Iterator[bytes]:
    """Yield each image's bytes once the next starts. Stop reading at data that is not an image."""
    while _IMAGE_SIGNATURE.match(head) and len(head) <= max_bytes:
        trailing = b""
        with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            trailing = read_trailing_bytes(
                Image.open(io.BytesIO(head), formats=_CONCATENABLE_FORMATS), max_bytes
            )
        if _IMAGE_SIGNATURE.match(trailing):
            yield head[: -len(trailing)]
            head = trailing
        elif chunk := stream.read(len(head) // 2 + 1):
            head += chunk
        else:
            break
    yield head
