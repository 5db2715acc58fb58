"""Timing output shared by the speed benchmarks."""

import statistics

import torch

HAS_GPU = torch.cuda.is_available()


def print_timings(
    label: str, times: dict[str, list[float]], peaks_gb: dict[str, float] | None = None
) -> None:
    """Print each tool's median seconds, and its speedup over the first tool in `times`."""
    medians = {tool: statistics.median(seconds) for tool, seconds in times.items()}
    for tool, seconds in medians.items():
        speedup = next(iter(medians.values())) / seconds
        peak = f"{peaks_gb[tool]:6.1f} GB" if peaks_gb else ""
        print(f"{label:40}{tool:24}{seconds:8.2f} s{speedup:6.2f}×{peak}", flush=True)
