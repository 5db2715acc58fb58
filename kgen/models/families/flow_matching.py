"""The base of the families whose denoiser is a transformer trained with flow matching."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import diffusers
import numpy as np
import torch
from torch import nn

from kgen.acceleration.easy_cache import EasyCacheDenoiser
from kgen.core.denoising import DenoiseFn
from kgen.core.types import PromptPair
from kgen.models.checkpoints.loras import count_target_layers
from kgen.models.components import ComponentSpec
from kgen.models.families.base import Conditioning, ModelFamily, switch_at_timestep
from kgen.models.quantized_weights import TransformerFile
from kgen.models.schedulers import FlowMatchingScheduler
from kgen.models.weights import LazyStateDict
from kgen.recipes.loras import Lora


class FlowMatchingFamily(ModelFamily):
    # A block's peak activation count, as a multiple of `_count_hidden_values`.
    activation_multiplier = 28

    @abstractmethod
    def _count_hidden_values(self, conditioning: Conditioning) -> int:
        """Return one batch element's token count, prompt included, times the hidden size."""

    def _get_component_loras(self, component: str) -> tuple[Lora, ...]:
        denoisers = self.model.family.denoisers
        target_component = denoisers[0] if component in denoisers else component
        return tuple(
            lora
            for lora in self.checkpoint.loras
            if target_component in count_target_layers(lora, denoisers[0])
        )

    def _create_transformer_component(
        self, class_name: str, component: str = "transformer"
    ) -> ComponentSpec:
        """Describe a transformer whose diffusers class is `class_name`."""
        path = self.checkpoint.paths.get("weights", self.checkpoint.paths[component])

        def build_empty_module() -> nn.Module:
            return getattr(diffusers, class_name).from_config(
                self.checkpoint.read_config(component)
            )

        def load_single_file() -> LazyStateDict:
            from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

            with torch.device("meta"):
                expected_state = build_empty_module().state_dict()
            convert_keys = SINGLE_FILE_LOADABLE_CLASSES[class_name]["checkpoint_mapping_fn"]
            return TransformerFile(path, convert_keys, expected_state)

        return ComponentSpec(
            path=path,
            role="denoiser",
            get_class=_get_diffusers_class_loader(class_name),
            build_empty_module=build_empty_module,
            load_converted_weights=load_single_file if path.is_file() else None,
            name=component,
            loras=self._get_component_loras(component),
            fast=self.checkpoint.fast,
            half_dtype=self.model.family.half_dtype,
        )

    def _create_vae_component(self, class_name: str) -> ComponentSpec:
        return ComponentSpec(
            self.checkpoint.paths["vae"],
            "autoencoder",
            _get_diffusers_class_loader(class_name),
            name="vae",
            half_dtype=self.model.family.half_dtype,
            in_large_model=self.denoiser_component.is_large,
        )

    def _get_texts_to_encode(self, prompts: PromptPair) -> list[str]:
        """Omit a distilled model's empty negative prompt, which is encoded only if CFG needs it."""
        if self.model.guidance <= 1 and prompts.negative is None:
            return [prompts.prompt]
        return super()._get_texts_to_encode(prompts)

    def build_denoiser(
        self, batch_prompts: list[PromptPair], guidance_scale: float, conditioning: Conditioning
    ) -> DenoiseFn:
        """Add the step cache under `--fast`, unless the model is distilled."""
        denoiser = super().build_denoiser(batch_prompts, guidance_scale, conditioning)
        if conditioning.low_noise_guidance is not None:
            low_noise_denoiser = super().build_denoiser(
                batch_prompts, conditioning.low_noise_guidance, conditioning
            )
            denoiser = switch_at_timestep(self.expert_boundary, denoiser, low_noise_denoiser)
        if self.optimizations.step_cache and self.model.guidance > 1:
            return EasyCacheDenoiser(denoiser, conditioning.last_timestep, self.expert_boundary)
        return denoiser

    @property
    def expert_boundary(self) -> float:
        """The timestep below which a second transformer denoises, or 0 if there is only one."""
        return 1000 * self.scheduler_config.get("boundary_ratio", 0)

    def _compute_mu(self, steps: int, shape: tuple[int, ...]) -> float | None:
        """Return the μ of Esser et al. 2024, for a scheduler with dynamic shifting."""
        return None

    def count_steps(self, steps: int, strength: float) -> int:
        """Round up, as diffusers does for flow models."""
        return max(steps - int(steps - steps * strength), int(strength > 0))

    def create_scheduler(
        self, sampler: str, steps: int, strength: float, shape: tuple[int, ...]
    ) -> FlowMatchingScheduler:
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(self.scheduler_config)
        sigmas = np.linspace(1, 1 / steps, steps)
        scheduler.set_timesteps(sigmas=sigmas, mu=self._compute_mu(steps, shape))
        return FlowMatchingScheduler(scheduler, (self.count_steps(steps, strength) + 0.5) / steps)

    def create_frame_scheduler(
        self, sampler: str, steps: int, strength: float, step_count: int, shape: tuple[int, ...]
    ) -> FlowMatchingScheduler:
        return FlowMatchingScheduler.from_sdxl_noise_levels(steps, strength, step_count)

    def _estimate_activation_bytes(self, conditioning: Conditioning) -> int:
        return (
            self._count_hidden_values(conditioning)
            * self.activation_multiplier
            * self.model_manager.get_dtype(self.denoiser_component).itemsize
        )


def _get_diffusers_class_loader(class_name: str) -> Callable[[], Any]:
    return lambda: getattr(diffusers, class_name)
