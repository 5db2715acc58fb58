"""The files that a job reads: no output may replace one, and weights may change while it waits."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kgen.core.hashing import compute_fingerprint
from kgen.core.types import parse_path
from kgen.errors import InputError
from kgen.media.frame_directory import list_frame_files
from kgen.models.checkpoints.digests import hash_file
from kgen.recipes.annotations import PathAnnotation, iter_paths
from kgen.recipes.jobs import Job
from kgen.recipes.yaml_loader import STANDARD_STREAM
from kgen.storage.fingerprints import get_content_id, get_job_identity
from kgen.tasks.base import ExecutionPlan

type FileId = tuple[int, int]  # the device and inode numbers


def _get_file_id(file: Path | int) -> FileId | None:
    with suppress(OSError, ValueError):
        stat = os.stat(file)  # noqa: PTH116
        return stat.st_dev, stat.st_ino
    return None


def list_path_ids(raw_value: str, annotation: PathAnnotation) -> set[FileId]:
    """Identify the file, or the directory and its frames, that one value of a job names."""
    files: list[Path | int] = []
    path = parse_path(raw_value)
    if annotation.kind == "file" and path == STANDARD_STREAM:
        files.append(0)
    elif annotation.kind == "file" and path.is_dir():
        with suppress(InputError, OSError):  # planning reports these
            files.extend([path, *list_frame_files(path)])
    elif annotation.kind == "file" or path.is_file():
        files.append(path)
    return set(filter(None, map(_get_file_id, files)))


def list_input_ids(job: Job) -> set[FileId]:
    """Identify the images, videos, audio files and frames that `job` reads, under any name."""
    return {
        file_id
        for _, raw_value, annotation in iter_paths(type(job), vars(job))
        for file_id in list_path_ids(raw_value, annotation)
    }


def check_not_inputs(outputs: Iterable[Path], input_ids: set[FileId], flag: str = "-o") -> None:
    for path in outputs if input_ids else ():
        if _get_file_id(path) in input_ids:
            raise InputError(
                f"{path} is what this job reads, and an input is never replaced; choose another "
                f"name with {flag}"
            )


def hash_weights(plan: ExecutionPlan[Any]) -> str:
    """Hash the models, LoRAs and embeddings, which the engine reads long after planning."""

    def identify(raw_value: str, annotation: PathAnnotation) -> str:
        return raw_value if annotation.kind == "file" else get_content_id(raw_value, annotation)

    # An embedding's file may be a LoRA that bundles it.
    files: list[str] = []
    for requirement in plan.models.values():
        files += [lora.file for lora in requirement.loras]
        files += [inversion.file for inversion in requirement.textual_inversions]
    digests = [hash_file(Path(file)) for file in files]
    return compute_fingerprint([get_job_identity(plan.job, identify), digests])
