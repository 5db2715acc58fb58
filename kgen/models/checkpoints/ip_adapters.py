"""Identify an IP-Adapter file from its header, and find its image encoder. Imports no torch."""

from pathlib import Path
from typing import NamedTuple

from kgen.errors import InputError
from kgen.models.catalog import ModelSource
from kgen.models.catalog.ip_adapters import (
    IMAGE_ENCODER_CONFIGS,
    VIT_H_DIRECTORY,
    get_image_encoder_sources,
)
from kgen.models.checkpoints.configs import read_json
from kgen.models.checkpoints.hub import find_local_component
from kgen.models.checkpoints.safetensors_header import read_tensor_shapes


class IPAdapterConfig(NamedTuple):
    is_plus: bool  # Whether it resamples CLIP's hidden states, or projects the image embedding.
    input_dim: int
    cross_attention_dim: int
    layer_widths: tuple[int, ...]  # Of each cross-attention layer, in the file's order.


def get_layer_name(index: int) -> str:
    """The file's numbering counts the self-attention layers too."""
    return str(2 * index + 1)


def read_ip_adapter_config(path: Path) -> IPAdapterConfig:
    shapes = read_tensor_shapes(path)
    is_plus = "image_proj.latents" in shapes
    input_shape = shapes.get(f"image_proj.{'proj_in' if is_plus else 'proj'}.weight", ())
    key_shapes: list[tuple[int, ...]] = []
    while shape := shapes.get(f"ip_adapter.{get_layer_name(len(key_shapes))}.to_k_ip.weight"):
        key_shapes.append(shape)
    if not key_shapes or any(len(shape) != 2 for shape in (input_shape, *key_shapes)):
        raise InputError(
            f"{path.name} is not a plain or plus IP-Adapter; kgen does not read the FaceID and "
            "full-face kinds"
        )
    layer_widths = tuple(shape[0] for shape in key_shapes)
    return IPAdapterConfig(is_plus, input_shape[1], key_shapes[0][1], layer_widths)


def find_image_encoder(adapter_path: Path) -> tuple[ModelSource, ModelSource]:
    """Return the sources of the config and weights of the encoder that fits a local adapter.

    A local directory, placed as in the authors' repository, takes precedence over a download.
    """
    config = read_ip_adapter_config(adapter_path)
    key = "hidden_size" if config.is_plus else "projection_dim"
    parent = adapter_path.parent
    for source in map(ModelSource, (parent / "image_encoder", parent.parent / VIT_H_DIRECTORY)):
        directory = find_local_component(source)
        if directory and read_json(directory / "config.json").get(key) == config.input_dim:
            return source._replace(filename="config.json"), source
    for name, encoder_config in IMAGE_ENCODER_CONFIGS.items():
        if encoder_config[key] == config.input_dim:
            return get_image_encoder_sources(name)
    raise InputError(
        f"{adapter_path.name} needs a CLIP image encoder with a {key} of {config.input_dim}; put "
        f"it in {parent / 'image_encoder'}"
    )
