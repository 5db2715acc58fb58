"""The base of the families whose denoiser is a U-Net trained on discrete timesteps."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from kgen.acceleration.deep_cache import FAST_DEEP_CACHE, CachedUNetRunner, DeepCacheState
from kgen.core.denoising import DenoiseFn
from kgen.models.families.base import Conditioning, InpaintConditioning, ModelFamily
from kgen.models.memory_plan import count_unet_activations
from kgen.models.schedulers import DiffusionScheduler
from kgen.models.text_encoders.prompt_cache import PromptEmbeds

# The U-Net keyword arguments that a ControlNet also takes.
CONTROLNET_SHARED_KWARGS = "encoder_hidden_states", "added_cond_kwargs"

# (latents, timestep) -> U-Net keyword arguments
type ControlNetFn = Callable[[Tensor, Tensor], dict[str, Any]]


class UNetFamily(ModelFamily):
    @abstractmethod
    def _build_model_kwargs(
        self, batch_embeds: list[PromptEmbeds], conditioning: Conditioning
    ) -> dict[str, Any]:
        """Return the U-Net's keyword arguments other than the latents and the timestep."""

    def _get_inpaint_channels(self, inpaint: InpaintConditioning) -> list[Tensor]:
        return list(inpaint)

    def create_scheduler(
        self, sampler: str, steps: int, strength: float, shape: tuple[int, ...]
    ) -> DiffusionScheduler:
        return DiffusionScheduler(self.scheduler_config, sampler, steps, strength)

    def run_denoiser(
        self,
        latents: Tensor,
        timestep: Tensor,
        batch_embeds: list[PromptEmbeds],
        conditioning: Conditioning,
    ) -> Tensor:
        return self._build_predictor(batch_embeds, conditioning)(latents, timestep)

    @cached_property
    def _cross_attention_caches(self) -> deque[tuple[Tensor, dict[int, Any]]]:
        return deque(maxlen=4)  # Two blended prompts, each with and without CFG.

    def _get_cross_attention_cache(self, model_kwargs: dict[str, Any]) -> dict[int, Any] | None:
        """Return the prompts' keys and values, which the frames of a video share on the CPU."""
        context = model_kwargs["encoder_hidden_states"]
        if not (isinstance(context, Tensor) and context.is_cpu):  # Comparing would synchronize.
            return None
        for cached_context, projections in self._cross_attention_caches:
            if torch.equal(cached_context, context):
                return projections
        self._cross_attention_caches.append((context, {}))
        return self._cross_attention_caches[-1][1]

    def _build_predictor(
        self, batch_embeds: list[PromptEmbeds], conditioning: Conditioning
    ) -> DenoiseFn:
        cache_config = conditioning.deep_cache or (
            FAST_DEEP_CACHE if self.optimizations.step_cache else None
        )
        # A frame's passes without CFG share the cache of its passes with CFG, whose last batch
        # element is the same conditional one.
        cache_state = (
            conditioning.deep_cache_states.setdefault(id(batch_embeds[-1]), DeepCacheState())
            if conditioning.deep_cache
            else None
        )
        model_kwargs = self._build_model_kwargs(batch_embeds, conditioning)
        runner = CachedUNetRunner(
            model_kwargs,
            cache_config,
            compiled=self.optimizations.compile,
            state=cache_state,
            cross_attention_cache=self._get_cross_attention_cache(model_kwargs)
            if conditioning.deep_cache
            else None,
        )
        inpaint_channels = (
            self._get_inpaint_channels(conditioning.inpaint) if conditioning.inpaint else []
        )
        extra_channels = [
            channels.expand(len(batch_embeds), -1, -1, -1) for channels in inpaint_channels
        ]
        run_controlnets = (
            self._build_controlnet_fn(batch_embeds, conditioning) if conditioning.controls else None
        )
        activation_bytes = len(batch_embeds) * self._estimate_activation_bytes(conditioning)
        manager, component = self.model_manager, self.denoiser_component
        run_captured = partial(
            manager.run_module_captured, component, activation_bytes=activation_bytes
        )

        def predict_noise(latents: Tensor, timestep: Tensor) -> Tensor:
            if extra_channels:
                latents = torch.cat([latents, *extra_channels], 1)
            batch = self._to_denoiser_dtype(latents)
            residuals = None
            if run_controlnets and not runner.can_reuse_features(timestep, len(batch_embeds)):
                residuals = run_controlnets(batch[:, : self.latent_space.channels], timestep)
            unet = self._get_denoiser_module(conditioning, len(batch_embeds))
            return runner(
                unet,
                batch,
                timestep,
                run_captured=run_captured
                if manager.uses_cuda_graphs(component, activation_bytes)
                else None,
                controlnet_residuals=residuals,
            )

        return predict_noise

    def _build_controlnet_fn(
        self, batch_embeds: list[PromptEmbeds], conditioning: Conditioning
    ) -> ControlNetFn:
        """Build the ControlNet call. Lacking an attention mask, it groups prompts by length."""
        groups = [
            list(group) for _, group in groupby(batch_embeds, lambda embeds: len(embeds["context"]))
        ]
        group_kwargs = [self._build_model_kwargs(group, conditioning) for group in groups]
        group_kwargs = [
            {key: item[key] for key in CONTROLNET_SHARED_KWARGS} for item in group_kwargs
        ]
        control_images = [
            self._to_denoiser_dtype(control.control_image) for control in conditioning.controls
        ]
        activation_bytes = len(batch_embeds) * self._estimate_activation_bytes(conditioning)

        def run_controlnets(latents: Tensor, timestep: Tensor) -> dict[str, Any]:
            total_residuals: list[Tensor] = []
            for (controlnet, _, weight), control_image in zip(
                conditioning.controls, control_images, strict=True
            ):
                module = self.model_manager.get_module(controlnet.component, activation_bytes)
                group_residuals = [
                    controlnet.compute_residuals(
                        module, group, timestep.to(group.device), control_image, **item
                    )
                    for group, item in zip(
                        latents.split([*map(len, groups)]), group_kwargs, strict=True
                    )
                ]
                weighted_residuals = [
                    weight * torch.cat(item) for item in zip(*group_residuals, strict=True)
                ]
                total_residuals = (
                    list(map(torch.add, total_residuals, weighted_residuals))
                    if total_residuals
                    else weighted_residuals
                )
            return {
                "down_block_additional_residuals": total_residuals[:-1],
                "mid_block_additional_residual": total_residuals[-1],
            }

        return run_controlnets

    def _estimate_activation_bytes(self, conditioning: Conditioning) -> int:
        latent_pixel_count = conditioning.size.pixels // self.latent_space.vae_scale_factor**2
        itemsize = self.model_manager.get_dtype(self.denoiser_component).itemsize
        return itemsize * count_unet_activations(self.denoiser_config, latent_pixel_count)
