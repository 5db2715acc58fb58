"""Read a denoiser's weights straight onto the GPU while the text encoders load and run.

Only tensors are read in the background. Building a module patches `nn.Module` for all threads.
"""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from safetensors.torch import load_file
from torch import Tensor

from kgen.models.components import ComponentSpec


def count_file_bytes(component: ComponentSpec) -> int:
    return sum(path.stat().st_size for path in component.weights.files)


def _read_weights(component: ComponentSpec, device: torch.device) -> dict[str, Tensor]:
    with component.guard_files():
        return {
            name: tensor
            for path in component.weights.files
            for name, tensor in load_file(path, device=str(device)).items()
        }


class WeightPrefetcher:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending: dict[ComponentSpec, Future[dict[str, Tensor]]] = {}

    def start_reading(self, component: ComponentSpec) -> None:
        if component not in self._pending:
            executor = ThreadPoolExecutor(1, "kgen-weights")
            self._pending[component] = executor.submit(_read_weights, component, self._device)
            executor.shutdown(wait=False)

    @property
    def pending_bytes(self) -> int:
        return sum(map(count_file_bytes, self._pending))

    def has_weights(self, component: ComponentSpec) -> bool:
        return component in self._pending

    def pop_weights(self, component: ComponentSpec) -> dict[str, Tensor] | None:
        """Return None if the read failed. The caller's own read then reports the cause."""
        future = self._pending.pop(component, None)
        return future.result() if future and not future.exception() else None

    def discard_weights(self) -> None:
        for component in list(self._pending):
            self.pop_weights(component)
