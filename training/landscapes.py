"""`mini`'s training set: rendered landscapes in many sizes and shapes, with captions and depth."""

import multiprocessing
import random
from collections.abc import Iterator

import torch
from PIL import Image
from torch import Tensor

from training.captions import generate_caption
from training.data import SIZES, Example
from training.fit import seed_everything
from training.render import render_landscape
from training.terrain import TERRAINS, build_world

VIEWS_PER_WORLD = 200
CAPTIONS_PER_IMAGE = 16
# Small images are upscaled to fill a bucket, which trains the original-size conditioning.
SMALL_SIZE_PROBABILITY = 0.1
LARGE_SIZES = ((256, 448), (256, 448), (448, 256), (320, 320))
LARGE_SIZE_PROBABILITY = 0.25


def rgb_to_pil(rgb: Tensor) -> Image.Image:
    return Image.fromarray((rgb * 255).round().byte().permute(1, 2, 0).numpy())


def _sample_size() -> tuple[int, int]:
    if random.random() < LARGE_SIZE_PROBABILITY:
        return random.choice(LARGE_SIZES)
    width, height = random.choices(SIZES, (6, 3, 1))[0]
    scale = random.uniform(0.15, 0.4) if random.random() < SMALL_SIZE_PROBABILITY else 1
    return round(width * scale), round(height * scale)


def _get_sampling_weight(disparity: Tensor, disc: str) -> float:
    """Return a sampling weight that favors images with a skyline, a sun or a moon.

    This replaces the final training on the best images in the SDXL and Kandinsky 3 papers.
    """
    has_skyline = 0.2 < (disparity == 0).float().mean() < 0.65
    return (1 if has_skyline else 0.1) * (1 if disc == "hidden" else 1.5)


def _render_world_examples(task: tuple[str, str, int]) -> list[Example]:
    seed, terrain, count = task
    seed_everything(seed)
    world = build_world(terrain)
    examples = []
    for _ in range(count):
        rgb, disparity, scene = render_landscape(world, terrain, *_sample_size())
        captions = [generate_caption(scene)[0] for _ in range(CAPTIONS_PER_IMAGE)]
        depth = Image.fromarray(disparity.numpy())
        weight = _get_sampling_weight(disparity, scene.disc)
        examples.append(
            Example(
                rgb_to_pil(rgb), captions, disparity=depth, weight=weight, disc=scene.disc_center
            )
        )
    return examples


def generate_landscapes(count: int, seed: int) -> Iterator[Example]:
    """Yield `count` examples. Each world has its own seed, so the process count has no effect."""
    terrains = list(TERRAINS)
    tasks = [
        (
            f"{seed} world {i}",
            terrains[i % len(terrains)],
            min(VIEWS_PER_WORLD, count - start_index),
        )
        for i, start_index in enumerate(range(0, count, VIEWS_PER_WORLD))
    ]
    with multiprocessing.get_context("spawn").Pool(None, torch.set_num_threads, (1,)) as pool:
        for examples in pool.imap(_render_world_examples, tasks):
            yield from examples
