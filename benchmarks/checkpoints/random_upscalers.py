"""Real-ESRGAN models with random weights, in the official checkpoint format."""

from pathlib import Path

import torch
from spandrel.architectures.Compact import Compact
from spandrel.architectures.ESRGAN import ESRGAN


@torch.no_grad()
def write_real_esrgan(path: Path, variant: str) -> Path:
    """Write `variant` "large" or "small", the published sizes, or "tiny", a reduced "small"."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sizes = {"num_feat": 8, "num_conv": 4} if variant == "tiny" else {"num_conv": 32}
        module = ESRGAN() if variant == "large" else Compact(**sizes)
        layers = [layer for layer in module.modules() if isinstance(layer, torch.nn.Conv2d)]
        # The large model's skip connections propagate a signal even with the default
        # initialization.
        if variant != "large":
            for layer in layers:
                torch.nn.init.kaiming_normal_(layer.weight, 0.25)
        # Scale the output into the image range, because a fully clipped result would hide tile
        # seams.
        outputs: list[torch.Tensor] = []
        layers[-1].register_forward_hook(lambda _layer, _inputs, result: outputs.append(result))
        module(torch.rand(1, 3, 16, 16))
        gain = 0.1 / outputs[0].std((0, 2, 3)).mean()
        assert layers[-1].bias is not None
        layers[-1].weight.mul_(gain)
        layers[-1].bias.sub_(outputs[0].mean((0, 2, 3))).mul_(gain).add_(
            0.5 if variant == "large" else 0.0
        )
    torch.save({"params_ema": module.state_dict()}, path)
    return path
