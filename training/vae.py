"""A small convolutional VAE with SDXL's latent shape: four channels at 1/8 resolution."""

import random
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderTiny
from diffusers.models.autoencoders.vae import AutoencoderTinyBlock
from PIL import Image, ImageDraw
from torch import Tensor, nn

from kgen.models.catalog import MODELS
from training.data import Bucket, normalize_pixels, sample_batch_indices
from training.fit import DEVICE

VAE_SCALE_FACTOR = MODELS["mini"].family.latent_space.vae_scale_factor
CROP_SIZE = 96
BATCH_SIZE = 8
DEAD_LEAVES_PROBABILITY = 0.06
# Fraction of the training steps after which the detail losses apply.
DETAIL_LOSS_START = 0.5


def build_vae() -> AutoencoderTiny:
    return AutoencoderTiny(
        encoder_block_out_channels=(32,) * 4,
        decoder_block_out_channels=(32,) * 4,
        num_encoder_blocks=(0, 1, 1, 2),
        # Only a full-resolution decoder block can produce a one-pixel edge.
        num_decoder_blocks=(5, 3, 1, 1),
    )


def forward_with_dead_relu_loss(module: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Run the encoder or decoder `module`, and return its output and a penalty for inactive ReLUs.

    AutoencoderTiny has no normalization layers. Without the penalty, most of its blocks' ReLUs die
    permanently.
    """
    normalized_means = []

    def record_activation(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
        stride = max(1, output.shape[2] // 10)
        std, mean = torch.std_mean(output[..., 1::stride, 1::stride].float(), (0, 2, 3))
        normalized_means.append(mean / (std + 1e-4))

    with ExitStack() as hooks:
        for block in module.modules():
            if isinstance(block, AutoencoderTinyBlock):
                for layer in (block.conv[0], block.conv[2]):
                    hooks.enter_context(layer.register_forward_hook(record_activation))
        output = module(inputs).float()
    return output, 0.1 * (-1 - torch.cat(normalized_means)).relu().square().mean()


def _compute_gradients(images: Tensor) -> Tensor:
    return torch.cat([images.diff(dim=axis).flatten(1) for axis in (2, 3)], 1)


def apply_high_pass(images: Tensor, kernel_size: int) -> Tensor:
    """Subtract a `kernel_size` box blur from N×C×H×W `images`."""
    return images - F.avg_pool2d(images, kernel_size, 1, kernel_size // 2, count_include_pad=False)


def measure_fine_detail(images: Tensor) -> Tensor:
    """Return the local RMS of the high frequencies at about half resolution.

    Pooling over 4×4 windows makes it insensitive to the exact position of the detail.
    """
    return (F.avg_pool2d(apply_high_pass(images, 3).square(), 4, 2) + 1e-6).sqrt()


def _draw_dead_leaves() -> Tensor:
    """Return a 3×96×96 uint8 dead leaves image: overlapping shapes of random size and hue.

    Such images have the statistics of photographs (Baradad et al. 2021, "Learning to See by Looking
    at Noise").
    """
    base_color = np.array([random.uniform(20, 235) for _ in range(3)])
    size = 2 * CROP_SIZE
    canvas = Image.new("RGB", (size, size), tuple(base_color.astype(int)))
    image_draw = ImageDraw.Draw(canvas)
    for _ in range(random.randint(3, 30)):
        x, y = random.uniform(0, size), random.uniform(0, size)
        radius_x, radius_y = (2 * 2 ** random.uniform(0, 5) for _ in range(2))
        fill_color = base_color + random.gauss(0, 60) + [random.gauss(0, 25) for _ in range(3)]
        draw_shape = random.choice((image_draw.ellipse, image_draw.ellipse, image_draw.rectangle))
        draw_shape(
            (x - radius_x, y - radius_y, x + radius_x, y + radius_y),
            tuple(fill_color.clip(0, 255).astype(int)),
        )
    return torch.tensor(np.array(canvas.reduce(2))).permute(2, 0, 1)


def _sample_crop(image: Tensor) -> Tensor:
    if random.random() < DEAD_LEAVES_PROBABILITY:
        return _draw_dead_leaves()
    top, left = (random.randint(0, size - CROP_SIZE) for size in image.shape[1:])
    crop = image[:, top : top + CROP_SIZE, left : left + CROP_SIZE]
    # Permute the channels to cover hues that users' images have and landscapes lack.
    return crop[torch.randperm(3)] if random.random() < 0.2 else crop


def sample_edge_crops(buckets: list[Bucket]) -> Tensor:
    """Return BATCH_SIZE×3×96×96 crops in [-1, 1], sampled in proportion to their edge strength.

    Uniform sampling would mostly select smooth sky or ground.
    """
    bucket, indices = sample_batch_indices(buckets, 3 * BATCH_SIZE)
    crops = normalize_pixels(
        torch.stack([_sample_crop(bucket.pixels[index]) for index in indices]).to(DEVICE)
    )
    crops = crops[torch.multinomial(_compute_gradients(crops).abs().mean(1) + 0.002, BATCH_SIZE)]
    return crops.contiguous(memory_format=torch.channels_last)


def compute_reconstruction_loss(reconstruction: Tensor, crops: Tensor) -> Tensor:
    error = reconstruction - crops
    return (
        error.abs().mean()
        + 2 * error.square().mean()
        + _compute_gradients(error).abs().mean()
        # A color cast would accumulate over an animation.
        + F.avg_pool2d(error, 16).abs().mean()
    )


def _compute_detail_loss(reconstruction: Tensor, crops: Tensor) -> Tensor:
    """Penalize lost high-frequency energy, since a blurred output minimizes per-pixel losses."""
    return 4 * (measure_fine_detail(reconstruction) - measure_fine_detail(crops)).abs().mean()


def compute_latent_consistency_loss(
    vae: AutoencoderTiny, reconstruction: Tensor, latents: Tensor
) -> Tensor:
    """Return the L1 distance between `latents` and the re-encoded `reconstruction`.

    An animation decodes and re-encodes every frame, so this error accumulates.
    """
    sample_count = BATCH_SIZE // 3
    return (
        (vae.encoder(reconstruction[:sample_count]).float() - latents[:sample_count].detach())
        .abs()
        .mean()
    )


def build_vae_loss(vae: AutoencoderTiny, buckets: list[Bucket]) -> Callable[[float], Tensor]:
    def compute_loss(progress: float) -> Tensor:
        crops = sample_edge_crops(buckets)
        latents, encoder_relu_loss = forward_with_dead_relu_loss(vae.encoder, crops)
        # Latent noise and an L2 penalty keep the latents smooth enough for the UNet to learn.
        reconstruction, decoder_relu_loss = forward_with_dead_relu_loss(
            vae.decoder, latents + 0.03 * torch.randn_like(latents)
        )
        loss = (
            compute_reconstruction_loss(reconstruction, crops)
            + 0.004 * latents.square().mean()
            + encoder_relu_loss
            + decoder_relu_loss
        )
        if progress >= DETAIL_LOSS_START:
            loss = (
                loss
                + _compute_detail_loss(reconstruction, crops)
                + 0.1 * compute_latent_consistency_loss(vae, reconstruction.detach(), latents)
            )
        return loss

    return compute_loss


@torch.no_grad()
def encode_images(vae: AutoencoderTiny, pixels: Tensor, downscale_factor: int) -> Tensor:
    """Encode N×3×H×W uint8 `pixels` to unscaled latents, downscaled first by `downscale_factor`."""
    batches = (normalize_pixels(batch.to(DEVICE)) for batch in pixels.split(4))
    downscaled = (
        F.avg_pool2d(batch, downscale_factor).contiguous(memory_format=torch.channels_last)
        for batch in batches
    )
    return torch.cat([vae.encoder(batch).float().cpu() for batch in downscaled])
