"""Atomic file writes: a file appears under its name complete, or not at all."""

import errno
import itertools
import os
import platform
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kgen.errors import KgenError


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `a.png`, `a-2.png`, `a-3.png` and so on."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))


@contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise KgenError(f"cannot write {path}: {error.strerror or error}") from None


def rename_exclusive(source: Path, path: Path) -> bool:
    """Rename `source` to `path` unless `path` exists. Return whether it was renamed."""
    try:
        os.link(source, path)  # Unlike a rename, link fails if `path` exists.
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL):
            raise
        if os.path.lexists(path):  # FAT and some network drives have no hard links
            return False
        source.rename(path)
    else:
        source.unlink()
    return True


def rename_atomically(source: Path, path: Path, replace: bool) -> Path:
    """Rename `source` to `path`, or unless `replace` is set, to the first free numbered name."""
    if replace:
        return source.replace(path)
    return next(
        candidate for candidate in iter_numbered_paths(path) if rename_exclusive(source, candidate)
    )


def _get_partial_prefix() -> str:
    return f".kgen-{zlib.crc32(platform.node().encode()):08x}-"


def remove_orphaned_partials(directory: Path) -> None:
    """Remove the partial files of this machine's processes that no longer exist."""
    for path in directory.glob(f"{_get_partial_prefix()}*.partial"):
        import psutil

        match = re.fullmatch(r"\.kgen-\w+-([0-9]{1,9})-[0-9a-f]+\.partial", path.name)
        if match and not psutil.pid_exists(int(match[1])):
            path.unlink(missing_ok=True)


@contextmanager
def create_partial_path(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path beside `path`, which is removed unless it is published."""
    partial_path = path.with_name(
        f"{_get_partial_prefix()}{os.getpid()}-{os.urandom(4).hex()}.partial"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial_path
    finally:
        partial_path.unlink(missing_ok=True)


def write_file(path: Path, content: bytes, replace: bool) -> Path:
    with convert_write_errors(path), create_partial_path(path) as partial_path:
        partial_path.write_bytes(content)
        return rename_atomically(partial_path, path, replace)
