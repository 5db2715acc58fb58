"""Tiled diffusion, for images that exceed the model's resolution or wrap around.

Bar-Tal et al. 2023, "MultiDiffusion": the tiles share one latent image and one noise field, and
their predictions are blended at every step. Pixels stay in host memory and go to the device one
tile at a time, so VRAM use does not depend on the image's size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.core.denoising import DenoiseFn
from kgen.core.types import PromptPair, Size
from kgen.generate.crop_regions import Box
from kgen.generate.image_ops import get_tensor_size, pad_to_size
from kgen.generate.image_pipeline import ImagePipeline
from kgen.generate.seamless import pad_circular, run_wrapped
from kgen.generate.tile_layout import get_tile_overlap, plan_tiles
from kgen.models.families.base import InpaintConditioning
from kgen.models.schedulers import SchedulerAdapter
from kgen.models.tiling import TileWindow, blend_tiles

# Each tile's step cache holds its features in VRAM, so only this many tiles get one.
MAX_CACHED_TILES = 9


def _get_window(tile: Box, scale: int = 1) -> TileWindow:
    left, top, right, bottom = (coordinate // scale for coordinate in tile)
    return slice(top, bottom), slice(left, right)


def remove_color_drift(
    generated: Tensor, source: Tensor, cell_size: int, wrap_axes: str = ""
) -> Tensor:
    """Restore the low frequencies of `source`. Each tile's colors drift in their own direction."""

    def apply_low_pass(values: Tensor) -> Tensor:
        shape = values.shape[-2:]
        cell_counts = [math.ceil(length / cell_size) for length in shape]
        cells = F.interpolate(values, cell_counts, mode="bilinear", antialias=True)
        return F.interpolate(cells, shape, mode="bicubic")

    margins = 4 * cell_size * ("x" in wrap_axes), 4 * cell_size * ("y" in wrap_axes)
    return generated - run_wrapped(apply_low_pass, generated - source, margins)


@dataclass(frozen=True)
class TiledPipeline(ImagePipeline):
    """For `generate_batch`, `denoise_image` and `denoise_differential`."""

    is_tiled: bool = True
    wrap_axes: str = ""  # "x", "y" or "xy". A side that wraps must need no padding.

    @classmethod
    def from_pipeline(cls, pipeline: ImagePipeline, **options: Any) -> Self:
        values = {field.name: getattr(pipeline, field.name) for field in fields(pipeline)}
        return cls(**values | options)

    def _get_wrap_margins(self, scale: int = 1) -> tuple[int, int]:
        margin = get_tile_overlap(self.model.model) // scale
        return margin * ("x" in self.wrap_axes), margin * ("y" in self.wrap_axes)

    def _plan_tiles(self, size: Size) -> list[Box]:
        """Return the tiles of an image of `size` with its wrap margins."""
        margin_x, margin_y = self._get_wrap_margins()
        size = Size(size.width + 2 * margin_x, size.height + 2 * margin_y)
        return plan_tiles(size, self.model.model) if self.is_tiled else [Box(0, 0, *size)]

    def _map_tiles(
        self, function: Callable[[Box, Tensor], Tensor], source: Tensor, scale: int
    ) -> Tensor:
        """Apply `function` to each tile of `source`, which has `scale` pixels per element."""
        tiles = self._plan_tiles(get_tensor_size(source).scale_by(scale))
        windows = [_get_window(tile, scale) for tile in tiles]

        def run_tiles(padded_source: Tensor) -> Tensor:
            outputs = map(function, tiles, (padded_source[..., *window] for window in windows))
            return blend_tiles(outputs, windows, padded_source.shape[-2:])

        return run_wrapped(run_tiles, source, self._get_wrap_margins(scale))

    def encode_pixels(self, pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
        device = self.model.model_manager.device
        return self._map_tiles(
            lambda _, tile: self.model.encode_pixels(tile.to(device), generator), pixels, 1
        )

    def decode_latents(self, latents: Tensor) -> Tensor:
        return self._map_tiles(
            lambda _, tile: self.model.decode_latents(tile).cpu(),
            latents,
            self.model.latent_space.vae_scale_factor,
        )

    def create_scheduler(self, size: Size, strength: float = 1) -> SchedulerAdapter:
        """A flow model's shift depends on the size of a forward pass, which is one tile."""
        return super().create_scheduler(self._plan_tiles(size)[0].size, strength)

    def build_denoiser(
        self,
        size: Size,
        last_timestep: float,
        inpaint: InpaintConditioning | None = None,
        batch_prompts: list[PromptPair] | None = None,
    ) -> DenoiseFn:
        assert inpaint is None
        tiles, device = self._plan_tiles(size), self.model.model_manager.device
        inpaint = self.build_full_mask_conditioning(tiles[0].size)
        control_images = [
            (control, pad_circular(pad_to_size(image.cpu(), size), self._get_wrap_margins()))
            for control in self.controls
            if (image := control.control_image) is not None
        ]

        def build_tile_denoiser(tile: Box) -> DenoiseFn:
            controls = tuple(
                replace(control, control_image=image[..., *_get_window(tile)].to(device))
                for control, image in control_images
            )
            return ImagePipeline.build_denoiser(
                replace(self, controls=controls), tile.size, last_timestep, inpaint, batch_prompts
            )

        # A denoiser holds caches, so it serves one tile, and is kept only if it saves much time.
        keeps_denoisers = len(tiles) <= (
            MAX_CACHED_TILES if self.model.optimizations.step_cache else 1
        )
        get_denoiser = cache(build_tile_denoiser) if keeps_denoisers else build_tile_denoiser

        def denoise_tile(timestep: Tensor, tile: Box, latents: Tensor) -> Tensor:
            return get_denoiser(tile)(latents.contiguous(), timestep)

        return lambda latents, timestep: self._map_tiles(
            partial(denoise_tile, timestep), latents, self.model.latent_space.vae_scale_factor
        )
