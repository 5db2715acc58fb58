"""Merge a file's values and overriding command-line flags into one job."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from kgen.core.types import parse_path
from kgen.errors import InputError, Location
from kgen.recipes.animation import SCENE_KEYS, AnimationJob
from kgen.recipes.annotations import REFERENCE_PREFIX, PathAnnotation, map_paths
from kgen.recipes.fields import SizeField
from kgen.recipes.importers.key_aliases import KEY_ALIASES
from kgen.recipes.jobs import Job
from kgen.recipes.yaml_loader import YamlDocument, create_located_error, validate_as

type LocationFormatter = Callable[[Location], str]

_DIMENSION_KEYS = {"width", "height"}
_ALIASED_KEYS = frozenset({*KEY_ALIASES, *_DIMENSION_KEYS})
_SHAPE_KEYS = {"size", "aspect", "scale"}


def format_flag_location(location: Location) -> str:
    name = str(location[0]) if location else ""
    return (
        name.upper() if name in ("", "prompt", "image", "video") else "--" + name.replace("_", "-")
    )


def _resolve_aliases(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with aliases renamed, and `width` and `height` merged into `size`."""
    if _ALIASED_KEYS.isdisjoint(values):
        return values
    values = dict(values)
    aliased_values = [
        (key, name, values.pop(key)) for key, name in KEY_ALIASES.items() if key in values
    ]
    if dimensions := [values.pop(key) for key in ("width", "height") if key in values]:
        aliased_values.append(("a width or height", "size", f"{dimensions[0]}x{dimensions[-1]}"))
    for key, name, value in aliased_values:
        if name in values:
            raise InputError(f"give {name} or {key}, not both")
        values[name] = value
    return values


def _fill_missing_dimension(flags: dict[str, Any], size: object) -> dict[str, Any]:
    """Complete a lone `--width` or `--height` with the other dimension of `size`."""
    if size is None or len(flags.keys() & _DIMENSION_KEYS) != 1:
        return flags
    # The flag overrides `size`, so an invalid `size` is not an error.
    with suppress(InputError):
        return validate_as(SizeField, size, str)._asdict() | flags
    return flags


def _get_cleared_keys(flags: dict[str, Any]) -> dict[str, None]:
    """Return the keys that `flags` clear, each mapped to None.

    `--no-fast` and `--refiner none` give the same job as omitting those keys. `--fast` and
    `--exact` each override the other in a file.
    """
    keys = [key for key in ("fast", "exact", "literal") if flags.get(key) is False]
    for key, opposite in (("fast", "exact"), ("exact", "fast")):
        if flags.get(key) is True and opposite not in flags:
            keys.append(opposite)
    model_keys = "vae", "lora", "embedding", "refiner", "control", "reference"
    keys += [key for key in model_keys if flags.get(key) in ("none", ["none"])]
    if "refiner" in keys:
        keys.append("refiner_from")
    if "control" in keys:
        keys.append("control_image")
    if "reference" in keys:
        keys += ["reference_mode", "ip_adapter"]
    return dict.fromkeys(keys)


def _resolve_relative_path(directory: Path, raw_path: str, annotation: PathAnnotation) -> str:
    """Resolve `raw_path` against `directory`, unless it is a name rather than a path."""
    path = directory / parse_path(raw_path)
    if raw_path.startswith(REFERENCE_PREFIX) and not os.path.lexists(path):
        return raw_path
    exists = path.is_file() if annotation.uses_search_directory else is_local_path(raw_path, path)
    return str(path.absolute()) if annotation.kind == "file" or exists else raw_path


def is_local_path(raw_path: str, path: Path) -> bool:
    """Return whether `raw_path` refers to a local file or model directory.

    A directory needs a model config, so an output directory named `mini` does not shadow that
    catalog name.
    """
    config_names = "model_index.json", "config.json"
    return (
        raw_path.startswith(".")
        or path.is_file()
        or any((path / config_name).is_file() for config_name in config_names)
    )


def merge_job[J: Job](
    job_class: type[J],
    values: dict[str, Any],
    directory: Path,
    flags: dict[str, Any],
    format_location: LocationFormatter,
) -> J:
    """Build a `job_class` from `values`, with `flags` overriding them in every scene.

    Flags that `job_class` does not accept are ignored.
    """

    def format_source(location: Location) -> str:
        return (
            format_flag_location(location)
            if location and location[0] in flags
            else format_location(location)
        )

    try:
        values = map_paths(
            job_class, _resolve_aliases(values), partial(_resolve_relative_path, directory)
        )
    except InputError as error:
        raise create_located_error(format_location(error.location), error) from None
    flags = _fill_missing_dimension(flags, values.get("size"))
    dimensions = {key: flags[key] for key in flags.keys() & _DIMENSION_KEYS}
    flags = {
        key: value
        for key, value in _resolve_aliases(flags).items()
        if job_class.accepts_flag(key, values)
    }
    if flags:
        flags |= _get_cleared_keys(flags)
    if flags.keys() & _SHAPE_KEYS and job_class.has_field("size"):
        values = {key: value for key, value in values.items() if key not in _SHAPE_KEYS}
    if job_class is AnimationJob and "recipe" in values:
        recipe = str(values.pop("recipe"))
        validate_as(AnimationJob, {"scenes": [{}]} | values, format_source)
        # Pass width and height separately, since the recipe may set the other dimension.
        if dimensions:
            flags = {key: flags[key] for key in flags.keys() - {"size"}} | dimensions
        try:
            return cast(
                J, load_animation_job(YamlDocument(directory / parse_path(recipe)), values | flags)
            )
        except InputError as error:
            raise create_located_error(format_location(()), error) from None

    job = validate_as(job_class, values | flags, format_source)
    if isinstance(job, AnimationJob):
        overridden = dict.fromkeys(flags.keys() & set(SCENE_KEYS))
        # A generated scene with another model does not inherit these from the recipe.
        sampling = {key: getattr(job, key) for key in overridden.keys() & {"steps", "guidance"}}
        scenes = tuple(
            scene.model_copy(update=overridden | sampling if scene.task else overridden)
            for scene in job.scenes
        )
        return cast(J, job.model_copy(update={"scenes": scenes}))
    return job


def load_animation_job(document: YamlDocument, flags: dict[str, Any]) -> AnimationJob:
    if "recipe" in document.values:
        raise InputError(f"{document.format_location(('recipe',))}: a recipe cannot name another")
    directory = document.path.parent
    return merge_job(
        AnimationJob,
        document.values,
        directory=directory,
        flags=flags | {"task": "animate"},
        format_location=document.format_location,
    )


@contextmanager
def locate_errors_in_document(document: YamlDocument, flags: Collection[str]) -> Iterator[None]:
    """Add the line number in `document` to errors raised during planning.

    These errors appear only after the model is resolved or the frame parameters are evaluated.
    """
    try:
        yield
    except InputError as error:
        if not error.location or error.location[-1] in flags:
            raise
        # A scene inherits unset keys from the top level of the recipe.
        candidates = error.location, error.location[-1:], error.location[:2]
        if location := next(filter(document.has_location, candidates), None):
            raise create_located_error(document.format_location(location), error) from None
        raise
