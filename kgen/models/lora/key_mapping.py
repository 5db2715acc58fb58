"""Resolves a LoRA's layer names to a module's parameters.

Names are compared with dots replaced by underscores, because kohya's scripts store them that way.
"""

import re
from typing import NamedTuple

from torch import nn

from kgen.models.checkpoints.lora_keys import flatten_name
from kgen.models.lora.deltas import RowSelection
from kgen.models.lora.key_tables import KEY_TABLES, KeyTable

_FROM_LDM = {
    "^input_blocks_0_0$": "conv_in",
    "^out_0$": "conv_norm_out",
    "^out_2$": "conv_out",
    "^time_embed_0$": "time_embedding_linear_1",
    "^time_embed_2$": "time_embedding_linear_2",
    "^label_emb_0_0$": "add_embedding_linear_1",
    "^label_emb_0_2$": "add_embedding_linear_2",
    "^middle_block_0": "mid_block_resnets_0",
    "^middle_block_1": "mid_block_attentions_0",
    "^middle_block_2": "mid_block_resnets_1",
    "in_layers_0$": "norm1",
    "in_layers_2$": "conv1",
    "emb_layers_1$": "time_emb_proj",
    "out_layers_0$": "norm2",
    "out_layers_3$": "conv2",
    "skip_connection$": "conv_shortcut",
}
# Older diffusers versions stored LoRAs in attention processors and used U-Net names for CLIP.
_PROCESSOR_KEY_RENAMES = {
    "_processor_": "_",
    r"(attn[12]_to_out)$": r"\1_0",
    r"self_attn_to_([qkv]|out)$": r"self_attn_\1_proj",
}
# Prefixes that differ between writers, and the name of the weight in FLUX.2's RMS norms.
_ALIASES = {
    "^(text_)?model_": "",
    # Some published FLUX.2 files truncate this.
    "^sformer_blocks": "transformer_blocks",
    "_norm_scale$": "_norm",
}
# The layers that diffusers' `fuse_qkv_projections` creates.
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}
_BLOCK_INDEX = re.compile(r"(?<=_)\d+(?=_)")


class Target(NamedTuple):
    parameter: str
    rows: RowSelection = RowSelection()  # The rows of the LoRA layer that apply.


def _normalize_name(name: str) -> str:
    name = flatten_name(name)
    for pattern, replacement in _ALIASES.items():
        name = re.sub(pattern, replacement, name)
    return name


class LayerNames:
    """An index of a module's parameters that keeps no reference to the module."""

    def __init__(self, module: nn.Module) -> None:
        self.table = KEY_TABLES.get(type(module).__name__, KeyTable())
        self.shapes = {name: tuple(weight.shape) for name, weight in module.named_parameters()}
        self._parameters = {
            _normalize_name(name.removesuffix(".weight")): name for name in self.shapes
        }
        self._sources = {flatten_name(source): source for source in self.table.layers}
        self._resnets_per_level = sum(
            bool(re.fullmatch(r"up_blocks_0_resnets_\d+_conv1", name)) for name in self._parameters
        )

    def is_native(self, layer_name: str) -> bool:
        """Whether `layer_name` is diffusers' own name for a layer of this module."""
        return _normalize_name(layer_name) in self._parameters

    def is_optional(self, layer_name: str) -> bool:
        """Whether a LoRA that fits this module may still name this layer when it is absent."""
        pattern = self.table.optional_layers
        return bool(pattern and re.search(pattern, _normalize_name(layer_name)))

    def find_targets(self, layer_name: str) -> list[Target]:
        """Return the weights that `layer_name` targets: one, those of a fused layer, or none."""
        name = _normalize_name(layer_name)
        if name in self._parameters:
            return [Target(self._parameters[name])]
        source = self._sources.get(name) or self._sources.get(_BLOCK_INDEX.sub("#", name, count=1))
        if source:
            block_index = "".join(_BLOCK_INDEX.findall(name)[:1])
            names = [
                flatten_name(target).replace("#", block_index)
                for target in self.table.layers[source]
            ]
        else:
            names = self._translate_generic_name(name)
        if not all(name in self._parameters for name in names):
            return []
        if source in self.table.swapped_layers:
            return [Target(self._parameters[names[0]], RowSelection((1, 0), 2))]
        # A name is repeated for each chunk of rows that its weight takes.
        return [
            Target(
                self._parameters[name],
                RowSelection(
                    tuple(i for i, other in enumerate(names) if other == name), len(names)
                ),
            )
            for name in dict.fromkeys(names)
        ]

    def _translate_generic_name(self, name: str) -> list[str]:
        """Translate the names of LDM U-Nets, attention processors and fused projections."""
        if self._resnets_per_level:
            name = re.sub(
                r"^(in|out)put_blocks_(\d{1,3})_(\d)_(.+)", self._translate_ldm_block, name
            )
        for pattern, replacement in (_FROM_LDM | _PROCESSOR_KEY_RENAMES).items():
            name = re.sub(pattern, replacement, name)
        for fused_suffix, projections in _FUSED.items():
            if name.endswith(fused_suffix):
                return [name.removesuffix(fused_suffix) + projection for projection in projections]
        return [name]

    def _translate_ldm_block(self, match: re.Match[str]) -> str:
        """Convert an LDM block name, whose sequential index also counts resampling blocks."""
        ldm_direction, block_number, child, suffix = match.groups()
        level, index = divmod(int(block_number) - (ldm_direction == "in"), self._resnets_per_level)
        direction = "down" if ldm_direction == "in" else "up"
        if suffix in ("op", "conv"):
            return f"{direction}_blocks_{level}_{direction}samplers_0_conv"
        kind = "resnets" if child == "0" else "attentions"
        return f"{direction}_blocks_{level}_{kind}_{index}_{suffix}"
