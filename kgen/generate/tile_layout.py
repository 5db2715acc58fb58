"""The tiles of tiled diffusion, in pixels. Does not import torch."""

import math
from itertools import product

from kgen.core.types import Size
from kgen.generate.crop_regions import Box
from kgen.models.catalog import ModelSpec

MAX_TILED_PIXELS = 8192 * 8192
# An image up to this multiple of the model's native area is denoised whole.
MAX_UNTILED_AREA_RATIO = 2.5
OVERLAP_FRACTION = 1 / 8  # Of the model's native side.


def needs_tiles(size: Size, model: ModelSpec) -> bool:
    return size.pixels > MAX_UNTILED_AREA_RATIO * model.base_resolution**2


def get_tile_overlap(model: ModelSpec) -> int:
    multiple = model.size_multiple
    return math.ceil(OVERLAP_FRACTION * model.base_resolution / multiple) * multiple


def _split_axis(length: int, model: ModelSpec) -> list[tuple[int, int]]:
    """Cover `length` with equal intervals, as near to the native side as their count allows."""
    length, overlap = length // model.size_multiple, get_tile_overlap(model) // model.size_multiple
    stride = max(model.base_resolution // model.size_multiple - overlap, 1)
    count = max(round((length - overlap) / stride), 1)
    tile_length = math.ceil((length + (count - 1) * overlap) / count)
    starts = (index * (length - tile_length) // max(count - 1, 1) for index in range(count))
    return [
        (start * model.size_multiple, (start + tile_length) * model.size_multiple)
        for start in starts
    ]


def plan_tiles(size: Size, model: ModelSpec) -> list[Box]:
    """Cover `size`, a multiple of the model's `size_multiple`, with tiles of one size."""
    column_intervals, row_intervals = (_split_axis(length, model) for length in size)
    return [
        Box(left, top, right, bottom)
        for (top, bottom), (left, right) in product(row_intervals, column_intervals)
    ]
