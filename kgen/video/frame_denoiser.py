"""Denoise a video frame again with its warped noise. Used by both `animate` and `vid2vid`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.acceleration.step_skipping import (
    StepPlan,
    plan_aggressive_steps,
    plan_published_steps,
    skip_steps,
)
from kgen.core.denoising import DenoiseFn
from kgen.core.types import PromptPair, Size
from kgen.generate.end_to_end import EndToEndPipeline
from kgen.generate.image_ops import get_tensor_size
from kgen.generate.image_pipeline import ImagePipeline
from kgen.generate.sampling import LatentMask, blend_denoisers, sample_latents
from kgen.models.families.unet import UNetFamily
from kgen.recipes.strength import count_denoising_steps
from kgen.video.band_limited_noise import BandLimitedNoiseWarper
from kgen.video.frame_noise import create_frame_generator, sample_frame_noise
from kgen.video.noise_warp import NoiseWarper
from kgen.video.stages import upload_tensor

NOISE_FITTING_ITERATIONS = 3  # Iterations that fit the initial noise to the first frame.
NEW_PIXEL_STRENGTH = 0.8
# Time constant of the blend with the previous frame, which reduces flicker.
TEMPORAL_SMOOTHING_SECONDS = 0.022


@dataclass(frozen=True)
class FrameDenoiser:
    pipeline: ImagePipeline
    strength: float
    # The next prompts, and their blend weight.
    prompt_transition: tuple[PromptPair, float] | None = None
    # A lower strength for existing content. If it is set, only new content gets `strength`.
    maintenance_strength: float | None = None
    # Interval between forward passes in the steps that denoise only new content.
    stride_timesteps: float = 240
    noise_warper_class: type[NoiseWarper] = BandLimitedNoiseWarper

    @property
    def noise_warper(self) -> NoiseWarper:
        channels, vae_scale_factor, _ = self.pipeline.model.latent_space
        return self.noise_warper_class(channels, vae_scale_factor)

    def fit_initial_noise(self, pixels: Tensor, seed: int) -> Tensor:
        """Return noise from which the model reproduces `pixels`, so that frame 1 does not jump."""
        model, size = self.pipeline.model, get_tensor_size(pixels)
        fresh_noise, generator = sample_frame_noise(self.noise_warper, size, seed=seed, index=2**32)
        latent_shape = model.latent_space.get_shape(size)
        txt2img_noise = model.sample_noise(latent_shape, create_frame_generator(seed, 0))
        warped_noise = self.noise_warper.replace_in_field(
            fresh_noise.to(pixels.device), txt2img_noise
        )
        for _ in range(NOISE_FITTING_ITERATIONS if self.strength else 0):
            _, warped_noise = self(
                pixels,
                warped_noise,
                denoise_weight=0 * pixels[:, :1],
                seconds=math.inf,
                generator=generator,
            )
        return warped_noise

    def __call__(
        self,
        pixels: Tensor,
        warped_noise: Tensor,
        denoise_weight: Tensor,
        seconds: float,
        generator: torch.Generator,
    ) -> tuple[Tensor, Tensor]:
        """Return the denoised 1×3×H×W pixels and updated noise, `seconds` after the last frame.

        `denoise_weight` is 1×1×H×W in [0, 1]: the fraction of each pixel that is new content.
        """
        input_weight = math.exp(-seconds / TEMPORAL_SMOOTHING_SECONDS) * (1 - denoise_weight)
        return self.denoise_frame(
            pixels,
            warped_noise,
            denoise_weight,
            generator=generator,
            postprocess=lambda denoised: denoised.lerp(pixels, input_weight),
        )

    def _plan_steps(self, timesteps: list[float], base_step_count: int) -> StepPlan:
        """The last `base_step_count` steps denoise every pixel, and earlier ones only new ones."""
        model = self.pipeline.model
        if model.checkpoint.exact:
            return StepPlan(set(timesteps), None)
        if model.checkpoint.fast or model.model.is_built_in:
            return plan_aggressive_steps(timesteps, base_step_count, self.stride_timesteps)
        has_deep_cache = isinstance(model, UNetFamily)
        return plan_published_steps(timesteps, base_step_count, deep_cache=has_deep_cache)

    def _build_denoise_fn(self, size: Size, plan: StepPlan) -> DenoiseFn:
        pipeline, last_timestep = (
            replace(self.pipeline, deep_cache=plan.deep_cache),
            min(plan.evaluated_timesteps),
        )
        denoiser = pipeline.build_denoiser(size, last_timestep)
        if not self.prompt_transition:
            return denoiser
        next_prompts, blend_weight = self.prompt_transition
        next_denoiser = replace(pipeline, prompts=next_prompts).build_denoiser(size, last_timestep)
        return blend_denoisers(denoiser, next_denoiser, blend_weight)

    def denoise_frame(
        self,
        pixels: Tensor,
        warped_noise: Tensor,
        denoise_weight: Tensor,
        generator: torch.Generator,
        postprocess: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Like `__call__`, but `postprocess` turns the decoded pixels into the output frame."""
        pipeline = self.pipeline
        if isinstance(pipeline, EndToEndPipeline):
            # Its own loop has one strength and one prompt for the whole frame.
            if self.prompt_transition and self.prompt_transition[1] >= 0.5:
                pipeline = replace(pipeline, prompts=self.prompt_transition[0])
            pixels, noise_change = pipeline.denoise_with_noise(
                pixels,
                self.noise_warper.downsample_field(warped_noise),
                strength=self.strength,
                generator=generator,
                postprocess=postprocess,
            )
            return pixels, self.noise_warper.add_to_field(warped_noise, noise_change)
        # A latent pixel's step count grows with its fraction of new content.
        base_step_count = count_denoising_steps(
            pipeline.steps, self.maintenance_strength or self.strength
        )
        max_step_count = count_denoising_steps(
            pipeline.steps, self.strength if self.maintenance_strength else NEW_PIXEL_STRENGTH
        )
        extra_step_count = max(max_step_count - base_step_count, 0)
        vae_scale_factor = pipeline.model.latent_space.vae_scale_factor
        step_counts = (
            base_step_count
            + (extra_step_count * F.avg_pool2d(denoise_weight, vae_scale_factor)).round()
        )
        # This is the frame's only synchronization. The scheduler is built while the VAE encodes.
        step_count = int(step_counts.max()) if extra_step_count else base_step_count
        init_latents = pipeline.model.encode_pixels(pixels)
        latent_noise = self.noise_warper.downsample_field(warped_noise)
        scheduler = pipeline.model.create_frame_scheduler(
            pipeline.sampler,
            pipeline.steps,
            self.strength,
            step_count=step_count,
            shape=init_latents.shape,
        )
        plan = self._plan_steps(scheduler.timesteps.tolist(), base_step_count)
        denoiser = self._build_denoise_fn(get_tensor_size(pixels), plan)
        denoiser = skip_steps(denoiser, scheduler.get_x0_coefficients, plan.evaluated_timesteps)
        noisy_latents = scheduler.add_noise(init_latents, latent_noise, 0)
        latent_mask = LatentMask(init_latents, latent_noise, step_counts)
        denoised_latents = sample_latents(
            denoiser,
            scheduler,
            noisy_latents,
            generator=generator,
            latent_mask=latent_mask if step_count > base_step_count else None,
            on_step=pipeline.on_step,
        )
        pixels = postprocess(pipeline.model.decode_latents(denoised_latents))
        # Subtract the change from the noise, so that the noisy latents stay the same. Otherwise the
        # same noise would bias every frame in the same direction, and VAE errors would accumulate.
        sigma = upload_tensor(scheduler.get_sigmas(), step_counts.device)[-step_counts.long()]
        latent_change = init_latents - pipeline.model.encode_pixels(pixels)
        return pixels, self.noise_warper.add_to_field(warped_noise, latent_change / sigma)
