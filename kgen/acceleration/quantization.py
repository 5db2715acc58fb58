"""int8 and fp8 linear layers through torchao. An x86 CPU has its own int8 layers, in `cpu/`."""

from typing import Any

import torch
from torch import nn

_FP8_MATMUL_CAPABILITY = 8, 9


def _select_config(quantization: str, layer: nn.Linear, is_compiled: bool) -> Any:
    """Quantize activations only if compilation fuses that step, which is otherwise slower."""
    from torchao import quantization as torchao

    device = layer.weight.device
    has_fast_matmul = is_compiled and device.type == "cuda"
    # torchao would otherwise change Inductor's settings and the fp32 matmul precision.
    options = {"set_inductor_config": False}
    if quantization == "int8":
        if has_fast_matmul:
            return torchao.Int8DynamicActivationInt8WeightConfig(**options)
        return torchao.Int8WeightOnlyConfig(**options)
    if (
        has_fast_matmul
        and layer.weight.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(device) >= _FP8_MATMUL_CAPABILITY
    ):
        return torchao.Float8DynamicActivationFloat8WeightConfig(
            granularity=torchao.PerRow(), **options
        )
    return torchao.Float8WeightOnlyConfig(**options)


def quantize_linear(layer: nn.Linear, quantization: str, is_compiled: bool) -> None:
    """Replace the weight of `layer` by one with 8 bits per value and a scale per row."""
    from torchao.quantization import quantize_

    quantize_(layer, _select_config(quantization, layer, is_compiled))
