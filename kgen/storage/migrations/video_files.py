"""Recognizes the frames and resume state that 0.3.0 and 0.4.0 wrote, which have no manifest."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kgen.core.hashing import compute_sha256
from kgen.core.ownership import OwnedDirectory
from kgen.errors import InputError
from kgen.media.images import open_image
from kgen.storage.resume import (
    AUDIO_FILE,
    STATE_FILE,
    get_checkpoint_name,
    get_frame_path,
    read_state,
)
from kgen.storage.video_paths import LEGACY_LOCK, VideoPaths


def _has_frame_encoding(path: Path) -> bool:
    """Whether a PNG has IDAT directly after IHDR, with zlib level 1, as `encode_frame` writes."""
    with suppress(OSError), path.open("rb") as file:
        header = file.read(43)
        return header.startswith(b"\x89PNG") and header[37:] == b"IDAT\x78\x01"
    return False


def _has_video_metadata(path: Path) -> bool:
    with suppress(InputError), open_image(path) as image:
        return "kgen" in image.info and "parameters" not in image.info
    return False


def _hash_frames(directory: Path) -> dict[Path, str]:
    paths = (get_frame_path(directory, index) for index in itertools.count())
    frames = filter(_has_frame_encoding, itertools.takewhile(Path.is_file, paths))
    return {path: compute_sha256(path) for path in frames}


def _hash_state_files(directory: Path) -> Iterator[tuple[Path, str]]:
    if (lock := directory / LEGACY_LOCK).is_file() and not lock.stat().st_size:
        yield lock, compute_sha256(lock)
    with suppress(InputError, OSError):
        if state := read_state(directory):
            yield directory / STATE_FILE, compute_sha256(directory / STATE_FILE)
            checkpoint_path = directory / get_checkpoint_name(
                state["frame"] + 1, state.get("step", 0)
            )
            yield checkpoint_path, state.get("checksum") or compute_sha256(checkpoint_path)
            for name, digest in state.get("sounds", {}).items():
                yield directory / Path(name).name, digest
            if state.get("sounds"):
                yield directory / AUDIO_FILE, compute_sha256(directory / AUDIO_FILE)


def adopt_video_files(
    files: VideoPaths, state_files: OwnedDirectory, frame_files: OwnedDirectory
) -> None:
    is_unfinished = files.is_unfinished()
    has_state_manifest = bool(state_files.list_files())
    if not frame_files.list_files() and (
        is_unfinished or (files.is_directory and _has_video_metadata(get_frame_path(files.path, 0)))
    ):
        frame_files.adopt_files(_hash_frames(frame_files.root))
    if is_unfinished and not has_state_manifest:
        state_files.adopt_files(dict(_hash_state_files(files.resume_directory)))
