"""Measure anchored scenes on `mini`: the cost of a new take, continuity, and two Ray actors."""

import os
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks.cases import run_cases
from benchmarks.metrics import Pixels, measure_sharpness
from benchmarks.quality.consistency import PROMPTS, render_animation
from kgen.recipes.animation import AnimationJob
from kgen.recipes.runtime import RuntimeConfig
from kgen.runtime.parallel_executor import ParallelExecutor
from kgen.runtime.ray_executor import RayExecutor, import_local_ray
from kgen.runtime.runner import RunOptions, run_job
from kgen.storage.paths import OutputTarget

CAMERAS = "zoom-in", "right", "clockwise", "zoom-out", "left", "up", "orbit-left", "sway"
FPS = 24
SCENE_COUNT = 4
DESCRIPTION = "step {:.2f} ({:.2f} of its scene's), sharpness {:.0%}"
NEAR_SECONDS = 0.25  # The interval on each side of an anchor in which sharpness is measured.
# Set these variables to measure other recipes, or the slower native size of 256x256.
SIZE = os.environ.get("BENCHMARK_SIZE", "128x128")
FIRST_SEED = int(os.environ.get("BENCHMARK_SEED", "900"))


class AnchorContinuity(NamedTuple):
    step_ratio: float  # The step into the anchor, over the video's median step.
    scene_step_ratio: float  # The same step, over the median step of the anchor's scene.
    sharpness_ratio: float  # The mean near the anchor, over the median of the rest of its scene.


def create_scenes(seed: int, seconds: float) -> list[dict[str, Any]]:
    generator = random.Random(seed)
    choices = generator.sample(PROMPTS, SCENE_COUNT), generator.sample(CAMERAS, SCENE_COUNT)
    return [
        {"prompt": prompt, "camera": camera, "seconds": seconds, "anchor": True}
        for prompt, camera in zip(*choices, strict=True)
    ]


def measure_anchors(frames: Sequence[Pixels], fps: float) -> Iterator[AnchorContinuity]:
    """Measure each anchor but the first of `frames`, whose scenes have equal lengths."""
    steps = np.abs(np.diff(np.array(frames, np.int16), axis=0)).mean((1, 2, 3))
    sharpness = np.array([measure_sharpness(frame) for frame in frames])
    scene_length, near_count = len(frames) // SCENE_COUNT, round(NEAR_SECONDS * fps)
    for index in range(scene_length, len(frames), scene_length):
        # The scene's last third may be the closure toward the next anchor.
        scene_rest = slice(index + near_count, index + scene_length * 2 // 3)
        near_sharpness = sharpness[index - near_count : index + near_count].mean()
        yield AnchorContinuity(
            step_ratio=steps[index - 1] / np.median(steps),
            scene_step_ratio=steps[index - 1] / np.median(steps[scene_rest]),
            sharpness_ratio=near_sharpness / np.median(sharpness[scene_rest]),
        )


def benchmark_new_take(directory: Path) -> None:
    os.environ["KGEN_CACHE_SIZE"] = "1GB"

    def time_render(scenes: list[dict[str, Any]]) -> tuple[float, list[Pixels]]:
        start_time = time.process_time()
        frames = render_animation(directory, *scenes, seed=FIRST_SEED, size=SIZE)
        return time.process_time() - start_time, frames

    time_render([{"prompt": "hills", "seconds": 0.2}])  # This loads the models.
    scenes = create_scenes(FIRST_SEED, seconds=4)
    fresh_seconds, frames = time_render(scenes)
    scenes[2] |= {"seed": FIRST_SEED + 1, "camera": "spiral"}
    edit_seconds, edited_frames = time_render(scenes)
    changed_indices = np.flatnonzero((np.stack(frames) != np.stack(edited_frames)).any((1, 2, 3)))
    print(
        f"a new take of frames {8 * FPS} to {12 * FPS - 1} changes {changed_indices[0]} to "
        f"{changed_indices[-1]}, in {edit_seconds:.1f} of {fresh_seconds:.1f} CPU s: "
        f"{edit_seconds / fresh_seconds:.0%}"
    )


def benchmark_continuity(directory: Path) -> None:
    measurements, fps = [], 12
    for seed in range(FIRST_SEED, FIRST_SEED + 10):
        scenes = create_scenes(seed, seconds=2)
        frames = render_animation(directory, *scenes, seed=seed, size=SIZE, fps=fps)
        measurements += (anchors := list(measure_anchors(frames, fps)))
        descriptions = (DESCRIPTION.format(*anchor) for anchor in anchors)
        print(f"seed {seed}: {'; '.join(descriptions)}", flush=True)
    steps, scene_steps, sharpness = np.transpose(measurements)
    print("median:", DESCRIPTION.format(*np.median(measurements, 0)))
    print("worst:", DESCRIPTION.format(steps.max(), scene_steps.max(), sharpness.min()))


def benchmark_ray(directory: Path) -> None:
    """Time one and two actors of one thread each, after they have loaded the models."""
    runtime_config = RuntimeConfig(device="cpu", cache_size=0)

    def render_video(executors: list[Any], name: str, seconds: float) -> float:
        job = AnimationJob.model_validate(
            {
                "model": "mini",
                "seed": FIRST_SEED,
                "size": SIZE,
                "scenes": create_scenes(FIRST_SEED, seconds),
            }
        )
        options = RunOptions(OutputTarget(f"{directory / name}/", force=True))
        start_time = time.perf_counter()
        run_job(job, options, ParallelExecutor(runtime_config, lambda: executors), lambda _: None)
        return time.perf_counter() - start_time

    os.environ["OMP_NUM_THREADS"] = "1"
    with import_local_ray() as ray:
        ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False)
        actors: list[Any] = []
        actors += [RayExecutor(ray, runtime_config, {"num_cpus": 1}, actors) for _ in range(2)]
        for actor in actors:
            render_video([actor], "warm-up", 0.2)
        one_seconds, two_seconds = (render_video(actors[:count], f"{count}", 4) for count in (1, 2))
    is_identical = all(
        Image.open(path).tobytes() == Image.open(directory / "2" / path.name).tobytes()
        for path in directory.glob("1/*.png")
    )
    print(
        f"two actors: {two_seconds:.1f} s of {one_seconds:.1f}, {two_seconds / one_seconds:.0%}; "
        f"the same frames: {is_identical}"
    )


if __name__ == "__main__":
    run_cases(
        __doc__,
        {"new_take": benchmark_new_take, "continuity": benchmark_continuity, "ray": benchmark_ray},
    )
