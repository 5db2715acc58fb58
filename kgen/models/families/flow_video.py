"""The base of the families that denoise a whole shot at once and decode it causally in time."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kgen.core.types import PromptPair, Size
from kgen.models.catalog.video_spec import MIN_TILE_PIXELS, ActivationMemoryEstimate
from kgen.models.families.base import Conditioning
from kgen.models.families.flow_matching import FlowMatchingFamily
from kgen.models.families.video import Shot, Stage, VideoFamily
from kgen.models.finite_checks import check_finite
from kgen.models.schedulers import FlowMatchingScheduler
from kgen.models.tiling import blend_tiles, plan_tile_windows

# Larger tiles overflow CUDA's 32-bit indices in the decoder's feature maps.
MAX_TILE_PIXELS = 420_000
TILE_OVERLAP_PIXELS = 64


class FlowVideoFamily(FlowMatchingFamily, VideoFamily):
    default_negative_prompt: str  # The model authors' default.
    activation_multiplier = 1  # The catalog's estimate already covers the whole peak.

    @abstractmethod
    def _decode_chunks(self, vae: Any, latents: Tensor) -> Iterator[Tensor]:
        """Lazily decode one spatial tile, yielding 1×3×T×H×W chunks of a few frames."""

    @property
    def _memory_estimate(self) -> ActivationMemoryEstimate:
        assert self.model.video_spec
        return self.model.video_spec.memory_estimate

    def _resolve_negative_prompt(self, prompts: PromptPair) -> PromptPair:
        return (
            prompts._replace(negative=self.default_negative_prompt)
            if prompts.negative is None
            else prompts
        )

    def _count_hidden_values(self, conditioning: Conditioning) -> int:
        return self._memory_estimate.estimate_denoising(
            conditioning.size, conditioning.frame_count, conditioning.frame_latents is not None
        )

    def _estimate_vae_bytes(self, pixel_count: int) -> int:
        itemsize = self.model_manager.get_dtype(self.vae_component).itemsize
        return math.ceil(self._memory_estimate.encoding * pixel_count) * itemsize

    def _get_microbatch_size(self, batch_embeds: list[Any], conditioning: Conditioning) -> int:
        """Return 1, since a single shot saturates any device."""
        return 1

    def _create_stage(self, shot: Shot, conditioning: Conditioning, noise: Tensor) -> Stage:
        shape = self.latent_space.get_shape(shot.size, shot.frame_count)
        scheduler = self._create_shot_schedule(shot, shape)
        conditioning = replace(
            conditioning,
            last_timestep=scheduler.last_timestep,
            low_noise_guidance=shot.low_noise_guidance,
        )
        return Stage(
            self.build_denoiser([shot.prompts], shot.guidance_scale, conditioning), scheduler, noise
        )

    def _create_shot_schedule(self, shot: Shot, shape: tuple[int, ...]) -> FlowMatchingScheduler:
        return self.create_scheduler(shot.sampler, shot.steps, 1, shape)

    def prepare_shot(self, shot: Shot, prefetch_prompts: list[PromptPair]) -> None:
        self.model_manager.check_memory(
            self.denoiser_component,
            self._estimate_activation_bytes(Conditioning(shot.size, frame_count=shot.frame_count)),
        )
        prompt, negative = self._resolve_negative_prompt(shot.prompts)
        self._ensure_prompt_embeds(
            [prompt, negative or ""] if shot.guidance_scale > 1 else [prompt], prefetch_prompts
        )

    def get_tile_pixels(self, size: Size) -> int:
        """Size the tiles to keep the denoiser resident, unless only the smallest would fit then."""

        def get_max_tile_pixels(resident_bytes: int) -> int:
            available_values = (
                self.model_manager.budget_bytes - resident_bytes
            ) / self.model_manager.get_dtype(self.vae_component).itemsize
            return int(
                (available_values - self._memory_estimate.estimate_decoding(size, 0))
                / self._memory_estimate.decoding
            )

        vae_bytes, denoiser_bytes = map(
            self.model_manager.get_resident_bytes, (self.vae_component, self.denoiser_component)
        )
        max_pixels = get_max_tile_pixels(vae_bytes + denoiser_bytes)
        max_pixels = (
            max_pixels
            if max_pixels >= min(size.pixels, 2 * MIN_TILE_PIXELS)
            else get_max_tile_pixels(vae_bytes)
        )
        return min(max(max_pixels, MIN_TILE_PIXELS), MAX_TILE_PIXELS)

    def _decode_tile(self, vae: Any, latents: Tensor) -> Tensor:
        return torch.cat(list(self._decode_chunks(vae, latents)), 2)

    def _decode_tiled_frames(self, shot: Shot, latents: Tensor) -> Iterator[Tensor]:
        """Decode all tiles in lockstep, so that each frame is yielded once it is complete."""
        latents = check_finite(latents, "denoiser")
        vae_scale_factor, shape = self.latent_space.vae_scale_factor, latents.shape[-2:]
        windows = plan_tile_windows(
            shape, shot.tile_pixels // vae_scale_factor**2, TILE_OVERLAP_PIXELS // vae_scale_factor
        )
        value_count = self._memory_estimate.estimate_decoding(shot.size, shot.tile_pixels)
        vae = self.model_manager.get_module(
            self.vae_component,
            value_count * self.model_manager.get_dtype(self.vae_component).itemsize,
        )
        tiles = [self._decode_chunks(vae, latents[..., *window]) for window in windows]
        for chunks in zip(*tiles, strict=True):
            for frames in zip(*(chunk.unbind(2) for chunk in chunks), strict=True):
                frame = blend_tiles((tile.float() for tile in frames), windows, shape)
                yield check_finite(frame, "VAE").clamp(-1, 1)
