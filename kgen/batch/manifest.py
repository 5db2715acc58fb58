"""The append-only manifest of the batch results in a directory, with one JSON object per line.

A line is written before its file is renamed into place, so a killed process leaves no unrecorded
result. A file belongs to a line if it has that line's content digest. Format 1 had lists instead: a
name, the digest of the row, and the mtime of the file that previously had the name. Format 2 had no
`source`.
"""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kgen.core.atomic import convert_write_errors
from kgen.errors import InputError

MANIFEST_NAME = ".kgen-batch"
_FIRST_LINE = re.compile(rb"\s*([\[{]|\0|$)")  # A power failure can leave NUL bytes.
FORMAT = 3
# The stored keys of formats 2 and 3.
_KEYS = "batch", "digest", "seed", "content", "stamp"


class ManifestEntry(NamedTuple):
    batch: str  # The batch file's name.
    # The row's digest, or None for a file that --force will replace.
    digest: int | None
    seed: int | None  # Set if the seed was random.
    content_digest: str | None = None  # None for a video that is not finished.
    stat_signature: list[int] | None = None  # Size and mtime, which avoid hashing the file.
    # Distinguishes batches with the same file name. None in format 2.
    source: str | None = None


class ManifestEntryV1(NamedTuple):
    """An entry in format 1."""

    digest: str
    previous_mtime_ns: int | None


class BatchManifest:
    """A directory's manifest. Other processes may append to it at any time."""

    def __init__(self, directory: Path, file_name: str = MANIFEST_NAME) -> None:
        self._path, self._bytes_read, self._lock = directory / file_name, 0, threading.Lock()
        # Byte offsets by file name, latest first.
        self._line_offsets: dict[str, tuple[int, ...]] = {}

    def _index_new_lines(self) -> None:
        with self._lock, suppress(OSError):
            if self._path.stat().st_size <= self._bytes_read:
                return
            with self._path.open("rb") as file:
                file.seek(self._bytes_read)
                for line in file:
                    offset, self._bytes_read = self._bytes_read, self._bytes_read + len(line)
                    # A full disk may have truncated a line.
                    with suppress(ValueError, TypeError, LookupError):
                        values = json.loads(line)
                        name = values[0] if isinstance(values, list) else values["name"]
                        self._line_offsets[name] = offset, *self._line_offsets.get(name, ())

    def _read_lines(self, name: str) -> Iterator[Any]:
        if offsets := self._line_offsets.get(name):
            with suppress(OSError, ValueError), self._path.open("rb") as file:
                for offset in offsets:
                    file.seek(offset)
                    yield json.loads(file.readline())

    def get_entries(self, name: str) -> list[ManifestEntry | ManifestEntryV1]:
        """Return the entries for the file `name`, latest first."""
        self._index_new_lines()
        entries: list[ManifestEntry | ManifestEntryV1] = []
        for values in self._read_lines(name):
            if isinstance(values, dict) and values.get("format") not in (2, FORMAT):
                raise InputError(f"{self._path} was written by a newer kgen; upgrade to continue")
            with suppress(TypeError, KeyError):
                entries.append(
                    ManifestEntryV1(*values[1:])
                    if isinstance(values, list)
                    else ManifestEntry(*(values[key] for key in _KEYS))._replace(
                        source=values.get("source")
                    )
                )
        return entries

    def append_entry(self, name: str, entry: ManifestEntry) -> None:
        values = dict(zip((*_KEYS, "source"), entry, strict=True))
        line = json.dumps({"format": FORMAT, "name": name, **values})
        with convert_write_errors(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b") as file:
                file.seek(0)
                if not _FIRST_LINE.match(file.read(16)):
                    raise InputError(
                        f"{self._path} is not a kgen batch manifest; move or delete it"
                    )
                file.write(f"\n{line}".encode("ascii"))
