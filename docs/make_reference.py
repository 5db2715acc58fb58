"""Write the manual's generated sections, which a test checks: python -m docs.make_reference."""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kgen.cli.app import build_root_command
from kgen.cli.flag_scope import list_applicable_parameters
from kgen.models.catalog import MODELS
from kgen.recipes.schema import build_recipe_schema

DOCS_DIRECTORY = Path(__file__).parent
GENERATED_MARKER = "<!-- The rest is written by `python -m docs.make_reference`. -->"


def _format_table(*rows: Iterable[str]) -> str:
    header, *body = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def _format_parameter_row(parameter: Any) -> tuple[str, str]:
    flags = [*parameter.opts, *parameter.secondary_opts]
    spelling = ", ".join(flags) if parameter.param_type_name == "option" else ""
    return f"`{f'{spelling} {parameter.metavar or str()}'.strip()}`", parameter.help


def render_commands() -> str:
    all_commands = build_root_command().commands
    commands_by_flag: dict[tuple[str, str], list[str]] = {}
    sections = []
    for name, command in all_commands.items():
        parameters = list_applicable_parameters(command)
        shared = [p for p in parameters if p.rich_help_panel not in (None, "Task")]
        for parameter in shared:
            commands_by_flag.setdefault(_format_parameter_row(parameter), []).append(name)
        command_rows = [
            _format_parameter_row(parameter) for parameter in parameters if parameter not in shared
        ]
        *prose, examples = inspect.cleandoc(command.help).replace("\b\n", "").split("\n\n")
        examples = re.sub(" {2,}", "  # ", examples)
        table = [_format_table(("Takes", "Meaning"), *command_rows)] if command_rows else []
        sections += [f"## {name}", *prose, f"```sh\n{examples}\n```", *table]
    generation_commands = max(commands_by_flag.values(), key=len)

    def describe_scope(names: list[str]) -> str:
        missing = [name for name in generation_commands if name not in names]
        if len(names) < len(missing):
            return ", ".join(names)
        return f"All but {', '.join(missing)}" if missing else "All"

    rows = ((*row, describe_scope(names)) for row, names in commands_by_flag.items())
    shared_flags = (
        f"These belong to {', '.join(generation_commands)}.",
        _format_table(("Flag", "Meaning", "In"), *rows),
    )
    return "\n\n".join([*sections, "## Shared flags", *shared_flags])


def render_recipe_keys() -> str:
    animation = build_recipe_schema()["properties"]
    scene = animation["scenes"]["items"]["properties"]
    groups = {
        "For the animation": {key: animation[key] for key in animation if key not in scene},
        "For the animation or one scene": {
            key: animation[key] for key in animation if key in scene
        },
        "For one scene": {key: scene[key] for key in scene if key not in animation},
    }
    sections = []
    for title, keys in groups.items():
        rows = (
            (
                f"`{key}`",
                f"{key_schema['default']:g}" if "default" in key_schema else "",
                key_schema["description"],
            )
            for key, key_schema in keys.items()
        )
        sections += [f"## {title}", _format_table(("Key", "Default", "Meaning"), *rows)]
    return "\n\n".join(sections)


def render_catalog() -> str:
    header = "Name", "What it is", "Size", "Steps", "Guidance", "Sampler", "Download", "License"
    rows = (
        (
            f"`{name}`", model.description,
            str(model.default_size),
            str(model.steps), f"{model.guidance:g}", f"`{model.sampler}`", model.download_size,
            model.license,
        )
        for name, model in MODELS.items()
    )  # fmt: skip
    return f"## Models and their defaults\n\n{_format_table(header, *rows)}"


def render_pages() -> dict[Path, str]:
    generated_sections = {
        DOCS_DIRECTORY / "catalog.md": render_catalog(),
        DOCS_DIRECTORY / "commands.md": render_commands(),
        DOCS_DIRECTORY / "recipes.md": render_recipe_keys(),
    }
    pages = {}
    for path, section in generated_sections.items():
        introduction = path.read_text("utf-8").partition(GENERATED_MARKER)[0]
        pages[path] = f"{introduction}{GENERATED_MARKER}\n\n{section}\n"
    return pages


if __name__ == "__main__":
    for page, text in render_pages().items():
        page.write_text(text, "utf-8")
