"""Attributes wall-clock time to the stages of a job, for `--profile`.

A nested stage pauses the outer one, so no time is counted twice. Only the thread that runs the job
is measured: background work counts as the time that this thread waits for it.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, get_args

# These are the keys of `timings` in `--json`.
Stage = Literal[
    "import", "download", "load", "prompt_encoding", "denoising", "vae", "depth", "saving"
]
STAGES: tuple[Stage, ...] = get_args(Stage)

_thread_state = threading.local()


class StageTimer:
    def __init__(self) -> None:
        # Waits for the device's queued kernels, so that they count toward their own stage.
        self.synchronize: Callable[[], None] = lambda: None
        self._seconds: dict[Stage, float] = dict.fromkeys(STAGES, 0.0)
        self._stage: Stage | None = None
        self._switch_time = time.perf_counter()
        self._lock = threading.Lock()  # A sink may report results from another thread.

    def _record_elapsed_time(self) -> None:
        now = time.perf_counter()
        if self._stage:
            self._seconds[self._stage] += now - self._switch_time
        self._switch_time = now

    def switch_stage(self, stage: Stage | None) -> Stage | None:
        """Attribute the time from now on to `stage`, and return the previous stage."""
        with self._lock:
            self._record_elapsed_time()
            previous_stage, self._stage = self._stage, stage
            return previous_stage

    def add_seconds(self, seconds: Mapping[Stage, float]) -> None:
        """Add the times that another process measured."""
        with self._lock:
            for stage, duration in seconds.items():
                self._seconds[stage] += duration

    def pop_seconds(self) -> dict[Stage, float]:
        """Return each stage's time since the previous call."""
        with self._lock:
            self._record_elapsed_time()
            seconds, self._seconds = self._seconds, dict.fromkeys(STAGES, 0.0)
            return seconds


def get_active_timer() -> StageTimer | None:
    return getattr(_thread_state, "timer", None)


@contextmanager
def activate_timer() -> Iterator[StageTimer]:
    """Measure this thread's stages with a new timer."""
    previous_timer, _thread_state.timer = get_active_timer(), StageTimer()
    try:
        yield _thread_state.timer
    finally:
        _thread_state.timer = previous_timer


@contextmanager
def measure_stage(stage: Stage) -> Iterator[None]:
    """Attribute a block, or a decorated function, to `stage`. Without a timer this does nothing.

    With one it synchronizes the device, which is illegal during CUDA graph capture. For a
    generator, use `measure_iteration`.
    """
    if (timer := get_active_timer()) is None:
        yield
        return
    timer.synchronize()
    outer_stage = timer.switch_stage(stage)
    try:
        yield
        timer.synchronize()
    finally:
        timer.switch_stage(outer_stage)


def measure_iteration[T](stage: Stage, items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, and attribute the time spent producing them to `stage`."""
    iterator = iter(items)
    while True:
        with measure_stage(stage):
            try:
                item = next(iterator)
            except StopIteration:
                return
        yield item
