"""Fuses 2× nearest upsampling and a 3×3 convolution into a transposed one, at 4/9 of the FLOPs."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.upsampling import Upsample2D
from torch import nn


def _is_standard_conv3x3(layer: object) -> bool:
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))
        and (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
    )


def _create_transposed_conv(layer: nn.Module) -> nn.Module:
    """Build the 4×4 kernel by summing the taps that read the same pixel before upsampling."""
    assert isinstance(layer, nn.Conv2d)
    transposed_conv = nn.ConvTranspose2d(
        layer.in_channels, layer.out_channels, kernel_size=4, stride=2, padding=1, device="meta"
    )
    summed_kernel = F.avg_pool2d(F.pad(layer.weight, (1,) * 4), 2, 1, divisor_override=1)
    weight = summed_kernel.flip(2, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last)
    transposed_conv.weight, transposed_conv.bias = nn.Parameter(weight.detach()), layer.bias
    return transposed_conv


def fuse_upsampling(module: nn.Module) -> None:
    """Fuse every upsampler of `module` in place. The output is unchanged up to rounding."""
    for block in list(module.modules()):
        if type(block) is Upsample2D and block.interpolate:
            if _is_standard_conv3x3(getattr(block, "conv", None)):
                upsampler: Any = block
                upsampler.conv = _create_transposed_conv(upsampler.conv)
                upsampler.use_conv_transpose = True
        elif isinstance(block, nn.Sequential):
            for index, (first, second) in enumerate(itertools.pairwise(list(block))):
                is_2x_upsample = isinstance(first, nn.Upsample) and first.scale_factor == 2
                if is_2x_upsample and first.mode == "nearest" and _is_standard_conv3x3(second):
                    block[index], block[index + 1] = nn.Identity(), _create_transposed_conv(second)
