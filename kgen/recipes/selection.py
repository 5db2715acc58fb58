"""The job keys that select objects: by a description, a bounding box or a point."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from kgen.errors import InputError
from kgen.recipes.annotations import AuxiliaryModelName, InputFile
from kgen.recipes.fields import FrozenModel
from kgen.recipes.loras import ensure_sequence

MAX_DESCRIPTION_CHARACTERS = 200  # Grounding DINO reads 256 tokens.
MAX_SELECTED_OBJECTS = 16  # The limit on boxes, on points, and on objects tracked at once.


def split_phrases(description: str) -> list[str]:
    """Split a description such as `The car, a dog.` into lowercase noun phrases."""
    phrases = (" ".join(phrase.split()) for phrase in re.split(r"[,;.?!\n]", description.lower()))
    return list(dict.fromkeys(phrase for phrase in phrases if any(map(str.isalnum, phrase))))


def _check_description(description: str) -> str:
    if not split_phrases(description):
        raise InputError("should name what to select, such as 'the car'")
    return description


def _parse_coordinates(value: Any, names: str) -> tuple[int, ...]:
    """Parse one non-negative pixel coordinate for each of the comma-separated `names`."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    numbers = re.split(r"\s*[,\s]\s*", text.strip().strip("[]()").strip())
    if len(numbers) != len(names.split(",")) or not all(
        re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", number) for number in numbers
    ):
        raise InputError(f"{text!r} should be {names}, in pixels from the top-left corner")
    coordinates = tuple(round(float(number)) for number in numbers)
    if not all(coordinates[2:]):
        raise InputError(f"{text!r} should have a width and a height of at least 1 pixel")
    return coordinates


def _format_coordinates(coordinates: tuple[int, ...]) -> str:
    return ",".join(map(str, coordinates))


def _ensure_coordinate_list(value: Any) -> Any:
    """Wrap a single value in a list. A flat list of numbers, such as `[4, 8]`, is one value."""
    values = ensure_sequence(value)
    return [values] if values and all(isinstance(n, int | float) for n in values) else values


Description = Annotated[
    str, Field(max_length=MAX_DESCRIPTION_CHARACTERS), AfterValidator(_check_description)
]
_Box = Annotated[
    tuple[int, ...],
    PlainValidator(partial(_parse_coordinates, names="X,Y,W,H")),
    PlainSerializer(_format_coordinates),
]
_Point = Annotated[
    tuple[int, ...],
    PlainValidator(partial(_parse_coordinates, names="X,Y")),
    PlainSerializer(_format_coordinates),
]
Boxes = Annotated[
    tuple[_Box, ...],
    Field(max_length=MAX_SELECTED_OBJECTS),
    BeforeValidator(_ensure_coordinate_list),
]
Points = Annotated[
    tuple[_Point, ...],
    Field(max_length=MAX_SELECTED_OBJECTS),
    BeforeValidator(_ensure_coordinate_list),
]


class SelectionKeys(FrozenModel):
    """A mixin for a job that can select objects by their description."""

    select: Description | None = None
    detector: Annotated[str | None, AuxiliaryModelName] = None
    segmenter: Annotated[str | None, AuxiliaryModelName] = None


class RegionKeys(SelectionKeys):
    """A mixin for a job that changes one region, which `mask` or `select` gives."""

    mask: Annotated[Path | None, InputFile] = None
    invert_mask: bool | None = None

    @model_validator(mode="after")
    def _check_mask_or_select(self) -> Self:
        if self.mask and self.select:
            raise InputError("give --mask or --select, not both")
        return self
