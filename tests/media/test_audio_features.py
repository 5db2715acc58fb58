"""Schedules that are driven by audio features."""

import subprocess
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

from benchmarks.quality.animation_features import (
    HI_HAT_TIMES,
    KICK_TIMES,
    get_max_frame_offset,
    write_drums,
)
from kgen.media.audio_features import create_beat_grid, extract_audio_features


@pytest.fixture
def drum_track(home):
    return write_drums(Path("drums.wav"), KICK_TIMES, HI_HAT_TIMES)


def run_dry_run(kgen, recipe, code=0):
    Path("r.yaml").write_text(recipe)
    return kgen("animate r.yaml --dry-run --json", code=code)


@pytest.mark.parametrize("fps", [12, 29.97, 60])
def test_kicks_land_within_a_frame_and_hats_are_only_treble(drum_track, fps):
    features = extract_audio_features(drum_track, fps, int(6 * fps))
    assert (
        get_max_frame_offset(features["bass"], fps) <= 1
        and get_max_frame_offset(features["beat"], fps) <= 1
    )
    assert (features["beat"] == 1).sum() == len(KICK_TIMES)
    hats = np.round(np.multiply(HI_HAT_TIMES, fps)).astype(int)
    assert features["bass"][hats].max() < 0.02 and features["treble"][hats].min() > 0.7
    assert all(0 <= item.min() <= item.max() <= 1 and item[-1] < 1e-3 for item in features.values())


def test_spectral_leakage_is_not_amplified(home):
    features = extract_audio_features(write_drums(Path("hats.wav"), (), HI_HAT_TIMES), 24, 120)
    assert features["bass"].max() < 0.02 and (features["beat"] == 1).sum() == len(HI_HAT_TIMES)
    silent = extract_audio_features(write_drums(Path("silence.wav"), (), ()), 24, 120)
    assert not np.any(list(silent.values()))


def test_features_are_independent_of_volume_format_and_duration(drum_track):
    inverted_phase = "pan=stereo|c0=0.1*c0|c1=-0.1*c0"
    ffmpeg = imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error"
    subprocess.run(
        [*ffmpeg, "-i", drum_track, "-af", inverted_phase, "-ar", "48000", "a.mp3"], check=True
    )
    full_features, partial_features = (
        extract_audio_features(drum_track, 24, 120),
        extract_audio_features(Path("a.mp3"), 24, 40),
    )
    assert partial_features["bass"] == pytest.approx(full_features["bass"][:40], abs=0.05)


def test_beat_grid_does_not_drift():
    beats = np.flatnonzero(create_beat_grid(128, 24, 86_400) == 1)
    assert np.abs(beats - np.arange(128 * 60) * 24 * 60 / 128).max() <= 0.5


def test_audio_features_drive_the_camera_across_scenes(kgen, drum_track):
    scene = '{prompt: a, seconds: 1.94, camera: {z: "0.1 + 1.5*bass"}}'
    frames = run_dry_run(kgen, f"audio: drums.wav\nscenes: [{scene}, {scene}]").records
    assert [f["velocity"]["z"] for f in frames] == pytest.approx(
        [0.1 + 1.5 * f["bass"] for f in frames]
    )
    assert frames[47]["beat"] == 1 and frames[47]["bass"] > 0.8


def test_bass_requires_audio_but_bpm_does_not(kgen):
    frames = run_dry_run(kgen, "bpm: 120\nstrength: beat\nscenes: [{prompt: a}]").records
    assert [f["frame"] for f in frames if f["strength"] == 1] == list(range(0, 96, 12))
    recipe = "scenes:\n- prompt: a\n  speed: bass\n"
    assert "line 3: speed: `bass` is read from the audio track" in run_dry_run(kgen, recipe, 2).err
    assert "no audio" in run_dry_run(kgen, recipe + "audio: r.yaml", 2).err
