"""Print the seconds per 854×480 animation frame outside module forward passes.

This script uses only `kgen.api`, so that it can also time the release that is on PYTHONPATH.
"""

import sys
import tempfile
import time
from pathlib import Path

import cv2
import torch
from torch import nn

from kgen.api import make


def measure_frame_overhead(frame_count: int) -> float:
    """On one CPU thread this is CPU time, including other threads' saving. Else it is wall time."""
    read_total_clock, read_module_clock = (
        (time.process_time, time.thread_time)
        if torch.get_num_threads() == 1
        else (time.perf_counter, time.perf_counter)
    )
    nesting_depth, module_seconds = 0, 0.0

    def track_module_time(step: int) -> None:
        nonlocal nesting_depth, module_seconds
        nesting_depth += step
        is_outermost_call = nesting_depth == (1 if step > 0 else 0)
        if is_outermost_call:
            module_seconds -= step * read_module_clock()

    def time_animation(frame_count: int) -> float:
        scene = {"prompt": "snowy mountains", "camera": "spiral", "seconds": frame_count / 24}
        start_time = read_total_clock()
        with tempfile.TemporaryDirectory() as directory:
            make(
                scenes=[scene],
                model="mini",
                size="854x480",
                steps=6,
                seed=1,
                device="cpu",
                output=Path(directory, "a.mp4"),
            )
        return read_total_clock() - start_time

    time_animation(2)
    with (
        nn.modules.module.register_module_forward_pre_hook(lambda *_: track_module_time(1)),
        nn.modules.module.register_module_forward_hook(lambda *_: track_module_time(-1)),
    ):
        return (time_animation(frame_count) - module_seconds) / frame_count


if __name__ == "__main__":
    cv2.setNumThreads(torch.get_num_threads())
    print(measure_frame_overhead(int(sys.argv[1])))
