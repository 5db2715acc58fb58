"""Periodic boundaries for any function of an image, so that the result wraps around.

The input is extended with its opposite edges, and the two outputs for each duplicated pixel are
cross-faded. Unlike circular convolution padding, this changes no module and suits transformers.
Margins are (x, y), and 0 on an axis that does not wrap.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from kgen.core.types import Size

LANCZOS_RADIUS = 3


def _get_wrapped_indices(length: int, margin: int, device: torch.device) -> Tensor:
    return torch.arange(-margin, length + margin, device=device) % length


def pad_circular(values: Tensor, margins: tuple[int, int]) -> Tensor:
    for axis, margin in zip((-1, -2), margins, strict=True):
        if margin:
            indices = _get_wrapped_indices(values.shape[axis], margin, values.device)
            values = values.index_select(axis, indices)
    return values


def _fold_margins(values: Tensor, margin: int) -> Tensor:
    """Reverse `pad_circular` on the last axis, cross-fading each margin with the opposite edge."""
    length = values.shape[-1] - 2 * margin
    positions = torch.arange(values.shape[-1], device=values.device) + 0.5
    ramp = (torch.minimum(positions, positions.flip(0)) / (2 * margin)).clamp(max=1)
    weights = (ramp * math.pi / 2).sin().square()
    indices = _get_wrapped_indices(length, margin, values.device)
    weights = weights / weights.new_zeros(length).index_add_(0, indices, weights)[indices]
    return values.new_zeros(*values.shape[:-1], length).index_add_(-1, indices, values * weights)


def run_wrapped(
    function: Callable[[Tensor], Tensor], values: Tensor, margins: tuple[int, int]
) -> Tensor:
    """Apply `function`, which may change the resolution, to periodic (..., H, W) `values`."""
    padded_values = pad_circular(values, margins)
    output = function(padded_values)
    margin_x, margin_y = (
        margin * output.shape[-1] // padded_values.shape[-1] for margin in margins
    )
    if margin_x:
        output = _fold_margins(output, margin_x)
    return _fold_margins(output.mT, margin_y).mT if margin_y else output


def resize_wrapped(image: Image.Image, size: Size, axes: str) -> Image.Image:
    """Resize an RGB `image` with Lanczos, whose kernel wraps around on `axes`, such as "xy"."""
    if image.size == size:
        return image
    margin_x, margin_y = (
        math.ceil(LANCZOS_RADIUS * max(1, source_length / length)) if axis in axes else 0
        for axis, source_length, length in zip("xy", image.size, size, strict=True)
    )
    pixels = np.pad(np.asarray(image), ((margin_y,) * 2, (margin_x,) * 2, (0, 0)), "wrap")
    box = margin_x, margin_y, margin_x + image.width, margin_y + image.height
    return Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS, box)
