"""Dynamically quantized int8 linear and convolution layers for x86 CPUs.

Weights have a scale per output channel. Activations have a scale per token or image, so batch
elements do not affect each other.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kgen.acceleration.cpu.layer_selection import ReplaceableLayer
from kgen.acceleration.cpu.onednn_prepack import is_onednn_bf16_supported

QUANTIZATION_CHUNK_ELEMENTS = (
    1 << 19
)  # Activations are quantized in chunks that fit in the CPU cache.


def _get_identity_output_args(dtype: torch.dtype) -> tuple[object, ...]:
    """Return oneDNN output arguments with scale 1, zero point 0 and no activation."""
    return 1.0, 0, dtype, "none", [], ""


def supports_int8(device: torch.device) -> bool:
    return device.type == "cpu" and torch.cpu.get_capabilities().get("avx2", False)


def _get_max_quantized_weight() -> int:
    """Return 127, or 63 without VNNI, where pairs of products accumulate in int16."""
    return 127 if any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni"))) else 63


def _scale_rows(values: Tensor, max_magnitude: int) -> tuple[Tensor, Tensor]:
    """Return `values` with each row scaled to ±`max_magnitude`, and the per-row scales."""
    values = values.to(torch.float32, copy=True)
    scale = torch.maximum(values.amax(1, keepdim=True), -values.amin(1, keepdim=True))
    scale = scale.clamp_(min=1e-12).div_(max_magnitude)
    return values.div_(scale), scale


def _quantize_activations(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize `tokens` to uint8 with zero point 128, and return the per-token scales too."""
    if tokens.numel() > QUANTIZATION_CHUNK_ELEMENTS and len(tokens) > 1:
        chunks = map(
            _quantize_activations,
            tokens.split(max(QUANTIZATION_CHUNK_ELEMENTS // tokens.shape[1], 1)),
        )
        quantized_tokens, scales = map(torch.cat, zip(*chunks, strict=True))
        return quantized_tokens, scales
    quantized_tokens, scales = _scale_rows(tokens, 127)
    return quantized_tokens.add_(128.5).to(torch.uint8), scales


def _quantize_weights(layer: ReplaceableLayer) -> tuple[Tensor, Tensor, Tensor]:
    """Return the int8 weights and the scale and zero point of each output channel."""
    weights, scale = _scale_rows(layer.weight.detach().flatten(1), _get_max_quantized_weight())
    zero_points = torch.zeros(len(scale), dtype=torch.long)
    return weights.round_().to(torch.int8).view(layer.weight.shape), scale.flatten(), zero_points


class Int8Linear(nn.Module):
    def __init__(self, layer: ReplaceableLayer) -> None:
        super().__init__()
        weights, *quantization_parameters = _quantize_weights(layer)
        # This is not a buffer, so casting the module to another dtype does not affect it.
        self.packed = (
            torch.ops.onednn.qlinear_prepack(weights.flatten(1), None),
            *quantization_parameters,
        )
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        tokens, scale = _quantize_activations(inputs.flatten(0, -2))
        dtype = inputs.dtype if is_onednn_bf16_supported() else torch.float32
        outputs = torch.ops.onednn.qlinear_pointwise(
            tokens, 1.0, 128, *self.packed, None, *_get_identity_output_args(dtype)
        )
        if self.bias is None:
            outputs.mul_(scale.to(outputs))
        else:
            torch.addcmul(self.bias, outputs, scale.to(outputs), out=outputs)
        return outputs.to(inputs.dtype).unflatten(0, inputs.shape[:-1])


class Int8Pointwise(Int8Linear):
    """A 1×1 convolution, which Kandinsky uses for its feed-forward layers."""

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.movedim(1, -1)).movedim(-1, 1)


class Int8Conv2d(nn.Module):
    """A 3×3 convolution. Its input follows a SiLU, so activations are quantized asymmetrically."""

    _CONV_ARGS = [1, 1], [0, 0], [1, 1], 1  # Stride, padding, dilation, groups.

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        assert layer.bias is not None
        weights, scale, zero_points = _quantize_weights(layer)
        packed_weights = torch.ops.onednn.qconv_prepack(
            weights, scale, 1.0, 0, *self._CONV_ARGS, None
        )
        self.packed, self.bias = (packed_weights, scale, zero_points), layer.bias
        self.weight_sums = (scale * weights.sum((1, 2, 3), dtype=torch.float32)).view(-1, 1, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        padded = pad(inputs.float(), (1, 1, 1, 1)).contiguous(memory_format=torch.channels_last)
        minimum, maximum = (
            padded.amin((1, 2, 3), keepdim=True),
            padded.amax((1, 2, 3), keepdim=True),
        )
        scale = (maximum - minimum).clamp_(min=1e-12) / 254
        zero_point = (-minimum / scale).ceil_()
        quantized_tokens = torch.addcdiv(zero_point + 0.5, padded, scale, out=padded).to(
            torch.uint8
        )
        outputs = torch.ops.onednn.qconv_pointwise(
            quantized_tokens,
            1.0,
            0,
            *self.packed,
            None,
            *self._CONV_ARGS,
            *_get_identity_output_args(torch.float32),
        )
        offsets = self.bias.view(-1, 1, 1) - zero_point * scale * self.weight_sums
        return torch.addcmul(offsets, outputs, scale, out=outputs).to(inputs.dtype)


def quantize_layer(layer: ReplaceableLayer) -> nn.Module:
    if isinstance(layer, nn.Linear):
        return Int8Linear(layer)
    if layer.kernel_size == (1, 1):
        return Int8Pointwise(layer)
    is_supported = layer.kernel_size == (3, 3) and layer.bias is not None
    return Int8Conv2d(layer) if is_supported else layer
