"""Builds a job from a command's options and runs it."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from kgen.cli.display import Display
from kgen.cli.options import OptionGroup, OutputOptions, RuntimeOptions, merge_option_groups
from kgen.errors import InputError
from kgen.recipes.config import get_setting, get_setting_location, is_safe_by_default
from kgen.recipes.fields import Duration
from kgen.recipes.importers.batch_file import format_unused_keys, parse_pasted_row
from kgen.recipes.importers.key_aliases import UNUSED_KEY
from kgen.recipes.loras import ensure_sequence
from kgen.recipes.merge import format_flag_location
from kgen.recipes.runtime import resolve_runtime_config
from kgen.recipes.yaml_loader import STANDARD_STREAM, read_text, validate_as
from kgen.runtime.executor import Executor
from kgen.runtime.runner import RunOptions, run_job
from kgen.storage.paths import OutputTarget
from kgen.tasks.events import EventCallback, Note
from kgen.tasks.registry import TASKS, parse_job


def prepare_run(
    output_options: OutputOptions, runtime_options: RuntimeOptions, persistent: bool = False
) -> tuple[RunOptions, Executor, Display]:
    output = OutputTarget(
        output_options.output, output_options.force, not output_options.no_metadata
    )
    writes_to_stdout = output.to_stdout and not output_options.dry_run
    if writes_to_stdout and output_options.json:
        raise InputError("--json and -o - both need standard output; choose one")
    if writes_to_stdout and sys.__stdout__ is None:
        raise InputError("-o - needs standard output, which is closed")
    settings = runtime_options.get_set_values()
    safe = output_options.safe or is_safe_by_default()
    options = RunOptions(
        output,
        safe,
        output_options.dry_run,
        batch_size=settings.pop("batch_size", 1),
        profile=settings.pop("profile", False),
    )
    keep_warm = settings.pop("keep_warm", None) or get_setting("keep_warm")
    if keep_warm is not None:
        location = "--keep-warm" if runtime_options.keep_warm else get_setting_location("keep_warm")
        keep_warm = validate_as(Duration, keep_warm, lambda _: location)
    executor = Executor(
        resolve_runtime_config(settings, format_flag_location), keep_warm, persistent
    )
    display = Display(
        output_options.quiet, output_options.json, output_options.dry_run, not writes_to_stdout
    )
    return options, executor, display


def _parse_pasted_job(flags: dict[str, Any], on_event: EventCallback) -> dict[str, Any]:
    """Return the job keys in a prompt that holds another tool's generation parameters."""
    job_class = TASKS[flags["task"]].job_class
    keys = set(filter(job_class.has_field, job_class.model_fields))
    if job_class.has_field("size"):
        keys |= {"width", "height"}
    overrides = {key: flags[key] for key in flags.keys() & {"image"}}
    values = parse_pasted_row(flags["prompt"], frozenset(keys), overrides) or {}
    if unused_settings := values.pop(UNUSED_KEY, None):
        on_event(Note(format_unused_keys(unused_settings)))
    return {key: value for key, value in values.items() if key not in overrides}


def run_prompt_task(
    task: str,
    image: Path | None,
    prompt: str | None,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
    *groups: OptionGroup,
    **run_options: Any,
) -> None:
    """Run a task that takes a prompt. `run_options` overrides fields of `RunOptions`."""
    options, executor, display = prepare_run(output_options, runtime_options)
    flags = merge_option_groups(groups) | {"task": task}
    if prompt is not None:
        flags["prompt"] = prompt
    if image:
        flags["image"] = image
    if prompt == "-":
        if any(STANDARD_STREAM in ensure_sequence(value) for value in flags.values()):
            raise InputError("only one of the prompt and an image can come from standard input")
        flags["prompt"] = read_text(STANDARD_STREAM).strip()
    with display:
        values = _parse_pasted_job(flags, display) if prompt and not flags.get("literal") else {}
        if "prompt" in values:
            flags["prompt"] = values["prompt"]
        job = parse_job(
            values, Path(), flags, lambda key_path: ": ".join(map(str, ("PROMPT", *key_path[:1])))
        )
        run_job(job, replace(options, **run_options), executor, display)
