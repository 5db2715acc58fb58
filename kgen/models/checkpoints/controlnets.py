"""Read a ControlNet's config and check it against a UNet's, without importing torch."""

from pathlib import Path

from kgen.errors import InputError
from kgen.models.checkpoints.configs import Config, complete_config, read_json
from kgen.models.checkpoints.hub import list_file_names, select_weight_files
from kgen.models.checkpoints.safetensors_header import TensorShapes, read_tensor_shapes
from kgen.recipes.controls import CONTROL_KINDS, get_union_name

_PLAIN_CLASS, _UNION_CLASS = "ControlNetModel", "ControlNetUnionModel"
# A ControlNet must have the same values as the UNet for these keys.
_SHARED_CONFIG_KEYS = (
    "block_out_channels", "layers_per_block", "cross_attention_dim", "addition_embed_type",
    "projection_class_embeddings_input_dim",
)  # fmt: skip
_COPIED_CONFIG_KEYS = (
    *_SHARED_CONFIG_KEYS, "down_block_types", "transformer_layers_per_block", "attention_head_dim",
    "norm_num_groups", "use_linear_projection", "addition_time_embed_dim",
)  # fmt: skip


def is_union(config: Config) -> bool:
    """Return whether `config` is a union's; the official files name the plain class instead."""
    return "num_control_type" in config


def _infer_single_file_config(shapes: TensorShapes, unet_config: Config) -> Config:
    """Infer a config from `shapes`, assuming a full copy of the UNet's encoder half."""
    embedding_channels = [
        shape[0]
        for name, shape in shapes.items()
        if name.endswith(".bias") and ("input_hint_block." in name or "cond_embedding." in name)
        if "conv_out" not in name and "input_hint_block.14" not in name
    ]
    if len(embedding_channels) != 7:
        return {}
    config = {key: unet_config[key] for key in _COPIED_CONFIG_KEYS if key in unet_config}
    config["conditioning_embedding_out_channels"] = [
        sorted(embedding_channels)[index] for index in (0, 2, 4, 6)
    ]
    if "task_embedding" in shapes:
        mode_count, channels = shapes["task_embedding"]
        config |= {
            "num_control_type": mode_count,
            "num_trans_channel": channels,
            "num_proj_channel": channels,
        }
    key_projection_shape = next(
        (shape for name, shape in shapes.items() if "attn2.to_k.weight" in name), None
    )
    return config | (
        {"cross_attention_dim": key_projection_shape[-1]} if key_projection_shape else {}
    )


def _has_union_weights(directory: Path) -> bool:
    names = (
        name
        for name in select_weight_files(list_file_names(directory))
        if name.endswith(".safetensors")
    )
    return any("task_embedding" in read_tensor_shapes(directory / name) for name in names)


def check_union_kind(name: str, kind: str, supported_kinds: tuple[str, ...]) -> None:
    """Reject a `kind` of control image for which the union ControlNet `name` has no mode."""
    if not kind:
        raise InputError(
            f"{name} is a union of ControlNets; specify the control type, as in depth={name}, "
            f"choosing from {', '.join(supported_kinds)}"
        )
    if kind not in supported_kinds:
        raise InputError(
            f"{name} has no {kind} mode, only {', '.join(supported_kinds)}; "
            f"use {kind}={get_union_name(kind)}"
        )


def read_controlnet_config(path: Path, name: str, kind: str, unet_config: Config) -> Config:
    """Return the config of a ControlNet file or directory; raise if `kind` is unsupported."""
    if path.is_file():
        stored_config = _infer_single_file_config(read_tensor_shapes(path), unet_config)
    else:
        stored_config = read_json(path / "config.json")
        stored_config = (
            stored_config
            if stored_config.get("_class_name") in (_PLAIN_CLASS, _UNION_CLASS)
            else {}
        )
    if not stored_config:
        raise InputError(f"{name} is no ControlNet for SDXL or Stable Diffusion 1.5")
    config = complete_config(stored_config, _PLAIN_CLASS)
    if config["global_pool_conditions"] or config["conditioning_channels"] != 3:
        raise InputError(
            f"{name} uses global pooling or a non-RGB control image, which kgen does not run"
        )
    is_named_union = is_union(stored_config) or stored_config.get("_class_name") == _UNION_CLASS
    if is_named_union or (path.is_dir() and _has_union_weights(path)):
        config = complete_config(stored_config, _UNION_CLASS)
        check_union_kind(name, kind, CONTROL_KINDS[: config["num_control_type"]])
    return config


def is_compatible_with_unet(config: Config, unet_config: Config) -> bool:
    return all(config[key] == unet_config[key] for key in _SHARED_CONFIG_KEYS)
