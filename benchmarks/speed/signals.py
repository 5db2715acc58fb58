"""Send signals at random times during startup. Linux only.

    python -m benchmarks.speed.signals [COUNT]

The times range from kgen's installation of its signal handlers to its first image. Before that,
only the interpreter is running. They are measured in CPU time, so their distribution does not
depend on the machine's load.
"""

import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.processes import KGEN_COMMAND

JOB_COMMAND = [
    *KGEN_COMMAND,
    "txt2img",
    "a lake",
    "-m",
    "mini",
    "--steps",
    "2",
    "--size",
    "64x64",
    "-q",
]
JOB_COMMAND += ["--keep-warm", "0"]
EXPECTED_EXIT = 130, "kgen: interrupted\n"


class ExitResult(NamedTuple):
    exit_code: int
    stderr: str
    seconds: float  # Time from the signal to the process's exit.


def _handles_signals(pid: int) -> bool:
    signal_mask = re.findall(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[0]
    return bool(int(signal_mask, 16) >> (signal.SIGTERM - 1) & 1)


def interrupt_job(
    signal_number: signal.Signals, delay_seconds: float, directory: Path
) -> ExitResult:
    command = [*JOB_COMMAND, "--count", "9999", "-o", f"{directory}/"]
    with subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        # Under nohup or a shell's &, kgen would inherit SIG_IGN and correctly keep running.
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not _handles_signals(process.pid):
            time.sleep(0.0005)
        get_cpu_times = psutil.Process(process.pid).cpu_times
        while process.poll() is None and sum(get_cpu_times()[:2]) < delay_seconds:
            time.sleep(0.005)
        process.send_signal(signal_number)
        signal_time = time.perf_counter()
        stderr = process.communicate()[1]
    return ExitResult(process.returncode, stderr, time.perf_counter() - signal_time)


def main(count: int = 200) -> None:
    subprocess.run([*JOB_COMMAND, "-o", "-"], stdout=subprocess.DEVNULL, check=True)
    startup_seconds = sum(os.times()[2:4])
    rng = random.Random(0)
    results = []
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(count):
            signal_number = rng.choice([signal.SIGINT, signal.SIGTERM])
            delay_seconds = rng.uniform(0, startup_seconds)
            results.append(result := interrupt_job(signal_number, delay_seconds, Path(directory)))
            if result[:2] != EXPECTED_EXIT:
                print(f"{signal_number.name} at {delay_seconds:.2f} s: {result}", flush=True)
    clean_exit_count = sum(result[:2] == EXPECTED_EXIT for result in results)
    print(
        f"{clean_exit_count} of {count} signals in the first {startup_seconds:.1f} s ended with "
        "130 and one line"
    )
    exit_latencies = sorted(result.seconds for result in results)
    print(
        f"it took {exit_latencies[count // 2]:.2f} s to exit, "
        f"and {exit_latencies[-1]:.2f} s at most"
    )
    sys.exit(clean_exit_count != count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
