"""A state dict whose tensors stay on disk until they are accessed."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor

from kgen.core.signatures import FileSignature, get_file_signature
from kgen.models.checkpoints.hub import list_file_names, select_weight_files
from kgen.models.checkpoints.torch_pickle import ensure_zip_format, load_tensors

SMALL_TENSOR_ELEMENTS = 20_000

type StatSignature = tuple[
    tuple[str, FileSignature], ...
]  # each file's resolved path and signature


def get_stat_signature(path: Path) -> StatSignature:
    """Return a signature that changes when the file, or any file in the directory, changes."""
    files = sorted(file.resolve() for file in (path.iterdir() if path.is_dir() else [path]))
    return tuple((str(file), get_file_signature(file)) for file in files)


class LazyStateDict(Mapping[str, Tensor]):
    """Tensors by name. `element_counts` gives their sizes without reading them."""

    quantized_bytes = 0  # Nonzero if the weights are stored quantized.

    def __init__(self, source: Path) -> None:
        """`source` is one file, or a component's directory."""
        names = select_weight_files(list_file_names(source)) if source.is_dir() else [""]
        self.files = [source / name for name in names]
        if source.is_dir() and any(name.endswith(".bin") for name in names):
            self.files = ensure_zip_format(self.files, get_stat_signature(source))
        self._locations: dict[str, tuple[Path, str] | Tensor] = {}
        self.element_counts: dict[str, int] = {}
        self._open_files: dict[Path, Any] = {}
        for path in self.files:
            if path.suffix == ".bin":
                self._add_tensors(load_tensors(path))
                continue
            self._open_files[path] = file = safe_open(path, "pt")
            for name in file.keys():  # noqa: SIM118
                self._locations[name] = path, name
                self.element_counts[name] = math.prod(file.get_slice(name).get_shape())

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "LazyStateDict":
        weights = cls.__new__(cls)
        weights.files, weights._locations, weights.element_counts = [], {}, {}
        weights._add_tensors(tensors)
        return weights

    def _add_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        self._locations |= tensors
        self.element_counts |= {name: tensor.numel() for name, tensor in tensors.items()}

    def rename_keys(self, rename: Callable[[str], str | None]) -> Self:
        """Return a copy with renamed keys, omitting those for which `rename` returns None."""
        return self.select_keys(
            {new_name: old_name for old_name in self if (new_name := rename(old_name))}
        )

    def select_keys(self, names: Mapping[str, str]) -> Self:
        """Return a copy in which each key of `names` holds the tensor that its value names."""
        weights = copy.copy(self)
        weights._locations = {
            new_name: self._locations[old_name] for new_name, old_name in names.items()
        }
        weights.element_counts = {
            new_name: self.element_counts[old_name] for new_name, old_name in names.items()
        }
        return weights

    def to_device(
        self, device: torch.device, device_bytes: float = 0, host_bytes: float = 0
    ) -> Self:
        """Dequantize on `device`, and keep this many quantized bytes there and in RAM."""
        return self

    def __getitem__(self, name: str) -> Tensor:
        location = self._locations[name]
        if isinstance(location, Tensor):
            return location
        # A separate memory map releases a tensor's pages together with the tensor. Each map parses
        # the header again, so small tensors share one.
        (path, key), is_small = location, self.element_counts[name] < SMALL_TENSOR_ELEMENTS
        return (self._open_files[path] if is_small else safe_open(path, "pt")).get_tensor(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)
