"""Inspect single-file Stable Diffusion checkpoints, without importing torch.

Such a file has no configs, so each component's config is inferred from its tensor shapes.
"""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kgen.errors import InputError
from kgen.models.checkpoints.safetensors_header import TensorShapes, read_tensor_shapes

UNET_PREFIX = "model.diffusion_model."
VAE_PREFIX = "first_stage_model."
ATTENTION_HEAD_DIM = 64
# The refiner has one text encoder.
_REFINER_ENCODER_PREFIX = "conditioner.embedders.0.model."
_ENCODER_PREFIXES = {
    "cond_stage_model.transformer.": "text_encoder",
    "conditioner.embedders.0.transformer.": "text_encoder",
    _REFINER_ENCODER_PREFIX: "text_encoder_2",
    "conditioner.embedders.1.model.": "text_encoder_2",
}
# Training state, and the marker keys that `_infer_scheduler_config` reads.
_NON_WEIGHT_KEYS = re.compile(
    r"(first_stage_model\.)?(model_ema|loss)\.|denoiser\.sigmas|logvar|v_pred$|ztsnr$|betas$"
    r"|posterior_|\w*alphas_cumprod|.*\.(position_ids|logit_scale|attn_mask)$"
)
_EDM_PATTERN = r"^edm_"
# Key patterns that identify a file that is not a complete checkpoint. In a complete checkpoint,
# such keys are left over from a merge.
_OTHER_FILE_TYPES = {
    r"lora_|\.lora|\.hada_|\.lokr_": "a LoRA, which goes after --lora",
    r"double_blocks\.": "Flux or another double-stream transformer",
    r"joint_blocks\.": "Stable Diffusion 3",
    r"^cond_stage_model\.model\.": "Stable Diffusion 2",
    r"^control_model\.|controlnet_|input_hint_block": "a ControlNet, which goes after --control",
    _EDM_PATTERN: "an EDM model, such as Playground 2.5",
    r"clip_txt_mapper|effnet_mapper": "Stable Cascade",
    r"time_stack|motion_modules": "a video model",
    r"^emb_params$|^string_to_param|^clip_g$": "a textual inversion, which goes after --embedding",
}


def _read_weight_shapes(path: Path) -> TensorShapes:
    return {
        name: shape
        for name, shape in read_tensor_shapes(path).items()
        if not _NON_WEIGHT_KEYS.match(name)
    }


def _is_sdxl(names: Iterable[str]) -> bool:
    return any(name.startswith(f"{UNET_PREFIX}label_emb.") for name in names)


def get_component_prefixes(path: Path) -> dict[str, str]:
    """Return each component's key prefix; of two candidates, the one with more keys wins."""
    names = _read_weight_shapes(path)
    components_by_prefix = {UNET_PREFIX: "unet", VAE_PREFIX: "vae", **_ENCODER_PREFIXES}
    counts = Counter(
        prefix for prefix in components_by_prefix for name in names if name.startswith(prefix)
    )
    prefixes = {
        components_by_prefix[prefix]: prefix for prefix in sorted(counts, key=counts.__getitem__)
    }
    if not _is_sdxl(names):
        prefixes.pop("text_encoder_2", None)
    return {"vae": ""} if not prefixes and "decoder.mid.block_1.conv1.weight" in names else prefixes


def read_component_shapes(path: Path, component: str) -> TensorShapes:
    """Return the shapes of a component's tensors, keyed without its prefix.

    A merged checkpoint can store a text encoder weight under two keys. The key that diffusers uses
    is kept.
    """
    prefix = get_component_prefixes(path)[component]
    shapes = {
        name.removeprefix(prefix): shape
        for name, shape in _read_weight_shapes(path).items()
        if name.startswith(prefix)
    }
    return {
        name: shape
        for name, shape in shapes.items()
        if f"text_model.{name}" not in shapes
        and not (name == "text_projection.weight" and "text_projection" in shapes)
    }


def get_unused_keys(path: Path) -> list[str]:
    """Return the weight keys that belong to no component."""
    used_prefixes = tuple(get_component_prefixes(path).values())
    return [name for name in _read_weight_shapes(path) if not name.startswith(used_prefixes)]


def _match_base_model(prefixes: dict[str, str], is_sdxl: bool) -> str | None:
    if prefixes.get("text_encoder_2") == _REFINER_ENCODER_PREFIX:
        return "sdxl-refiner"
    if not {"unet", "text_encoder"} <= prefixes.keys():
        return None
    if "text_encoder_2" in prefixes:
        return "sdxl"
    return None if is_sdxl else "sd15"


def identify_base_model(path: Path) -> str:
    """Return the catalog name of the checkpoint's base model. The file may lack a VAE."""
    names, prefixes = read_tensor_shapes(path), get_component_prefixes(path)
    if (base_model := _match_base_model(prefixes, _is_sdxl(names))) and not _has_matching_key(
        _EDM_PATTERN, names
    ):
        return base_model
    if "unet" in prefixes:
        default_description = "a U-Net without its text encoders"
    elif "vae" in prefixes:
        default_description = "a VAE, which goes after --vae"
    else:
        default_description = "of an architecture that kgen does not know"
    file_type = next(
        (
            description
            for pattern, description in _OTHER_FILE_TYPES.items()
            if _has_matching_key(pattern, names)
        ),
        default_description,
    )
    raise InputError(
        f"{path} is {file_type}; a single file should be a whole SDXL or Stable Diffusion 1.5 "
        "checkpoint"
    )


def _has_matching_key(pattern: str, names: Iterable[str]) -> bool:
    return any(map(re.compile(pattern).search, names))


def _count_children(shapes: TensorShapes, prefix: str) -> int:
    """Return the number of child modules under the key `prefix`."""
    return len(
        {name[len(prefix) :].partition(".")[0] for name in shapes if name.startswith(prefix)}
    )


def _infer_unet_config(shapes: TensorShapes) -> dict[str, Any]:
    level_count = 1 + sum(name.endswith(".0.op.weight") for name in shapes)
    stride = _count_children(shapes, "input_blocks.") // level_count
    block_prefixes = [f"input_blocks.{1 + level * stride}." for level in range(level_count)]
    block_channels = [shapes[f"{prefix}0.out_layers.3.weight"][0] for prefix in block_prefixes]
    depths = [
        _count_children(shapes, f"{prefix}1.transformer_blocks.") for prefix in block_prefixes
    ]
    block_types = ["CrossAttn" if depth else "" for depth in depths]
    mid_block_depth = _count_children(shapes, "middle_block.1.transformer_blocks.")
    cross_attention_dim = shapes["middle_block.1.transformer_blocks.0.attn2.to_k.weight"][1]
    config = {
        "in_channels": shapes["input_blocks.0.0.weight"][1],
        "block_out_channels": block_channels,
        "layers_per_block": stride - 1,
        "down_block_types": [f"{block_type}DownBlock2D" for block_type in block_types],
        "up_block_types": [f"{block_type}UpBlock2D" for block_type in reversed(block_types)],
        "transformer_layers_per_block": [depth or mid_block_depth for depth in depths],
        "cross_attention_dim": cross_attention_dim,
        "use_linear_projection": len(shapes["middle_block.1.proj_in.weight"]) == 2,
    }
    if "label_emb.0.0.weight" not in shapes:
        # In diffusers, this key holds the number of heads.
        return config | {"attention_head_dim": 8}
    return config | {
        "attention_head_dim": [channels // ATTENTION_HEAD_DIM for channels in block_channels],
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": shapes["label_emb.0.0.weight"][1],
    }


def _infer_vae_config(shapes: TensorShapes) -> dict[str, Any]:
    level_count = _count_children(shapes, "encoder.down.")
    return {
        "_class_name": "AutoencoderKL",
        "block_out_channels": [
            shapes[f"encoder.down.{level}.block.0.conv1.weight"][0] for level in range(level_count)
        ],
        "layers_per_block": _count_children(shapes, "encoder.down.0.block."),
        "down_block_types": ["DownEncoderBlock2D"] * level_count,
        "up_block_types": ["UpDecoderBlock2D"] * level_count,
        "latent_channels": shapes["decoder.conv_in.weight"][1],
    }


def _infer_clip_config(shapes: TensorShapes) -> dict[str, Any]:
    vocab_size, hidden_size = next(
        shape for name, shape in shapes.items() if "token_embedding" in name
    )
    mlp_shapes = [
        shape for name, shape in shapes.items() if name.endswith(("fc1.bias", "c_fc.bias"))
    ]
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "projection_dim": hidden_size,
        "intermediate_size": mlp_shapes[0][0],
        "num_hidden_layers": len(mlp_shapes),
        "num_attention_heads": hidden_size // ATTENTION_HEAD_DIM,
        "hidden_act": "gelu" if "positional_embedding" in shapes else "quick_gelu",
        "bos_token_id": 0,
        # This matches the Hub config, and makes transformers pool at the highest token id.
        "eos_token_id": 2,
    }


def _infer_scheduler_config(path: Path) -> dict[str, Any]:
    names = read_tensor_shapes(path)
    config = {
        "beta_start": 0.00085,
        "beta_end": 0.012,
        "beta_schedule": "scaled_linear",
        "steps_offset": 1,
        "set_alpha_to_one": False,
        "prediction_type": "v_prediction" if "v_pred" in names else "epsilon",
    }
    # A zero terminal SNR model must start from the last training timestep.
    if "ztsnr" in names:
        return config | {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    return config | (
        {"timestep_spacing": "leading"} if "text_encoder_2" in get_component_prefixes(path) else {}
    )


def infer_config(path: Path, component: str) -> dict[str, Any]:
    if component == "scheduler":
        return _infer_scheduler_config(path)
    if component not in (prefixes := get_component_prefixes(path)):
        if "unet" in prefixes:
            raise InputError(f"{path} holds no VAE; name one that fits it with --vae")
        raise InputError(
            f"{path} holds no {component} in the single-file layout; "
            "for diffusers' layout, give its directory"
        )
    try:
        return {"unet": _infer_unet_config, "vae": _infer_vae_config}.get(
            component, _infer_clip_config
        )(read_component_shapes(path, component))
    except (LookupError, StopIteration) as error:
        raise InputError(f"the {component} in {path} lacks weights ({error})") from None
