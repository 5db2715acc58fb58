"""Regional compilation: each kind of repeated block compiles once, and serves all its instances."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kgen.acceleration.fallbacks import FallbackRegistry, get_device_fingerprint, write_cache_entry
from kgen.core.cache_formats import ACCELERATION, append_checksum, strip_checksum
from kgen.errors import is_out_of_memory
from kgen.recipes.runtime import get_cache

OPTIMIZATION_NAME = "compilation"
# diffusers lists only transformer blocks in `_repeated_blocks`.
_UNET_BLOCKS = "ResnetBlock2D", "Kandinsky3ResNetBlock", "Kandinsky3AttentionBlock"
# A U-Net's residual blocks have about 15 shapes at each batch size.
_RECOMPILE_LIMIT = 64


def _compile_with_fallback(
    forward: Callable[..., Any], subject: str, fallbacks: FallbackRegistry
) -> Callable[..., Any]:
    compiled_forward = torch.compile(forward, dynamic=False)

    def run_block(*args: Any, **kwargs: Any) -> Any:
        if fallbacks.is_disabled(OPTIMIZATION_NAME, subject):
            return forward(*args, **kwargs)
        try:
            return compiled_forward(*args, **kwargs)
        # Dynamo, Inductor, Triton and a missing C compiler share no exception class.
        except Exception as error:
            if is_out_of_memory(error):
                raise
            outputs = forward(*args, **kwargs)  # An error that is not the compiler's recurs here.
            # The user asked for compilation, and may install a compiler before the next command.
            fallbacks.disable_optimization(OPTIMIZATION_NAME, subject, error, persist=False)
            return outputs

    return run_block


def compile_blocks(module: nn.Module, fallbacks: FallbackRegistry) -> None:
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _RECOMPILE_LIMIT)
    class_names = {*(getattr(module, "_repeated_blocks", None) or ()), *_UNET_BLOCKS}
    for block in module.modules():
        if type(block).__name__ in class_names:
            vars(block)["forward"] = _compile_with_fallback(
                block.forward, type(module).__name__, fallbacks
            )


class CompilationCache:
    """Keeps compiled kernels between runs, since torch's own cache is in the temp directory."""

    def __init__(self, device: torch.device, cache_directory: Path) -> None:
        self._device, self._cache_directory = device, cache_directory
        self._entry_name = ""
        self._saved_graph_count = 0

    def load_artifacts(self, module: nn.Module) -> None:
        fingerprint = get_device_fingerprint(self._device, type(module).__name__)
        self._entry_name = f"{fingerprint}.compiled"
        path = get_cache(self._cache_directory).find_entry(ACCELERATION, self._entry_name)
        with suppress(OSError):
            if artifacts := strip_checksum(path.read_bytes()):
                path.touch()
                torch.compiler.load_cache_artifacts(artifacts)

    def save_artifacts(self) -> None:
        """Save the kernels of this process, if any was compiled since the last call."""
        if not self._entry_name:
            return
        graph_count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        if graph_count != self._saved_graph_count:
            self._saved_graph_count = graph_count
            if artifacts := torch.compiler.save_cache_artifacts():
                content = append_checksum(artifacts[0])
                write_cache_entry(self._cache_directory, self._entry_name, content)
