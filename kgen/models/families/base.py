"""The interface and shared logic of all diffusion model families.

Pixels are 1×3×[T×]H×W in [-1, 1], and latents B×C×[T×]H×W, scaled as the denoiser expects. A mask
has one channel, and 1 means regenerate. All are fp32, on the model manager's device.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.acceleration.config import OptimizationConfig
from kgen.acceleration.deep_cache import DeepCacheConfig, DeepCacheState
from kgen.core.denoising import DenoiseFn
from kgen.core.stage_timer import measure_stage
from kgen.core.types import PromptPair, Size
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.components import ComponentSpec
from kgen.models.families.controlnet import ControlNet
from kgen.models.finite_checks import check_finite
from kgen.models.loader import ModelManager
from kgen.models.memory_plan import MIN_VAE_TILE_SIZE, count_vae_activations
from kgen.models.schedulers import SchedulerAdapter
from kgen.models.text_encoders.prompt_cache import PromptEmbeds, PromptEmbedsCache
from kgen.models.tiling import run_tiled
from kgen.recipes.strength import count_denoising_steps


@dataclass(frozen=True)
class SDXLMicroConditioning:
    """SDXL's size and crop conditioning. Sizes default to the output size."""

    original_size: Size | None = None
    crop: tuple[int, int] | None = None  # x, y
    target_size: Size | None = None
    aesthetic_score: float | None = None


class InpaintConditioning(NamedTuple):
    """The extra input channels of an inpainting U-Net."""

    mask: Tensor  # At the latent resolution.
    masked_image_latents: Tensor  # Latents of the image with the masked region set to gray.


class ControlConditioning(NamedTuple):
    controlnet: ControlNet
    control_image: Tensor  # 1×3×H×W in [0, 1]
    weight: float


@dataclass(frozen=True)
class Conditioning:
    """The denoiser's inputs other than the prompts, shared by all batch elements."""

    size: Size
    micro_conditioning: SDXLMicroConditioning = field(default_factory=SDXLMicroConditioning)
    inpaint: InpaintConditioning | None = None
    guidance_scale: float = 1  # For a denoiser that takes the CFG scale as an input.
    reference_latents: tuple[Tensor, ...] = ()  # Images that the prompt may refer to.
    # A video shot's encoded first frame, with its last one if it has an end image.
    frame_latents: Tensor | None = None
    frame_count: int = 1  # Of a video shot.
    controls: tuple[ControlConditioning, ...] = ()
    # Set for video frames, whose forward passes share features.
    deep_cache: DeepCacheConfig | None = None
    last_timestep: float = 0  # A step cache never skips this timestep.
    # The second expert's CFG scale, if it differs.
    low_noise_guidance: float | None = None
    deep_cache_states: dict[int, DeepCacheState] = field(default_factory=dict, compare=False)


def _get_controlnet_components(conditioning: Conditioning) -> set[ComponentSpec]:
    return {control.controlnet.component for control in conditioning.controls}


def sample_posterior(distribution: Any, generator: torch.Generator | None) -> Tensor:
    """Sample the VAE posterior with fp32 noise, or return its mode if `generator` is None."""
    mean = distribution.mean.float()
    if generator is None:
        return mean
    return mean + distribution.std * torch.randn(mean.shape, generator=generator).to(mean.device)


def apply_cfg(prediction: Tensor, guidance_scale: float) -> Tensor:
    """Apply classifier-free guidance to a batch of unconditional, then conditional outputs."""
    noise_pred_uncond, noise_pred_cond = prediction.chunk(2)
    return torch.lerp(noise_pred_uncond, noise_pred_cond, guidance_scale)


def switch_at_timestep(boundary: float, high_noise: DenoiseFn, low_noise: DenoiseFn) -> DenoiseFn:
    """Use `low_noise` at the timesteps below `boundary`."""
    return lambda latents, t: (high_noise if t >= boundary else low_noise)(latents, t)


def _apply_cached_cfg(
    predict_both: DenoiseFn,
    get_predict_cond: Callable[[], DenoiseFn],
    guidance_scale: float,
    cache_config: DeepCacheConfig,
) -> DenoiseFn:
    """Apply CFG, reusing the guidance delta in the steps that reuse deep features."""
    guidance_delta: Tensor | float = 0
    cached_timestep, reuse_count = 0.0, 0

    def denoise(latents: Tensor, timestep: Tensor) -> Tensor:
        nonlocal guidance_delta, cached_timestep, reuse_count
        if cache_config.allows_reuse(cached_timestep, reuse_count, float(timestep)):
            reuse_count += 1
            return get_predict_cond()(latents, timestep) + guidance_delta
        if cached_timestep and float(timestep) < cache_config.min_guided_timestep:
            guidance_delta, cached_timestep, reuse_count = 0, float(timestep), 0
            return get_predict_cond()(latents, timestep)
        noise_pred_uncond, noise_pred_cond = predict_both(
            torch.cat([latents, latents]), timestep
        ).chunk(2)
        guidance_delta, cached_timestep, reuse_count = (
            (guidance_scale - 1) * (noise_pred_cond - noise_pred_uncond),
            float(timestep),
            0,
        )
        return noise_pred_cond + guidance_delta

    return denoise


class ModelFamily(ABC):
    denoiser_component: ComponentSpec  # The U-Net or transformer.
    vae_component: ComponentSpec
    text_encoder_components: list[ComponentSpec]
    has_inpaint_channels = False  # Whether the denoiser takes an `InpaintConditioning`.
    reference_latents: tuple[Tensor, ...] = ()  # The job's `--reference` images, encoded.
    # Set if every schedule starts there. Otherwise the first forward pass determines it.
    initial_timestep = 0.0

    def __init__(
        self, checkpoint: Checkpoint, model_manager: ModelManager, vae_name: str = "vae"
    ) -> None:
        self.checkpoint, self.model, self.model_manager = (
            checkpoint,
            checkpoint.model,
            model_manager,
        )
        self.latent_space = self.model.family.latent_space
        self.denoiser_config = checkpoint.read_config(self.model.family.denoisers[0])
        self.vae_config = checkpoint.read_config(vae_name)
        self.scheduler_config = checkpoint.read_config("scheduler") | dict(
            self.model.scheduler_overrides
        )
        self._prompt_embeds: dict[str, PromptEmbeds] = {}
        # A video uses the same few prompts at every frame.
        self._get_device_embeds = lru_cache(maxsize=8)(self._copy_embeds_to_device)

    @cached_property
    def optimizations(self) -> OptimizationConfig:
        return self.model_manager.get_optimizations(self.denoiser_component)

    @abstractmethod
    def encode_prompts(self, prompts: list[str]) -> list[PromptEmbeds]:
        """Run the text encoders. Callers should use `get_prompt_embeds`, which caches."""

    @abstractmethod
    def _encode_tile(self, vae: Any, pixels: Tensor, generator: torch.Generator | None) -> Tensor:
        """Encode one tile of `pixels`, given in the VAE's dtype."""

    @abstractmethod
    def _decode_tile(self, vae: Any, latents: Tensor) -> Tensor:
        """Decode one tile of fp32 `latents`."""

    @abstractmethod
    def create_scheduler(
        self, sampler: str, steps: int, strength: float, shape: tuple[int, ...]
    ) -> SchedulerAdapter:
        """Create a scheduler for the last `strength` of `steps`, for latents of this `shape`."""

    @abstractmethod
    def run_denoiser(
        self,
        latents: Tensor,
        timestep: Tensor,
        batch_embeds: list[PromptEmbeds],
        conditioning: Conditioning,
    ) -> Tensor:
        """Run one forward pass without CFG, with one entry of `batch_embeds` per batch element."""

    @abstractmethod
    def _estimate_activation_bytes(self, conditioning: Conditioning) -> int:
        """Estimate the denoiser's peak activation memory for one batch element."""

    @abstractmethod
    def get_prompt_warnings(self, prompts: PromptPair) -> list[str]:
        """Return warnings about the parts of `prompts` that the model will ignore."""

    def sample_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Sample standard normal noise on the CPU, in the order of diffusers' pipeline."""
        return torch.randn(shape, generator=generator).to(self.model_manager.device)

    def count_steps(self, steps: int, strength: float) -> int:
        """Return the number of steps that `create_scheduler` runs at this `strength`."""
        return count_denoising_steps(steps, strength)

    def create_frame_scheduler(
        self, sampler: str, steps: int, strength: float, step_count: int, shape: tuple[int, ...]
    ) -> SchedulerAdapter:
        """Create a scheduler for a video frame or an inpainting seam.

        It runs the steps of `strength`, preceded by enough earlier steps to total `step_count`.
        """
        return self.create_scheduler(sampler, steps, (step_count + 0.5) / steps, shape)

    def _get_texts_to_encode(self, prompts: PromptPair) -> list[str]:
        """Return the texts whose embeddings `build_denoiser` needs for `prompts`."""
        return [text for text in self._resolve_negative_prompt(prompts) if text is not None]

    def _resolve_negative_prompt(self, prompts: PromptPair) -> PromptPair:
        return (
            prompts
            if self.model.force_zeros_for_empty_prompt
            else PromptPair(prompts.prompt, prompts.negative or "")
        )

    @measure_stage("prompt_encoding")
    def precompute_prompt_embeds(
        self,
        all_prompts: Iterable[PromptPair],
        size: Size,
        prefetch_prompts: Iterable[PromptPair] = (),
    ) -> None:
        """Check that the job fits in memory, encode all its prompts, and free the text encoders.

        If the encoders must be loaded, they also encode `prefetch_prompts` into the disk cache.
        """
        self.model_manager.check_memory(
            self.denoiser_component, self._estimate_activation_bytes(Conditioning(size))
        )
        self.model_manager.check_memory(
            self.vae_component, self._estimate_vae_bytes(min(size.pixels, MIN_VAE_TILE_SIZE**2))
        )
        self._ensure_prompt_embeds(
            [text for prompts in all_prompts for text in self._get_texts_to_encode(prompts)],
            prefetch_prompts,
        )

    def _ensure_prompt_embeds(
        self, texts: list[str], prefetch_prompts: Iterable[PromptPair] = ()
    ) -> None:
        texts = [text for text in dict.fromkeys(texts) if text not in self._prompt_embeds]
        if not texts:
            return
        paths = self.checkpoint.paths
        directories = [
            paths[name] for name in paths if name.startswith(("text_encoder", "tokenizer"))
        ]
        adapters: list[Any] = [
            lora for encoder in self.text_encoder_components for lora in encoder.loras
        ]
        adapters += self.checkpoint.textual_inversions
        cache = PromptEmbedsCache(
            self.model_manager.cache_directory,
            [*directories, *(Path(adapter.file) for adapter in adapters)],
            (
                self.model.family.class_path,
                self.model.clip_skip,
                self.model_manager.device.type,
                self.model_manager.get_dtype(self.text_encoder_components[0]),
                [adapter._replace(file="") for adapter in adapters],
            ),
        )
        for encoder in (
            self.text_encoder_components
        ):  # the cache key must describe the weights that are loaded
            encoder.check_files()
        self._prompt_embeds |= {
            text: cached_embeds for text in texts if (cached_embeds := cache.get_embeds(text))
        }
        if uncached_texts := [text for text in texts if text not in self._prompt_embeds]:
            prefetch_texts = (
                text for prompts in prefetch_prompts for text in self._get_texts_to_encode(prompts)
            )
            uncached_texts = list(
                dict.fromkeys(
                    [
                        *uncached_texts,
                        *(text for text in prefetch_texts if not cache.has_embeds(text)),
                    ]
                )
            )
            for encoder in self.text_encoder_components:
                self.model_manager.check_memory(encoder)
            self.model_manager.prefetch_weights(
                self.denoiser_component, beside=[*self.text_encoder_components, self.vae_component]
            )
            new_embeds = {
                text: {
                    name: check_finite(tensor.cpu(), "text encoder").contiguous().clone()
                    for name, tensor in tensors.items()
                }
                for text, tensors in zip(
                    uncached_texts, self.encode_prompts(uncached_texts), strict=True
                )
            }
            self.model_manager.release_unless_persistent(*self.text_encoder_components)
            cache.put_embeds(new_embeds)
            self._prompt_embeds |= new_embeds

    def get_prompt_embeds(self, text: str) -> PromptEmbeds:
        return dict(self._get_device_embeds(text))

    def _copy_embeds_to_device(self, text: str) -> PromptEmbeds:
        self._ensure_prompt_embeds([text])
        return {
            name: self._to_denoiser_dtype(tensor)
            for name, tensor in self._prompt_embeds[text].items()
        }

    @property
    def _is_on_cuda(self) -> bool:
        """Only CUDA stages a copy from pageable memory, so that the source may be freed at once."""
        return self.model_manager.device.type == "cuda"

    def _to_denoiser_dtype(self, tensor: Tensor) -> Tensor:
        dtype = (
            self.model_manager.get_dtype(self.denoiser_component)
            if tensor.is_floating_point()
            else None
        )
        return tensor.to(self.model_manager.device, dtype, non_blocking=self._is_on_cuda)

    def _get_positive_embeds(self, prompts: PromptPair) -> PromptEmbeds:
        return self.get_prompt_embeds(prompts.prompt)

    def _get_negative_embeds(
        self, prompts: PromptPair, positive_embeds: PromptEmbeds
    ) -> PromptEmbeds:
        negative = self._resolve_negative_prompt(prompts).negative
        if negative is None:
            return {name: torch.zeros_like(tensor) for name, tensor in positive_embeds.items()}
        return self.get_prompt_embeds(negative)

    def _get_denoiser_module(
        self, conditioning: Conditioning, batch_size: int, component: ComponentSpec | None = None
    ) -> Any:
        """Return the denoiser, with memory for `batch_size` elements. Call this for each pass."""
        tile_bytes = self._estimate_vae_bytes(min(conditioning.size.pixels, MIN_VAE_TILE_SIZE**2))
        activation_bytes, coresident_components = (
            batch_size * self._estimate_activation_bytes(conditioning),
            _get_controlnet_components(conditioning),
        )
        reserved_bytes = sum(
            map(self.model_manager.get_resident_bytes, {self.vae_component, *coresident_components})
        )
        reserved_bytes += max(tile_bytes, activation_bytes) if coresident_components else tile_bytes
        return self.model_manager.get_module(
            component or self.denoiser_component, activation_bytes, reserved_bytes
        )

    def _get_captured_denoiser(
        self, conditioning: Conditioning, batch_size: int, component: ComponentSpec | None = None
    ) -> Callable[..., Any]:
        """Like `_get_denoiser_module`, but calls go through a CUDA graph where one helps.

        Pass every tensor on the device, and `return_dict=False`.
        """
        module = self._get_denoiser_module(conditioning, batch_size, component)
        return lambda *args, **kwargs: self.model_manager.run_module_captured(
            component or self.denoiser_component,
            "forward",
            lambda args, kwargs: module(*args, **kwargs),
            args,
            kwargs,
            activation_bytes=batch_size * self._estimate_activation_bytes(conditioning),
        )

    def _build_predictor(
        self, batch_embeds: list[PromptEmbeds], conditioning: Conditioning
    ) -> DenoiseFn:
        """Return `run_denoiser` bound for all steps of a result. A family may cache across them."""
        return lambda latents, timestep: self.run_denoiser(
            latents, timestep, batch_embeds, conditioning
        )

    def _get_microbatch_size(
        self, batch_embeds: list[PromptEmbeds], conditioning: Conditioning
    ) -> int:
        """Return the largest batch size for which the denoiser can stay resident."""
        available_bytes = self.model_manager.get_available_bytes(
            self.denoiser_component, self.vae_component, *_get_controlnet_components(conditioning)
        )
        available_bytes = (
            available_bytes if available_bytes > 0 else self.model_manager.budget_bytes // 4
        )
        return max(
            1,
            min(
                len(batch_embeds), available_bytes // self._estimate_activation_bytes(conditioning)
            ),
        )

    def _predict_in_microbatches(
        self, batch_embeds: list[PromptEmbeds], conditioning: Conditioning
    ) -> DenoiseFn:
        microbatch_size = self._get_microbatch_size(batch_embeds, conditioning)
        predictors = [
            self._build_predictor(list(microbatch), conditioning)
            for microbatch in batched(batch_embeds, microbatch_size)
        ]
        if len(predictors) == 1:
            return lambda latents, timestep: predictors[0](latents, timestep).float()
        return lambda latents, timestep: torch.cat(
            [
                predictor(microbatch, timestep)
                for predictor, microbatch in zip(
                    predictors, latents.split(microbatch_size), strict=True
                )
            ]
        ).float()

    def build_denoiser(
        self, batch_prompts: list[PromptPair], guidance_scale: float, conditioning: Conditioning
    ) -> DenoiseFn:
        """Return a function that predicts with CFG, with one prompt pair per batch element."""
        batch_embeds = list(map(self._get_positive_embeds, batch_prompts))
        if guidance_scale <= 1:
            return self._predict_in_microbatches(batch_embeds, conditioning)
        predict_both = self._predict_in_microbatches(
            [*map(self._get_negative_embeds, batch_prompts, batch_embeds), *batch_embeds],
            conditioning,
        )
        get_predict_cond, initial_timestep = (
            cache(partial(self._predict_in_microbatches, batch_embeds, conditioning)),
            self.initial_timestep,
        )
        if conditioning.deep_cache:
            return _apply_cached_cfg(
                predict_both, get_predict_cond, guidance_scale, conditioning.deep_cache
            )

        def denoise(latents: Tensor, timestep: Tensor) -> Tensor:
            nonlocal initial_timestep
            initial_timestep = max(initial_timestep, float(timestep))
            if float(timestep) < self.optimizations.unguided_fraction * initial_timestep:
                return get_predict_cond()(latents, timestep)
            return apply_cfg(predict_both(torch.cat([latents, latents]), timestep), guidance_scale)

        return denoise

    @measure_stage("vae")
    def encode_pixels(self, pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Encode `pixels` to latents: a posterior sample with `generator`, or else its mode."""
        vae, tile_size = self._get_vae_and_tile_size(pixels.shape[-2] * pixels.shape[-1])
        pixels = pixels.to(self.model_manager.get_dtype(self.vae_component))

        def encode_tile(tile: Tensor) -> Tensor:
            return self._encode_tile(vae, tile, generator).float()

        if generator is None and max(pixels.shape[-2:]) <= tile_size:
            return self._run_vae_captured(encode_tile, pixels, pixels.shape[-2] * pixels.shape[-1])
        return run_tiled(encode_tile, pixels, tile_size, self.latent_space.vae_scale_factor)

    @measure_stage("vae")
    def decode_latents(self, latents: Tensor) -> Tensor:
        """Decode `latents` to pixels, in tiles if memory requires it."""
        latents = check_finite(latents, "denoiser")
        vae_scale_factor = self.latent_space.vae_scale_factor
        pixel_count = latents.shape[-2] * latents.shape[-1] * vae_scale_factor**2
        vae, tile_size = self._get_vae_and_tile_size(pixel_count)

        def decode_tile(tile: Tensor) -> Tensor:
            return self._decode_tile(vae, tile).float()

        if max(latents.shape[-2:]) <= tile_size // vae_scale_factor:
            pixels = self._run_vae_captured(decode_tile, latents, pixel_count)
        else:
            pixels = run_tiled(decode_tile, latents, tile_size // vae_scale_factor, 1)
        return check_finite(pixels, "VAE").clamp(-1, 1)

    def _run_vae_captured(
        self, function: Callable[[Tensor], Tensor], inputs: Tensor, pixel_count: int
    ) -> Tensor:
        return self.model_manager.run_module_captured(
            self.vae_component,
            (type(self), self.checkpoint.fast, function.__name__),
            function,
            inputs,
            activation_bytes=self._estimate_vae_bytes(pixel_count),
        )

    def _get_vae_and_tile_size(self, pixel_count: int) -> tuple[Any, int]:
        """Return the VAE, and the side of the largest tile that evicts no other module."""
        coresident_components = {self.vae_component, *self.model_manager.get_job_components()}
        max_pixels = max(
            self.model_manager.get_available_bytes(*coresident_components)
            // self._estimate_vae_bytes(1),
            MIN_VAE_TILE_SIZE**2,
        )
        tile_size = pixel_count if pixel_count <= max_pixels else math.isqrt(max_pixels) // 64 * 64
        return self.model_manager.get_module(
            self.vae_component, self._estimate_vae_bytes(min(pixel_count, tile_size**2))
        ), tile_size

    def _estimate_vae_bytes(self, pixel_count: int) -> int:
        itemsize = self.model_manager.get_dtype(self.vae_component).itemsize
        return itemsize * count_vae_activations(self.vae_config, pixel_count)
