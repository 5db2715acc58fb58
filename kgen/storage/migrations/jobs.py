"""Migration of job metadata and resume settings from earlier releases."""

from collections.abc import Callable
from typing import Any

from kgen.models.catalog.video_spec import SHARED_EXPERT_GUIDANCE
from kgen.recipes.prompts.embeddings import escape_embedding_tags
from kgen.recipes.prompts.resolution import escape_newer_syntax
from kgen.recipes.prompts.wildcards import escape_wildcards
from kgen.storage.fingerprints import (
    describe_loras,
    get_basename,
    get_resume_identity,
    identify_as_0_4_0,
)
from kgen.storage.metadata import build_metadata
from kgen.tasks.base import ExecutionPlan


def map_prompts(values: dict[str, Any], transform: Callable[[str], str]) -> dict[str, Any]:
    prompt_keys = (key for key in ("prompt", "negative") if isinstance(values.get(key), str))
    return values | {key: transform(values[key]) for key in prompt_keys}


def migrate_job_from_format_1(job: dict[str, Any]) -> dict[str, Any]:
    """Escape prompt syntax that format 1 lacked, and copy top-level keyframes to each scene."""

    def escape_syntax(text: str) -> str:
        return text if job.get("literal") else escape_embedding_tags(escape_newer_syntax(text))

    job = map_prompts(job, escape_syntax)
    if "scenes" in job:
        keyframed_values = {
            key: job.pop(key) for key in ("strength", "guidance") if isinstance(job.get(key), dict)
        }
        job["scenes"] = [
            keyframed_values | map_prompts(scene, escape_syntax) for scene in job["scenes"]
        ]
    return job


def escape_job_wildcards(job: dict[str, Any]) -> dict[str, Any]:
    """Escape wildcards. A recorded prompt is expanded, but 0.4.0 took `${name}` for text."""
    if job.get("literal"):
        return job
    scenes = job.get("scenes")
    if not isinstance(scenes, list) or not all(isinstance(scene, dict) for scene in scenes):
        return map_prompts(job, escape_wildcards)
    if not all(scene.get("negative") is not None for scene in scenes):
        job = map_prompts(job, escape_wildcards)
    return job | {"scenes": [map_prompts(scene, escape_wildcards) for scene in scenes]}


def _migrate_settings_from_format_1(
    stored: dict[str, Any], plan: ExecutionPlan[Any]
) -> dict[str, Any]:
    """Format 1 identified files by name, so a file with the same name counts as unchanged."""
    current_settings = get_resume_identity(plan)
    by_name = current_settings | build_metadata(plan.job, [], {})["job"]
    by_name["lora"] = describe_loras(plan, get_basename)
    # Wrapping a changed value in a list keeps it unequal to any current value.
    migrated_settings = {
        key: current_settings.get(key) if by_name.get(key) == value else [value]
        for key, value in stored.items()
    }
    return migrated_settings | {
        "image": current_settings.get("image")
    }  # Another key holds its pixels' digest.


def migrate_resume_settings(
    state: dict[str, Any], plan: ExecutionPlan[Any], current: dict[str, Any]
) -> dict[str, Any]:
    """Return the settings in `state`, in a form that can be compared with the `current` ones."""
    settings = dict(state["settings"])
    if state["format"] == 1:
        settings = _migrate_settings_from_format_1(settings, plan)
    if settings.get("guidance") == SHARED_EXPERT_GUIDANCE and "guidance" not in current:
        del settings["guidance"]  # The job leaves it unset, and the task restores it.
    if settings != current:
        for key, value in get_resume_identity(plan, identify_as_0_4_0).items():
            if key in current and settings.get(key) == value:
                settings[key] = current[key]
    return settings
