"""The user's config file: defaults and model aliases. Flags, recipes and variables override it.

Field names are public keys. They also name the `KGEN_*` variables, and enter identity digests.
"""

import os
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import Field

from kgen.core.signatures import FileSignature, get_file_signature
from kgen.core.types import normalize_name, parse_path
from kgen.recipes.fields import MAX_GUIDANCE_SCALE, FrozenModel, Steps
from kgen.recipes.importers.sampler_aliases import SamplerName
from kgen.recipes.yaml_loader import YamlDocument, validate_as

ClipSkip = Annotated[int, Field(ge=1, le=12)]
Spacing = Literal["leading", "trailing"]


class ModelAlias(FrozenModel):
    # Any value of --model. By default it is the alias's own name.
    model: str | None = None
    steps: Steps | None = None
    guidance: Annotated[float, Field(ge=0, le=MAX_GUIDANCE_SCALE)] | None = None
    sampler: SamplerName | None = None
    spacing: Spacing | None = None
    clip_skip: ClipSkip | None = None
    side: Annotated[int, Field(ge=64, le=4096)] | None = None
    prediction: Literal["epsilon", "v"] | None = None


class Config(FrozenModel):
    model: str | None = None
    device: str | None = None
    precision: str | None = None
    max_memory: str | None = None
    keep_warm: str | None = None
    cache_size: str | None = None
    safe: bool = False
    lora_dir: str | None = None
    embedding_dir: str | None = None
    wildcard_dir: str | None = None
    models: dict[str, ModelAlias] = Field(default_factory=dict)


def get_config_path() -> Path:
    override = os.environ.get("KGEN_CONFIG")
    return Path(override) if override else platformdirs.user_config_path("kgen") / "config.yaml"


def _resolve_path(directory: Path, raw_value: str) -> str:
    """Resolve `raw_value` against `directory` if that path exists, or else return it as a name."""
    path = directory / parse_path(raw_value)
    return str(path.absolute()) if path.exists() else raw_value


@lru_cache(maxsize=1)
def _read_config(path: Path, _signature: FileSignature | None) -> Config:
    document = YamlDocument(path, allow_empty=True)
    parsed_config: Config = validate_as(Config, document.values, document.format_location)
    models = {
        normalize_name(name): alias.model_copy(
            update={"model": _resolve_path(path.parent, alias.model or name)}
        )
        for name, alias in parsed_config.models.items()
    }
    paths = {
        key: _resolve_path(path.parent, raw_value)
        for key in ("model", "lora_dir", "embedding_dir", "wildcard_dir")
        if (raw_value := getattr(parsed_config, key)) and normalize_name(raw_value) not in models
    }
    return parsed_config.model_copy(update=paths | {"models": models})


def load_config() -> Config:
    path = get_config_path()
    if path.exists():
        return _read_config(path, get_file_signature(path))
    return (
        _read_config(path, None)
        if os.environ.get("KGEN_CONFIG")
        else Config.model_construct(models={})
    )


def get_setting(key: str) -> Any:
    """Return the variable `KGEN_<KEY>` if it is set, or else the config file's value."""
    return os.environ.get(f"KGEN_{key.upper()}") or getattr(load_config(), key)


def get_setting_location(key: str) -> str:
    variable = f"KGEN_{key.upper()}"
    return variable if os.environ.get(variable) else f"{get_config_path()}: {key}"


def is_safe_by_default() -> bool:
    return validate_as(bool, get_setting("safe"), lambda _: get_setting_location("safe"))
