"""Field annotations also apply inside lists and nested models."""

from pathlib import Path
from typing import Annotated

from kgen.recipes.annotations import (
    InputFile,
    LoraName,
    MayChangeOnResume,
    iter_resume_invariants,
    map_paths,
)
from kgen.recipes.fields import FrozenModel


class Inner(FrozenModel):
    image: Annotated[Path, InputFile] | None = None
    note: Annotated[str, MayChangeOnResume] = ""


class Outer(FrozenModel):
    images: Annotated[tuple[Path, ...], InputFile] = ()
    lora: Annotated[str, LoraName] = ""
    parts: tuple[Inner, ...] = ()


VALUES = {"images": ["a", "b"], "lora": "c:0.5", "parts": [{"note": "n"}, {"image": "d"}]}


def test_every_path_is_mapped_and_malformed_values_are_unchanged():
    assert map_paths(Outer, VALUES, lambda name, _: name.upper()) == {
        "images": ["A", "B"],
        "lora": "C:0.5",
        "parts": [{"note": "n"}, {"image": "D"}],
    }
    malformed = {"images": 3, "parts": ["x"]}
    assert map_paths(Outer, malformed, lambda name, _: name.upper()) == malformed


def test_unannotated_field_is_resume_invariant():
    locations = [location for location, _ in iter_resume_invariants(Outer, VALUES)]
    assert locations == [("images",), ("lora",), ("parts", 1, "image")]
