"""Inter-process file locks. The operating system releases a lock when its process dies."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kgen.core.atomic import convert_write_errors

NO_TIMEOUT = -1
_POLL_SECONDS = 0.01


@contextmanager
def acquire_file_lock(path: Path, timeout_seconds: float = 0) -> Iterator[bool]:
    """Yield whether the lock was acquired within `seconds`.

    The lock file is empty, and is removed on release. A file with content at `path` is not kgen's:
    it serves as the lock, and is left unchanged.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(path, timeout=timeout_seconds, poll_interval=_POLL_SECONDS)
    with convert_write_errors(path.parent), suppress(Timeout):
        while not lock.is_locked:
            path.absolute().parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # the previous holder removed the directory
                lock.acquire()
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            # Unlink before releasing: filelock retries if the file that it locked has no name.
            with suppress(OSError):
                if not path.stat().st_size:
                    path.unlink()
            lock.release()
