"""Converts a single-file checkpoint's keys to those of diffusers and transformers."""

from pathlib import Path
from types import SimpleNamespace

from diffusers.loaders import single_file_utils as convert
from safetensors import safe_open
from torch import Tensor

from kgen.errors import InputError
from kgen.models.checkpoints.single_file import (
    UNET_PREFIX,
    VAE_PREFIX,
    get_component_prefixes,
    infer_config,
    read_component_shapes,
)


def _convert_keys(tensors: dict[str, Tensor], path: Path, component: str) -> dict[str, Tensor]:
    config = infer_config(path, component)
    if component == "unet":
        return convert.convert_ldm_unet_checkpoint(
            {UNET_PREFIX + key: tensor for key, tensor in tensors.items()}, config
        )
    if component == "vae":
        return convert.convert_ldm_vae_checkpoint(
            {VAE_PREFIX + key: tensor for key, tensor in tensors.items()}, config
        )
    if component == "text_encoder":
        return {name.removeprefix("text_model."): tensor for name, tensor in tensors.items()}
    # diffusers' converter would skip a projection that is saved as a linear layer.
    if "text_projection.weight" in tensors:
        tensors["text_projection"] = tensors.pop("text_projection.weight").T
    encoder = SimpleNamespace(config=SimpleNamespace(**config))
    return convert.convert_open_clip_checkpoint(encoder, tensors, prefix="")


def load_component_tensors(path: Path, component: str) -> dict[str, Tensor]:
    prefix = get_component_prefixes(path)[component]
    with safe_open(path, "pt") as file:
        stored_tensors = {
            name: file.get_tensor(prefix + name) for name in read_component_shapes(path, component)
        }
    # Some tools save a text projection that no pipeline uses.
    if component == "text_encoder":
        stored_tensors = {
            name: tensor
            for name, tensor in stored_tensors.items()
            if not name.startswith("text_projection")
        }
    try:
        converted_tensors = _convert_keys(stored_tensors, path, component)
    except KeyError as name:
        raise InputError(f"the {component} in {path} lacks the weight {name}") from None
    unconverted_count = sum(map(Tensor.numel, stored_tensors.values())) - sum(
        map(Tensor.numel, converted_tensors.values())
    )
    if unconverted_count:
        raise InputError(
            f"the {component} in {path} has {unconverted_count} values that fit none of its "
            "layers; "
            "check that it is an ordinary, unquantized checkpoint"
        )
    return converted_tensors
