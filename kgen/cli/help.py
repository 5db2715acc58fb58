"""Format `--help` as plain text that fits the terminal, with commands and flags in sections."""

import inspect
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

MAX_WIDTH = 100
MIN_WIDTH = 20
MAX_TERM_WIDTH = 28  # A longer flag has its description on the next line.
MIN_DESCRIPTION_WIDTH = 30  # With less space, every description is on the next line.

# A command that is not listed here goes in the last section.
COMMAND_SECTIONS = {
    "Images": ("txt2img", "img2img", "edit", "inpaint", "outpaint", "refine"),
    "Video": ("txt2vid", "img2vid", "vid2vid", "animate", "init", "schema"),
    "Images and video": ("upscale", "mask", "depth", "info"),
    "Batches and comparisons": ("batch", "compare", "tally"),
    "Training": ("curate", "train"),
    "Models and setup": ("list", "pull", "doctor", "worker", "cache"),
}
# A section that is not listed here goes between these two lists.
_FIRST_FLAG_SECTIONS = "Arguments", "Task", "Model", "Prompt", "Image", "Sampling", "Conditioning"
_LAST_FLAG_SECTIONS = "Output", "Runtime", "Options"

type Definition = tuple[str, str]


def get_terminal_width() -> int:
    return max(MIN_WIDTH, shutil.get_terminal_size().columns)


def _wrap_text(text: str, width: int, indent: int = 0) -> list[str]:
    return textwrap.wrap(
        text,
        width,
        initial_indent=" " * indent,
        subsequent_indent=" " * indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def format_definitions(rows: Iterable[Definition], width: int, term_width: int) -> Iterator[str]:
    """Yield the lines of a two-column list, whose descriptions wrap at `width`."""
    indent = term_width + 4
    if width - indent < MIN_DESCRIPTION_WIDTH:
        indent = 6
    for term, description in rows:
        lines = _wrap_text(description, width, indent)
        if lines and len(term) + 4 <= indent:
            lines[0] = f"  {term}".ljust(indent) + lines[0].lstrip()
        else:
            yield from _wrap_text(term, width, 2)
        yield from lines


def _format_heading(title: str) -> str:
    uses_styles = (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    return f"\x1b[1m{title}:\x1b[0m" if uses_styles else f"{title}:"


def _format_description(text: str, width: int) -> Iterator[str]:
    """Yield paragraphs. Example commands are not wrapped, so that they can be copied."""
    for paragraph in inspect.cleandoc(text).split("\n\n"):
        if paragraph.startswith(("\b", "kgen ")):
            yield textwrap.indent(paragraph.removeprefix("\b\n"), "  ")
        else:
            yield "\n".join(_wrap_text(paragraph, width))


def _describe_parameter(parameter: Any) -> Definition:
    if parameter.param_type_name == "argument":
        return parameter.metavar, parameter.help or ""
    flags = sorted([*parameter.opts, *parameter.secondary_opts], key=lambda flag: flag[1] == "-")
    metavar = "" if parameter.is_flag else parameter.metavar or "VALUE"
    return f"{', '.join(flags)} {metavar}".strip(), parameter.help or ""


def _group_parameters(parameters: Sequence[Any]) -> dict[str, list[Definition]]:
    sections: dict[str, list[Definition]] = {title: [] for title in _FIRST_FLAG_SECTIONS}
    for parameter in parameters:
        default_title = "Arguments" if parameter.param_type_name == "argument" else "Options"
        title = parameter.rich_help_panel or default_title
        sections.setdefault(title, []).append(_describe_parameter(parameter))
    for title in _LAST_FLAG_SECTIONS:
        sections[title] = sections.pop(title, [])
    return sections


def _group_commands(commands: dict[str, Any]) -> dict[str, list[Definition]]:
    summaries = {name: command.help.partition("\n")[0] for name, command in commands.items()}
    sections = {
        title: [(name, summaries.pop(name)) for name in names if name in summaries]
        for title, names in COMMAND_SECTIONS.items()
    }
    next(reversed(sections.values())).extend(summaries.items())
    return sections


def format_help(command: Any, command_path: str, parameters: Sequence[Any]) -> str:
    """Return the help of a command, or of the root command, that lists only `parameters`."""
    width = min(get_terminal_width(), MAX_WIDTH)
    subcommands = getattr(command, "commands", {})
    operands = [
        parameter.metavar if parameter.required else f"[{parameter.metavar.strip('[]')}]"
        for parameter in parameters
        if parameter.param_type_name == "argument"
    ]
    usage = " ".join(["Usage:", command_path, *(["COMMAND"] if subcommands else operands)])
    blocks = ["\n".join(_wrap_text(f"{usage} [OPTIONS]", width))]
    blocks += _format_description(command.help, width)
    for sections in (_group_commands(subcommands), _group_parameters(parameters)):
        term_widths = [len(term) for rows in sections.values() for term, _ in rows]
        term_width = max((size for size in term_widths if size <= MAX_TERM_WIDTH), default=0)
        blocks += [
            "\n".join([_format_heading(title), *format_definitions(rows, width, term_width)])
            for title, rows in sections.items()
            if rows
        ]
    return "\n\n".join(blocks)
