"""The rendered shots of an unfinished storyboard.

Each is a `shot-DIGEST` subdirectory of the resume directory, in the format of `resume.py`. DIGEST
covers all that its frames depend on, so an edit to the recipe never meets a mismatched state. A
shot is finished when its checkpoint follows its last frame. That checkpoint's state is the shot's
audio as a WAV file, or is empty.
"""

from pathlib import Path
from typing import Any

from kgen.core.hashing import compute_fingerprint
from kgen.core.ownership import OwnedDirectory
from kgen.storage.fingerprints import get_resume_identity
from kgen.storage.resume import STATE_FILE, ResumeStore
from kgen.tasks.base import ExecutionPlan
from kgen.tasks.registry import TASKS

_PREFIX = "shot-"


def open_shot_store(
    parent: Path, plan: ExecutionPlan[Any], environment_fingerprint: str | None
) -> ResumeStore:
    frame_keys = list(TASKS[plan.job.task].get_frame_cache_keys(plan) or ())
    digest = compute_fingerprint([get_resume_identity(plan), frame_keys, plan.options.preview])
    files = OwnedDirectory(parent / f"{_PREFIX}{digest}")
    return ResumeStore(files, files, plan, None, environment_fingerprint)


def remove_shot_directories(parent: Path) -> None:
    """Delete kgen's files in every shot's directory, each `STATE_FILE` before what it names."""
    for directory in parent.glob(f"{_PREFIX}*/"):
        if not directory.is_symlink():
            files = OwnedDirectory(directory)
            files.remove_files([directory / STATE_FILE])
            files.remove_directory()
