"""Fine-tune the VAE decoder to produce sharp edges from UNet-generated latents.

The encoder is frozen, so the UNets' latent space does not change.
"""

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from diffusers import AutoencoderTiny
from torch import Tensor, nn
from torch.func import functional_call

from training.data import Bucket
from training.vae import (
    VAE_SCALE_FACTOR,
    apply_high_pass,
    compute_latent_consistency_loss,
    compute_reconstruction_loss,
    forward_with_dead_relu_loss,
    sample_edge_crops,
)

ADVERSARIAL_WEIGHT = 0.07


def build_discriminator() -> nn.Module:
    """Build a PatchGAN discriminator. Its input is high-passed, so it ignores color and layout."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in ((3, 24), (24, 48), (48, 64)):
        layers += [nn.Conv2d(in_channels, out_channels, 4, 2, 1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(64, 1, 1))


def compute_gradient_statistics(images: Tensor) -> Tensor:
    """Return the maximum and twice the mean gradient magnitude per 6×6 patch, as two channels.

    `images` is N×3×H×W. Blur lowers the maximum, and halos raise the mean.
    """
    gradient_y, gradient_x = images.diff(dim=2)[..., 1:], images.diff(dim=3)[..., 1:, :]
    magnitude = ((gradient_y.square() + gradient_x.square()).mean(1, keepdim=True) + 1e-6).sqrt()
    return torch.cat([F.max_pool2d(magnitude, 6, 3), 2 * F.avg_pool2d(magnitude, 6, 3)], 1)


def _compute_equivariance_loss(vae: AutoencoderTiny, images: Tensor) -> Tensor:
    """Penalize high-frequency changes when shifted `images` are encoded and decoded again.

    Synthesized detail tends to align with the latent grid, which causes texture sticking in videos.
    """
    top, left = random.randint(0, VAE_SCALE_FACTOR - 1), random.randint(1, VAE_SCALE_FACTOR - 1)
    shifted = images[..., top : top - VAE_SCALE_FACTOR, left : left - VAE_SCALE_FACTOR]
    round_trip = vae.decoder(vae.encoder(shifted.detach())).float()
    return apply_high_pass(round_trip - shifted, 5).abs().mean()


def build_decoder_loss(
    vae: AutoencoderTiny,
    discriminator: nn.Module,
    buckets: list[Bucket],
    denoise_latents: Callable[[Tensor], Tensor],
) -> Callable[[float], Tensor]:
    """Return a function that sums the decoder's and the discriminator's losses.

    Each loss backpropagates only to its own module's weights.
    """

    def compute_loss(_progress: float) -> Tensor:
        crops = sample_edge_crops(buckets)
        exact_latents, latents_to_denoise = vae.encoder(crops).float().chunk(2)
        reconstruction, dead_relu_loss = forward_with_dead_relu_loss(
            vae.decoder, torch.cat([exact_latents, denoise_latents(latents_to_denoise)])
        )
        exact_count = len(exact_latents)
        real, fake = (8 * apply_high_pass(images, 5) for images in (crops, reconstruction))
        frozen_weights = {
            name: weight.detach() for name, weight in discriminator.named_parameters()
        }
        generator_loss = F.softplus(
            -functional_call(discriminator, frozen_weights, fake).float()
        ).mean()
        discriminator_loss = F.softplus(
            torch.cat([-discriminator(real), discriminator(fake.detach())]).float()
        ).mean()
        return (
            compute_reconstruction_loss(reconstruction[:exact_count], crops[:exact_count])
            # Denoising shifts edges, so these samples are compared at low resolution.
            + F.avg_pool2d((reconstruction - crops)[exact_count:], 4).abs().mean()
            + 4
            * (compute_gradient_statistics(reconstruction) - compute_gradient_statistics(crops))
            .abs()
            .mean()
            + 0.3 * compute_latent_consistency_loss(vae, reconstruction, exact_latents)
            + 5 * _compute_equivariance_loss(vae, reconstruction[exact_count:])
            + dead_relu_loss
            + ADVERSARIAL_WEIGHT * generator_loss
            + 0.1 * discriminator_loss
        )

    return compute_loss
