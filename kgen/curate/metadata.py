"""Removes EXIF, XMP, IPTC, comments and trailing data from image files. No torch.

Each container is rebuilt from an allowlist of the parts that decoding needs, so the compressed
pixels, the color profile and the orientation stay as they are.
"""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import ExifTags, Image

from kgen.errors import InputError
from kgen.media.images import open_image

_EXIF_PREFIX = b"Exif\0\0"

_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # not a stuffed byte, a restart or SOI
_JPEG_APPLICATION_SEGMENTS = {0xE0: b"JFIF\0", 0xE2: b"ICC_PROFILE\0", 0xEE: b"Adobe"}
_PNG_CHUNKS = (
    b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP",
    b"mDCV", b"cLLI", b"sBIT", b"bKGD", b"pHYs",
)  # fmt: skip
_WEBP_CHUNKS = b"VP8X", b"ICCP", b"ALPH", b"VP8 ", b"VP8L", b"ANIM", b"ANMF"
_WEBP_EXIF_FLAG, _WEBP_XMP_FLAG = 0x08, 0x04
# Image structure, strips, tiles, sample formats, JPEG tables, colorimetry and the ICC profile.
_TIFF_TAGS = {
    254, 256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 280, 281, 282, 283, 284, 292, 293,
    296, 301, 317, 318, 319, 320, 322, 323, 324, 325, 332, 338, 339, 340, 341, 347, 529, 530, 531,
    532, 34675,
}  # fmt: skip
_TIFF_DATA_TAGS = (273, 279), (324, 325)  # the offsets and byte counts of strips, and of tiles
_TIFF_TYPE_FORMATS = {
    1: "B", 2: "B", 3: "H", 4: "I", 5: "2I", 6: "b", 7: "B", 8: "h", 9: "i", 10: "2i", 11: "f",
    12: "d", 16: "Q",
}  # fmt: skip
_HEIF_METADATA_ITEMS = b"Exif", b"mime", b"uri ", b"iptc"


def _encode_orientation(orientation: int) -> bytes:
    """Return EXIF data, from the TIFF header on, whose only tag is `orientation`."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes().removeprefix(_EXIF_PREFIX)


def _strip_jpeg(content: bytes, orientation: int) -> bytes:
    """Strip metadata segments and the data after EOI, where phones append GPS-tagged media."""
    segments = []
    offset = 2
    in_scan = False
    while match := _JPEG_MARKER.search(content, offset):
        start, marker = match.start(), match[0][1]
        if in_scan:
            segments.append(content[offset:start])
        if marker == 0xD9:
            break
        offset = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        in_scan = marker == 0xDA
        is_metadata = 0xE0 <= marker <= 0xEF or marker == 0xFE
        signature = _JPEG_APPLICATION_SEGMENTS.get(marker)
        if not is_metadata or (signature and content.startswith(signature, start + 4)):
            segments.append(content[start:offset])
    else:
        segments.append(content[offset:] if in_scan else b"")
    if orientation != 1:
        exif = _EXIF_PREFIX + _encode_orientation(orientation)
        index = int(segments[0].startswith(b"\xff\xe0"))  # JFIF must come first
        segments.insert(index, b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif)
    return b"".join([b"\xff\xd8", *segments, b"\xff\xd9"])


def _encode_png_chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def _strip_png(content: bytes, orientation: int) -> bytes:
    chunks = [content[:8]]
    offset = 8
    kind = b""
    while kind != b"IEND" and offset + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, offset)
        end = offset + 12 + length
        if kind == b"iCCP":  # some writers name the profile after its file
            profile = content[offset + 8 : end - 4].partition(b"\0")[2]
            chunks.append(_encode_png_chunk(kind, b"ICC Profile\0" + profile))
        elif kind in _PNG_CHUNKS:
            chunks.append(content[offset:end])
        offset = end
    if orientation != 1:
        chunks.insert(2, _encode_png_chunk(b"eXIf", _encode_orientation(orientation)))
    return b"".join(chunks)


def iterate_webp_chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset, end = 12, min(len(content), 8 + int.from_bytes(content[4:8], "little"))
    while offset + 8 <= end:
        kind, length = struct.unpack_from("<4sI", content, offset)
        yield kind, content[offset + 8 : offset + 8 + length]
        offset += 8 + length + length % 2


def _strip_webp(content: bytes, orientation: int) -> bytes:
    chunks = [chunk for chunk in iterate_webp_chunks(content) if chunk[0] in _WEBP_CHUNKS]
    if chunks[0][0] == b"VP8X":
        header = bytearray(chunks[0][1])
        header[0] &= ~(_WEBP_EXIF_FLAG | _WEBP_XMP_FLAG)
        if orientation != 1:
            header[0] |= _WEBP_EXIF_FLAG
            chunks.append((b"EXIF", _encode_orientation(orientation)))
        chunks[0] = b"VP8X", bytes(header)
    body = b"".join(
        struct.pack("<4sI", kind, len(data)) + data + bytes(len(data) % 2) for kind, data in chunks
    )
    return struct.pack("<4sI4s", b"RIFF", len(body) + 4, b"WEBP") + body


def _strip_tiff(content: bytes, _orientation: int) -> bytes:
    """Copy the first IFD's allowed entries and data to the same offsets of a zeroed buffer."""
    byte_order = "<" if content.startswith(b"II") else ">"
    is_big_tiff = struct.unpack_from(f"{byte_order}H", content, 2)[0] == 43
    pointer = struct.Struct(byte_order + ("Q" if is_big_tiff else "I"))
    counter = struct.Struct(byte_order + ("Q" if is_big_tiff else "H"))
    entry_size = 4 + 2 * pointer.size
    (ifd_offset,) = pointer.unpack_from(content, pointer.size)
    (entry_count,) = counter.unpack_from(content, ifd_offset)
    entries = []
    values = {}
    ranges = [(0, 2 * pointer.size)]
    for index in range(entry_count):
        offset = ifd_offset + counter.size + index * entry_size
        tag, value_type = struct.unpack_from(f"{byte_order}HH", content, offset)
        if tag not in _TIFF_TAGS:
            continue
        entries.append(content[offset : offset + entry_size])
        value = struct.Struct(byte_order + _TIFF_TYPE_FORMATS[value_type])
        length = pointer.unpack_from(content, offset + 4)[0] * value.size
        start = offset + 4 + pointer.size
        if length > pointer.size:
            (start,) = pointer.unpack_from(content, start)
            ranges.append((start, length))
        values[tag] = [item[0] for item in value.iter_unpack(content[start : start + length])]
    for offsets_tag, lengths_tag in _TIFF_DATA_TAGS:
        ranges += zip(values.get(offsets_tag, ()), values.get(lengths_tag, ()), strict=True)
    stripped_bytes = bytearray(len(content))
    for start, length in ranges:
        stripped_bytes[start : start + length] = content[start : start + length]
    ifd = counter.pack(len(entries)) + b"".join(entries) + pointer.pack(0)
    stripped_bytes[ifd_offset : ifd_offset + len(ifd)] = ifd
    return bytes(stripped_bytes)


def _iterate_boxes(content: bytes, start: int, end: int) -> Iterator[tuple[bytes, int, int, int]]:
    """Yield the type, start, payload start and end of each ISO base media file format box."""
    while start + 8 <= end:
        size, kind = struct.unpack_from(">I4s", content, start)
        payload = start + 8
        if size == 1:
            size, payload = int.from_bytes(content[payload : payload + 8]), payload + 8
        box_end = min(end, max(payload, start + size)) if size else end
        yield kind, start, payload, box_end
        start = box_end


def _iterate_item_extents(iloc: bytes, idat_offset: int) -> Iterator[tuple[int, int, int]]:
    """Yield the item ID, file offset and length of each extent (ISO/IEC 14496-12, 8.11.3)."""
    stream = io.BytesIO(iloc)

    def read_integer(size: int) -> int:
        if len(data := stream.read(size)) < size:
            raise ValueError("the iloc box is truncated")
        return int.from_bytes(data)

    version = read_integer(4) >> 24
    offset_size, length_size = divmod(read_integer(1), 16)
    base_size, index_size = divmod(read_integer(1), 16)
    id_size = 4 if version == 2 else 2
    for _ in range(read_integer(id_size)):
        item_id = read_integer(id_size)
        is_in_idat = version > 0 and read_integer(2) & 15 == 1
        read_integer(2)  # data_reference_index
        base = read_integer(base_size) + (idat_offset if is_in_idat else 0)
        for _ in range(read_integer(2)):
            read_integer(index_size if version > 0 else 0)
            yield item_id, base + read_integer(offset_size), read_integer(length_size)


def _strip_heif(content: bytes, _orientation: int) -> bytes:
    """HEIF and AVIF. Items are addressed by offset, so metadata is zeroed and retyped in place.

    The orientation is an item property, which stays.
    """
    stripped_bytes = bytearray(content)

    def zero_range(start: int, end: int) -> None:
        stripped_bytes[start:end] = bytes(len(stripped_bytes[start:end]))

    def list_children(parent: tuple[int, int], skip: int = 0) -> dict[bytes, tuple[int, int]]:
        boxes = _iterate_boxes(content, parent[0] + skip, parent[1])
        return {kind: (payload, end) for kind, _, payload, end in boxes}

    for kind, start, payload, end in _iterate_boxes(content, 0, len(content)):
        if kind not in (b"ftyp", b"meta", b"mdat", b"moov"):  # such as a motion photo's video
            stripped_bytes[start + 4 : start + 8] = b"free"
            zero_range(payload, end)
    meta = list_children(list_children((0, len(content)))[b"meta"], skip=4)
    metadata_ids = set()
    iinf_start, iinf_end = meta[b"iinf"]
    first_entry = iinf_start + (8 if content[iinf_start] else 6)
    for _, _, payload, end in _iterate_boxes(content, first_entry, iinf_end):
        type_offset = payload + (10 if content[payload] == 3 else 8)
        zero_range(type_offset + 4, end)  # item_name and content_type
        if content[type_offset : type_offset + 4] in _HEIF_METADATA_ITEMS:
            metadata_ids.add(int.from_bytes(content[payload + 4 : type_offset - 2]))
            stripped_bytes[type_offset : type_offset + 4] = b"free"
    iloc = content[slice(*meta[b"iloc"])]
    idat_offset = meta.get(b"idat", (0, 0))[0]
    for item_id, offset, length in _iterate_item_extents(iloc, idat_offset):
        if item_id in metadata_ids:
            zero_range(offset, offset + length)
    for kind, _, payload, end in _iterate_boxes(content, *list_children(meta[b"iprp"])[b"ipco"]):
        if kind in (b"udes", b"altt"):  # user descriptions and alternative text
            zero_range(payload, end)
    return bytes(stripped_bytes)


def _strip_jpeg2000_codestream(content: bytes) -> bytes:
    """Drop the COM segments of the main header, which ends at the first SOT marker."""
    segments = [content[:2]]
    offset = 2
    while (header := struct.unpack_from(">HH", content, offset))[0] != 0xFF90:
        marker, length = header
        if marker != 0xFF64:
            segments.append(content[offset : offset + 2 + length])
        offset += 2 + length
    return b"".join([*segments, content[offset:]])


def _strip_jpeg2000(content: bytes, _orientation: int) -> bytes:
    if content.startswith(b"\xff\x4f"):
        return _strip_jpeg2000_codestream(content)
    boxes = []
    for kind, _, payload, end in _iterate_boxes(content, 0, len(content)):
        if kind in (b"jP  ", b"ftyp", b"jp2h", b"jp2c"):
            data = content[payload:end]
            data = _strip_jpeg2000_codestream(data) if kind == b"jp2c" else data
            boxes.append((len(data) + 8).to_bytes(4) + kind + data)
    return b"".join(boxes)


def _strip_netpbm(content: bytes, _orientation: int) -> bytes:
    field_count = 2 if content[:2] in (b"P1", b"P4") else 3
    header = re.match(rb"\S+(?:(?:\s|#[^\r\n]*+)++[^\s#]+){%d}" % field_count, content)
    if not header:
        raise ValueError("the header is incomplete")
    return re.sub(rb"#[^\r\n]*", b"", header[0]) + content[header.end() :]


def _resave_losslessly(content: bytes, _orientation: int) -> bytes:
    """Re-encode a GIF or TGA, whose palette indices and pixels Pillow writes unchanged."""
    with Image.open(io.BytesIO(content), formats=("GIF", "TGA")) as image:
        image.load()
        image.info = {k: v for k, v in image.info.items() if k in ("transparency", "compression")}
        image.save(buffer := io.BytesIO(), image.format)
    return buffer.getvalue()


_STRIPPERS: dict[str | None, Callable[[bytes, int], bytes]] = {
    "JPEG": _strip_jpeg,
    "MPO": _strip_jpeg,
    "PNG": _strip_png,
    "WEBP": _strip_webp,
    "TIFF": _strip_tiff,
    "HEIF": _strip_heif,
    "AVIF": _strip_heif,
    "JPEG2000": _strip_jpeg2000,
    "PPM": _strip_netpbm,
    "GIF": _resave_losslessly,
    "TGA": _resave_losslessly,
    "BMP": lambda content, _: content,  # the format has no text fields
}


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF or XMP orientation, from 1 to 8."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def read_without_metadata(path: Path) -> bytes:
    """Return the image file at `path` in its own format, without its metadata."""
    with open_image(path) as image:
        try:
            return _STRIPPERS[image.format](path.read_bytes(), get_orientation(image))
        except (OSError, ValueError, LookupError, SyntaxError, struct.error) as error:
            raise InputError(
                f"cannot remove the metadata of {path} ({error}); save it again as PNG or JPEG"
            ) from None
