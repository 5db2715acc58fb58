"""Records which dataset each file of a curated copy came from. No torch.

Several datasets may share one output directory, and updating one must not delete another's files.
`.kgen-sources` is a JSON object with `format` and `sources`. That maps a digest of each source's
path, relative to the copy, to its files: each name in the copy, with its source image's SHA-256.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path

from kgen.core.hashing import compute_fingerprint
from kgen.core.ownership import OwnedDirectory
from kgen.errors import InputError

FORMAT = 1
INDEX_NAME = ".kgen-sources"


class SourceIndex:
    """The entries of `directory`'s source index, split into one dataset's and all others."""

    def __init__(
        self, directory: OwnedDirectory, source: Path, get_digests: Callable[[], set[str]]
    ) -> None:
        """Read the index. A moved `source` is matched by the image digests from `get_digests`."""
        self._directory = directory
        self._path = directory.root / INDEX_NAME
        self._other_sources = self._read_sources()
        self._id = compute_fingerprint(self._get_relative_parts(source))
        files = self._other_sources.pop(self._id, None)
        if files is None and self._other_sources:
            digests = get_digests()
            for source_id, recorded_entries in self._other_sources.items():
                if 2 * len(digests & set(recorded_entries.values())) > len(
                    set(recorded_entries.values())
                ):
                    files = self._other_sources.pop(source_id)
                    break
        self.is_known_source = files is not None
        self.digests = {directory.root / name: digest for name, digest in (files or {}).items()}
        self.other_paths = {
            directory.root / name for names in self._other_sources.values() for name in names
        }

    def _get_relative_parts(self, source: Path) -> tuple[str, ...]:
        source, root = source.resolve(), self._directory.root.resolve()
        return Path(os.path.relpath(source, root) if source.drive == root.drive else source).parts

    def _read_sources(self) -> dict[str, dict[str, str]]:
        self._directory.check_replaceable(self._path)
        if not self._path.exists():
            return {}
        stored_sources = json.loads(self._path.read_bytes())
        if stored_sources["format"] != FORMAT:
            raise InputError(f"{self._path} was written by a newer kgen; upgrade kgen")
        return dict(stored_sources["sources"])

    def write_files(self, digests: dict[Path, str]) -> None:
        """Record this source's files in the copy, each with the digest of its source image."""
        root = self._directory.root
        files = {path.relative_to(root).as_posix(): digest for path, digest in digests.items()}
        stored_sources = {"format": FORMAT, "sources": self._other_sources | {self._id: files}}
        self._directory.write_file(self._path, json.dumps(stored_sources).encode())
