"""Merges LoRAs into a resident or offloaded module's weights, one tensor at a time."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from kgen.errors import InputError, is_out_of_memory
from kgen.models.checkpoints.configs import read_json
from kgen.models.lora.deltas import Factors, WeightDelta, get_rank
from kgen.models.lora.key_mapping import LayerNames
from kgen.models.lora.matching import Match, create_mismatch_error, match_lora
from kgen.recipes.loras import Lora


@contextmanager
def _translate_shape_errors(lora: Lora, component: str, message_prefix: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    # torch has no specific exception class for shape mismatches.
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0][:200]
        raise create_mismatch_error(lora, component, message_prefix + cause) from None


def _read_peft_config(path: Path, metadata: Mapping[str, str], component: str) -> dict[str, Any]:
    """Read the config from peft's adapter_config.json or from diffusers' header metadata."""
    config_path = path.with_name("adapter_config.json")
    if path.stem == "adapter_model" and config_path.exists():
        return read_json(config_path)
    peft_config = json.loads(metadata.get("lora_adapter_metadata", "{}"))
    # A file for Wan's second expert has the same prefix as one for the first.
    prefix = "transformer." if component == "transformer_2" else f"{component}."
    return {name.removeprefix(prefix): value for name, value in peft_config.items()}


# A file may have one pattern per layer, which exceeds the size of `re`'s cache.
@lru_cache(maxsize=4096)
def _compile_layer_pattern(rule: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({rule})")


def _compute_scale(factors: Factors, layer: str, peft_config: Mapping[str, Any]) -> float:
    def get_layer_override(config_key: str, default: Any) -> Any:
        rules = (peft_config.get(config_key) or {}).items()
        return next(
            (value for rule, value in rules if _compile_layer_pattern(rule).fullmatch(layer)),
            default,
        )

    if "alpha" in factors:
        return float(factors["alpha"]) / (get_rank(factors) or 1)
    alpha = get_layer_override(
        "alpha_pattern", peft_config.get("lora_alpha", peft_config.get("alpha"))
    )
    if alpha is None:
        return 1
    rank = get_rank(factors) or get_layer_override("rank_pattern", peft_config["r"])
    return alpha / (rank**0.5 if peft_config.get("use_rslora") else rank)


def _create_deltas(
    lora: Lora, names: LayerNames, component: str
) -> list[tuple[Match, WeightDelta]]:
    weight = lora.text_weight if component.startswith("text_encoder") else lora.weight
    matches = match_lora(lora, names, component).matches
    with safe_open(lora.file, "pt") as file:
        keys = {key for match in matches for key in match.layer.keys.values()}
        tensors = {key: file.get_tensor(key) for key in keys}
        peft_config = _read_peft_config(Path(lora.file), file.metadata() or {}, component)
    if not all(tensor.float().isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{lora.file} holds values that are not finite; its training failed")

    deltas = []
    for match in matches if weight else ():
        factors = {role: tensors[key] for role, key in match.layer.keys.items()}
        scale = weight * _compute_scale(factors, match.layer.name, peft_config)
        if match.roles == ("diff_b",):
            factors = {"diff": factors["diff_b"]}
            scale = weight
        elif match.roles == ("up_bias",):
            factors = {"diff": factors["up_bias"]}
        else:
            factors = {role: factors[role] for role in match.roles if role != "alpha"}
        deltas.append((match, WeightDelta(factors, scale, match.target.rows)))
    return deltas


class LoraSet:
    """LoRAs validated against a module, whose weights may be on the meta device."""

    def __init__(self, loras: Sequence[Lora], module: nn.Module, component: str) -> None:
        self._module = module
        names = LayerNames(module)
        self._dtypes = {name: weight.dtype for name, weight in module.named_parameters()}
        self._deltas: dict[str, list[WeightDelta]] = defaultdict(list)
        # For each fused layer with input magnitudes: its weights' names and indices in `_deltas`.
        self._fused_doras: dict[tuple[int, str], list[tuple[str, int]]] = defaultdict(list)
        validated_shapes = set()  # Each distinct combination of shapes is validated only once.
        for lora_index, lora in enumerate(loras):
            with _translate_shape_errors(lora, component):
                deltas = _create_deltas(lora, names, component)
            for match, delta in deltas:
                name = match.target.parameter
                with _translate_shape_errors(lora, component, f"{name}: "):
                    meta_weight = torch.empty(names.shapes[name], device="meta")
                    factor_shapes = ((role, factor.shape) for role, factor in delta.factors.items())
                    shapes = (meta_weight.shape, delta.rows, *factor_shapes)
                    if shapes not in validated_shapes:
                        delta.apply_to_weight(meta_weight, meta_weight)
                        validated_shapes.add(shapes)
                if delta.has_input_magnitudes and delta.rows.chunk_count > 1:
                    group = self._fused_doras[lora_index, match.layer.keys["dora_scale"]]
                    group.append((name, len(self._deltas[name])))
                self._deltas[name].append(delta)

    @property
    def weight_names(self) -> frozenset[str]:
        return frozenset(self._deltas)

    def _cast_original(self, name: str, weight: Tensor, device: torch.device) -> Tensor:
        return weight.to(device, self._dtypes[name]).float()

    def compute_fused_norms(self, weights: Mapping[str, Tensor], device: torch.device) -> None:
        """Compute DoRA column norms across q, k and v `weights`. Call before `apply_to_weight`."""
        for group in self._fused_doras.values():
            norms = [
                self._deltas[name][index].compute_direction_norm(
                    self._cast_original(name, weights[name], device)
                )
                for name, index in group
            ]
            norm = torch.linalg.vector_norm(torch.stack(norms), dim=0)
            for name, index in group:
                self._deltas[name][index] = replace(self._deltas[name][index], fused_norm=norm)

    def apply_to_weight(self, name: str, weight: Tensor, device: torch.device) -> Tensor:
        """Return `weight` with its deltas added, out of place because it may be memory-mapped."""
        if name not in self._deltas:
            return weight
        merged_weight = original = self._cast_original(name, weight, device)
        for delta in self._deltas[name]:
            merged_weight = delta.apply_to_weight(merged_weight, original)
        return merged_weight.to(self._dtypes[name])

    def merge_weights(self) -> None:
        """Merge the LoRAs into a resident module, so that they add no cost per step."""
        if self._fused_doras:
            device = next(self._module.parameters()).device
            self.compute_fused_norms(self._module.state_dict(), device)
        for name in self._deltas:
            weight = self._module.get_parameter(name)
            weight.data = self.apply_to_weight(name, weight.data, weight.device)


class LoraStateDict(Mapping[str, Tensor]):
    """An offloaded module's state dict, which merges LoRAs on `device` at each lookup."""

    def __init__(self, weights: Mapping[str, Tensor], loras: LoraSet, device: torch.device) -> None:
        self._weights, self._loras, self._device = weights, loras, device
        loras.compute_fused_norms(weights, device)

    def __getitem__(self, name: str) -> Tensor:
        return self._loras.apply_to_weight(name, self._weights[name], self._device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
