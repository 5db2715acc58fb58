"""A bounded queue of writes, which run in order on one thread beside inference."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

MAX_PENDING_WRITES = 8
MAX_PENDING_BYTES = 128 << 20  # One write is accepted whatever its size.


class BackgroundWriter:
    """Ctrl-C cannot interrupt a write. After a write fails, the later ones are skipped."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[tuple[Future[None], int]] = deque()
        self._has_failed = False

    def submit(self, write: Callable[[], None], byte_count: int = 0) -> None:
        """Queue `write`, which holds `byte_count` bytes of memory, waiting if the queue is full.

        Raise the exception of an earlier write that has failed.
        """
        while self._pending and (
            self._pending[0][0].done()
            or len(self._pending) >= MAX_PENDING_WRITES
            or byte_count + sum(size for _, size in self._pending) > MAX_PENDING_BYTES
        ):
            self._wait_for_oldest()
        self._pending.append((self._thread.submit(self._run_write, write), byte_count))

    def is_idle(self) -> bool:
        return all(future.done() for future, _ in self._pending)

    def flush(self) -> None:
        """Wait for the queued writes, and raise the exception of one that has failed."""
        while self._pending:
            self._wait_for_oldest()

    def close(self) -> None:
        """Flush, and accept no more writes."""
        self._thread.shutdown()
        self.flush()

    def _wait_for_oldest(self) -> None:
        # A failed write stays in the queue, so that each later call raises its exception too.
        self._pending[0][0].result()
        self._pending.popleft()

    def _run_write(self, write: Callable[[], None]) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        write()
        self._has_failed = False
