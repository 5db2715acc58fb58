"""The cache of curation scores, keyed by the content that was scored."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from kgen.core import cache_formats
from kgen.core.atomic import create_partial_path, iter_numbered_paths, rename_exclusive
from kgen.errors import KgenError
from kgen.recipes.runtime import get_cache
from kgen.tasks.events import EventCallback, Note

FORMAT = 1  # Increase this when a metric changes.

_TABLE = f"CREATE TABLE IF NOT EXISTS {cache_formats.SCORES_TABLE}"


def _create_database(path: Path) -> None:
    """Publish the database with its schema, by which other processes recognize it."""
    with create_partial_path(path) as partial_path:
        partial_path.touch(0o600)
        with closing(sqlite3.connect(partial_path, autocommit=True)) as database:
            database.executescript(f"PRAGMA synchronous=OFF; {_TABLE}; PRAGMA journal_mode=WAL")
        rename_exclusive(partial_path, path)


def _find_or_create_database(base_path: Path) -> Path:
    """Return `first`, or the next numbered name if another program's file has that one."""
    for path in iter_numbered_paths(base_path):
        if not os.path.lexists(path) and not cache_formats.has_foreign_sidecar(path):
            _create_database(path)
        if cache_formats.is_score_database(path):
            return path
    raise AssertionError


class ScoreCache:
    """Falls back to an empty temporary database if the cache fails or is disabled."""

    def __init__(self, cache_directory: Path, on_event: EventCallback) -> None:
        self._cache, self._on_event = get_cache(cache_directory), on_event
        self._path = cache_directory / cache_formats.SCORES / f"{FORMAT}.sqlite"
        self._database = sqlite3.connect("")
        try:
            if self._cache.limit_bytes:
                self._cache.make_directory(cache_formats.SCORES)
                self._path = _find_or_create_database(self._path)
                os.utime(self._path)
            self._open_database(self._path if self._cache.limit_bytes else "")
        except (OSError, sqlite3.Error) as error:
            self._fall_back_to_memory(error)

    def _open_database(self, path: Path | str) -> None:
        self._database.close()
        self._database = sqlite3.connect(path, timeout=60, autocommit=True)
        self._database.executescript(
            f"PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; {_TABLE}"
        )

    def _fall_back_to_memory(self, error: Exception) -> None:
        hint = "try `kgen cache clear`, or set KGEN_CACHE"
        self._on_event(Note(f"scores cannot be kept in {self._path} ({error}); {hint}"))
        self._open_database("")

    def get_value(self, key: str) -> bytes | None:
        try:
            row = self._database.execute("SELECT value FROM kept WHERE key = ?", (key,)).fetchone()
        except sqlite3.Error as error:
            self._fall_back_to_memory(error)
            return None
        return row[0] if row else None

    def put_value(self, key: str, value: bytes) -> None:
        try:
            self._database.execute("REPLACE INTO kept VALUES (?, ?)", (key, value))
        except sqlite3.Error as error:
            self._fall_back_to_memory(error)

    def close(self) -> None:
        self._database.close()
        with suppress(KgenError):
            self._cache.reserve_space(0)
