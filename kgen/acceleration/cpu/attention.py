"""Attention as bf16 matmuls. It rounds the scores, so only `fast` enables it.

Without AMX, torch's SDPA kernel does not use the CPU's bf16 instructions and is half as fast.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

MAX_SCORE_ELEMENTS = 1 << 21  # The attention scores of one chunk must fit in the CPU cache.
_UNSUPPORTED_OPTIONS = {"attn_mask", "dropout_p", "is_causal", "enable_gqa", "scale"}


def compute_matmul_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return unmasked attention. All tensors are (batch, heads, tokens, head_dim)."""
    queries_per_chunk = min(query.shape[2], max(MAX_SCORE_ELEMENTS // key.shape[2], 1))
    heads_per_chunk = max(MAX_SCORE_ELEMENTS // (queries_per_chunk * key.shape[2]), 1)
    result = query.new_empty(*query.shape[:3], value.shape[3])
    operands = result, query * query.shape[3] ** -0.5, key.mT, value
    for results, queries, keys, values in zip(
        *(operand.flatten(0, 1).contiguous().split(heads_per_chunk) for operand in operands),
        strict=True,
    ):
        for output_chunk, query_chunk in zip(
            results.split(queries_per_chunk, 1), queries.split(queries_per_chunk, 1), strict=True
        ):
            output_chunk.copy_((query_chunk @ keys).softmax(-1) @ values)
    return result


class _MatmulAttentionMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) <= 3:
            active_kwargs = {
                name: value for name, value in kwargs.items() if isinstance(value, Tensor) or value
            }
            if not active_kwargs.keys() & _UNSUPPORTED_OPTIONS:
                return compute_matmul_attention(*args, **active_kwargs)
        return func(*args, **kwargs)


def _run_with_matmul_attention(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _MatmulAttentionMode():
        return forward(*args, **kwargs)


def install_matmul_attention(module: nn.Module) -> None:
    """Replace unmasked SDPA calls in every diffusers attention layer, unless the CPU has AMX."""
    if not torch.cpu.get_capabilities().get("amx_bf16"):
        for layer in module.modules():
            if hasattr(layer, "processor"):
                vars(layer)["forward"] = partial(_run_with_matmul_attention, layer.forward)
