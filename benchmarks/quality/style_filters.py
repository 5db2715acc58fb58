"""Style filters that turn rendered landscapes into LoRA training sets for `mini`.

Each filter maps a 256×256×3 float RGB array in [0, 1] to an unclipped array of the same shape.
"""

import json
import random
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.quality.scene_classifier import render_held_out_views
from training.captions import generate_caption
from training.landscapes import rgb_to_pil
from training.render import SceneLabels

RESOLUTION = 256
TILE_SIZE = 16  # pixels


def _detect_edges(rgb: np.ndarray) -> np.ndarray:
    """Return H×W×1 edge strength in [0, 1]. The square root amplifies edges in night scenes."""
    smooth = cv2.GaussianBlur(np.sqrt(rgb), (0, 0), 1.6)
    gradient_magnitude = np.hypot(*np.gradient(smooth, axis=(0, 1))).max(2, keepdims=True)
    return np.clip((gradient_magnitude - 0.007) / 0.01, 0, 1)


def apply_ink_filter(rgb: np.ndarray) -> np.ndarray:
    """Draw dark outlines over a blurred, lightened image with a cream tint."""
    background = (0.55 + 0.45 * cv2.GaussianBlur(rgb, (0, 0), 2.5)) * (1, 0.96, 0.84)
    return background + _detect_edges(rgb) * ((0.16, 0.1, 0.08) - background)


def apply_neon_filter(rgb: np.ndarray) -> np.ndarray:
    """Draw glowing cyan edges over a darkened, purple-tinted image."""
    edges = _detect_edges(rgb)
    glow = cv2.GaussianBlur(edges, (0, 0), 5)[..., None]
    return rgb * (0.6, 0.25, 0.6) + edges * (0.1, 0.8, 0.7) + glow * (0.3, 0.1, 0.5)


def apply_mosaic_filter(rgb: np.ndarray) -> np.ndarray:
    """Average the image over square tiles and darken the grid lines between them."""
    means = cv2.resize(rgb, None, fx=1 / TILE_SIZE, fy=1 / TILE_SIZE, interpolation=cv2.INTER_AREA)
    tiles = means.repeat(TILE_SIZE, 0).repeat(TILE_SIZE, 1)
    grid_lines = np.arange(RESOLUTION) % TILE_SIZE < 3
    return np.where((grid_lines | grid_lines[:, None])[..., None], 0.4 * tiles, tiles)


STYLE_FILTERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ink": apply_ink_filter,
    "neon": apply_neon_filter,
    "mosaic": apply_mosaic_filter,
}


def apply_style(image: Image.Image, style: str) -> Image.Image:
    rgb = STYLE_FILTERS[style](np.asarray(image, np.float32) / 255)
    return Image.fromarray((255 * rgb.clip(0, 1)).round().astype(np.uint8))


def render_scenes(seed_prefix: str, count: int) -> list[tuple[Image.Image, SceneLabels]]:
    """Render `count` scenes, each from a separate world.

    Of four views per world, the one whose sky fraction is closest to 0.4 is selected.
    """
    views = list(
        render_held_out_views(
            seed_prefix, world_count=count, views_per_world=4, resolution=RESOLUTION
        )
    )
    selected_views = (
        min(views[n : n + 4], key=lambda view: abs(float((view[1] == 0).float().mean()) - 0.4))
        for n in range(0, len(views), 4)
    )
    return [(rgb_to_pil(rgb), scene) for rgb, _, scene in selected_views]


def write_style_dataset(
    directory: Path, style: str, rendered: list[tuple[Image.Image, SceneLabels]]
) -> Path:
    """Write the styled images and a `metadata.jsonl`, which diffusers' script also reads."""
    directory.mkdir(parents=True)
    random.seed(0)
    with (directory / "metadata.jsonl").open("w") as metadata_file:
        for index, (image, scene) in enumerate(rendered):
            apply_style(image, style).save(directory / f"{index}.png")
            row = {
                "file_name": f"{index}.png",
                "text": generate_caption(scene, random_word_probability=0)[0],
            }
            print(json.dumps(row), file=metadata_file)
    return directory
