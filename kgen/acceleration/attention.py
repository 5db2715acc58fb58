"""The attention kernels of NVIDIA GPUs.

Before sm_80 (T4, RTX 20xx), torch has a fused kernel for fp16 and fp32 only. In bf16 it falls back
to the math backend, whose tokens × tokens scores take hundreds of gigabytes for a video.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

_CUDNN_FIRST = (
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
)


def _attend_in_supported_dtype(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """In fp16, or in fp32 while training, where fp16 gradients would underflow.

    Queries and keys follow a normalization, so they are within fp16's range. Values need not be,
    but the result is linear in them, so they are scaled by a power of two, which is exact.
    """
    is_training = query.requires_grad or key.requires_grad or value.requires_grad
    dtype = torch.float32 if is_training else torch.float16
    magnitude = torch.linalg.vector_norm(value.detach(), torch.inf, dim=(-2, -1), keepdim=True)
    scale = (magnitude / 2**14).clamp(min=1).log2().ceil().exp2()
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(dtype)
    with torch.autocast(query.device.type, enabled=False):
        output = F.scaled_dot_product_attention(
            query.to(dtype), key.to(dtype), (value / scale).to(dtype), attn_mask, *args, **kwargs
        )
    return output.to(value.dtype) * scale.to(value.dtype)


class _AttentionDtypeMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            func = _attend_in_supported_dtype
        return func(*args, **kwargs or {})


def _run_in_mode(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _AttentionDtypeMode():
        return forward(*args, **kwargs)


def enable_fused_attention(module: nn.Module) -> None:
    """Wrap each of diffusers' attention layers, so that gradient checkpointing repeats it too."""
    for layer in module.modules():
        if hasattr(layer, "processor"):
            vars(layer)["forward"] = partial(_run_in_mode, layer.forward)


def _run_with_cudnn(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with sdpa_kernel(list(_CUDNN_FIRST), set_priority=True):
        return forward(*args, **kwargs)


def enable_cudnn_attention(module: nn.Module) -> None:
    """Prefer cuDNN's kernel where it applies. diffusers' own setting does not reach a U-Net."""
    vars(module)["forward"] = partial(_run_with_cudnn, module.forward)
