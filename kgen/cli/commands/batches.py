"""Commands for many jobs: batches, replay and the warm worker."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from kgen.cli.option_groups import CommandGroup
from kgen.cli.options import (
    AsJson,
    CommonOptions,
    ImageOptions,
    OptionalPath,
    OutputOptions,
    Ray,
    RuntimeOptions,
    SizeOptions,
    StrengthOptions,
    create_argument,
    merge_option_groups,
    output_option,
)
from kgen.cli.text import escape_control_characters, print_message

commands = CommandGroup()


@commands.add
def batch(
    file: Annotated[Path, create_argument("FILE", "Prompts, jobs in JSON or YAML, a table, or -.")],
    common_options: CommonOptions,
    size_options: SizeOptions,
    strength_options: StrengthOptions,
    image_options: ImageOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
    update: Annotated[
        bool,
        output_option("--update", "Also regenerate its own results whose rows or inputs changed."),
    ] = False,
    sheet: Annotated[
        OptionalPath, output_option("--sheet FILE", "Also write a contact sheet of the results.")
    ] = None,
    ray: Ray = None,
) -> None:
    """Run many jobs; run it again to finish what is missing.

    A row's keys are the flags' names, with task, output and id. A flag overrides the file. Where
    an input file goes, @id is the result of the row with that id.

    \b
    kgen batch prompts.txt --aspect 16:9 -o shots/
    kgen batch jobs.yaml -o 'out/{id}.png' --sheet sheet.png
    kgen info fox.png --json | kgen batch - --steps 50
    """
    from kgen.batch.runner import run_batch
    from kgen.cli.runner import prepare_run
    from kgen.recipes.importers.batch_file import read_rows
    from kgen.tasks.registry import ROW_KEYS

    flags = merge_option_groups((common_options, size_options, strength_options, image_options))
    options, executor, display = prepare_run(output_options, runtime_options, persistent=True)
    with display:
        rows = read_rows(file, ROW_KEYS, flags.get("count"))
        options = replace(options, update=update, sheet=sheet)
        run_batch(rows, file, flags, options, executor, display, ray)


@commands.add
def info(
    files: Annotated[
        list[Path], create_argument("FILE...", "kgen's images or videos, or a web UI's.")
    ],
    as_json: AsJson = False,
) -> None:
    """Show the job that made a file.

    kgen info fox.png --json | kgen batch -
    """
    from kgen.core.types import parse_path
    from kgen.storage.replay import build_replay_row

    for path in map(parse_path, files):
        row = build_replay_row(path)
        if as_json:
            print(json.dumps(row))
            continue
        for key, value in ({"file": str(path)} | row).items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            print(escape_control_characters(f"{key}: {text}"))


@commands.add
def worker(
    action: Annotated[Literal["status", "stop"], create_argument("status|stop", "What to do.")],
    as_json: AsJson = False,
) -> None:
    """Show or stop the workers that --keep-warm started.

    kgen worker stop
    """
    from kgen.runtime.worker.client import broadcast_command

    statuses = list(broadcast_command(action))
    for status in statuses:
        state = _describe_worker(status) if action == "status" else "stopped"
        line = f"worker {status['pid']} on {status['device']} {state}"
        print(json.dumps(status) if as_json else line)
    if not statuses:
        print_message("no worker is running")


def _describe_worker(status: dict[str, Any]) -> str:
    if status.get("suspended"):
        return "is suspended"
    activity = f"has {status['jobs']} jobs" if status["jobs"] else "is idle"
    return f"{activity}, uses {status['bytes'] / 1e9:.2f} GB, and waits {status['seconds_left']} s"
