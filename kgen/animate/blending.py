"""Blend two keyframes, or their noise, without ghosting or a loss of variance."""

import torch
from torch import Tensor

from kgen.video.band_limited_noise import BandLimitedNoiseWarper
from kgen.video.warp import WarpField


def blend_noise(
    warped_noise: Tensor, latent: Tensor, weight: float, noise_warper: BandLimitedNoiseWarper
) -> Tensor:
    """Blend the latent part of `warped_noise` toward `latent` by `weight`, preserving its norm."""
    current_noise = noise_warper.downsample_field(warped_noise)
    mixed_noise = torch.lerp(current_noise, latent, weight)
    mixed_noise *= torch.lerp(current_noise.norm(), latent.norm(), weight) / mixed_noise.norm()
    return noise_warper.add_to_field(warped_noise, mixed_noise - current_noise)


def blend_warped_keyframes(
    previous_pixels: Tensor,
    previous_warp: WarpField,
    next_pixels: Tensor,
    next_warp: WarpField,
    weight: float,
) -> Tensor:
    """Warp two keyframes to one viewpoint and blend them, down-weighting their disocclusions."""
    previous_weight, next_weight = (
        (1 - weight) * (1.001 - previous_warp.disocclusion_mask),
        weight * (1.001 - next_warp.disocclusion_mask),
    )
    return torch.lerp(
        previous_warp.resample_catmull_rom(previous_pixels),
        next_warp.resample_catmull_rom(next_pixels),
        next_weight / (previous_weight + next_weight),
    )
