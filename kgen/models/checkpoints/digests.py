"""Content digests of files and model directories, cached for large files. Does not import torch."""

import hashlib
import itertools
import os
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from kgen.core.cache_formats import DIGESTS, SHA256_PATTERN
from kgen.core.hashing import compute_sha256
from kgen.core.signatures import FileSignature, get_file_signature
from kgen.errors import InputError, KgenError
from kgen.media.frame_directory import list_frame_files
from kgen.models.checkpoints.configs import read_json
from kgen.models.checkpoints.hub import list_file_names, select_weight_files
from kgen.recipes.runtime import get_cache

MIN_CACHED_BYTES = 4_000_000
# A newer file could change again without a new timestamp. FAT's resolution is two seconds.
TIMESTAMP_RESOLUTION_SECONDS = 2

_write_counter = itertools.count(1)


@lru_cache(maxsize=4096)
def _get_cached_digest(path: Path, offset: int, signature: FileSignature) -> str:
    """Return the digest. The cache key omits the path, so that a project can be moved."""
    if signature.size < MIN_CACHED_BYTES:
        return compute_sha256(path, offset)
    cache, name = get_cache(), "-".join(f"{value:x}" for value in (*signature, offset))
    with suppress(OSError, ValueError):
        entry = cache.find_entry(DIGESTS, name)
        if SHA256_PATTERN.fullmatch(digest := entry.read_text("ascii")):
            with suppress(OSError):
                os.utime(entry)
            return digest
    digest = compute_sha256(path, offset)
    with suppress(KgenError):
        # Eviction scans the whole cache, so it runs only at writes 1, 2, 4, 8 and so on, and
        # reserves space for the writes up to the next scan.
        write_count = next(_write_counter)
        if write_count.bit_count() == 1:
            cache.reserve_space(write_count * len(digest))
        if cache.limit_bytes:
            with cache.create_entry(DIGESTS, name) as partial_path:
                partial_path.write_text(digest, "ascii")
    return digest


def hash_file(path: Path, offset: int = 0) -> str:
    """Return the SHA-256 of the file's content from `offset` on."""
    try:
        resolved_path = path.resolve() if path.is_symlink() else path
        if (
            not offset
            and resolved_path.parent.name == "blobs"
            and SHA256_PATTERN.fullmatch(resolved_path.name)
        ):
            # The hub's cache names each weights file after its SHA-256.
            return resolved_path.name
        signature = get_file_signature(path)
        if abs(time.time() - signature.ctime_ns / 1e9) < TIMESTAMP_RESOLUTION_SECONDS:
            return compute_sha256(path, offset)
        return _get_cached_digest(path, offset, signature)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _list_loaded_names(directory: Path) -> list[str]:
    """List the entries that loading reads, which excludes READMEs and duplicate weights."""
    if (index := directory / "model_index.json").is_file():
        return [index.name, *(name for name in read_json(index) if _is_component(directory, name))]
    names = [name for name in list_file_names(directory) if not name.startswith(".")]
    if weights := select_weight_files(names):
        return [*weights, *(name for name in names if name.endswith(".json"))]
    return names


def _is_component(directory: Path, name: str) -> bool:
    return name.isidentifier() and (directory / name).is_dir()


def _hash_children(directory: Path, names: list[str]) -> str:
    child_digests = [(name, hash_path(directory / name)) for name in sorted(names)]
    return hashlib.sha256(ascii(child_digests).encode()).hexdigest()


def hash_path(path: Path) -> str:
    """Hash a file or a model directory, independently of its location and name."""
    return _hash_children(path, _list_loaded_names(path)) if path.is_dir() else hash_file(path)


def hash_frame_directory(directory: Path) -> str:
    """Hash only the files that are read as frames."""
    return _hash_children(directory, [path.name for path in list_frame_files(directory)])


def hash_safetensors_data(path: Path) -> str:
    """Hash a safetensors file without its header, as the web UI identifies a LoRA."""
    with path.open("rb") as file:
        return hash_file(path, 8 + int.from_bytes(file.read(8), "little"))
