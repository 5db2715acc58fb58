"""The layout of a study directory, and the schema of study.json, which describes each cell."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from kgen.compare.axes import format_variant_label, list_variants
from kgen.core.atomic import convert_write_errors
from kgen.core.hashing import FINGERPRINT_DIGITS, compute_fingerprint
from kgen.core.ownership import OwnedDirectory
from kgen.errors import InputError
from kgen.models.checkpoints.digests import hash_file
from kgen.recipes.fields import FrozenModel
from kgen.recipes.yaml_loader import read_text, validate_as

FORMAT_VERSION = 2  # Applies to study.json and to vote files.
MAX_STUDY_BYTES = 500_000_000
MANIFEST_FILE = "study.json"
REPORT_FILE = "report.html"
LOCK_FILE = ".kgen-study.lock"
RESULTS_DIRECTORY = "results"
PREVIEWS_DIRECTORY = "previews"
BALLOT_DIRECTORY = "ballot"
VOTES_DIRECTORY = "votes"
BALLOT_PAGE = f"{BALLOT_DIRECTORY}/index.html"

HexId = Annotated[str, Field(pattern=rf"^[0-9a-f]{{{FINGERPRINT_DIGITS}}}$")]
COPY_PATTERN = rf"^[0-9a-f]{{{FINGERPRINT_DIGITS}}}\.(jpg|mp4)$"
CopyName = Annotated[str, Field(pattern=COPY_PATTERN)]


class StoredModel(FrozenModel):
    """Base class of the JSON files of a study. Each field's alias is its stored key."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class Cell(StoredModel):
    # Relative to RESULTS_DIRECTORY.
    file_name: Annotated[str, Field(alias="file")]
    # A content hash keyed by the study's secret, so it does not reveal the variant.
    blind_id: Annotated[HexId, Field(alias="code")]
    command: Annotated[str, Field(alias="command")]
    seconds: Annotated[float | None, Field(alias="seconds")]
    # True if `seconds` includes model loading.
    includes_load_time: Annotated[bool, Field(alias="loading")]
    # Set only if the cells of a case have different prompts.
    prompt: Annotated[str | None, Field(alias="prompt")] = None

    @property
    def is_video(self) -> bool:
        return not self.file_name.endswith(".png")


class Case(StoredModel):
    """One prompt and seed, with one cell per variant. The cell of a failed job is None."""

    # Empty if the cells have individual prompts.
    prompt: Annotated[str, Field(alias="prompt")]
    category: Annotated[str | None, Field(alias="category")]
    # Cases with equal IDs count as one prompt in the statistics.
    prompt_id: Annotated[int, Field(alias="subject")]
    # None if the variants differ by seed.
    seed: Annotated[int | None, Field(alias="seed")]
    cells: Annotated[list[Cell | None], Field(alias="cells")]
    # The blind copy names of the inputs that all cells have in common.
    sources: Annotated[list[CopyName], Field(alias="sources")] = Field(default_factory=list)

    def get_prompt(self, cell: Cell) -> str:
        return self.prompt if cell.prompt is None else cell.prompt


class Study(StoredModel):
    format: Annotated[int, Field(alias="format")] = FORMAT_VERSION
    secret: Annotated[HexId, Field(alias="secret")]
    axes: Annotated[dict[str, list[str]], Field(alias="axes")]
    credit: Annotated[str, Field(alias="credit")]
    cases: Annotated[list[Case], Field(alias="cases")]

    @property
    def study_id(self) -> str:
        """The public ID that links vote files to this study."""
        return compute_fingerprint(self.secret)

    @cached_property
    def labels(self) -> list[str]:
        return list(map(format_variant_label, list_variants(self.axes)))

    def iter_cells(self) -> Iterator[tuple[Case, int, Cell]]:
        """Yield (case, variant index, cell) for each cell that has a result."""
        for case in self.cases:
            yield from ((case, index, cell) for index, cell in enumerate(case.cells) if cell)

    @property
    def columns(self) -> list[str]:
        """The column labels, from the first axis. The other axes form the rows of each case."""
        key, values = next(iter(self.axes.items()))
        return [format_variant_label({key: value}) for value in values]

    def iter_rows(self) -> Iterator[tuple[Case, str, list[Cell | None]]]:
        """Yield (case, label, cells) per row. The label lists the remaining axes and the seed."""
        row_variants = list_variants(dict(list(self.axes.items())[1:]))
        for case in self.cases:
            seed = {} if case.seed is None else {"seed": str(case.seed)}
            for index, variant in enumerate(row_variants):
                yield (
                    case,
                    format_variant_label(variant | seed),
                    case.cells[index :: len(row_variants)],
                )


def compute_blind_id(path: Path, secret: str) -> str:
    return compute_fingerprint([secret, path.name, hash_file(path)])


def read_versioned_json[T](model_class: type[T], path: Path, description: str, max_bytes: int) -> T:
    """Read a JSON file as `model_class`, rejecting a `format` newer than FORMAT_VERSION."""
    text = read_text(path, max_bytes)
    values = None
    with suppress(ValueError, RecursionError):
        values = json.loads(text)
    if not isinstance(values, dict) or not isinstance(values.get("format"), int):
        raise InputError(f"{path} is no {description}, or is damaged")
    if values["format"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer kgen; upgrade to read it")
    return validate_as(
        model_class,
        values,
        lambda location: f"{path} is no {description}, or is damaged: {location[-1]}",
    )


def write_versioned_json(directory: OwnedDirectory, path: Path, model: StoredModel) -> None:
    directory.write_file(path, json.dumps(model.model_dump()).encode())


def read_study(study_directory: Path) -> Study:
    if not (study_directory / MANIFEST_FILE).is_file():
        raise InputError(
            f"{study_directory} has no {MANIFEST_FILE}; "
            "name a directory that `kgen compare` finished"
        )
    return read_versioned_json(Study, study_directory / MANIFEST_FILE, "study", MAX_STUDY_BYTES)


class KeyValueLog[T](dict[str, T]):
    """A dict backed by an append-only JSON Lines file, so entries survive a killed process."""

    def __init__(self, path: Path, parse_value: Callable[[Any], T]) -> None:
        self._path = path
        for line in path.read_bytes().splitlines() if path.exists() else ():
            # A full disk may have truncated the line.
            with suppress(ValueError, TypeError):
                name, value = json.loads(line)
                self[name] = parse_value(value)

    def add(self, name: str, value: T) -> None:
        self[name] = value
        with convert_write_errors(self._path), self._path.open("a", encoding="ascii") as file:
            file.write("\n" + json.dumps([name, value]))


class MetricLog(KeyValueLog[float]):
    def __init__(self, path: Path) -> None:
        super().__init__(path, float)
