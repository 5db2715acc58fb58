"""Detects a truncated file from its container structure, since most demuxers just stop early."""

import itertools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

from kgen.media.demuxing import get_video_stream, open_container

_TS_SYNC_BYTE = 0x47
# Stride and bytes from the last sync byte to the end: plain, M2TS, and with Reed-Solomon parity.
_TS_LAYOUTS = (188, 188), (192, 188), (204, 204)
_TS_TAIL_BYTES = 1 << 18  # searched for the last transport packet of the video stream
_MP4_MEDIA_BOXES = b"moov", b"moof", b"mdat", b"sidx", b"styp"
_EBML_SEGMENT, _EBML_CLUSTER = 0x18538067, 0x1F43B675
_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF


def _is_gif_truncated(file: IO[bytes], size: int) -> bool:
    """Walk the blocks up to the trailer (GIF89a, sections 17 to 27)."""

    def skip_color_table(flags: bytes) -> None:
        if flags and flags[0] & 0x80:
            file.seek(3 * 2 ** ((flags[0] & 7) + 1), 1)

    skip_color_table(file.read(13)[10:11])
    while (introducer := file.read(1)) in (b"!", b","):
        if introducer == b",":
            skip_color_table(file.read(9)[8:])
        file.read(1)  # the extension's label, or the LZW code size
        while length := int.from_bytes(file.read(1)):
            file.seek(length, 1)
    return not introducer


def _read_mpegts_tail(file: IO[bytes], size: int) -> list[bytes]:
    """Return the headers of the last transport packets, in reverse; none if the last is partial."""
    file.seek(max(size - _TS_TAIL_BYTES, 0))
    tail = file.read()
    for stride, last_packet_bytes in _TS_LAYOUTS:
        starts = range(len(tail) - last_packet_bytes, -1, -stride)
        if all(tail[start] == _TS_SYNC_BYTE for start in starts[:5]):
            return [tail[start : start + 6] for start in starts]
    return []


def _is_mpegts_truncated(file: IO[bytes], size: int) -> bool:
    return not _read_mpegts_tail(file, size)


def _hash_last_frames(path: Path, position: int, padding: bytes) -> int | None:
    """Decode from the keyframe at byte `position`, with `padding` after the last packet.

    An error in the last packet gives None. Without padding, the decoder is strict.
    """
    import av

    with open_container(path, path) as container:
        stream, checksum = get_video_stream(container, path), 0
        stream.codec_context.options = {} if padding else {"err_detect": "explode"}
        container.seek(position, unsupported_byte_offset=True)
        contents = (bytes(packet) for packet in container.demux(stream) if packet.size)
        for content, following in itertools.pairwise(itertools.chain(contents, [b""])):
            try:
                frames = stream.decode(av.Packet(content if following else content + padding))
                frames += [] if following else stream.decode(None)
            except av.FFmpegError:
                if not following:
                    return None
                continue
            for frame in frames:
                checksum = zlib.crc32(frame.to_ndarray(format="gray").tobytes(), checksum)
    return checksum


def is_last_mpegts_frame_truncated(path: Path, pid: int, keyframe_position: int) -> bool:
    """Detect a cut between two transport packets of the last frame, whose length is not stored.

    The H.264 and HEVC decoders can read past the end of such a frame without an error, so that what
    follows it changes its pixels.
    """
    with path.open("rb") as file:
        headers = _read_mpegts_tail(file, path.stat().st_size)
    last = next((h for h in headers if int.from_bytes(h[1:3]) & 0x1FFF == pid), None)
    # A whole frame usually ends with stuffing: an adaptation field that is empty or has no flags.
    if not last or (last[3] & 0x20 and 0 in last[4:6]):
        return False
    strict, first, second = (
        _hash_last_frames(path, keyframe_position, byte * 4096) for byte in (b"", b"\x55", b"\xaa")
    )
    return strict is None or first != second


def _is_mp4_truncated(file: IO[bytes], size: int) -> bool:
    """Walk the top-level boxes (ISO/IEC 14496-12). Cameras append trailers that are no box."""
    position, previous_type, is_fragmented = 0, b"", False
    while position < size:
        file.seek(position)
        header = file.read(16)
        if len(header) < 8:
            return is_fragmented and previous_type != b"mfra"
        length, box_type = int.from_bytes(header[:4]), header[4:8]
        if length == 1:
            length = int.from_bytes(header[8:]) if len(header) == 16 else size
        if length < 8:  # 0 extends to the end of the file
            return False
        if position + length > size:
            return box_type in _MP4_MEDIA_BOXES
        position, previous_type = position + length, box_type
        is_fragmented |= box_type == b"moof"
    return previous_type in (b"moof", b"styp")


def _read_ebml_integer(file: IO[bytes]) -> tuple[int, int]:
    """Return a variable-length integer with its marker bit, and the value of that bit."""
    first = file.read(1)
    width = 9 - int.from_bytes(first).bit_length()
    content = first + file.read(width - 1)
    if len(content) < width:
        raise EOFError
    return int.from_bytes(content), 1 << 7 * width


def _is_matroska_truncated(file: IO[bytes], size: int) -> bool:
    """Walk the elements (RFC 8794). A live recording's segment and clusters have no size."""
    while file.tell() < size:
        try:
            element_id, _ = _read_ebml_integer(file)
            length, marker = _read_ebml_integer(file)
        except EOFError:
            return True
        length -= marker
        if length == marker - 1 and element_id in (_EBML_SEGMENT, _EBML_CLUSTER):
            continue
        if file.tell() + length > size:
            return True
        if element_id == _EBML_SEGMENT or length < 0:
            return False
        file.seek(length, 1)
    return False


def _is_riff_truncated(file: IO[bytes], size: int) -> bool:
    """An AVI over 1 GB is a series of RIFF chunks."""
    while (header := file.read(8)).startswith(b"RIFF"):
        length = int.from_bytes(header[4:], "little")
        if length != _UNKNOWN_RIFF_SIZE and file.tell() + length > size:
            return True
        file.seek(length + length % 2, 1)
    return False


def _is_png_truncated(file: IO[bytes], size: int) -> bool:
    file.seek(8)
    while len(header := file.read(8)) == 8 and header[4:] != b"IEND":
        file.seek(int.from_bytes(header[:4]) + 4, 1)
    return len(header) < 8


def _is_ogg_truncated(file: IO[bytes], size: int) -> bool:
    while len(header := file.read(27)) == 27 and header.startswith(b"OggS"):
        segment_sizes = file.read(header[26])
        if len(segment_sizes) < header[26] or file.seek(sum(segment_sizes), 1) > size:
            return True
    return 0 < len(header) < 27


def _is_asf_truncated(file: IO[bytes], size: int) -> bool:
    """The header object and the data object each start with a GUID and their size."""
    file.seek(position := min(int.from_bytes(file.read(24)[16:], "little"), size))
    return position + int.from_bytes(file.read(24)[16:], "little") > size


def _is_mxf_truncated(file: IO[bytes], size: int) -> bool:
    """Walk the key-length-value packets (SMPTE 336), whose lengths are BER-encoded."""
    while len(header := file.read(17)) == 17 and header.startswith(b"\x06\x0e\x2b\x34"):
        length = header[16] if header[16] < 0x80 else int.from_bytes(file.read(header[16] - 0x80))
        if file.tell() + length > size:
            return True
        file.seek(length, 1)
    return 0 < len(header) < 17


def _is_dv_truncated(file: IO[bytes], size: int) -> bool:
    return all(size % frame_bytes for frame_bytes in (120_000, 144_000))  # NTSC and PAL


_CHECKS: dict[str, Callable[[IO[bytes], int], bool]] = {
    "gif": _is_gif_truncated,
    "mpegts": _is_mpegts_truncated,
    "mov": _is_mp4_truncated,
    "matroska": _is_matroska_truncated,
    "avi": _is_riff_truncated,
    "webp_anim": _is_riff_truncated,
    "apng": _is_png_truncated,
    "ogg": _is_ogg_truncated,
    "asf": _is_asf_truncated,
    "mxf": _is_mxf_truncated,
    "dv": _is_dv_truncated,
}


def is_truncated(path: Path, format_name: str) -> bool:
    """`format_name` is libavformat's. Formats that have no check here count as whole."""
    if not (check := _CHECKS.get(format_name.partition(",")[0])):
        return False
    with path.open("rb") as file:
        return check(file, path.stat().st_size)
