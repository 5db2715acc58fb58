"""Images and video shots from a family that runs its own sampling loop."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from kgen.core.types import PromptPair, Size
from kgen.generate.image_ops import (
    crop_to_size,
    get_tensor_size,
    pad_to_size,
    pil_to_tensor,
    tensor_to_pil,
)
from kgen.generate.image_pipeline import ImagePipeline
from kgen.models.families.base import ModelFamily
from kgen.models.families.end_to_end import EndToEndFamily, GenerationRequest
from kgen.models.families.video import Shot


class _StopGeneration(BaseException):
    """Ends a generation once its image has been encoded."""


@dataclass(frozen=True)
class EndToEndPipeline(ImagePipeline):
    model: EndToEndFamily
    # Whether a small inpainting window is enlarged to the model's resolution.
    enlarges_windows: bool = False

    def _generate_pixels(self, size: Size, **request_fields: Any) -> Tensor:
        request = GenerationRequest(
            prompts=self.prompts,
            size=self.get_padded_size(size),
            steps=self.steps,
            guidance_scale=self.guidance_scale,
            on_step=self.on_step,
            **request_fields,
        )
        (image,), _ = self.model.generate_frames(request)
        return crop_to_size(pil_to_tensor(image, self.model.model_manager.device), size)

    def _to_padded_image(self, pixels: Tensor) -> Image.Image:
        return tensor_to_pil(pad_to_size(pixels, self.get_padded_size(get_tensor_size(pixels))))

    def generate_batch(
        self, size: Size, batch_prompts: list[PromptPair], generators: list[torch.Generator]
    ) -> list[Tensor]:
        """Generate the images one by one. Each step of the batch is reported once."""
        step_numbers = iter(range(1, len(generators) * self.steps + 1))

        def report_step(_step: int, step_count: int) -> None:
            step, remainder = divmod(next(step_numbers), len(generators))
            if self.on_step and not remainder:
                self.on_step(step, step_count)

        return [
            replace(self, prompts=prompts, on_step=report_step)._generate_pixels(
                size, task="txt2img", generator=generator
            )
            for prompts, generator in zip(batch_prompts, generators, strict=True)
        ]

    def edit_image(
        self, size: Size, reference_images: list[Tensor], generator: torch.Generator
    ) -> Tensor:
        images = tuple(map(self._to_padded_image, reference_images))
        return self._generate_pixels(size, task="edit", images=images, generator=generator)

    def denoise_image(
        self, pixels: Tensor, strength: float, generator: torch.Generator, **request_fields: Any
    ) -> Tensor:
        if strength == 0:
            return pixels
        return self._generate_pixels(
            get_tensor_size(pixels),
            images=(self._to_padded_image(pixels),),
            strength=strength,
            generator=generator,
            **{"task": "img2img"} | request_fields,
        )

    def inpaint_masked(
        self,
        pixels: Tensor,
        mask: Tensor,
        strength: float,
        generator: torch.Generator,
        is_complete: bool = True,
    ) -> Tensor:
        mask_image = self._to_padded_image(mask.expand(-1, 3, -1, -1) * 2 - 1).getchannel(0)
        return self.denoise_image(pixels, strength, generator, task="inpaint", mask=mask_image)

    def denoise_with_noise(
        self,
        pixels: Tensor,
        latent_noise: Tensor,
        *,
        strength: float,
        generator: torch.Generator,
        postprocess: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Run img2img with `latent_noise`, or with the model's own if it takes none.

        Return the postprocessed pixels, and the change to `latent_noise` with which they give the
        same noisy latents as `pixels` did.
        """
        initial_state = generator.get_state()
        weighted_latents: list[Tensor] = []

        def replace_noise(latents: Tensor, noise: Tensor, signal_to_noise: Tensor) -> Tensor:
            if noise.squeeze().shape != latent_noise.squeeze().shape:
                return noise
            weighted_latents.append(latents.float().reshape_as(latent_noise) * signal_to_noise)
            if len(weighted_latents) > 1:
                raise _StopGeneration
            return latent_noise.reshape_as(noise).to(noise.dtype)

        pixels = postprocess(
            self.denoise_image(pixels, strength, generator, noise_hook=replace_noise)
        )
        if not weighted_latents:
            return pixels, torch.zeros_like(latent_noise)
        # The same generator state cancels the noise of the VAE's posterior.
        generator = torch.Generator().set_state(initial_state)
        with suppress(_StopGeneration):
            self.denoise_image(pixels, strength, generator, noise_hook=replace_noise)
        return pixels, weighted_latents[0] - weighted_latents[1]


def create_image_pipeline(model: ModelFamily, **fields: Any) -> ImagePipeline:
    """Return the `ImagePipeline` for `model`, with these other `fields`."""
    if isinstance(model, EndToEndFamily):
        return EndToEndPipeline(model, **fields)
    return ImagePipeline(model, **fields)


def generate_whole_shot(
    model: EndToEndFamily,
    shot: Shot,
    generator: torch.Generator,
    *,
    saved_state: dict[str, Tensor],
    on_state: Callable[[int, dict[str, Tensor]], None],
) -> Tensor:
    """Like `sample_shot`, but each reported state resumes from the start of the shot."""
    state = {"generator before": saved_state.get("generator before", generator.get_state())}
    generator.set_state(state["generator before"].cpu())
    request = GenerationRequest(
        task="txt2vid" if shot.first_frame is None else "img2vid",
        prompts=shot.prompts,
        size=shot.size,
        steps=shot.steps,
        guidance_scale=shot.guidance_scale,
        generator=generator,
        on_step=lambda step, _: on_state(step, state),
        images=() if shot.first_frame is None else (tensor_to_pil(shot.first_frame),),
        last_image=None if shot.last_frame is None else tensor_to_pil(shot.last_frame),
        frame_count=shot.frame_count,
        fps=shot.fps,
    )
    return model.generate_shot(request)
