"""A model with its prompts and sampling settings, and its txt2img, img2img and inpaint methods.

Pixels are 1×3×H×W in [-1, 1], and masks 1×1×H×W with 1 where to generate. Noise is sampled in the
order of diffusers' pipelines, so that a seed reproduces their result.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.acceleration.deep_cache import DeepCacheConfig
from kgen.core.denoising import DenoiseFn
from kgen.core.types import PromptPair, Size
from kgen.generate.control import ControlInput
from kgen.generate.crop_regions import Box
from kgen.generate.image_ops import crop_to_size, get_tensor_size, pad_to_size
from kgen.generate.sampling import LatentMask, StepCallback, sample_latents, switch_to_refiner
from kgen.models.catalog.ip_adapters import has_reference_tokens
from kgen.models.families.base import (
    Conditioning,
    InpaintConditioning,
    ModelFamily,
    SDXLMicroConditioning,
    switch_at_timestep,
)
from kgen.models.schedulers import SchedulerAdapter
from kgen.recipes.strength import count_denoising_steps


@dataclass(frozen=True)
class ImagePipeline:
    model: ModelFamily
    prompts: PromptPair
    sampler: str
    steps: int
    guidance_scale: float
    micro_conditioning: SDXLMicroConditioning = field(default_factory=SDXLMicroConditioning)
    # The refiner, and the fraction of the schedule at which it starts.
    refiner: tuple[ModelFamily, float] | None = None
    on_step: StepCallback | None = None
    reference_latents: tuple[Tensor, ...] = ()
    deep_cache: DeepCacheConfig | None = None  # Set for video frames.
    controls: tuple[ControlInput, ...] = ()
    max_guided_timestep: float | None = None  # If set, CFG applies only below it.

    def with_control_images(self, size: Size, window: Box | None = None) -> Self:
        """Return a copy with the control images for `window`, or the whole image, at `size`."""
        device = self.model.model_manager.device
        return replace(
            self,
            controls=tuple(
                control.with_image_region(size, window, device) for control in self.controls
            ),
        )

    def with_frame_controls(self, frame: Tensor, disparity: Tensor | None = None) -> Self:
        """Return a copy with the control images computed from a video frame and its disparity."""
        return replace(
            self, controls=tuple(control.with_frame(frame, disparity) for control in self.controls)
        )

    def get_padded_size(self, size: Size) -> Size:
        return size.round_up(self.model.model.size_multiple)

    def create_scheduler(self, size: Size, strength: float = 1) -> SchedulerAdapter:
        return self.model.create_scheduler(
            self.sampler, self.steps, strength, shape=self.model.latent_space.get_shape(size)
        )

    def encode_pixels(self, pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return self.model.encode_pixels(pixels.to(self.model.model_manager.device), generator)

    def decode_latents(self, latents: Tensor) -> Tensor:
        return self.model.decode_latents(latents)

    def build_full_mask_conditioning(self, size: Size) -> InpaintConditioning | None:
        """Return the input with which an inpainting U-Net generates a whole image, if it is one."""
        if not self.model.has_inpaint_channels:
            return None
        gray_latents = self.model.encode_pixels(
            torch.zeros(1, 3, size.height, size.width, device=self.model.model_manager.device)
        )
        return InpaintConditioning(torch.ones_like(gray_latents[:, :1]), gray_latents)

    def build_denoiser(
        self,
        size: Size,
        last_timestep: float,
        inpaint: InpaintConditioning | None = None,
        batch_prompts: list[PromptPair] | None = None,
    ) -> DenoiseFn:
        prompts = batch_prompts or [self.prompts]
        inpaint = inpaint or self.build_full_mask_conditioning(size)
        controls = tuple(
            control.to_conditioning(size)
            for control in self.controls
            if control.control_image is not None
        )
        conditioning = Conditioning(
            size,
            self.micro_conditioning,
            inpaint,
            reference_latents=(*self.reference_latents, *self.model.reference_latents),
            controls=controls,
            deep_cache=self.deep_cache,
            last_timestep=last_timestep,
        )
        base_denoiser = self.model.build_denoiser(prompts, self.guidance_scale, conditioning)
        if self.max_guided_timestep and self.guidance_scale > 1:
            unguided_denoiser = self.model.build_denoiser(prompts, 1, conditioning)
            base_denoiser = switch_at_timestep(
                self.max_guided_timestep, unguided_denoiser, base_denoiser
            )
        if self.refiner is None:
            return base_denoiser
        refiner, refiner_start = self.refiner
        return switch_to_refiner(
            base_denoiser,
            refiner.build_denoiser(
                prompts, self.guidance_scale, Conditioning(size, self.micro_conditioning)
            ),
            refiner_start,
        )

    def _sample_noise(self, size: Size, generator: torch.Generator) -> Tensor:
        return self.model.sample_noise(self.model.latent_space.get_shape(size), generator)

    def generate_image(self, size: Size, generator: torch.Generator) -> Tensor:
        return self.generate_batch(size, [self.prompts], [generator])[0]

    def generate_batch(
        self, size: Size, batch_prompts: list[PromptPair], generators: list[torch.Generator]
    ) -> list[Tensor]:
        """Generate one image per prompt pair and generator, batched in each forward pass."""
        padded_size = self.get_padded_size(size)
        scheduler = self.create_scheduler(padded_size)
        latents = scheduler.scale_initial_noise(
            torch.cat([self._sample_noise(padded_size, g) for g in generators])
        )
        denoiser = self.build_denoiser(
            padded_size, scheduler.last_timestep, batch_prompts=batch_prompts
        )
        latents = sample_latents(
            denoiser, scheduler, latents, generator=generators, on_step=self.on_step
        )
        return [
            crop_to_size(self.decode_latents(single_latents), size)
            for single_latents in latents.split(1)
        ]

    def edit_image(
        self, size: Size, reference_images: list[Tensor], generator: torch.Generator
    ) -> Tensor:
        reference_latents = (
            self.model.encode_pixels(
                pad_to_size(pixels, self.get_padded_size(get_tensor_size(pixels)))
            )
            for pixels in reference_images
        )
        return replace(self, reference_latents=tuple(reference_latents)).generate_image(
            size, generator
        )

    def denoise_image(self, pixels: Tensor, strength: float, generator: torch.Generator) -> Tensor:
        """Run img2img: add noise to `pixels`, and denoise the last `strength` of the schedule."""
        if strength == 0:
            return pixels
        padded_size = self.get_padded_size(get_tensor_size(pixels))
        scheduler = self.create_scheduler(padded_size, strength)
        init_latents = self.encode_pixels(pad_to_size(pixels, padded_size), generator)
        latents = scheduler.add_noise(init_latents, self._sample_noise(padded_size, generator), 0)
        denoiser = self.build_denoiser(padded_size, scheduler.last_timestep)
        latents = sample_latents(
            denoiser, scheduler, latents, generator=generator, on_step=self.on_step
        )
        return crop_to_size(self.decode_latents(latents), get_tensor_size(pixels))

    def denoise_differential(
        self, pixels: Tensor, strength_map: Tensor, strength: float, generator: torch.Generator
    ) -> Tensor:
        """Denoise each latent pixel at `strength` times its value in `strength_map`, from 0 to 1.

        The model receives no inpainting mask.
        """
        size = get_tensor_size(pixels)
        init_latents, noise = self.encode_pixels(pixels), self._sample_noise(size, generator)
        step_count = count_denoising_steps(self.steps, strength)
        scheduler = self.model.create_frame_scheduler(
            self.sampler, self.steps, strength, step_count=step_count, shape=init_latents.shape
        )
        latent_mask = LatentMask(init_latents, noise, strength_map * len(scheduler.timesteps))
        noisy_latents = scheduler.add_noise(init_latents, noise, 0)
        denoiser = self.build_denoiser(size, scheduler.last_timestep)
        return self.decode_latents(
            sample_latents(
                denoiser,
                scheduler,
                noisy_latents,
                generator=generator,
                latent_mask=latent_mask,
                on_step=self.on_step,
            )
        )

    def inpaint_masked(
        self,
        pixels: Tensor,
        mask: Tensor,
        strength: float,
        generator: torch.Generator,
        is_complete: bool = True,
    ) -> Tensor:
        """Inpaint under a binary `mask`. Unmasked pixels go through a VAE round trip.

        A model with reference images gets `pixels` as one only if `is_complete`, because it would
        copy an erased region.
        """
        size = get_tensor_size(pixels)
        padded_size = self.get_padded_size(size)
        scheduler = self.create_scheduler(padded_size, strength)
        pixels, mask = pad_to_size(pixels, padded_size), pad_to_size(mask, padded_size)
        # Max pooling preserves thin strokes.
        downscaled_mask = F.max_pool2d(mask, self.model.latent_space.vae_scale_factor)

        # Only an inpainting U-Net that starts from pure noise does not need the initial latents.
        needs_init_latents = strength < 1 or not self.model.has_inpaint_channels
        init_latents = self.model.encode_pixels(pixels, generator) if needs_init_latents else None
        noise = self._sample_noise(padded_size, generator)
        if self.model.has_inpaint_channels:
            inpaint = InpaintConditioning(
                downscaled_mask, self.model.encode_pixels(pixels * (1 - mask), generator)
            )
        else:
            inpaint = None
            # diffusers samples noise for the masked image's encoding even when it is unused.
            self._sample_noise(padded_size, generator)
        # A refiner has no mask input, so it needs the latent mask to preserve the unmasked region.
        if init_latents is None and self.refiner:
            init_latents = self.model.encode_pixels(pixels)
        needs_latent_mask = init_latents is not None and (inpaint is None or self.refiner)
        latent_mask = (
            LatentMask(init_latents, noise, downscaled_mask * self.steps)
            if init_latents is not None and needs_latent_mask
            else None
        )

        latents = (
            scheduler.add_noise(init_latents, noise, 0)
            if init_latents is not None and strength < 1
            else scheduler.scale_initial_noise(noise)
        )
        uses_reference = is_complete and has_reference_tokens(self.model.model)
        reference_latents = (init_latents,) if uses_reference and init_latents is not None else ()
        denoiser = replace(self, reference_latents=reference_latents).build_denoiser(
            padded_size, scheduler.last_timestep, inpaint
        )
        latents = sample_latents(
            denoiser,
            scheduler,
            latents,
            generator=generator,
            latent_mask=latent_mask,
            on_step=self.on_step,
        )
        return crop_to_size(self.model.decode_latents(latents), size)
