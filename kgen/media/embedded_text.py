"""The texts in which an image file records how it was generated."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import ExifTags, Image, PngImagePlugin

_INFO_KEY = "embedded_text"


class EmbeddedText(NamedTuple):
    metadata: str = ""  # kgen's JSON.
    # Candidates for the `parameters` text of AUTOMATIC1111's web UI.
    parameter_texts: tuple[str, ...] = ()


def read_metadata_text(image: Image.Image) -> str:
    """Return the field of an opened image file in which kgen writes its metadata."""
    if image.format == "GIF":
        return image.info.get("comment", b"").decode(errors="replace")
    if image.format == "PNG":
        return image.info.get("kgen", "")
    return image.getexif().get(ExifTags.Base.ImageDescription, "")


def iter_parameter_texts(image: Image.Image) -> Iterator[str]:
    # A damaged image has no further text to read.
    with suppress(OSError, SyntaxError, ValueError):
        yield image.info.get("parameters", "")
        if isinstance(image, PngImagePlugin.PngImageFile):
            # This chunk may follow the pixel data.
            yield image.text.get("parameters", "")
        comment = image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)
        if isinstance(comment, str):
            yield comment.removeprefix("ASCII").strip("\0")
        elif isinstance(comment, bytes):
            # EXIF does not specify the byte order of UNICODE comments, and tools differ.
            encodings = ("utf-16-be", "utf-16-le") if comment.startswith(b"UNICODE") else ("utf-8",)
            yield from (
                comment[8:].decode(encoding, "replace").strip("\0\ufeff") for encoding in encodings
            )


def build_image_info(opened_image: Image.Image) -> dict[Any, Any]:
    """Return the `info` for a decoded copy of `opened_image`, which `get_embedded_text` reads.

    A pipe cannot be opened again, so the texts stay with the pixels.
    """
    text = EmbeddedText(
        read_metadata_text(opened_image), tuple(filter(None, iter_parameter_texts(opened_image)))
    )
    return {_INFO_KEY: text} if any(text) else {}


def get_embedded_text(decoded_image: Image.Image) -> EmbeddedText:
    return decoded_image.info.get(_INFO_KEY, EmbeddedText())
