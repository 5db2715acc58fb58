"""Load the Kandinsky UNets published only in the original format: inpainting, Flash and video."""

import re
from pathlib import Path
from typing import Any

import diffusers
from torch import Tensor, nn

from kgen.errors import InputError
from kgen.models.checkpoints.torch_pickle import load_tensors

_KEY_PATTERNS = (
    (r"^to_time_embed\.1\.", "time_embedding.linear_1."),
    (r"^to_time_embed\.3\.", "time_embedding.linear_2."),
    (r"^feature_pooling\.", "add_time_condition."),
    (r"^in_layer\.", "conv_in."),
    (r"^out_layer\.0\.", "conv_norm_out."),
    (r"^out_layer\.2\.", "conv_out."),
    (r"^(down|up)_samples\.", r"\1_blocks."),
    (r"\.self_attention_block\.", ".attentions.0."),
    (r"\.resnet_attn_blocks\.(\d+)\.0\.", r".resnets_in.\1."),
    (r"\.resnet_attn_blocks\.(\d+)\.1\.", lambda match: f".attentions.{int(match[1]) + 1}."),
    (r"\.resnet_attn_blocks\.(\d+)\.2\.", r".resnets_out.\1."),
    (r"\.to_(q)uery\.|\.to_(k)ey\.|\.to_(v)alue\.", r".to_\1\2\3."),
    (r"\.output_layer\.", ".to_out.0."),
    # Temporal layers map to the attribute names in `kandinsky_motion`.
    (r"^(to_temporal|perturbation_to_time)_embed\.1\.", "extra_embedding.linear_1."),
    (r"^(to_temporal|perturbation_to_time)_embed\.3\.", "extra_embedding.linear_2."),
    (r"resnet_attn_blocks\.(\d+)\.3\.temporal_resnet_blocks", r"resnets_in.\1.temporal.layers"),
    (r"resnet_attn_blocks\.(\d+)\.4\.temporal_resnet_blocks", r"resnets_out.\1.temporal.layers"),
    (r"\.temporal_attention_block\.", ".attentions.0.temporal."),
    (r"\.temporal_attention\.", ".attention."),
    (r"\.temporal_projection\.", ".temporal.conv."),
    (r"\.temporal_merge$", ".temporal.share"),
)


def convert_key_to_diffusers(name: str) -> str:
    for pattern, replacement in _KEY_PATTERNS:
        name = re.sub(pattern, replacement, name)
    return name


def build_empty_unet(config: dict[str, Any], in_channels: int, out_channels: int) -> nn.Module:
    unet = diffusers.Kandinsky3UNet.from_config(config | {"in_channels": in_channels})
    # diffusers always uses `in_channels` as the number of output channels.
    unet.conv_out = nn.Conv2d(unet.conv_out.in_channels, out_channels, 3, padding=1)
    # The projection is applied outside the UNet, because the null token is already projected.
    unet.encoder_hid_proj = nn.Identity()
    return unet


class OriginalUNetCheckpoint:
    """A UNet's state dict, its text projection, and the null token for an empty prompt."""

    def __init__(self, weights_path: Path, projection_path: Path) -> None:
        checkpoint, projection_state = load_tensors(weights_path), load_tensors(projection_path)
        # The video model stores its projection in the UNet's file.
        if "projections" in projection_state:
            projection_state = {
                name.removeprefix("t5."): tensor
                for name, tensor in projection_state["projections"].items()
            }
        try:
            self.state_dict = {
                convert_key_to_diffusers(name): value for name, value in checkpoint["unet"].items()
            }
            self.null_token: Tensor = checkpoint["null_embedding"].reshape(1, -1)
            self._projection = [
                projection_state[name].float() for name in ("0.weight", "1.weight", "1.bias")
            ]
            self.in_channels = self.state_dict["conv_in.weight"].shape[1]
            self._out_channels = len(self.state_dict["conv_out.weight"])
        except KeyError as key:
            raise InputError(
                f"{weights_path} or its projection has no {key}; download them again"
            ) from None

    def project_prompt_embeds(self, prompt_embeds: Tensor) -> Tensor:
        """Project T5 hidden states (tokens, t5_dim) to the UNet's cross-attention dimension."""
        linear_weight, norm_weight, bias = (
            tensor.to(prompt_embeds.device) for tensor in self._projection
        )
        return nn.functional.layer_norm(
            prompt_embeds.float() @ linear_weight.T, norm_weight.shape, norm_weight, bias
        )

    def build_empty_module(self, config: dict[str, Any]) -> nn.Module:
        return build_empty_unet(config, self.in_channels, self._out_channels)
