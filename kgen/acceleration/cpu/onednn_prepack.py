"""Layers with weights prepacked in oneDNN's layout, to avoid a reorder on every call."""

from abc import ABC, abstractmethod
from functools import cache

import torch
from torch import Tensor, nn

from kgen.acceleration.cpu.layer_selection import ReplaceableLayer

# oneDNN selects a layout from the input shape. These hints give a layout that suits any shape.
_BATCH_SIZE_HINT, _RESOLUTION_HINT = 128, 32
_NO_ACTIVATION: tuple[object, ...] = "none", [], ""


@cache
def is_onednn_bf16_supported() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def supports_prepacking(dtype: torch.dtype) -> bool:
    """Return whether this x86 CPU has native oneDNN kernels for `dtype`."""
    capabilities = torch.cpu.get_capabilities()
    if dtype == torch.bfloat16:
        is_native = any(map(capabilities.get, ("avx512_bf16", "amx_bf16")))
        return is_native and is_onednn_bf16_supported()
    is_native = dtype == torch.float32 and capabilities.get("avx2", False)
    return is_native and torch.backends.mkldnn.is_available()


class PrepackedLayer(nn.Module, ABC):
    def __init__(self, layer: ReplaceableLayer) -> None:
        super().__init__()
        # It holds no values, but gives the shape and dtype to LoRAs and to the model's own code.
        self.weight = nn.Parameter(layer.weight.detach().to("meta"), requires_grad=False)
        self.bias = layer.bias

    @abstractmethod
    def pack_weight(self, weight: Tensor) -> None:
        """Replace the packed weight."""


class PrepackedLinear(PrepackedLayer):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.pack_weight(layer.weight.detach())

    def pack_weight(self, weight: Tensor) -> None:
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, _BATCH_SIZE_HINT)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(
            inputs, self.packed_weight, self.bias, *_NO_ACTIVATION
        )


class PrepackedConv2d(PrepackedLayer):
    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__(layer)
        self._conv_args = layer.padding, layer.stride, layer.dilation, layer.groups
        self._input_shape_hint = [2, layer.in_channels, _RESOLUTION_HINT, _RESOLUTION_HINT]
        self.pack_weight(layer.weight.detach())

    def pack_weight(self, weight: Tensor) -> None:
        self.packed_weight = torch.ops.mkldnn._reorder_convolution_weight(
            weight, *self._conv_args, self._input_shape_hint
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise(
            inputs, self.packed_weight, self.bias, *self._conv_args, *_NO_ACTIVATION
        )


def prepack_layer(layer: ReplaceableLayer) -> nn.Module:
    return PrepackedLinear(layer) if isinstance(layer, nn.Linear) else PrepackedConv2d(layer)
