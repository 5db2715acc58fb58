"""Loads each shared checkpoint once in a test process, and gives every caller its own copy.

`from_pretrained` takes ten times as long as the copy. A checkpoint in a test's own directory is
always read from disk, since the test may be about its files.
"""

import io
import pickle
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

MAX_CHECKPOINT_BYTES = 50_000_000


class ModuleSnapshot:
    """A pickled object whose tensors are stored separately, which makes copying it fast."""

    def __init__(self, value):
        self._tensors = {}
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer)
        pickler.persistent_id = self._store_tensor
        pickler.dump(value)
        self._pickled_value = buffer.getvalue()

    def _store_tensor(self, value):
        if not isinstance(value, torch.Tensor):
            return None
        if type(value) not in (torch.Tensor, nn.Parameter) or not value.is_cpu:
            raise pickle.PicklingError("only plain CPU tensors are copied")
        self._tensors[id(value)] = _clone_tensor(value)
        return id(value)

    def create_copy(self):
        tensors = {key: _clone_tensor(tensor) for key, tensor in self._tensors.items()}
        unpickler = pickle.Unpickler(io.BytesIO(self._pickled_value))
        unpickler.persistent_load = tensors.__getitem__
        return unpickler.load()


def _clone_tensor(tensor):
    clone = tensor.detach().clone()
    return nn.Parameter(clone, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else clone


def memoize_from_pretrained(base_class, is_shared):
    """Memoize `base_class.from_pretrained` for the directories for which `is_shared` is true."""
    load_module = base_class.from_pretrained.__func__
    snapshots = {}

    def from_pretrained(module_class, path, *arguments, **options):
        directory = Path(path or "", options.get("subfolder") or "").resolve()
        if not (directory.is_dir() and is_shared(directory)):
            return load_module(module_class, path, *arguments, **options)
        files = {file.name: file.stat() for file in directory.iterdir()}
        signatures = [(name, status.st_ino, status.st_ctime_ns) for name, status in files.items()]
        key = module_class, repr((directory, signatures, arguments, options))
        if key in snapshots:
            return snapshots[key].create_copy()
        result = load_module(module_class, path, *arguments, **options)
        if sum(status.st_size for status in files.values()) <= MAX_CHECKPOINT_BYTES:
            with suppress(pickle.PicklingError):
                snapshots[key] = ModuleSnapshot(result)
        return result

    base_class.from_pretrained = classmethod(from_pretrained)
