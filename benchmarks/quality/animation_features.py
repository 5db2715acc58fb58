"""Measure audio sync, scene caching, loop closure and photo parallax on `mini`."""

import os
import time
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter
from skimage import data

from benchmarks.cases import run_cases
from benchmarks.metrics import Pixels, measure_sharpness
from benchmarks.processes import KGEN_COMMAND, measure_command
from benchmarks.quality.consistency import PROMPTS, render_animation
from kgen.media.audio_features import extract_audio_features

SAMPLE_RATE = 44_100
KICK_TIMES = 0.0, 0.37, 0.91, 1.13, 1.94, 2.31, 3.08, 3.27, 4.4
HI_HAT_TIMES = 0.68, 1.55, 2.7, 3.7, 3.95
_CAMERAS = "static", "right", "zoom-in", "zoom-out", "up", "orbit-left", "spiral", {"yaw": 40}
LOOP_SCENES: list[list[dict[str, Any]]] = [[{"camera": camera}] for camera in _CAMERAS]
LOOP_SCENES += [[{"camera": "left"}, {"camera": "zoom-in", "cut": cut}] for cut in (False, True)]


def write_drums(path: Path, kicks: Sequence[float], hats: Sequence[float]) -> Path:
    """Write a five-second WAV file with kicks (falling sine sweeps) and hi-hats (noise bursts).

    `kicks` and `hats` are onset times in seconds.
    """
    t = np.arange(SAMPLE_RATE // 4) / SAMPLE_RATE
    track = np.zeros(5 * SAMPLE_RATE)
    kick = np.sin(2 * np.pi * (50 * t - 3 * np.expm1(-t / 0.03))) * np.exp(-t / 0.06)
    hat = np.diff(np.random.default_rng(0).uniform(-0.5, 0.5, len(t) + 1)) * np.exp(-t / 0.02)
    for waveform, times in ((kick, kicks), (hat, hats)):
        for start in (round(second * SAMPLE_RATE) for second in times):
            track[start : start + len(t)] += waveform
    with wave.open(str(path), "w") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((track * 20_000).astype("<i2").tobytes())
    return path


def get_max_frame_offset(values: Sequence[float], fps: float) -> float:
    """Return the maximum distance, in frames, from a kick to the nearby peak of `values`."""
    distances = np.abs(np.arange(len(values))[:, None] - np.multiply(KICK_TIMES, fps))
    peaks = np.where(distances < 0.1 * fps, np.array(values)[:, None], -1).argmax(0)
    return float(np.abs(peaks - np.multiply(KICK_TIMES, fps)).max())


def benchmark_audio_sync(directory: Path) -> None:
    for fps in (12, 24, 30, 60):
        features = extract_audio_features(
            write_drums(directory / "drums.wav", KICK_TIMES, HI_HAT_TIMES), fps, 5 * fps
        )
        bass, beat = (
            get_max_frame_offset(features[name].tolist(), fps) for name in ("bass", "beat")
        )
        bass_at_hi_hats = features["bass"][
            np.round(np.multiply(HI_HAT_TIMES, fps)).astype(int)
        ].max()
        print(
            f"{fps} fps: bass {bass:.2f} and beat {beat:.2f} frames off; "
            f"{bass_at_hi_hats:.3f} at hats"
        )


def benchmark_scene_cache(directory: Path) -> None:
    def time_render(cache: str, last_prompt: str) -> tuple[float, list[Pixels]]:
        os.environ |= {"KGEN_CACHE": str(directory / cache), "KGEN_CACHE_SIZE": "1GB"}
        prompts = [*PROMPTS[:36:12], last_prompt]
        start_time = time.process_time()
        scenes = ({"prompt": prompt, "camera": "zoom-in", "seconds": 2} for prompt in prompts)
        frames = render_animation(directory, *scenes, seed=1, fps=12)
        return time.process_time() - start_time, frames

    time_render("one", "the sea at noon")
    (cached_seconds, cached_frames), (uncached_seconds, uncached_frames) = (
        time_render(cache, "dunes at dawn") for cache in ("one", "other")
    )
    is_identical = np.array_equal(cached_frames, uncached_frames)
    print(
        f"edited: {cached_seconds:.1f} s of {uncached_seconds:.1f}, "
        f"{cached_seconds / uncached_seconds:.0%}; the same frames: {is_identical}"
    )


def measure_loop(directory: Path, index: int, fast: bool) -> tuple[float, float, list[Pixels]]:
    """Render a loop and return the frame difference and sharpness at its seam, and the frames.

    Both measurements are relative to the video's median.
    """
    scenes = (
        scene | {"prompt": PROMPTS[(3 * index + 11 * n) % 30], "seconds": 2}
        for n, scene in enumerate(LOOP_SCENES[index])
    )
    frames = render_animation(directory, *scenes, loop=True, seed=index, fast=fast)
    frame_differences = np.abs(np.array(frames, int) - np.roll(frames, -1, 0)).mean((1, 2, 3))
    sharpness_values = [measure_sharpness(frame) for frame in frames]
    seam_sharpness = np.mean(sharpness_values[-6:] + sharpness_values[:6]) / np.median(
        sharpness_values[6:-6]
    )
    return (
        float(frame_differences[-1] / np.median(frame_differences)),
        float(seam_sharpness),
        frames,
    )


def benchmark_loops(directory: Path) -> None:
    for fast in (False, True):
        for index, recipe in enumerate(LOOP_SCENES):
            seam_difference, seam_sharpness, _ = measure_loop(directory, index, fast)
            fast_flag = " --fast" if fast else ""
            print(
                f"{recipe}{fast_flag}: step {seam_difference:.2f}, sharpness {seam_sharpness:.0%}",
                flush=True,
            )


def measure_artifacts(frame: Pixels) -> tuple[float, float]:
    """Return the fractions of smeared columns and of outlier pixels in an H×W×3 uint8 frame.

    A smeared column repeats its neighbor. An outlier differs from its 3×3 median by over 40 levels.
    """
    smeared = np.abs(np.diff(frame.astype(int), axis=1)).mean((0, 2)) < 1
    gray = Image.fromarray(frame).convert("L")
    outliers = (
        np.abs(np.asarray(gray, int) - np.asarray(gray.filter(ImageFilter.MedianFilter()))) > 40
    )
    return float(smeared.mean()), float(outliers.mean())


def benchmark_parallax(directory: Path) -> None:
    photo, _, disparity = data.stereo_motorcycle()
    finite_disparity = np.nan_to_num(disparity, posinf=0)
    Image.fromarray(photo).save(directory / "photo.png")
    Image.fromarray((finite_disparity * 255 / finite_disparity.max()).astype(np.uint8)).save(
        directory / "depth.png"
    )
    measure_command(*KGEN_COMMAND, "init", "parallax", directory=directory)
    flags = "--parallax --image photo.png --depth depth.png --fps 4 -o frames/"
    measure_command(*KGEN_COMMAND, "animate", "scenes.yaml", *flags.split(), directory=directory)
    frame_artifacts = [
        measure_artifacts(np.asarray(Image.open(path))) for path in directory.glob("frames/*.png")
    ]
    for name, artifacts in (
        ("photograph", measure_artifacts(photo)),
        ("worst frame", np.max(frame_artifacts, 0)),
    ):
        print("{}: {:.1%} smeared, {:.2%} outliers".format(name, *artifacts))


if __name__ == "__main__":
    run_cases(
        __doc__,
        {
            "audio_sync": benchmark_audio_sync,
            "scene_cache": benchmark_scene_cache,
            "loops": benchmark_loops,
            "parallax": benchmark_parallax,
        },
    )
