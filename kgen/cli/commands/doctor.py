"""The command that checks an installation."""

import json
from typing import Annotated

import typer

from kgen.cli.option_groups import CommandGroup
from kgen.cli.options import (
    AsJson,
    DeviceName,
    OptionalStr,
    PrecisionName,
    create_argument,
    runtime_option,
    task_option,
)
from kgen.cli.text import escape_control_characters

NAME_WIDTH = 24

commands = CommandGroup()


@commands.add
def doctor(
    model: Annotated[
        OptionalStr, create_argument("MODEL", "Also show this model's download and memory plan.")
    ] = None,
    size: Annotated[
        OptionalStr, task_option("--size WxH", "Plan for this size instead of the model's.")
    ] = None,
    no_test: Annotated[bool, task_option("--no-test", "Skip the self-test.")] = False,
    device: DeviceName = None,
    precision: PrecisionName = None,
    max_memory: Annotated[
        OptionalStr, runtime_option("--max-memory BYTES", "Plan for this much VRAM or RAM.")
    ] = None,
    quantize: Annotated[
        OptionalStr, runtime_option("--quantize TYPE", "Plan for a denoiser in int8 or fp8.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the device, libraries and ffmpeg, and test each GPU optimization.

    The report holds no path or user name. The exit code is 1 if anything failed.

    kgen doctor z-image
    """
    from kgen.errors import InputError
    from kgen.models.checkpoints.checkpoint import find_model
    from kgen.recipes.fields import SizeField
    from kgen.recipes.merge import format_flag_location
    from kgen.recipes.runtime import resolve_runtime_config
    from kgen.recipes.yaml_loader import validate_as
    from kgen.runtime.doctor import FAILURE_PREFIX, diagnose_installation

    if size and not model:
        raise InputError("--size needs a MODEL, as in `kgen doctor sdxl --size 1080p`")
    settings = {
        "device": device,
        "precision": precision,
        "max_memory": max_memory,
        "quantize": quantize,
    }
    findings = diagnose_installation(
        resolve_runtime_config(
            {key: value for key, value in settings.items() if value}, format_flag_location
        ),
        model=find_model(model) if model else None,
        size=validate_as(SizeField, size, lambda _: "--size") if size else None,
        self_test=not no_test,
    )
    has_failure = False
    for name, value in findings:
        is_failure = value.startswith(FAILURE_PREFIX)
        has_failure |= is_failure
        line = escape_control_characters(f"{name:{NAME_WIDTH - 1}} {value}")
        record = {"name": name, "value": value, "ok": not is_failure}
        print(json.dumps(record) if as_json else line, flush=True)
    if has_failure:
        raise typer.Exit(1)
