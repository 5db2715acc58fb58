"""Assigns each key of a LoRA to a module's parameters, or gives the reason that it is skipped.

It reads only the file's header, so merging and the notes get the same answer.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kgen.errors import InputError
from kgen.models.checkpoints.lora_keys import DUPLICATE, LoraLayer
from kgen.models.checkpoints.loras import read_keys
from kgen.models.checkpoints.safetensors_header import TensorShapes, read_tensor_shapes
from kgen.models.lora.experts import select_expert_layers
from kgen.models.lora.key_mapping import LayerNames, Target
from kgen.recipes.loras import Lora

_BIAS_ROLES = "diff_b", "up_bias"
_MISSING_LAYER = "the model has no such layer"
_UNLOADED_LAYER = "the text encoder, as loaded, has no such layer"


class Match(NamedTuple):
    layer: LoraLayer
    roles: tuple[str, ...]  # The roles in `layer.keys` that apply to `target`.
    target: Target

    def get_keys(self) -> list[str]:
        return [self.layer.keys[role] for role in self.roles]


class MatchResult(NamedTuple):
    matches: list[Match]
    skipped: dict[str, str]  # Maps each skipped key to the reason.


def create_mismatch_error(lora: Lora, component: str, cause: str) -> InputError:
    return InputError(
        f"{lora.file} does not fit this model's {component} ({cause}); "
        "check that it was made for this family of models"
    )


def select_layers(layers: list[LoraLayer], component: str) -> list[LoraLayer]:
    """Return the `layers` that are meant for `component`."""
    if component.startswith("text_encoder"):
        return [layer for layer in layers if layer.component == component]
    accepted_components = "", component.removesuffix("_2")
    return select_expert_layers(
        [layer for layer in layers if layer.component in accepted_components], component
    )


def _split_by_parameter(layer: LoraLayer, target: Target) -> Iterator[Match]:
    """Yield the matches for the weight and for the bias of `target`."""
    if weight_roles := tuple(role for role in layer.keys if role not in _BIAS_ROLES):
        yield Match(layer, weight_roles, target)
    bias = target._replace(parameter=target.parameter.removesuffix(".weight") + ".bias")
    yield from (Match(layer, (role,), bias) for role in _BIAS_ROLES if role in layer.keys)


def _describe_channel_mismatch(match: Match, names: LayerNames, shapes: TensorShapes) -> str | None:
    """Return the reason to skip an input layer that was trained on another variant of the model."""
    if match.target.parameter not in names.table.variable_input_parameters:
        return None
    expected = names.shapes[match.target.parameter]
    for role in ("diff", "down"):
        shape = shapes[match.layer.keys[role]] if role in match.roles else expected
        if len(shape) == len(expected) and shape[1] != expected[1]:
            return f"the layer has {expected[1]} input channels in this model, not {shape[1]}"
    return None


def match_lora(lora: Lora, names: LayerNames, component: str) -> MatchResult:
    """Match the layers of `lora` for `component`. An unknown layer raises InputError."""
    shapes = read_tensor_shapes(Path(lora.file))
    result = MatchResult([], {})
    layers = select_layers(read_keys(lora).layers, component)
    owners: dict[str, LoraLayer] = {}
    # Some files hold a layer twice, fused and unfused. diffusers' own name takes precedence.
    for layer in sorted(layers, key=lambda layer: not names.is_native(layer.name)):
        if not (targets := names.find_targets(layer.name)):
            if not names.is_optional(layer.name):
                raise create_mismatch_error(lora, component, f"it has no layer {layer.name}")
            reason = _UNLOADED_LAYER if component.startswith("text_encoder") else _MISSING_LAYER
            result.skipped.update(dict.fromkeys(layer.keys.values(), reason))
        for match in (match for target in targets for match in _split_by_parameter(layer, target)):
            parameter = match.target.parameter
            if parameter not in names.shapes:
                raise create_mismatch_error(lora, component, f"it has no {parameter}")
            if owners.setdefault(parameter, layer) is not layer:
                result.skipped.update(dict.fromkeys(match.get_keys(), DUPLICATE))
            elif mismatch := _describe_channel_mismatch(match, names, shapes):
                result.skipped.update(dict.fromkeys(match.get_keys(), mismatch))
            else:
                result.matches.append(match)
    return result
