"""The single images and videos of a batch, each with its seed, name, digest and dependencies."""

import hashlib
import json
import marshal
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kgen.core.hashing import compute_fingerprint
from kgen.core.types import PromptPair
from kgen.errors import InputError
from kgen.models.checkpoints.digests import hash_file
from kgen.models.checkpoints.embeddings import find_in_embedding_directory
from kgen.recipes.annotations import EmbeddingName, LoraName, PathAnnotation, PathMapper, map_paths
from kgen.recipes.importers.key_aliases import ID_KEY, UNUSED_KEY
from kgen.recipes.jobs import Job
from kgen.recipes.loras import Lora
from kgen.recipes.prompts.resolution import PromptTags, resolve_prompts
from kgen.recipes.prompts.wildcard_expansion import expand_job_wildcards
from kgen.recipes.yaml_loader import validate_as
from kgen.runtime.runner import RunOptions
from kgen.storage.fingerprints import get_content_id, get_job_identity
from kgen.storage.metadata import describe_job
from kgen.tasks.registry import TASKS

MAX_ERRORS = 20  # Validation stops after this many errors.
PER_IMAGE_KEYS = frozenset({"prompt", "negative", "style", "seed", "count"})


def hash_to_40_bits(text: str) -> int:
    """Return a hash that fits in ten hexadecimal digits."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:5])


def compute_row_digest(
    task: str,
    identity: dict[str, Any],
    resolved_prompts: tuple[list[PromptPair], PromptTags],
    *,
    options: RunOptions,
    identify: PathMapper,
) -> str:
    """Hash everything that determines a result except its seed. Default file names depend on it."""
    identity = {key: value for key, value in identity.items() if key not in ("seed", "count")}
    prompts, tags = resolved_prompts
    tag_identities = [
        tag._replace(file=identify(tag.file, LoraName))
        if isinstance(tag, Lora)
        else (file := find_in_embedding_directory(tag)) and identify(file, EmbeddingName)
        for tag in tags
    ]
    return compute_fingerprint(
        [task, identity, prompts, tag_identities, options.safe, options.output.metadata]
    )


def add_seed_to_digest(row_digest: str, seed: int | None) -> int:
    return int(compute_fingerprint([row_digest, seed]), 16)


class OutputRef(NamedTuple):
    """An input that another item generates."""

    raw_value: str  # As it is in the job: `@id`, or the path of the result.
    item: "BatchItem"


def bind_references(
    job_class: type[Job], values: dict[str, Any], references: Iterable[OutputRef]
) -> dict[str, Any]:
    """Return `values` with each of `references` replaced by its result's absolute path."""
    paths = {raw_value: os.path.abspath(item.name) for raw_value, item in references}  # noqa: PTH100
    return map_paths(job_class, values, lambda raw_value, _: paths.get(raw_value, raw_value))


class StoredRow(NamedTuple):
    """What the items of one row share. It is only held in memory."""

    task: str
    job_values: dict[str, Any]
    id: str | None
    output: str | None
    unused_values: dict[str, Any] | None


@dataclass(slots=True, eq=False)
class JobSettings:
    """Shared by image jobs that differ only in their prompts and seed, which are planned once."""

    models_hash: int  # Equal for jobs that load the same models.
    planned_values: bytes | None = None  # For a dry run: the planned job's values, marshaled.


@dataclass(slots=True, eq=False)
class BatchItem:
    """One result. A batch may have a million, so its row is serialized."""

    line: int
    serialized_row: bytes  # A marshaled `StoredRow`.
    index: int  # Among the results of its row.
    duplicate_number: int  # Among identical rows, from 1.
    seed: int
    has_random_seed: bool  # If the seed is random, an existing result with any seed is current.
    has_wildcards: bool
    settings: JobSettings
    name: str
    has_explicit_name: bool  # Whether the user gave `name`. A default name ends in a digest.
    is_directory: bool
    references: tuple[OutputRef, ...]
    stage: int  # Greater than the stage of every dependency.
    # None if the digest depends on another result or on a random seed.
    known_digest: int | None
    seed_key: str | None = None  # Its key in the `SeedLog`, if `name` depends on a random seed.
    cached_format_1_digest: int | None = None

    @property
    def path(self) -> Path:
        return Path(self.name)

    @property
    def dependencies(self) -> list["BatchItem"]:
        return [reference.item for reference in self.references]

    @property
    def row(self) -> StoredRow:
        return StoredRow._make(marshal.loads(self.serialized_row))

    @property
    def job(self) -> Job:
        return self._build_job(self.seed)

    def _build_job(self, seed: int) -> Job:
        row = self.row
        job_class, values = TASKS[row.task].job_class, row.job_values | {"task": row.task}
        if self.references:
            values = bind_references(job_class, values, self.references)
        return expand_job_wildcards(validate_as(job_class, values, str).with_single_seed(seed))

    @property
    def row_fields(self) -> dict[str, Any]:
        """The `--json` fields that describe the item's row."""
        return self._describe_row(self.row)

    def _describe_row(self, row: StoredRow) -> dict[str, Any]:
        fields: dict[str, Any] = {"line": self.line}
        if row.id is not None:
            fields[ID_KEY] = row.id
        if row.unused_values:
            fields[UNUSED_KEY] = row.unused_values
        return fields

    def describe_plan(self) -> dict[str, Any]:
        """Return the item's row in a dry run."""
        row = self.row
        if self.settings.planned_values is None:
            return {"path": self.name, **describe_job(self.job), **self._describe_row(row)}
        values = {"path": self.name} | marshal.loads(self.settings.planned_values)
        own_values = describe_job(self.job) if self.has_wildcards else row.job_values
        for key in ("prompt", "negative", "style"):
            if key in own_values:
                values[key] = own_values[key]
        if "seed" in values:
            values["seed"] = self.seed
        return values | self._describe_row(row)

    def get_digest(self, options: RunOptions, stored_seed: int | None = None) -> int:
        """Return the digest of a current result, given the random seed that produced it."""
        if self.known_digest is not None:
            return self.known_digest
        return self.compute_digest(options, stored_seed)

    def compute_digest(self, options: RunOptions, stored_seed: int | None = None) -> int:
        """Like `get_digest`, but always from the current content of the inputs."""
        job = self._build_job(
            stored_seed if self.has_random_seed and stored_seed is not None else self.seed
        )
        row_digest = compute_row_digest(
            job.task,
            get_job_identity(job),
            resolve_prompts(job, options.safe),
            options=options,
            identify=get_content_id,
        )
        return add_seed_to_digest(row_digest, None if self.has_random_seed else self.seed)

    def get_format_1_digest(self) -> int:
        """Return the item's digest in manifest format 1, which identified inputs by name."""
        if self.cached_format_1_digest is None:
            row, dependencies = self.row, dict(self.references)

            def identify_input(name: str, annotation: PathAnnotation) -> str:
                if annotation.kind != "file":
                    return name
                if name in dependencies:
                    return f"{dependencies[name].get_format_1_digest():010x}"
                return hash_file(Path(name)) if Path(name).is_file() else name

            identity = map_paths(TASKS[row.task].job_class, row.job_values, identify_input)
            identity.pop("count", None)
            text = json.dumps([row.task, identity, row.output], sort_keys=True)
            self.cached_format_1_digest = hash_to_40_bits(
                f"{text} {self.duplicate_number} {self.index}"
            )
        return self.cached_format_1_digest


def raise_input_errors(errors: Iterable[str]) -> None:
    """Raise one InputError that holds all the messages in `errors`, if there are any."""
    failure = None
    for message in errors:
        if failure:
            failure.add_note(message)
        failure = failure or InputError(message)
    if failure:
        raise failure
