"""Registers functions as commands, and expands their dataclass parameters into options."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand, TyperGroup

from kgen.cli.flag_scope import explain_unknown_flag, list_applicable_parameters
from kgen.cli.help import format_help
from kgen.cli.options import output_option
from kgen.cli.text import set_json_messages
from kgen.errors import InputError


def _use_as_prompt(context: typer.Context, prompt: str | None) -> None:
    if prompt is not None:
        context.default_map = {"prompt": prompt}


def _set_progress_format(name: str | None) -> None:
    set_json_messages(name == "json")


# Each of these options is added to every command that has a parameter with its key's name. Its
# callback consumes the value, which the command does not receive.
_IMPLIED_OPTIONS = {
    "prompt": Annotated[
        str | None,
        typer.Option(
            "--prompt",
            metavar="TEXT",
            help="The same as PROMPT.",
            rich_help_panel="Prompt",
            callback=_use_as_prompt,
            is_eager=True,
        ),
    ],
    "quiet": Annotated[
        Literal["auto", "json"] | None,
        output_option(
            "--progress FORMAT",
            "auto, or json for JSON lines on standard error.",
            callback=_set_progress_format,
            is_eager=True,
        ),
    ],
}


def _parse_arguments(parse: Callable[..., list[str]], context: Any, args: list[str]) -> list[str]:
    """Call `parse`, and replace its error for an unknown flag with one that has a hint."""
    original_arguments = list(args)
    try:
        return parse(context, args)
    except typer.TyperException as error:
        if not hasattr(error, "possibilities"):
            raise
        message = explain_unknown_flag(
            error.option_name,  # type: ignore[attr-defined]
            original_arguments,
            command=context.command,
            all_commands=_list_all_commands(),
        )
        raise InputError(f"{message} (see `{context.command_path} --help`)") from None


def _list_all_commands() -> dict[str, Any]:
    from kgen.cli.app import build_root_command

    return build_root_command().commands


def _write_help(command: Any, context: Any, formatter: Any) -> None:
    parameters = [*list_applicable_parameters(command), command.get_help_option(context)]
    formatter.write(format_help(command, context.command_path, parameters))


class _Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_help(self, ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        remaining_arguments = _parse_arguments(super().parse_args, ctx, args)
        if ctx.default_map and ctx.get_parameter_source("prompt").name == "COMMANDLINE":
            raise InputError("give PROMPT or --prompt, not both; put quotes around a prompt")
        return remaining_arguments


class RootGroup(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_help(self, ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        set_json_messages(False)
        return _parse_arguments(super().parse_args, ctx, args)


class CommandGroup(typer.Typer):
    def add(
        self, function: Callable[..., None], name: str = "", help_text: str | None = None
    ) -> None:
        """Register `function` as a command, by default with its `__name__` and docstring."""
        name = name or function.__name__.rstrip("_")
        self.command(name, cls=_Command, help=help_text)(_expand_option_groups(function))


def _expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that Typer sees each field of a dataclass parameter as an option."""
    declared_parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        n: p.annotation for n, p in declared_parameters.items() if is_dataclass(p.annotation)
    }

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        from kgen.core.types import parse_path

        for name in _IMPLIED_OPTIONS:
            values.pop(f"{name}_option", None)
        # The shell does not expand the ~ in --sheet=~/a.png.
        values |= {name: parse_path(v) for name, v in values.items() if isinstance(v, Path)}
        group_values = {
            name: group_class(**{f.name: values.pop(f.name) for f in fields(group_class)})
            for name, group_class in groups.items()
        }
        command(**values, **group_values)

    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, declared_parameter in declared_parameters.items()
        for parameter in (
            inspect.signature(groups[name]).parameters.values()
            if name in groups
            else [declared_parameter]
        )
    ]
    parameters += [
        inspect.Parameter(
            f"{parameter.name}_option",
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=_IMPLIED_OPTIONS[parameter.name],
        )
        for parameter in parameters
        if parameter.name in _IMPLIED_OPTIONS
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
