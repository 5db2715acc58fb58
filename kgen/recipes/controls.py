"""Parse control values such as `depth`, `edges:0.6`, `./controlnet` and `pose=./union:0.8`."""

import re
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator

from kgen.core.types import normalize_name, parse_path
from kgen.errors import InputError
from kgen.recipes.loras import NUMBER_PATTERN, ensure_sequence, format_weight

MAX_CONTROLS = 8
MAX_WEIGHT = 2
# In the order of a union ControlNet's modes.
CONTROL_KINDS = "pose", "depth", "sketch", "edges", "normals", "segments", "tile"
PREPROCESSED_KINDS = "depth", "edges"  # kgen has a preprocessor for these kinds of control image.


def get_union_name(kind: str) -> str:
    """Return the name of the catalog's union ControlNet that has a mode for `kind`."""
    return "union-sdxl-promax" if kind == "tile" else "union-sdxl"


class Control(NamedTuple):
    kind: str  # Empty if only the ControlNet is named.
    file: str  # The ControlNet; empty for the model's default of this kind.
    weight: float = 1

    def __str__(self) -> str:
        return "=".join(filter(None, self[:2])) + format_weight(self.weight)


def parse_control(raw_value: Any) -> Control:
    if isinstance(raw_value, Control):
        return raw_value
    if not isinstance(raw_value, str):
        raise InputError("should be a name and its weight with no space, as in depth:0.8")
    parse_path(raw_value)  # This rejects an overlong value.
    match = re.fullmatch(rf"(.*?)(?::\s*({NUMBER_PATTERN}))?", raw_value.strip(), re.DOTALL)
    assert match
    name, weight = match[1].strip(), float(match[2] or 1)
    kind, _, file = name.partition("=")
    kind = {"canny": "edges"}.get(normalize_name(kind), normalize_name(kind))
    control = (
        Control(kind, file.strip(), weight) if kind in CONTROL_KINDS else Control("", name, weight)
    )
    if not name or not 0 <= weight <= MAX_WEIGHT:
        raise InputError(f"should be a name and a weight from 0 to {MAX_WEIGHT}, as in depth:0.8")
    if not control.file and kind not in PREPROCESSED_KINDS:
        raise InputError(
            f"kgen has no default ControlNet for {kind}; name one, "
            f"as in {kind}={get_union_name(kind)}"
        )
    return control


Controls = Annotated[
    tuple[Annotated[Control, PlainValidator(parse_control), PlainSerializer(str)], ...],
    Field(max_length=MAX_CONTROLS),
    BeforeValidator(ensure_sequence),
]
