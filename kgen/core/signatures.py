"""The file signature: detects that a file changed without reading it."""

from pathlib import Path
from typing import NamedTuple


class FileSignature(NamedTuple):
    """Excludes the path, so it survives renaming a parent directory."""

    inode: int
    mtime_ns: int
    ctime_ns: int  # copying tools restore mtime, but cannot set ctime
    size: int


def get_file_signature(path: Path) -> FileSignature:
    """Follow symlinks, and raise OSError as `Path.stat` does."""
    stat = path.stat()
    return FileSignature(stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size)


def find_file_signature(path: Path) -> FileSignature | None:
    """Return None if `path` is missing or inaccessible."""
    try:
        return get_file_signature(path)
    except OSError:
        return None
