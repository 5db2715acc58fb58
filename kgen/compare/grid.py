"""The Cartesian product of prompts and variants: one job per cell, and one seed per row."""

import json
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kgen.batch.items import MAX_ERRORS, raise_input_errors
from kgen.compare.axes import NONE, Axes, Variant, format_variant_label, list_variants
from kgen.compare.prompts import CATEGORY_KEY, PromptSet
from kgen.core.types import parse_path
from kgen.errors import InputError, Location
from kgen.recipes.fields import Count
from kgen.recipes.importers.batch_file import format_unused_keys
from kgen.recipes.importers.key_aliases import UNUSED_KEY
from kgen.recipes.jobs import Job
from kgen.recipes.lines import Row
from kgen.recipes.prompts.emphasis import strip_emphasis
from kgen.recipes.prompts.resolution import resolve_prompts
from kgen.recipes.yaml_loader import create_located_error, validate_as
from kgen.storage.fingerprints import SOURCES, check_sources
from kgen.tasks.events import EventCallback, Note
from kgen.tasks.registry import parse_job

MAX_CELLS = 100_000
_SIZE_KEYS = {"width": "size", "height": "size"}


class Trial(NamedTuple):
    """The jobs for one prompt and seed, one per variant."""

    line_number: int
    # The plain-text prompt of each job, for voters and the alignment model.
    prompts: list[str]
    category: str | None
    prompt_key: str  # Trials with equal keys count as one prompt in the statistics.
    jobs: list[Job]


def build_batch_row(job: Job) -> dict[str, Any]:
    """Return the batch row that reproduces `job`, regardless of the configured default model."""
    values = job.model_dump(mode="json", exclude_defaults=True)
    return {"task": job.task, "model": job.model_name} | values


def _get_plain_prompt(job: Job) -> str:
    unstyled_job = job.model_copy(update={"style": None}) if job.has_field("style") else job
    prompts = dict.fromkeys(
        strip_emphasis(prompt_pair.prompt).strip()
        for prompt_pair in resolve_prompts(unstyled_job)[0]
    )
    return " → ".join(filter(None, prompts)) or job.title


class Grid:
    """The jobs of a study. Cell indices are row-major: trials are rows, variants are columns."""

    def __init__(
        self, prompts: PromptSet, axes: Axes, flags: dict[str, Any], on_event: EventCallback
    ) -> None:
        if conflicting_key := min(axes.keys() & flags.keys() - {"lora"}, default=None):
            raise InputError(
                f"give --{conflicting_key.replace('_', '-')} or --vary {conflicting_key}, not both"
            )
        # The seed axis adds trials instead of variants, unless no other axis varies.
        non_seed_axes = {key: values for key, values in axes.items() if key != "seed"}
        self.axes = non_seed_axes if len(list_variants(non_seed_axes)) > 1 else axes
        self._seed_variants = list_variants(
            {key: axes[key] for key in axes.keys() - self.axes.keys()}
        )
        self.variants = list_variants(self.axes)
        self.credit = prompts.credit
        self._source = prompts.source
        self._flags = flags
        self._seed_offsets = Counter[str]()
        self.trials = self._expand_rows(prompts.rows, on_event)

    def _format_location(self, line_number: int, variant: Variant) -> str:
        locations = (
            f"{self._source}, line {line_number}" if self._source else "",
            format_variant_label(variant),
        )
        return ", with ".join(filter(None, locations))

    def get_cell(self, index: int) -> tuple[Trial, Variant, Job]:
        row, column = divmod(index, len(self.variants))
        return self.trials[row], self.variants[column], self.trials[row].jobs[column]

    def get_cell_location(self, index: int) -> str:
        trial, variant, _ = self.get_cell(index)
        return self._format_location(trial.line_number, variant)

    def iter_batch_rows(self) -> Iterator[Row]:
        """Return one batch row per cell, sorted by model and variant to minimize model loads.

        Each row's line number is its cell index.
        """
        cells = list(enumerate(job for trial in self.trials for job in trial.jobs))
        cells.sort(key=lambda cell: (cell[1].model_name, cell[0] % len(self.variants)))
        return (Row(index, build_batch_row(job)) for index, job in cells)

    def _get_seed_count(self, row: Row) -> int:
        count = self._flags.get("count", row.values.get("count", 1))
        location = (
            "--count" if "count" in self._flags else f"{self._format_location(row.line, {})}: count"
        )
        return validate_as(Count, count, lambda _: location)

    def _expand_rows(self, rows: list[Row], on_event: EventCallback) -> list[Trial]:
        if (
            sum(map(self._get_seed_count, rows)) * len(self._seed_variants) * len(self.variants)
            > MAX_CELLS
        ):
            raise InputError(f"the study is past the limit of {MAX_CELLS} results; split it")
        # Keyed by batch row to drop duplicates, whose votes would count twice.
        trials: dict[str, Trial] = {}
        errors: dict[str, str] = {}
        for row in rows:
            try:
                for seed in self._seed_variants:
                    for trial in self._build_trials(row, seed):
                        trials.setdefault(json.dumps(build_batch_row(trial.jobs[0])), trial)
            # Errors are keyed by cause, so an invalid value is reported once for all lines.
            except InputError as error:
                errors.setdefault(str(error.__cause__ or error), str(error))
            if len(errors) >= MAX_ERRORS:
                break
        raise_input_errors(errors.values())
        unused_keys = [key for row in rows for key in row.values.get(UNUSED_KEY, ())]
        if any("output" in row.values for row in rows):
            unused_keys.append("output")
        if unused_keys:
            on_event(Note(format_unused_keys(dict.fromkeys(unused_keys))))
        return list(trials.values())

    def _build_job(self, row: Row, variant: Variant) -> Job:
        """Build the job of one cell. `variant` acts as flags, overriding row and scene values."""
        values = {
            key: value
            for key, value in row.values.items()
            if key not in ("output", "count", CATEGORY_KEY)
        }
        sources = values.pop(SOURCES, None)
        values.pop(UNUSED_KEY, None)
        flags = {key: value for key, value in self._flags.items() if key != "count"}
        for key, value in variant.items():
            if key == "recipe":
                values[key] = str(parse_path(value).absolute())
            elif key == "prompt":
                flags[key] = value.replace("{prompt}", str(values.get(key, "")))
            elif key == "lora" and key in flags:
                if value != NONE:
                    flags[key] = [*flags[key], value]
            else:
                flags[key] = None if value == NONE and key not in ("refiner", "control") else value

        def get_innermost_key(location: Location) -> str:
            return next((key for key in reversed(location) if isinstance(key, str)), "")

        try:
            job = parse_job(
                values, self._source.parent if self._source else Path(), flags, get_innermost_key
            )
            for key in variant.keys() - {"recipe"}:
                if not job.has_field(_SIZE_KEYS.get(key, key)):
                    raise InputError(f"{job.task} has no {key} to vary")
            check_sources(job, sources, flags)
        except InputError as error:
            raise create_located_error(self._format_location(row.line, variant), error) from error
        return job

    def _build_trials(self, row: Row, seed: Variant) -> Iterator[Trial]:
        jobs = [self._build_job(row, variant | seed) for variant in self.variants]
        variants_by_row: dict[str, Variant] = {}
        for job, variant in zip(jobs, self.variants, strict=True):
            if (
                first_variant := variants_by_row.setdefault(
                    json.dumps(build_batch_row(job)), variant
                )
            ) is not variant:
                raise create_located_error(
                    self._format_location(row.line, variant),
                    f"it is the same as {format_variant_label(first_variant)}",
                )
            if job.produces_video != jobs[0].produces_video:
                raise create_located_error(
                    self._format_location(row.line, variant), "images and videos cannot be compared"
                )
        # Captions use the row's original prompt, unless only the variants define one.
        caption_jobs = jobs[:1] * len(jobs)
        if "prompt" in self.axes and "prompt" in row.values:
            original_prompt = {"prompt": str(row.values["prompt"])}
            caption_jobs = [jobs[0].model_copy(update=original_prompt)] * len(jobs)
        elif self.axes.keys() & {"prompt", "recipe"}:
            caption_jobs = jobs
        first_caption_job = caption_jobs[0]
        prompt_key = str(
            [getattr(first_caption_job, key, None) for key in ("title", "image", "video")]
        )
        category = str(row.values.get(CATEGORY_KEY, "")).strip() or None
        # The default seed is a hash of the prompt, so it is stable when prompts are added, and
        # different prompts get independent noise.
        count = self._get_seed_count(row)
        first_row_json = next(iter(variants_by_row))
        default_seed = (
            zlib.crc32(ascii(first_caption_job.title).encode()) % 1_000_000
            + self._seed_offsets[first_row_json]
        )
        self._seed_offsets[first_row_json] += count
        for index in range(count):
            seeded_jobs = [
                job.with_single_seed((default_seed if job.seed is None else job.seed) + index)
                for job in jobs
            ]
            try:
                prompts = [  # Wildcards are expanded with each job's seed.
                    _get_plain_prompt(caption_job.with_single_seed(job.seed or 0))
                    for caption_job, job in zip(caption_jobs, seeded_jobs, strict=True)
                ]
            except InputError as error:
                raise create_located_error(self._format_location(row.line, {}), error) from None
            yield Trial(
                row.line, prompts, category=category, prompt_key=prompt_key, jobs=seeded_jobs
            )
