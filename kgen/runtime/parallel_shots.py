"""Render independent shots of a storyboard on several executors at once."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from kgen.runtime.executor import Executor
from kgen.runtime.parallel_executor import POLL_SECONDS


def render_in_parallel(
    indices: Sequence[int],
    executors: Sequence[Executor],
    render_shot: Callable[[int, Executor], None],
    cancelled: threading.Event,
) -> None:
    """Call `render_shot` for each index on a thread per executor, and raise the first error.

    `cancelled` is set after an error or an interrupt, and `render_shot` must then raise soon.
    """
    pending_indices, lock = deque(indices), threading.Lock()

    def serve_shots(executor: Executor) -> None:
        while pending_indices and not cancelled.is_set():
            if not executor.is_ready():
                cancelled.wait(POLL_SECONDS)
                continue
            with lock:
                if not pending_indices:
                    return
                index = pending_indices.popleft()
            render_shot(index, executor)

    with ThreadPoolExecutor(len(executors)) as threads:
        try:
            futures = [threads.submit(serve_shots, executor) for executor in executors]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        except BaseException:
            cancelled.set()
            raise
