"""Public names for a study's input files. Studies are shared, so they must contain no paths."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePath

from kgen.compare.axes import NONE, Axes
from kgen.compare.study import FORMAT_VERSION, Study
from kgen.core.atomic import iter_numbered_paths
from kgen.core.types import parse_path
from kgen.recipes.annotations import InputFile, PathAnnotation, PathMapper, map_paths
from kgen.storage.migrations.studies import convert_study_v1_to_v2
from kgen.tasks.registry import TASKS

_WEIGHT_SUFFIXES = ".safetensors", ".ckpt", ".gguf", ".pt", ".pth", ".bin"


def get_input_path(raw_name: str, annotation: PathAnnotation) -> Path | None:
    """Return the absolute path of `raw_name`, or None for a catalog name or a hub repository."""
    path = parse_path(raw_name)
    is_path = (
        annotation.kind == "file"
        or annotation.uses_search_directory
        or raw_name.startswith((".", "~"))
        or path.is_absolute()
        or path.suffix.lower() in _WEIGHT_SUFFIXES
        or len(path.parts) > 2
        or (len(path.parts) == 2 and path.exists())
    )
    return Path(os.path.abspath(path)) if is_path else None  # noqa: PTH100


def map_value(key: str, raw_value: str, map_path: PathMapper) -> str:
    """Apply `map_path` to the file name in `raw_value`, preserving any weight suffix verbatim."""
    if raw_value == NONE:
        return raw_value
    if key == "recipe":
        return map_path(raw_value, InputFile)
    result = raw_value

    def replace_name(raw_name: str, annotation: PathAnnotation) -> str:
        nonlocal result
        result = raw_value.replace(raw_name, map_path(raw_name, annotation), 1)
        return raw_name

    if job_type := next(
        (task.job_class for task in TASKS.values() if task.job_class.has_field(key)), None
    ):
        map_paths(job_type, {key: raw_value}, replace_name)
    return result


def map_axes(axes: Axes, map_path: PathMapper) -> Axes:
    return {
        key: [map_value(key, value, map_path) for value in values] for key, values in axes.items()
    }


class InputCollector(list[Path]):
    """An identity `PathMapper` that collects the paths that it is called with."""

    def __call__(self, raw_name: str, annotation: PathAnnotation) -> str:
        if path := get_input_path(raw_name, annotation):
            self.append(path)
        return raw_name


class PublicNames:
    """Maps each path to its base name. Equal base names are numbered, as in `ink-2.safetensors`."""

    def __init__(self, paths: Iterable[Path]) -> None:
        # A file in the working directory keeps its name, since commands are usually run there.
        directory = Path.cwd()
        unique_paths = sorted(dict.fromkeys(paths), key=lambda path: path.parent != directory)
        paths_by_name = {path.name: path for path in reversed(unique_paths)}
        self.renamed: dict[Path, str] = {}
        candidates = {name: iter_numbered_paths(Path(name)) for name in paths_by_name if name}
        for path in unique_paths:
            if paths_by_name[path.name] != path:
                name = next(
                    candidate.name
                    for candidate in candidates[path.name]
                    if candidate.name not in paths_by_name
                )
                paths_by_name[name], self.renamed[path] = path, name

    def get_argument(self, raw_name: str, annotation: PathAnnotation) -> str:
        """Return the name for a command. `./` distinguishes a file from a flag or catalog name."""
        if (path := get_input_path(raw_name, annotation)) is None:
            return raw_name
        name = self.renamed.get(path, path.name)
        return name if annotation.uses_search_directory else f"./{name}"

    def get_label(self, raw_name: str, annotation: PathAnnotation) -> str:
        argument = self.get_argument(raw_name, annotation)
        return PurePath(argument).name if annotation.kind == "file" else argument


def migrate_study(study: Study) -> Study:
    """Return `study` in the current format, with public names in place of input paths."""
    if study.format == FORMAT_VERSION:
        return study
    values = study.model_dump()
    # The first pass only collects the paths, which determine the public names.
    collector = InputCollector()
    convert_study_v1_to_v2(values, map_value, map_label=collector, map_argument=collector)
    names = PublicNames(collector)
    converted_values = convert_study_v1_to_v2(
        values, map_value, map_label=names.get_label, map_argument=names.get_argument
    )
    return Study.model_validate(converted_values)
