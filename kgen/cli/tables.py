"""What `kgen list` shows."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kgen.errors import KgenError
from kgen.models.catalog import AUXILIARY_SOURCES, DEPTH_MODELS, MODELS, SAMPLERS
from kgen.models.checkpoints.checkpoint import (
    find_model,
    find_source,
    get_disk_bytes,
    get_model_disk_bytes,
)
from kgen.models.checkpoints.hub import find_local_component
from kgen.models.checkpoints.hub_download import find_cached_file
from kgen.recipes.cameras import PRESETS
from kgen.recipes.config import load_config
from kgen.recipes.examples import load_examples
from kgen.recipes.prompts.styles import load_styles

type Rows = list[dict[str, str]]

# The last of the files that `find_model` reads.
_LAST_CONFIG_FILE = "scheduler/scheduler_config.json"


def _format_disk_usage(size: int | None) -> str:
    if size is None:
        return "not here"
    return f"{size / 1e9:.1f} GB here" if size >= 1e9 else f"{size / 1e6:.0f} MB here"


def _describe_alias(name: str, raw_value: str) -> dict[str, str]:
    """Describe a config alias. A hub repository is looked up only in the local cache."""
    size = None
    with suppress(KgenError):
        source = find_source(
            raw_value, {name: spec.source for name, spec in MODELS.items()}, "model"
        )
        if isinstance(source.location, Path) or find_cached_file(source, _LAST_CONFIG_FILE):
            size = get_model_disk_bytes(find_model(name))
    return {
        "name": name,
        "kind": "yours",
        "family": "",
        "download": "",
        "disk": _format_disk_usage(size),
        "about": raw_value,
    }


def _list_models() -> Rows:
    rows = [
        {
            "name": name,
            "kind": str(spec.default_size),
            "family": "stock" if spec.pipeline else "native",
            "download": spec.download_size,
            "disk": _format_disk_usage(get_model_disk_bytes(spec)),
            "about": f"{spec.description} ({spec.license})",
        }
        for name, spec in MODELS.items()
    ]
    rows += [
        _describe_alias(name, alias.model or name) for name, alias in load_config().models.items()
    ]
    return rows + [
        {
            "name": name,
            "kind": "depth" if name in DEPTH_MODELS else "helper",
            "family": "",
            "download": "",
            "disk": _format_disk_usage(get_disk_bytes(find_local_component(source))),
            "about": source.location,
        }
        for name, source in (DEPTH_MODELS | AUXILIARY_SOURCES).items()
        if isinstance(source.location, str)
    ]


TABLES: dict[str, Callable[[], Rows]] = {
    "models": _list_models,
    "styles": lambda: [
        {"name": name, "prompt": style.prompt} for name, style in load_styles().items()
    ],
    "cameras": lambda: [
        {"name": name, "speeds": ", ".join(f"{axis}: {speed}" for axis, speed in move.items())}
        for name, move in PRESETS.items()
    ],
    "samplers": lambda: [
        {"name": name, "about": sampler.description} for name, sampler in SAMPLERS.items()
    ],
    "examples": lambda: [
        {"name": name, "about": text.splitlines()[0].lstrip("# ")}
        for name, text in load_examples().items()
    ],
}
