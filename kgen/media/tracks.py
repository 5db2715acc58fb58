"""Collects a video's audio and subtitle streams for the output, and lists the omitted streams."""

import bisect
import math
import re
from collections import defaultdict
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kgen.media.demuxing import (
    MAX_BACKWARD_SECONDS,
    ClockSegment,
    ContinuousClock,
    DamagedStreamError,
    create_clock,
    get_video_stream,
    open_container,
    read_video_packets,
)
from kgen.media.subtitles import Cue, SubtitleTrack, convert_ass_event
from kgen.media.video_writer import Tracks, to_file_url

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet, VideoStream
    from av.container import InputContainer, OutputContainer
    from av.stream import Stream

_AUDIO_PROBE_SECONDS = 0.5  # between the packets that are decoded to detect a change of format
_MARGIN_SECONDS = 1  # by which audio may start before its video segment, or end after it
_MAX_DRIFT_SECONDS = 0.01
_FLAC_LAYOUTS = {1: "mono", 2: "stereo", 3: "stereo", 4: "5.1", 5: "5.1", 6: "5.1"}


def _get_language(stream: "Stream") -> str:
    """Return an ISO 639 code or "und". It is validated because it goes on ffmpeg's command line."""
    return code[0] if (code := re.match(r"[a-z]{2,3}\b", stream.language or "")) else "und"


def _describe_stream(stream: "Stream") -> str:
    details = [stream.codec_context.name] if stream.codec_context else []
    if stream.type == "data" and stream.name:
        details.append(stream.name)
    if stream.type in ("audio", "subtitle") and (language := _get_language(stream)) != "und":
        details.append(language)
    return f"{stream.type} stream {stream.index}" + (f" ({', '.join(details)})" if details else "")


class TrackScanner:
    """Receives every packet of `container` that is not of `video`."""

    def __init__(
        self, container: "InputContainer", video: "VideoStream", clock: ContinuousClock
    ) -> None:
        self._container, self._video_index, self._clock = container, video.index, clock
        # An iPhone's spatial audio track has no decoder.
        self._audio = {s.index: s for s in container.streams.audio if s.codec_context}
        # MPEG-TS can list a stream that is empty, or that starts after the part that was probed.
        self._unprobed = {index for index, s in self._audio.items() if not s.codec_context.rate}
        self._cues = {
            stream.index: list[Cue]()
            for stream in container.streams.subtitles
            if stream.codec_context and stream.codec_context.codec.text_sub
        }
        self._undecodable = set[int]()
        self._probed_at = dict[int, float]()
        # The sample rates and channel counts of each audio stream.
        self.audio_formats = defaultdict[int, set[tuple[int, int]]](set)
        self.is_last_packet_corrupt = dict[int, bool]()

    def add_packet(self, packet: "Packet[Any]") -> None:
        index = packet.stream_index
        self.is_last_packet_corrupt[index] = packet.is_corrupt
        if packet.pts is None:
            return
        if index in self._audio:
            self._probe_audio(packet, packet.pts * float(packet.time_base))
        elif index in self._cues:
            self._add_cues(packet, packet.pts * float(packet.time_base))

    def _probe_audio(self, packet: "Packet[Any]", seconds: float) -> None:
        from av import FFmpegError

        index = packet.stream_index
        if abs(seconds - self._probed_at.get(index, math.inf)) >= _AUDIO_PROBE_SECONDS:
            with suppress(FFmpegError):  # some packets cannot be decoded in isolation
                for frame in packet.decode():
                    self.audio_formats[index].add((frame.sample_rate, frame.layout.nb_channels))
                    self._probed_at[index] = seconds

    def _add_cues(self, packet: "Packet[Any]", seconds: float) -> None:
        from av import FFmpegError

        start = seconds + (self._clock.segments[-1].offset_seconds if self._clock.segments else 0)
        end = start + (packet.duration or 0) * float(packet.time_base)
        try:
            texts = [convert_ass_event(event.ass) for event in packet.decode()]
        except FFmpegError:
            self._undecodable.add(packet.stream_index)
        else:
            self._cues[packet.stream_index] += [Cue(start, end, text) for text in texts if text]

    @property
    def is_audio_irregular(self) -> bool:
        """Whether the audio needs `write_continuous_audio`."""
        has_clock_jump = len(self._clock.segments) > 1
        return any(
            has_clock_jump or len(formats) > 1 or index in self._unprobed
            for index, formats in self.audio_formats.items()
        )

    def _get_audio_languages(self) -> dict[int, str]:
        return {
            index: _get_language(stream)
            for index, stream in self._audio.items()
            if index in self.audio_formats or index not in self._unprobed
        }

    def get_tracks(self, start_seconds: float) -> Tracks | None:
        """Return the audio and subtitle tracks. `start_seconds` is the first video frame's time."""
        languages = self._get_audio_languages()
        subtitles = []
        for index, cues in self._cues.items():
            stream = self._container.streams[index]
            if cues and index not in self._undecodable:
                flags = [flag.name for flag in stream.disposition]
                disposition = "+".join(name for name in ("default", "forced") if name in flags)
                shifted_cues = [
                    Cue(c.start - start_seconds, c.end - start_seconds, c.text) for c in cues
                ]
                subtitles.append(
                    SubtitleTrack(_get_language(stream), disposition or "0", shifted_cues)
                )
        return (
            Tracks(languages, start_seconds, tuple(subtitles)) if languages or subtitles else None
        )

    def describe_omitted_streams(self) -> list[str]:
        carried_indices = {
            self._video_index,
            *self._get_audio_languages(),
            *self._cues,
        } - self._undecodable
        return [
            _describe_stream(s) for s in self._container.streams if s.index not in carried_indices
        ]


class _ContinuousAudioTrack:
    """Places one stream's samples on the video's continuous clock, in one format."""

    def __init__(
        self, output: "OutputContainer", formats: set[tuple[int, int]], segments: list[ClockSegment]
    ) -> None:
        self._output, self._segments = output, segments
        self._rate = max((rate for rate, _ in formats), default=48_000)
        self._layout = _FLAC_LAYOUTS.get(max((count for _, count in formats), default=2), "7.1")
        self._stream: AudioStream = output.add_stream(
            "flac", self._rate, {"compression_level": "0"}, layout=self._layout, format="s32"
        )
        self._segment_index, self._last_seconds, self._sample_count = 0, -math.inf, 0
        self.is_outside_video = False  # as of the last packet that had its own time
        self._resampler: Any = None
        self._input_format: object = None

    def map_time(self, seconds: float, video_seconds: float) -> float | None:
        """Return a packet's time on the continuous clock, or None if no video plays with it.

        `video_seconds` is the time of the video packet that precedes it in the file.
        """
        # Interleaving can put audio just before or after the video packets of its segment.
        following = bisect.bisect(self._segments, video_seconds, key=lambda s: s.start_seconds)
        nearby = range(max(following - 2, self._segment_index), following + 1)
        times = {}
        for index in {self._segment_index, *nearby} - {len(self._segments)}:
            segment = self._segments[index]
            mapped_seconds = seconds + segment.offset_seconds
            if (
                max(segment.start_seconds - mapped_seconds, mapped_seconds - segment.end_seconds)
                <= _MARGIN_SECONDS
            ):
                times[index] = mapped_seconds
        elapsed_seconds = times.get(self._segment_index, math.inf) - self._last_seconds
        if elapsed_seconds < -MAX_BACKWARD_SECONDS:
            del times[self._segment_index]
        if not times:
            return None
        if not -MAX_BACKWARD_SECONDS <= elapsed_seconds <= _MARGIN_SECONDS:
            self._segment_index = min(times, key=lambda index: abs(times[index] - video_seconds))
        self._last_seconds = times[self._segment_index]
        return self._last_seconds

    def write_frame(self, frame: "AudioFrame", seconds: float | None) -> None:
        """Write `frame` at `seconds` from the start, or for None after the previous frame."""
        from av import AudioResampler

        input_format = frame.format.name, frame.layout.name, frame.sample_rate
        if input_format != self._input_format:
            self._resampler = AudioResampler("s32", self._layout, self._rate)
            self._input_format = input_format
        frame.pts = None
        gap = 0 if seconds is None else round(seconds * self._rate) - self._sample_count
        if abs(gap) <= _MAX_DRIFT_SECONDS * self._rate:
            gap = 0
        channel_count = self._stream.codec_context.layout.nb_channels
        for written in range(0, gap, self._rate):
            self._encode(np.zeros((min(gap - written, self._rate), channel_count), np.int32))
        for resampled_frame in self._resampler.resample(frame):
            self._encode(resampled_frame.to_ndarray().reshape(-1, channel_count)[max(-gap, 0) :])

    def _encode(self, samples: np.ndarray) -> None:
        from av import AudioFrame

        if len(samples):
            frame = AudioFrame.from_ndarray(samples.reshape(1, -1), "s32", self._layout)
            frame.sample_rate, frame.time_base = self._rate, Fraction(1, self._rate)
            frame.pts = self._sample_count
            self._sample_count += len(samples)
            self._output.mux(self._stream.encode(frame))

    def flush(self) -> None:
        if not self._sample_count:  # a stream without packets would fail in the muxer
            channel_count = self._stream.codec_context.layout.nb_channels
            self._encode(np.zeros((self._rate, channel_count), np.int32))
        self._output.mux(self._stream.encode(None))


def write_continuous_audio(
    source: Path,
    target: Path,
    tracks: Tracks,
    formats: dict[int, set[tuple[int, int]]],
    segments: list[ClockSegment],
) -> tuple[Tracks, list[str]]:
    """Write the audio of `tracks` as FLAC that starts with the video.

    Returns its tracks, and a description of each stream that could be decoded only in part.

    The ffmpeg command loses synchronization where the clock jumps or the audio format changes.
    """
    import av

    with (
        open_container(source, source) as container,
        av.open(to_file_url(target), "w", "matroska") as output,
    ):
        outputs = {i: _ContinuousAudioTrack(output, formats[i], segments) for i in tracks.languages}
        video = get_video_stream(container, source)
        video_seconds, failed_indices = tracks.start, set[int]()

        def write_packet(packet: "Packet[Any]") -> None:
            if not (track := outputs.get(packet.stream_index)):
                return
            seconds = None
            # A packet without a position shares a PES packet, and its time is only extrapolated
            # from the stream's first sample rate.
            if packet.pts is not None and packet.pos is not None:
                seconds = track.map_time(packet.pts * float(packet.time_base), video_seconds)
                track.is_outside_video = seconds is None
            if track.is_outside_video:
                return
            if seconds is not None:
                seconds -= tracks.start
            try:
                frames = packet.decode()
            except av.FFmpegError:
                failed_indices.add(packet.stream_index)
                return  # the next packet's time fills the gap with silence
            for index, frame in enumerate(frames):
                track.write_frame(frame, None if index else seconds)

        clock = create_clock(container, video)
        with suppress(DamagedStreamError):  # the video's reader reports it
            for packet in read_video_packets(container, video, clock, write_packet):
                if packet.pts is not None:
                    video_seconds = packet.pts * clock.time_base
        for track in outputs.values():
            track.flush()
        omitted_streams = [
            f"the undecodable part of {_describe_stream(container.streams[index])}"
            for index in sorted(failed_indices)
        ]
    return Tracks(dict(enumerate(tracks.languages.values())), 0, tracks.subtitles), omitted_streams
