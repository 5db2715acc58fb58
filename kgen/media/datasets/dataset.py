"""Reads a dataset of images and captions, without importing torch or opening any image.

A caption comes from the first of: `a.txt` or `a.caption` beside `a.jpg`, a row of `metadata.jsonl`
or `metadata.csv`, a `default.txt`, and the name of a kohya `10_name` directory. A kohya
`dataset.toml` replaces the directory names. Every file is either used or listed as skipped.
"""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from kgen.core.atomic import iter_numbered_paths
from kgen.core.types import parse_path
from kgen.errors import InputError
from kgen.media.datasets import layouts
from kgen.media.datasets.captions import (
    METADATA_TABLE_NAMES,
    SIDECAR_SUFFIXES,
    CaptionIndex,
    CaptionSource,
    normalize_caption,
    normalize_file_name,
)
from kgen.media.datasets.kohya_config import (
    KohyaConfig,
    Subset,
    find_config,
    read_config,
    read_metadata_file,
)
from kgen.media.images import get_natural_sort_key

MAX_FILES = 300_000
NOT_IN_CONFIG = "in no image_dir of the dataset config"

_MAX_LISTED_NAMES = 3


class Example(NamedTuple):
    path: Path
    name: str  # POSIX path relative to the dataset directory
    caption: str | None  # one or more lines, none of them empty
    source: CaptionSource | None
    repeats: int

    @property
    def caption_lines(self) -> list[str]:
        return (self.caption or "").split("\n")


class SkippedEntry(NamedTuple):
    name: str
    reason: str
    is_image: bool = False


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True)
class Dataset:
    directory: Path
    examples: tuple[Example, ...]  # in the same order on every machine
    skipped: tuple[SkippedEntry, ...]
    source: Path | None = None  # the input path: `directory`, or a config in it
    config: KohyaConfig | None = None
    notes: tuple[str, ...] = ()  # may contain paths, unlike `skipped`

    def format_summary(self) -> str:
        """Return a one-line summary of the image, caption and repeat counts."""
        sources = Counter(example.source for example in self.examples)
        source_labels: dict[CaptionSource | None, str] = {
            "sidecar": "with a caption file",
            "metadata": "captioned in metadata",
            "folder": "captioned by directory name",
            None: "without a caption",
        }
        parts = [
            f"{sources[key]:,} {label}" for key, label in source_labels.items() if sources[key]
        ]
        total = sum(example.repeats for example in self.examples)
        repeats = f"; {total:,} with repeats" if total != len(self.examples) else ""
        return f"found {format_count(len(self.examples), 'image')}: {', '.join(parts)}{repeats}"

    def format_skipped(self) -> list[str]:
        """Return one line per skip reason, with the first few file names."""
        return format_skipped_entries(self.skipped)


def format_names(names: list[str]) -> str:
    """Return the first few names and a count of the others."""
    suffix = (
        f" and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else ""
    )
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix


def format_skipped_entries(skipped: tuple[SkippedEntry, ...]) -> list[str]:
    names = defaultdict(list)
    for entry in skipped:
        names[entry.reason].append(entry.name)
    return [
        f"skipped {format_names(entry_names)}: {reason}" for reason, entry_names in names.items()
    ]


def _walk_files(
    directory: Path, skipped: list[SkippedEntry], recursive: bool = True
) -> Iterator[str]:
    """Yield relative file names, following symlinks and visiting each directory once."""
    pending_directories = [""]
    visited_directories = set()
    entry_count = 0
    while pending_directories:
        relative_directory = pending_directories.pop()
        try:
            if (resolved_path := (directory / relative_directory).resolve()) in visited_directories:
                skipped.append(
                    SkippedEntry(relative_directory, "a link to a directory that was already read")
                )
                continue
            visited_directories.add(resolved_path)
            entries = []
            with os.scandir(resolved_path) as listing:
                for entry in listing:
                    entries.append(entry)
                    entry_count += 1
                    if entry_count > MAX_FILES:
                        raise InputError(
                            f"{directory} is past the limit of {MAX_FILES:,} files; "
                            "use a subdirectory"
                        )
        except OSError as error:
            if not relative_directory:
                raise InputError(
                    f"cannot read the directory {directory}: {error.strerror}"
                ) from None
            skipped.append(SkippedEntry(relative_directory, f"cannot be read ({error.strerror})"))
            continue
        # The stack pops real directories before symlinks, so a directory is listed under its real
        # name.
        for entry in sorted(
            entries, key=lambda entry: (entry.is_symlink(), entry.name), reverse=True
        ):
            name = relative_directory + entry.name
            if entry.name.startswith(".kgen-"):  # kgen's own manifests and temporary files
                continue
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                skipped.append(SkippedEntry(name, "hidden"))
            elif os.path.isdir(entry):  # noqa: PTH112
                if recursive:
                    pending_directories.append(f"{name}/")
                else:
                    skipped.append(SkippedEntry(f"{name}/", NOT_IN_CONFIG))
            elif os.path.isfile(entry):  # noqa: PTH113
                yield name
            else:
                skipped.append(SkippedEntry(name, "a broken link, or no ordinary file"))


def _list_files(directory: Path, skipped: list[SkippedEntry], recursive: bool = True) -> list[str]:
    names = _walk_files(directory, skipped, recursive)
    return sorted(names, key=lambda name: (get_natural_sort_key(name), name))


def _classify_files(
    names: Iterable[str],
    skipped: list[SkippedEntry],
    get_exclusion: Callable[[str], str | None] = layouts.get_file_exclusion,
    caption_suffixes: tuple[str, ...] = SIDECAR_SUFFIXES,
) -> tuple[list[str], list[str]]:
    """Return the names of the images and of the caption files. Others go to `skipped`."""
    image_names, caption_names = [], []
    for name in names:
        if reason := get_exclusion(name):
            skipped.append(SkippedEntry(name, reason))
        elif layouts.is_image_name(name):
            image_names.append(name)
        elif (
            name.lower().endswith(caption_suffixes)
            or posixpath.basename(name).lower() in METADATA_TABLE_NAMES
        ):
            caption_names.append(name)
        elif name.lower().endswith(SIDECAR_SUFFIXES):
            skipped.append(SkippedEntry(name, f"caption_extension is {caption_suffixes[0]}"))
        else:
            skipped.append(SkippedEntry(name, "neither an image that kgen reads nor a caption"))
    return image_names, caption_names


def _build_examples(
    directory: Path,
    image_names: list[str],
    build_example: Callable[[str], Example],
    skipped: list[SkippedEntry],
) -> Iterator[Example]:
    for name in image_names:
        try:
            yield build_example(name)
        except InputError as error:
            reason = str(error).replace(f"{directory.absolute()}{os.sep}", "")
            skipped.append(SkippedEntry(name, reason, is_image=True))


def match_repeats_directory(name: str) -> tuple[int, str] | None:
    """Return the repeats and the caption of the innermost `10_name` directory in path `name`."""
    matches = map(layouts.REPEATS_DIRECTORY.fullmatch, name.split("/")[-2::-1])
    return next(((int(match[1]), match[2]) for match in matches if match), None)


def _get_format_1_exclusion(name: str) -> str | None:
    if PurePosixPath(name.lower()).stem.endswith("-masklabel") or layouts.is_preview_name(name):
        return layouts.get_file_exclusion(name)
    return None


def _read_directory(directory: Path, detect_layouts: bool) -> Dataset:
    skipped_entries: list[SkippedEntry] = []
    names = _list_files(directory, skipped_entries)
    excluded_directories = layouts.find_excluded_directories(names) if detect_layouts else {}
    skipped_entries += [SkippedEntry(*entry) for entry in excluded_directories.items()]
    image_names, caption_names = _classify_files(
        (
            name
            for name in names
            if excluded_directories.keys().isdisjoint(layouts.iterate_parents(name))
        ),
        skipped_entries,
        layouts.get_file_exclusion if detect_layouts else _get_format_1_exclusion,
    )
    captions = CaptionIndex(directory, caption_names)
    stems = {normalize_file_name(posixpath.splitext(name)[0]) for name in image_names}
    # The root directory's repeat count would apply to all images equally, so only its caption is
    # used.
    _, root_caption = match_repeats_directory(f"{directory.resolve().name}/") or (1, "")

    def build_example(name: str) -> Example:
        caption, source = captions.find_caption(name)
        repeats, directory_caption = match_repeats_directory(name) or (1, root_caption)
        if not repeats:
            raise InputError("its directory's name asks for 0 repeats")
        if not caption:
            default_stem = normalize_file_name(posixpath.join(posixpath.dirname(name), "default"))
            if detect_layouts and default_stem not in stems:
                caption = captions.find_default_caption(name)
            caption = caption or normalize_caption(directory_caption)
            source = "folder" if caption else None
        return Example(directory / name, name, caption=caption, source=source, repeats=repeats)

    examples = tuple(
        _build_examples(directory, image_names, build_example, skipped=skipped_entries)
    )
    skipped_entries += [SkippedEntry(*entry) for entry in captions.get_unused().items()]
    return Dataset(directory, examples, tuple(sorted(skipped_entries)))


def _read_subset(directory: Path, subset: Subset, metadata_path: Path | None) -> Dataset:
    """Read one subset. As in kohya, subdirectories and `10_name` prefixes are ignored."""
    skipped_entries: list[SkippedEntry] = []
    extension = subset.caption_extension.lower().removeprefix(".")
    suffixes = (f".{extension}",) if extension else SIDECAR_SUFFIXES
    names = _list_files(directory, skipped_entries, recursive=False)
    image_names, caption_names = _classify_files(names, skipped_entries, caption_suffixes=suffixes)
    captions = CaptionIndex(directory, caption_names, suffixes)
    if metadata_path:
        by_stem = {posixpath.splitext(name)[0]: name for name in image_names}
        rows = [(by_stem.get(key, key), text) for key, text in read_metadata_file(metadata_path)]
        captions.add_rows(metadata_path.name, rows)
        listed_names = {normalize_file_name(name) for name, _ in rows}
        reason = f"not listed in {metadata_path.name}"
        skipped_entries += [
            SkippedEntry(name, reason)
            for name in image_names
            if normalize_file_name(name) not in listed_names
        ]
        image_names = [name for name in image_names if normalize_file_name(name) in listed_names]

    def build_example(name: str) -> Example:
        caption, source = captions.find_caption(name)
        text = subset.format_caption(caption or normalize_caption(subset.class_tokens) or "")
        source = source or ("folder" if text else None)
        return Example(
            directory / name, name, caption=text or None, source=source, repeats=subset.num_repeats
        )

    examples = tuple(
        _build_examples(directory, image_names, build_example, skipped=skipped_entries)
    )
    skipped_entries += [SkippedEntry(*entry) for entry in captions.get_unused().items()]
    return Dataset(directory, examples, tuple(skipped_entries))


class _ConfigReader:
    """Reads the subsets of a kohya config into one dataset, rooted at the config's directory."""

    def __init__(self, config: KohyaConfig) -> None:
        self._config = config
        self._root = Path(os.path.abspath(config.path.parent))  # noqa: PTH100
        self._prefixes: dict[Path, str] = {}
        self._used_files = {self._root / config.path.name}
        self._notes = [f"reading {config.path}"]

    def _resolve_path(self, key: str, value: str) -> Path:
        path, is_relocated = self._config.resolve_path(key, value)
        if is_relocated:
            self._notes.append(f"{key} {value} does not exist; reading {path} in its place")
        return path

    def _get_prefix(self, directory: Path) -> str:
        """Return the name prefix for the images in `directory`.

        A directory outside the root contributes only its basename, because names appear in shared
        files.
        """
        if directory not in self._prefixes:
            if directory.is_relative_to(self._root):
                prefix = "".join(f"{part}/" for part in directory.relative_to(self._root).parts)
            else:
                is_home = directory == Path.home() or not directory.name
                candidates = iter_numbered_paths(Path("images" if is_home else directory.name))
                prefix = next(
                    f"{name}/"
                    for name in candidates
                    if f"{name}/" not in self._prefixes.values()
                    and not (self._root / name).exists()
                )
            self._prefixes[directory] = prefix
        return self._prefixes[directory]

    def _list_other_entries(self) -> Iterator[SkippedEntry]:
        """Yield the entries of the subsets' ancestor directories that belong to no subset."""
        nested_directories = [path for path in self._prefixes if path.is_relative_to(self._root)]
        ancestors = {path for directory in nested_directories for path in directory.parents} | {
            self._root
        }
        for directory in sorted(ancestors - self._prefixes.keys()):
            if directory.is_relative_to(self._root):
                for path in directory.glob("[!.]*"):
                    if path not in ancestors:
                        name = path.relative_to(self._root).as_posix()
                        yield SkippedEntry(f"{name}/" if path.is_dir() else name, NOT_IN_CONFIG)

    def read_dataset(self) -> Dataset:
        examples: dict[Path, Example] = {}
        skipped_subsets: list[SkippedEntry] = []
        skipped_entries = set[SkippedEntry]()
        seen = set[tuple[int, Path, Path | None]]()
        for dataset_index, subset in self._config.subsets:
            if subset.is_reg or not subset.num_repeats:
                skipped_subsets.append(self._skip_subset(subset))
                continue
            metadata_path = None
            if subset.metadata_file:
                metadata_path = self._resolve_path("metadata_file", subset.metadata_file)
                self._used_files.add(metadata_path)
            directory = self._resolve_path("image_dir", subset.image_dir)
            prefix = self._get_prefix(directory)
            if (dataset_index, directory, metadata_path) in seen:
                reason = "listed again in the same [[datasets]], where only the first counts"
                skipped_subsets.append(SkippedEntry(prefix or "./", reason))
                continue
            seen.add((dataset_index, directory, metadata_path))
            subset_dataset = _read_subset(directory, subset, metadata_path)
            skipped_entries |= {
                entry._replace(name=prefix + entry.name) for entry in subset_dataset.skipped
            }
            for example in subset_dataset.examples:
                initial_example = example._replace(name=prefix + example.name, repeats=0)
                examples[example.path] = _merge_examples(
                    examples.get(example.path, initial_example), example
                )
            if len(examples) + len(skipped_entries) > MAX_FILES:
                raise InputError(f"{self._config.path} is past the limit of {MAX_FILES:,} files")
        skipped_entries |= set(self._list_other_entries())
        used_names = {
            *(
                name
                for prefix in self._prefixes.values()
                for name in layouts.iterate_parents(prefix)
            ),
            *(example.name for example in examples.values()),
            *(Path(os.path.relpath(path, self._root)).as_posix() for path in self._used_files),
        }
        entries = sorted(
            {
                *skipped_subsets,
                *(entry for entry in skipped_entries if entry.name not in used_names),
            }
        )
        return Dataset(
            self._config.path.parent,
            tuple(examples.values()),
            tuple(entries),
            config=self._config,
            notes=tuple(self._notes),
        )

    def _skip_subset(self, subset: Subset) -> SkippedEntry:
        """Return the entry that reports a skipped `subset`, whose directory need not exist."""
        value = subset.image_dir
        try:
            name = self._get_prefix(self._config.resolve_path("image_dir", value)[0])
        except InputError:
            name = f"{PureWindowsPath(value).name}/"
        reason = layouts.REGULARIZATION_REASON if subset.is_reg else "num_repeats is 0"
        return SkippedEntry(name or "./", reason)


def _merge_examples(first: Example, second: Example) -> Example:
    """Merge an image that is in two subsets: sum the repeats and keep the first caption."""
    return first._replace(
        caption=first.caption or second.caption,
        source=first.source or second.source,
        repeats=first.repeats + second.repeats,
    )


def read_dataset(source: Path, detect_layouts: bool = True) -> Dataset:
    """Read a directory tree or a kohya dataset config. The result has at least one image.

    Without `detect_layouts`, configs and other trainers' conventions are ignored. That is how a
    training run of format 1 selected its images, and it must resume with the same ones.
    """
    source = parse_path(source)
    config_path = None
    if source.suffix.lower() == ".toml" and not source.is_dir():
        config_path = source
    elif detect_layouts:
        config_path = find_config(source)
    if config_path:
        dataset = _ConfigReader(read_config(config_path)).read_dataset()
    else:
        dataset = _read_directory(source, detect_layouts)
    if not dataset.examples:
        skipped_images = tuple(
            entry for entry in dataset.skipped if entry.is_image or entry.name.endswith("/")
        )
        cause = (
            format_skipped_entries(skipped_images)[0]
            if skipped_images
            else "give a directory of JPEG, PNG or WebP files"
        )
        raise InputError(f"{source} has no usable images; {cause}")
    return replace(dataset, source=source)
