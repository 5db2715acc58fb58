"""Reads the `dataset.toml` of kohya's sd-scripts (docs/config_README-en.md there).

A key in `[[datasets.subsets]]` overrides that of `[[datasets]]`, which overrides `[general]`.
"""

import json
import math
import os
import random
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from kgen.core.types import parse_path
from kgen.errors import InputError
from kgen.media.datasets.captions import split_caption
from kgen.recipes.importers.batch_file import MAX_BATCH_BYTES, parse_json_rows
from kgen.recipes.yaml_loader import read_text, validate_as

CONFIG_NAME = "dataset.toml"
MAX_SUBSETS = 1_000
MAX_WILDCARD_CAPTIONS = 32  # per caption line; each one is encoded and stored

_WILDCARD_TOKEN = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")


def _parse_resolution(value: Any) -> Any:
    """Accept 512, [512, 768] and the command line's "512,768"."""
    dimensions = value.split(",") if isinstance(value, str) else value
    dimensions = dimensions if isinstance(dimensions, list) else [dimensions]
    return dimensions * 2 if len(dimensions) == 1 else dimensions


Resolution = Annotated[int, Field(ge=64, le=4096)]


class Subset(BaseModel):
    """The keys that kgen uses, spelled as in kohya. `model_extra` holds all others."""

    model_config = ConfigDict(extra="allow", frozen=True)

    image_dir: Annotated[str, Field(min_length=1)]
    metadata_file: str | None = None
    is_reg: bool = False
    num_repeats: Annotated[int, Field(ge=0)] = 1
    class_tokens: str = ""
    caption_extension: str = ""
    caption_prefix: str = ""
    caption_suffix: str = ""
    caption_separator: str = ","
    keep_tokens_separator: str = ""
    secondary_separator: str = ""
    enable_wildcard: bool = False
    resolution: (
        Annotated[tuple[Resolution, Resolution], BeforeValidator(_parse_resolution)] | None
    ) = None
    batch_size: Annotated[int, Field(ge=1, le=1024)] | None = None
    caption_dropout_rate: Annotated[float, Field(ge=0, le=1)] | None = None

    def format_caption(self, caption: str) -> str:
        """Apply the prefix, suffix, separators and wildcards to each line of `caption`."""
        lines = []
        for original in split_caption(caption, "random"):
            line = f"{self.caption_prefix} {original} {self.caption_suffix}"
            if self.keep_tokens_separator:
                parts = (part.strip(", ") for part in line.split(self.keep_tokens_separator))
                line = ", ".join(filter(None, parts))
            if self.secondary_separator:
                line = line.replace(self.secondary_separator, self.caption_separator)
            lines += _expand_wildcards(line) if self.enable_wildcard else [line]
        return "\n".join(filter(None, (" ".join(line.split()) for line in lines)))


def _expand_wildcards(line: str) -> list[str]:
    """Return every choice of `{a|b}`, or a seeded sample. `{{` and `}}` are literal braces."""
    options = []
    for index, token in enumerate(_WILDCARD_TOKEN.split(line)):
        if index % 2 == 0:
            options.append([token])
        else:
            options.append([token[0]] if token in ("{{", "}}") else token[1:-1].split("|"))
    if math.prod(map(len, options)) <= MAX_WILDCARD_CAPTIONS:
        return list(map("".join, product(*options)))
    generator = random.Random(line)
    return ["".join(map(generator.choice, options)) for _ in range(MAX_WILDCARD_CAPTIONS)]


def _load_document(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        message = f"{path} is not valid TOML: {error}"
        if position := re.search(r"\(at line (\d+)", str(error)):
            line = text.split("\n")[int(position[1]) - 1].strip()
            message += f", in {line[:80]!r}"  # repr() shows a no-break space as \xa0
            if "\\" in line:
                message += "; put a Windows path in single quotes"
        raise InputError(message) from None


def _has_subsets(path: Path) -> bool:
    try:
        datasets = _load_document(path).get("datasets")
    except InputError:
        if path.name.lower() == CONFIG_NAME:
            raise
        return False
    return isinstance(datasets, list) and any(
        isinstance(dataset, dict) and "subsets" in dataset for dataset in datasets
    )


def find_config(directory: Path) -> Path | None:
    """Return the kohya dataset config directly in `directory`, if there is one."""
    candidates = sorted(directory.glob("[!.]*.toml", case_sensitive=False))
    paths = [path for path in candidates if path.is_file() and _has_subsets(path)]
    paths = [path for path in paths if path.name.lower() == CONFIG_NAME] or paths
    if len(paths) > 1:
        raise InputError(
            f"{directory} has several dataset configs ({paths[0].name}, {paths[1].name}); "
            "give one of those files in place of the directory"
        )
    return paths[0] if paths else None


@dataclass(frozen=True)
class KohyaConfig:
    path: Path
    subsets: tuple[tuple[int, Subset], ...]  # each with the index of its `[[datasets]]`
    unused_keys: tuple[str, ...]

    def resolve_path(self, key: str, value: str) -> tuple[Path, bool]:
        """Return the path that `value` names, and whether it was found at another location.

        kohya resolves a relative path from the working directory. A config is often copied with its
        images, so a path from another machine is matched by its last components.
        """
        directory = Path(os.path.abspath(self.path.parent))  # noqa: PTH100
        configured_path = parse_path(value.replace("\\", "/"))
        for path in directory / configured_path, configured_path:
            if path.exists():
                return Path(os.path.abspath(path)), False  # noqa: PTH100
        parts = [part for part in configured_path.parts if part not in ("/", "..")]
        for start in range(len(parts)):
            for base in directory, directory.parent:
                is_inside = base == directory or parts[start] == directory.name
                if is_inside and (path := base.joinpath(*parts[start:])).exists():
                    return path, True
        raise InputError(f"{self.path}: {key} {value} does not exist; correct it")

    def get_settings(self) -> tuple[dict[str, Any], list[str]]:
        """Return the training settings that all subsets agree on, and the keys that differ."""
        subsets = [subset for _, subset in self.subsets if subset.num_repeats and not subset.is_reg]
        settings, conflicts = {}, []
        for key in "resolution", "batch_size", "caption_dropout_rate", "enable_wildcard":
            values = {getattr(subset, key) for subset in subsets} - {None}
            if len(values) > 1:
                conflicts.append(key)
            elif values:
                settings[key] = values.pop()
        return settings, conflicts


def read_config(path: Path) -> KohyaConfig:
    document = _load_document(path)

    def validate_at(expected_type: Any, value: object, table: str) -> Any:
        def format_location(location: tuple[str | int, ...]) -> str:
            return ", ".join([str(path), table, *map(str, location[:1])])

        return validate_as(expected_type, value, format_location)

    general = validate_at(dict[str, Any], document.pop("general", {}), "[general]")
    datasets = validate_at(list[dict[str, Any]], document.pop("datasets", []), "[[datasets]]")
    subsets: list[tuple[int, Subset]] = []
    for index, dataset in enumerate(datasets):
        tables = dataset.pop("subsets", [])
        for table in validate_at(list[dict[str, Any]], tables, "[[datasets.subsets]]"):
            label = f"subset {len(subsets) + 1}"
            subset = validate_at(Subset, general | dataset | table, label)
            subsets.append((index, subset))
            if len(subsets) > MAX_SUBSETS:
                raise InputError(f"{path} is past the limit of {MAX_SUBSETS:,} subsets")
    if not subsets:
        raise InputError(
            f"{path} has no [[datasets.subsets]]; give a kohya dataset config or a directory"
        )
    unused_keys = {*document, *(key for _, subset in subsets for key in subset.model_extra or ())}
    return KohyaConfig(path, tuple(subsets), tuple(sorted(unused_keys)))


def read_metadata_file(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each image's base name, with or without an extension, and its caption and tags."""
    text = read_text(path, MAX_BATCH_BYTES)
    try:
        if path.suffix.lower() == ".jsonl":
            entries = {row.get("image_path"): row for _, row in parse_json_rows(text)}
        else:
            entries = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    entries = validate_as(dict[str, dict[str, Any]], entries, lambda _: str(path))
    for key, entry in entries.items():
        caption, tags = entry.get("caption") or "", entry.get("tags") or ""
        if not (isinstance(caption, str) and isinstance(tags, str)):
            raise InputError(f"{path}, {key}: caption and tags should be strings")
        lines = (", ".join(filter(None, (line, tags))) for line in caption.splitlines() or [""])
        yield PureWindowsPath(key).name, "\n".join(lines)
