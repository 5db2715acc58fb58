"""Records which files kgen wrote, so that it deletes or updates no other.

A file is *owned* if kgen wrote it and its content is unchanged since. Every deletion or update of
a file that the command line does not name goes through an `OwnedDirectory`:

    directory = OwnedDirectory(Path("study"))
    directory.check_replaceable(path)      # before any work; raises NotOwnedError
    directory.write_file(path, content)    # checks again under the lock
    directory.remove_files(set(directory.list_files()) - current_paths)

Paths are ordinary paths under the root, such as `root / "previews/1.jpg"`. Use one root for a whole
output. Instances are thread-safe, and any number of processes may share a root.

The manifest is `.kgen-files` in the root: a header line, then JSON lines with `name` (relative to
the root) and `sha256` (the digests that count as owned). The last line for a name applies, and an
empty list deletes the entry. A digest is appended before its file is renamed into place, so a
killed process leaves no unrecorded file. The manifest is rewritten when most of its lines are
obsolete, and is removed with its last entry.
"""

import enum
import json
import os
import re
import stat
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from kgen.core import atomic
from kgen.core.hashing import compute_sha256
from kgen.core.locks import NO_TIMEOUT, acquire_file_lock
from kgen.errors import InputError

MANIFEST_NAME = ".kgen-files"
FORMAT = 1
# The random generation ID tells a reader that the manifest was rewritten.
_HEADER = re.compile(rb"kgen-files (\d+) [0-9a-f]+\n")
_MIN_OBSOLETE_LINES = 64


class FileStatus(enum.Enum):
    MISSING = enum.auto()
    OWNED = enum.auto()  # written by kgen and unchanged
    MODIFIED = enum.auto()  # written by kgen, then edited or replaced
    FOREIGN = enum.auto()  # not recorded


class NotOwnedError(InputError):
    """A write would replace a file that is not owned."""


def _hash_regular_file(path: Path) -> str | None:
    """Return None for a symlink, a directory, or a file that is missing or unreadable."""
    with suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            return compute_sha256(path)
    return None


def _encode_entries(entries: Mapping[str, list[str]]) -> bytes:
    lines = (json.dumps({"name": name, "sha256": digests}) for name, digests in entries.items())
    return "".join(f"{line}\n" for line in lines).encode()


def _is_inside_root(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


class _Manifest:
    """The entries of one manifest file, read incrementally. Writers must hold its lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reset_entries(b"")

    def _reset_entries(self, header: bytes) -> None:
        self.entries: dict[str, list[str]] = {}
        self._header, self._offset, self._line_count = header, len(header), 0

    def read_new_lines(self) -> None:
        """Apply the lines that were appended since the last call."""
        try:
            with self.path.open("rb") as file:
                header = file.readline(100)
                self._check_header(header)
                if header != self._header:
                    self._reset_entries(header)
                file.seek(self._offset)
                for line in file:
                    if line.endswith(b"\n"):
                        self._apply_line(line)
        except (FileNotFoundError, NotADirectoryError):
            self._reset_entries(b"")
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None

    def _check_header(self, header: bytes) -> None:
        if not (match := _HEADER.fullmatch(header)):
            raise InputError(f"{self.path} is not a kgen manifest; move or delete it")
        if int(match[1]) != FORMAT:
            raise InputError(f"{self.path} was written by a newer kgen; upgrade kgen")

    def _apply_line(self, line: bytes) -> None:
        self._offset += len(line)
        self._line_count += 1
        with suppress(ValueError, KeyError, TypeError):  # an interrupted append
            entry = json.loads(line)
            if entry["sha256"] and _is_inside_root(entry["name"]):
                self.entries[entry["name"]] = list(entry["sha256"])
            else:
                self.entries.pop(entry["name"], None)

    def update_entries(self, entries: Mapping[str, list[str]]) -> None:
        if not entries:
            return
        if not self._header:
            self._rewrite_file()
        with self.path.open("ab") as file:
            if file.tell() != self._offset:  # terminate the line of an interrupted append
                file.write(b"\n")
            file.write(_encode_entries(entries))
        self.read_new_lines()
        if not self.entries:
            self.path.unlink()
        elif self._line_count > 2 * len(self.entries) + _MIN_OBSOLETE_LINES:
            self._rewrite_file()

    def _rewrite_file(self) -> None:
        header = f"kgen-files {FORMAT} {os.urandom(8).hex()}\n".encode()
        atomic.write_file(self.path, header + _encode_entries(self.entries), replace=True)
        self.read_new_lines()


class OwnedDirectory:
    """The files that kgen wrote under `root`. Nothing is created until the first write."""

    def __init__(self, root: Path, manifest_path: Path | None = None) -> None:
        """`manifest_path` separates this manifest from another that may have the same root."""
        self.root = root
        self._manifest = _Manifest(manifest_path or root / MANIFEST_NAME)
        self._mutex = threading.RLock()

    @contextmanager
    def _lock_manifest(self) -> Iterator[None]:
        with self._mutex, acquire_file_lock(Path(f"{self._manifest.path}.lock"), NO_TIMEOUT):
            self._manifest.read_new_lines()
            yield

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def get_recorded_digests(self, path: Path) -> list[str]:
        """Return the SHA-256 of what kgen wrote to `path`; two after an interrupted update."""
        with self._mutex:
            self._manifest.read_new_lines()
            return self._manifest.entries.get(self._get_name(path), [])

    def get_status(self, path: Path) -> FileStatus:
        if not os.path.lexists(path):
            return FileStatus.MISSING
        if not (digests := self.get_recorded_digests(path)):
            return FileStatus.FOREIGN
        return FileStatus.OWNED if _hash_regular_file(path) in digests else FileStatus.MODIFIED

    def list_files(self) -> list[Path]:
        """Return every recorded path, sorted, including those that are modified or missing."""
        with self._mutex:
            self._manifest.read_new_lines()
            return [self.root / name for name in sorted(self._manifest.entries)]

    def check_replaceable(self, path: Path) -> None:
        """Raise NotOwnedError unless `path` is missing or owned."""
        status = self.get_status(path)
        if status is FileStatus.MODIFIED:
            raise NotOwnedError(f"{path} was modified after kgen wrote it; move or delete it")
        if status is FileStatus.FOREIGN:
            raise NotOwnedError(f"{path} exists and was not written by kgen; move or delete it")

    def write_file(self, path: Path, content: bytes, force: bool = False) -> None:
        """Write `content` atomically, as `publish_file` does."""
        with atomic.convert_write_errors(path), atomic.create_partial_path(path) as partial_path:
            partial_path.write_bytes(content)
            self.publish_file(partial_path, path, force)

    def publish_file(self, source: Path, path: Path, force: bool = False) -> None:
        """Rename the finished file `source`, usually from `create_partial_path`, and record it.

        Raise NotOwnedError if `path` exists and is not owned. `force` replaces it regardless, and
        is only for an output that the command line names.
        """
        name = self._get_name(path)
        with atomic.convert_write_errors(path):
            digest = compute_sha256(source)
            with self._lock_manifest():
                if not os.path.lexists(path):
                    self._manifest.update_entries({name: [digest]})
                    if atomic.rename_exclusive(source, path):
                        return
                if not force:
                    self.check_replaceable(path)
                self._manifest.update_entries({name: [digest, *self.get_recorded_digests(path)]})
                source.replace(path)
                self._manifest.update_entries({name: [digest]})

    def adopt_files(self, digests: Mapping[Path, str]) -> None:
        """Record files that kgen provably wrote without a manifest, as 0.4.0 did.

        `digests` maps each path to the SHA-256 of what kgen wrote there. A file is adopted only if
        it has that content and is not recorded yet.
        """
        verified_digests = {
            self._get_name(path): [digest]
            for path, digest in digests.items()
            if not self.get_recorded_digests(path) and _hash_regular_file(path) == digest
        }
        if verified_digests:
            with atomic.convert_write_errors(self.root), self._lock_manifest():
                new_names = sorted(verified_digests.keys() - self._manifest.entries.keys())
                self._manifest.update_entries({name: verified_digests[name] for name in new_names})

    def claim_files(self, paths: Iterable[Path]) -> None:
        """Record the current content of `paths`, whoever wrote it.

        This is for files that `--force` names but replaces later, and for those that kgen changes
        in place.
        """
        entries = {
            self._get_name(path): [digest] for path in paths if (digest := _hash_regular_file(path))
        }
        if entries:
            with atomic.convert_write_errors(self.root), self._lock_manifest():
                self._manifest.update_entries(entries)

    def remove_files(self, paths: Iterable[Path], keep_directories: bool = False) -> list[Path]:
        """Delete those of `paths` that are owned, in order, and return those that still exist.

        All of `paths` leave the manifest, so a modified file becomes foreign. Subdirectories that
        this call empties are deleted unless `keep_directories`; the root is not.
        """
        paths = list(paths)
        if recorded_paths := [path for path in paths if self.get_recorded_digests(path)]:
            with atomic.convert_write_errors(self.root), self._lock_manifest():
                for path in recorded_paths:
                    if self.get_status(path) is FileStatus.OWNED:
                        path.unlink(missing_ok=True)
                        if not keep_directories:
                            self._remove_empty_parents(path)
                self._manifest.update_entries({self._get_name(path): [] for path in recorded_paths})
        return [path for path in paths if os.path.lexists(path)]

    def _remove_empty_parents(self, path: Path) -> None:
        with suppress(OSError):
            for parent in path.relative_to(self.root).parents[:-1]:
                (self.root / parent).rmdir()

    def remove_directory(self) -> None:
        """Delete every owned file, then the root if that leaves it empty."""
        paths = self.list_files()
        for directory in {self.root, *(path.parent for path in paths)}:
            atomic.remove_orphaned_partials(directory)
        self.remove_files(paths)
        with suppress(OSError):
            self.root.rmdir()
