"""Extracts per-frame audio features: band amplitudes and beats. Does not import torch."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kgen.media.video_writer import read_stereo_samples

SAMPLE_RATE = 32_000
HOP_LENGTH = 128  # Samples between STFT windows.
WINDOW_LENGTH = 1024  # Samples per STFT window.
LOOKAHEAD_HOPS = 2  # Windows are shifted forward because a transient peaks after its onset.
# Amplitudes are normalized by the peak over at least this duration, so that they do not depend on
# the video's length.
NORMALIZATION_SECONDS = 600
SILENCE_THRESHOLD = 1e-3  # A fraction of full scale.
# Each band is (low Hz, high Hz, normalization floor as a fraction of the overall peak). The floor
# keeps spectral leakage in an empty band from being amplified to 1.
BANDS = {
    "level": (20, 16_000, 1),
    "bass": (20, 150, 0.4),
    "mid": (250, 4_000, 0.2),
    "treble": (4_000, 16_000, 0.05),
}
RISE_SECONDS = 0.024  # The interval over which an onset's rise is measured.
MIN_BEAT_INTERVAL_SECONDS = 0.08
ONSET_CONTEXT_SECONDS = 1.5  # The radius of the adaptive onset threshold.
BEAT_DECAY_SECONDS = 0.12  # The time in which `beat` decays to 1/e.

type FloatArray = NDArray[np.floating]


def _compute_band_amplitudes(blocks: Iterable[FloatArray]) -> Iterator[FloatArray]:
    """Yield (hops, bands) amplitudes from the STFT of (samples, 2) stereo `blocks`."""
    frequencies, hann_window = (
        np.fft.rfftfreq(WINDOW_LENGTH, 1 / SAMPLE_RATE),
        np.hanning(WINDOW_LENGTH).astype(np.float32),
    )
    bands = np.array(
        [(low <= frequencies) & (frequencies < high) for low, high, _ in BANDS.values()]
    )
    weights = (
        bands.T * 4 / WINDOW_LENGTH / (hann_window**2).sum() / 2
    )  # A full-scale sine has amplitude 1.
    buffer: FloatArray = np.zeros((WINDOW_LENGTH // 2 - LOOKAHEAD_HOPS * HOP_LENGTH, 2), np.float32)
    for block in blocks:
        buffer = np.concatenate([buffer, np.nan_to_num(block, posinf=0, neginf=0)])
        if len(buffer) >= WINDOW_LENGTH:
            windows = sliding_window_view(buffer, WINDOW_LENGTH, axis=0)[::HOP_LENGTH]
            yield np.sqrt((np.abs(np.fft.rfft(windows * hann_window)) ** 2).sum(1) @ weights)
            buffer = buffer[len(windows) * HOP_LENGTH :]


def _compute_sliding_max(values: FloatArray, seconds: float) -> FloatArray:
    radius = round(seconds * SAMPLE_RATE / HOP_LENGTH)
    return np.asarray(sliding_window_view(np.pad(values, radius), 2 * radius + 1).max(1))


def _detect_onsets(loudness: FloatArray) -> FloatArray:
    """Return the times in seconds at which the rise in `loudness` is a prominent local maximum."""
    span = round(RISE_SECONDS * SAMPLE_RATE / HOP_LENGTH)
    # Measure from the recent peak, so that beating between two low frequencies is not an onset.
    recent_peak = sliding_window_view(np.pad(loudness, (3 * span, 0)), 2 * span).max(1)
    rise = loudness - recent_peak[: len(loudness)]
    threshold = np.maximum(0.3 * _compute_sliding_max(rise, ONSET_CONTEXT_SECONDS), 0.05)
    hops = np.flatnonzero(
        (rise == _compute_sliding_max(rise, MIN_BEAT_INTERVAL_SECONDS)) & (rise > threshold)
    )
    return np.maximum(hops + LOOKAHEAD_HOPS - span / 2, 0) * HOP_LENGTH / SAMPLE_RATE


def compute_beat_envelope(beats: FloatArray, fps: float, frame_count: int) -> FloatArray:
    """Return a (frame_count,) envelope that is 1 at each of `beats` (seconds), then decays."""
    beat_frames, index = np.append(-np.inf, np.floor(beats * fps + 0.5)), np.arange(frame_count)
    frames_since_beat = index - beat_frames[np.searchsorted(beat_frames, index, "right") - 1]
    return np.asarray(np.exp(-frames_since_beat / fps / BEAT_DECAY_SECONDS))


def create_beat_grid(bpm: float, fps: float, frame_count: int) -> FloatArray:
    """Return the (frame_count,) `beat` envelope of a constant tempo that starts at frame 0."""
    return compute_beat_envelope(
        np.arange(math.ceil(frame_count / fps * bpm / 60)) * 60 / bpm, fps, frame_count
    )


def extract_audio_features(
    path: Path, fps: float, frame_count: int, *, start_seconds: float = 0
) -> dict[str, FloatArray]:
    """Return a (frame_count,) array in [0, 1] for each band and `beat`; 0 after the audio ends.

    Frame 0 is at `start_seconds` in the file.
    """
    seconds = start_seconds + frame_count / fps
    amplitude_blocks = _compute_band_amplitudes(
        read_stereo_samples(path, SAMPLE_RATE, max(seconds, NORMALIZATION_SECONDS))
    )
    amplitudes = np.concatenate([*amplitude_blocks, np.zeros((1, len(BANDS)))])
    peaks = dict(zip(BANDS, amplitudes.max(0), strict=True))
    floors = {
        name: max(fraction * peaks["level"], SILENCE_THRESHOLD)
        for name, (_, _, fraction) in BANDS.items()
    }
    normalized_features = {
        name: column / max(peaks[name], floors[name])
        for name, column in zip(BANDS, amplitudes.T, strict=True)
    }
    # Each frame takes the maximum over its nearest hops, so that no transient is missed.
    first_hops = np.ceil(
        ((np.arange(frame_count + 1) - 0.5) / fps + start_seconds) * SAMPLE_RATE / HOP_LENGTH
    ).astype(int)
    first_hops = first_hops.clip(0, len(amplitudes) - 1)
    values = {
        name: np.maximum.reduceat(amplitude, first_hops)[:-1]
        for name, amplitude in normalized_features.items()
    }
    # Detect beats in the bass band (the kick drum) if it has enough energy.
    beat_band = "bass" if peaks["bass"] >= floors["bass"] / 2 else "level"
    return values | {
        "beat": compute_beat_envelope(
            _detect_onsets(normalized_features[beat_band]) - start_seconds, fps, frame_count
        )
    }
