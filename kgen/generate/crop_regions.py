"""Crop regions for inpainting and outpainting, in input image pixels. Does not import torch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from kgen.core.types import Size

CONTEXT_FRACTION = 0.35  # Context on each side of a mask, as a fraction of the mask's extent.


class Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> Size:
        return Size(self.right - self.left, self.bottom - self.top)


def _center_interval(low: int, high: int, length: int, limit: int) -> tuple[int, int]:
    """Return an interval of `length` centered on [low, high), shifted to lie within [0, limit)."""
    length = min(length, limit)
    start = min(max((low + high - length) // 2, 0), limit - length)
    return start, start + length


def get_inpaint_window(mask: Box, image_size: Size, base_resolution: int) -> Box:
    """Return the mask's bounding box with context, at least `base_resolution` on each side."""
    width, height = (
        max(base_resolution, round(extent * (1 + 2 * CONTEXT_FRACTION))) for extent in mask.size
    )
    width, height = max(width, height // 2), max(height, width // 2)
    left, right = _center_interval(mask.left, mask.right, width, image_size.width)
    top, bottom = _center_interval(mask.top, mask.bottom, height, image_size.height)
    return Box(left, top, right, bottom)


def _cover_interval(low: int, high: int, window_length: int) -> list[tuple[int, int]]:
    """Return intervals of `window_length` that cover [low, high) and overlap by a third or more."""
    gap_count = max(0, math.ceil((high - low - window_length) / (window_length * 2 / 3)))
    starts = [
        low + round(i * (high - low - window_length) / max(gap_count, 1))
        for i in range(gap_count + 1)
    ]
    return [(start, min(start + window_length, high)) for start in starts]


def get_outpaint_window_length(source_box: Box, base_resolution: int) -> int:
    return max(min(source_box.size), base_resolution // 2)


def iter_outpaint_windows(source_box: Box, canvas: Size, base_resolution: int) -> Iterator[Box]:
    """Yield windows that extend `source_box` to the canvas, each about half over known pixels.

    A window spans the image's shorter side, so that the model sees content at its usual scale.
    """
    window_length = get_outpaint_window_length(source_box, base_resolution)
    low, high = [source_box.left, source_box.top], [source_box.right, source_box.bottom]
    for axis, limit in enumerate(canvas):
        cross_intervals = _cover_interval(low[1 - axis], high[1 - axis], window_length)
        for forward in (True, False):
            while remaining_pixels := (limit - high[axis] if forward else low[axis]):
                step = math.ceil(
                    remaining_pixels / math.ceil(remaining_pixels / (window_length // 2))
                )
                if forward:
                    high[axis] += step
                    start, end = max(high[axis] - window_length, low[axis]), high[axis]
                else:
                    low[axis] -= step
                    start, end = low[axis], min(low[axis] + window_length, high[axis])
                for cross_start, cross_end in cross_intervals:
                    yield (
                        Box(cross_start, start, cross_end, end)
                        if axis
                        else Box(start, cross_start, end, cross_end)
                    )
