"""Reports the keys of a job's LoRAs that are not applied, and which expert gets each LoRA.

The notes come from file headers and modules on the meta device. They are therefore the same when
a module is already loaded, or is never loaded because its prompt embeddings are cached.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from kgen.errors import InputError
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.checkpoints.lora_keys import BUNDLED_EMBEDDING_PREFIX, strip_role
from kgen.models.checkpoints.loras import read_keys
from kgen.models.checkpoints.safetensors_header import read_tensor_shapes
from kgen.models.components import ComponentSpec, convert_load_errors
from kgen.models.lora.experts import LOW_NOISE, choose_experts, describe_experts
from kgen.models.lora.key_mapping import LayerNames
from kgen.models.lora.matching import match_lora, select_layers
from kgen.recipes.loras import Lora

MAX_CACHED_MODULES = 16

_BLOCK_INDEX = re.compile(r"(?<=[._])(0|[1-9]\d{0,3})(?=[._])")
# Building SDXL's U-Net on the meta device is too slow to repeat for each row of a batch.
_layer_names_cache: dict[Hashable, LayerNames] = {}


def _get_layer_names(component_spec: ComponentSpec) -> LayerNames:
    cache_key = component_spec.location, component_spec.signatures[0]
    if cache_key not in _layer_names_cache:
        if len(_layer_names_cache) >= MAX_CACHED_MODULES:
            _layer_names_cache.clear()
        with convert_load_errors(component_spec.path), torch.device("meta"):
            if component_spec.build_empty_module:
                module = component_spec.build_empty_module()
            else:  # This is a CLIP text encoder in its own directory.
                module = component_spec.get_class()(
                    component_spec.get_class().config_class.from_pretrained(component_spec.path)
                )
        _layer_names_cache[cache_key] = LayerNames(module)
    return _layer_names_cache[cache_key]


def _abbreviate_names(names: Iterable[str]) -> Iterator[str]:
    """Merge names that differ only in their block index, as in `blocks.{0..39}.ffn.0`."""
    groups: dict[tuple[str, str], set[int]] = defaultdict(set)
    for name in dict.fromkeys(names):
        if match := _BLOCK_INDEX.search(name):
            groups[name[: match.start()], name[match.end() :]].add(int(match[0]))
        else:
            yield name
    for (prefix, suffix), indices in groups.items():
        first, last = min(indices), max(indices)
        if first == last:
            yield f"{prefix}{first}{suffix}"
        elif len(indices) == last - first + 1:
            yield f"{prefix}{{{first}..{last}}}{suffix}"
        else:
            yield f"{prefix}{{{','.join(map(str, sorted(indices)))}}}{suffix}"


def describe_skipped_keys(lora: Lora, skipped: Mapping[str, str]) -> Iterator[str]:
    """Yield a note for each reason. A layer whose keys are all skipped is named once."""
    keys_by_layer, keys_by_reason = defaultdict(list), defaultdict(list)
    for key in read_tensor_shapes(Path(lora.file)):
        keys_by_layer[strip_role(key)].append(key)
    for key in sorted(skipped):
        keys_by_reason[skipped[key]].append(key)
    for reason, keys in keys_by_reason.items():
        names = []
        for key in keys:
            layer_keys = keys_by_layer[strip_role(key)]
            is_layer_skipped = len(layer_keys) > 1 and all(
                skipped.get(k) == reason for k in layer_keys
            )
            names.append(strip_role(key) if is_layer_skipped else key)
        subject = "1 tensor is" if len(keys) == 1 else f"{len(keys)} tensors are"
        formatted_names = ", ".join(_abbreviate_names(names))
        yield f"{Path(lora.file).name}: {subject} not applied, since {reason}: {formatted_names}"


def _find_skipped_keys(lora: Lora, component_specs: Mapping[str, ComponentSpec]) -> dict[str, str]:
    """Return the reason for each key that none of `component_specs` applies."""
    layers, skipped_keys = read_keys(lora)
    applied_keys: set[str] = set()
    for component, component_spec in component_specs.items():
        if select_layers(layers, component):
            result = match_lora(lora, _get_layer_names(component_spec), component)
            applied_keys.update(key for match in result.matches for key in match.get_keys())
            skipped_keys |= result.skipped
    if not applied_keys:
        raise InputError(
            f"{lora.file} changes no layer that this model runs (its first is {layers[0].name}); "
            "check that it was made for this family of models"
        )
    remaining_keys = (
        key for layer in layers for key in layer.keys.values() if key not in applied_keys
    )
    return dict.fromkeys(remaining_keys, "the model has no such component") | skipped_keys


def collect_lora_notes(
    checkpoint: Checkpoint, denoiser: ComponentSpec, encoders: Sequence[ComponentSpec]
) -> list[str]:
    """Return the notes for `checkpoint.loras`. A LoRA that does not fit raises InputError."""
    notes = []
    for lora in checkpoint.loras:
        component_specs = {encoder.name: encoder for encoder in encoders}
        if LOW_NOISE in checkpoint.paths:
            # Both experts have the same architecture.
            component_specs |= dict.fromkeys(choose_experts(lora), denoiser)
            notes.append(describe_experts(lora))
        else:
            component_specs[denoiser.name] = denoiser
        skipped_keys = _find_skipped_keys(lora, component_specs)
        if denoiser.name != "unet":
            bundled_keys = (
                key
                for key in read_tensor_shapes(Path(lora.file))
                if key.startswith(BUNDLED_EMBEDDING_PREFIX)
            )
            skipped_keys |= dict.fromkeys(bundled_keys, "the model takes no textual inversions")
        notes += describe_skipped_keys(lora, skipped_keys)
    return list(dict.fromkeys(notes))
