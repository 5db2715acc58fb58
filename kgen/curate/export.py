"""Exports the kept images to a directory that reads back with the same captions and repeats.

Updating an export gives the same files as a new one, except that user files and edits are
preserved.
"""

import hashlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from kgen.core.atomic import convert_write_errors, iter_numbered_paths, remove_orphaned_partials
from kgen.core.locks import NO_TIMEOUT, acquire_file_lock
from kgen.core.ownership import FileStatus, OwnedDirectory
from kgen.curate.metadata import read_without_metadata
from kgen.curate.results import CurationResult
from kgen.curate.sources import INDEX_NAME, SourceIndex
from kgen.errors import InputError, KgenError
from kgen.media.datasets.captions import SIDECAR_SUFFIXES, normalize_file_name
from kgen.media.datasets.dataset import (
    Dataset,
    Example,
    format_count,
    format_names,
    match_repeats_directory,
    read_dataset,
)
from kgen.media.datasets.layouts import is_image_name
from kgen.models.checkpoints.digests import hash_file
from kgen.storage.paths import check_writable
from kgen.tasks.events import EventCallback, Note, Progress

MAX_DIRECTORY_REPEATS = 999  # a longer number in a directory name reads back as a date

_EDITED_CAPTIONS_NOTE = "kept the edited caption {}; delete a caption to have it written again"
_EDITED_IMAGES_NOTE = (
    "kept {}, which differs from the source image; delete it to have it copied again"
)
_EDITED_STALE_NOTE = "kept {}: it may hold your edits, though its image is now rejected or deleted"
_USER_STATUSES = FileStatus.MODIFIED, FileStatus.FOREIGN


def get_source_directories(dataset: Dataset) -> set[Path]:
    """Return the dataset's resolved directories, including symlink targets. All are read-only."""
    directories = {
        dataset.source or dataset.directory,
        *(example.path.parent for example in dataset.examples),
    }
    return {directory.resolve() for directory in directories}


def is_inside_directories(path: Path, directories: set[Path]) -> bool:
    resolved_path = path.resolve()
    return not directories.isdisjoint((resolved_path, *resolved_path.parents))


def _get_copy_name(example: Example) -> str:
    """Return the exported name. The export has no config, so `10_name` encodes the repeats."""
    repeats, _ = match_repeats_directory(example.name) or (1, "")
    if repeats == example.repeats or not example.repeats:
        return example.name
    directory, name = posixpath.split(example.name)
    # The rest of the directory name would become the caption of an image that has none.
    label = directory.replace("/", "-") if example.caption else ""
    return f"{example.repeats}_{label}/{name}"


def _get_caption_path(image_path: Path) -> Path:
    return image_path.with_suffix(SIDECAR_SUFFIXES[0])


def _strip_number(path: Path) -> Path:
    """Return `a.png` for `a-2.png`."""
    return path.with_name(re.sub(r"(?<=.)-\d+(?=\.\w+$)", "", path.name))


def _iterate_unrecorded_copies(
    output_directory: Path, examples: Sequence[Example]
) -> Iterator[tuple[Example, Path]]:
    """Yield the byte-identical copies that 0.4.0, which wrote no manifest, made of `examples`."""
    paths = defaultdict(list)
    for directory in {(output_directory / example.name).parent for example in examples}:
        for path in directory.glob("[!.]*"):
            for name in {path, _strip_number(path)}:
                paths[name].append(path)
    for example in examples:
        for path in paths.get(output_directory / example.name, ()):
            with suppress(InputError):
                if path.is_file() and hash_file(path) == hash_file(example.path):
                    yield example, path


def _open_index(directory: OwnedDirectory, dataset: Dataset) -> SourceIndex:
    def get_digests() -> set[str]:
        digests = set()
        for example in dataset.examples:
            with suppress(InputError):
                digests.add(hash_file(example.path))
        return digests

    source = dataset.config.path if dataset.config else dataset.directory
    return SourceIndex(directory, source, get_digests)


def check_output_directory(output_directory: Path, dataset: Dataset, force: bool) -> None:
    sources = get_source_directories(dataset)
    resolved_outputs = {output_directory.resolve()}
    subdirectories = {
        output_directory / posixpath.dirname(_get_copy_name(example))
        for example in dataset.examples
    }
    if any(
        is_inside_directories(directory, sources)
        for directory in (output_directory, *subdirectories)
    ) or any(
        is_inside_directories(path, resolved_outputs)
        for path in (dataset.directory, *(example.path for example in dataset.examples))
    ):
        raise InputError(
            f"-o {output_directory} overlaps {dataset.directory}, which is never changed; "
            "name another directory"
        )
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"-o {output_directory} is a file; name a directory")
    if (
        dataset.config
        and max(example.repeats for example in dataset.examples) > MAX_DIRECTORY_REPEATS
    ):
        raise InputError(f"-o cannot store a num_repeats above {MAX_DIRECTORY_REPEATS}; lower it")
    index = _open_index(OwnedDirectory(output_directory), dataset)
    if (
        not (force or index.is_known_source)
        and any(output_directory.glob("[!.]*"))
        and not any(_iterate_unrecorded_copies(output_directory, dataset.examples))
    ):
        raise InputError(
            f"{output_directory} holds files that are no copy of {dataset.directory}; "
            "add --force to add to "
            "them, or choose another name"
        )
    check_writable(output_directory)


def _get_reserved_names(path: Path) -> set[str]:
    """Return the image's path and stem keys, since `a.jpg` and `a.png` would share `a.txt`."""
    return {normalize_file_name(str(path)), normalize_file_name(str(path.with_suffix("")))}


class _ExportUpdater:
    def __init__(self, output_directory: Path, dataset: Dataset, on_event: EventCallback) -> None:
        self._output_directory = output_directory
        self._on_event = on_event
        self._directory = OwnedDirectory(output_directory)
        self._index = _open_index(self._directory, dataset)
        self._retained = defaultdict[str, list[Path]](list)  # the user's files, by note
        self._failure_count = 0

    def _is_user_file(self, path: Path) -> bool:
        return self._directory.get_status(path) in _USER_STATUSES

    def _adopt_unrecorded_copies(self, results: Sequence[CurationResult]) -> None:
        """Add the files that 0.4.0 exported to the manifest.

        A caption is added only if it equals the current one with its lines joined, as 0.4.0 wrote
        it.
        """
        by_example = {result.example: result for result in results}
        digests = {}
        for example, path in _iterate_unrecorded_copies(self._output_directory, list(by_example)):
            result = by_example[example]
            digests[path] = result.digest
            # An image without a caption may have been given that of its duplicate.
            if caption := result.caption or (result.original and result.original.caption):
                file_bytes = caption.replace("\n", " ").encode() + b"\n"
                digests[_get_caption_path(path)] = hashlib.sha256(file_bytes).hexdigest()
        self._directory.adopt_files(digests)

    def _find_edited_copies(
        self, preferred_paths: dict[CurationResult, Path]
    ) -> Iterator[tuple[CurationResult, Path]]:
        """Yield each image that is in the copy with an edited caption, and its path there."""
        by_path = {path: result for result, path in preferred_paths.items()}
        for path in self._directory.list_files():
            if is_image_name(path.name) and self._is_user_file(_get_caption_path(path)):
                renamed_result = by_path.get(_strip_number(path))
                if renamed_result and renamed_result.digest == self._index.digests.get(path):
                    yield renamed_result, path
                elif path in by_path:
                    yield by_path[path], path

    def _assign_paths(self, kept_results: Sequence[CurationResult]) -> dict[CurationResult, Path]:
        """Assign each image an output path, keeping an edited caption paired with its image."""
        preferred_paths = {
            result: self._output_directory / _get_copy_name(result.example)
            for result in kept_results
        }
        paths: dict[CurationResult, Path] = {}
        reserved_names = {
            name for path in self._index.other_paths for name in _get_reserved_names(path)
        }

        def reserve_path(result: CurationResult, path: Path) -> None:
            if result not in paths and reserved_names.isdisjoint(
                names := _get_reserved_names(path)
            ):
                paths[result] = path
                reserved_names.update(names)

        for result, path in self._find_edited_copies(preferred_paths):
            reserve_path(result, path)
        renamed_result = {
            (digest, _strip_number(path))
            for path, digest in self._index.digests.items()
            if path != _strip_number(path)
        }
        for result in kept_results:
            candidates = iter_numbered_paths(preferred_paths[result])
            while result not in paths:
                path = next(candidates)
                is_moving = (
                    result.digest,
                    preferred_paths[result],
                ) in renamed_result and not path.exists()
                if not (is_moving and self._is_user_file(_get_caption_path(path))):
                    reserve_path(result, path)
        return paths

    def _write_file(self, path: Path, content: bytes, note: str) -> None:
        """Write `content`, unless `path` already contains it or is a user file."""
        if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
            return
        if self._is_user_file(path):
            self._retained[note].append(path)
        else:
            self._directory.write_file(path, content)

    def _copy_image(self, result: CurationResult, path: Path) -> None:
        try:
            file_bytes = read_without_metadata(result.path)
        except InputError as error:
            self._on_event(Note(f"{result.example.name} is not copied: {error}"))
            self._failure_count += 1
            return
        is_unrelated = self._directory.get_status(path) is FileStatus.FOREIGN and not (
            path.is_file() and path.read_bytes() == file_bytes
        )
        # Write the caption first, so that an interrupted export leaves no uncaptioned image.
        if result.caption and not is_unrelated:
            caption = f"{result.caption}\n".encode()
            self._write_file(_get_caption_path(path), caption, _EDITED_CAPTIONS_NOTE)
        self._write_file(path, file_bytes, _EDITED_IMAGES_NOTE)

    def _report_retained_files(self, expected: set[Path]) -> None:
        with suppress(InputError):  # raised if the export has no images
            examples = read_dataset(self._output_directory).examples
            reported_paths = expected.union(*self._retained.values())
            if unmanaged_names := [
                example.name
                for example in examples
                if self._output_directory / example.name not in reported_paths
            ]:
                count = format_count(len(unmanaged_names), "image")
                self._on_event(
                    Note(
                        f"{self._output_directory} also holds {count} from elsewhere: "
                        f"{format_names(unmanaged_names)}"
                    )
                )
        for note, paths in self._retained.items():
            self._on_event(Note(note.format(format_names([str(path) for path in paths]))))

    def update_files(self, results: Sequence[CurationResult]) -> None:
        if not self._index.is_known_source:
            self._adopt_unrecorded_copies(results)
        kept_results = [result for result in results if result.is_kept]
        paths = self._assign_paths(kept_results)
        digests = {path: result.digest for result, path in paths.items()}
        digests |= {
            _get_caption_path(paths[result]): result.digest
            for result in kept_results
            if result.caption
        }
        self._index.write_files(digests)
        current_paths = {*digests, *self._index.other_paths, self._output_directory / INDEX_NAME}
        stale_paths = [path for path in self._directory.list_files() if path not in current_paths]
        for directory in {
            self._output_directory,
            *(path.parent for path in (*digests, *stale_paths)),
        }:
            remove_orphaned_partials(directory)
        # A caption that is not in the manifest outlives its deleted image, so report it too.
        stale_captions = {
            _get_caption_path(path) for path in stale_paths if is_image_name(path.name)
        }
        stale_paths += sorted(stale_captions - current_paths - set(stale_paths))
        captions = set(map(_get_caption_path, paths.values()))
        for path in self._directory.remove_files(stale_paths):
            self._retained[
                _EDITED_CAPTIONS_NOTE if path in captions else _EDITED_STALE_NOTE
            ].append(path)
        for index, result in enumerate(kept_results):
            self._on_event(Progress("Copying", index, len(kept_results), unit="images"))
            self._copy_image(result, paths[result])
        self._report_retained_files(set(digests))
        if self._failure_count:
            raise KgenError(f"{format_count(self._failure_count, 'image')} could not be copied")


def export_kept_images(
    dataset: Dataset,
    results: Sequence[CurationResult],
    output_directory: Path,
    on_event: EventCallback,
) -> None:
    """Create or update the copy of `dataset` in `target`."""
    with (
        convert_write_errors(output_directory),
        acquire_file_lock(output_directory / ".kgen-curate.lock", NO_TIMEOUT),
    ):
        _ExportUpdater(output_directory, dataset, on_event).update_files(results)
