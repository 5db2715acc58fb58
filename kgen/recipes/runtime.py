"""The runtime configuration: device, precision, memory and cache. Does not import torch.

These settings are not part of a job. The field names are keywords of `kgen.api.make`.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import BeforeValidator, ByteSize, Field

from kgen.core.disk_cache import DiskCache
from kgen.core.types import normalize_name
from kgen.errors import InputError, Location
from kgen.recipes.config import get_setting, get_setting_location
from kgen.recipes.fields import FrozenModel
from kgen.recipes.yaml_loader import validate_as

DEFAULT_CACHE_SIZE = "5GB"

Offload = Literal["auto", "none", "host", "disk"]


def _parse_device(raw_value: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", normalize_name(raw_value)):
        raise InputError(f"{raw_value!r} should be auto, cpu, mps, cuda or cuda:N")
    return normalize_name(raw_value)


def _require_unit(raw_value: Any) -> Any:
    if isinstance(raw_value, str) and not re.search(r"[a-zA-Z]", raw_value):
        raise InputError(f"{raw_value!r} needs a unit, as in 10GB")
    return raw_value


def get_cache_directory() -> Path:
    return Path(os.environ.get("KGEN_CACHE") or platformdirs.user_cache_path("kgen")).absolute()


def read_cache_size() -> int:
    """Return the cache's size limit in bytes, from KGEN_CACHE_SIZE or the config file."""
    raw_value, origin = (
        get_setting("cache_size") or DEFAULT_CACHE_SIZE,
        get_setting_location("cache_size"),
    )
    limit: int = validate_as(ByteSize, raw_value, lambda _: origin)
    if limit and not raw_value.strip()[-1].isalpha():
        raise InputError(f"{origin}: {raw_value!r} needs a unit, as in 10GB")
    return int(limit)


class RuntimeConfig(FrozenModel):
    device: Annotated[str, BeforeValidator(_parse_device)] = "auto"
    precision: Literal["auto", "fp32", "fp16", "bf16"] = "auto"
    max_memory: Annotated[ByteSize, BeforeValidator(_require_unit), Field(gt=0)] | None = None
    quantize: Literal["none", "int8", "fp8"] | None = None  # None leaves it to `--fast`.
    offload: Offload = "auto"
    compile: bool = False
    cuda_graphs: bool = True
    cache: Path = Field(default_factory=get_cache_directory)
    cache_size: int = Field(default_factory=read_cache_size)  # in bytes

    def check_device_type(self, device_type: str) -> None:
        """Raise if a setting is impossible on the device that `device` resolved to."""
        if self.offload == "host" and device_type != "cuda":
            raise InputError(
                f"--offload host needs an NVIDIA GPU, as {device_type} already computes in RAM; "
                "use --offload disk"
            )
        if self.quantize == "fp8" and device_type == "mps":
            raise InputError("Apple's GPUs have no fp8; use --quantize int8")


def resolve_runtime_config(
    overrides: dict[str, Any], format_location: Callable[[Location], str]
) -> RuntimeConfig:
    """Build the configuration from `overrides`, the environment and the config file."""
    defaults = {
        key: value for key in ("device", "precision", "max_memory") if (value := get_setting(key))
    }
    return validate_as(
        RuntimeConfig,
        defaults | overrides,
        lambda location: (
            format_location(location)
            if location[0] in overrides
            else get_setting_location(str(location[0]))
        ),
    )


_active_config: ContextVar[RuntimeConfig | None] = ContextVar("active_config", default=None)


@contextmanager
def use_cache_settings(runtime_config: RuntimeConfig) -> Iterator[None]:
    """Make `get_cache` use the settings of `runtime_config`, as a worker must for each client."""
    token = _active_config.set(runtime_config)
    try:
        yield
    finally:
        _active_config.reset(token)


def get_cache(directory: Path | None = None) -> DiskCache:
    if runtime_config := _active_config.get():
        return DiskCache(directory or runtime_config.cache, runtime_config.cache_size)
    return DiskCache(directory or get_cache_directory(), read_cache_size())
