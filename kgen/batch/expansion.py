"""Expand a batch's rows into items, and check everything that can be checked before any work."""

import marshal
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from kgen.batch.graph import sort_rows
from kgen.batch.items import (
    MAX_ERRORS,
    PER_IMAGE_KEYS,
    BatchItem,
    JobSettings,
    OutputRef,
    add_seed_to_digest,
    bind_references,
    compute_row_digest,
    hash_to_40_bits,
    raise_input_errors,
)
from kgen.batch.manifest import BatchManifest
from kgen.batch.naming import OutputName, OutputNamer, format_default_stem
from kgen.batch.rows import ParsedRow, RowFormatter, RowParser, get_referenced_id, split_row_id
from kgen.batch.seed_log import SeedLog
from kgen.core.hashing import compute_fingerprint
from kgen.errors import InputError, KgenError
from kgen.recipes.annotations import PathAnnotation, map_paths
from kgen.recipes.importers.batch_file import format_unused_keys
from kgen.recipes.importers.key_aliases import normalize_key
from kgen.recipes.jobs import Job
from kgen.recipes.lines import Row
from kgen.recipes.prompts.resolution import PromptTags, resolve_prompts
from kgen.recipes.prompts.styles import freeze_styles
from kgen.recipes.prompts.wildcard_expansion import expand_job_wildcards
from kgen.runtime.memory_check import ResourceReporter
from kgen.runtime.runner import RunOptions, plan_job
from kgen.storage.fingerprints import get_content_id
from kgen.storage.inputs import FileId, check_not_inputs, list_path_ids
from kgen.storage.metadata import describe_job
from kgen.storage.templates import get_job_fields
from kgen.tasks.events import EventCallback, Note
from kgen.tasks.planning import generate_random_seed

_PENDING_OUTPUT_PATH = "/what an earlier row makes"
_IMAGE_KEYS = "image", "end_image", "reference"
_VIDEO_KEYS = "video", "audio"


def _get_output_key(raw_value: str, annotation: PathAnnotation) -> str:
    """Return the absolute path, or "" for a bare name, which cannot refer to a row's output."""
    is_path = annotation.kind == "file" or "." in raw_value
    return os.path.abspath(raw_value) if is_path else ""  # noqa: PTH100


def _check_reference(key: str, raw_value: str, items: list[BatchItem]) -> None:
    if len(items) > 1:
        raise InputError(
            f"{raw_value} stands for one file, but line {items[0].line} makes {len(items)}; "
            "give that row a count of 1"
        )
    is_video = items[0].job.produces_video
    if key in (_IMAGE_KEYS if is_video else _VIDEO_KEYS):
        kind = "a video" if is_video else "an image"
        raise InputError(f"{key}: {raw_value} is {kind}, which `{key}` cannot be")


@dataclass(slots=True)
class _BoundRow:
    """A row whose references are replaced by paths, and whose default model is filled in."""

    row: ParsedRow
    job: Job
    job_values: dict[str, Any]
    references: tuple[OutputRef, ...]
    settings_key: int


class _RowExpander:
    """Expands each row after those whose results it reads."""

    def __init__(
        self,
        options: RunOptions,
        namer: OutputNamer,
        *,
        seed_log: SeedLog,
        resource_reporter: ResourceReporter | None,
    ) -> None:
        self._resource_reporter = resource_reporter
        self._options, self._namer, self._seed_log = options, namer, seed_log
        self._items_by_id: dict[str, list[BatchItem]] = {}
        # Keyed by absolute path. It has the items with an explicit name or a referenced ID.
        self._items_by_path: dict[str, BatchItem] = {}
        # The first line that reads each path that no earlier row writes.
        self._first_reader_lines: dict[str, int] = {}
        self._duplicate_counts: Counter[int] = Counter()
        self._default_models: dict[int, str] = {}  # Keyed by settings key.
        self._settings: dict[tuple[int, PromptTags], JobSettings] = {}
        self._identify = lru_cache(4096)(get_content_id)
        self._list_path_ids = lru_cache(4096)(list_path_ids)
        self.input_ids: set[FileId] = set()  # The inputs that no row of this batch writes.

    def expand_row(self, row: ParsedRow) -> list[BatchItem]:
        """Return the row's items, or none if it or a row that it refers to is invalid."""
        if row.job is None or not all(map(self._items_by_id.__contains__, row.referenced_ids)):
            return []
        items = list(self._iter_items(self._bind_row(row, row.job)))
        if row.id is not None:
            self._items_by_id.setdefault(row.id, items)
        return items

    def _find_references(self, row: ParsedRow) -> tuple[OutputRef, ...]:
        """Return the row's inputs that other rows generate, and register its other inputs."""
        references = []
        for key, raw_value, annotation in row.paths:
            if (row_id := get_referenced_id(raw_value, annotation)) is not None:
                _check_reference(key, raw_value, items := self._items_by_id[row_id])
                self._items_by_path[os.path.abspath(items[0].name)] = items[0]  # noqa: PTH100
                references.append(OutputRef(raw_value, items[0]))
            elif path := _get_output_key(raw_value, annotation):
                if path in self._items_by_path:
                    references.append(OutputRef(raw_value, self._items_by_path[path]))
                else:
                    self._first_reader_lines.setdefault(path, row.line)
                    self.input_ids |= self._list_path_ids(raw_value, annotation)
        return tuple(references)

    def _bind_row(self, row: ParsedRow, job: Job) -> _BoundRow:
        job_values = row.job_values
        if references := self._find_references(row):
            job_values = bind_references(type(job), job_values, references)
            job = job.model_validate(job_values | {"task": job.task})
        shared_values = [item for item in job_values.items() if item[0] not in PER_IMAGE_KEYS]
        settings_key = hash((job.task, "prompt" in job_values, repr(shared_values)))
        if job.model is None and job.has_field("model"):
            if settings_key not in self._default_models:
                self._default_models[settings_key] = job.model_name
            job_values["model"] = row.job_values["model"] = self._default_models[settings_key]
        return _BoundRow(row, job, job_values, references=references, settings_key=settings_key)

    def _iter_items(self, bound_row: _BoundRow) -> Iterator[BatchItem]:
        row, job, references = bound_row.row, bound_row.job, bound_row.references
        serialized_row = marshal.dumps(
            (job.task, row.job_values, row.id, row.output, row.unused_values)
        )
        stage = 1 + max(item.stage for _, item in references) if references else 0
        has_random_seed = job.seed is None
        first_seed = generate_random_seed() if job.seed is None else job.seed
        seeded_job = job.with_single_seed(first_seed) if has_random_seed else job
        has_wildcards = expand_job_wildcards(seeded_job) is not seeded_job
        has_random_wildcards = has_wildcards and has_random_seed
        for index in range(getattr(job, "count", 1)):
            seed = first_seed + index
            if has_wildcards or not index:
                single_job = (
                    expand_job_wildcards(job.with_single_seed(seed)) if has_wildcards else job
                )
                settings, row_digest = self._check_job(bound_row, single_job)
            digest = add_seed_to_digest(row_digest, None if has_random_seed else seed)
            if not index:
                duplicate_number = self._count_duplicate(f"{digest} {row.output}")
            item = BatchItem(
                line=row.line,
                serialized_row=serialized_row,
                index=index,
                duplicate_number=duplicate_number,
                seed=seed,
                has_random_seed=has_random_seed,
                has_wildcards=has_wildcards,
                settings=settings,
                name="",
                has_explicit_name=False,
                is_directory=False,
                references=references,
                stage=stage,
                known_digest=None if references or has_random_wildcards else digest,
            )
            # A default name must not depend on random wildcard choices.
            self._assign_name(
                item, bound_row, job if has_random_seed else single_job, digest=digest
            )
            if references:
                item.get_format_1_digest()  # Caching it bounds the recursion of a long chain.
            yield item

    def _assign_name(
        self, item: BatchItem, bound_row: _BoundRow, title_job: Job, *, digest: int
    ) -> None:
        row = bound_row.row

        def get_default_stem() -> str:
            key = f"{digest} {row.output} {item.duplicate_number} {item.index}"
            return format_default_stem(title_job.title, hash_to_40_bits(key))

        def get_name() -> OutputName:
            return self._namer.get_name(
                row,
                title_job,
                index=item.index,
                get_fields=lambda: self._get_template_fields(item, row),
                get_default_stem=get_default_stem,
            )

        name = get_name()
        if item.has_random_seed and self._namer.used_fields and self._depends_on_seed(item, row):
            row_key = f"{row.id or digest} {row.output} {item.index}"
            item.seed_key = compute_fingerprint([row_key, self._count_duplicate(row_key)])
            stored_seed = self._seed_log.find_seed(item.seed_key)
            if stored_seed is not None and not self._options.output.force:
                new_seed, item.seed = item.seed, stored_seed
                if (stored_name := get_name()).has_files():
                    name = stored_name
                else:
                    item.seed = new_seed
        item.name, item.has_explicit_name, item.is_directory = name
        if name.is_explicit:
            item.duplicate_number = 1
            self._reserve_path(item, is_templated=bool(self._namer.used_fields))

    def _depends_on_seed(self, item: BatchItem, row: ParsedRow) -> bool:
        seeded_fields = {"seed", "prompt", "negative"} if item.has_wildcards else {"seed"}
        return not seeded_fields.isdisjoint(self._namer.get_fields(row))

    def _get_template_fields(self, item: BatchItem, row: ParsedRow) -> dict[str, Any]:
        """Return the job's fields, with the model's defaults if the template needs one."""
        job = item.job
        fields = get_job_fields(job)
        if any(map(job.has_field, self._namer.get_fields(row) - fields.keys())):
            with suppress(KgenError):
                return get_job_fields(plan_job(job, self._options, lambda _: None).job) | fields
        return fields

    def _count_duplicate(self, row: str) -> int:
        """Return the occurrence number of `row`, so that identical rows get separate results."""
        key = hash(row)
        count = self._duplicate_counts[key] = self._duplicate_counts.get(key, 0) + 1
        return count

    def _reserve_path(self, item: BatchItem, is_templated: bool) -> None:
        path = os.path.abspath(item.name)  # noqa: PTH100
        if (other_item := self._items_by_path.setdefault(path, item)) is not item:
            hint = "add {index} to the template" if is_templated else "choose another output"
            if other_item.serialized_row is item.serialized_row:
                raise InputError(f"two of its results are named {item.name}; {hint}")
            raise InputError(f"line {other_item.line} also writes {item.name}; {hint}")
        if (reader_line := self._first_reader_lines.get(path, item.line)) != item.line:
            raise InputError(
                f"line {reader_line} reads {item.name}; put this row before that one, or give it "
                "an id and read it as @id"
            )

    def iter_outdated_reads(self) -> Iterator[tuple[int, str]]:
        """Yield a line and a message for each input that looks like a result of an earlier `-o`."""
        items_by_name = {
            os.path.basename(path): item  # noqa: PTH119
            for path, item in (self._items_by_path.items() if self._first_reader_lines else ())
        }
        get_manifest = cache(BatchManifest)
        for raw_path, line in self._first_reader_lines.items():
            item = items_by_name.get((path := Path(raw_path)).name)
            if item and item.line < line and get_manifest(path.parent).get_entries(path.name):
                message = f"it reads {path}, but line {item.line} now writes {item.name}"
                yield line, f"{message}; to read that result, give its row an id and use @id"

    def _find_dependency(self, raw_value: str, annotation: PathAnnotation) -> BatchItem | None:
        return self._items_by_path.get(_get_output_key(raw_value, annotation))

    def _identify_input(self, raw_value: str, annotation: PathAnnotation) -> str:
        """Identify an input by content, or by name if another row has yet to write it."""
        dependency = self._items_by_path and self._find_dependency(raw_value, annotation)
        return dependency.path.name if dependency else self._identify(raw_value, annotation)

    def _substitute_pending_output(self, raw_value: str, annotation: PathAnnotation) -> str:
        return (
            _PENDING_OUTPUT_PATH + Path(raw_value).suffix
            if self._find_dependency(raw_value, annotation)
            else raw_value
        )

    def _check_job(self, bound_row: _BoundRow, job: Job) -> tuple[JobSettings, str]:
        """Return the settings and row digest of `job`: the row's, with its wildcards expanded."""
        resolved_prompts = resolve_prompts(job, self._options.safe)
        key = bound_row.settings_key, resolved_prompts[1]
        if job.produces_video:
            settings = self._plan_settings(bound_row, job)
        elif not (settings := self._settings.get(key)):  # type: ignore[assignment]
            settings = self._settings[key] = self._plan_settings(bound_row, job)
        job_values = bound_row.job_values
        if job is not bound_row.job:
            if bound_row.job.seed is None:
                identity = map_paths(type(job), job_values, self._identify_input)
                return settings, compute_fingerprint(identity | {"count": 1})
            job_values = job.model_dump(mode="json", exclude_defaults=True)
            job_values["model"] = bound_row.job_values["model"]
        return settings, compute_row_digest(
            job.task,
            map_paths(type(job), job_values, self._identify_input),
            resolved_prompts,
            options=self._options,
            identify=self._identify_input,
        )

    def _plan_settings(self, bound_row: _BoundRow, job: Job) -> JobSettings:
        """Plan `job`, as far as is possible without the results that it reads."""
        if bound_row.references:
            values = map_paths(type(job), bound_row.job_values, self._substitute_pending_output)
            job = job.model_validate(values | {"task": job.task})
        try:
            plan = plan_job(job, self._options, lambda _: None)
        except KgenError as error:
            # An unavailable model is not an input error. Its rows fail when they run.
            if isinstance(error, InputError) and _PENDING_OUTPUT_PATH not in str(error):
                raise
            return JobSettings(hash(bound_row.job_values.get("model")))
        if self._resource_reporter:
            self._resource_reporter.report_plan(plan)
        models = [(model.model.name, *model[1:]) for model in plan.models.values()]
        settings = JobSettings(hash(repr(models)))
        if self._options.dry_run and not bound_row.references:
            named_job = job.model_copy(update={"model": bound_row.job_values.get("model")})
            values = describe_job(named_job.with_single_seed(0))
            values |= describe_job(plan.job.with_single_seed(0))
            # These differ between the items that share `settings`.
            for key in filter(bound_row.job_values.__contains__, ("negative", "style")):
                values.pop(key, None)
            settings.planned_values = marshal.dumps(values)
        return settings


@dataclass(frozen=True)
class ExpandedBatch:
    items: list[BatchItem]  # Each comes after its dependencies.
    input_ids: set[FileId]
    seed_log: SeedLog


@freeze_styles()
def expand_rows(
    rows: Iterable[Row],
    source: Path,
    *,
    format_row: RowFormatter,
    flags: dict[str, Any],
    options: RunOptions,
    on_event: EventCallback,
    resource_reporter: ResourceReporter | None,
) -> ExpandedBatch:
    """Return every result that the batch requests, or raise with all of its invalid rows."""
    namer = OutputNamer(options.output)
    seed_log = SeedLog(namer.root_directory, source.name)
    expander = _RowExpander(options, namer, seed_log=seed_log, resource_reporter=resource_reporter)
    items, errors, unused_keys = list[BatchItem](), dict[str, None](), dict[str, Any]()

    def add_error(message: str) -> None:
        errors[message] = None
        if len(errors) >= MAX_ERRORS:
            raise_input_errors(errors)

    def add_row_error(line: int, message: str) -> None:
        add_error(f"{format_row(line)}: {message}")

    def parse_rows(parser: RowParser) -> Iterator[ParsedRow]:
        for row in rows:
            parsed_row = split_row_id(row)
            unused_keys.update(parsed_row.unused_values or ())
            try:
                parser.parse_job(row, parsed_row)
            except InputError as error:
                add_error(str(error))
            try:
                namer.assign_indices(parsed_row)
            except InputError as error:
                parsed_row.job = None
                add_row_error(row.line, str(error))
            yield parsed_row

    for row in sort_rows(parse_rows(RowParser(source.parent, flags, format_row)), add_row_error):
        try:
            items += expander.expand_row(row)
        except InputError as error:
            add_row_error(row.line, str(error))
        except KgenError as error:
            raise KgenError(f"{format_row(row.line)}: {error}") from None
    raise_input_errors(errors)
    if names := [key for key in unused_keys if normalize_key(key) not in namer.used_fields]:
        on_event(Note(format_unused_keys(names)))
    for line, message in islice(expander.iter_outdated_reads(), MAX_ERRORS):
        on_event(Note(f"{format_row(line)}: {message}"))
    namer.number_items(items)
    if not options.output.to_stdout:
        check_not_inputs((item.path for item in items), expander.input_ids, "output or -o")
    return ExpandedBatch(items, expander.input_ids, seed_log)
