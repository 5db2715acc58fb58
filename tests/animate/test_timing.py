"""Tests `beats`, `ease`, `fov`, `audio_start`, and the expression functions for camera shake."""

import json
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from imageio_ffmpeg import get_ffmpeg_exe

from kgen.errors import InputError
from kgen.media.video_writer import read_stereo_samples
from kgen.recipes.schedule import Schedule
from tests.animate.test_timeline import create_timeline

SAMPLE_RATE = 16_000


def write_recipe(*scenes, **keys):
    Path("r.yaml").write_text(json.dumps({"model": "mini", "seed": 1, "scenes": scenes} | keys))


def write_click_track(path, click_seconds, duration_seconds):
    """Write silence with one 0.1 s tone. A `path` that is not a WAV file is transcoded."""
    t = np.arange(duration_seconds * SAMPLE_RATE) / SAMPLE_RATE - click_seconds
    samples = (20_000 * np.cos(200 * np.pi * t) * ((t >= 0) & (t < 0.1))).astype("<i2")
    with wave.open("click.wav", "w") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    if path != "click.wav":
        subprocess.run([get_ffmpeg_exe(), "-v", "error", "-i", "click.wav", path], check=True)


def read_audio(path):
    return np.concatenate(list(read_stereo_samples(Path(path), SAMPLE_RATE, 100)))[:, 0]


@given(st.lists(st.integers(1, 8), min_size=1, max_size=8), st.floats(60, 200))
def test_scenes_start_on_their_beats(beat_counts, bpm):
    scenes = ({"prompt": "a", "beats": count} for count in beat_counts)
    timeline = create_timeline(*scenes, bpm=bpm, fps=10)
    expected_starts = np.cumsum([0, *beat_counts]) * 60 / bpm * 10
    assert np.abs(timeline.scene_starts - expected_starts).max() <= 0.5 + 1e-9


@pytest.mark.parametrize(
    ("ease", "starts_at_rest", "ends_at_rest"),
    [("in", True, False), ("Ease Out", False, True), ("in-out", True, True), (True, True, True)],
)
def test_ease_keeps_the_distance(ease, starts_at_rest, ends_at_rest):
    timeline = create_timeline({"prompt": "a", "camera": "right", "ease": ease})
    speeds = [frame.velocity.x for frame in timeline]
    assert np.mean(speeds) == pytest.approx(0.25, rel=1e-3)
    assert (speeds[0] < 0.01, speeds[-1] < 0.01) == (starts_at_rest, ends_at_rest)


def test_eased_scene_ends_at_rest_before_a_moving_one():
    timeline = create_timeline({"prompt": "a", "camera": "right", "ease": "out"}, {"camera": "up"})
    assert np.abs(timeline[95].velocity).max() < 0.01


def test_noise_is_smooth_bounded_and_does_not_drift():
    noise = Schedule("noise(t - 100)")
    values = np.array([noise(t) for t in np.arange(0, 200, 0.05)])
    assert np.abs(values).max() <= 1 and values.std() > 0.2
    assert np.abs(np.diff(values)).max() < 0.25
    assert np.abs(np.cumsum(values) * 0.05).max() < 0.6
    assert len({noise(t) for t in range(20)}) == 20


@pytest.mark.parametrize(
    ("edges", "expected_values"),
    [
        ("1, 5", [0, 0, 5 / 32, 0.5, 1]),
        ("5, 1", [1, 1, 27 / 32, 0.5, 0]),
        ("2, 2", [0, 0, 1, 1, 1]),
    ],
)
def test_smoothstep_matches_hermite_interpolation(edges, expected_values):
    schedule = Schedule(f"smoothstep({edges}, t)")
    assert [schedule(t) for t in (0, 1, 2, 3, 9)] == pytest.approx(expected_values)


@pytest.mark.parametrize("expression", ["noise(1e999)", "noise()", "smoothstep(t)"])
def test_invalid_function_arguments_are_input_errors(expression):
    with pytest.raises(InputError):
        Schedule(expression)(0)


@pytest.mark.parametrize(
    ("path", "flags", "expected_seconds"),
    [("click.wav", "", 1.5), ("click.mp3", "", 1.5), ("click.m4a", "--scene 2", 0.5)],
)
def test_audio_start_shifts_the_track_and_its_features(kgen, photo, path, flags, expected_seconds):
    write_click_track(path, click_seconds=41.75, duration_seconds=43)
    scenes = {"seconds": 1}, {"seconds": 1, "camera": {"z": "bass"}}
    keys = {"image": "photo.png", "depth": "flat", "size": "32x32", "fps": 10}
    write_recipe(*scenes, audio=path, audio_start=40.25, **keys)
    rows = kgen(f"animate r.yaml --preview --dry-run --json {flags}").records
    assert [row["time"] for row in rows if row["beat"] == 1] == [1.5]
    kgen(f"animate r.yaml --preview -o a.mp4 {flags}")
    first_sample = np.argmax(np.abs(read_audio("a.mp4")) > 0.15)
    assert first_sample / SAMPLE_RATE == pytest.approx(expected_seconds, abs=0.005)


def test_scene_after_the_end_of_the_audio_is_silent(kgen, photo):
    write_click_track("click.wav", click_seconds=0.5, duration_seconds=1)
    keys = {"image": "photo.png", "depth": "flat", "size": "32x32", "audio": "click.wav"}
    write_recipe({"seconds": 2}, {"seconds": 0.5}, **keys)
    kgen("animate r.yaml --preview --scene 2 -o a.mp4")
    samples = read_audio("a.mp4")
    assert len(samples) / SAMPLE_RATE == pytest.approx(0.5, abs=0.07) and not samples.any()


@pytest.mark.parametrize(
    ("scene", "keys", "expected_message"),
    [
        ({"beats": 4}, {}, "set `bpm`"),
        ({"beats": 4, "seconds": 4}, {"bpm": 90}, "remove one"),
        ({"beats": 0.001}, {"bpm": 90}, "more beats"),
        ({"ease": "bounce"}, {}, "there is no ease"),
        ({}, {"fov": 180}, "120"),
        ({}, {"audio_start": 1}, "no audio track"),
        ({}, {"audio_start": 2, "audio": "click.wav"}, "ends at 1 s"),
    ],
)
def test_invalid_timing_is_rejected(kgen, scene, keys, expected_message):
    write_click_track("click.wav", click_seconds=0, duration_seconds=1)
    write_recipe({"prompt": "a"} | scene, **keys)
    assert expected_message in kgen("animate r.yaml --dry-run", code=2).err
