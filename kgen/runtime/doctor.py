"""The report of `kgen doctor`. It goes into bug reports, so it holds no path or user name."""

import getpass
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from kgen import __version__
from kgen.core.types import Size
from kgen.errors import KgenError
from kgen.media.video_writer import build_ffmpeg_command
from kgen.models.catalog import ModelSpec
from kgen.models.hardware import list_gpus, probe_device
from kgen.models.job_memory import (
    Workload,
    describe_download,
    describe_placement,
    format_gigabytes,
    get_public_name,
    plan_memory,
)
from kgen.recipes.runtime import RuntimeConfig

FAILURE_PREFIX = "FAILED"
_LIBRARIES = "torch", "diffusers", "transformers", "torchao", "triton", "av", "ray"
# From the start of a word that has a path separator to the next quote, or else to the line's end.
_PATH_PATTERN = re.compile(r"""[^\s'"(]*[/\\][^'"\n]*""")

type Finding = tuple[str, str]  # A name and its value.


def redact_text(text: str) -> str:
    """Reduce an error message to its first line, without paths and the user's name."""
    text = _PATH_PATTERN.sub("[path]", text.strip().partition("\n")[0])
    with suppress(OSError):
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "[user]", text)
    return text[:300]


def _describe_versions() -> Iterator[Finding]:
    yield "kgen", __version__
    yield "python", platform.python_version()
    yield "system", f"{platform.system()} {platform.machine()}"
    for library in _LIBRARIES:
        try:
            yield library, version(library)
        except PackageNotFoundError:
            yield library, "not installed"


def _describe_ffmpeg() -> Iterator[Finding]:
    command = [build_ffmpeg_command()[0], "-version"]
    output = subprocess.run(command, capture_output=True, check=True, text=True, errors="replace")
    yield "ffmpeg", redact_text(output.stdout.split()[2])


def _get_free_disk_bytes(path: Path) -> int:
    return shutil.disk_usage(next(filter(Path.exists, (path, *path.parents)))).free


def _describe_hardware(runtime_config: RuntimeConfig) -> Iterator[Finding]:
    from huggingface_hub.constants import HF_HUB_CACHE

    memory = psutil.virtual_memory()
    yield "cpu", f"{psutil.cpu_count(logical=False)} cores"
    yield "ram", f"{format_gigabytes(memory.available)} free of {format_gigabytes(memory.total)}"
    for index, gpu in enumerate(list_gpus()):
        vram = f"{format_gigabytes(gpu.free_bytes)} free of {format_gigabytes(gpu.total_bytes)}"
        yield f"gpu {index}", f"{gpu.name}, {vram}, sm_{gpu.capability * 10:.0f}"
        yield f"gpu {index} driver", gpu.driver
    for name, path in {
        "models": Path(HF_HUB_CACHE).absolute(),
        "the cache": runtime_config.cache,
        "this directory": Path.cwd(),
    }.items():
        yield f"disk for {name}", f"{format_gigabytes(_get_free_disk_bytes(path))} free"


def _describe_torch_device(runtime_config: RuntimeConfig) -> Iterator[Finding]:
    import torch

    from kgen.models.devices import get_device_fallback_warning, select_device

    yield "torch's CUDA", torch.version.cuda or "none"
    device = select_device(runtime_config.device)
    warning = get_device_fallback_warning(device, is_large_model=False)
    is_unexpected = warning and runtime_config.device == "auto"
    yield "device", f"{FAILURE_PREFIX}: {warning}" if is_unexpected else str(device)


def _describe_model(
    model: ModelSpec, size: Size | None, runtime_config: RuntimeConfig
) -> Iterator[Finding]:
    size = size or model.default_size
    yield "model", f"{get_public_name(model)} at {size}"
    yield "download", describe_download(model) or "none, it is on disk"
    if device := probe_device(runtime_config):
        frame_count = model.video_spec.frame_count if model.video_spec else 1
        plan = plan_memory(model, Workload(size, frame_count), device, runtime_config)
        yield "memory budget", format_gigabytes(device.budget_bytes)
        for component, placement in plan.placements.items():
            yield component, describe_placement(placement, device.type)
        if plan.activation_bytes:
            yield "activations", format_gigabytes(plan.activation_bytes)


def _describe_self_test(runtime_config: RuntimeConfig) -> Iterator[Finding]:
    from kgen.runtime.self_test import run_self_test

    with tempfile.TemporaryDirectory() as cache_directory:
        for name, outcome in run_self_test(runtime_config, Path(cache_directory)):
            yield f"test {name}", redact_text(outcome)


def diagnose_installation(
    runtime_config: RuntimeConfig, model: ModelSpec | None, size: Size | None, self_test: bool
) -> Iterator[Finding]:
    """Yield every finding. A section that fails yields its error, and the next one still runs."""
    sections: dict[str, Callable[[], Iterator[Finding]]] = {
        "versions": _describe_versions,
        "ffmpeg": _describe_ffmpeg,
        "hardware": lambda: _describe_hardware(runtime_config),
        "device": lambda: _describe_torch_device(runtime_config),
    }
    if model:
        sections["memory plan"] = lambda: _describe_model(model, size, runtime_config)
    if self_test:
        sections["test"] = lambda: _describe_self_test(runtime_config)
    for name, describe_section in sections.items():
        try:
            yield from describe_section()
        except Exception as error:  # A broken installation can raise anything.
            kind = "" if isinstance(error, KgenError) else f"{type(error).__name__}: "
            yield name, f"{FAILURE_PREFIX}: {kind}{redact_text(str(error))}"
