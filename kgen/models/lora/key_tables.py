"""Maps the original and ComfyUI layer names of each model class to diffusers' names.

kohya's scripts, musubi-tuner, ai-toolkit, LyCORIS, DiffSynth and peft all use one of those three
sets of names, behind a prefix that `lora_keys` removes. `#` stands for a block index. Several
targets are the equal row ranges of a fused layer, in order.
"""

from collections.abc import Mapping
from typing import NamedTuple

type Targets = tuple[str, ...]


class KeyTable(NamedTuple):
    layers: Mapping[str, Targets] = {}
    # A regex for the flattened names of layers that only other variants of the model have.
    optional_layers: str | None = None
    # Sources whose output is (shift, scale), where diffusers' is (scale, shift).
    swapped_layers: tuple[str, ...] = ()
    # Parameters whose input channel count differs between variants of the model.
    variable_input_parameters: tuple[str, ...] = ()


def _expand_mapping(
    mapping: Mapping[str, str], source_prefix: str = "", target_prefix: str = ""
) -> dict[str, Targets]:
    """Prefix the keys and values of `mapping`, whose values are space-separated targets."""
    return {
        source_prefix + source: tuple(target_prefix + target for target in targets.split())
        for source, targets in mapping.items()
    }


_KLEIN_DOUBLE_BLOCK = {
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_KLEIN_SINGLE_BLOCK = {
    "linear1": "attn.to_qkv_mlp_proj",  # diffusers fuses this layer too.
    "linear2": "attn.to_out",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}
_KLEIN_TOP_LEVEL = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in.in_layer": "time_guidance_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_guidance_embed.timestep_embedder.linear_2",
    "guidance_in.in_layer": "time_guidance_embed.guidance_embedder.linear_1",
    "guidance_in.out_layer": "time_guidance_embed.guidance_embedder.linear_2",
    "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
    "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
    "single_stream_modulation.lin": "single_stream_modulation.linear",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
    "final_layer.linear": "proj_out",
}
KLEIN_TABLE = KeyTable(
    _expand_mapping(_KLEIN_TOP_LEVEL)
    | _expand_mapping(_KLEIN_DOUBLE_BLOCK, "double_blocks.#.", "transformer_blocks.#.")
    | _expand_mapping(_KLEIN_SINGLE_BLOCK, "single_blocks.#.", "single_transformer_blocks.#."),
    optional_layers="guidance_in|guidance_embedder",
    swapped_layers=("final_layer.adaLN_modulation.1",),
)

_FLUX1_DOUBLE_BLOCK = _KLEIN_DOUBLE_BLOCK | {
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
}
_FLUX1_SINGLE_BLOCK = _KLEIN_SINGLE_BLOCK | {
    "linear1": "attn.to_q attn.to_k attn.to_v" + " proj_mlp" * 4,  # The MLP is four times as wide.
    "linear2": "proj_out",
    "modulation.lin": "norm.linear",
}
_FLUX1_TOP_LEVEL = _KLEIN_TOP_LEVEL | {
    f"{source}_in.{source_layer}_layer": f"time_text_embed.{target}_embedder.linear_{index}"
    for source, target in {"time": "timestep", "guidance": "guidance", "vector": "text"}.items()
    for index, source_layer in enumerate(("in", "out"), 1)
}
_FLUX1_TABLE = KLEIN_TABLE._replace(
    layers=_expand_mapping(_FLUX1_TOP_LEVEL)
    | _expand_mapping(_FLUX1_DOUBLE_BLOCK, "double_blocks.#.", "transformer_blocks.#.")
    | _expand_mapping(_FLUX1_SINGLE_BLOCK, "single_blocks.#.", "single_transformer_blocks.#.")
)

# Z-Image's authors use diffusers' names, so this table has only ComfyUI's.
_Z_IMAGE_ATTENTION = {
    "qkv": "to_q to_k to_v",
    "out": "to_out.0",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}
_Z_IMAGE_TOP_LEVEL = {
    "x_embedder": "all_x_embedder.2-1",
    "final_layer.linear": "all_final_layer.2-1.linear",
    "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
}
_Z_IMAGE_TABLE = KeyTable(
    _expand_mapping(_Z_IMAGE_TOP_LEVEL)
    | {
        source: targets
        for stack in ("layers", "noise_refiner", "context_refiner")
        for prefix in [f"{stack}.#.attention."]
        for source, targets in _expand_mapping(_Z_IMAGE_ATTENTION, prefix, prefix).items()
    }
)

_WAN_ATTENTION = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "o": "to_out.0",
    "to_out.0": "to_out.0",  # ai-toolkit's LoKr files keep diffusers' name here.
    "norm_q": "norm_q",
    "norm_k": "norm_k",
}
_WAN_BLOCK = {
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",  # This is the only layer norm with parameters in both schemes.
    "modulation": "scale_shift_table",
}
_WAN_TOP_LEVEL = {
    "text_embedding.0": "condition_embedder.text_embedder.linear_1",
    "text_embedding.2": "condition_embedder.text_embedder.linear_2",
    "time_embedding.0": "condition_embedder.time_embedder.linear_1",
    "time_embedding.2": "condition_embedder.time_embedder.linear_2",
    "time_projection.1": "condition_embedder.time_proj",
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
}
_WAN_TABLE = KeyTable(
    _expand_mapping(_WAN_TOP_LEVEL)
    | _expand_mapping(_WAN_BLOCK, "blocks.#.", "blocks.#.")
    | _expand_mapping(_WAN_ATTENTION, "blocks.#.self_attn.", "blocks.#.attn1.")
    | _expand_mapping(_WAN_ATTENTION, "blocks.#.cross_attn.", "blocks.#.attn2."),
    optional_layers=(
        "[kv]_img$|^img_emb_"  # Wan 2.1's CLIP image conditioning
        # The same layers in diffusers' names.
        "|add_[kv]_proj$|norm_added_[qk]$|image_embedder"
        "|^(vace|ref_conv|control_adapter|face|motion_encoder|pose)"  # VACE, Fun and Animate
    ),
    # The patch embedding has 16 input channels for text-to-video and 36 for image-to-video.
    variable_input_parameters=("patch_embedding.weight",),
)

# kgen loads these encoders without their token embeddings and unused final layers.
_PARTIAL_ENCODER_TABLE = KeyTable(optional_layers=".")

KEY_TABLES = {
    "FluxTransformer2DModel": _FLUX1_TABLE,
    "Flux2Transformer2DModel": KLEIN_TABLE,
    "ZImageTransformer2DModel": _Z_IMAGE_TABLE,
    "WanTransformer3DModel": _WAN_TABLE,
    "Qwen3Model": _PARTIAL_ENCODER_TABLE,
    "UMT5EncoderModel": _PARTIAL_ENCODER_TABLE,
    "CLIPTextModel": KeyTable(optional_layers="^text_projection$"),
}
