"""Compare the flicker, motion and sharpness of kgen and the Deforum-style loop on `mini`."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.baselines.deforum_loop import AnimationSettings, DeforumLoop
from benchmarks.metrics import (
    Flow,
    Pixels,
    measure_flicker,
    measure_motion_ratio,
    measure_sharpness,
)
from kgen.animate.renderer import AnimationRenderer, accumulate_transforms
from kgen.generate.image_ops import tensor_to_pil
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.checkpoints.checkpoint import download_model
from kgen.models.families.factory import create_model_family
from kgen.models.loader import ModelManager
from kgen.recipes.importers.deforum.convert import convert_settings
from kgen.recipes.merge import load_animation_job
from kgen.recipes.runtime import RuntimeConfig
from kgen.recipes.yaml_loader import YamlDocument
from kgen.tasks.animate import TASK
from kgen.tasks.animate_rendering import build_renderer
from kgen.tasks.base import LoadedModels, PlanOptions
from kgen.video.warp import compute_warp_field

# Values are in Deforum's units. At 24 fps each approximates the camera preset of that name.
MOVES: dict[str, dict[str, float]] = {
    "zoom-in": {"translation_z": 2},
    "zoom-out": {"translation_z": -1.75},
    "right": {"translation_x": 2.8},
    "up": {"translation_y": 1.35},
    "pan-left": {"rotation_3d_y": -0.45},
    "clockwise": {"rotation_3d_z": 0.33},
}
PROMPTS = (
    "snowy mountains at noon", "a pine forest at sunset", "a red canyon at dawn",
    "green hills at noon with clouds", "a mountain lake at sunset", "desert dunes at noon",
    "rocky mountains at dawn",
)  # fmt: skip


def write_recipe(settings: AnimationSettings, directory: Path) -> Path:
    """Convert `settings` to a kgen recipe with the Deforum importer, and return its path."""
    deforum_settings = {axis: f"0:({step})" for axis, step in settings.motion.items()} | {
        "W": settings.width, "H": settings.height, "fps": 24, "max_frames": settings.frame_count,
        "seed": settings.seed,
        "animation_mode": "3D", "prompts": {"0": settings.prompt}, "steps": settings.steps,
        "strength_schedule": f"0:({1 - settings.strength})", "scale": settings.guidance_scale,
        "diffusion_cadence": settings.cadence,
    }  # fmt: skip
    (directory / "settings.txt").write_text(json.dumps(deforum_settings))
    (directory / "recipe.yaml").write_text(
        convert_settings(directory / "settings.txt", directory)[0]
    )
    return directory / "recipe.yaml"


def build_benchmark_renderer(
    settings: AnimationSettings, model_manager: ModelManager, fast: bool, model: Path | str = "mini"
) -> AnimationRenderer:
    flags = {"model": str(model), "depth": "mini", "fast": fast}
    with tempfile.TemporaryDirectory() as directory:
        job = load_animation_job(YamlDocument(write_recipe(settings, Path(directory))), flags)
    plan = TASK.create_plan(job, PlanOptions(), lambda _: None)
    family = create_model_family(
        replace(download_model(plan.models["model"].model), fast=fast), model_manager
    )
    return build_renderer(
        plan,
        LoadedModels(model_manager, {"model": family}, {"depth": BUILT_IN_DIRECTORY / "depth"}),
    )


@torch.inference_mode()
def generate_kgen_frames(
    settings: AnimationSettings, model_manager: ModelManager, fast: bool = False
) -> Iterator[tuple[Pixels, Flow | None]]:
    renderer = build_benchmark_renderer(settings, model_manager, fast)
    timeline = renderer.timeline
    keyframe = renderer.start_shot(0)
    yield np.asarray(tensor_to_pil(keyframe.pixels)), None
    coordinates = np.stack(np.meshgrid(np.arange(settings.width), np.arange(settings.height)), -1)
    for index, (image, next_keyframe) in enumerate(renderer.render_frames_after(keyframe), 1):
        warp = compute_warp_field(
            keyframe.disparity, accumulate_transforms([timeline[index]], 24, keyframe.disparity)[0]
        )
        flow = torch.stack([warp.x, warp.y], -1)[0, 0].cpu().numpy() - coordinates
        yield np.asarray(tensor_to_pil(image)), flow.astype(np.float32)
        keyframe = next_keyframe or keyframe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[301, 302, 303])
    parser.add_argument("--frames", type=int, default=48)
    parser.add_argument("--tools", nargs="+", default=["kgen", "kgen-fast", "deforum"])
    parser.add_argument("--sheets", type=Path, help="a directory for a contact sheet of each tool")
    arguments = parser.parse_args()
    model_manager = ModelManager(RuntimeConfig())
    tools = {
        "kgen": lambda settings: generate_kgen_frames(settings, model_manager),
        "kgen-fast": lambda settings: generate_kgen_frames(settings, model_manager, fast=True),
        "deforum": DeforumLoop(
            BUILT_IN_DIRECTORY, BUILT_IN_DIRECTORY / "depth", model_manager.device.type
        ).generate_frames,
    }
    for tool in arguments.tools:
        scores = []
        rows = []
        for seed in arguments.seeds:
            for move_index, (move, motion) in enumerate(MOVES.items()):
                prompt = PROMPTS[(seed + move_index) % len(PROMPTS)]
                settings = AnimationSettings(
                    prompt, motion, seed=10 * seed + move_index, frame_count=arguments.frames
                )
                frames, flows = zip(*tools[tool](settings), strict=True)
                scores.append(
                    (
                        measure_flicker(frames, flows[1:]),
                        measure_motion_ratio(frames, flows[1:]),
                        measure_sharpness(frames[-1]) / measure_sharpness(frames[0]),
                    )
                )
                print(
                    "{:10}{:10} seed {:5}: flicker {:.2f}, motion {:.0%}, sharpness {:.0%}".format(
                        tool, move, settings.seed, *scores[-1]
                    ),
                    flush=True,
                )
                rows.append(
                    np.hstack([frames[round(i)] for i in np.linspace(0, len(frames) - 1, 6)])
                )
        flickers, motions, sharpness_ratios = zip(*scores, strict=True)
        print(
            f"{tool}: flicker {statistics.mean(flickers):.2f}, "
            f"motion {statistics.mean(motions):.0%}, "
            f"sharpness {statistics.geometric_mean(sharpness_ratios):.0%} "
            f"({min(sharpness_ratios):.0%} to {max(sharpness_ratios):.0%})"
        )
        if arguments.sheets:
            Image.fromarray(np.vstack(rows)).save(arguments.sheets / f"{tool}.png")


if __name__ == "__main__":
    main()
