"""Plain and union ControlNets, which add residuals to a UNet's skip connections.

Zhang et al. 2023, "Adding Conditional Control to Text-to-Image Diffusion Models".
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor

from kgen.errors import InputError
from kgen.models.checkpoints.configs import Config
from kgen.models.checkpoints.controlnets import (
    is_compatible_with_unet,
    is_union,
    read_controlnet_config,
)
from kgen.models.components import ComponentSpec
from kgen.models.weights import LazyStateDict
from kgen.recipes.controls import CONTROL_KINDS


@dataclass(frozen=True)
class ControlNet:
    component: ComponentSpec
    union_mode: int | None  # The control type index of a union ControlNet.

    def compute_residuals(
        self,
        module: Any,
        latents: Tensor,
        timestep: Tensor,
        control_image: Tensor,
        **model_kwargs: Any,
    ) -> list[Tensor]:
        """Return one residual per skip connection, followed by the mid block's residual.

        `latents` is (B, C, h, w), `control_image` is (1, 3, H, W) in [0, 1], and `model_kwargs` is
        the UNet's conditioning.
        """
        controlnet_cond: Any = control_image  # One image is broadcast over the batch.
        if self.union_mode is not None:
            controlnet_cond = [control_image.expand(len(latents), -1, -1, -1)]
            mode_count = module.config.num_control_type
            control_type = torch.eye(mode_count).to(latents)[[self.union_mode] * len(latents)]
            model_kwargs |= {"control_type": control_type, "control_type_idx": [self.union_mode]}
        down_residuals, mid_residual = module(
            latents, timestep, controlnet_cond=controlnet_cond, return_dict=False, **model_kwargs
        )
        return [*down_residuals, mid_residual]


def _load_single_file_weights(path: Path, config: Config) -> LazyStateDict:
    from diffusers.loaders.single_file_utils import convert_controlnet_checkpoint

    converted_weights = convert_controlnet_checkpoint(dict(LazyStateDict(path)), config)
    return LazyStateDict.from_tensors(
        {name: tensor for name, tensor in converted_weights.items() if tensor is not None}
    )


def create_controlnet(
    path: Path, name: str, kind: str, unet: ComponentSpec, unet_config: Config
) -> ControlNet:
    config = read_controlnet_config(path, name=name, kind=kind, unet_config=unet_config)
    if not is_compatible_with_unet(config, unet_config):
        raise InputError(f"{name} was made for another U-Net; choose one for this family of models")
    is_union_model = is_union(config)

    def get_class() -> Any:
        return diffusers.ControlNetUnionModel if is_union_model else diffusers.ControlNetModel

    component = ComponentSpec(
        path,
        "control",
        get_class,
        build_empty_module=lambda: get_class().from_config(config),
        load_converted_weights=(lambda: _load_single_file_weights(path, config))
        if path.is_file()
        else None,
        name="ControlNet",
        in_large_model=unet.is_large or unet.fast,
    )
    return ControlNet(component, CONTROL_KINDS.index(kind) if is_union_model else None)
