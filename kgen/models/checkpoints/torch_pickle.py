"""Read the pickles that `torch.save` writes, as tensors and plain values only.

torch's `weights_only` reader supports only the zip format. The legacy format from before torch 1.6,
in which OPUS-MT is published, is five pickles (three of preamble, the value, and the order of its
storages) followed by each storage's length and bytes.
"""

import hashlib
import os
import pickle
import re
import shutil
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from kgen.core.atomic import create_partial_path, iter_numbered_paths
from kgen.core.cache_formats import CONVERTED
from kgen.core.disk_cache import DiskCache
from kgen.errors import InputError, KgenError, is_out_of_memory
from kgen.models.checkpoints.formats import check_format
from kgen.recipes.runtime import get_cache

_STORAGES = {
    "DoubleStorage": "float64", "FloatStorage": "float32", "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16", "LongStorage": "int64", "IntStorage": "int32",
    "ShortStorage": "int16", "CharStorage": "int8", "ByteStorage": "uint8", "BoolStorage": "bool",
}  # fmt: skip
# Matches the error of `_RestrictedUnpickler` and of torch's reader for a rejected global.
_UNSAFE_GLOBAL = re.compile(r"(?:it names|GLOBAL) ([\w.]+)")


class _TensorView(NamedTuple):
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    """Imports nothing and exposes no torch object: a tensor is unpickled as a `_TensorView`."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, tuple[torch.dtype, int]] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *details: _TensorView(*details[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch" | "torch.cuda", _ if name in _STORAGES:
                return name
        raise pickle.UnpicklingError(f"it names {module}.{name}")

    def persistent_load(self, persistent_id: Any) -> str:
        kind, storage_type, key, _device, length, view_metadata = persistent_id
        if kind != "storage" or view_metadata:
            raise pickle.UnpicklingError(f"it holds a {kind}")
        self.storages[key] = getattr(torch, _STORAGES[storage_type]), length
        return key


def _materialize_tensors(value: Any, storages: dict[str, torch.Tensor]) -> Any:
    # `as_strided` rejects a view that extends outside the storage.
    if isinstance(value, _TensorView):
        return storages[value.storage].as_strided(value.shape, value.strides, value.offset)
    if isinstance(value, dict):
        return {name: _materialize_tensors(item, storages) for name, item in dict.items(value)}
    return value


def _load_legacy_format(file: BinaryIO) -> Any:
    readers = [_RestrictedUnpickler(file) for _ in range(5)]
    magic, _version, _system, value, storage_order = (reader.load() for reader in readers)
    if magic != torch.serialization.MAGIC_NUMBER:
        raise pickle.UnpicklingError("torch did not write it")
    storages, size = {}, os.fstat(file.fileno()).st_size
    for key in storage_order:
        dtype, length = readers[3].storages[key]
        stored_length = int.from_bytes(file.read(8), "little")
        if stored_length != length or length * dtype.itemsize > size - file.tell():
            raise EOFError
        storages[key] = torch.empty(length, dtype=dtype)
        file.readinto(storages[key].view(torch.uint8).numpy())  # type: ignore[attr-defined]
    return _materialize_tensors(value, storages)


def _is_legacy_format(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) != b"PK\x03\x04"


def load_tensors(path: Path) -> dict:
    is_legacy = _is_legacy_format(path)
    try:
        if not is_legacy:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        with path.open("rb") as file:
            return _load_legacy_format(file)
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        check_format(path)
        if unsafe := _UNSAFE_GLOBAL.search(str(error)):
            raise InputError(
                f"{path} holds more than tensors ({unsafe[1]}), so it is unsafe to load; "
                "get its .safetensors version"
            ) from None
        raise InputError(f"{path} is damaged; delete it and download it again") from None


def _convert_model(cache: DiskCache, pickle_paths: list[Path], directory: Path) -> None:
    """The weights are published last, so their presence implies that of the configuration."""
    sources = [*pickle_paths[0].parent.glob("*.json"), *pickle_paths]
    cache.reserve_space(sum(path.stat().st_size for path in sources))
    kind_directory = cache.make_directory(CONVERTED)
    for source in sources:
        with create_partial_path(kind_directory / source.name) as partial_path:
            if source in pickle_paths:
                with partial_path.open("wb") as file:
                    torch.save(load_tensors(source), file)
            else:
                shutil.copyfile(source, partial_path)
            directory.mkdir(exist_ok=True)
            cache.files.publish_file(partial_path, directory / source.name)


def ensure_zip_format(pickle_paths: list[Path], signature: object) -> list[Path]:
    """Return `pickle_paths`, converted to a format that `from_pretrained` can read.

    Legacy files are converted once per `signature`, into a cache directory with a copy of their
    config. They are written even if they exceed the cache's size limit.
    """
    if not any(map(_is_legacy_format, pickle_paths)):
        return pickle_paths
    cache = get_cache()
    base_directory = (
        cache.directory / CONVERTED / hashlib.sha256(ascii(signature).encode()).hexdigest()[:32]
    )
    # `from_pretrained` would read any other file in the directory too.
    directory = next(
        path
        for path in iter_numbered_paths(base_directory)
        if not path.is_file() and cache.has_intact_files(list(path.glob("*")))
    )
    copies = [directory / path.name for path in pickle_paths]
    cache.pin_files(copies)
    try:
        if not all(map(Path.exists, copies)):
            _convert_model(cache, pickle_paths, directory)
    # torch reports a full disk as a RuntimeError.
    except (OSError, RuntimeError, KgenError) as error:
        if isinstance(error, InputError):
            raise
        raise KgenError(
            f"cannot convert {pickle_paths[0]} into {base_directory.parent} ({error}); "
            "free space there, or "
            "set KGEN_CACHE to another directory"
        ) from None
    with suppress(OSError):
        os.utime(copies[0])
    return copies
