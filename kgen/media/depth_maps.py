"""Depth map files. They hold disparity, so white is near and black is far."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from kgen.core.types import Size
from kgen.media.embedded_text import get_embedded_text
from kgen.media.images import flatten_alpha, read_image, resize_and_center_crop

MAX_LEVEL = 65_535


def is_depth_map(image: Image.Image) -> bool:
    """Return whether `image` is 16-bit grayscale, or an 8-bit file that `kgen depth` wrote."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return (
            image.mode == "I;16"
            or json.loads(get_embedded_text(image).metadata)["job"]["task"] == "depth"
        )
    return False


def convert_depth_map_to_8_bit(depth_map: Image.Image) -> Image.Image:
    """Return mode L. A 16-bit map is first scaled to the full range, which few tools fill."""
    if depth_map.mode == "I;16":
        levels = depth_map.convert("F")
        low, high = (float(level) for level in levels.getextrema())  # type: ignore[arg-type]
        if high > low:
            gain = 255 / (high - low)
            return levels.point(lambda level: level * gain + (0.5 - low * gain)).convert("L")
    return ImageOps.grayscale(flatten_alpha(depth_map, (0, 0, 0)))


def read_depth_inputs(path: Path, size: Size) -> dict[str, Any]:
    """Return the plan inputs for a depth map, cropped to `size`. `get_depth_levels` reads them.

    The 8-bit image is kept beside a 16-bit map's levels, since a resume identity has its digest.
    """
    depth_map = read_image(path, apply_profile=False, keep_16_bit=True)
    if depth_map.mode != "I;16":
        return {"depth": resize_and_center_crop(depth_map.convert("L"), size)}
    levels = depth_map.convert("F").point(lambda level: level * (255 / MAX_LEVEL))
    return {
        "depth": resize_and_center_crop(flatten_alpha(depth_map).convert("L"), size),
        "depth levels": resize_and_center_crop(levels, size).tobytes(),
    }


def get_depth_levels(inputs: Mapping[str, Any]) -> Image.Image | None:
    """Return a plan's depth map with levels from 0 to 255, in mode F if it has 16 bits."""
    if "depth levels" in inputs:
        return Image.frombytes("F", inputs["depth"].size, inputs["depth levels"])
    return inputs.get("depth")
