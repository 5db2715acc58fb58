"""IP-Adapter's decoupled cross-attention in a U-Net.

The processors hold no weights and no job's state. The keys and values enter a forward pass as an
argument, so that a loaded U-Net and its CUDA graphs serve jobs with and without references.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgen.errors import InputError

_installed_layer_widths: WeakKeyDictionary[nn.Module, tuple[int, ...]] = WeakKeyDictionary()


class ImagePrompt(NamedTuple):
    """A job's reference images, encoded."""

    # Each is (images, key or value, tokens, concatenated layer widths), with weighted values.
    negative: Tensor
    positive: Tensor
    layer_widths: tuple[int, ...]
    is_style_only: bool

    def build_attention_kwargs(self, batch_key_values: list[Tensor]) -> dict[str, Any]:
        # diffusers drops this name without a warning in the layers that do not take it.
        return {"ip_hidden_states": (torch.stack(batch_key_values), self.is_style_only)}


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, *, head_count: int, mask: Tensor | None = None
) -> Tensor:
    """Return multi-head attention over (batch, tokens, width) tensors."""
    query, key, value = (
        tensor.unflatten(-1, (head_count, -1)).transpose(1, 2) for tensor in (query, key, value)
    )
    output = F.scaled_dot_product_attention(query, key, value, attn_mask=mask)
    return output.transpose(1, 2).flatten(2)


@dataclass(frozen=True)
class _ImagePromptProcessor:
    text_processor: Any  # Runs the passes that have no image prompt for this layer.
    offset: int  # Of this layer in the concatenated widths.
    is_style_layer: bool

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        ip_hidden_states: tuple[Tensor, bool] | None = None,
    ) -> Tensor:
        key_values, is_style_only = ip_hidden_states or (None, False)
        if key_values is None or (is_style_only and not self.is_style_layer):
            return self.text_processor(attn, hidden_states, encoder_hidden_states, attention_mask)
        query = attn.to_q(hidden_states)
        output = compute_attention(
            query,
            attn.to_k(encoder_hidden_states),
            attn.to_v(encoder_hidden_states),
            head_count=attn.heads,
            mask=None if attention_mask is None else attention_mask[:, None],
        )
        for image in key_values.narrow(-1, self.offset, query.shape[-1]).unbind(1):
            output = output + compute_attention(query, *image.unbind(1), head_count=attn.heads)
        return attn.to_out[0](output)


def list_cross_attention_layers(unet: nn.Module) -> dict[str, Any]:
    """Return the layers by name, in the order of an IP-Adapter file: down, up, and mid last."""
    layers = {name: layer for name, layer in unet.named_modules() if name.endswith(".attn2")}
    return {
        name: layers[name]
        for prefix in ("down_blocks", "up_blocks", "mid_block")
        for name in layers
        if name.startswith(prefix)
    }


def install_image_prompt_processors(unet: Any, image_prompt: ImagePrompt) -> None:
    """Give `unet` the processors, once, and check that `image_prompt` was made for it."""
    if unet not in _installed_layer_widths:
        layers = list_cross_attention_layers(unet)
        widths = tuple(layer.inner_dim for layer in layers.values())
        # The layers of Wang et al. 2024, "InstantStyle", for SDXL and for Stable Diffusion 1.5.
        is_sdxl = hasattr(unet.up_blocks[0], "attentions")
        style_prefix = "up_blocks.0.attentions.1." if is_sdxl else "up_blocks.1."
        for (name, layer), offset in zip(layers.items(), accumulate((0, *widths)), strict=False):
            layer.set_processor(
                _ImagePromptProcessor(layer.processor, offset, name.startswith(style_prefix))
            )
        _installed_layer_widths[unet] = widths
    if _installed_layer_widths[unet] != image_prompt.layer_widths:
        raise InputError(
            "the IP-Adapter's layers do not match the U-Net's; choose one for this model with "
            "--ip-adapter"
        )
