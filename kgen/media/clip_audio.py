"""Cut the audio of a storyboard's clips into WAV chunks of one format. Does not import torch."""

import io
import subprocess
import wave
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kgen.errors import InputError
from kgen.media.video_writer import build_ffmpeg_command, to_file_url

SAMPLE_RATE = 48_000
MAX_AUDIO_SECONDS = 6 * 3600  # A WAV file holds 4 GB.
# The audio fades at each boundary between shots, which avoids a click.
AUDIO_FADE_SECONDS = 0.005
_SAMPLE_BYTES = 4  # 16-bit stereo


class ClipAudio(NamedTuple):
    path: Path
    start_seconds: float  # The timestamp that plays with the clip's first frame.
    stream_index: int = 0


def encode_wav(samples: bytes, channel_count: int, sample_rate: int) -> bytes:
    """Add a WAV header to 16-bit `samples`."""
    with wave.open(file := io.BytesIO(), "wb") as wav:
        wav.setparams((channel_count, 2, sample_rate, 0, "NONE", ""))
        wav.writeframes(samples)
    return file.getvalue()


def _read_samples(audio: ClipAudio, sample_counts: Sequence[int]) -> Iterator[bytes]:
    total_count, fade_count = sum(sample_counts), round(AUDIO_FADE_SECONDS * SAMPLE_RATE)
    filters = (
        f"asetpts=PTS-({audio.start_seconds})/TB",
        f"aresample={SAMPLE_RATE}:async=1:first_pts=0",
        f"apad,atrim=end_sample={total_count}",
        f"afade=in:0:{fade_count},afade=out:{max(total_count - fade_count, 0)}:{fade_count}",
    )
    command = [*build_ffmpeg_command(), "-protocol_whitelist", "file"]
    command += ["-i", to_file_url(audio.path), "-map", f"0:{audio.stream_index}", "-copyts"]
    command += ["-af", ",".join(filters), "-ac", "2", "-f", "s16le", "pipe:1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        for byte_count in np.multiply(sample_counts, _SAMPLE_BYTES).tolist():
            if len(samples := process.stdout.read(byte_count)) < byte_count:
                raise InputError(f"ffmpeg cannot read the audio of {audio.path}")
            yield samples


def iter_wav_chunks(
    audio: ClipAudio | None, frame_boundaries: Sequence[int], fps: float
) -> Iterator[bytes]:
    """Yield the audio between consecutive `frame_boundaries`, padded with silence.

    The boundaries are frame indices in the whole video, so rounding errors do not accumulate.
    """
    sample_counts = np.diff([round(index * SAMPLE_RATE / fps) for index in frame_boundaries])
    silence = (bytes(count * _SAMPLE_BYTES) for count in sample_counts.tolist())
    for samples in _read_samples(audio, sample_counts.tolist()) if audio else silence:
        yield encode_wav(samples, 2, SAMPLE_RATE)
