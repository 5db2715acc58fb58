"""Interleave the runs of warm worker processes, so that machine speed drift affects all alike."""

import subprocess
import sys
from collections.abc import Callable

import psutil

from benchmarks.processes import MeasuredProcess, read_clock

REPLY_PREFIX = "seconds:"  # This prefix distinguishes replies from library output.


def serve_timed_runs(run: Callable[[int], object]) -> None:
    """Call `run(0)` as a warmup, then time one more call for each line on stdin."""
    run(0)
    print(REPLY_PREFIX, 0, flush=True)
    for run_index, _ in enumerate(sys.stdin, 1):
        start_time = read_clock()
        run(run_index)
        print(REPLY_PREFIX, read_clock() - start_time, flush=True)


class BenchmarkWorker:
    """Client for a subprocess that calls `serve_timed_runs`."""

    def __init__(self, *command: object) -> None:
        self._process = MeasuredProcess(*command, stdin=subprocess.PIPE)
        self._read_reply()

    def _read_reply(self) -> float:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(REPLY_PREFIX):
                return float(line.removeprefix(REPLY_PREFIX))
        raise SystemExit(f"failed: {self._process.args!r}")

    def time_run(self) -> float:
        print(file=self._process.stdin, flush=True)
        return self._read_reply()

    def has_memory_for_second_worker(self) -> bool:
        """Return whether two workers with this one's RSS fit in 90% of system memory."""
        resident_bytes = psutil.Process(self._process.pid).children()[0].memory_info().rss
        return 2 * resident_bytes < 0.9 * psutil.virtual_memory().total

    def shut_down(self) -> float:
        """Stop the worker and return its peak memory in GB."""
        return self._process.wait_for_measurement().peak_gb
