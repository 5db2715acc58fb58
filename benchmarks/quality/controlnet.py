"""Measure how well `mini`'s depth ControlNet preserves composition, and its CPU time."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.stats import rankdata, spearmanr
from torch import Tensor

from benchmarks.cases import run_cases
from benchmarks.quality.consistency import generate_image
from kgen.generate.image_ops import pil_to_tensor
from kgen.models.auxiliary.control_preprocessors import create_depth_control_image
from kgen.models.auxiliary.depth import DepthModel
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig
from training.fit import seed_everything
from training.landscapes import rgb_to_pil
from training.render import SceneLabels, render_landscape
from training.terrain import World, build_world

PROMPT = "snowy mountains at night"
WORLD_COUNT = 4
VIEWS_PER_WORLD = 4
RESOLUTION = 256
VERTICAL_GRADIENT = torch.arange(RESOLUTION)[:, None].expand(-1, RESOLUTION)
MAX_GRADIENT_CORRELATION = 0.85
FIGURE_PATH = Path("docs/images/control.jpg").absolute()


def compute_rank_correlation(prediction: Tensor, ground_truth: Tensor) -> float:
    return float(spearmanr(prediction, ground_truth, None)[0])


def _render_view(
    world: World, world_index: int, seed: int, resolution: int
) -> tuple[Tensor, Tensor, SceneLabels]:
    seed_everything(f"canyon {world_index} view {seed}")
    return render_landscape(world, "canyon", resolution, resolution)


def render_noon_canyons(steep_only: bool) -> Iterator[tuple[Image.Image, Tensor]]:
    """Yield held-out canyon images at noon with their ground-truth H×W disparity.

    `steep_only` keeps the views whose disparity correlates weakly with a vertical gradient.
    """
    for world_index in range(WORLD_COUNT):
        seed_everything(f"canyons {world_index}")
        render_view = partial(_render_view, build_world("canyon"), world_index)
        thumbnails = ((seed, render_view(seed, RESOLUTION // 8)) for seed in itertools.count())
        seeds = (
            seed
            for seed, (_, disparity, scene) in thumbnails
            if scene.time == "noon"
            and (
                not steep_only
                or compute_rank_correlation(VERTICAL_GRADIENT[::8, ::8], disparity)
                < MAX_GRADIENT_CORRELATION
            )
        )
        for seed in itertools.islice(seeds, VIEWS_PER_WORLD):
            rgb, disparity, _ = render_view(seed, RESOLUTION)
            yield rgb_to_pil(rgb), disparity


def run_img2img(directory: Path, source: Image.Image, seed: int, **overrides: Any) -> Image.Image:
    source.save(path := directory / "source.png")
    job: dict[str, Any] = {"image": path, "prompt": PROMPT, "strength": 1, "seed": seed}
    return Image.fromarray(generate_image(directory, task="img2img", **job | overrides))


def compute_within_row_correlation(prediction: Tensor, ground_truth: Tensor) -> float:
    """Return the rank correlation of two H×W maps after subtracting each row's mean rank.

    This removes the vertical trend, since disparity increases downward in any landscape.
    """
    ranks = [rankdata(values).reshape(values.shape) for values in (prediction, ground_truth)]
    predicted_ranks, true_ranks = (values - values.mean(1, keepdims=True) for values in ranks)
    return float(
        (predicted_ranks * true_ranks).sum()
        / max(np.linalg.norm(predicted_ranks) * np.linalg.norm(true_ranks), 1)
    )


def benchmark_composition(directory: Path) -> None:
    """Print rank correlations with the source's ground-truth disparity, and CPU time."""
    model_manager = ModelManager(RuntimeConfig(device="cpu"))
    depth_model = DepthModel(BUILT_IN_DIRECTORY / "depth", model_manager)
    variants: dict[str, dict[str, str]] = {"plain": {}, "control": {"control": "depth"}}
    variants["control, fast"] = variants["control"] | {"fast": "true"}
    for subset_name, steep_only in ("any view", False), ("tilted or enclosed", True):
        scores = defaultdict(list)
        for seed, (source, ground_truth) in enumerate(render_noon_canyons(steep_only)):
            predictions = {"vertical gradient": (VERTICAL_GRADIENT, 0.0)}
            for name, overrides in variants.items():
                start_time = time.process_time()
                result = run_img2img(directory, source, seed, **overrides)
                seconds = time.process_time() - start_time
                predictions[name] = (
                    depth_model(pil_to_tensor(result, model_manager.device))[0, 0],
                    seconds,
                )
            for name, (prediction, seconds) in predictions.items():
                scores[name].append(
                    (
                        compute_rank_correlation(prediction, ground_truth),
                        compute_within_row_correlation(prediction, ground_truth),
                        seconds,
                    )
                )
        for name, rows in scores.items():
            overall, within_rows, seconds = np.transpose(rows)
            print(
                f"{subset_name}, {name}: {overall.mean():.3f} (min {overall.min():.3f}; "
                f"{(overall >= 0.9).sum()} of {len(rows)} reach 0.9), "
                f"{within_rows.mean():.2f} within "
                f"rows; {np.median(seconds):.2f} CPU seconds",
                flush=True,
            )


def write_figure(directory: Path) -> None:
    """Write a figure with one row for each of three worlds.

    The columns are the source, its control image, two controlled results and an uncontrolled one.
    """
    depth_model = DepthModel(
        BUILT_IN_DIRECTORY / "depth", model_manager := ModelManager(RuntimeConfig(device="cpu"))
    )
    contact_sheet = Image.new("RGB", (5 * RESOLUTION, 3 * RESOLUTION))
    for seed, (source, _) in zip(
        range(3 * VIEWS_PER_WORLD), render_noon_canyons(steep_only=True), strict=False
    ):
        if seed % VIEWS_PER_WORLD == 0:
            control_image = rgb_to_pil(
                create_depth_control_image(
                    depth_model(pil_to_tensor(source, model_manager.device))
                )[0]
            )
            control_options = {"control": "depth"}
            variants: list[dict[str, str]] = [
                control_options | {"prompt": "green hills at dawn"},
                control_options,
                {},
            ]
            results = (run_img2img(directory, source, seed, **item) for item in variants)
            for column, item in enumerate([source, control_image, *results]):
                contact_sheet.paste(
                    item, (column * RESOLUTION, seed // VIEWS_PER_WORLD * RESOLUTION)
                )
    contact_sheet.save(FIGURE_PATH, quality=88)


if __name__ == "__main__":
    run_cases(__doc__, {"composition": benchmark_composition, "figure": write_figure})
