"""Annotations on job fields, and traversal of the paths that a job references.

Relative path resolution, metadata, replay, batches and resume all use these annotations.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

from kgen.errors import InputError, Location, error_location
from kgen.recipes.controls import Control, parse_control
from kgen.recipes.fields import FrozenModel
from kgen.recipes.loras import Lora, ensure_sequence, parse_lora

REFERENCE_PREFIX = "@"  # In a batch, `@id` is the result of the row with that ID.


@dataclass(frozen=True)
class PathAnnotation:
    """Marks a field whose value, or each element of it, references a file or directory."""

    kind: Literal["file", "model", "network", "lora", "embedding"]
    # Parser for values that include more than a path, such as the weight in `file:0.8`.
    parse: Callable[[str], Any] | None = None

    @property
    def uses_search_directory(self) -> bool:
        """Whether a value that is not a file is looked up in the LoRA or embedding directory."""
        return self.kind in ("lora", "embedding")

    @property
    def may_be_result(self) -> bool:
        """Whether the value may be an image or a video. A depth map replaces a depth network."""
        return self.kind in ("file", "network")


InputFile = PathAnnotation("file")
ModelName = PathAnnotation("model")  # any value that `--model` accepts
AuxiliaryModelName = PathAnnotation("network")  # A catalog name, Hub repository, directory or file.
LoraName = PathAnnotation("lora", parse_lora)
ControlName = PathAnnotation("network", parse_control)
EmbeddingName = PathAnnotation("embedding")
# Marks a field that no finished frame depends on, or that `Task.get_frame_cache_keys` covers.
MayChangeOnResume = object()


def _iter_type_arguments(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _iter_type_arguments(argument)


@dataclass(frozen=True)
class _FieldAnnotations:
    path_annotation: PathAnnotation | None
    may_change: bool
    nested_model: type[FrozenModel] | None


@cache
def _get_annotated_fields(model_class: type[FrozenModel]) -> dict[str, _FieldAnnotations]:
    annotated_fields = {}
    for name, field in model_class.model_fields.items():
        annotations = [*field.metadata, *_iter_type_arguments(field.annotation)]
        field_annotations = _FieldAnnotations(
            next(
                (
                    annotation
                    for annotation in annotations
                    if isinstance(annotation, PathAnnotation)
                ),
                None,
            ),
            any(annotation is MayChangeOnResume for annotation in annotations),
            next(
                (
                    annotation
                    for annotation in annotations
                    if isinstance(annotation, type) and issubclass(annotation, FrozenModel)
                ),
                None,
            ),
        )
        if (
            field_annotations.path_annotation
            or field_annotations.may_change
            or field_annotations.nested_model
        ):
            annotated_fields[name] = field_annotations
    return annotated_fields


@cache
def _get_path_fields(model_class: type[FrozenModel]) -> dict[str, _FieldAnnotations]:
    return {
        name: field_annotations
        for name, field_annotations in _get_annotated_fields(model_class).items()
        if field_annotations.path_annotation or field_annotations.nested_model
    }


type PathMapper = Callable[[str, PathAnnotation], str]


def _map_value(value: Any, field_annotations: _FieldAnnotations, map_path: PathMapper) -> Any:
    if (
        field_annotations.path_annotation
        and field_annotations.path_annotation.parse
        and isinstance(value, str | Path | Lora | Control)
    ):
        parsed_value = field_annotations.path_annotation.parse(str(value))
        name = (
            map_path(parsed_value.file, field_annotations.path_annotation)
            if parsed_value.file
            else parsed_value.file
        )
        return value if name == parsed_value.file else str(parsed_value._replace(file=name))
    if isinstance(value, list | tuple):
        mapped_values = []
        for index, element in enumerate(value):
            with error_location(index):
                mapped_values.append(_map_value(element, field_annotations, map_path))
        return mapped_values
    if field_annotations.nested_model and isinstance(value, dict):
        return map_paths(field_annotations.nested_model, value, map_path)
    return (
        map_path(str(value), field_annotations.path_annotation)
        if field_annotations.path_annotation and isinstance(value, str | Path)
        else value
    )


def map_paths(
    model_class: type[FrozenModel], values: Mapping[str, Any], map_path: PathMapper
) -> dict[str, Any]:
    """Return `values` with `map_path` applied to every annotated path.

    `values` may be unvalidated; malformed values are returned unchanged.
    """
    mapped_values = dict(values)
    path_fields = _get_path_fields(model_class)
    for name in filter(path_fields.__contains__, values):
        try:
            mapped_values[name] = _map_value(values[name], path_fields[name], map_path)
        except InputError as error:
            error.location = (name, *error.location)
            raise
    return mapped_values


def iter_paths(
    model_class: type[FrozenModel], values: Mapping[str, Any]
) -> Iterator[tuple[str, str, PathAnnotation]]:
    """Yield the innermost key, path and annotation of each path in validated `values`.

    `values` may be a dump, or a model's attributes.
    """
    path_fields = _get_path_fields(model_class)
    for name in filter(path_fields.__contains__, values):
        annotation, nested_model = path_fields[name].path_annotation, path_fields[name].nested_model
        for value in ensure_sequence(values[name]):
            if nested_model and isinstance(value, dict | FrozenModel):
                yield from iter_paths(nested_model, dict(value))
            elif annotation and value is not None:
                path = annotation.parse(str(value)).file if annotation.parse else str(value)
                if path:
                    yield name, path, annotation


def iter_resume_invariants(
    model_class: type[FrozenModel], values: Mapping[str, Any]
) -> Iterator[tuple[Location, Any]]:
    """Yield the location and value of each field that must not change on resume."""
    for name, value in values.items():
        field_annotations = _get_annotated_fields(model_class).get(
            name, _FieldAnnotations(None, False, None)
        )
        if field_annotations.may_change:
            continue
        if field_annotations.nested_model and isinstance(value, list):
            for index, element in enumerate(value):
                for location, nested_value in iter_resume_invariants(
                    field_annotations.nested_model, element
                ):
                    yield (name, index, *location), nested_value
        else:
            yield (name,), value
