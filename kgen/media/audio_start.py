"""Start a video's audio track partway through its file. Does not import torch."""

from pathlib import Path

from kgen.errors import InputError
from kgen.media.demuxing import open_container
from kgen.media.video_writer import Tracks, read_stereo_samples

_PROBE_SAMPLE_RATE = 8000


def check_audio_start(path: Path, start_seconds: float) -> None:
    """Reject a start at or past the end. The track is decoded, since headers may only estimate."""
    blocks = read_stereo_samples(path, _PROBE_SAMPLE_RATE, start_seconds + 1)
    if (seconds := sum(map(len, blocks)) / _PROBE_SAMPLE_RATE) <= start_seconds:
        raise InputError(
            f"{path.name} ends at {seconds:g} s, so it cannot start at {start_seconds:g} s; lower "
            "`audio_start`"
        )


def select_audio_track(path: Path, start_seconds: float) -> Tracks | None:
    """Return the encoder's `tracks` that play the first audio stream from `start_seconds` on."""
    if not start_seconds:
        return None
    no_audio_error = InputError(f"{path} holds no audio that ffmpeg can read")
    try:
        container = open_container(path, path)
    except InputError:
        raise no_audio_error from None
    with container:
        if not container.streams.audio:
            raise no_audio_error
        stream = container.streams.audio[0]
        first_timestamp = float((stream.start_time or 0) * (stream.time_base or 0))
        return Tracks({stream.index: "und"}, first_timestamp + start_seconds)
