"""Conversion of study.json from format 1, whose labels and commands contain input paths."""

import json
import shlex
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from kgen.recipes.annotations import InputFile, PathMapper, map_paths
from kgen.tasks.registry import TASKS

# Called with a job key, a raw value of that key, and the mapper for the value's file name.
type ValueMapper = Callable[[str, str, PathMapper], str]

_V1_BOOLEAN_KEYS = "fast", "literal", "translate", "invert_mask"


def _map_v1_command(command: str, map_value: ValueMapper, map_path: PathMapper) -> str:
    """Return a format 1 shell command with `map_path` applied to each input file name."""
    arguments = shlex.split(command)
    if arguments[0] == "printf":
        row = json.loads(arguments[2])
        row_json = json.dumps(
            map_paths(TASKS[row["task"]].job_class, row, map_path), ensure_ascii=False
        )
        return f"printf '%s\\n' {shlex.quote(row_json)} | kgen batch -"
    # The syntax is `kgen TASK [FILE] PROMPT --model NAME ...`; PROMPT never starts with a dash.
    index = arguments.index("--model")
    arguments[2 : index - 1] = [map_path(file, InputFile) for file in arguments[2 : index - 1]]
    while index < len(arguments) - 1:
        key = arguments[index].removeprefix("--").replace("-", "_")
        if key.removeprefix("no_") in _V1_BOOLEAN_KEYS:
            index += 1
        else:
            arguments[index + 1] = map_value(key, arguments[index + 1], map_path)
            index += 2
    return shlex.join(arguments)


def convert_study_v1_to_v2(
    values: dict[str, Any],
    map_value: ValueMapper,
    *,
    map_label: PathMapper,
    map_argument: PathMapper,
) -> dict[str, Any]:
    """Return a format 2 copy of `values`, the JSON object of a format 1 study.

    `map_label` renames the input files in the axes, and `map_argument` those in the commands.
    Result file names, blind IDs and the secret are unchanged, so existing votes remain valid.
    """
    converted_values = deepcopy(values)
    converted_values["format"] = 2
    converted_values["axes"] = {
        key: [map_value(key, value, map_label) for value in axis_values]
        for key, axis_values in values["axes"].items()
    }
    for case in converted_values["cases"]:
        for cell in filter(None, case["cells"]):
            cell["command"] = _map_v1_command(cell["command"], map_value, map_argument)
    return converted_values
