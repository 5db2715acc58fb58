"""Parse reference image values: `face.png` or `face.png:0.8`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator

from kgen.core.types import normalize_name, parse_path
from kgen.errors import InputError
from kgen.recipes.annotations import PathAnnotation
from kgen.recipes.loras import NUMBER_PATTERN, ensure_sequence, format_weight

MAX_REFERENCES = 9
MAX_WEIGHT = 2


class Reference(NamedTuple):
    file: str
    weight: float | None = None  # None selects the default of the reference mode.

    def __str__(self) -> str:
        return self.file + ("" if self.weight is None else format_weight(self.weight))


def parse_reference(raw_value: Any) -> Reference:
    if isinstance(raw_value, Reference):
        return raw_value
    if not isinstance(raw_value, str | Path):
        raise InputError("should be a file and its weight with no space, as in face.png:0.8")
    parse_path(raw_value)  # This rejects an overlong value.
    match = re.fullmatch(rf"(.*?)(?::\s*({NUMBER_PATTERN})\s*)?", str(raw_value), re.DOTALL)
    assert match
    weight = float(match[2]) if match[2] else None
    if not match[1] or not 0 <= (weight or 0) <= MAX_WEIGHT:
        raise InputError(f"should be a file and a weight from 0 to {MAX_WEIGHT}, as in a.png:0.8")
    return Reference(str(Path(match[1])), weight)


ReferenceFile = PathAnnotation("file", parse_reference)
References = Annotated[
    tuple[Annotated[Reference, PlainValidator(parse_reference), PlainSerializer(str)], ...],
    Field(max_length=MAX_REFERENCES),
    BeforeValidator(ensure_sequence),
]
ReferenceMode = Annotated[
    Literal["subject", "style"], BeforeValidator(lambda raw_value: normalize_name(str(raw_value)))
]
