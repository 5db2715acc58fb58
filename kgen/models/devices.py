"""Device selection, supported dtypes and memory budgets."""

import gc
import re
import shutil
import sys
import warnings
from typing import NamedTuple

import psutil
import torch

from kgen.core.allocator import trim_heap
from kgen.errors import InputError, KgenError
from kgen.models.hardware import describe_capacity
from kgen.models.memory_plan import HEADROOM_BYTES, DeviceInfo
from kgen.recipes.runtime import RuntimeConfig


def _get_missing_kernel_error(index: int) -> str:
    """Return an error if torch has no kernels for GPU `index`, or else an empty string.

    A cubin runs on later GPUs of the same major version, and PTX on any later GPU.
    """
    major, minor = torch.cuda.get_device_capability(index)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not builds or any(
        (int(build_major), int(build_minor)) <= (major, minor)
        and (kind == "compute" or int(build_major) == major)
        for kind, build_major, build_minor in builds
    ):
        return ""
    return (
        f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)} "
        f"(sm_{major}{minor}); install a build that has, from pytorch.org"
    )


def _get_cuda_errors() -> list[str]:
    """Return, for each GPU, the reason that it is unusable, or an empty string."""
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        return [f"torch {torch.__version__} is built without CUDA; install one from pytorch.org"]
    with warnings.catch_warnings(action="ignore"):
        # The driver reports its GPUs even if it is too old for torch.
        count = torch.cuda.device_count()
        try:
            if count and not torch.cuda.is_available():
                torch.cuda.init()  # This raises the reason.
            return list(map(_get_missing_kernel_error, range(count)))
        except RuntimeError as error:
            reason = re.split(r"\. |\n", str(error))[0]
    return [f"{reason}; update NVIDIA's driver, or install a torch built for it"] * count


def select_device(name: str) -> torch.device:
    """Resolve `name`. `auto` is the first usable NVIDIA GPU, then Apple's GPU, then the CPU."""
    errors = _get_cuda_errors() if name.startswith(("auto", "cuda")) else []
    if name == "auto":
        if "" in errors:
            return torch.device(f"cuda:{errors.index('')}" if errors[0] else "cuda")
        return torch.device("mps" if torch.mps.is_available() else "cpu")
    device = torch.device(name)
    counts = {"cuda": len(errors), "mps": torch.mps.is_available(), "cpu": 1}
    if (device.index or 0) >= counts[device.type]:
        raise InputError(f"torch finds no device {name} here; use --device auto")
    if errors and (error := errors[device.index or 0]):
        raise InputError(f"{name} cannot be used: {error}")
    return device


def get_device_fallback_warning(device: torch.device, is_large_model: bool) -> str | None:
    """Return a warning if `auto` selected a slower device than a user would expect."""
    if error := next(iter(_get_cuda_errors()), ""):
        return f"using {device}, as a GPU was skipped: {error}"
    if is_large_model and device.type == "cpu":
        return "using the CPU, as torch finds no GPU; a large model takes minutes on it"
    return None


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16 arithmetic. Emulation is slower than fp32."""
    if device.type == "cpu":
        return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return device.type == "mps" or torch.cuda.get_device_capability(device) >= (8, 0)


class MemoryBudget(NamedTuple):
    budget_bytes: int  # For weights and activations.
    hint: str  # Tells the user how to increase the budget.


def get_memory_budget(device: torch.device, limit_bytes: int | None) -> MemoryBudget:
    if device.type == "cuda":
        try:
            free_bytes, used_bytes = torch.cuda.mem_get_info(device)[0], 0
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise KgenError(f"{device} is full or busy ({reason}); try another --device") from None
    else:
        used_bytes = psutil.Process().memory_info().rss
        free_bytes = psutil.virtual_memory().available
    # macOS pages other programs out on demand, and counts far too little as available.
    pages_on_demand = device.type == "mps" or sys.platform == "darwin"
    if limit_bytes and (pages_on_demand or limit_bytes - used_bytes < free_bytes):
        return MemoryBudget(limit_bytes - used_bytes - HEADROOM_BYTES, "raise --max-memory")
    if device.type == "mps":
        free_bytes = torch.mps.recommended_max_memory()
    return MemoryBudget(
        free_bytes - HEADROOM_BYTES,
        "set --max-memory higher" if pages_on_demand else "free some memory",
    )


def describe_idle_device(runtime_config: RuntimeConfig) -> DeviceInfo:
    """Like `probe_device`, but through torch."""
    device = select_device(runtime_config.device)
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
    else:
        total_bytes = psutil.virtual_memory().total
    return describe_capacity(runtime_config, device.type, has_bf16(device), total_bytes)


def empty_device_cache(device: torch.device) -> None:
    gc.collect()
    trim_heap()
    if device.type == "mps":
        torch.mps.empty_cache()
    torch.cuda.empty_cache()
