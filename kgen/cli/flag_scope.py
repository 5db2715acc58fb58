"""Which flags apply to a command, and the hint for a flag that it does not have."""

import difflib
from collections.abc import Mapping
from typing import Any

_DASH_HINT = "text that starts with a dash goes last, after --"
# Keys that have an effect only together with another key.
_REQUIRED_KEYS = {
    "control_image": "control",
    "reference_mode": "reference",
    "ip_adapter": "reference",
    "refiner_from": "refiner",
}


def _find_inapplicable_keys(task_name: str) -> set[str]:
    """Return the keys that neither the task's job nor any model that can run it supports."""
    from kgen.models.catalog import MODELS
    from kgen.recipes.jobs import DiffusionJob
    from kgen.tasks.registry import TASKS

    if task_name not in TASKS:
        return set()
    task = TASKS[task_name]
    keys = set() if task.supports_batching else {"batch_size"}
    if not issubclass(task.job_class, DiffusionJob):
        return keys | {"compile"}
    models = list(MODELS.values())
    keys.update(key for model in models for key in model.family.supported_keys)
    if task_name in ("txt2vid", "img2vid"):
        models = [model for model in models if model.video_spec]
    elif task_name == "edit":
        models = [MODELS[task.job_class.model_construct().default_model]]
        keys = keys - {"pipeline_arg"} | {"reference_mode", "ip_adapter"}
    keys.difference_update(key for model in models for key in model.family.supported_keys)
    keys.update(key for key in task.job_class.model_fields if not task.job_class.has_field(key))
    return keys | {key for key, required_key in _REQUIRED_KEYS.items() if required_key in keys}


def list_applicable_parameters(command: Any) -> list[Any]:
    """Return the parameters that help lists. The others are still parsed, for a specific error."""
    has_job_flags = any(parameter.name == "keep_warm" for parameter in command.params)
    inapplicable_keys = _find_inapplicable_keys(command.name) if has_job_flags else set()
    return [
        parameter
        for parameter in command.params
        if not parameter.hidden and parameter.name not in inapplicable_keys
    ]


def _list_flags(command: Any) -> list[str]:
    return [
        flag
        for parameter in list_applicable_parameters(command)
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("-")
    ]


def explain_unknown_flag(
    flag: str, arguments: list[str], command: Any, all_commands: Mapping[str, Any]
) -> str:
    """Return the error message for `flag`, which the parser found in one of `arguments`."""
    from kgen.recipes.importers.key_aliases import normalize_key

    argument = next(
        (text for text in (flag, *arguments) if text in arguments and text.startswith(flag)), flag
    )
    raw_name = argument.partition("=")[0]
    if " " in raw_name or not raw_name.lstrip("-")[:1].isalpha() or "." in raw_name:
        return f"{argument!r} is not a flag; {_DASH_HINT}"
    message = f"{command.name} has no flag {raw_name}"
    flags = _list_flags(command)
    canonical_flag = "--" + normalize_key(raw_name).replace("_", "-")
    if canonical_flag in flags:
        return f"{message}; use {canonical_flag}"
    if other_names := [
        name
        for name, other_command in all_commands.items()
        if {raw_name, canonical_flag}.intersection(_list_flags(other_command))
    ]:
        return f"{message}; it is for {', '.join(other_names)}"
    # The shared dashes would make any two short names similar.
    flags_by_name = {name.lstrip("-"): name for name in flags}
    matches = difflib.get_close_matches(raw_name.lstrip("-"), flags_by_name, n=1, cutoff=0.7)
    if matches:
        return f"{message}; did you mean {flags_by_name[matches[0]]}?"
    is_word = len(raw_name) > 2 and not raw_name.startswith("--")
    return f"{message}; {_DASH_HINT}" if is_word else message
