"""Noise warping, so that consecutive frames denoise the same content with the same noise.

A noise field is 1×C×H×W white noise, finer than the latents. It moves by whole samples, because
interpolated noise is spatially correlated and degrades the image (Burgert et al. 2025,
"Go-with-the-Flow").
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.core.types import Size
from kgen.video.warp import WarpField

# Multiples of its inverse powers form a low-discrepancy sequence in the unit square.
_PLASTIC_RATIO = 1.324717957


def find_source_indices(
    x: Tensor, y: Tensor, dither_x: Tensor | float, dither_y: Tensor | float
) -> Tensor:
    """Return the flat index of the sample nearest to each of the H×W coordinates `x` and `y`.

    The dither, from 0 to 1, varies the rounding by frame, so that subpixel motion accumulates.
    """
    height, width = x.shape
    column = (x + dither_x).clamp_(0, width - 1).long()
    row = (y + dither_y).clamp_(0, height - 1).long()
    return column.add_(row, alpha=width).flatten()


@dataclass(frozen=True)
class NoiseWarper(ABC):
    """Samples and warps noise fields, and converts between a field and latent noise."""

    channels: int
    vae_scale_factor: int

    @property
    def downscale_factor(self) -> int:
        """The side length, in pixels, of the block for which one random value is drawn."""
        return 1 if self.channels <= 4 else 2

    def sample_field(self, size: Size, generator: torch.Generator) -> Tensor:
        """Sample the field of an image of `size`, on the CPU."""
        width, height = (side // self.downscale_factor for side in size)
        return torch.randn(1, self.channels, height, width, generator=generator)

    @abstractmethod
    def warp_field(
        self, noise: Tensor, warp: WarpField, fresh_noise: Tensor, frame_index: int
    ) -> Tensor:
        """Warp the field `noise`. New content takes `fresh_noise`, which may be on the CPU."""

    @abstractmethod
    def downsample_field(self, noise: Tensor) -> Tensor:
        """Return the latent noise of the field `noise`, with the same variance."""

    @abstractmethod
    def add_to_field(self, noise: Tensor, latent_offset: Tensor) -> Tensor:
        """Return the field nearest to `noise` whose latent noise is greater by `latent_offset`."""

    def replace_in_field(self, noise: Tensor, latent_noise: Tensor) -> Tensor:
        return self.add_to_field(noise, latent_noise - self.downsample_field(noise))


class PooledNoiseWarper(NoiseWarper):
    """Latent noise is the average of a block of the field. `vid2vid` uses this."""

    @property
    def _pool_size(self) -> int:
        return self.vae_scale_factor // self.downscale_factor

    def warp_field(
        self, noise: Tensor, warp: WarpField, fresh_noise: Tensor, frame_index: int
    ) -> Tensor:
        factor = self.downscale_factor
        x, y, disocclusion_mask = (
            field[0, 0, ::factor, ::factor] for field in (warp.x, warp.y, warp.disocclusion_mask)
        )
        dither = (frame_index / _PLASTIC_RATIO**power % 1 for power in (1, 2))
        source = find_source_indices(x / factor, y / factor, *dither)
        # When several pixels have the same source, only the first keeps its noise.
        target = torch.arange(len(source), device=noise.device)
        target = torch.where(disocclusion_mask.flatten() < 1, target, len(source))
        first_target = torch.full_like(source, len(source) - 1).scatter_reduce_(
            0, source, target, "amin"
        )
        keeps_noise = (first_target.gather(0, source) == target).view_as(x)
        samples = noise[0].flatten(1)
        warped_noise = samples.gather(1, source.expand_as(samples)).view_as(noise)
        return torch.where(keeps_noise, warped_noise, fresh_noise.to(noise.device))

    def downsample_field(self, noise: Tensor) -> Tensor:
        return F.avg_pool2d(noise, self._pool_size) * self._pool_size

    def add_to_field(self, noise: Tensor, latent_offset: Tensor) -> Tensor:
        return noise + F.interpolate(latent_offset / self._pool_size, scale_factor=self._pool_size)
