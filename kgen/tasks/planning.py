"""Planning steps shared by all diffusion tasks."""

import secrets
from collections.abc import Callable
from typing import Any

from kgen.core.types import MAX_GENERATED_PIXELS, Size, resolve_choice
from kgen.errors import InputError, error_location
from kgen.generate.tile_layout import needs_tiles
from kgen.models.catalog import MODELS, SAMPLERS, ModelSpec
from kgen.models.checkpoints.checkpoint import (
    apply_model_overrides,
    check_has_vae,
    find_model,
    find_vae,
    specialize_model,
)
from kgen.models.checkpoints.embeddings import find_embedding, resolve_textual_inversions
from kgen.models.checkpoints.loras import count_target_layers, find_lora
from kgen.recipes.jobs import DiffusionJob
from kgen.recipes.loras import Lora
from kgen.recipes.prompts.embeddings import EmbeddingTag
from kgen.recipes.prompts.resolution import PromptTags
from kgen.tasks.base import ModelRequirement
from kgen.tasks.controls import resolve_control
from kgen.tasks.events import EventCallback, Note

# Selects the task-specific checkpoint of a catalog model, such as its inpainting U-Net.
type CompanionSelector = Callable[[ModelSpec], ModelSpec | None]

_FAMILY_KEYS = sorted({key for spec in MODELS.values() for key in spec.family.supported_keys})


def generate_random_seed() -> int:
    return secrets.randbelow(2**31)


def _check_supported_keys(model: ModelSpec, keys: list[str]) -> None:
    for key in keys:
        if key not in model.family.supported_keys:
            titles = dict.fromkeys(
                spec.family.title for spec in MODELS.values() if key in spec.family.supported_keys
            )
            flag = "--" + key.replace("_", "-")
            raise InputError(f"{flag} is for {', '.join(titles)} models only, not {model.name}")


@error_location("model")
def _check_output_kind(model: ModelSpec, task: str, is_video: bool) -> None:
    if is_video and not model.video_spec:
        names = ", ".join(name for name, spec in MODELS.items() if spec.video_spec)
        raise InputError(f"{model.name} makes no video; choose from {names}")
    if model.video_spec and not is_video and task in ("vid2vid", "animate"):
        raise InputError(
            f"{task} denoises each frame with an image model such as sdxl, and {model.name} is a "
            "video model; use it with txt2vid or img2vid"
        )
    if model.video_spec and not is_video:
        raise InputError(f"{model.name} only makes video; use txt2vid or img2vid")


def resolve_model[J: DiffusionJob](
    job: J, select_companion: CompanionSelector | None = None, is_video: bool = False
) -> tuple[J, ModelSpec]:
    """Return the job with its model names and paths resolved, and the model that runs it."""
    with error_location("model"):
        model = find_model(job.model_name)
    resolved_values: dict[str, Any] = {"model": model.name}
    with error_location("vae"):
        resolved_values["vae"] = job.vae and str(find_vae(job.vae).location)
    with error_location("lora"):
        resolved_values["lora"] = job.lora and tuple(map(find_lora, job.lora))
    if model.family.multilingual and job.translate is None:
        resolved_values["translate"] = False
    if select_companion:
        model = select_companion(model) or model
    job, model = specialize_model(job, model)
    _check_output_kind(model, job.task, is_video)
    _check_supported_keys(
        model, [key for key in _FAMILY_KEYS if getattr(job, key, None) not in (None, ())]
    )
    with error_location("embedding"):
        resolved_values["embedding"] = job.embedding and tuple(map(find_embedding, job.embedding))
    if job.control:
        resolved_values["control"] = tuple(
            resolve_control(control, model) for control in job.control
        )
    if job.shift:
        model = model.with_shift(job.shift)
    return job.model_copy(update=resolved_values), apply_model_overrides(
        model, job.clip_skip, job.spacing
    )


def build_model_requirement(
    job: DiffusionJob, model: ModelSpec, tags: PromptTags
) -> ModelRequirement:
    """Collect the model, LoRAs and embeddings of `job`, including the `tags` of its prompts."""
    lora_tags = [tag for tag in tags if isinstance(tag, Lora)]
    embedding_tags = [tag for tag in tags if isinstance(tag, EmbeddingTag)]
    if lora_tags:
        _check_supported_keys(model, ["lora"])
    if embedding_tags:
        _check_supported_keys(model, ["embedding"])
    loras = *(job.lora or ()), *(find_lora(tag, is_from_tag=True) for tag in lora_tags)
    for lora in loras:
        if missing_components := count_target_layers(lora, model.family.denoisers[0]).keys() - set(
            model.components
        ):
            raise InputError(
                f"{lora.file} changes a {min(missing_components)}, which {model.name} lacks; "
                "check that it was "
                "made for this family of models"
            )
    if not job.vae:
        check_has_vae(model)
    textual_inversions = resolve_textual_inversions(job.embedding or (), loras, embedding_tags)
    return ModelRequirement(
        model=model,
        vae=job.vae,
        loras=loras,
        fast=bool(job.fast),
        textual_inversions=textual_inversions,
        exact=bool(job.exact),
    )


@error_location("sampler")
def resolve_sampler[J: DiffusionJob](job: J, model: ModelSpec, default_sampler: str) -> J:
    """Return the job with its sampler, steps and seed resolved."""
    sampler_names = dict.fromkeys([*SAMPLERS, *model.samplers])
    sampler = resolve_choice(job.sampler or default_sampler, sampler_names, "sampler")
    if sampler not in model.samplers:
        raise InputError(
            f"{model.name} cannot use {sampler}; choose from {', '.join(model.samplers)}"
        )
    seed = generate_random_seed() if job.seed is None else job.seed
    return job.model_copy(
        update={"sampler": sampler, "steps": job.steps or model.steps, "seed": seed}
    )


def resolve_size[J: DiffusionJob](
    job: J, size: Size, model: ModelSpec, on_event: EventCallback
) -> J:
    """Set the job's size, which the model denoises whole, and warn if it is far above native."""
    if needs_tiles(size.check_limits(MAX_GENERATED_PIXELS), model):
        native_size = Size(model.base_resolution, model.base_resolution)
        on_event(
            Note(
                f"{model.name} was trained at about {native_size}; "
                f"at {size} it may duplicate objects"
            )
        )
    return job.model_copy(update={"size": size, "aspect": None})
