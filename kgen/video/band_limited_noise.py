"""The noise field of `animate`, whose every pixel is denoised again at each frame.

40% of average-pooled noise is aliasing, which changes with any motion of less than a latent pixel.
The denoiser then replaces the detail instead of moving it, above all in a slow zoom. Here the
latent noise is an ideal low-pass of the field, which may therefore have half the resolution.
"""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.core.types import Size
from kgen.video.noise_warp import NoiseWarper, PooledNoiseWarper, find_source_indices
from kgen.video.stages import upload_tensor
from kgen.video.warp import WarpField

SAMPLE_PIXELS = 2  # The side length of the block of pixels that one sample of the field covers.
# The fractional parts of the multiples of each are evenly spread after only a few frames.
_DITHER_STEPS = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1
# Sums of multiples of this are exact, so they do not depend on the order of CUDA's atomic adds.
_NOISE_QUANTUM = 2.0**-10


def _advect_noise(
    noise: Tensor,
    fresh_noise: Tensor,
    x: Tensor,
    y: Tensor,
    new_fraction: Tensor,
    parameters: Tensor,
) -> Tensor:
    dither_x, dither_y, renewal_fraction = parameters
    x, y, new_fraction = (
        field[0, 0, ::SAMPLE_PIXELS, ::SAMPLE_PIXELS] for field in (x, y, new_fraction)
    )
    source = find_source_indices(x / SAMPLE_PIXELS, y / SAMPLE_PIXELS, dither_x, dither_y)
    new_fraction = new_fraction.flatten()
    has_source = (new_fraction < 1).to(noise.dtype)
    # Magnification brings new frequencies into the latents, which counts toward the renewal.
    renewal_fraction = (renewal_fraction - new_fraction).clamp_(min=0)
    old_samples, fresh_samples = noise[0].flatten(1), fresh_noise[0].flatten(1)
    fresh_samples = (fresh_samples / _NOISE_QUANTUM).round_().mul_(_NOISE_QUANTUM)
    # The k targets of one source each get 1/√k of it, plus fresh noise with a zero sum. They are
    # then independent, and magnification adds no low frequency (Chang et al. 2024, "∫-noise").
    target_counts = torch.zeros_like(has_source).scatter_add_(0, source, has_source).clamp_(min=1)
    source = source.expand_as(old_samples)
    fresh_sums = torch.zeros_like(old_samples).scatter_add_(1, source, fresh_samples * has_source)
    shared_samples = fresh_sums.mul_((renewal_fraction.sqrt() - 1) / target_counts).addcmul_(
        old_samples, ((1 - renewal_fraction) / target_counts).sqrt_()
    )
    return fresh_samples.addcmul_(shared_samples.gather(1, source), has_source).view_as(noise)


def _create_dct_matrix(frequency_count: int, length: int) -> Tensor:
    """Return the first `frequency_count` rows of the orthonormal DCT-II of `length` samples."""
    positions = (torch.arange(length, dtype=torch.float64) + 0.5) / length
    basis = torch.cos(math.pi * torch.arange(frequency_count).double()[:, None] * positions)
    return F.normalize(basis, dim=1)


@lru_cache(maxsize=8)
def _get_lowpass_matrix(latent_length: int, field_length: int) -> Tensor:
    """Return the filter along one axis. Its rows are orthonormal, so white noise stays white."""
    inverse_dct = _create_dct_matrix(latent_length, latent_length).T
    return (inverse_dct @ _create_dct_matrix(latent_length, field_length)).float()


class BandLimitedNoiseWarper(NoiseWarper):
    def _reduce_resolution(self, noise: Tensor) -> Tensor:
        """Pool the values drawn on the CPU into the field's samples, preserving unit variance."""
        if self.downscale_factor == SAMPLE_PIXELS:
            return noise
        values = noise.numpy()  # NumPy starts no thread pool that would compete with inference.
        values = values[..., ::2, :] + values[..., 1::2, :]
        return torch.from_numpy((values[..., ::2] + values[..., 1::2]) / 2)

    def sample_field(self, size: Size, generator: torch.Generator) -> Tensor:
        # The same values are drawn as for a pooled field, so a seed gives a similar video.
        return self._reduce_resolution(super().sample_field(size, generator))

    def convert_pooled_field(self, noise: Tensor) -> Tensor:
        """Return a field with the same latent noise as `noise`, a pooled field on the CPU."""
        pooled_warper = PooledNoiseWarper(self.channels, self.vae_scale_factor)
        return self.replace_in_field(
            self._reduce_resolution(noise), pooled_warper.downsample_field(noise)
        )

    def warp_field(
        self,
        noise: Tensor,
        warp: WarpField,
        fresh_noise: Tensor,
        frame_index: int,
        renewal_fraction: float = 0,
    ) -> Tensor:
        """At least `renewal_fraction` of the latent noise's variance is new."""
        dither = [frame_index * step % 1 for step in _DITHER_STEPS]
        fields = warp.x, warp.y, warp.compute_denoise_weight()
        return warp.run_stage(
            _advect_noise, noise, fresh_noise, *fields, (*dither, renewal_fraction)
        )

    def _get_lowpass_matrices(self, noise: Tensor) -> list[Tensor]:
        pool_size = self.vae_scale_factor // SAMPLE_PIXELS
        return [
            upload_tensor(_get_lowpass_matrix(length // pool_size, length), noise.device)
            for length in noise.shape[2:]
        ]

    def downsample_field(self, noise: Tensor) -> Tensor:
        vertical, horizontal = self._get_lowpass_matrices(noise)
        return (vertical @ noise) @ horizontal.T

    def add_to_field(self, noise: Tensor, latent_offset: Tensor) -> Tensor:
        vertical, horizontal = self._get_lowpass_matrices(noise)
        return (vertical.T @ (latent_offset @ horizontal)).add_(noise)
