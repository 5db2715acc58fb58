"""The optimizations that failed on a device, which later jobs and processes do not try again."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from kgen import __version__
from kgen.core.cache_formats import ACCELERATION
from kgen.core.hashing import compute_fingerprint
from kgen.errors import KgenError, is_out_of_memory
from kgen.recipes.runtime import get_cache


def get_device_fingerprint(device: torch.device, *keys: str) -> str:
    """Hash `keys` with the device's model and the versions of torch and kgen."""
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return compute_fingerprint([device_name, torch.__version__, __version__, *keys])


def write_cache_entry(cache_directory: Path, name: str, content: bytes) -> None:
    """A cache that is full or read-only only makes later jobs slower."""
    cache = get_cache(cache_directory)
    with suppress(KgenError):
        if cache.reserve_space(len(content)):
            with cache.create_entry(ACCELERATION, name) as path:
                path.write_bytes(content)


class FallbackRegistry:
    """A `subject` is what an optimization was applied to, such as a module's class name."""

    def __init__(self, device: torch.device, cache_directory: Path) -> None:
        self._device, self._cache_directory = device, cache_directory
        self._is_disabled: dict[tuple[str, str], bool] = {}
        self._reported_optimizations: set[str] = set()
        self._on_note: Callable[[str], None] = lambda _: None

    def begin_job(self, on_note: Callable[[str], None]) -> None:
        self._on_note = on_note
        self._reported_optimizations.clear()

    def _get_entry_name(self, optimization: str, subject: str) -> str:
        return f"{get_device_fingerprint(self._device, optimization, subject)}.failed"

    def is_disabled(self, optimization: str, subject: str) -> bool:
        if (key := (optimization, subject)) not in self._is_disabled:
            cache = get_cache(self._cache_directory)
            path = cache.find_entry(ACCELERATION, self._get_entry_name(*key))
            self._is_disabled[key] = os.path.lexists(path)
        return self._is_disabled[key]

    def disable_optimization(
        self, optimization: str, subject: str, error: Exception, persist: bool = True
    ) -> None:
        """Report one failure per optimization and job. A lack of memory is never persisted."""
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        self._is_disabled[optimization, subject] = True
        if persist and not is_out_of_memory(error):
            name = self._get_entry_name(optimization, subject)
            write_cache_entry(self._cache_directory, name, reason.encode(errors="replace"))
        if optimization not in self._reported_optimizations:
            self._reported_optimizations.add(optimization)
            self._on_note(
                f"{optimization} failed for {subject} ({reason}); the job continues more slowly"
            )
