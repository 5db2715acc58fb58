"""Measure `--hires`, `--seamless` and the cost of tiled diffusion on `mini`."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks.cases import run_cases
from benchmarks.metrics import measure_sharpness
from benchmarks.quality.consistency import PROMPTS, generate_image
from kgen.core.types import Size
from kgen.generate.tile_layout import plan_tiles
from kgen.models.catalog import MODELS

TWENTY_PROMPTS = [*PROMPTS[0:20:2], *PROMPTS[21:40:2]]
# Steps are compared at the same position in the neighboring latent pixels, since the VAE's output
# varies with that position.
NEIGHBOR_OFFSETS = -16, -8, 8, 16


def measure_composition_error(first: Image.Image, second: Image.Image) -> float:
    """Return the mean absolute 8-bit difference at 32×32."""
    first_levels, second_levels = (
        np.asarray(image.resize((32, 32), Image.Resampling.BOX), float) for image in (first, second)
    )
    return float(np.abs(first_levels - second_levels).mean())


def _measure_steps(images: Iterable[Image.Image], axis: str) -> NDArray[np.float64]:
    """Return the mean difference of each column or row from the previous one, which wraps."""
    index = "yx".index(axis)
    arrays = (np.asarray(image, float) for image in images)
    return np.mean(
        [np.abs(array - np.roll(array, 1, index)).mean((1 - index, 2)) for array in arrays], 0
    )


def _get_step_ratio(steps: NDArray[np.float64], position: int) -> float:
    return float(
        steps[position] / steps.take(np.add(position, NEIGHBOR_OFFSETS), mode="wrap").mean()
    )


def measure_wrap_ratio(images: Sequence[Image.Image], axis: str, position: int = 0) -> float:
    return _get_step_ratio(_measure_steps(images, axis), position)


def measure_tile_border_ratio(images: Sequence[Image.Image]) -> float:
    """Return the largest ratio of the mean step at a tile's border to the steps beside it."""
    size, ratios = Size(*images[0].size), []
    for index, axis in enumerate("xy"):
        steps = _measure_steps(images, axis)
        borders = {edge for tile in plan_tiles(size, MODELS["mini"]) for edge in tile[index::2]}
        ratios += [_get_step_ratio(steps, border) for border in borders - {0, size[index]}]
    return max(ratios)


def generate_twenty_images(directory: Path, **job: Any) -> list[Image.Image]:
    return [
        Image.fromarray(generate_image(directory, prompt=prompt, seed=seed, steps=10, **job))
        for seed, prompt in enumerate(TWENTY_PROMPTS)
    ]


def benchmark_hires(directory: Path) -> None:
    small_images = generate_twenty_images(directory, size="192x192")
    large_images = generate_twenty_images(directory, size="192x192", hires=4)
    errors = list(map(measure_composition_error, small_images, large_images))
    lanczos_images = [image.resize((768, 768), Image.Resampling.LANCZOS) for image in small_images]
    sharpness_ratios = [
        measure_sharpness(np.asarray(large)) / measure_sharpness(np.asarray(lanczos))
        for large, lanczos in zip(large_images, lanczos_images, strict=True)
    ]
    print(f"difference at 32×32: mean {mean(errors):.1f}, max {max(errors):.1f} levels")
    print(
        f"sharpness over Lanczos: {geometric_mean(sharpness_ratios):.1f}×, "
        f"min {min(sharpness_ratios):.1f}×"
    )
    # Scene content alone moves one image's ratio, which the images without tiles show.
    for name, images in (("--hires", large_images), ("Lanczos", lanczos_images)):
        print(
            f"{name}, worst tile border: {measure_tile_border_ratio(images):.2f} over all images, "
            f"{max(measure_tile_border_ratio([image]) for image in images):.2f} in one"
        )


def benchmark_seamless(directory: Path) -> None:
    for axes in (None, "x", "xy"):
        images = generate_twenty_images(directory, size="192x192", seamless=axes)
        for axis in axes or "xy":
            wrap_ratio, center_ratio = (
                max(measure_wrap_ratio([image], axis, position) for image in images)
                for position in (0, 96)
            )
            print(
                f"--seamless {axes or 'unset'}, step at the {axis} wrap: "
                f"{measure_wrap_ratio(images, axis):.2f} over all images, "
                f"{wrap_ratio:.2f} in one ({center_ratio:.2f} at its center)"
            )


def benchmark_tiling_cost(directory: Path) -> None:
    job: dict[str, Any] = {"prompt": PROMPTS[0], "seed": 1, "steps": 10}
    Image.fromarray(generate_image(directory, **job)).save(source := directory / "source.png")

    def measure_cpu_seconds(scale: int) -> float:
        start = time.process_time()
        generate_image(directory, task="img2img", image=source, scale=scale, **job)
        return time.process_time() - start

    measure_cpu_seconds(1)
    for scale in (2, 4):
        plain_seconds = sum(measure_cpu_seconds(1) for _ in range(scale**2))
        ratio = measure_cpu_seconds(scale) / plain_seconds
        print(f"--scale {scale}: {ratio:.2f} times the CPU time of {scale**2} plain calls")


if __name__ == "__main__":
    run_cases(
        __doc__,
        {"hires": benchmark_hires, "seamless": benchmark_seamless, "cost": benchmark_tiling_cost},
    )
