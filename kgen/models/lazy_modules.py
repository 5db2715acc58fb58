"""Proxies for diffusers and transformers modules, which the model manager loads at each use.

They let code that holds its modules for a whole job run with eviction and offloading.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import ModelMixin
from torch import nn
from torch.utils._pytree import tree_leaves

from kgen.core.stage_timer import measure_stage
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.checkpoints.loras import count_target_layers
from kgen.models.components import ComponentSpec, convert_load_errors
from kgen.models.finite_checks import check_finite
from kgen.models.loader import ModelManager
from kgen.models.memory_plan import Role
from kgen.models.weights import LazyStateDict

# Peak activations of a transformer with CFG per hidden value, and of a VAE per feature value.
DENOISER_ACTIVATION_MULTIPLIER = 56
VAE_ACTIVATION_MULTIPLIER = 10

_DENOISER_NAME = re.compile(r"(\w*transformer|unet|(prior_)?prior|decoder)(_2)?")
_VAE_NAMES = "vae", "movq", "vqvae", "vqgan"


def _build_empty_module(module_class: Any, path: Path, dtype: torch.dtype) -> nn.Module:
    if issubclass(module_class, ModelMixin):
        return module_class.from_config(module_class.load_config(path))
    return module_class._from_config(module_class.config_class.from_pretrained(path), dtype=dtype)


def _load_renamed_weights(skeleton: Any, path: Path) -> LazyStateDict:
    """Return a transformers checkpoint under the module's names, with its tied weights."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = [
        rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)
    ]
    weights, state_dict = LazyStateDict(path), skeleton.state_dict()
    rename_key = partial(
        rename_source_key,
        weight_renamings=rules,
        weight_converters=[],
        base_model_prefix=skeleton.base_model_prefix,
        meta_state_dict=state_dict,
    )
    names = {rename_key(name)[0]: name for name in weights}
    tied_names = skeleton.all_tied_weights_keys
    names = {name: names[source] for name, source in tied_names.items() if source in names} | names
    return weights.select_keys({name: names[name] for name in state_dict.keys() & names.keys()})


@lru_cache(maxsize=32)
def _inspect_component(component: ComponentSpec, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    """Return the module without weights, and the `ComponentSpec` fields that allow offloading."""
    build_module = partial(_build_empty_module, component.get_class(), component.path, dtype)
    loaders: dict[str, Callable[[], Any]] = {"build_empty_module": build_module}
    with convert_load_errors(component.path):
        with init_empty_weights():
            skeleton: Any = build_module()
        weights = LazyStateDict(component.path)
        if not isinstance(skeleton, ModelMixin):
            loaders["load_converted_weights"] = partial(
                _load_renamed_weights, skeleton, component.path
            )
            weights = loaders["load_converted_weights"]()
    counts = {name: tensor.numel() for name, tensor in skeleton.state_dict().items()}
    # Only `from_pretrained` converts other layouts, and keeps T5's `wo` layers in fp32.
    is_offloadable = counts.items() <= weights.element_counts.items() and not (
        component.name in _VAE_NAMES or (component.role == "text" and dtype == torch.float16)
    )
    return skeleton, loaders if is_offloadable else {}


class LazyModule:
    """A proxy for a module. Reading its configuration does not load it."""

    def __init__(self, component: ComponentSpec, model_manager: ModelManager) -> None:
        dtype = model_manager.get_dtype(component)
        self._skeleton, loaders = _inspect_component(component.without_loras(), dtype)
        self.component, self._model_manager = replace(component, **loaders), model_manager
        self.dtype, self.device, self.activation_bytes = dtype, model_manager.device, 0
        self.needs_tiling = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._skeleton)

    def _get_module(self) -> Any:
        return self._model_manager.get_module(self.component, self.activation_bytes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._get_module()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._skeleton, name)
        if name in ("encode", "decode") and self.component.name in _VAE_NAMES:
            return partial(self._run_vae, name)
        needs_weights = callable(value) or isinstance(value, torch.Tensor)
        return getattr(self._get_module(), name) if needs_weights else value

    @measure_stage("vae")
    def _run_vae(self, method: str, *args: Any, **kwargs: Any) -> Any:
        vae = self._get_module()
        if hasattr(vae, "use_tiling"):
            vae.use_tiling = self.needs_tiling
        result = getattr(vae, method)(*args, **kwargs)
        if method == "decode":
            check_finite(result if isinstance(result, torch.Tensor) else result[0], "VAE")
        return result

    def _get_config_size(self, *keys: str) -> int:
        """Return the first of these config values, or its first element, or else 1."""
        return next((tree_leaves([value])[0] for value in map(self.config.get, keys) if value), 1)

    def reserve_for_denoising(self, token_count: int) -> None:
        """Keep the estimated activations free beside it. An estimate never rejects a job."""
        hidden_size = max(
            math.prod(map(self._get_config_size, ("num_attention_heads", "attention_head_dim"))),
            self._get_config_size("hidden_size", "dim", "block_out_channels"),
        )
        self.activation_bytes = min(
            DENOISER_ACTIVATION_MULTIPLIER * token_count * hidden_size * self.dtype.itemsize,
            self._model_manager.budget_bytes // 2,
        )

    def reserve_for_decoding(self, pixel_count: int) -> None:
        """Like `reserve_for_denoising`, but a VAE works in tiles if the result would not fit."""
        width = self._get_config_size(
            "block_out_channels", "decoder_block_out_channels", "base_dim"
        )
        required_bytes = VAE_ACTIVATION_MULTIPLIER * width * pixel_count * self.dtype.itemsize
        max_bytes = self._model_manager.budget_bytes // 2
        # Allegro's VAE has no untiled mode.
        self.needs_tiling = required_bytes > max_bytes or "Allegro" in self.__class__.__name__
        self.activation_bytes = max_bytes // 2 if required_bytes > max_bytes else required_bytes


def _describe_module(checkpoint: Checkpoint, name: str, module_class: Any) -> ComponentSpec:
    role: Role = "denoiser" if _DENOISER_NAME.fullmatch(name) else "text"
    denoiser = checkpoint.model.family.denoisers[0]
    lora_target = denoiser if name == f"{denoiser}_2" else name
    return ComponentSpec(
        checkpoint.paths[name],
        "autoencoder" if name in _VAE_NAMES else role,
        lambda: module_class,
        name=name,
        loras=tuple(
            lora for lora in checkpoint.loras if lora_target in count_target_layers(lora, denoiser)
        ),
        fast=checkpoint.fast and role == "denoiser",
    )


def create_lazy_modules(
    checkpoint: Checkpoint, classes: Mapping[str, Any], model_manager: ModelManager
) -> dict[str, LazyModule]:
    """Return a proxy for each of `classes` that is a module. All of them have one dtype."""
    components = [
        _describe_module(checkpoint, name, module_class)
        for name, module_class in classes.items()
        if nn.Module in getattr(module_class, "__mro__", ())
    ]
    settings: dict[str, Any] = {
        "half_dtype": "fp16" if model_manager.runtime_config.precision == "fp16" else "bf16",
        "in_large_model": checkpoint.fast or any(component.is_large for component in components),
    }
    modules = {}
    for component in (replace(component, **settings) for component in components):
        # On a GPU without bf16, the role "autoencoder" alone would run in fp32.
        half_component = replace(component, role="control")
        has_same_dtype = len(set(map(model_manager.get_dtype, (component, half_component)))) == 1
        modules[component.name] = LazyModule(
            component if has_same_dtype else half_component, model_manager
        )
    return modules
