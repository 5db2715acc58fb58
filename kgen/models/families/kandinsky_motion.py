"""The temporal layers that Kandinsky Video 1.0 adds to Kandinsky 3's UNet.

Forward hooks attach them to diffusers' blocks. They treat the batch axis as the time axis.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from diffusers.models.embeddings import TimestepEmbedding
from diffusers.models.unets.unet_kandinsky3 import (
    Kandinsky3AttentionBlock,
    Kandinsky3Block,
    Kandinsky3ConditionalGroupNorm,
)
from torch import Tensor, nn

KEYFRAME_STRIDE = 12  # Frames between keyframes in the training videos.
SKIP_EMBEDDING_COUNT = 20  # The interpolator has one embedding per frame skip.


class _TemporalConv(nn.Conv3d):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__(
            in_channels, out_channels, (kernel_size, 1, 1), padding=(kernel_size // 2, 0, 0)
        )

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(0, 1)).transpose(0, 1)


class _TemporalResidualBlock(nn.Module):
    def __init__(self, channels: int, config: Any) -> None:
        super().__init__()
        layer_channels = channels, *[channels // 2] * 3, channels
        self.layers: Any = nn.ModuleList(
            nn.Sequential(
                Kandinsky3ConditionalGroupNorm(
                    config.groups, in_channels, config.time_embedding_dim
                ),
                nn.SiLU(),
                _TemporalConv(in_channels, out_channels, kernel_size),
            )
            for in_channels, out_channels, kernel_size in zip(
                layer_channels, layer_channels[1:], (1, 3, 3, 1), strict=False
            )
        )

    def forward(self, x: Tensor, time_embed: Tensor) -> Tensor:
        residual = x
        for norm, activation, conv in self.layers:
            residual = conv(activation(norm(residual, time_embed)))
        return x + residual


class _TemporalAttentionBlock(Kandinsky3AttentionBlock):
    def __init__(
        self, channels: int, config: Any, embed_positions: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(
            channels, config.time_embedding_dim, None, config.groups, config.attention_head_dim
        )
        self._embed_positions = embed_positions

    def forward(self, x: Tensor, time_embed: Tensor) -> Tensor:
        position_embeds = self._embed_positions(
            KEYFRAME_STRIDE * torch.arange(len(x), device=x.device)
        )
        # Each latent pixel attends over time: (H * W, T, C).
        pixel_sequences = self.in_norm(x, position_embeds).flatten(2).permute(2, 0, 1)
        x = x + self.attention(pixel_sequences).permute(1, 2, 0).reshape(x.shape)
        return x + self.feed_forward(self.out_norm(x, time_embed))


class _TemporalBlend(nn.Module):
    """Interpolate between the input and its temporal convolution by a learned weight."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv, self.share = _TemporalConv(channels, channels, 3), nn.Parameter(torch.zeros(1))

    def blend_output(self, _layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        return self(output)

    def forward(self, x: Tensor) -> Tensor:
        return torch.lerp(x, self.conv(x), self.share)


def _attach_temporal_layer(block: Any, temporal: nn.Module, is_pre_hook: bool = False) -> None:
    """Apply `temporal` to the block's output, or to its input if `is_pre_hook`.

    `temporal` also receives the block's remaining positional arguments.
    """
    block.temporal = temporal
    if is_pre_hook:
        block.register_forward_pre_hook(lambda _, inputs: (temporal(*inputs), *inputs[1:]))
    else:
        block.register_forward_hook(lambda _, inputs, output: temporal(output, *inputs[1:]))


def _add_extra_embedding(unet: Any) -> None:
    unet.extra_embedding = TimestepEmbedding(
        unet.conv_in.out_channels, unet.config.time_embedding_dim
    )


def _compute_extra_embedding(unet: Any, values: Tensor) -> Tensor:
    return unet.extra_embedding(unet.time_proj(values).to(unet.conv_norm_out.weight.dtype))


def add_keyframe_layers(unet: Any) -> nn.Module:
    """Add a temporal block to each residual block and each self-attention block."""
    _add_extra_embedding(unet)
    for blocks, is_pre_hook in ((unet.down_blocks, False), (unet.up_blocks, True)):
        for block in blocks:
            for resnet_in, resnet_out in zip(block.resnets_in, block.resnets_out, strict=True):
                channels = resnet_out.resnet_blocks[0].projection.in_channels
                for resnet in (resnet_in, resnet_out):
                    _attach_temporal_layer(
                        resnet, _TemporalResidualBlock(channels, unet.config), is_pre_hook
                    )
            if block.self_attention:
                channels = block.attentions[0].feed_forward[0].in_channels
                attention = _TemporalAttentionBlock(
                    channels,
                    unet.config,
                    lambda positions: _compute_extra_embedding(unet, positions),
                )
                _attach_temporal_layer(block.attentions[0], attention, is_pre_hook)
    return unet


def add_interpolation_layers(unet: Any) -> nn.Module:
    """Add a temporal blend after each convolution; run it under `condition_on_frame_skip`."""
    _add_extra_embedding(unet)
    unet.time_embed_merge, unet.skip_merge = (nn.Parameter(torch.zeros(1)) for _ in range(2))
    unet.skip_embeddings = nn.Embedding(SKIP_EMBEDDING_COUNT, unet.config.time_embedding_dim)
    for block in [module for module in unet.modules() if isinstance(module, Kandinsky3Block)]:
        block.temporal = _TemporalBlend(block.projection.out_channels)
        block.projection.register_forward_hook(block.temporal.blend_output)
    return unet


def condition_on_frame_skip(unet: Any, frame_skip: int) -> AbstractContextManager:
    """Condition the interpolator on `frame_skip`, the output stride in training video frames."""

    def add_skip_embedding(_layer: nn.Module, _inputs: object, time_embed: Tensor) -> Tensor:
        zero = torch.zeros(1, dtype=torch.long, device=time_embed.device)
        noise_level_embed = _compute_extra_embedding(
            unet, zero
        )  # The keyframes have noise level 0.
        time_embed = torch.lerp(time_embed, noise_level_embed, unet.time_embed_merge)
        return time_embed + unet.skip_merge * unet.skip_embeddings(zero + frame_skip)

    return unet.add_time_condition.register_forward_hook(add_skip_embedding)
