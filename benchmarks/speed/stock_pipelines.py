"""Time a stock diffusers pipeline through kgen against the same pipeline called directly."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.cases import run_cases
from benchmarks.checkpoints.random_stock_models import write_stock_model
from benchmarks.quality.stock_parity import PROMPT, load_stock_pipeline
from kgen.api import make
from kgen.core.environment import configure_libraries

SIDE_PIXELS, STEPS = 256, 20


def _measure_medians(
    runs: dict[str, Callable[[], object]], clock: Callable[[], float], repeat_count: int
) -> list[float]:
    """Interleave the runs, and discard the first of each."""
    durations: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeat_count + 1):
        for name, run in runs.items():
            start = clock()
            run()
            durations[name].append(clock() - start)
    medians = {name: statistics.median(values[1:]) for name, values in durations.items()}
    print(", ".join(f"{name} {seconds:.3f} s" for name, seconds in medians.items()))
    return list(medians.values())


def time_warm_job(directory: Path) -> None:
    """Compare CPU time from the prompt to a saved PNG, with the model loaded."""
    configure_libraries()
    model, output = write_stock_model(directory / "model", "Flux"), directory / "image.png"
    pipeline = load_stock_pipeline("Flux", model)
    runs: dict[str, Callable[[], object]] = {
        "kgen": lambda: make(
            prompt=PROMPT, model=str(model), size=f"{SIDE_PIXELS}x{SIDE_PIXELS}", steps=STEPS,
            seed=1, device="cpu", output=output, force=True,
        ),
        "diffusers": lambda: pipeline(
            PROMPT, width=SIDE_PIXELS, height=SIDE_PIXELS, num_inference_steps=STEPS,
            generator=torch.Generator().manual_seed(1),
        ).images[0].save(directory / "stock.png"),
    }  # fmt: skip
    kgen_seconds, stock_seconds = _measure_medians(runs, time.process_time, repeat_count=7)
    print(f"kgen costs {kgen_seconds / stock_seconds - 1:+.1%}")


def time_one_more_command(directory: Path) -> None:
    """Compare the wall-clock time of a command that finds a worker with `diffusers-cli run`."""
    model = str(write_stock_model(directory / "model", "QwenImage"))
    arguments = {"prompt": PROMPT, "width": 64, "height": 64, "num_inference_steps": 4}
    kgen = [sys.executable, "-m", "kgen"]
    commands = {
        "kgen": [
            *kgen, "txt2img", PROMPT, "-m", model, "--size", "64x64", "--steps", "4",
            "--keep-warm", "2m",
        ],
        "diffusers-cli": [
            str(Path(sys.executable).with_name("diffusers-cli")), "run", model, "--dtype", "fp32",
            "--pipeline-kwargs", json.dumps(arguments), "--output", "stock.png",
        ],
    }  # fmt: skip

    def create_run(command: list[str]) -> Callable[[], object]:
        return lambda: subprocess.run(command, cwd=directory, check=True, capture_output=True)

    try:
        runs = {name: create_run(command) for name, command in commands.items()}
        kgen_seconds, stock_seconds = _measure_medians(runs, time.perf_counter, repeat_count=3)
    finally:
        subprocess.run([*kgen, "worker", "stop"], capture_output=True)
    print(f"kgen is {stock_seconds / kgen_seconds:.1f} times as fast")


if __name__ == "__main__":
    run_cases(__doc__, {"warm": time_warm_job, "command": time_one_more_command})
