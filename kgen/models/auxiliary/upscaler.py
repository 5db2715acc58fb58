"""Tiled image upscaling with Real-ESRGAN or any other model that spandrel supports."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import spandrel
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from kgen.core.types import Size
from kgen.errors import InputError
from kgen.models.checkpoints.formats import check_not_gguf, is_safetensors
from kgen.models.checkpoints.torch_pickle import load_tensors
from kgen.models.components import ComponentSpec, Role, convert_load_errors
from kgen.models.families.base import check_finite
from kgen.models.loader import ModelManager
from kgen.models.weights import LazyStateDict

# These four constants are in input pixels.
TILE_PADDING = 64  # Context around each tile, which is cropped from the output.
TILE_OVERLAP = 8  # Cross-fade width, for models whose receptive field exceeds the padding.
# Tile origins are multiples of this, since models use pixel unshuffle and attention windows.
TILE_ALIGNMENT = 16
TILE_SIZES = 640, 384, 192, 64  # The largest size that fits in memory is used.
VALUES_PER_PIXEL = 256  # Peak activations per output pixel: four layers of 64 channels.


class _DescriptorModule(nn.Module):
    """Wraps spandrel's descriptor, which pads and clamps, in an nn.Module for ModelManager."""

    def __init__(self, descriptor: Any) -> None:
        super().__init__()
        self.descriptor = descriptor
        self.model = descriptor.model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.descriptor(pixels)


def _load_upscaler_module(path: Path) -> _DescriptorModule:
    """Load the state dict directly, since spandrel would execute a `.pt` file as TorchScript."""
    check_not_gguf(path)
    with convert_load_errors(path), torch.inference_mode(False):
        state_dict = load_file(path) if is_safetensors(path) else load_tensors(path)
        try:
            descriptor = spandrel.MAIN_REGISTRY.load(spandrel.canonicalize_state_dict(state_dict))
        except spandrel.UnsupportedModelError:
            raise InputError(f"{path} is no upscaler that spandrel knows") from None
    if descriptor.purpose not in ("SR", "Restoration"):
        raise InputError(f"{path} is for {descriptor.purpose}, and not for enlarging whole images")
    if (descriptor.input_channels, descriptor.output_channels) != (3, 3):
        raise InputError(f"{path} does not take and give RGB; choose another upscaler")
    return _DescriptorModule(descriptor)


class _TileSpan(NamedTuple):
    """The extent of one tile along one axis."""

    input_slice: slice  # In input pixels, including the padding.
    output_slice: slice  # In output pixels.
    # The bounds of `output_slice` in input pixels, relative to `input_slice`.
    crop_bounds: tuple[float, float]
    overlap: int  # Output pixels shared with the previous tile.


def _iter_tile_spans(input_length: int, output_length: int, tile_size: int) -> Iterator[_TileSpan]:
    scale = output_length / input_length
    tile_count = (
        1 if input_length <= tile_size + 2 * TILE_PADDING else math.ceil(input_length / tile_size)
    )
    for index in range(tile_count):
        tile_start, stop = (round(output_length * n / tile_count) for n in (index, index + 1))
        start = max(tile_start - round(TILE_OVERLAP * scale), 0)
        input_start = (
            max(math.floor(start / scale) - TILE_PADDING, 0) // TILE_ALIGNMENT * TILE_ALIGNMENT
        )
        input_slice = slice(input_start, min(math.ceil(stop / scale) + TILE_PADDING, input_length))
        crop_bounds = (
            start * input_length / output_length - input_start,
            stop * input_length / output_length - input_start,
        )
        yield _TileSpan(
            input_slice=input_slice,
            output_slice=slice(start, stop),
            crop_bounds=crop_bounds,
            overlap=tile_start - start,
        )


def _compute_blend_weights(span: _TileSpan) -> np.ndarray:
    return np.minimum(
        np.arange(1, span.output_slice.stop - span.output_slice.start + 1) / (span.overlap + 1), 1
    )


class Upscaler:
    def __init__(
        self, path: Path, model_manager: ModelManager, requested_tile_size: int | None = None
    ) -> None:
        module = _load_upscaler_module(path)
        role: Role = "autoencoder" if module.descriptor.supports_half else "exact"
        weights = LazyStateDict.from_tensors(module.state_dict())
        self._component = ComponentSpec(
            path, role, lambda: _DescriptorModule, lambda: deepcopy(module), lambda: weights
        )
        self._model_manager = model_manager
        self._scale = module.descriptor.scale
        fitting_sizes = (
            tile_size
            for tile_size in TILE_SIZES
            if self._estimate_activation_bytes((tile_size + 2 * TILE_PADDING + TILE_ALIGNMENT) ** 2)
            <= model_manager.get_available_bytes(self._component)
        )
        self._tile_size = requested_tile_size or next(fitting_sizes, TILE_SIZES[-1])

    def _estimate_activation_bytes(self, pixel_count: int) -> int:
        value_count = VALUES_PER_PIXEL * max(self._scale, 2) ** 2 * pixel_count
        return value_count * self._model_manager.get_dtype(self._component).itemsize

    def _upscale_tile(self, pixels: Tensor) -> Image.Image:
        module = self._model_manager.get_module(
            self._component, self._estimate_activation_bytes(pixels[0, 0].numel())
        )
        output = module((pixels / 2 + 0.5).to(self._model_manager.get_dtype(self._component)))
        uint8_pixels = (check_finite(output.float(), "upscaler")[0] * 255).round().byte()
        return Image.fromarray(uint8_pixels.permute(1, 2, 0).cpu().numpy())

    def __call__(
        self, pixels: Tensor, size: Size, on_tile: Callable[[int, int], None]
    ) -> Image.Image:
        """Upscale `pixels`, of shape (1, 3, H, W) in [-1, 1], to an RGB image of `size`.

        The model runs once per tile at its native scale, and Lanczos resampling gives the final
        size. `on_tile` receives the completed and total tile counts.
        """
        output = Image.new("RGB", size)
        scale = self._scale
        row_spans = _iter_tile_spans(pixels.shape[2], size.height, self._tile_size)
        tiles = list(
            product(row_spans, _iter_tile_spans(pixels.shape[3], size.width, self._tile_size))
        )
        for done_count, (y_span, x_span) in enumerate(tiles, 1):
            tile = self._upscale_tile(
                pixels[..., y_span.input_slice, x_span.input_slice].to(self._model_manager.device)
            )
            left, right = x_span.crop_bounds
            top, bottom = y_span.crop_bounds
            mask = Image.fromarray(
                (
                    255 * np.outer(_compute_blend_weights(y_span), _compute_blend_weights(x_span))
                ).astype(np.uint8)
            )
            box = scale * left, scale * top, scale * right, scale * bottom
            tile = tile.resize(mask.size, Image.Resampling.LANCZOS, box)
            output.paste(tile, (x_span.output_slice.start, y_span.output_slice.start), mask)
            on_tile(done_count, len(tiles))
        return output
