"""The identity of a batch, by which it recognizes its own results in a shared directory."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from kgen.core.hashing import compute_fingerprint
from kgen.recipes.importers.batch_file import Row
from kgen.recipes.yaml_loader import STANDARD_STREAM


class BatchSource:
    """A file is identified by its path relative to the results, so a project can be moved.

    A stream has no such path and is identified by its rows. Any other source, such as a study's,
    is identified by its name. IDs are digests, since a path can hold a user's name.
    """

    def __init__(self, path: Path) -> None:
        self.name = path.name
        is_descriptor = any(map(path.match, ("/dev/std*", "/dev/fd/*")))
        self.is_stream = path == STANDARD_STREAM or is_descriptor or path.is_fifo()
        self._file = path.parent.resolve() / path.name if path.is_file() else None
        self._rows_hash = hashlib.sha256()
        self._ids: dict[Path, str] = {}

    def hash_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield `rows`, which must be exhausted before `get_id` is called."""
        for row in rows:
            if self.is_stream:
                self._rows_hash.update(json.dumps(row.values, default=str).encode())
            yield row

    def _describe_source(self, output_directory: Path) -> str:
        if self.is_stream:
            return self._rows_hash.hexdigest()
        if self._file is None:
            return self.name
        directory = output_directory.resolve()
        # The file is on another Windows drive.
        if self._file.anchor != directory.anchor:
            return self._file.as_posix()
        return Path(os.path.relpath(self._file, directory)).as_posix()

    def get_id(self, output_directory: Path) -> str:
        if output_directory not in self._ids:
            self._ids[output_directory] = compute_fingerprint(
                self._describe_source(output_directory)
            )
        return self._ids[output_directory]
