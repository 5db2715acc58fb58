"""Validate one row of a batch, and find its ID and its references to other rows."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from kgen.errors import InputError, Location
from kgen.recipes.annotations import REFERENCE_PREFIX, PathAnnotation, iter_paths
from kgen.recipes.fields import Seed, Text
from kgen.recipes.importers.key_aliases import ID_KEY, UNUSED_KEY, normalize_key
from kgen.recipes.jobs import ImageJob, Job
from kgen.recipes.lines import Row
from kgen.recipes.merge import LocationFormatter
from kgen.recipes.yaml_loader import validate_as
from kgen.storage.fingerprints import SOURCES, check_sources
from kgen.tasks.registry import parse_job

MAX_SIMILAR_JOBS = 1024

type RowFormatter = Callable[[int], str]  # Formats a line number for messages.


@dataclass(slots=True)
class ParsedRow:
    line: int
    id: str | None
    job: Job | None = None  # None for an invalid row, which other rows may still refer to.
    job_values: dict[str, Any] = field(default_factory=dict)  # The job's non-default JSON values.
    output: str | None = None
    unused_values: dict[str, Any] | None = None
    paths: Sequence[tuple[str, str, PathAnnotation]] = ()  # See `iter_paths`.
    referenced_ids: Sequence[str] = ()
    first_index: int = 1  # The value of `{index}` for its first result.


def get_referenced_id(raw_value: str, annotation: PathAnnotation) -> str | None:
    """Return the ID in `@id`. An existing file with that name takes precedence."""
    is_reference = (
        raw_value.startswith(REFERENCE_PREFIX)
        and annotation.may_be_result
        and not os.path.lexists(raw_value)
    )
    return raw_value.removeprefix(REFERENCE_PREFIX) if is_reference else None


def split_row_id(row: Row) -> ParsedRow:
    """Return a row without a job. The importer lists `id` as unused, since no job has that key."""
    if not (unused_values := row.values.get(UNUSED_KEY)):
        return ParsedRow(row.line, None)
    unused_values = dict(unused_values)
    key = next((key for key in unused_values if normalize_key(key) == ID_KEY), None)
    if key is None or not isinstance(unused_values[key], str | int | float):
        return ParsedRow(row.line, None, unused_values=unused_values)
    row_id = str(unused_values.pop(key)).strip().removeprefix(REFERENCE_PREFIX)
    return ParsedRow(row.line, row_id or None, unused_values=unused_values or None)


class _PromptAndSeed(TypedDict):
    prompt: Text
    seed: Seed | None


class _ParsedJob(NamedTuple):
    job: Job
    job_values: dict[str, Any]
    paths: Sequence[tuple[str, str, PathAnnotation]]
    referenced_ids: Sequence[str]


class RowParser:
    """Validates in full only the first of the image rows that differ just in prompt and seed."""

    def __init__(self, directory: Path, flags: dict[str, Any], format_row: RowFormatter) -> None:
        """The rows' paths are relative to `directory`, and `flags` override their values."""
        self._directory, self._flags, self._format_row = directory, flags, format_row
        self._similar_jobs: dict[str, _ParsedJob] = {}

    def parse_job(self, row: Row, parsed_row: ParsedRow) -> None:
        """Complete `parsed_row` with the job of `row`."""
        values = dict(row.values)
        values.pop(UNUSED_KEY, None)
        output, sources = values.pop("output", None), values.pop(SOURCES, None)
        parsed_job = self._parse_values(values, row.line)
        try:
            check_sources(parsed_job.job, sources, self._flags)
            if not (output is None or (isinstance(output, str) and output not in ("", "-"))):
                raise InputError("output should be a file, or a directory ending in /")
        except InputError as error:
            raise InputError(f"{self._format_row(row.line)}: {error}") from None
        parsed_row.job, job_values, parsed_row.paths, parsed_row.referenced_ids = parsed_job
        parsed_row.job_values, parsed_row.output = dict(job_values), output

    def _parse_values(self, values: dict[str, Any], line: int) -> _ParsedJob:
        def format_location(location: Location) -> str:
            keys = [key for key in location if isinstance(key, str)]
            return ": ".join([self._format_row(line), *keys[-1:]])

        similarity_key = repr(values | {"prompt": bool(values.get("prompt")), "seed": None})
        if similar_job := self._similar_jobs.get(similarity_key):
            return self._replace_prompt_and_seed(similar_job, values, format_location)
        job = parse_job(values, self._directory, flags=self._flags, format_location=format_location)
        job_values = job.model_dump(mode="json", exclude_defaults=True)
        paths = list(iter_paths(type(job), job_values))
        row_ids = (get_referenced_id(raw_value, annotation) for _, raw_value, annotation in paths)
        parsed_job = _ParsedJob(
            job, job_values, paths, [row_id for row_id in row_ids if row_id is not None]
        )
        if isinstance(job, ImageJob) and values.get("prompt") and "prompt" not in self._flags:
            if len(self._similar_jobs) >= MAX_SIMILAR_JOBS:
                self._similar_jobs.clear()
            self._similar_jobs[similarity_key] = parsed_job
        return parsed_job

    def _replace_prompt_and_seed(
        self, parsed_job: _ParsedJob, values: dict[str, Any], format_location: LocationFormatter
    ) -> _ParsedJob:
        seed = parsed_job.job.seed if "seed" in self._flags else values.get("seed")
        updates = validate_as(
            _PromptAndSeed, {"prompt": values["prompt"], "seed": seed}, format_location
        )
        job_values = parsed_job.job_values | updates
        if updates["seed"] is None:
            del job_values["seed"]
        return _ParsedJob(parsed_job.job.model_copy(update=updates), job_values, *parsed_job[2:])
