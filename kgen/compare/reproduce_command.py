"""Formatting of the shell command that reproduces a job's result."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from kgen.compare.grid import build_batch_row
from kgen.recipes.annotations import PathMapper, map_paths
from kgen.recipes.importers.webui import parse_parameters
from kgen.recipes.jobs import Job, PromptJob
from kgen.recipes.runtime import RuntimeConfig


def _format_flags(key: str, value: Any) -> list[str]:
    flag = key.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return [argument for item in value for argument in (f"--{flag}", item)]
    return [f"--{flag}", ",".join(map(str, value)) if isinstance(value, list) else str(value)]


def get_runtime_flags(runtime_config: RuntimeConfig) -> list[str]:
    """Return the flags, such as `--precision`, that affect a result but are not job fields."""
    values = runtime_config.model_dump(mode="json", exclude_defaults=True, exclude={"cache"})
    if "max_memory" in values:
        values["max_memory"] = f"{values['max_memory']}B"
    return [argument for pair in values.items() for argument in _format_flags(*pair)]


def format_batch_command(row: dict[str, Any], runtime_flags: Sequence[str]) -> str:
    batch_command = shlex.join(["kgen", "batch", "-", *runtime_flags])
    return f"printf '%s\\n' {shlex.quote(json.dumps(row, ensure_ascii=False))} | {batch_command}"


def format_reproduce_command(
    job: Job, rename_input: PathMapper, runtime_flags: Sequence[str] = ()
) -> str:
    """Return the command that reproduces `job` when run in the directory of its input files.

    A job that flags cannot express is piped to `kgen batch` as a JSON row.
    """
    row = map_paths(type(job), build_batch_row(job), rename_input)
    if not isinstance(job, PromptJob) or job.prompt.startswith("-") or parse_parameters(job.prompt):
        return format_batch_command(row, runtime_flags)
    fields = type(job).model_fields
    file_keys = [
        key for key in row if key == "image" or (key != "prompt" and fields[key].is_required())
    ]
    positional_arguments = [row.pop(key) for key in dict.fromkeys(["task", *file_keys, "prompt"])]
    job_flags = [argument for pair in row.items() for argument in _format_flags(*pair)]
    return shlex.join(["kgen", *positional_arguments, *job_flags, *runtime_flags])
