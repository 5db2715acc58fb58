"""Opens a video with PyAV, and reads its packets on one continuous clock. No torch."""

import io
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgen.errors import InputError, KgenError
from kgen.media.video_writer import to_file_url

if TYPE_CHECKING:
    from av import Packet, VideoStream
    from av.container import InputContainer

# Demuxers that draw text, or that open other files or network addresses which the input names.
_FORBIDDEN_FORMATS = {
    "tty", "bin", "concat", "hls", "dash", "imf", "vobsub", "sdp", "rtp", "rtsp", "sap", "lavfi",
    "avisynth", "vapoursynth",
}  # fmt: skip
# The ffmpeg command's thresholds for a timestamp discontinuity.
MAX_BACKWARD_SECONDS = 0.1
MAX_FORWARD_SECONDS = 10
_LOOKAHEAD_PACKETS = 2
# Their demuxers return an incomplete last packet without flagging it.
_UNSIZED_PACKET_FORMATS = "gif", "mpegts", "apng", "dv", "mxf"


class DamagedStreamError(Exception):
    """The packets or frames that were yielded before it are intact."""


def create_no_video_error(name: object) -> InputError:
    return InputError(f"{name} holds no video that can be read; it may be damaged or cut short")


def open_container(source: Path | bytes, name: object) -> "InputContainer":
    try:
        import av
    except ImportError as error:
        raise KgenError(f"reading {name} requires PyAV ({error}); run `pip install av`") from None

    options = {
        "protocol_whitelist": "file",
        "format_whitelist": ",".join(av.formats_available - _FORBIDDEN_FORMATS),
        "pattern_type": "none",  # or image2 would expand a %d in the name to other files
        "merge_pmt_versions": "1",  # joined MPEG-TS files can have different PIDs
    }
    warnings.filterwarnings("ignore", "The demuxer did not use these options")
    file = to_file_url(source) if isinstance(source, Path) else io.BytesIO(source)
    try:
        return av.open(file, "r", container_options=options)
    except av.FFmpegError:
        raise create_no_video_error(name) from None


def get_video_stream(container: "InputContainer", name: object) -> "VideoStream":
    """Return the first video stream, but neither cover art nor an animated AVIF's still image."""
    from av.stream import Disposition

    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:
        raise create_no_video_error(name)
    stream = min(streams, key=lambda stream: stream.frames == 1)
    if stream.codec_context is None:
        raise InputError(
            f"the video in {name} has a codec that PyAV cannot decode; convert it with "
            "`ffmpeg -i FILE converted.mp4`"
        )
    return stream


@dataclass
class ClockSegment:
    """Video packets between two timestamp discontinuities. Times are on the continuous clock."""

    offset_seconds: float  # added to the file's timestamps
    start_seconds: float = math.inf
    end_seconds: float = -math.inf


@dataclass
class ContinuousClock:
    """Shifts video timestamps so that playback continues where the file's clock jumps."""

    time_base: float
    allows_jumps: bool  # as MPEG-TS does; elsewhere a forward jump is a frame with a long duration
    segments: list[ClockSegment] = field(default_factory=list)
    _offset: int = 0
    _last_dts: int | None = None
    _last_duration: int = 0
    _max_pts: int | None = None

    def _measure_jump(self, packet: "Packet[Any]") -> int:
        """Return the ticks to add to the offset, or 0 if `packet` follows the previous one."""
        pts, dts = (None if t is None else t + self._offset for t in (packet.pts, packet.dts))
        dts_correction = 0
        if self.allows_jumps and dts is not None and self._last_dts is not None:
            elapsed_seconds = (dts - self._last_dts) * self.time_base
            max_seconds = MAX_FORWARD_SECONDS + self._last_duration * self.time_base
            if not -MAX_BACKWARD_SECONDS <= elapsed_seconds <= max_seconds:
                dts_correction = self._last_dts + self._last_duration - dts
        # A keyframe is presented after every earlier packet, whatever the reordering delay.
        max_pts = self._max_pts if packet.is_keyframe else None
        if pts is not None and max_pts is not None and (dts_correction or pts < max_pts):
            return max_pts + self._last_duration - pts
        return dts_correction

    def rebase_packet(self, packet: "Packet[Any]") -> None:
        correction = 0 if packet.is_discard else self._measure_jump(packet)
        self._offset += correction
        if correction or not self.segments:
            self.segments.append(ClockSegment(self._offset * self.time_base))
        if packet.pts is not None:
            packet.pts += self._offset
        if packet.dts is not None:
            packet.dts += self._offset
        if packet.is_discard:
            return
        self._last_dts = packet.dts
        self._last_duration = packet.duration or self._last_duration
        if (pts := packet.pts) is not None:
            self._max_pts = pts if self._max_pts is None else max(pts, self._max_pts)
            segment = self.segments[-1]
            segment.start_seconds = min(segment.start_seconds, pts * self.time_base)
            segment.end_seconds = (self._max_pts + self._last_duration) * self.time_base


def create_clock(container: "InputContainer", stream: "VideoStream") -> ContinuousClock:
    from av.format import Flags

    allows_jumps = bool(container.format.flags & Flags.ts_discont.value)
    return ContinuousClock(float(stream.time_base), allows_jumps)


def read_video_packets(
    container: "InputContainer",
    stream: "VideoStream",
    clock: ContinuousClock,
    on_other_packet: Callable[["Packet[Any]"], None] | None = None,
) -> Iterator["Packet[Any]"]:
    """Yield the packets of `stream`, rebased by `clock`, up to the end or a demuxing error."""
    from av import FFmpegError

    is_avi, is_mpegts = container.format.name == "avi", container.format.name == "mpegts"
    last_positions = dict[int, int]()
    packets: Iterator[Packet[Any]] = (
        container.demux() if on_other_packet else container.demux(stream)
    )
    while True:
        try:
            packet = next(packets, None)
        except FFmpegError:
            raise DamagedStreamError from None
        if packet is None:
            return
        if not packet.size:  # PyAV ends each stream with a packet that flushes its decoder
            continue
        if is_mpegts and packet.pos is not None:
            # After a change of PID, the old PID's last packet arrives late, out of decoding order.
            if packet.pos < last_positions.get(packet.stream_index, 0):
                continue
            last_positions[packet.stream_index] = packet.pos
        if packet.stream_index == stream.index:
            if is_avi:  # it stores no presentation times, and PyAV's guesses ignore B-frames
                packet.pts = None
            clock.rebase_packet(packet)
            yield packet
        elif on_other_packet:
            on_other_packet(packet)


def _select_intact_packets(
    packets: Iterable["Packet[Any]"], format_name: str
) -> Iterator["Packet[Any]"]:
    suspects: list[Packet[Any]] = []
    for packet in packets:
        if packet.is_corrupt or suspects:
            suspects.append(packet)
            # Where two MPEG-TS files are joined, the continuity counter jumps and flags a whole
            # packet as corrupt, just before the second file's keyframe.
            if format_name != "mpegts" or len(suspects) > 1 + _LOOKAHEAD_PACKETS:
                break
            if packet.is_keyframe:
                yield from suspects
                suspects.clear()
        else:
            yield packet
    if suspects:
        raise DamagedStreamError


def check_packets(
    packets: Iterable["Packet[Any]"], format_name: str, is_truncated: bool
) -> Iterator["Packet[Any]"]:
    """Yield the packets before the first damaged one, then raise DamagedStreamError for it."""
    if is_truncated and format_name in _UNSIZED_PACKET_FORMATS:
        packets = (packet for packet, _ in itertools.pairwise(packets))
    yield from _select_intact_packets(packets, format_name)
    if is_truncated:
        raise DamagedStreamError
