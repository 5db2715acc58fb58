"""Writes images with EXIF, XMP and IPTC metadata, and searches file bytes for that metadata."""

import base64
import io
import re
import struct
import zlib
from contextlib import suppress

from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from pillow_heif import register_heif_opener

USER_NAME = "mnowak"
# This EXIF rational's numerator is unlikely to occur in unrelated bytes.
GPS_SECONDS = 47_123_457
GPS_MARKERS = struct.pack("<I", GPS_SECONDS), struct.pack(">I", GPS_SECONDS), b"GPSLatitude"

_XMP = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description exif:GPSLatitude="52,13.7N" '
    f'dc:creator="{USER_NAME}"/></x:xmpmeta>'
).encode()
_IPTC = (
    b"Photoshop 3.0\x008BIM\x04\x04\0\0\0\0\0\x0c\x1c\x02\x50\0\x07" + b"%-7s" % USER_NAME.encode()
)


def _build_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.Base.Artist] = USER_NAME
    exif[ExifTags.Base.XPAuthor] = USER_NAME.encode("utf-16-le")
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (52, 13, GPS_SECONDS)}
    return exif.tobytes()


def build_color_profile():
    """Return sRGB with red and blue exchanged, so that losing the profile changes the pixels."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")


def save_tagged_image(image, path, orientation=1, **options):
    """Save `image` with USER_NAME and a GPS position in every field that its format has."""
    register_heif_opener()
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", USER_NAME)
    text.add_text("Source", str(path.absolute()), zip=True)
    text.add_itxt("XML:com.adobe.xmp", _XMP.decode(), zip=True)
    tags = {"exif": _build_exif(orientation), "xmp": _XMP, "pnginfo": text}
    tags |= {"comment": USER_NAME.encode(), "id_section": USER_NAME.encode()}
    image.save(path, **tags | options)
    content = path.read_bytes()
    # The trailing bytes simulate the video embedded in a motion photo.
    if path.suffix == ".jpg":
        iptc = b"\xff\xed" + (len(_IPTC) + 2).to_bytes(2) + _IPTC
        path.write_bytes(content[:2] + iptc + content[2:] + b"\0\0\0\x18ftypmp42" + _XMP)
    elif path.suffix == ".ppm":
        path.write_bytes(content.replace(b"\n", f"\n# by {USER_NAME}\n".encode(), 1))
    return path


def _iterate_layers(content):
    """Yield `content`, and what each data URL and compressed PNG chunk in it decodes to."""
    yield content
    for match in re.finditer(rb"base64,([A-Za-z0-9+/]+=*)", content):
        with suppress(ValueError):
            yield from _iterate_layers(base64.b64decode(match[1]))
    for match in re.finditer(
        rb"(?s)(?:zTXt|iTXt|iCCP)[^\0]*\0.{0,40}?(?=\x78[\x01\x5e\x9c\xda])", content
    ):
        with suppress(zlib.error):
            yield zlib.decompressobj().decompress(content[match.end() :])
    with suppress(OSError), Image.open(io.BytesIO(content)) as image:
        if image.getexif().get_ifd(ExifTags.IFD.GPSInfo):
            yield b"GPSLatitude"


def find_markers(content, *texts):
    """Return those of USER_NAME, `texts` and the GPS markers that occur in `content`."""
    encodings = "utf-8", "utf-16-le", "utf-16-be"
    markers = {text.encode(encoding) for text in (USER_NAME, *texts) for encoding in encodings}
    layers = list(_iterate_layers(content))
    return {
        marker for marker in {*markers, *GPS_MARKERS} if any(marker in layer for layer in layers)
    }
