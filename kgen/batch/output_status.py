"""Determine whether the file at an item's path is its current result, a stale one, or foreign.

A default name ends in the row's digest, so a complete file with matching metadata is current.
Explicit names are recorded in the directory's manifest. So are default names whose result depends
on something that the name omits: another row's result, or a random seed's wildcard choices.
"""

import errno
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kgen.batch.items import BatchItem
from kgen.batch.manifest import BatchManifest, ManifestEntry, ManifestEntryV1
from kgen.batch.seed_log import SeedLog
from kgen.batch.source import BatchSource
from kgen.core.atomic import convert_write_errors, rename_exclusive
from kgen.core.hashing import compute_fingerprint, compute_sha256
from kgen.errors import KgenError
from kgen.runtime.runner import RunOptions
from kgen.storage.replay import read_metadata
from kgen.storage.resume import FRAME_PATTERN, get_frame_path, may_replace, read_saved_seed
from kgen.storage.video_paths import VideoPaths

# Suffixes such as `-01` and `-5f3a`, reversed so that matching takes linear time.
_NUMBER_OR_DIGEST = re.compile(r"^(?:[0-9a-f]++-)++")


class OutputState(Enum):
    MISSING = auto()
    EMPTY = auto()  # The item's own result, truncated to zero bytes.
    UNFINISHED = auto()  # A video that can be resumed.
    CURRENT = auto()
    STALE = auto()  # This batch generated it from other inputs.
    FOREIGN = auto()


class OutputStatus(NamedTuple):
    state: OutputState
    seed: int | None = None  # The random seed of the existing result.


def _list_output_files(path: Path) -> list[Path]:
    return sorted(path.glob(FRAME_PATTERN)) if path.is_dir() else [path]


def _get_stat_signature(path: Path) -> list[int] | None:
    with suppress(OSError):
        if stats := [file.stat() for file in _list_output_files(path)]:
            return [sum(stat.st_size for stat in stats), sum(stat.st_mtime_ns for stat in stats)]
    return None


def _hash_content(path: Path) -> str:
    return compute_fingerprint([compute_sha256(file) for file in _list_output_files(path)])


def _is_complete(path: Path) -> bool:
    """Return whether a PNG ends in IEND, or an MP4's boxes add up to the file size."""
    with suppress(OSError), path.open("rb") as file:
        size, end = file.seek(0, os.SEEK_END), 0
        if path.suffix == ".png":
            file.seek(size - 8)
            return file.read(4) == b"IEND"
        while path.suffix == ".mp4" and end < size:
            file.seek(end)
            # A box's 32-bit size, its type, and its optional 64-bit size.
            box_header = file.read(16)
            length = int.from_bytes(box_header[:4])
            end += (int.from_bytes(box_header[8:]) if length == 1 else length) or size + 1
        return path.suffix != ".mp4" or end == size
    return path.is_dir()


def _read_job_metadata(path: Path) -> dict[str, Any]:
    with suppress(KgenError):
        return (read_metadata(path) or {}).get("job", {})
    return {}


def _read_saved_seed(resume_directory: Path) -> int | None:
    with suppress(KgenError):  # Damaged state is reported when the video is resumed.
        return read_saved_seed(resume_directory)
    return None


def _iter_other_numberings(path: Path) -> Iterator[Path]:
    """Yield the file's names under another `count`: `a-01.png` was `a-1.png` or `a.png`."""
    match = re.fullmatch(r"(.+)-([0-9]{1,7})", path.stem, re.DOTALL)
    stem, number = (match[1], int(match[2])) if match else (path.stem, 1)
    stems = [f"{stem}-{number:0{digits}}" for digits in range(1, 8)]
    if number == 1:
        stems.append(stem)
    return (
        path.with_stem(other_stem) for other_stem in dict.fromkeys(stems) if other_stem != path.stem
    )


def _get_base_name(name: str) -> str:
    """Return what a result's name shares with its other numberings, digests and partial files."""
    stem = unicodedata.normalize("NFC", name.partition(".")[0]).casefold()
    return _NUMBER_OR_DIGEST.sub("", stem[::-1], count=1)


class DirectoryIndex:
    """One listing of each directory, instead of several system calls for each missing result."""

    def __init__(self) -> None:
        self._base_names: dict[str, set[str] | None] = {}  # None if the directory is unreadable.

    def may_have_files(self, item: BatchItem) -> bool:
        """Return False only if the item's status is certainly MISSING."""
        directory, name = os.path.split(item.name)
        if directory not in self._base_names:
            try:
                names = os.listdir(directory or ".")  # noqa: PTH208
                self._base_names[directory] = set(map(_get_base_name, names))
            except OSError as error:
                self._base_names[directory] = set() if error.errno == errno.ENOENT else None
        base_names = self._base_names[directory]
        if base_names is None or item.is_directory:
            return True
        return bool(base_names) and _get_base_name(name) in base_names


class OutputTracker:
    def __init__(self, batch: BatchSource, options: RunOptions, seed_log: SeedLog) -> None:
        self._seed_log = seed_log
        self._batch, self._options, self._get_manifest = batch, options, cache(BatchManifest)

    def _get_entries(self, path: Path) -> list[ManifestEntry | ManifestEntryV1]:
        return self._get_manifest(path.parent).get_entries(path.name)

    def _create_entry(self, path: Path, digest: int | None, seed: int | None) -> ManifestEntry:
        return ManifestEntry(self._batch.name, digest, seed, source=self._batch.get_id(path.parent))

    def _is_from_this_batch(self, path: Path, entry: ManifestEntry) -> bool:
        # Format 2 has only the file name, which all piped batches share.
        if entry.source is None:
            return entry.batch == self._batch.name and not self._batch.is_stream
        return entry.source == self._batch.get_id(path.parent)

    def _create_item_entry(
        self, item: BatchItem, seed: int | None, file: Path | None
    ) -> ManifestEntry:
        seed = seed if item.has_random_seed else None
        entry = self._create_entry(item.path, item.get_digest(self._options, seed), seed)
        return (
            entry._replace(
                content_digest=_hash_content(file), stat_signature=_get_stat_signature(file)
            )
            if file
            else entry
        )

    def _try_append_entry(self, path: Path, entry: ManifestEntry) -> None:
        """Append an entry that only saves later work, so a read-only directory is not an error."""
        if not self._options.dry_run:
            with suppress(KgenError):
                self._get_manifest(path.parent).append_entry(path.name, entry)

    def register_output(self, item: BatchItem, finished_path: Path | None = None) -> None:
        """Record an output. Call this before starting a video, and before renaming any finished
        file.
        """
        if item.seed_key:
            self._seed_log.record_seed(item.seed_key, item.seed)
        if _uses_manifest(item):
            entry = self._create_item_entry(item, item.seed, finished_path)
            self._get_manifest(item.path.parent).append_entry(item.path.name, entry)

    def mark_stale(self, item: BatchItem) -> None:
        """Mark a file that --force will replace as stale, so that --update can finish the run."""
        if _uses_manifest(item) and (stat_signature := _get_stat_signature(item.path)):
            with suppress(OSError):
                entry = self._create_entry(item.path, None, None)
                self._try_append_entry(
                    item.path,
                    entry._replace(
                        content_digest=_hash_content(item.path), stat_signature=stat_signature
                    ),
                )

    def get_status(self, item: BatchItem, has_pending_dependency: bool = False) -> OutputStatus:
        """Return the item's status, which is never current while it has a pending dependency.

        If its result exists under its format 1 name, the item takes that name.
        """
        if self._options.output.to_stdout:
            return OutputStatus(OutputState.MISSING)
        path = item.path
        status = (
            self._get_status_from_manifest(item, path, has_pending_dependency)
            if _uses_manifest(item)
            else self._get_status_from_metadata(item, path)
        )
        if status.state is OutputState.MISSING and not item.has_explicit_name:
            format_1_path = path.with_stem(f"{path.stem[:-10]}{item.get_format_1_digest():010x}")
            format_1_status = self._get_status_from_manifest(
                item,
                format_1_path,
                has_pending_dependency,
                ManifestEntryV1(format_1_path.stem[-10:], None),
            )
            if format_1_status.state in (OutputState.CURRENT, OutputState.UNFINISHED):
                item.name, item.has_explicit_name = str(format_1_path), True
                return format_1_status
        return status

    def renumber_output(self, item: BatchItem, reserved_names: set[str]) -> OutputStatus:
        """Rename a missing result from the name that it had under another `count`."""
        for other_path in _iter_other_numberings(item.path) if not item.is_directory else ():
            manifest_entries = (
                self._get_entries(other_path) if str(other_path) not in reserved_names else []
            )
            if not manifest_entries or not (
                isinstance(manifest_entries[0], ManifestEntryV1)
                or self._is_from_this_batch(other_path, manifest_entries[0])
            ):
                continue
            status = self._get_status_from_manifest(item, other_path, has_pending_dependency=False)
            if status.state is OutputState.CURRENT:
                if not self._options.dry_run:
                    entry = self._create_item_entry(item, status.seed, other_path)
                    self._get_manifest(other_path.parent).append_entry(item.path.name, entry)
                    with convert_write_errors(item.path):
                        rename_exclusive(other_path, item.path)
                return status
        return OutputStatus(OutputState.MISSING)

    def _get_status_from_metadata(self, item: BatchItem, path: Path) -> OutputStatus:
        if path.suffix != ".png" and (files := VideoPaths(path)).is_unfinished():
            # Damaged state is reported when the video is resumed.
            with suppress(KgenError):
                is_blocked = os.path.lexists(path) and not may_replace(files.resume_directory, path)
                if (
                    is_blocked
                    and self._get_default_file_status(item, path).state is OutputState.FOREIGN
                ):
                    return OutputStatus(OutputState.FOREIGN)
            return OutputStatus(OutputState.UNFINISHED, _read_saved_seed(files.resume_directory))
        return self._get_default_file_status(item, path)

    def _get_default_file_status(self, item: BatchItem, path: Path) -> OutputStatus:
        if not os.path.lexists(path):
            return OutputStatus(OutputState.MISSING)
        if (_get_stat_signature(path) or [1])[0] == 0:
            return OutputStatus(OutputState.EMPTY)
        job, recorded_job = item.job, _read_job_metadata(path)
        matches_row = not self._options.output.metadata or (
            recorded_job.get("task") == job.task
            and getattr(job, "prompt", None) in (None, recorded_job.get("prompt"))
            and (item.has_random_seed or recorded_job.get("seed") == job.seed)
        )
        state = OutputState.CURRENT if matches_row and _is_complete(path) else OutputState.FOREIGN
        return OutputStatus(state, recorded_job.get("seed"))

    def _get_status_from_manifest(
        self,
        item: BatchItem,
        path: Path,
        has_pending_dependency: bool,
        implied_entry: ManifestEntryV1 | None = None,
    ) -> OutputStatus:
        files = VideoPaths(path, item.is_directory)
        # Read the files before the manifest, since another run registers a result before renaming
        # it.
        is_unfinished, stat_signature = files.is_unfinished(), _get_stat_signature(path)
        if not (is_unfinished or stat_signature):
            path_exists = not item.is_directory and os.path.lexists(path)
            return OutputStatus(OutputState.FOREIGN if path_exists else OutputState.MISSING)
        manifest_entries = self._get_entries(path) or ([implied_entry] if implied_entry else [])
        status = OutputStatus(OutputState.MISSING)
        if stat_signature and not (is_unfinished and item.is_directory):
            status = self._get_finished_status(
                item, path, stat_signature, manifest_entries, has_pending_dependency
            )
        if not is_unfinished or status.state is OutputState.FOREIGN:
            return status
        match next(
            (
                candidate
                for candidate in manifest_entries
                if isinstance(candidate, ManifestEntryV1) or not candidate.content_digest
            ),
            None,
        ):
            case ManifestEntry() as entry:
                state = self._get_entry_state(item, entry, has_pending_dependency)
                return OutputStatus(
                    OutputState.UNFINISHED if state is OutputState.CURRENT else state, entry.seed
                )
            case ManifestEntryV1(digest) if digest == f"{item.get_format_1_digest():010x}":
                return OutputStatus(
                    OutputState.UNFINISHED, _read_saved_seed(files.resume_directory)
                )
        return OutputStatus(OutputState.FOREIGN)

    def _get_entry_state(
        self, item: BatchItem, entry: ManifestEntry, has_pending_dependency: bool
    ) -> OutputState:
        if not has_pending_dependency and entry.digest == item.get_digest(
            self._options, entry.seed
        ):
            return OutputState.CURRENT
        return (
            OutputState.STALE if self._is_from_this_batch(item.path, entry) else OutputState.FOREIGN
        )

    def _get_finished_status(
        self,
        item: BatchItem,
        path: Path,
        stat_signature: list[int],
        manifest_entries: list[ManifestEntry | ManifestEntryV1],
        has_pending_dependency: bool,
    ) -> OutputStatus:
        entries = [
            candidate
            for candidate in manifest_entries
            if isinstance(candidate, ManifestEntry) and candidate.content_digest
        ]
        format_1_entry = next(
            (candidate for candidate in manifest_entries if isinstance(candidate, ManifestEntryV1)),
            None,
        )
        if not stat_signature[0] and (
            format_1_entry or any(self._is_from_this_batch(path, entry) for entry in entries)
        ):
            return OutputStatus(OutputState.EMPTY)
        if not entries:
            return self._get_format_1_status(item, path, format_1_entry, has_pending_dependency)
        entry = next((entry for entry in entries if entry.stat_signature == stat_signature), None)
        # The stat signature suffices to skip a result. One that may be replaced is compared by
        # content.
        if (
            entry is None
            or self._get_entry_state(item, entry, has_pending_dependency) is OutputState.STALE
        ):
            try:
                content_digest = _hash_content(path)
            except OSError:
                return OutputStatus(OutputState.FOREIGN)
            entry = next(
                (entry for entry in entries if entry.content_digest == content_digest), None
            )
        if entry is None:
            return OutputStatus(OutputState.FOREIGN)
        state, updated_entry = (
            self._get_entry_state(item, entry, has_pending_dependency),
            entry._replace(stat_signature=stat_signature),
        )
        if (
            state is OutputState.CURRENT
            and entry.source is None
            and entry.batch == self._batch.name
        ):
            updated_entry = updated_entry._replace(source=self._batch.get_id(path.parent))
        if updated_entry != entry:
            self._try_append_entry(path, updated_entry)
        return OutputStatus(state, entry.seed)

    def _get_format_1_status(
        self,
        item: BatchItem,
        path: Path,
        format_1_entry: ManifestEntryV1 | None,
        has_pending_dependency: bool,
    ) -> OutputStatus:
        """Adopt a format 1 result, which names its inputs, with their current digests."""
        mtime_ns = (
            _get_stat_signature(get_frame_path(path, 0) if item.is_directory else path) or [0, 0]
        )[1]
        if (
            format_1_entry is None
            or format_1_entry.previous_mtime_ns == mtime_ns
            or not _is_complete(path)
        ):
            return OutputStatus(OutputState.FOREIGN)
        recorded_job = _read_job_metadata(path)
        if has_pending_dependency or format_1_entry.digest != f"{item.get_format_1_digest():010x}":
            return OutputStatus(
                OutputState.STALE if recorded_job else OutputState.FOREIGN, recorded_job.get("seed")
            )
        self._try_append_entry(path, self._create_item_entry(item, recorded_job.get("seed"), path))
        return OutputStatus(OutputState.CURRENT, recorded_job.get("seed"))


def _uses_manifest(item: BatchItem) -> bool:
    return item.has_explicit_name or item.known_digest is None
