"""Probes and decodes a video file or a y4m stream. No torch."""

import itertools
import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from PIL import Image

from kgen.core.types import MAX_IMAGE_PIXELS, Size
from kgen.media.conversion import convert_frames, get_presentation
from kgen.media.decoding import (
    MIN_THREADED_PIXELS,
    Timing,
    create_damaged_video_error,
    create_decoder,
    decode_packets,
    measure_timing,
    resample_frames,
)
from kgen.media.demuxing import (
    DamagedStreamError,
    check_packets,
    create_clock,
    create_no_video_error,
    get_video_stream,
    open_container,
    read_video_packets,
)
from kgen.media.tracks import TrackScanner, write_continuous_audio
from kgen.media.truncation import is_last_mpegts_frame_truncated, is_truncated
from kgen.media.video_writer import convert_temporary_file_errors, create_temporary_directory

if TYPE_CHECKING:
    from av import Packet, VideoStream

Y4M_SIGNATURE = b"YUV4MPEG2 "
_MAX_Y4M_LINE_BYTES = 4096
_MAX_Y4M_PIXEL_BYTES = 6  # 4:4:4 at 16 bits


def _get_y4m_pixel_count(header: bytes) -> int:
    """Return the pixel count, or raise above the limit, where libavformat's error is unclear."""
    sides = [int(side) for side in re.findall(rb" [WH]([0-9]{1,9})", header)]
    return Size(*sides).check_limits(MAX_IMAGE_PIXELS).pixels if len(sides) == 2 else 0


def _prefetch_images(images: Generator[Image.Image]) -> Iterator[Image.Image]:
    """Decode the next image while the caller works on this one."""
    with closing(images), ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(next, images, None)
        while (image := upcoming.result()) is not None:
            upcoming = thread.submit(next, images, None)
            yield image


class _VideoReader:
    timing: Timing

    def __init__(self, source: Path | bytes, name: object) -> None:
        """Decode and convert the first frame, so that a missing decoder or filter fails early."""
        self._source, self._name = source, name
        with open_container(source, name) as container:
            stream = get_video_stream(container, name)
            Size(stream.codec_context.width, stream.codec_context.height).check_limits(
                MAX_IMAGE_PIXELS
            )
            decoder = create_decoder(stream, name, use_0_4_0_decoding=False)
            packets = read_video_packets(container, stream, create_clock(container, stream))
            try:
                frame = next(decode_packets(packets, decoder))
            except (DamagedStreamError, StopIteration):
                raise create_no_video_error(name) from None
            self._format_name = container.format.name
            self._first_pts = frame.pts
            self._start_seconds = (frame.best_effort_timestamp or 0) * float(stream.time_base)
            self._presentation = get_presentation(stream, decoder, frame)
            self._has_closed_captions = frame.side_data.get("A53_CC") is not None
            (image,) = convert_frames([frame], self._presentation)
        self.size, self.is_transparent = self._presentation.size, image.mode == "RGBA"

    def _decode_images(
        self, stream: "VideoStream", packets: Iterable["Packet[Any]"], use_0_4_0_decoding: bool
    ) -> Generator[Image.Image]:
        time_base = Fraction(stream.time_base.num, stream.time_base.den)
        frames = decode_packets(packets, create_decoder(stream, self._name, use_0_4_0_decoding))
        frames = resample_frames(frames, time_base, self.timing)
        frame_count = 0
        try:
            with closing(convert_frames(frames, self._presentation, use_0_4_0_decoding)) as images:
                for image in images:
                    yield image
                    frame_count += 1
        except DamagedStreamError:
            raise create_damaged_video_error(self._name, frame_count) from None


class VideoFileReader(_VideoReader):
    """`audio_path` and `tracks` are valid for as long as this object is referenced."""

    def __init__(self, path: Path, name: object) -> None:
        with path.open("rb") as file:
            if (header := file.readline(_MAX_Y4M_LINE_BYTES)).startswith(Y4M_SIGNATURE):
                _get_y4m_pixel_count(header)
        super().__init__(path, name)
        with open_container(path, name) as container:
            stream = get_video_stream(container, name)
            clock = create_clock(container, stream)
            scanner = TrackScanner(container, stream, clock)
            packets = read_video_packets(container, stream, clock, scanner.add_packet)
            # Keep the last two keyframe positions, since frames after the last can reference
            # earlier ones.
            pid, self._keyframe_positions = stream.id, deque([0], maxlen=2)
            self.timing = measure_timing(self._scan_packets(packets), self._first_pts, name)
            self.tracks = scanner.get_tracks(self._start_seconds)
            self.omitted_streams = scanner.describe_omitted_streams()
        if self._has_closed_captions:
            self.omitted_streams.append("closed captions")
        self._is_truncated = (
            is_truncated(path, self._format_name)
            or any(scanner.is_last_packet_corrupt.values())
            or (self._format_name == "yuv4mpegpipe" and self._end_position < path.stat().st_size)
            or (
                self._format_name == "mpegts"
                and is_last_mpegts_frame_truncated(path, pid, self._keyframe_positions[0])
            )
        )
        self.audio_path = path if self.tracks and self.tracks.languages else None
        if self.tracks and scanner.is_audio_irregular:
            self._temporary_directory = create_temporary_directory()
            self.audio_path = Path(self._temporary_directory.name, "audio.mka")
            with convert_temporary_file_errors():
                self.tracks, omitted_streams = write_continuous_audio(
                    path, self.audio_path, self.tracks, scanner.audio_formats, clock.segments
                )
            self.omitted_streams += omitted_streams

    def _scan_packets(self, packets: Iterable["Packet[Any]"]) -> Iterator["Packet[Any]"]:
        with suppress(DamagedStreamError):  # `read_frames` reports it, after the intact frames
            for packet in packets:
                self._end_position = (packet.pos or 0) + packet.size
                if packet.is_keyframe and packet.pos is not None:
                    self._keyframe_positions.append(packet.pos)
                yield packet

    def _read_images(self, use_0_4_0_decoding: bool) -> Generator[Image.Image]:
        with open_container(self._source, self._name) as container:
            stream = get_video_stream(container, self._name)
            packets = read_video_packets(container, stream, create_clock(container, stream))
            packets = check_packets(packets, self._format_name, self._is_truncated)
            yield from self._decode_images(stream, packets, use_0_4_0_decoding)

    def read_frames(self, use_0_4_0_decoding: bool = False) -> Iterator[Image.Image]:
        """`use_0_4_0_decoding` reads as kgen 0.4.0 did, for the unfinished videos that it wrote."""
        images = self._read_images(use_0_4_0_decoding)
        return images if self.size.pixels < MIN_THREADED_PIXELS else _prefetch_images(images)


class Y4mPipeReader(_VideoReader):
    """Reads one frame at a time from `file`, from which Y4M_SIGNATURE has been read already.

    PyAV gets the header and the first frame. It would discard a Ctrl-C that came inside its read
    callback, so the later frames are cut from the stream here.
    """

    def __init__(self, file: IO[bytes], name: str) -> None:
        header = Y4M_SIGNATURE + file.readline(_MAX_Y4M_LINE_BYTES)
        pixel_count = _get_y4m_pixel_count(header)
        self._file, self._pending = file, file.readline(_MAX_Y4M_LINE_BYTES)
        self._pending += file.read(_MAX_Y4M_PIXEL_BYTES * pixel_count)
        super().__init__(header + self._pending, name)
        self._container = open_container(self._source, name)
        self._stream = get_video_stream(self._container, name)
        packet = next(self._container.demux(self._stream))
        self._frame_bytes, self.timing = packet.size, measure_timing([packet], None, name)

    def _read_bytes(self, count: int) -> bytes:
        chunk, self._pending = self._pending[:count], self._pending[count:]
        return chunk + self._file.read(count - len(chunk))

    def _read_packets(self) -> Iterator["Packet[Any]"]:
        from av import Packet

        for index in itertools.count():
            if not (line := self._read_bytes(len(b"FRAME\n"))):
                return
            while line.startswith(b"FRAME ") and not line.endswith(b"\n"):  # frame parameters
                line += self._read_bytes(1) or b"\n"
                if len(line) > _MAX_Y4M_LINE_BYTES:
                    raise DamagedStreamError
            chunk = self._read_bytes(self._frame_bytes)
            if not line.startswith(b"FRAME") or len(chunk) < self._frame_bytes:
                raise DamagedStreamError
            packet: Packet[Any] = Packet(chunk)
            packet.pts = packet.dts = index
            packet.is_keyframe = True
            yield packet

    def read_frames(self) -> Iterator[Image.Image]:
        with self._container:
            yield from self._decode_images(
                self._stream, self._read_packets(), use_0_4_0_decoding=False
            )
