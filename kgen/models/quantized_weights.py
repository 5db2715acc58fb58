"""Read a single-file transformer under diffusers' keys, and dequantize fp8, int8 and GGUF."""

import copy
import json
import math
import re
from collections.abc import Callable, Iterator
from functools import cache, reduce
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from kgen.errors import InputError
from kgen.models.checkpoints.transformer_file import (
    TRANSFORMER_PREFIX,
    get_transformer_keys,
    is_gguf,
    read_gguf_tensors,
    read_transformer_shapes,
)
from kgen.models.weights import LazyStateDict

# A diffusers checkpoint converter, which renames tensors and splits or reorders their rows.
type KeyConverter = Callable[[dict[str, Tensor]], dict[str, Tensor]]

_ROTATION_SIZES = 4, 16, 64, 256, 1024, 4096
_SCALE_SUFFIXES = "weight_scale", "scale_weight"
# Keys that are not weights. Those other than the weight scales are for fp8 matmuls, which kgen does
# not use.
_QUANTIZATION_KEYS = re.compile(
    rf"scaled_fp8|.*\.({'|'.join(_SCALE_SUFFIXES)}|input_scale|scale_input|comfy_quant)"
)


class QuantizedTensor(NamedTuple):
    values: Tensor
    scales: Tensor | None = None  # One scale per row, for fp8 and int8.
    quant_type: Any = None  # The GGUF quantization type.
    rotation_size: int = 0  # ConvRot rotates each group of this many columns.

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        scales = None if self.scales is None else function(self.scales)
        return self._replace(values=function(self.values), scales=scales)

    def move_to(self, device: torch.device, copy: bool = False) -> "QuantizedTensor":
        """Move to `device`, except fp8 to MPS, which lacks e5m2 and, until recently, e4m3."""
        is_fp8 = self.values.is_floating_point() and self.values.itemsize == 1
        target = "cpu" if is_fp8 and device.type == "mps" else device
        return self.map_tensors(lambda tensor: tensor.to(target, copy=copy))

    def dequantize(self) -> Tensor:
        if self.quant_type is not None:
            from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor

            return dequantize_gguf_tensor(GGUFParameter(self.values, quant_type=self.quant_type))
        if self.values.itemsize > 1:
            return self.values
        values = self.values.float() if self.scales is None else self.values.float() * self.scales
        if not self.rotation_size:
            return values
        rotation = _create_rotation(self.rotation_size, values.device)
        return (values.unflatten(1, (-1, self.rotation_size)) @ rotation).flatten(1)


@cache
@torch.inference_mode(False)
def _create_rotation(size: int, device: torch.device) -> Tensor:
    """Return ConvRot's regular Hadamard matrix, which is its own inverse."""
    block = (1 - 2 * torch.eye(4).flip(0)) / 2
    return reduce(torch.kron, [block] * (size.bit_length() // 2)).to(device)


def _create_unsupported_format_error(path: Path, quantization: str) -> InputError:
    return InputError(
        f"{path} is quantized as {quantization}; get bf16, fp8, int8, or GGUF from Q2_K to Q8_0"
    )


def _read_gguf_tensor(path: Path, key: str) -> QuantizedTensor:
    """Read a tensor without mmap, so that the file uses no memory after its weights are moved."""
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

    tensor = read_gguf_tensors(path)[key]
    array = np.fromfile(path, tensor.data.dtype, tensor.data.size, offset=tensor.data_offset)
    values, quant_type = torch.from_numpy(array).view(tensor.data.shape), tensor.tensor_type
    if quant_type.name == "BF16":
        return QuantizedTensor(values.view(torch.bfloat16))
    if values.is_floating_point():
        return QuantizedTensor(values)
    if quant_type not in SUPPORTED_GGUF_QUANT_TYPES:
        raise _create_unsupported_format_error(path, quant_type.name)
    quantized_tensor = QuantizedTensor(values, quant_type=quant_type)
    return quantized_tensor if values.ndim > 1 else QuantizedTensor(quantized_tensor.dequantize())


def _read_rotation_size(path: Path, state_dict: LazyStateDict, layer: str, columns: int) -> int:
    """Check that ComfyUI marked `layer` as int8, and return its ConvRot group size or 0."""
    try:
        if (marker_key := f"{layer}.comfy_quant") in state_dict.element_counts:
            marker = json.loads(bytes(state_dict[marker_key].tolist()))
        else:
            with safe_open(path, "pt") as file:
                layers = json.loads(file.metadata()["_quantization_metadata"])["layers"]
            marker = layers.get(layer) or layers[layer.removeprefix(TRANSFORMER_PREFIX)]
        options = marker.get("params", {}) | marker
    except (TypeError, ValueError, LookupError, AttributeError):
        raise _create_unsupported_format_error(path, "integers") from None
    if options.get("format") != "int8_tensorwise":
        raise _create_unsupported_format_error(path, str(options.get("format", "integers"))[:40])
    size = options.get("convrot_groupsize", 256) if options.get("convrot") else 0
    if size and (size not in _ROTATION_SIZES or columns % size):
        raise _create_unsupported_format_error(path, "int8 with an unknown rotation")
    return int(size)


def _read_safetensors_tensor(path: Path, state_dict: LazyStateDict, key: str) -> QuantizedTensor:
    values = state_dict[key]
    names = [key.removesuffix("weight") + scale for scale in _SCALE_SUFFIXES]
    scales = next((state_dict[name] for name in names if name in state_dict.element_counts), None)
    rotation_size = 0
    if not values.is_floating_point():
        layer = key.removesuffix(".weight")
        rotation_size = _read_rotation_size(path, state_dict, layer, values.shape[-1])
        if scales is None or values.dtype != torch.int8:
            raise _create_unsupported_format_error(path, "integers")
    if scales is None:
        return QuantizedTensor(values)
    if scales.numel() not in (1, len(values)) or values.itemsize > 1:
        raise _create_unsupported_format_error(path, "scaled blocks")
    row_scales = scales.float().view(-1, 1).expand(len(values), 1)
    return QuantizedTensor(values, row_scales, rotation_size=rotation_size)


class TransformerFile(LazyStateDict):
    def __init__(
        self, path: Path, convert_keys: KeyConverter, expected_state: dict[str, Tensor]
    ) -> None:
        """`expected_state` is the state dict of the empty module."""
        self.files = [path]
        self._shapes = {}
        self._safetensors = None if is_gguf(path) else LazyStateDict(path)
        self._device = torch.device("cpu")
        self._resident: dict[str, QuantizedTensor] = {}
        shapes = read_transformer_shapes(path)
        keys = {
            name: key
            for name, key in get_transformer_keys(shapes).items()
            if not _QUANTIZATION_KEYS.fullmatch(name)
        }
        # Each row is represented by its (tensor index, row index), so that key conversion reads no
        # weights.
        source_keys = list(keys.values())
        row_indices = {
            name: torch.cartesian_prod(torch.tensor([index]), torch.arange((*shapes[key], 1)[0]))
            for index, (name, key) in enumerate(keys.items())
        }
        try:
            if not row_indices.keys() <= expected_state.keys():
                row_indices = convert_keys(row_indices)
        except (LookupError, ValueError) as error:
            raise InputError(f"{path} has a layer that its family lacks ({error})") from None
        self._source_rows = {
            name: (source_keys[rows[0, 0]], rows[:, 1]) for name, rows in row_indices.items()
        }
        for name, (key, rows) in self._source_rows.items():
            shape = len(rows), *shapes[key][1:]
            # GGUF drops a leading axis of size 1.
            self._shapes[name] = (
                expected_state[name].shape if len(shape) == 1 and name in expected_state else shape
            )
        self.element_counts = {
            name: len(rows) * math.prod(shapes[key][1:])
            for name, (key, rows) in self._source_rows.items()
        }
        if (file_bytes := path.stat().st_size) < 2 * sum(self.element_counts.values()):
            self.quantized_bytes = file_bytes

    def _read_quantized(self, name: str) -> QuantizedTensor:
        (path,) = self.files
        key, rows = self._source_rows[name]
        source_tensor = (
            _read_safetensors_tensor(path, self._safetensors, key)
            if self._safetensors
            else _read_gguf_tensor(path, key)
        )
        is_contiguous = bool((rows.diff() == 1).all())
        row_slice = slice(int(rows[0]), int(rows[-1]) + 1)
        return source_tensor.map_tensors(
            lambda tensor: tensor[row_slice if is_contiguous else rows]
        )

    def to_device(
        self, device: torch.device, device_bytes: float = 0, host_bytes: float = 0
    ) -> Self:
        weights = copy.copy(self)
        weights._device = device
        weights._resident = {}
        for name in self if device_bytes > 0 or host_bytes > 0 else ():
            quantized_tensor = self._read_quantized(name)
            device_bytes -= quantized_tensor.values.nbytes
            if device_bytes < 0:
                host_bytes -= quantized_tensor.values.nbytes
            if host_bytes < 0:
                break
            target = device if device_bytes >= 0 else torch.device("cpu")
            weights._resident[name] = quantized_tensor.move_to(target, copy=True)
        return weights

    def __getitem__(self, name: str) -> Tensor:
        quantized_tensor = self._resident.get(name) or self._read_quantized(name)
        values = quantized_tensor.move_to(self._device).dequantize()
        return values.to(self._device).view(self._shapes[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._source_rows)

    def __len__(self) -> int:
        return len(self._source_rows)
