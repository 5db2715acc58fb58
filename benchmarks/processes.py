"""Measure the wall time, CPU time and peak memory of subprocesses."""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

KGEN_COMMAND = [sys.executable, "-m", "kgen"]


class ProcessMeasurement(NamedTuple):
    seconds: float
    peak_gb: float  # Peak RSS, including memory-mapped files.
    stdout: str
    cpu_seconds: float


def read_clock() -> float:
    """Return CPU time when running on one CPU thread, and wall time otherwise, in seconds.

    CPU time is nearly unaffected by other load on the machine.
    """
    import torch

    is_single_threaded = torch.get_num_threads() == 1 and not torch.cuda.is_available()
    return time.process_time() if is_single_threaded else time.perf_counter()


class MeasuredProcess(subprocess.Popen[str]):
    """A command run by a small wrapper process, since a child inherits its parent's peak RSS."""

    def __init__(self, *command: object, stdin: int | None = None, cwd: Path | None = None) -> None:
        self._command = command
        (self._report_fd, write_fd) = os.pipe()
        argv = list(map(str, (sys.executable, "-I", __file__, write_fd, *command)))
        super().__init__(
            argv, stdin=stdin, stdout=subprocess.PIPE, text=True, cwd=cwd, pass_fds=[write_fd]
        )
        os.close(write_fd)

    def wait_for_measurement(self) -> ProcessMeasurement:
        with os.fdopen(self._report_fd) as report:
            stdout, _ = self.communicate()
            if self.returncode:
                raise SystemExit(f"failed: {' '.join(map(str, self._command))}")
            return ProcessMeasurement(stdout=stdout, **json.load(report))


def measure_command(*command: object, directory: Path | None = None) -> ProcessMeasurement:
    return MeasuredProcess(*command, cwd=directory).wait_for_measurement()


def _run_and_report(report_fd: str, *command: str) -> int:
    start_time = time.perf_counter()
    exit_code = subprocess.call(command)
    seconds = time.perf_counter() - start_time
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    measurements = {
        "seconds": seconds,
        "peak_gb": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
    }
    os.write(int(report_fd), json.dumps(measurements).encode())
    return exit_code


if __name__ == "__main__":
    sys.exit(_run_and_report(*sys.argv[1:]))
