"""Parses a LoRA's keys, as kohya's scripts, LyCORIS, peft, ComfyUI and other tools write them.

A key is a prefix that names the component, a layer, and a suffix that gives the tensor's role.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from kgen.errors import InputError

_COMPONENTS = {
    "text_encoder": r"lora_te1?_|text_encoder\.|text_encoders\.(?!clip_g)\w+\.transformer\.",
    "text_encoder_2": r"lora_te2_|text_encoder_2\.|text_encoders\.clip_g\.transformer\.",
    "unet": r"unet\.",
    "transformer": r"transformer\.|lora_transformer_|transformer_(?P<expert>[12])[._]",
}
# These prefixes match any denoiser: kohya's scripts also use `lora_unet` for a transformer.
_WRAPPERS = (
    r"base_model\.model\.|(?:model\.)?diffusion_model\.|lora_unet__?|lycoris_|pipe\.dit\.|module\."
)
_PREFIX = re.compile(
    "(?:{}|{})*".format(_WRAPPERS, "|".join(f"(?P<{k}>{v})" for k, v in _COMPONENTS.items()))
)
# peft's adapter name appears in keys if a script saved the full state dict.
_ADAPTER = r"(?:\.default(?:_0)?)?"
_LAYER = r"[._]lora(?:_linear_layer)?"
_ROLES = {
    "down": rf"(?:\.lora_down|\.lora_A{_ADAPTER}|{_LAYER}\.down)(?:\.weight)?",
    "up": rf"(?:\.lora_up|\.lora_B{_ADAPTER}|{_LAYER}\.up)(?:\.weight)?",
    "up_bias": rf"\.lora_B{_ADAPTER}\.bias",
    "mid": r"\.lora_mid\.weight",
    "magnitude": rf"\.(?:lora_magnitude_vector{_ADAPTER}(?:\.weight)?|magnitude)",
    "diff": r"\.(?:diff|w_norm)",
    "diff_b": r"\.(?:diff_b|b_norm)",
    "named": rf"\.(?P<name>alpha|dora_scale|(?:hada|lokr)_[wt][12](?:_[ab])?){_ADAPTER}",
}
_SUFFIX = re.compile("(?:{})$".format("|".join(f"(?P<{k}>{v})" for k, v in _ROLES.items())))
# This matches a layer's sorted roles if they include all that its adapter type requires.
_COMPLETE_ROLES = re.compile(
    r"(alpha )?(diff_b |diff (diff_b )?|(diff_b )?(dora_scale )?("
    r"down (magnitude )?(mid )?up (up_bias )?"
    r"|(hada_t1 hada_t2 )?hada_w1_a hada_w1_b hada_w2_a hada_w2_b "
    r"|(lokr_w1 |lokr_w1_a lokr_w1_b )lokr_w2 "
    r"|(lokr_t2 )?(lokr_w1 |lokr_w1_a lokr_w1_b )lokr_w2_a lokr_w2_b ))"
)
# The row count of these factors is the rank.
RANK_ROLES = "down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b"
BUNDLED_EMBEDDING_PREFIX = "bundle_emb."  # The key prefix of textual inversions in the same file.

# Reasons for skipping a key.
DUPLICATE = "another key changes the same weight"
UNUSED_ALPHA = "alpha scales only low-rank factors, and the layer has none"


class LoraLayer(NamedTuple):
    component: str  # Empty for the denoiser if the key prefix does not name its type.
    name: str  # The layer name as stored in the file.
    keys: dict[str, str]  # Maps each role to its key.
    # Set to 1 or 2 if the file contains both of Wan's transformers.
    expert: int | None = None


class ParsedKeys(NamedTuple):
    layers: list[LoraLayer]
    skipped: dict[str, str]  # Maps each skipped key to the reason.


def flatten_name(name: str) -> str:
    """Replace dots by underscores, as kohya's scripts do, and drop torch.compile's wrapper."""
    return name.replace(".", "_").replace("_orig_mod_", "")


def strip_role(key: str) -> str:
    """Return `key` without its role suffix, such as `.lora_up.weight`."""
    return _SUFFIX.sub("", key)


def parse_keys(keys: Iterable[str], file: str) -> ParsedKeys:
    """Group `keys` by layer. An unknown suffix or an incomplete layer raises InputError."""
    grouped_layers: dict[tuple[str, str], LoraLayer] = {}
    skipped_keys = {}
    for key in sorted(key for key in keys if not key.startswith(BUNDLED_EMBEDDING_PREFIX)):
        # lightx2v abbreviates `.modulation.diff` to `.diff_m`.
        standard_key = re.sub(r"\.diff_m$", ".modulation.diff", key)
        prefix, suffix = _PREFIX.match(standard_key), _SUFFIX.search(standard_key)
        if not prefix or not suffix:
            raise InputError(
                f"{file} is no LoRA, DoRA, LoHa or LoKr, as its key {key} shows; "
                "kgen applies no other kind"
            )
        name = standard_key[prefix.end() : suffix.start()]
        component = prefix.lastgroup or ("text_encoder" if name.startswith("text_model.") else "")
        expert = int(prefix["expert"]) if prefix["expert"] else None
        layer = grouped_layers.setdefault(
            (prefix[0], flatten_name(name)), LoraLayer(component, name, {}, expert)
        )
        if layer.keys.setdefault(suffix["name"] or str(suffix.lastgroup), key) != key:
            skipped_keys[key] = DUPLICATE
    for layer in grouped_layers.values():
        if "alpha" in layer.keys and layer.keys.keys().isdisjoint(RANK_ROLES):
            skipped_keys[layer.keys.pop("alpha")] = UNUSED_ALPHA
    layers = [layer for layer in grouped_layers.values() if layer.keys]
    if not layers or not all(
        _COMPLETE_ROLES.fullmatch(" ".join([*sorted(layer.keys), ""])) for layer in layers
    ):
        raise InputError(f"{file} lacks some of its matrices; download it again")
    return ParsedKeys(layers, skipped_keys)
