"""The commands that list and download models."""

import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from kgen.cli.help import format_definitions, get_terminal_width
from kgen.cli.option_groups import CommandGroup
from kgen.cli.options import AsJson, create_argument, output_option
from kgen.cli.text import escape_control_characters, print_message
from kgen.errors import InputError, KgenError

if TYPE_CHECKING:
    from kgen.cli.display import Display
    from kgen.models.catalog import ModelSource, ModelSpec

commands = CommandGroup()


def _format_table(rows: list[list[str]]) -> Iterator[str]:
    """Yield aligned lines. On a terminal that they do not fit, each row is wrapped."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if not sys.stdout.isatty() or max(map(len, lines)) <= get_terminal_width():
        yield from lines
        return
    definitions = ((name, "; ".join(filter(None, cells))) for name, *cells in rows)
    yield from format_definitions(definitions, get_terminal_width(), widths[0])


@commands.add
def list_(
    kind: Annotated[
        str, create_argument("KIND", "models, loras, styles, cameras, samplers or examples.")
    ],
    as_json: AsJson = False,
) -> None:
    """Show the names of models, LoRAs, styles and more.

    kgen list cameras
    """
    from kgen.cli.lora_table import list_loras
    from kgen.cli.tables import TABLES
    from kgen.core.types import resolve_choice

    tables = TABLES | {"loras": list_loras}
    if not (rows := tables[resolve_choice(kind, tables, "list")]()):
        print_message(f"there are no {kind}")
        return
    cells = [list(map(escape_control_characters, row.values())) for row in rows]
    print(*(map(json.dumps, rows) if as_json else _format_table(cells)), sep="\n")


def _resolve_pull_target(name: str) -> tuple["ModelSpec | None", list["ModelSource"]]:
    """Return the diffusion model that `name` names, if any, and the auxiliary models to fetch."""
    from kgen.core.types import normalize_name
    from kgen.models.catalog import AUXILIARY_SOURCES, DEPTH_MODELS
    from kgen.models.checkpoints.checkpoint import find_model

    sources = DEPTH_MODELS | AUXILIARY_SOURCES
    if normalize_name(name) in sources.keys() - {"mini"}:
        return None, [sources[normalize_name(name)]]
    model = find_model(name)
    return model, [] if model.video_spec else [DEPTH_MODELS[model.depth]]


def _download_target(name: str, display: "Display") -> None:
    from kgen.models.checkpoints.checkpoint import download_model
    from kgen.models.checkpoints.hub import fetch_component
    from kgen.runtime.downloads import create_download_callback
    from kgen.tasks.events import Result

    model, sources = _resolve_pull_target(name)
    on_download = create_download_callback(display)
    paths = (
        [download_model(model, on_download).paths[model.family.denoisers[0]].parent]
        if model
        else []
    )
    paths += [fetch_component(source, "", on_download) for source in sources]
    display(Result({"path": str(paths[0])}))


def _list_downloads(names: list[str], display: "Display") -> None:
    """Print each missing file once, and their total size."""
    from kgen.models.catalog import MODELS
    from kgen.models.checkpoints import download_plan
    from kgen.models.job_memory import describe_download, format_gigabytes
    from kgen.tasks.events import Note, Result

    listed_files: set[download_plan.MissingFile] = set()
    is_complete = True
    for name in names:
        model, sources = _resolve_pull_target(name)
        try:
            files = download_plan.list_missing_model_files(model) if model else []
            for source in sources:
                files += download_plan.list_missing_component_files(source)
        except KgenError as error:
            if isinstance(error, InputError) or not (model and model.name in MODELS):
                raise
            is_complete = False
            display(Note(f"the files of {name} are not listed: {error}"))
            display(Result({"model": name, "download": describe_download(model) or "0 MB"}))
            continue
        for file in files:
            if file not in listed_files:
                listed_files.add(file)
                fields = {"source": file.source, "file": file.name, "bytes": file.byte_count}
                display(Result({"model": name, **fields}))
    if listed_files:
        total_bytes = sum(file.byte_count or 0 for file in listed_files)
        is_exact = is_complete and all(file.byte_count is not None for file in listed_files)
        qualifier = "" if is_exact else "at least "
        display(Note(f"{qualifier}{format_gigabytes(total_bytes)} would be downloaded"))
    elif is_complete:
        display(Note("everything is downloaded already"))


@commands.add
def pull(
    models: Annotated[
        list[str], create_argument("MODEL...", "From `kgen list models`, or the hub.")
    ],
    dry_run: Annotated[
        bool, output_option("--dry-run", "List the missing files and their sizes.")
    ] = False,
    as_json: Annotated[bool, output_option("--json", "Print one JSON object per line.")] = False,
    quiet: Annotated[bool, output_option("-q --quiet", "Show no progress.")] = False,
) -> None:
    """Download models now, to work offline later.

    kgen pull sdxl sdxl-inpaint
    """
    from kgen.cli.display import Display

    with Display(quiet, as_json, is_dry_run=dry_run) as display:
        if dry_run:
            _list_downloads(models, display)
            return
        for name in models:
            _download_target(name, display)
