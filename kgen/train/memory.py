"""Estimates training memory before any weights load, and loads the denoiser to fit the budget."""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from kgen.errors import KgenError
from kgen.models.components import ComponentSpec
from kgen.models.devices import HEADROOM_BYTES
from kgen.models.families.base import ModelFamily
from kgen.models.loader import ModelManager
from kgen.models.module_loader import MIN_OFFLOADED_PARAMETERS
from kgen.models.text_encoders.qwen import MAX_TOKENS
from kgen.recipes.runtime import RuntimeConfig
from kgen.train.adapter import LoraAdapter, count_lora_parameters, select_target_layers
from kgen.train.plan import TrainingPlan

# Five fp32 values: the parameter, its gradient, AdamW's two moments, and a copy for saving.
BYTES_PER_TRAINABLE_PARAMETER = 4 * 5
# Ratio of the activations saved for backward to the linear and conv layers' inputs and outputs.
SAVED_ACTIVATION_FACTOR = 1.3
# Gradient checkpointing retains only each block's input, and one block with its gradients.
CHECKPOINTED_ACTIVATION_FRACTION = 1 / 8
CLIP_TOKENS = 77


@dataclass(frozen=True)
class MemoryPlan:
    half_precision_weights: bool  # frozen weights are stored in 16 bits, computed in fp32
    gradient_checkpointing: bool
    microbatch_size: int
    required_bytes: int


class _UpcastParametrization(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _register_upcasting(module: nn.Module) -> None:
    """Upcast small parameters to fp32 in place, and large ones on each access."""
    for layer in list(module.modules()):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.dtype != torch.float32 and weight.numel() > MIN_OFFLOADED_PARAMETERS:
                parametrize.register_parametrization(
                    layer, name, _UpcastParametrization(), unsafe=True
                )
            else:
                weight.data = weight.data.float()


class TrainingModelManager(ModelManager):
    """A model manager that never offloads the denoiser or captures it in a CUDA graph.

    Neither supports backpropagation.
    """

    replaces_layers = False

    def __init__(self, runtime_config: RuntimeConfig) -> None:
        super().__init__(runtime_config.model_copy(update={"cuda_graphs": False}))
        self._trained_modules = dict[ComponentSpec, nn.Module]()

    def get_dtype(self, component: ComponentSpec) -> torch.dtype:
        """Return the compute dtype. The VAE runs once per image, so it uses overflow-safe fp32."""
        if component.role == "autoencoder":
            return torch.float32
        dtype = super().get_dtype(component)
        is_auto_denoiser = component.role == "denoiser" and self.runtime_config.precision == "auto"
        supports_cuda_bf16 = self.device.type == "cuda" and self.may_use_bf16
        return torch.bfloat16 if is_auto_denoiser and supports_cuda_bf16 else dtype

    def uses_half_precision_weights(self, component: ComponentSpec) -> bool:
        """Return whether to store `component` in 16 bits but compute in fp32, to halve its size."""
        is_fp32 = self.get_dtype(component) == torch.float32
        return is_fp32 and component.is_large and self.runtime_config.precision == "auto"

    def get_module(
        self, component: ComponentSpec, activation_bytes: int = 0, reserved_bytes: int = 0
    ) -> Any:
        if component in self._trained_modules:
            return self._trained_modules[component]
        return super().get_module(component, activation_bytes, reserved_bytes)

    def load_with_adapter(
        self, component: ComponentSpec, plan: TrainingPlan, memory_plan: MemoryPlan
    ) -> LoraAdapter:
        """Load the denoiser and attach a new LoRA adapter. `get_module` then returns it."""
        if memory_plan.half_precision_weights:
            half_precision_manager = ModelManager(
                self.runtime_config.model_copy(update={"precision": component.half_dtype})
            )
            half_precision_manager.budget_bytes = self.budget_bytes
            module = half_precision_manager.get_module(component)
        else:
            module = super().get_module(component)
        adapter = LoraAdapter(module, plan.layers, plan.settings.rank, seed=plan.settings.seed)
        if memory_plan.half_precision_weights:
            _register_upcasting(module)
        if memory_plan.gradient_checkpointing:
            module.enable_gradient_checkpointing()
        self._trained_modules[component] = module
        return adapter

    def unload_all(self) -> None:
        """Unload all modules, but keep the budget that the memory plan was computed from."""
        budget = self.budget_bytes
        self._trained_modules.clear()
        super().unload_all()
        self.budget_bytes = budget

    def limit_cuda_memory(self) -> None:
        """Cap PyTorch's CUDA allocator at the memory budget.

        NVIDIA's Windows driver would otherwise fall back to system memory, about 30 times slower.
        """
        if self.device.type == "cuda":
            total_bytes = torch.cuda.get_device_properties(self.device).total_memory
            fraction = min(1, (self.budget_bytes + HEADROOM_BYTES) / total_bytes)
            torch.cuda.set_per_process_memory_fraction(fraction, self.device.index or 0)


def _estimate_sequence_length(name: str, module: Any, latent_pixels: int) -> int:
    """Estimate the number of tokens or spatial positions that layer `name` processes."""
    if "emb" in name or "odulation" in name:
        return 1
    if not hasattr(module, "down_blocks"):
        is_text_layer = re.search(r"context|\.add_|_add_", name)
        return MAX_TOKENS if is_text_layer else latent_pixels // 4 + MAX_TOKENS
    if name.endswith(("attn2.to_k", "attn2.to_v")):
        return CLIP_TOKENS
    deepest_level = len(module.down_blocks) - 1
    block_type, block_index, *_ = *name.split("."), ""
    levels: dict[str, str | int] = {"down_blocks": block_index, "mid_block": deepest_level}
    level = (
        deepest_level - int(block_index)
        if block_type == "up_blocks"
        else int(levels.get(block_type, 0))
    )
    return latent_pixels // 4**level


def estimate_saved_activations(module: nn.Module, latent_pixels: int) -> int:
    """Estimate the number of activation values that one sample saves for the backward pass."""
    value_count = sum(
        sum(layer.weight.shape[:2]) * _estimate_sequence_length(name, module, latent_pixels)
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    )
    return round(SAVED_ACTIVATION_FACTOR * value_count)


def plan_memory(
    model: ModelFamily, model_manager: TrainingModelManager, plan: TrainingPlan, batch_size: int
) -> MemoryPlan:
    """Return the fastest memory plan for `batch_size` that fits in the manager's budget."""
    component = model.denoiser_component
    assert component.build_empty_module
    with torch.device("meta"):
        module = component.build_empty_module()
    half_precision_weights = model_manager.uses_half_precision_weights(component)
    trainable_count = count_lora_parameters(
        select_target_layers(module, plan.layers), plan.settings.rank
    )
    fixed_bytes = (
        model_manager.get_resident_bytes(component) // (2 if half_precision_weights else 1)
        + BYTES_PER_TRAINABLE_PARAMETER * trainable_count
    )
    # The weights file stays memory-mapped alongside the reordered convolution weights.
    if half_precision_weights:
        fixed_bytes += sum(2 * weight.numel() for weight in module.parameters() if weight.ndim == 4)
    # Autocast keeps normalization layers and their outputs in fp32, so the mean is about 3 bytes.
    bytes_per_activation = 4 if model_manager.get_dtype(component) == torch.float32 else 3
    activation_bytes = bytes_per_activation * estimate_saved_activations(
        module, (plan.resolution[-1] // model.latent_space.vae_scale_factor) ** 2
    )
    # Without gradient checkpointing, autograd would save the fp32 copy of every upcast weight.
    for gradient_checkpointing in (True,) if half_precision_weights else (False, True):
        bytes_per_sample = math.ceil(
            activation_bytes * (CHECKPOINTED_ACTIVATION_FRACTION if gradient_checkpointing else 1)
        )
        if (
            microbatch_size := min(
                batch_size, (model_manager.budget_bytes - fixed_bytes) // bytes_per_sample
            )
        ) > 0:
            return MemoryPlan(
                half_precision_weights=half_precision_weights,
                gradient_checkpointing=gradient_checkpointing,
                microbatch_size=microbatch_size,
                required_bytes=fixed_bytes + microbatch_size * bytes_per_sample,
            )
    hint = "lower --resolution or --rank, or " if fixed_bytes < model_manager.budget_bytes else ""
    missing_gb = (fixed_bytes + bytes_per_sample - model_manager.budget_bytes) / 1e9 + 0.05
    raise KgenError(
        f"training needs about {missing_gb:.1f} GB more memory on {model_manager.device}; "
        f"{hint}{model_manager.memory_hint}"
    )
