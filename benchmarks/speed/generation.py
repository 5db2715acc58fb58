"""Compare the median generation times of kgen and its baselines on the same checkpoint."""

import importlib.util
import json
import os
import sys
import time
from pathlib import Path

import torch

from benchmarks.baselines.precision import get_kgen_dtype
from benchmarks.cases import run_cases
from benchmarks.checkpoints import random_models
from benchmarks.checkpoints.full_size_models import get_full_size_model
from benchmarks.interleaving import BenchmarkWorker
from benchmarks.processes import KGEN_COMMAND, measure_command
from benchmarks.quality.temporal_stability import PROMPTS
from benchmarks.speed import animation
from benchmarks.speed.flop_bound import estimate_min_seconds
from benchmarks.speed.timing_report import HAS_GPU, print_timings
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.checkpoints.digests import hash_path

# Path of a Python interpreter that has optimum-intel installed.
OPENVINO_PYTHON = os.environ.get("OPENVINO_PYTHON", "")
TOOLS = ["stock", "kgen", "kgen-fast"]
# Runs its first argument as a script. diffusers would import torchao, which only kgen installs.
WITHOUT_TORCHAO = (
    "import runpy, sys; sys.modules['torchao'] = None; del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)
DIFFUSERS_CLI = [
    sys.executable,
    "-c",
    WITHOUT_TORCHAO,
    str(Path(sys.executable).with_name("diffusers-cli")),
    "run",
]
MINI_COMMAND = [*KGEN_COMMAND, "txt2img", "-m", "mini", "-q"]


def _get_script_command(module_name: str) -> list[str]:
    """Return the command that runs `module_name` as a script.

    `python -m` would import the `benchmarks` package, which imports kgen and configures the
    libraries. That would change the baseline's cold-start time.
    """
    spec = importlib.util.find_spec(module_name)
    assert spec and spec.origin
    return [sys.executable, "-P", "-c", WITHOUT_TORCHAO, spec.origin]


def compare_warm_runs(
    label: str,
    tools: list[str],
    workload: str,
    model: Path,
    resolution: int,
    steps: int,
    run_count: int,
) -> None:
    """Time each tool against `tools[0]`: interleaved, or sequentially if memory is insufficient."""

    def start_worker(tool: str) -> BenchmarkWorker:
        if tool == "openvino":
            return BenchmarkWorker(
                OPENVINO_PYTHON,
                "-m",
                "benchmarks.baselines.openvino_sdxl",
                model,
                resolution,
                steps,
            )
        module = "benchmarks.speed.worker"
        return BenchmarkWorker(
            sys.executable, "-m", module, workload, tool, model, resolution, steps
        )

    def stop_worker(tool: str, process: BenchmarkWorker) -> None:
        print(f"{'':40}{tool + ', peak':24}{process.shut_down():8.1f} GB", flush=True)

    baseline = start_worker(tools[0])
    sequential_times = (
        []
        if baseline.has_memory_for_second_worker()
        else [baseline.time_run() for _ in range(run_count)]
    )
    if sequential_times:
        stop_worker(tools[0], baseline)
    for tool in tools[1:]:
        worker = start_worker(tool)
        baseline_times = list(sequential_times)
        tool_times = []
        for _ in range(run_count):
            if not sequential_times:
                baseline_times.append(baseline.time_run())
            tool_times.append(worker.time_run())
        print_timings(label, {tools[0]: baseline_times, tool: tool_times})
        stop_worker(tool, worker)
    if not sequential_times:
        stop_worker(tools[0], baseline)


def benchmark_cold_start(directory: Path) -> None:
    dtype_name = str(get_kgen_dtype(BUILT_IN_DIRECTORY)).removeprefix("torch.")
    baseline_command = (
        *_get_script_command("benchmarks.baselines.diffusers_sdxl"),
        BUILT_IN_DIRECTORY,
        dtype_name,
    )
    print_timings(
        "kgen --help",
        {"kgen": [measure_command(*KGEN_COMMAND, "--help").seconds for _ in range(9)]},
    )
    times: dict[str, list[float]] = {"stock": [], "kgen": [], "kgen, prompt cached": []}
    for seed, prompt in enumerate(PROMPTS[:5]):
        times["stock"].append(
            measure_command(*baseline_command, prompt, seed, directory / "a.png").seconds
        )
        for tool in ("kgen", "kgen, prompt cached"):
            times[tool].append(
                measure_command(*MINI_COMMAND, prompt, "-s", seed, directory=directory).seconds
            )
    print_timings("mini, cold, whole process", times)


def benchmark_repeated_commands(directory: Path) -> None:
    prompts = [
        f"{PROMPTS[n % 7]} {('with clouds', 'in the fog', 'with haze')[n % 3]}" for n in range(10)
    ]
    tiny_model = random_models.write_sdxl(directory / "tiny")
    for name, model, resolution, steps in (
        ("tiny SDXL", tiny_model, 64, 4),
        ("mini", BUILT_IN_DIRECTORY, 256, 20),
    ):
        baseline_command = [
            *DIFFUSERS_CLI,
            "-m",
            model,
            "--dtype",
            "float32",
            "-o",
            directory / "a.png",
        ]
        if model == tiny_model:
            baseline_command += ["--variant", "fp16"]
        job = {"width": resolution, "height": resolution, "num_inference_steps": steps}
        baseline_times = [
            measure_command(
                *baseline_command, "--pipeline-kwargs", json.dumps(job | {"prompt": prompt})
            ).seconds
            for prompt in prompts[:3]
        ]
        kgen_command = (
            *KGEN_COMMAND,
            "txt2img",
            "-m",
            model,
            "--size",
            f"{resolution}x{resolution}",
            "--steps",
            steps,
            "--json",
        )
        try:
            runs = [
                measure_command(*kgen_command, p, "-q", "--keep-warm", "1m", directory=directory)
                for p in prompts
            ][1:]
        finally:
            measure_command(*KGEN_COMMAND, "worker", "stop")
        times = {"diffusers-cli run": baseline_times, "kgen": [run.seconds for run in runs]}
        print_timings(f"{name}, one more command", times)
    overheads = [run.seconds - json.loads(run.stdout)["seconds"] for run in runs]
    print_timings("added by a warm command", {"kgen": overheads})


def benchmark_mini(_directory: Path) -> None:
    compare_warm_runs(
        "mini, 256², 20 steps, warm",
        TOOLS,
        workload="image",
        model=BUILT_IN_DIRECTORY,
        resolution=256,
        steps=20,
        run_count=9,
    )


def benchmark_sdxl(_directory: Path) -> None:
    model = get_full_size_model("sdxl")
    resolution, steps = (1024, 30) if HAS_GPU else (256, 20)
    tools = list(TOOLS)
    if HAS_GPU:
        tools.append("kgen-compile")
    if OPENVINO_PYTHON:
        tools.append("openvino")
    # Export the model first, because the export needs all of the memory.
    if OPENVINO_PYTHON:
        measure_command(OPENVINO_PYTHON, "-m", "benchmarks.baselines.openvino_sdxl", model)
    label = f"SDXL, {resolution}², {steps} steps, warm"
    compare_warm_runs(
        label, tools, workload="image", model=model, resolution=resolution, steps=steps, run_count=3
    )
    print_timings(
        label,
        {
            "FLOP lower bound": [
                estimate_min_seconds(model, resolution, steps, get_kgen_dtype(model))
            ]
        },
    )


def benchmark_kandinsky3(directory: Path) -> None:
    model = get_full_size_model("kandinsky")
    resolution = 1024 if HAS_GPU else 512
    compare_warm_runs(
        f"Kandinsky 3, {resolution}², one UNet step",
        TOOLS,
        workload="step",
        model=model,
        resolution=resolution,
        steps=1,
        run_count=3,
    )
    flags = "--size", "256x256", "--steps", 4, "--max-memory", "10GB", "-q"
    run = measure_command(
        *KGEN_COMMAND, "txt2img", "a lake", "-m", model, *flags, directory=directory
    )
    print_timings(
        "Kandinsky 3, 256², 4 steps, cold, 10GB", {"kgen": [run.seconds]}, {"kgen": run.peak_gb}
    )


def benchmark_klein_cold(directory: Path) -> None:
    model = get_full_size_model("klein")
    resolution = 1024 if HAS_GPU else 512
    baseline_command = *_get_script_command("benchmarks.baselines.diffusers_klein"), model
    runs = {"stock": measure_command(*baseline_command, "a lake", resolution, directory / "a.png")}
    kgen_command = (
        *KGEN_COMMAND,
        "txt2img",
        "-m",
        model,
        "--size",
        f"{resolution}x{resolution}",
        "--precision",
        "bf16",
        "-q",
    )
    limits = {"kgen": [], "kgen, 8GiB": ["--max-memory", "8GiB"]}
    for tool, limit in (limits if HAS_GPU else {"kgen, 10GB": ["--max-memory", "10GB"]}).items():
        runs[tool] = measure_command(
            *kgen_command, f"a lake for {tool}", *limit, directory=directory
        )
    print_timings(
        f"klein, {resolution}², cold, whole process",
        {tool: [run.seconds] for tool, run in runs.items()},
        {tool: run.peak_gb for tool, run in runs.items()},
    )


def benchmark_klein_warm(_directory: Path) -> None:
    resolution = 1024 if HAS_GPU else 256
    compare_warm_runs(
        f"klein, {resolution}², warm",
        TOOLS,
        workload="klein",
        model=get_full_size_model("klein"),
        resolution=resolution,
        steps=4,
        run_count=3,
    )


def benchmark_kandinsky6_warm(_directory: Path) -> None:
    label, width = ("default video", 0) if HAS_GPU else ("5×128×80", 128)
    # A default video takes minutes, so the GPU case runs once.
    model = get_full_size_model("kandinsky6")
    run_count = 1 if HAS_GPU else 3
    compare_warm_runs(
        f"Kandinsky 6, {label}, warm",
        TOOLS,
        workload="video",
        model=model,
        resolution=width,
        steps=10,
        run_count=run_count,
    )


def benchmark_kandinsky6_cold(directory: Path) -> None:
    model = get_full_size_model("kandinsky6")
    start_time = time.perf_counter()
    hash_path(model)
    print_timings(
        "Kandinsky 6, directory digest, once", {"kgen": [time.perf_counter() - start_time]}
    )
    kgen_command = (
        *KGEN_COMMAND,
        "txt2vid",
        "a lake",
        "-m",
        model,
        "--precision",
        "bf16",
        "-q",
        "--max-memory",
    )
    if HAS_GPU:
        label = "default video"
        runs = {"kgen, 11.5GiB": measure_command(*kgen_command, "11.5GiB", directory=directory)}
    else:
        size = "128x80"
        frames = 5
        steps = 4
        flags = "--size", size, "--frames", frames, "--steps", steps
        baseline_command = (
            sys.executable,
            "-m",
            "benchmarks.baselines.diffusers_kandinsky6",
            model,
            size,
            frames,
            steps,
        )
        label = f"{frames}×{size}"
        runs = {"stock": measure_command(*baseline_command, "a lake", directory / "a.mp4")}
        runs["kgen, 12GB"] = measure_command(*kgen_command, "12GB", *flags, directory=directory)
    print_timings(
        f"Kandinsky 6, {label}, cold",
        {tool: [run.seconds] for tool, run in runs.items()},
        {tool: run.peak_gb for tool, run in runs.items()},
    )


if __name__ == "__main__":
    print(torch.cuda.get_device_name() if HAS_GPU else f"CPU, {torch.get_num_threads()} threads")
    cases = {
        "start": benchmark_cold_start,
        "loop": benchmark_repeated_commands,
        "mini": benchmark_mini,
        "sdxl": benchmark_sdxl,
        "sdxl_film": animation.benchmark_sdxl,
        "kandinsky": benchmark_kandinsky3,
        "klein": benchmark_klein_cold,
        "klein_warm": benchmark_klein_warm,
        "kandinsky6": benchmark_kandinsky6_cold,
        "clip": benchmark_kandinsky6_warm,
    }
    run_cases(__doc__, cases, quick_cases=("sdxl", "sdxl_film", "clip"))
