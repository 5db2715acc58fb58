"""Runs a convolutional module on overlapping tiles when the whole image exceeds memory."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import product

import torch
from torch import Tensor

type TileWindow = tuple[slice, slice]  # A row slice and a column slice.


def _get_tile_offsets(length: int, tile_size: int, alignment: int) -> list[int]:
    """Return evenly spaced multiples of `alignment` at which tiles overlap by at least 25%."""
    if length <= tile_size:
        return [0]
    gap_count = math.ceil((length - tile_size) / (0.75 * tile_size))
    return [
        round(i * (length - tile_size) / gap_count / alignment) * alignment
        for i in range(gap_count + 1)
    ]


def plan_tile_windows(shape: Sequence[int], max_area: int, overlap: int) -> list[TileWindow]:
    """Cover `shape` with overlapping windows of at most `max_area`, minimizing their total area."""

    def list_partitions(length: int) -> list[tuple[int, int]]:
        """Return each (tile count, tile size) whose size is at least twice `overlap`."""
        counts = range(1, max(length // overlap, 2))
        return [(n, math.ceil((length + (n - 1) * overlap) / n)) for n in counts]

    def compute_cost(grid: tuple[tuple[int, int], ...]) -> tuple[int, int]:
        (row_count, height), (column_count, width) = grid
        return max(height * width, max_area), row_count * height * column_count * width

    def get_slices(length: int, count: int, tile_size: int) -> list[slice]:
        starts = (i * (length - tile_size) // max(count - 1, 1) for i in range(count))
        return [slice(start, start + tile_size) for start in starts]

    vertical, horizontal = min(product(*map(list_partitions, shape)), key=compute_cost)
    return list(product(get_slices(shape[0], *vertical), get_slices(shape[1], *horizontal)))


def blend_tiles(tiles: Iterable[Tensor], windows: list[TileWindow], shape: Sequence[int]) -> Tensor:
    """Blend (..., H, W) `tiles`, one per window of a source of `shape`, with Hann weights."""
    if len(windows) == 1:
        return next(iter(tiles))
    weighted_sum = weights = None
    for tile, (row_slice, column_slice) in zip(tiles, windows, strict=True):
        scale = tile.shape[-2] / (row_slice.stop - row_slice.start)
        if weighted_sum is None or weights is None:
            weighted_sum = tile.new_zeros(
                *tile.shape[:-2], *(round(length * scale) for length in shape)
            )
            weights = weighted_sum.new_zeros(weighted_sum.shape[-2:])
        row_weights, column_weights = (
            torch.hann_window(n + 2, periodic=False, device=tile.device)[1:-1]
            for n in tile.shape[-2:]
        )
        y, x = round(row_slice.start * scale), round(column_slice.start * scale)
        weight = row_weights[:, None] * column_weights
        window = ..., slice(y, y + len(row_weights)), slice(x, x + len(column_weights))
        weighted_sum[window] += tile * weight
        weights[window] += weight
    assert weighted_sum is not None and weights is not None
    return weighted_sum / weights


def run_tiled(
    module: Callable[[Tensor], Tensor], source: Tensor, tile_size: int, alignment: int
) -> Tensor:
    """Apply `module` to square tiles of the (..., H, W) `source`, and blend the outputs.

    Tiles have `tile_size` pixels per side and start at multiples of `alignment`.
    """
    row_slices, column_slices = (
        [
            slice(start, min(start + tile_size, length))
            for start in _get_tile_offsets(length, tile_size, alignment)
        ]
        for length in source.shape[-2:]
    )
    windows = list(product(row_slices, column_slices))
    return blend_tiles(
        (module(source[..., *window]) for window in windows), windows, source.shape[-2:]
    )
