"""The `init` and `schema` commands, which help to write recipes."""

import json
import sys
from typing import Annotated

import typer

from kgen.cli.option_groups import CommandGroup
from kgen.cli.options import OptionalPath, OptionalStr, create_argument
from kgen.cli.text import print_message
from kgen.errors import InputError

commands = CommandGroup()


@commands.add
def init(
    example: Annotated[
        OptionalStr, create_argument("EXAMPLE", "A name from `kgen list examples`.")
    ] = None,
    from_deforum: Annotated[
        OptionalPath, typer.Option(metavar="SETTINGS", help="Convert Deforum or Parseq settings.")
    ] = None,
    target: Annotated[
        str,
        typer.Option("-o", "--output", metavar="PATH", help="A file, or - for standard output."),
    ] = "scenes.yaml",
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
) -> None:
    """Write a recipe to start from.

    \b
    kgen init
    kgen init --from-deforum settings.txt -o flight.yaml
    """
    from kgen.cli.display import Display
    from kgen.core.atomic import write_file
    from kgen.core.types import parse_path, resolve_choice
    from kgen.recipes.examples import load_examples
    from kgen.storage.paths import OutputTarget
    from kgen.tasks.events import Result

    if target.endswith("/"):
        target += "scenes.yaml"
    output = OutputTarget(target, force)
    if not output.to_stdout:
        output.get_file_path((".yaml", ".yml"))
        output.check_available(output.path)
    if from_deforum and example:
        raise InputError("give an example or --from-deforum, not both")
    if from_deforum:
        from kgen.recipes.importers.deforum.convert import convert_settings

        text, warnings = convert_settings(parse_path(from_deforum), output.path.parent)
        for warning in warnings:
            print_message(warning)
    else:
        text = load_examples()[resolve_choice(example or "tour", load_examples(), "example")]
    if output.to_stdout:
        sys.stdout.buffer.write(text.encode())
    else:
        Display()(Result({"path": str(write_file(output.path, text.encode(), force))}))


@commands.add
def schema() -> None:
    """Print the JSON Schema of recipes, for an editor.

    kgen schema > kgen.schema.json
    """
    from kgen.recipes.schema import build_recipe_schema

    print(json.dumps(build_recipe_schema(), indent=2))
