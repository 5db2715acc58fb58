"""Finds the tasks: each is the `TASK` of a module in this package."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, get_args

from kgen.recipes.jobs import ImageJob
from kgen.tasks.base import Task


@cache
def _list_module_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]


def _extends_task(task: Task[Any], base: Task[Any]) -> bool:
    """Return whether `task` replaces `base`, as a subclass for the same jobs."""
    return task is not base and isinstance(task, type(base)) and task.job_class is base.job_class


@cache
def _import_tasks(*module_names: str) -> dict[str, Task[Any]]:
    modules = (importlib.import_module(f"{__package__}.{name}") for name in module_names)
    tasks = [task for module in modules if (task := getattr(module, "TASK", None))]
    return {
        name: task
        for task in tasks
        for name in get_args(task.job_class.model_fields["task"].annotation)
        if not any(_extends_task(other_task, task) for other_task in tasks)
    }


class TaskRegistry(Mapping[str, Task[Any]]):
    """The tasks by name. Looking up an image task imports only the module of the same name."""

    def __getitem__(self, name: str) -> Task[Any]:
        task = _import_tasks(name).get(name) if name in _list_module_names() else None
        if task and issubclass(task.job_class, ImageJob):
            return task
        return _import_tasks(*_list_module_names())[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_import_tasks(*_list_module_names()))

    def __len__(self) -> int:
        return len(_import_tasks(*_list_module_names()))
