"""Count the images to which outpainting at 5:1 adds a second sun, on `mini`."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
from PIL import Image

from benchmarks.cases import run_cases
from benchmarks.metrics import Pixels, measure_discs
from benchmarks.quality.consistency import generate_image

# Water is excluded, because it reflects the sun.
LOCATIONS = "desert dunes", "green hills", "a pine forest", "rocky mountains", "a red canyon"
STEPS = 10


def iter_sunsets(directory: Path, first_seed: int = 0) -> Iterator[tuple[str, int, Pixels]]:
    """Yield the prompt, seed and pixels of images that have exactly one sun."""
    for seed, location in enumerate(itertools.cycle(LOCATIONS), first_seed):
        prompt = f"{location} at sunset, with the sun"
        pixels = generate_image(directory, prompt=prompt, seed=seed, steps=STEPS)
        if len(measure_discs(pixels)) == 1:
            yield prompt, seed, pixels


def outpaint_to_panorama(directory: Path, prompt: str, seed: int, pixels: Pixels) -> Pixels:
    Image.fromarray(pixels).save(path := directory / "source.png")
    return generate_image(
        directory, task="outpaint", image=path, prompt=prompt, seed=seed, steps=STEPS, aspect=5
    )


def has_added_sun(panorama: Pixels) -> bool:
    """Look outside the source for a bright disc, or a dim one that stands out from its sky."""
    green = np.ascontiguousarray(panorama[..., 1])
    is_sun = green > cv2.medianBlur(green, 61).astype(int) + 30
    # `measure_discs` finds bright regions, so the dim ones are drawn in white.
    contrast_image = np.repeat(255 * is_sun[..., None], 3, -1).astype(np.uint8)
    return any(
        measure_discs(panorama[:, columns])
        or any(roundness > 0.7 for _, roundness in measure_discs(contrast_image[:, columns]))
        # A sun that the source's edge cuts may be completed within 24 pixels of it.
        for columns in (slice(None, 512 - 24), slice(768 + 24, None))
    )


def benchmark_suns(directory: Path) -> None:
    sunsets = itertools.islice(iter_sunsets(directory), 20)
    count = sum(has_added_sun(outpaint_to_panorama(directory, *sunset)) for sunset in sunsets)
    print(f"{count} of 20 have a second sun")


def benchmark_sliding_windows(directory: Path) -> None:
    """Measure the method that shorter extensions use."""
    with mock.patch("kgen.generate.wide_outpainting.is_wide_extension", return_value=False):
        benchmark_suns(directory)


if __name__ == "__main__":
    run_cases(__doc__, {"suns": benchmark_suns, "sliding_windows": benchmark_sliding_windows})
