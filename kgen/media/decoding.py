"""Decodes video packets with PyAV, to frames at a constant frame rate. No torch."""

import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from kgen.core.types import MAX_IMAGE_PIXELS
from kgen.errors import InputError, KgenError
from kgen.media.demuxing import DamagedStreamError
from kgen.recipes.animation import MAX_FRAMES
from kgen.recipes.fields import MAX_FPS

if TYPE_CHECKING:
    from av import Packet, VideoCodecContext, VideoFrame, VideoStream

# FFmpeg's native decoders ignore the alpha channel that WebM stores beside each frame.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
MIN_THREADED_PIXELS = 320 * 240  # Below this, thread synchronization costs more than decoding.


class Timing(NamedTuple):
    fps: Fraction
    frame_count: int
    last_frame_count: int  # The number of output frames that show the last decoded frame.


def create_frame_limit_error(name: object) -> InputError:
    return InputError(f"{name} is past the limit of {MAX_FRAMES} frames; split it")


def create_damaged_video_error(name: object, frame_count: int) -> InputError:
    return InputError(
        f"{name} is damaged or cut short after {frame_count} frames; get a whole copy, "
        "or save what "
        "is left with `ffmpeg -i FILE mended.mp4`"
    )


def _get_standard_frame_rates(approximate_fps: float) -> list[Fraction]:
    return [
        Fraction(max(round(approximate_fps), 1)),
        Fraction(max(round(approximate_fps * 1.001), 1) * 1000, 1001),
    ]


def estimate_constant_fps(seconds: NDArray[np.float64]) -> Fraction:
    """Return a constant frame rate for the increasing timestamps `seconds`, which start at 0.

    Prefers a rate that neither drops nor repeats a frame, and falls back to the dominant rate.
    """

    def compute_max_drift(rate: Fraction) -> float:
        return float(np.abs(seconds * float(rate) - np.arange(len(seconds))).max())

    mean = Fraction((len(seconds) - 1) / seconds[-1]).limit_denominator(1001)
    standard = min(_get_standard_frame_rates(float(mean)), key=compute_max_drift)
    for rate, tolerance in ((mean, 1e-4), (standard, 0.25), (mean, 0.49)):
        if compute_max_drift(rate) < tolerance:
            return rate
    intervals = np.diff(seconds)
    lower_quartile = np.quantile(intervals, 0.25, method="lower")
    dominant_fps = (
        1 / intervals[np.abs(intervals / lower_quartile - 1) < 0.35].mean()
    )  # Timestamps round to 10 ms or 1 ms.
    return min(
        *_get_standard_frame_rates(dominant_fps),
        Fraction(MAX_FPS),
        key=lambda rate: abs(rate - dominant_fps),
    )


def measure_timing(packets: Iterable["Packet[Any]"], min_pts: int | None, name: object) -> Timing:
    """Compute the timing from timestamps alone. Packets before `min_pts` are undecodable."""
    durations: dict[int, int] = {}
    time_base = 1.0
    next_timestamp = 0
    for packet in packets:
        time_base = float(packet.time_base)
        if min_pts is None:  # AVI and elementary streams have no reliable presentation times
            timestamp = packet.dts if packet.dts is not None else next_timestamp
        else:
            timestamp = packet.pts if packet.pts is not None else next_timestamp
        next_timestamp = timestamp + (packet.duration or 1)
        if not packet.is_discard and (min_pts is None or timestamp >= min_pts):
            durations[timestamp] = packet.duration or 0
        if len(durations) > MAX_FRAMES:
            raise create_frame_limit_error(name)
    if not durations:
        raise create_damaged_video_error(name, 0)
    first, last = min(durations), max(durations)
    seconds = (np.array(sorted(durations)) - first) * time_base
    last_seconds = durations[last] * time_base
    fps = estimate_constant_fps(seconds if first < last else np.array([0, last_seconds or 1]))
    fps = min(fps, Fraction(MAX_FPS))
    last_frame_count = max(round(last_seconds * fps), 1)
    last_index = math.floor(seconds[-1] * fps + 0.5)
    return Timing(fps, last_index + last_frame_count, last_frame_count)


def create_decoder(
    stream: "VideoStream", name: object, use_0_4_0_decoding: bool
) -> "VideoCodecContext":
    """Return a decoder for `stream`. `use_0_4_0_decoding` ignores VP8's alpha channel."""
    import av

    decoder = stream.codec_context
    has_alpha = any(k.lower() == "alpha_mode" and v == "1" for k, v in stream.metadata.items())
    if (
        has_alpha
        and decoder.name in _ALPHA_DECODERS
        and not (use_0_4_0_decoding and decoder.name == "vp8")
    ):
        if (decoder_name := _ALPHA_DECODERS[decoder.name]) not in av.codecs_available:
            raise KgenError(
                f"the transparency in {name} requires the {decoder_name} decoder, which this "
                "build of PyAV lacks; install its wheel with `pip install --only-binary av av`"
            )
        decoder = cast("VideoCodecContext", av.CodecContext.create(decoder_name, "r"))
        for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(decoder, tag, getattr(stream.codec_context, tag))
    decoder.options = {"max_pixels": str(2 * MAX_IMAGE_PIXELS)}  # the count includes padding
    decoder.thread_type = "AUTO"
    if stream.codec_context.width * stream.codec_context.height < MIN_THREADED_PIXELS:
        decoder.thread_count = 1
    return decoder


def _decode_packet(
    decoder: "VideoCodecContext", packet: "Packet[Any] | None", has_started: bool
) -> Iterator["VideoFrame"]:
    """Errors are ignored until `has_started`, since a capture can begin between keyframes."""
    from av import FFmpegError

    try:
        frames = decoder.decode(packet)
    except FFmpegError:
        if has_started or (packet and packet.is_keyframe):
            raise DamagedStreamError from None
        return
    for frame in frames:
        if not frame.is_corrupt:
            has_started = True
            yield frame
        elif has_started or frame.key_frame:
            raise DamagedStreamError


def decode_packets(
    packets: Iterable["Packet[Any]"], decoder: "VideoCodecContext"
) -> Iterator["VideoFrame"]:
    """Yield frames in presentation order, and raise DamagedStreamError after the intact ones."""
    iterator = iter(packets)
    has_started = False
    next_dts = -math.inf
    while True:
        try:
            packet = next(iterator, None)
        except DamagedStreamError:
            # A frame that the decoder still holds counts only if no lost frame can precede it.
            for frame in _decode_packet(decoder, None, has_started):
                if (timestamp := frame.best_effort_timestamp) is not None and timestamp <= next_dts:
                    yield frame
            raise
        for frame in _decode_packet(decoder, packet, has_started):
            has_started = True
            yield frame
        if packet is None:
            return
        if packet.dts is not None:
            next_dts = packet.dts + (packet.duration or 0)


def resample_frames(
    frames: Iterable["VideoFrame"], time_base: Fraction, timing: Timing
) -> Iterator["VideoFrame"]:
    """Repeat or drop frames so that each keeps its time at `timing.fps`, as the fps filter does."""
    previous, first_timestamp, frame_count = None, None, 0
    try:
        for frame in frames:
            index, timestamp = frame_count + (previous is not None), frame.best_effort_timestamp
            if timestamp is not None:
                if first_timestamp is None:
                    first_timestamp = timestamp - index / (time_base * timing.fps)
                elapsed_frames = (timestamp - first_timestamp) * time_base * timing.fps
                index = math.floor(elapsed_frames + Fraction(1, 2))
            while previous is not None and frame_count < index:
                yield previous
                frame_count += 1
            previous = frame
    except DamagedStreamError:
        if previous is not None:
            yield previous
        raise
    if previous is not None:
        yield from itertools.repeat(previous, timing.last_frame_count)
