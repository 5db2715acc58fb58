"""Output paths. Nothing is replaced without --force."""

import errno
import os
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kgen.core.types import parse_path
from kgen.errors import InputError, KgenError, ResultPipeClosedError


@contextmanager
def convert_closed_pipe() -> Iterator[None]:
    """Wrap the writes of `-o -`, for which a closed pipe is a failure."""
    try:
        yield
    except BrokenPipeError as error:
        raise ResultPipeClosedError(*error.args) from None


@dataclass(frozen=True)
class OutputTarget:
    """`target` is the value of `-o`: a file, a directory if it ends in a slash, or `-`."""

    target: str | None = None
    force: bool = False
    metadata: bool = True
    is_literal: bool = False  # Whether braces and percent signs in `target` are plain text.
    # Called with each finished file before it is renamed into place.
    before_publish: Callable[[Path], None] = lambda _: None

    @property
    def to_stdout(self) -> bool:
        return self.target == "-"

    @property
    def to_directory(self) -> bool:
        return self.target is not None and self.target.endswith(("/", os.sep))

    @cached_property
    def path(self) -> Path:
        return parse_path(self.target or "")

    def get_file_path(self, suffixes: Collection[str]) -> Path | None:
        """Return the path if `target` names a file, after checking its suffix."""
        if self.to_stdout and sys.stdout.isatty():
            raise InputError("-o - would write bytes to the terminal; pipe it, or name a file")
        if self.target is None or self.to_stdout or self.to_directory:
            return None
        if self.path.is_dir():
            raise InputError(f"{self.target} is a directory; to save into it, write {self.path}/")
        if self.path.suffix.lower() not in suffixes:
            raise InputError(
                f"-o {self.target} should end in {', '.join(suffixes)}, or / for a directory"
            )
        return self.path

    def check_available(self, path: Path) -> None:
        if not self.force and os.path.lexists(path):
            raise InputError(f"{path} exists; add --force to replace it, or choose another name")


def check_writable(directory: Path, flag: str = "-o") -> None:
    """Check without creating `directory`, so that a job that is rejected later leaves nothing."""
    try:
        nearest = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        error_class = KgenError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError
        raise error_class(
            f"cannot write to {directory.absolute()} ({error.strerror}); "
            f"choose another directory with {flag}"
        ) from None


def create_slug(prompt: str) -> str:
    words = "-".join(re.findall(r"[^\W_]+", prompt.casefold()))
    return (words if len(words) <= 40 else words[:41].rsplit("-", 1)[0]) or "picture"


def get_numbered_path(path: Path, index: int, count: int) -> Path:
    """Return `path` itself for one file, or `a-01.png` for the first of twelve."""
    return path.with_stem(f"{path.stem}-{index + 1:0{len(str(count))}}") if count > 1 else path


def get_numbered_paths(path: Path, count: int) -> list[Path]:
    return [get_numbered_path(path, index, count) for index in range(count)]
