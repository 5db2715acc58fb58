"""The tasks by name. A module in this package registers one by defining `TASK`."""

from pathlib import Path
from typing import Any

from kgen.core.types import resolve_choice
from kgen.errors import InputError
from kgen.recipes.jobs import Job
from kgen.recipes.merge import LocationFormatter, merge_job
from kgen.recipes.yaml_loader import create_located_error
from kgen.tasks.discovery import TaskRegistry

TASKS = TaskRegistry()
DEFAULT_TASK = "txt2img"
ROW_KEYS: frozenset[str]  # The keys that a batch row may have.


def __getattr__(name: str) -> frozenset[str]:
    """Compute ROW_KEYS on first use, since that imports every task."""
    if name != "ROW_KEYS":
        raise AttributeError(name)
    return frozenset({"output", "sources", "recipe", "width", "height"}).union(
        *(task.job_class.model_fields for task in TASKS.values())
    )


def parse_job(
    values: dict[str, Any],
    directory: Path,
    flags: dict[str, Any],
    format_location: LocationFormatter,
) -> Job:
    """Validate a row as a job of the task that it names. `flags` override `values`."""
    default_task = "animate" if values.keys() & {"recipe", "scenes"} else DEFAULT_TASK
    try:
        name = resolve_choice(
            str(flags.get("task") or values.get("task", default_task)), TASKS, "task"
        )
    except InputError as error:
        raise create_located_error(format_location(()), error) from None
    return merge_job(
        TASKS[name].job_class,
        values | {"task": name},
        directory,
        flags=flags,
        format_location=format_location,
    )
