"""Batch sampling and v-prediction losses for the base, inpainting and refiner UNets."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers import AutoencoderTiny, UNet2DConditionModel
from torch import Tensor

from training.data import Bucket, build_close_up_buckets, normalize_pixels, sample_batch_indices
from training.fit import DEVICE
from training.inpainting import build_inpaint_channels
from training.text import HIDDEN_SIZES, TextEncoders
from training.unet import build_scheduler
from training.vae import VAE_SCALE_FACTOR, encode_images, measure_fine_detail

BATCH_SIZE = 16
CAPTION_DROPOUT = 0.1
# Offset noise lets the model set the overall brightness (SDXL paper, section 2.5).
NOISE_OFFSET = 0.05
# Landscapes are smooth, so their edges are learned only at low timesteps.
LOW_NOISE_BIAS = 1.3
REFINER_TIMESTEPS = 200
# Scores of the least and most detailed images. kgen conditions on 6, and on 2.5 as the negative.
SCORE_RANGE = 2, 7

CLOSE_UP_PROBABILITY = 0.25
# At higher timesteps, close-ups would teach the UNet to put a sun in every patch of sky.
CLOSE_UP_TIMESTEPS = 650
# Displacement at the highest timestep, as a fraction of the distance from the disc's center.
DISC_DISTORTION = 0.25
DISC_DISTORTION_RADIUS = 4  # In latent pixels.

THUMBNAIL_SIZE = 64  # Width and height in pixels.
SHARPENING_WEIGHT = 0.62
# Sharpening at higher timesteps slows the motion in animations.
SHARPENING_TIMESTEP_LIMIT = 120

type TextEmbeds = tuple[Tensor, Tensor]  # (prompt_embeds, pooled_prompt_embeds)


class Batch(NamedTuple):
    bucket: Bucket
    indices: list[int]
    latents: Tensor
    time_ids: Tensor  # N×6: original size, crop and target size, heights first
    # N×2: row and column in latent pixels; NaN where there is no disc
    disc_centers: Tensor


def compute_quality_scores(pixels: Tensor) -> Tensor:
    """Return N substitutes for SDXL's aesthetic score, for N×3×H×W uint8 `pixels`.

    Each is the image's rank by high-frequency energy, mapped linearly to SCORE_RANGE.
    """
    detail = torch.stack([measure_fine_detail(normalize_pixels(image)).mean() for image in pixels])
    return torch.linspace(*SCORE_RANGE, len(pixels))[detail.argsort().argsort()]


def distort_discs(latents: Tensor, disc_centers: Tensor, amplitudes: Tensor) -> Tensor:
    """Distort each disc's outline in N×C×H×W `latents`, preserving its center and mean radius.

    `disc_centers` is N×2, in latent pixels. Sampling produces irregular discs, which a UNet trained
    only on round ones does not correct. Training therefore uses distorted inputs with round targets
    (after Ning et al. 2023, "Input Perturbation").
    """
    size = torch.tensor(latents.shape[2:])
    coordinates = torch.stack(
        torch.meshgrid(*map(torch.arange, latents.shape[2:]), indexing="ij"), -1
    )
    offsets = (coordinates + 0.5 - disc_centers[:, None, None]).nan_to_num()
    angle = torch.atan2(offsets[..., :1], offsets[..., 1:])
    harmonics = torch.arange(2, 5)
    shape = len(latents), 1, 1, len(harmonics)
    waves = (
        torch.randn(shape)
        * 2
        / harmonics
        * torch.cos(harmonics * angle + math.tau * torch.rand(shape))
    )
    falloff = torch.exp(-((offsets.norm(dim=-1, keepdim=True) / DISC_DISTORTION_RADIUS) ** 2))
    source = coordinates + 0.5 + amplitudes.cpu() * waves.sum(-1, keepdim=True) * falloff * offsets
    grid = (2 * source / size - 1).flip(-1).to(latents.device)
    return F.grid_sample(latents, grid, "bicubic", "border", align_corners=False)


def _predict_velocity(
    unet: UNet2DConditionModel,
    model_input: Tensor,
    t: Tensor,
    text_embeds: TextEmbeds,
    time_ids: Tensor,
) -> Tensor:
    added_cond_kwargs = {"text_embeds": text_embeds[1], "time_ids": time_ids}
    model_input = model_input.contiguous(memory_format=torch.channels_last)
    return unet(model_input, t, text_embeds[0], added_cond_kwargs=added_cond_kwargs).sample.float()


class DenoisingLosses:
    """Loss functions for the three UNets, which share a latent cache."""

    def __init__(self, vae: AutoencoderTiny, encoders: TextEncoders, buckets: list[Bucket]) -> None:
        self.vae = vae
        self.encoders = encoders
        self.buckets = buckets
        self.close_up_buckets = build_close_up_buckets(buckets)
        self.alphas_cumprod = build_scheduler().alphas_cumprod.to(DEVICE)
        self.latents: dict[tuple[torch.Size, int], Tensor] = {}
        self.scores: dict[torch.Size, Tensor] = {}

    def _sample_batch(self, buckets: list[Bucket], count: int, downscale_factor: int = 1) -> Batch:
        bucket, indices = sample_batch_indices(buckets, count)
        if (key := (bucket.pixels.shape, downscale_factor)) not in self.latents:
            latents = encode_images(self.vae, bucket.pixels, downscale_factor)
            self.latents[key] = latents * self.vae.config.scaling_factor
        original, crop = bucket.micro_conditioning[indices].split(2, 1)
        target = torch.tensor(bucket.pixels.shape[2:]) / downscale_factor
        # Randomly enlarge the size conditioning of sharp images, so the UNet generalizes to sizes
        # outside the training set.
        is_enlarged = (torch.rand(len(indices), 1) < 0.3) & (original >= target)
        size_factor = torch.where(is_enlarged, 2 ** (2 * torch.rand(len(indices), 2)), 1)
        time_ids = torch.cat(
            [original * size_factor, crop / downscale_factor, target * size_factor], 1
        )
        target_latents = self.latents[key][indices].to(DEVICE)
        return Batch(
            bucket=bucket,
            indices=indices,
            latents=target_latents,
            time_ids=time_ids,
            disc_centers=bucket.disc_centers[indices] / (VAE_SCALE_FACTOR * downscale_factor),
        )

    def _sample_captions(self, batch: Batch) -> list[str]:
        choices = batch.bucket.captions
        return [
            "" if random.random() < CAPTION_DROPOUT else random.choice(choices[index])
            for index in batch.indices
        ]

    def _encode_captions(self, batch: Batch) -> TextEmbeds:
        """Encode the batch's captions. As in SDXL base, an empty caption has zero embeddings."""
        captions = self._sample_captions(batch)
        prompt_embeds, pooled_prompt_embeds = self.encoders.encode_captions(captions)
        captioned = torch.tensor([[bool(caption)] for caption in captions], device=DEVICE)
        return prompt_embeds * captioned[..., None], pooled_prompt_embeds * captioned

    def _get_alpha_and_sigma(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return the N×1×1×1 signal and noise coefficients at timesteps `t`."""
        alpha_cumprod = self.alphas_cumprod[t, None, None, None]
        return alpha_cumprod.sqrt(), (1 - alpha_cumprod).sqrt()

    def _compute_loss(
        self,
        unet: UNet2DConditionModel,
        batch: Batch,
        text_embeds: TextEmbeds,
        *extra_channels: Tensor,
        timesteps: int = 1000,
        sharpen: bool = True,
    ) -> Tensor:
        target_latents = batch.latents
        time_ids = batch.time_ids.to(DEVICE)
        # Stratified timestep sampling reduces the gradient variance of a small batch.
        quantiles = (torch.arange(len(target_latents)) + torch.rand(len(target_latents))) / len(
            target_latents
        )
        t = (quantiles**LOW_NOISE_BIAS * (timesteps - 0.1)).long().to(DEVICE)
        alpha, sigma = self._get_alpha_and_sigma(t)
        noise = torch.randn_like(target_latents) + NOISE_OFFSET * torch.randn_like(
            target_latents[..., :1, :1]
        )
        noisy_latents = (
            alpha * distort_discs(target_latents, batch.disc_centers, DISC_DISTORTION * sigma)
            + sigma * noise
        )
        model_input = torch.cat([noisy_latents, *extra_channels], 1)
        velocity = _predict_velocity(
            unet, model_input, t, text_embeds=text_embeds, time_ids=time_ids
        )
        target = (alpha * noisy_latents - target_latents) / sigma

        # Such a small UNet loses fine detail, so its target is shifted away from its prediction for
        # an upscaled thumbnail (Tang et al. 2025, "model-guidance").
        sharpen_mask = (t < SHARPENING_TIMESTEP_LIMIT) & (
            time_ids[:, :2].amin(1) > 2 * THUMBNAIL_SIZE
        )
        if sharpen and sharpen_mask.any():
            thumbnail_time_ids = F.pad(time_ids[sharpen_mask, 2:], (2, 0), value=THUMBNAIL_SIZE)
            with torch.no_grad():
                selected_embeds = text_embeds[0][sharpen_mask], text_embeds[1][sharpen_mask]
                blurred = _predict_velocity(
                    unet,
                    model_input[sharpen_mask],
                    t[sharpen_mask],
                    text_embeds=selected_embeds,
                    time_ids=thumbnail_time_ids,
                )
                target[sharpen_mask] += SHARPENING_WEIGHT * (velocity[sharpen_mask] - blurred)
        return F.mse_loss(velocity, target)

    def build_base_loss(
        self, unet: UNet2DConditionModel, downscale_factor: int = 1, sharpen: bool = False
    ) -> Callable[[float], Tensor]:
        def compute_loss(_progress: float) -> Tensor:
            if (
                downscale_factor == 1
                and self.close_up_buckets
                and random.random() < CLOSE_UP_PROBABILITY
            ):
                batch = self._sample_batch(self.close_up_buckets, 4 * BATCH_SIZE)
                timesteps = CLOSE_UP_TIMESTEPS
            else:
                batch = self._sample_batch(
                    self.buckets, BATCH_SIZE * downscale_factor, downscale_factor
                )
                timesteps = 1000
            return self._compute_loss(
                unet, batch, self._encode_captions(batch), timesteps=timesteps, sharpen=sharpen
            )

        return compute_loss

    def build_inpainting_loss(self, unet: UNet2DConditionModel) -> Callable[[float], Tensor]:
        def compute_loss(_progress: float) -> Tensor:
            batch = self._sample_batch(self.buckets, BATCH_SIZE)
            inpaint_channels = build_inpaint_channels(self.vae, batch.bucket.pixels[batch.indices])
            return self._compute_loss(unet, batch, self._encode_captions(batch), inpaint_channels)

        return compute_loss

    def build_refiner_loss(self, unet: UNet2DConditionModel) -> Callable[[float], Tensor]:
        def compute_loss(_progress: float) -> Tensor:
            batch = self._sample_batch(self.buckets, BATCH_SIZE)
            if (key := batch.bucket.pixels.shape) not in self.scores:
                self.scores[key] = compute_quality_scores(batch.bucket.pixels)
            prompt_embeds, pooled_prompt_embeds = self.encoders.encode_captions(
                self._sample_captions(batch)
            )
            time_ids = torch.cat([batch.time_ids[:, :4], self.scores[key][batch.indices, None]], 1)
            text_embeds = prompt_embeds[..., HIDDEN_SIZES[0] :], pooled_prompt_embeds
            return self._compute_loss(
                unet, batch._replace(time_ids=time_ids), text_embeds, timesteps=REFINER_TIMESTEPS
            )

        return compute_loss

    @torch.no_grad()
    def denoise_latents(self, unet: UNet2DConditionModel, latents: Tensor) -> Tensor:
        """Add noise to unscaled N×4×H×W `latents` and denoise them in two DDIM steps.

        The result is unscaled, and has the errors that `unet` leaves at the end of sampling.
        """
        scale = self.vae.config.scaling_factor
        count = len(latents)
        prompt_embeds, pooled_prompt_embeds = (
            0 * embeds for embeds in self.encoders.encode_captions([""] * count)
        )
        time_ids = torch.tensor([[256.0, 256, 0, 0, 256, 256]] * count, device=DEVICE)
        target_latents = scale * latents
        noise = torch.randn_like(latents)
        start_timesteps = torch.randint(10, 150, (count,), device=DEVICE)
        for t in (start_timesteps, start_timesteps // 2):
            alpha, sigma = self._get_alpha_and_sigma(t)
            noisy_latents = alpha * target_latents + sigma * noise
            velocity = _predict_velocity(
                unet,
                noisy_latents,
                t,
                text_embeds=(prompt_embeds, pooled_prompt_embeds),
                time_ids=time_ids,
            )
            target_latents = alpha * noisy_latents - sigma * velocity
            noise = sigma * noisy_latents + alpha * velocity
        return target_latents / scale
