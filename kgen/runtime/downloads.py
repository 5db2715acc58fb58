"""Download the files of every model that a plan requires. Does not import torch."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kgen.models.catalog import CONTENT_FILTER, TRANSLATORS, ModelSource
from kgen.models.checkpoints.checkpoint import (
    Checkpoint,
    add_error_hint,
    download_model,
    find_source,
)
from kgen.models.checkpoints.hub import DownloadCallback, fetch_component
from kgen.recipes.prompts.language import get_script, map_non_latin_spans, replace_emoji_with_names
from kgen.tasks.base import ExecutionPlan, ModelRequirement
from kgen.tasks.events import EventCallback, Progress


@dataclass(frozen=True)
class DownloadedModels:
    """The local paths of a plan's requirements, and of the models that any task may need."""

    checkpoints: dict[str, Checkpoint]
    auxiliary_paths: dict[str, Path]
    content_filter: Path | None
    translators: dict[str, Path]  # Keyed by the text to translate.


def get_source_override(variable: str, default_source: ModelSource, kind: str) -> ModelSource:
    return (
        find_source(os.environ[variable], {}, kind) if os.environ.get(variable) else default_source
    )


def _select_translator(text: str) -> ModelSource:
    scripts = set(map(get_script, text))
    default_source = next(
        (source for script, source in TRANSLATORS.items() if script in scripts),
        TRANSLATORS["OTHER"],
    )
    return get_source_override("KGEN_TRANSLATOR", default_source, "translator")


def create_download_callback(on_event: EventCallback) -> DownloadCallback:
    return lambda name, done, total: on_event(Progress(f"Downloading {name}", done, total, "bytes"))


def download_requirements(plan: ExecutionPlan[Any], on_event: EventCallback) -> DownloadedModels:
    """Download missing files, so that a job fails before any work and before importing torch."""
    on_download, content_filter = create_download_callback(on_event), None
    checkpoints, auxiliary_paths, translators = {}, {}, dict[str, Path]()
    for role, requirement in plan.requirements.items():
        if isinstance(requirement, ModelRequirement):
            checkpoint = download_model(requirement.model, on_download, requirement.vae)
            checkpoints[role] = replace(
                checkpoint,
                loras=requirement.loras,
                fast=requirement.fast,
                textual_inversions=requirement.textual_inversions,
                exact=requirement.exact,
            )
        else:
            with add_error_hint(requirement.hint):
                auxiliary_paths[role] = fetch_component(requirement.source, "", on_download)
    if plan.options.safe:
        with add_error_hint("--safe lets nothing through without its filter"):
            content_filter = fetch_component(
                get_source_override("KGEN_SAFE_MODEL", CONTENT_FILTER, "filter"), "", on_download
            )

    def find_translator(text: str) -> str:
        with add_error_hint("write the prompt in English, or pass it as it is with --no-translate"):
            translators[text] = fetch_component(_select_translator(text), "", on_download)
        return text

    # The prompt filter matches English terms, so it needs a translation even if the model does not.
    if checkpoints and (plan.job.translate is not False or plan.options.safe):
        for text in filter(None, {text for prompts in plan.prompts for text in prompts}):
            map_non_latin_spans(
                replace_emoji_with_names(text),
                find_translator,
                include_latin=bool(plan.job.translate),
            )
    return DownloadedModels(checkpoints, auxiliary_paths, content_filter, translators)
