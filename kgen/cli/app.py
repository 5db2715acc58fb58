"""The Typer application, with its command groups in the order that `--help` lists them."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.main import get_command
from typer.models import CommandInfo

from kgen import __version__
from kgen.cli.option_groups import RootGroup

# The modules in kgen.cli.commands.
COMMAND_MODULES = (
    "image",
    "video",
    "video_processing",
    "analysis",
    "batches",
    "studies",
    "curate",
    "training",
    "recipes",
    "models",
    "doctor",
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"kgen {__version__}")
        raise typer.Exit


def kgen(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Generate and edit images and video with diffusion models.

    \b
    kgen txt2img "a mountain lake at dawn" -m mini     (built in, offline)
    kgen txt2img "a red fox in snow" --aspect 16:9     (SDXL, a 7 GB download)
    kgen init && kgen animate scenes.yaml -m mini
    """


def _iter_commands() -> Iterator[CommandInfo]:
    for module_name in COMMAND_MODULES:
        yield from import_module(f"kgen.cli.commands.{module_name}").commands.registered_commands


@cache
def build_root_command(command_name: str = "") -> Any:
    """Return the root command. If `command_name` names a subcommand, only that one is built.

    Building every subcommand would add a fifth to the time of a command that uses the worker.
    """
    app = typer.Typer(
        name="kgen",
        cls=RootGroup,
        callback=kgen,
        rich_markup_mode="rich",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    match = next((command for command in _iter_commands() if command.name == command_name), None)
    app.registered_commands += [match] if match else _iter_commands()
    return get_command(app)
