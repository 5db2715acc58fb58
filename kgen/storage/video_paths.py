"""The paths that a video is written to, which are checked before any work."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kgen.core.atomic import iter_numbered_paths
from kgen.core.ownership import MANIFEST_NAME
from kgen.errors import InputError
from kgen.media.video_writer import FORMATS
from kgen.storage.paths import OutputTarget, check_writable
from kgen.storage.resume import FRAME_PATTERN, STATE_FILE, may_replace

LEGACY_LOCK = "lock"  # 0.4.0's lock file, inside the resume directory


@dataclass(frozen=True)
class VideoPaths:
    path: Path  # The video file, or the directory of frames.
    is_directory: bool = False
    replace: bool = False  # Whether the finished video may replace an existing file.
    default_name: Path | None = None  # set if `path` is the first free numbering of this name

    @property
    def partial(self) -> Path:
        """The video while it is being written, which an interruption leaves in place."""
        return self.path.with_suffix(f".partial{self.path.suffix}")

    @property
    def resume_directory(self) -> Path:
        return (
            self.path / ".resume"
            if self.is_directory
            else self.path.with_name(f"{self.path.name}.resume")
        )

    @property
    def lock(self) -> Path:
        name = ".resume" if self.is_directory else f".{self.path.name}"
        return self.resume_directory.with_name(f"{name}.lock")

    def list_outputs(self) -> list[Path]:
        """Return the frames, or the video and the partial video, that exist."""
        if self.is_directory:
            return sorted(self.path.glob(FRAME_PATTERN))
        return list(filter(os.path.lexists, (self.path, self.partial)))

    def list_existing(self) -> list[Path]:
        return [*filter(os.path.lexists, [self.resume_directory]), *self.list_outputs()]

    def is_unfinished(self) -> bool:
        """False if the resume directory is missing, or remains only for a user's files."""
        if any(
            os.path.lexists(self.resume_directory / name) for name in (MANIFEST_NAME, STATE_FILE)
        ):
            return True
        try:
            return all(
                path.name == LEGACY_LOCK or path.match(".kgen-*") or path.match(FRAME_PATTERN)
                for path in self.resume_directory.iterdir()
            )
        except OSError:
            return False


def list_default_names(base_path: Path) -> Iterator[VideoPaths]:
    """Yield the numberings of `first` that no file uses."""
    candidates = (
        VideoPaths(path, default_name=base_path) for path in iter_numbered_paths(base_path)
    )
    return (files for files in candidates if not files.list_existing())


def _find_latest_default(base_path: Path) -> VideoPaths | None:
    """Return the highest existing of `a.mp4`, `a-2.mp4` and so on, preferring unfinished ones."""
    name = re.compile(
        rf"{re.escape(base_path.stem)}(-(\d+))?(\.partial)?\{base_path.suffix}(\.resume)?"
    )
    matches = filter(None, (name.fullmatch(path.name) for path in Path().iterdir()))
    numbers = {
        VideoPaths(base_path.with_stem(base_path.stem + (match[1] or ""))): int(match[2] or 1)
        for match in matches
    }
    return max(numbers, key=lambda files: (files.is_unfinished(), numbers[files]), default=None)


def get_default_suffix(codec: str | None, requires_alpha: bool = False) -> str:
    return ".mov" if codec else ".webm" if requires_alpha else ".mp4"


def resolve_video_paths(
    output: OutputTarget, stem: str, resume: bool, *, codec: str | None, default_suffix: str
) -> VideoPaths | None:
    """Return the output paths, or None for stdout. Without `-o`, the name comes from `stem`."""
    explicit_path = output.get_file_path(FORMATS)
    if codec and output.target and not (explicit_path and explicit_path.suffix.lower() == ".mov"):
        raise InputError("ProRes goes in a .mov; name one with -o, or leave out the codec")
    if output.to_stdout:
        if resume:
            raise InputError("a video sent to -o - cannot be resumed; render it to a file")
        return None
    if output.target is None:
        # A default name must not look like a flag, or contain control characters.
        stem = re.sub(r"^-+|[\x00-\x1f\x7f-\x9f]", "", stem) or "film"
        base_path = Path(stem + default_suffix)
        files = (resume and _find_latest_default(base_path)) or next(list_default_names(base_path))
        if files.default_name:  # `lock_workspace` moves on if another process takes the name
            check_writable(files.path.parent)
            return files
    else:
        files = VideoPaths(explicit_path or output.path, is_directory=explicit_path is None)
    check_writable(files.path if files.is_directory else files.path.parent)
    return check_video_files(files, output, resume)


def check_video_files(files: VideoPaths, output: OutputTarget, resume: bool) -> VideoPaths:
    """Raise InputError if an existing file blocks the render; return `files` with `replace` set."""
    is_unfinished, outputs = files.is_unfinished(), files.list_outputs()
    if os.path.lexists(files.resume_directory) and not files.resume_directory.is_dir():
        raise InputError(
            f"{files.resume_directory} exists and is not a directory; move it, or change -o"
        )
    if is_unfinished and not resume and not output.force:
        raise InputError(
            f"{files.path} is unfinished; continue with --resume, or start again with --force"
        )
    if resume and not is_unfinished and outputs:
        raise InputError(f"{files.path} has no unfinished render to resume; leave out --resume")
    if output.target is None:
        return files
    was_forced = (
        resume and not files.is_directory and may_replace(files.resume_directory, files.path)
    )
    if not is_unfinished:
        for path in outputs:
            output.check_available(path)
    elif not (files.is_directory or was_forced):
        output.check_available(files.path)
    return replace(files, replace=output.force or was_forced)
