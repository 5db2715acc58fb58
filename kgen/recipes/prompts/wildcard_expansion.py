"""Expand a job's wildcards from its seed.

Output metadata stores the expanded job, so a replay needs no word lists.
"""

from typing import Any

from kgen.core.types import PromptPair
from kgen.errors import error_location
from kgen.recipes.animation import AnimationJob, Scene
from kgen.recipes.jobs import Job, PromptJob
from kgen.recipes.prompts.styles import load_styles
from kgen.recipes.prompts.wildcards import (
    expand_prompt,
    expand_wildcards,
    has_wildcards,
    remove_template_comments,
)

# The RNG seed string of each job key. Changing one changes the wildcard choices of every seed.
_SEED_FORMATS = {"prompt": "{seed} prompt", "negative": "{seed} negative"}


def _apply_wildcard_style(job: PromptJob | Scene) -> PromptPair | None:
    """Return the styled prompts if the job's style has wildcards, and None otherwise.

    Comments are removed first, so that a comment in the prompt does not extend over the style.
    """
    style = load_styles()[job.style] if job.style else None
    if not style or not (has_wildcards(style.prompt) or has_wildcards(style.negative)):
        return None
    prompt, negative, style_prompt, style_negative = (
        remove_template_comments(text) if text else text
        for text in (job.prompt, job.negative, style.prompt, style.negative)
    )
    style = style.model_copy(update={"prompt": style_prompt, "negative": style_negative})
    return style.apply(PromptPair(prompt or "", negative))


def _expand_prompt_fields(job: PromptJob | Scene, seed: int | None) -> dict[str, Any]:
    """Return the job keys that wildcard expansion changes, with their new values."""
    styled_prompts = _apply_wildcard_style(job)
    prompt, negative = styled_prompts or (job.prompt, job.negative)
    templates = {"prompt": prompt, "negative": negative}
    updates = templates | {"style": "none"} if styled_prompts else {}
    expand = expand_wildcards if styled_prompts else expand_prompt
    for key, text in templates.items():
        if text and has_wildcards(text):
            with error_location(key):
                updates[key] = expand(text, _SEED_FORMATS[key].format(seed=seed), seed or 0)
    return updates


def expand_job_wildcards[J: Job](job: J) -> J:
    """Return a copy of `job` with wildcards expanded, or `job` itself if it has none."""
    if isinstance(job, PromptJob) and not job.literal:
        updates = _expand_prompt_fields(job, job.seed)
        return job.model_copy(update=updates) if updates else job
    if not isinstance(job, AnimationJob) or job.literal:
        return job
    scenes = []
    has_updates = False
    for index, (scene, resolved_scene) in enumerate(
        zip(job.scenes, job.resolve_scenes(), strict=True)
    ):
        if scene.video:  # A video file has no prompt.
            scenes.append(scene)
            continue
        with error_location("scenes", index):
            updates = _expand_prompt_fields(resolved_scene, job.seed)
        if updates:
            has_updates = True
        # Set the prompt explicitly: an inherited one could now include the previous scene's style.
        scenes.append(scene.model_copy(update={"prompt": resolved_scene.prompt} | updates))
    return job.model_copy(update={"scenes": tuple(scenes)}) if has_updates else job
