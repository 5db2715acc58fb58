"""Keep layers in RAM, and copy each to the GPU while the layer before it runs.

diffusers' group offloading does the transfers. It takes a whole module, so it is given a container
of only the layers that do not fit.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kgen.acceleration.fallbacks import FallbackRegistry

OPTIMIZATION_NAME = "offloading through pinned memory"
OFFLOADABLE_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding
_SUBJECT = "this GPU"
_PROBE_WIDTH, _PROBE_DEPTH = 512, 6


class _OffloadedLayers(nn.Module):
    """diffusers traces one call of `forward` to learn the order in which to prefetch."""

    def __init__(self, layers: Sequence[nn.Module], forward: Callable[..., Any]) -> None:
        super().__init__()
        self.layers, self._forward = nn.ModuleList(layers), forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)


def _list_parameters(layers: Sequence[nn.Module]) -> list[Tensor]:
    return [parameter for layer in layers for parameter in layer.parameters()]


def _pin_parameters(layers: Sequence[nn.Module]) -> None:
    for parameter in _list_parameters(layers):
        parameter.data = parameter.data.pin_memory()


def _install_hooks(
    module: nn.Module,
    layers: Sequence[nn.Module],
    device: torch.device,
    *,
    prefetch: bool,
    is_pinned: bool,
) -> None:
    from diffusers.hooks import apply_group_offloading

    container = _OffloadedLayers(layers, module.forward)
    apply_group_offloading(
        container,
        device,
        offload_type="leaf_level",
        use_stream=prefetch,
        record_stream=prefetch,
        low_cpu_mem_usage=not is_pinned,
    )
    vars(module)["forward"] = container.__call__


@torch.no_grad()
def _verify_prefetching(device: torch.device, is_pinned: bool) -> None:
    """Raise unless a small offloaded network gives its resident result."""
    with torch.random.fork_rng(devices=[]):
        layers = [nn.Linear(_PROBE_WIDTH, _PROBE_WIDTH) for _ in range(_PROBE_DEPTH)]
        inputs = torch.randn(_PROBE_WIDTH, _PROBE_WIDTH).to(device)
    expected = inputs
    for layer in layers:
        expected = nn.functional.linear(expected, layer.weight.to(device), layer.bias.to(device))
    network = nn.Sequential(*layers)
    _install_hooks(network, layers, device, prefetch=True, is_pinned=is_pinned)
    # The first pass only traces the order of the layers.
    if not all(torch.equal(network(inputs), expected) for _ in range(3)):
        raise RuntimeError("prefetched weights gave another result")


def offload_to_host(
    module: nn.Module,
    layers: Sequence[nn.Module],
    device: torch.device,
    *,
    fallbacks: FallbackRegistry,
    pin_weights: bool,
) -> dict[Tensor, Tensor]:
    """Offload the `layers` of `module`, which are in RAM. Return each parameter's host tensor.

    Without `pin_weights`, each layer is staged through one pinned buffer.
    """
    prefetch = not fallbacks.is_disabled(OPTIMIZATION_NAME, _SUBJECT)
    if prefetch:
        try:
            _verify_prefetching(device, pin_weights)
            if pin_weights:
                _pin_parameters(layers)
        except RuntimeError as error:
            fallbacks.disable_optimization(OPTIMIZATION_NAME, _SUBJECT, error)
            prefetch = False
    _install_hooks(module, layers, device, prefetch=prefetch, is_pinned=prefetch and pin_weights)
    return {parameter: parameter.data for parameter in _list_parameters(layers)}
