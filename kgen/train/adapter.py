"""Selects the layers to train and injects LoRA matrices into them with peft."""

import re
from collections.abc import Mapping

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from kgen.train.loop import seed_everything
from kgen.train.plan import LayerSelection

# These match diffusers' names for U-Nets, klein and Z-Image. Each pattern includes the previous
# ones.
_ATTENTION = r"\.(attn[12]?|attention)\.(to_\w+|add_\w+|to_out\.0)"
_TRANSFORMER = rf"{_ATTENTION}|\.(ff|ff_context|feed_forward)\..*|\.attentions\.\d+\.proj_(in|out)"
_ALL = rf"{_TRANSFORMER}|\.resnets\.\d+\.(conv1|conv2|conv_shortcut|time_emb_proj)"
_PATTERNS = {"attention": _ATTENTION, "transformer": _TRANSFORMER, "all": _ALL}

# Maps each layer name to its (down, up) matrices.
type LoraMatrices = dict[str, tuple[Tensor, Tensor]]


def select_target_layers(
    module: nn.Module, layers: LayerSelection
) -> dict[str, nn.Linear | nn.Conv2d]:
    pattern = re.compile(f"({_PATTERNS[layers]})$")
    return {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and pattern.search(name)
    }


def count_lora_parameters(layers: Mapping[str, nn.Linear | nn.Conv2d], rank: int) -> int:
    return sum(rank * (len(layer.weight) + layer.weight[0].numel()) for layer in layers.values())


class LoraAdapter(nn.ModuleList):
    """The trainable LoRA matrices, in fp32. Alpha equals the rank, so the scale is 1."""

    def __init__(self, module: nn.Module, layers: LayerSelection, rank: int, seed: int) -> None:
        super().__init__()
        self._names = list(select_target_layers(module, layers))
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=self._names)
        inject_adapter_in_model(config, module)
        seed_everything(f"{seed} adapter")
        for name in self._names:
            layer = module.get_submodule(name)
            down, up = (
                layer.get_submodule(f"lora_{factor_name}.default").float() for factor_name in "AB"
            )
            self.extend([down, up])
            # Reinitialize the weight, because peft rounded it to the frozen weights' dtype.
            weight = down.get_parameter("weight")
            weight.detach().copy_(torch.randn(weight.shape) / weight[0].numel() ** 0.5)
            # Under autocast, an fp32 copy of each input would only be rounded again.
            vars(layer)["cast_input_dtype_enabled"] = False

    def get_matrices(self) -> LoraMatrices:
        weights = [weight.detach().cpu() for weight in self.parameters()]
        return dict(zip(self._names, zip(weights[::2], weights[1::2], strict=True), strict=True))
