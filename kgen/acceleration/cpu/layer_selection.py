"""Selects and replaces the layers that account for most of a denoiser's FLOPs."""

import re
from collections.abc import Callable

from torch import nn

# For a smaller layer, the replacement's overhead exceeds its savings.
MIN_PARAMETER_COUNT = 512 * 512

# The timestep and prompt projections are excluded because they have outliers and are cheap.
# Convolutions that do not directly follow a normalization are also excluded.
_REPLACEABLE_PATTERN = re.compile(
    r"(?!.*attn2\.to_[kv]\.)"
    r"(.*attentions|.*(blocks|layers|refiner)\.\d+\.(\w+\.)?\w*(attn|attention|ff|feed_forward))"
    r"|.*resnets\.\d+\.conv[12]\."
)

type ReplaceableLayer = nn.Linear | nn.Conv2d


def is_replaceable_weight(name: str, parameter_count: int) -> bool:
    """Return whether `replace_large_layers` replaces the layer that owns the weight `name`."""
    return parameter_count >= MIN_PARAMETER_COUNT and bool(_REPLACEABLE_PATTERN.match(name))


def replace_large_layers(
    module: nn.Module, create_replacement: Callable[[ReplaceableLayer], nn.Module]
) -> None:
    """Replace layers in place, one at a time, so that memory never holds two copies of `module`."""
    for path, parent in module.named_modules():
        for key in [key for key, _ in parent.named_children()]:
            layer = getattr(parent, key)
            if isinstance(layer, nn.Linear | nn.Conv2d) and is_replaceable_weight(
                f"{path}.{key}.weight", layer.weight.numel()
            ):
                setattr(parent, key, create_replacement(layer))
