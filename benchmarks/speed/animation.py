"""Compare animation speed with the Deforum-style loop, which denoises every frame."""

import gc
import itertools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from benchmarks.baselines.deforum_loop import AnimationSettings, DeforumLoop
from benchmarks.cases import run_cases
from benchmarks.checkpoints.full_size_models import get_full_size_model
from benchmarks.metrics import Pixels
from benchmarks.processes import read_clock
from benchmarks.quality.consistency import generate_image
from benchmarks.quality.temporal_stability import (
    MOVES,
    PROMPTS,
    build_benchmark_renderer,
    write_recipe,
)
from benchmarks.speed.timing_report import HAS_GPU, print_timings
from kgen.animate.disparity import normalize_disparity
from kgen.animate.renderer import KeyframeState
from kgen.api import make
from kgen.generate.image_ops import get_tensor_size, pil_to_tensor, tensor_to_pil
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig
from kgen.video.color_matching import compute_color_statistics

CAMERA_MOVES = "zoom-in", "right", "clockwise", "zoom-out"
OVERHEAD_FRAME_COUNT = 48


def time_call(function: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start_time = read_clock()
    function(*args, **kwargs)
    return read_clock() - start_time


def benchmark_scene(directory: Path) -> None:
    """Time complete animations, including the first frame, a PNG per frame and video encoding."""
    baseline = DeforumLoop(
        BUILT_IN_DIRECTORY, BUILT_IN_DIRECTORY / "depth", "cuda" if HAS_GPU else "cpu"
    )
    times: dict[str, list[float]] = {"deforum": [], "kgen": [], "kgen-fast": []}
    for seed, move in [(0, "up"), *enumerate(CAMERA_MOVES[:3], 1)]:
        # Seed 0 is a warmup run.
        settings = AnimationSettings(
            PROMPTS[seed], MOVES[move], seed, frame_count=96 if seed else 2
        )
        job = {"recipe": str(write_recipe(settings, directory)), "model": "mini", "force": True}
        durations = [time_call(baseline.render_video, settings, directory)]
        durations += [
            time_call(make, **job, output=directory / "a.mp4", fast=f) for f in (False, True)
        ]
        for tool, seconds in zip(times, durations, strict=True):
            if seed:
                times[tool].append(seconds)
        if seed:
            print_timings(
                f"mini, four seconds, {move}", {tool: timing[-1:] for tool, timing in times.items()}
            )
    print_timings("mini, four-second scene, warm", times)


@torch.inference_mode()
def _render_kgen_frames(
    settings: AnimationSettings,
    first_frame: Pixels,
    model_manager: ModelManager,
    model: Path,
    fast: bool,
) -> Iterator[bool]:
    """Yield whether each frame was denoised. All one-time setup precedes the first yield."""
    renderer = build_benchmark_renderer(settings, model_manager, fast=fast, model=model)
    family = renderer.pipeline.model
    first_tensor = pil_to_tensor(Image.fromarray(first_frame), model_manager.device)
    for component in (family.denoiser_component, family.vae_component):
        model_manager.get_module(component)
    size = get_tensor_size(first_tensor)
    warped_noise = renderer.noise_warper.sample_field(size, torch.Generator()).to(first_tensor)
    keyframe = KeyframeState(
        index=0,
        pixels=first_tensor,
        disparity=normalize_disparity(renderer.estimate_depth(first_tensor)),
        noise=warped_noise,
        color_statistics=compute_color_statistics(first_tensor),
    )
    yield True
    for frame, next_keyframe in renderer.render_frames_after(keyframe):
        tensor_to_pil(frame)
        yield next_keyframe is not None


def _measure_seconds_per_frame(keyframe_flags: Iterator[bool]) -> float:
    """Return the mean seconds per frame from the first frame to the next keyframe."""
    next(keyframe_flags)
    start_time = read_clock()
    count = 1 + sum(1 for _ in itertools.takewhile(lambda keyframe: not keyframe, keyframe_flags))
    return (read_clock() - start_time) / count


def _iterate_round_timings(
    tool: str, model: Path, move_settings: list[AnimationSettings], first_frame: Pixels
) -> Iterator[list[float]]:
    """Yield the seconds per frame for each camera move, one list per round, indefinitely."""
    if tool == "deforum":
        loop = DeforumLoop(
            model,
            BUILT_IN_DIRECTORY / "depth",
            "cuda" if HAS_GPU else "cpu",
            encodes_prompts=HAS_GPU,
        )
        # The baseline's cost is the same for every move.
        for settings in itertools.cycle(move_settings):
            yield [
                _measure_seconds_per_frame(map(bool, loop.generate_frames(settings, first_frame)))
            ]
    model_manager = ModelManager(RuntimeConfig())
    while True:
        yield [
            _measure_seconds_per_frame(
                _render_kgen_frames(
                    settings, first_frame, model_manager, model=model, fast="fast" in tool
                )
            )
            for settings in move_settings
        ]


def benchmark_sdxl(directory: Path) -> None:
    """Time full-size SDXL per frame.

    Each move starts from a `mini` image, because random weights generate no depth structure.
    """
    model = get_full_size_model("sdxl")
    resolution = 640 if HAS_GPU else 256
    init_image = generate_image(directory, prompt=PROMPTS[0], seed=1)
    first_frame = np.asarray(Image.fromarray(init_image).resize((resolution, resolution)))
    move_settings = [
        AnimationSettings(PROMPTS[0], MOVES[move], 1, width=resolution, height=resolution)
        for move in CAMERA_MOVES
    ]
    label = f"SDXL, {resolution}², a frame"
    times = dict[str, list[float]]()
    for tool in ("deforum", "kgen", "kgen-fast"):
        for seconds in itertools.islice(
            _iterate_round_timings(tool, model, move_settings, first_frame), 3
        ):
            print(f"{label:40}{tool:24}", *(f"{timing:.3f}" for timing in seconds), flush=True)
            times.setdefault(tool, []).append(statistics.mean(seconds))
        gc.collect()
    print_timings(f"{label}, mean of four moves", times)


def benchmark_overhead(directory: Path) -> None:
    """Time a frame without its networks, beside any checkout that BASELINE_CHECKOUT names."""
    script = Path(__file__).with_name("frame_overhead.py")
    checkouts = {"baseline": os.environ.get("BASELINE_CHECKOUT"), "kgen": script.parents[2]}
    for tool, checkout in checkouts.items():
        if checkout:
            output = subprocess.check_output(
                [sys.executable, "-P", script, str(OVERHEAD_FRAME_COUNT)],
                env=os.environ | {"PYTHONPATH": str(checkout)},
            )
            seconds = float(output)
            print(f"{'854×480 frame without models':40}{tool:24}{1000 * seconds:8.0f} ms")


if __name__ == "__main__":
    cv2.setNumThreads(torch.get_num_threads())
    run_cases(
        __doc__, {"scene": benchmark_scene, "sdxl": benchmark_sdxl, "overhead": benchmark_overhead}
    )
