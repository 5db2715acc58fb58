"""Selects and orders the frame files of a directory, by file name alone. No torch."""

import re
from collections import defaultdict
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from kgen.errors import InputError
from kgen.media.images import IMAGE_SUFFIXES, get_natural_sort_key

_INTEGER = re.compile(r"[0-9]+")
_DECIMAL = re.compile(r"[0-9]+(?:\.[0-9]+)?")
# 1.10 beside 1.9 is a second counter, since a fraction of variable width has no trailing zero.
_DOTTED_COUNTER = re.compile(r"[0-9]\.[0-9]+0(?![0-9])")
# Files that Deforum, renderers and --sheet write beside the frames.
_AUXILIARY = re.compile(r"(?<![a-z])(depth|mask|normal|(contact)?sheet)(map)?s?(?![a-z])")
_FIRST_KGEN_FRAME = "frame_000000.png"


class FrameListing(NamedTuple):
    frames: list[Path]  # in playback order
    notes: list[str]


class _FrameFile(NamedTuple):
    numbers: tuple[Decimal, ...]  # in the stem, from left to right
    path: Path


def _describe_files(paths: list[Path]) -> str:
    if len(paths) <= 3:
        return ", ".join(path.name for path in paths)
    return f"{paths[0].name} to {paths[-1].name} ({len(paths)} files)"


def _describe_sequences(sequences: list[list[_FrameFile]]) -> str:
    descriptions = [_describe_files([file.path for file in files]) for files in sequences[:4]]
    if len(sequences) > 4:
        descriptions.append(f"{len(sequences) - 4} more")
    return "; ".join(descriptions)


def _group_by_template(paths: list[Path]) -> list[list[_FrameFile]]:
    """Group the files whose stems differ only in their numbers, each group in numeric order."""
    is_dotted_counter = any(_DOTTED_COUNTER.search(path.stem) for path in paths) and all(
        re.search(r"[0-9]\.[0-9]", path.stem) for path in paths if _INTEGER.search(path.stem)
    )
    number = _INTEGER if is_dotted_counter else _DECIMAL
    groups = defaultdict[tuple[str, ...], list[_FrameFile]](list)
    for path in paths:
        numbers = tuple(map(Decimal, number.findall(path.stem)))
        groups[tuple(number.split(path.stem.casefold()))].append(_FrameFile(numbers, path))
    return [sorted(files) for files in groups.values()]


def _split_duplicates(files: list[_FrameFile]) -> list[list[_FrameFile]]:
    """Split a group that has a frame number twice, as in 1.png with 1.jpg or 001.png."""
    sequences = defaultdict[int, list[_FrameFile]](list)
    previous, occurrence = None, 0
    for file in files:
        occurrence = occurrence + 1 if file.numbers == previous else 0
        sequences[occurrence].append(file)
        previous = file.numbers
    return list(sequences.values())


def _split_at_restarts(files: list[_FrameFile]) -> list[list[_FrameFile]]:
    """Split where the last number restarts, as from take1_9.png to take2_0.png."""
    runs = [[files[0]]]
    for file in files[1:]:
        if len(runs[-1]) > 1 and file.numbers[-1] == files[0].numbers[-1]:
            runs.append([])
        runs[-1].append(file)
    return runs


def _prepend_unnumbered(sequence: list[_FrameFile], paths: list[Path]) -> None:
    """Insert a.png before a-2.png or a (2).png, as kgen and file managers number a series."""
    second = sequence[0].path
    first = second.with_name(re.sub(r"(-2| 2| \(2\))$", "", second.stem) + second.suffix)
    if first != second and first in paths:
        sequence.insert(0, _FrameFile((*sequence[0].numbers[:-1], Decimal(1)), first))


def _has_leading_counter(paths: list[Path]) -> bool:
    """Return whether each name starts with a unique integer, as in 00012-SEED-PROMPT.png."""
    matches = [re.match(r"[0-9]+(?=[-_ ])", path.stem) for path in paths]
    return len({int(match[0]) for match in matches if match}) == len(paths)


def _select_sequence(directory: Path, paths: list[Path]) -> FrameListing:
    if _has_leading_counter(paths):
        return FrameListing(paths, [])
    sequences = [
        sequence
        for files in _group_by_template(paths)
        if len(files) > 1 or files[0].path.name == _FIRST_KGEN_FRAME
        for sequence in _split_duplicates(files)
    ]
    for sequence in sequences:
        _prepend_unnumbered(sequence, paths)
    if 2 * sum(map(len, sequences)) < len(paths):
        return FrameListing(paths, [])  # arbitrary names, which have only their sort order
    if len(sequences) > 1:
        raise InputError(
            f"{directory} holds {len(sequences)} frame sequences "
            f"({_describe_sequences(sequences)}); move the one to read into its own directory"
        )
    notes = []
    if len(runs := _split_at_restarts(sequences[0])) > 1:
        notes.append(f"{directory} is read as consecutive sequences: {_describe_sequences(runs)}")
    return FrameListing([file.path for file in sequences[0]], notes)


def scan_frame_directory(directory: Path) -> FrameListing:
    """Raise InputError if `directory` holds several sequences and none is the evident one."""
    images = [
        path
        for path in directory.iterdir()
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
    ]
    images.sort(key=lambda path: (get_natural_sort_key(path.name), path.name))
    primary = [path for path in images if not _AUXILIARY.search(path.stem.casefold())]
    # A directory of depth maps or masks is a video too.
    has_primary_frames = 3 * len(primary) >= len(images) or len(primary) > 2
    if _has_leading_counter(images) or not has_primary_frames:
        primary = images
    frames, notes = _select_sequence(directory, primary)
    selected_paths = set(frames)
    if skipped_paths := [path for path in images if path not in selected_paths]:
        notes.append(
            f"the frames of {directory} are {_describe_files(frames)}; "
            f"skipped: {_describe_files(skipped_paths)}"
        )
    return FrameListing(frames, notes)


def is_unfinished(directory: Path) -> bool:
    """Return whether a resume checkpoint marks the frames in `directory` as unfinished."""
    if directory.resolve().suffix == ".resume":  # A video file's checkpoint directory.
        return (directory / "state.json").is_file()
    if not (checkpoint := directory / ".resume").is_dir():
        return False
    # The checkpoint directory outlives a finished render if a user has put files into it.
    names = [path.name for path in checkpoint.iterdir()]
    return not names or any(n in ("state.json", "lock") or n.startswith(".kgen") for n in names)


def list_frame_files(directory: Path) -> list[Path]:
    """Return the files of `directory` that are read as frames, in playback order."""
    return scan_frame_directory(directory).frames
