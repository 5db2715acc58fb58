"""Run full-size SDXL on a large NVIDIA GPU whose free VRAM is limited to 4, 6, 8 and 12 GiB."""

import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.cases import run_cases
from benchmarks.checkpoints.full_size_models import get_full_size_model
from kgen import api
from kgen.models.devices import empty_device_cache
from kgen.models.loader import ModelManager
from kgen.models.memory_plan import Placement

JOBS: dict[str, dict[str, Any]] = {
    "two 1024² images with 4 steps": {"prompt": "a lake", "steps": 4, "count": 2},
    "six 640² frames": {
        "scenes": [{"prompt": "a lake", "camera": "right", "seconds": 0.25}],
        "depth": "mini",
        "steps": 6,
    },
}


def benchmark_vram_limits(directory: Path) -> None:
    model = get_full_size_model("sdxl")
    load_counts = Counter[str]()
    original_load = ModelManager._load_module

    def count_load(model_manager: ModelManager, component: Any, placement: Placement) -> Any:
        offload_marker = "*" if placement.is_offloaded else ""
        load_counts[component.path.name + offload_marker] += 1
        return original_load(model_manager, component, placement)

    for free_gib in (4, 6, 8, 12):
        for name, job in JOBS.items():
            load_counts.clear()
            empty_device_cache(torch.device("cuda"))
            reserved_bytes = torch.cuda.mem_get_info()[0] - free_gib * 2**30
            reserved_tensor = torch.empty(reserved_bytes, dtype=torch.uint8, device="cuda")
            torch.cuda.reset_peak_memory_stats()
            start_time = time.perf_counter()
            with patch.object(ModelManager, "_load_module", count_load):
                api.make(model=str(model), output=f"{directory}/{free_gib}-{len(name)}/", **job)
            peak_gib = (torch.cuda.max_memory_allocated() - reserved_bytes) / 2**30
            seconds = time.perf_counter() - start_time
            print(
                f"{free_gib} GiB free, {name}: {seconds:.1f} s, peak {peak_gib:.1f} GiB, "
                f"{dict(load_counts)}"
            )
            api._get_executor.cache_clear()
            del reserved_tensor


if __name__ == "__main__":
    run_cases(__doc__, {"vram_limits": benchmark_vram_limits})
