"""The machine's GPUs and free memory, found without importing torch."""

import os
import platform
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from kgen.errors import InputError
from kgen.models.memory_plan import HEADROOM_BYTES, DeviceInfo
from kgen.recipes.runtime import RuntimeConfig

# RAM that offloading leaves to the system, ffmpeg and the page cache.
HOST_RESERVE_BYTES = 4_000_000_000
CUDA_CONTEXT_BYTES = 500_000_000
_CGROUP_LIMIT_FILES = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_NVIDIA_SMI_FIELDS = "index,uuid,name,memory.total,memory.free,compute_cap,driver_version"


class GpuInfo(NamedTuple):
    name: str
    total_bytes: int
    free_bytes: int
    capability: float
    driver: str


def get_host_budget() -> int:
    """Return the bytes of RAM that weights may occupy now, within a container's limit too."""
    free_bytes = psutil.virtual_memory().available
    for path in _CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):  # No limit is written as "max".
            limit_bytes = int(Path(path).read_bytes())
            free_bytes = min(free_bytes, limit_bytes - psutil.Process().memory_info().rss)
    return free_bytes - HOST_RESERVE_BYTES


def list_gpus() -> list[GpuInfo]:
    """Return the NVIDIA GPUs that CUDA_VISIBLE_DEVICES selects, in its order."""
    command = "nvidia-smi", f"--query-gpu={_NVIDIA_SMI_FIELDS}", "--format=csv,noheader,nounits"
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = {}
    for line in output.stdout.splitlines():
        with suppress(ValueError):  # A GPU that shares the system's memory reports "[N/A]".
            index, uuid, name, total_mib, free_mib, capability, driver = line.split(", ")
            gpus[index, uuid] = GpuInfo(
                name, int(total_mib) << 20, int(free_mib) << 20, float(capability), driver
            )
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(gpus.values())
    return [
        gpu
        for selector in filter(None, map(str.strip, visible_devices.split(",")))
        for (index, uuid), gpu in gpus.items()
        if selector == index or uuid.startswith(selector)
    ]


def _has_unlisted_gpu() -> bool:
    """Return whether there is an AMD GPU, or an NVIDIA one whose memory nvidia-smi omits."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(Path(path).exists() for path in ("/dev/kfd", "/dev/nvidia0"))


def _has_cpu_bf16() -> bool:
    with suppress(OSError):
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


def describe_capacity(
    runtime_config: RuntimeConfig, device_type: str, has_bf16: bool, total_bytes: int
) -> DeviceInfo:
    """Describe a device with `total_bytes` as a job would find it if nothing else were running."""
    hint = "use a --device with more memory"
    if runtime_config.max_memory and runtime_config.max_memory < total_bytes:
        total_bytes, hint = runtime_config.max_memory, "raise --max-memory"
    host_bytes = get_host_budget() if device_type == "cuda" else 0
    return DeviceInfo(device_type, has_bf16, total_bytes - HEADROOM_BYTES, hint, host_bytes)


def probe_device(runtime_config: RuntimeConfig) -> DeviceInfo | None:
    """Describe the device that a job would get, or return None if only torch could tell."""
    device_type, _, index = runtime_config.device.partition(":")
    gpus = list_gpus() if device_type in ("auto", "cuda") else []
    if device_type in ("auto", "cuda") and not gpus and _has_unlisted_gpu():
        return None
    has_mps = sys.platform == "darwin" and platform.machine() == "arm64"
    if device_type == "auto":
        device_type = "cuda" if gpus else "mps" if has_mps else "cpu"
    if int(index or 0) >= {"cuda": len(gpus), "mps": has_mps, "cpu": 1}[device_type]:
        raise InputError(f"there is no device {runtime_config.device} here; use --device auto")
    runtime_config.check_device_type(device_type)
    if device_type == "cuda":
        gpu = gpus[int(index or 0)]
        has_bf16, total_bytes = gpu.capability >= 8, gpu.total_bytes - CUDA_CONTEXT_BYTES
    else:
        has_bf16 = device_type == "mps" or _has_cpu_bf16()
        total_bytes = psutil.virtual_memory().total
    return describe_capacity(runtime_config, device_type, has_bf16, total_bytes)
