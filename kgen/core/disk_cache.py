"""The disk cache: one subdirectory per kind of entry, one size limit, and LRU eviction.

The directory may hold users' files too. Only files in the ownership manifest are counted or
deleted, and a name that another file occupies is skipped in favor of `NAME-2`.
"""

import itertools
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kgen.core import cache_formats
from kgen.core.atomic import (
    convert_write_errors,
    create_partial_path,
    iter_numbered_paths,
    remove_orphaned_partials,
)
from kgen.core.hashing import compute_sha256
from kgen.core.ownership import FileStatus, NotOwnedError, OwnedDirectory

MANIFEST_NAME = ".kgen-cache"

_pinned_paths: set[Path] = set()


class CacheEntry(NamedTuple):
    """The unit of eviction. Entries sort from least to most recently used."""

    last_used_ns: int
    size: int
    kind: str
    paths: list[Path]


@lru_cache(maxsize=4)
def _open_manifest(directory: Path) -> OwnedDirectory:
    """Shared within the process, so that the manifest is parsed once."""
    return OwnedDirectory(directory, directory / MANIFEST_NAME)


def _stat_entry(kind: str, paths: list[Path]) -> CacheEntry:
    last_used_ns = size = 0
    for path in paths:
        with suppress(OSError):  # another process may evict it at any time
            stat = path.lstat()
            last_used_ns, size = max(last_used_ns, stat.st_mtime_ns), size + stat.st_size
    return CacheEntry(last_used_ns, size, kind, paths)


class DiskCache:
    """An entry's mtime is its time of last use, which its reader updates."""

    def __init__(self, directory: Path, limit_bytes: int) -> None:
        self.directory, self.limit_bytes = directory, limit_bytes
        self.files = _open_manifest(directory)

    def make_directory(self, kind: str) -> Path:
        """Create the private subdirectory of `kind`. An existing one keeps its mode."""
        directory = self.directory / kind
        directory.mkdir(0o700, parents=True, exist_ok=True)
        return directory

    def find_entry(self, kind: str, name: str) -> Path:
        """Return the path to read `name` from. It may be missing, and must be validated."""
        path = self.directory / kind / name
        return [path, *itertools.takewhile(os.path.lexists, iter_numbered_paths(path))][-1]

    @contextmanager
    def create_entry(self, kind: str, name: str) -> Iterator[Path]:
        """Yield a private temporary file, which becomes the entry. Call `reserve_space` first."""
        path = self.directory / kind / name
        with convert_write_errors(path):
            self.make_directory(kind)
            with create_partial_path(path) as partial_path:
                partial_path.touch(0o600)
                yield partial_path
                for candidate in iter_numbered_paths(path):
                    with suppress(NotOwnedError):
                        self.files.publish_file(partial_path, candidate)
                        return

    def pin_files(self, paths: Collection[Path]) -> None:
        """Exempt `paths` from eviction by this process, which will read them later."""
        _pinned_paths.update(paths)

    def _adopt_files(self, paths: Collection[Path]) -> None:
        digests = {}
        for path in paths:
            with suppress(OSError):
                digests[path] = compute_sha256(path)
        self.files.adopt_files(digests)

    def _list_unrecorded(self, kind: str, recorded: Collection[str]) -> list[Path]:
        directory = self.directory / kind
        with suppress(OSError), os.scandir(directory) as children:
            return [directory / child.name for child in children if child.name not in recorded]
        return []

    def list_entries(self) -> list[CacheEntry]:
        """Return the recorded entries and those that `formats` recognizes. Changes nothing."""
        recorded_paths: dict[str, dict[str, list[Path]]] = {
            kind: {} for kind in cache_formats.KINDS
        }
        for path in self.files.list_files():
            kind, *names = path.parts[len(self.directory.parts) :]
            if kind in recorded_paths and kind != cache_formats.SCORES and names:
                recorded_paths[kind].setdefault(names[0], []).append(path)
        entries = []
        for kind, groups in recorded_paths.items():
            for path in self._list_unrecorded(kind, groups):
                if kind != cache_formats.SCORES:
                    groups[path.name] = cache_formats.recognize_immutable_files(kind, path)
                elif re.fullmatch(r"\d+(-\d+)?\.sqlite", path.name) and (
                    cache_formats.is_score_database(path)
                ):
                    groups[path.name] = cache_formats.get_database_files(path)
            entries += [_stat_entry(kind, paths) for paths in groups.values() if paths]
        return entries

    def _adopt_entries(self, entries: Collection[CacheEntry]) -> None:
        recorded_paths = set(self.files.list_files())
        self._adopt_files(
            [path for entry in entries for path in entry.paths if path not in recorded_paths]
        )

    def _remove_entries(self, entries: Collection[CacheEntry]) -> list[Path]:
        """Return the files that were kept because they were modified."""
        if not entries:
            return []
        # A database is recorded only for its deletion, so any earlier digest is obsolete.
        self.files.claim_files(
            path for entry in entries if entry.kind == cache_formats.SCORES for path in entry.paths
        )
        paths = [path for entry in entries for path in entry.paths]
        modified_paths = self.files.remove_files(paths, keep_directories=True)
        for entry in entries:
            if entry.kind == cache_formats.CONVERTED:
                with suppress(OSError):
                    entry.paths[0].parent.rmdir()
        return modified_paths

    def _prepare_eviction(self) -> list[CacheEntry]:
        for directory in (self.directory, *(self.directory / kind for kind in cache_formats.KINDS)):
            remove_orphaned_partials(directory)
        entries = self.list_entries()
        self._adopt_entries([entry for entry in entries if entry.kind != cache_formats.SCORES])
        return entries

    def reserve_space(self, size: int, keep: Collection[Path] = ()) -> bool:
        """Evict the least recently used entries until `size` more bytes fit within the limit.

        Return False, and evict nothing, if they cannot fit beside the entries in `keep`.
        """
        available_bytes = self.limit_bytes - size
        if available_bytes < 0 or not self.limit_bytes:
            return False
        kept_paths, evictable = {*keep, *_pinned_paths}, []
        with convert_write_errors(self.directory):
            for entry in self._prepare_eviction():
                if kept_paths.isdisjoint(entry.paths):
                    evictable.append(entry)
                else:
                    available_bytes -= entry.size
            if available_bytes < 0:
                return False
            evicted_paths = []
            for entry in sorted(evictable, reverse=True):
                available_bytes -= entry.size
                # An entry without an mtime was deleted by hand.
                if available_bytes < 0 or not entry.last_used_ns:
                    evicted_paths.append(entry)
            self._remove_entries(evicted_paths)
        return True

    def clear_entries(self) -> tuple[int, list[Path]]:
        """Return the bytes freed, and the files that were kept because they were modified."""
        with convert_write_errors(self.directory):
            entries = self._prepare_eviction()
            modified_paths = self._remove_entries(entries)
        return sum(entry.size for entry in entries) - _stat_entry(
            "", modified_paths
        ).size, modified_paths

    def has_intact_files(self, paths: Collection[Path]) -> bool:
        return all(self.files.get_status(path) is FileStatus.OWNED for path in paths)
