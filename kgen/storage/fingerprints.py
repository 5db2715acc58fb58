"""The identity of a job, for batches, resuming and replay. Files are identified by content."""

import hashlib
from collections.abc import Collection
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from PIL import Image

from kgen.core.hashing import FINGERPRINT_DIGITS, compute_fingerprint
from kgen.core.types import normalize_name, parse_path
from kgen.errors import InputError
from kgen.models.catalog import MODELS
from kgen.models.checkpoints.digests import hash_frame_directory, hash_path
from kgen.models.checkpoints.embeddings import find_embedding
from kgen.models.checkpoints.loras import find_lora
from kgen.recipes.annotations import (
    EmbeddingName,
    LoraName,
    PathAnnotation,
    PathMapper,
    iter_resume_invariants,
    map_paths,
)
from kgen.recipes.config import load_config
from kgen.recipes.jobs import Job
from kgen.recipes.loras import Lora
from kgen.recipes.merge import is_local_path
from kgen.recipes.yaml_loader import STANDARD_STREAM, validate_as
from kgen.tasks.base import ExecutionPlan

SOURCES = "sources"  # The key in metadata, and in the row that replays it.

# The digests of a job's files, by job key and base name.
type Sources = dict[str, dict[str, str]]


def _hash_content(path: Path) -> str:
    return hash_path(path)[:FINGERPRINT_DIGITS]


def _identify_model(raw_value: str) -> str:
    if normalize_name(raw_value) in MODELS:
        return normalize_name(raw_value)
    return _hash_content(path) if (path := parse_path(raw_value)).exists() else raw_value


def get_content_id(raw_value: str, annotation: PathAnnotation) -> str:
    """Return the digest of a local file or directory, or the name of a catalog or hub model."""
    if annotation.kind == "lora":
        return _hash_content(Path(find_lora(Lora(raw_value)).file))
    if annotation.kind == "embedding":
        return _hash_content(Path(find_embedding(raw_value)))
    if annotation.kind == "model":
        alias = load_config().models.get(normalize_name(raw_value))
        if alias is None:
            return _identify_model(raw_value)
        settings = alias.model_dump(mode="json", exclude={"model"}, exclude_defaults=True)
        return compute_fingerprint([_identify_model(alias.model or raw_value), settings])
    path = parse_path(raw_value)
    if path == STANDARD_STREAM or not (path.is_file() or path.is_dir()):
        return raw_value
    if annotation.kind == "file" and path.is_dir():
        return hash_frame_directory(path)[:FINGERPRINT_DIGITS]
    return (
        _hash_content(path)
        if annotation.kind == "file" or is_local_path(raw_value, path)
        else raw_value
    )


def identify_as_0_4_0(raw_value: str, annotation: PathAnnotation) -> str:
    """Like `get_content_id`, but hash all files of a directory of frames, as 0.4.0 did."""
    if annotation.kind == "file" and (path := parse_path(raw_value)).is_dir():
        return _hash_content(path)
    return get_content_id(raw_value, annotation)


def get_job_identity(job: Job, identify: PathMapper = get_content_id) -> dict[str, Any]:
    """Return the job's non-default values, so that adding a key changes no identity."""
    return map_paths(type(job), job.model_dump(mode="json", exclude_defaults=True), identify)


def get_basename(raw_value: str, annotation: PathAnnotation) -> str:
    path = PurePath(raw_value)
    if annotation.kind == "file" or annotation.uses_search_directory:
        return path.name
    # The prefix distinguishes a directory named `sdxl` from the catalog model.
    return f"./{path.name}" if path.is_absolute() else raw_value


def hash_job_sources(job: Job, identify: PathMapper = get_content_id) -> Sources:
    """Return the digests of the files and directories that the job names by path."""
    sources: Sources = {}

    def collect_source(key: str, raw_value: str, annotation: PathAnnotation) -> str:
        by_path = (
            annotation.kind == "file"
            or annotation.uses_search_directory
            or PurePath(raw_value).is_absolute()
        )
        if by_path and (digest := identify(raw_value, annotation)) != raw_value:
            sources.setdefault(key, {})[get_basename(raw_value, annotation)] = digest
        return raw_value

    for key, value in job.model_dump(mode="json", exclude_defaults=True).items():
        map_paths(type(job), {key: value}, partial(collect_source, key))
    return sources


def check_sources(job: Job, recorded_sources: object, overridden: Collection[str] = ()) -> None:
    """Reject a replay if a recorded file name now has different content."""
    if recorded_sources is None:
        return
    expected = validate_as(dict[str, dict[str, str]], recorded_sources, lambda _: SOURCES)
    for key, files in hash_job_sources(job).items():
        for name, digest in files.items() if key not in overridden else ():
            stored_digest = expected.get(key, {}).get(name, digest)
            if (
                stored_digest != digest
                and stored_digest != hash_job_sources(job, identify_as_0_4_0)[key][name]
            ):
                raise InputError(
                    f"this {name.removeprefix('./')} is not the {key} that the job was run with; "
                    f"give the path of that one, or take `{SOURCES}` out of the row"
                )


def describe_loras(plan: ExecutionPlan[Any], identify: PathMapper) -> list[str]:
    loras = (lora for requirement in plan.models.values() for lora in requirement.loras)
    return [str(lora._replace(file=identify(lora.file, LoraName))) for lora in loras]


def get_resume_identity(
    plan: ExecutionPlan[Any], identify: PathMapper = get_content_id
) -> dict[str, Any]:
    """Return the settings that must not change on resuming. The keys are stored.

    Input images are also hashed as decoded, since one may have come from a pipe.
    """
    fixed_values = iter_resume_invariants(type(plan.job), get_job_identity(plan.job, identify))
    image_digests = {
        f"{name} picture": hashlib.sha256(image.tobytes()).hexdigest()
        for name, image in plan.inputs.items()
        if isinstance(image, Image.Image)
    }
    settings = {
        " ".join(map(str, location)): value for location, value in fixed_values
    } | image_digests
    textual_inversions = [
        textual_inversion
        for requirement in plan.models.values()
        for textual_inversion in requirement.textual_inversions
    ]
    if tagged_digests := [
        get_content_id(textual_inversion.file, EmbeddingName)
        for textual_inversion in textual_inversions
        if textual_inversion.requires_tag
    ]:
        settings["embedding tags"] = tagged_digests
    return settings | {"safe": plan.options.safe, "lora": describe_loras(plan, get_content_id)}
