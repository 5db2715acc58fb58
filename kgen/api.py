"""Run jobs from Python, as the command line does."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from kgen.core.environment import configure_libraries
from kgen.errors import Location
from kgen.recipes.config import is_safe_by_default
from kgen.recipes.fields import BatchSize
from kgen.recipes.runtime import RuntimeConfig, resolve_runtime_config
from kgen.recipes.yaml_loader import validate_as
from kgen.runtime.executor import Executor
from kgen.runtime.runner import RunOptions, run_job
from kgen.storage.fingerprints import SOURCES, check_sources
from kgen.storage.paths import OutputTarget
from kgen.tasks.events import Event, EventCallback, Result
from kgen.tasks.registry import parse_job


def _format_keyword(location: Location) -> str:
    return ".".join(map(str, location))


@lru_cache(maxsize=1)
def _get_executor(runtime_config: RuntimeConfig) -> Executor:
    configure_libraries()
    return Executor(runtime_config, is_persistent=True)


def make(
    *,
    output: str | os.PathLike[str] | None = None,
    force: bool = False,
    metadata: bool = True,
    safe: bool = False,
    profile: bool = False,
    batch_size: int = 1,
    on_event: EventCallback | None = None,
    **keys: Any,
) -> list[dict[str, Any]]:
    """Run one job, and return what `--json` would print for each file.

    `keys` are those of a batch row, plus `device`, `precision` and `max_memory`. Models stay loaded
    between calls. `on_event` receives notes, progress and results, and cancels the job by raising.
    """
    keys = {key: value for key, value in keys.items() if value is not None}
    settings = {key: keys.pop(key) for key in keys.keys() & RuntimeConfig.model_fields}
    sources = keys.pop(SOURCES, None)
    job = parse_job(keys, Path(), flags={}, format_location=_format_keyword)
    executor = _get_executor(resolve_runtime_config(settings, _format_keyword))
    check_sources(job, sources)
    options = RunOptions(
        OutputTarget(os.fspath(output) if output else None, force, metadata),
        safe or is_safe_by_default(),
        batch_size=validate_as(BatchSize, batch_size, lambda _: "batch_size"),
        profile=profile,
        stem=None if "prompt" in keys else Path(keys.get("recipe", "film")).stem,
    )
    results: list[dict[str, Any]] = []

    def handle_event(event: Event) -> None:
        if isinstance(event, Result):
            results.append(event.record)
        if on_event:
            on_event(event)

    run_job(job, options, executor, handle_event)
    return results
