"""ControlNets with random weights; a default-initialized one outputs zeros and tests nothing."""

from pathlib import Path
from typing import Any

import diffusers
import torch

from benchmarks.checkpoints.random_models import edit_config, write_random_module
from kgen.models.checkpoints.configs import read_json


def write_controlnet(
    directory: Path, model_directory: Path, union: bool = False, seed: int = 0, mode_count: int = 6
) -> Path:
    """Write a ControlNet for the UNet in `model_directory`. ProMax has a `mode_count` of 8."""
    config: dict[str, Any] = read_json(model_directory / "unet" / "config.json") | {
        "in_channels": 4
    }
    channels = config["block_out_channels"][0]
    config["conditioning_embedding_out_channels"] = (
        (16, 32, 96, 256) if channels > 99 else (4, 6, 8, 9)
    )
    if union:
        config |= {"num_trans_channel": channels, "num_proj_channel": channels}
        config["num_control_type"] = mode_count
    model_class: Any = diffusers.ControlNetUnionModel if union else diffusers.ControlNetModel
    accepted_keys = model_class._get_init_keys(model_class) & config.keys()
    torch.manual_seed(seed)
    write_random_module(
        directory, lambda: model_class(**{key: config[key] for key in accepted_keys})
    )
    if union:  # The published union's config names the plain class.
        edit_config(directory, _class_name="ControlNetModel")
    return directory
