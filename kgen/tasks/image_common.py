"""Planning and execution steps shared by the image tasks."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageChops

from kgen.errors import InputError
from kgen.media.images import BACKGROUND_COLOR, get_transparency_mask
from kgen.models.catalog import BUILT_IN_DIRECTORY, ModelSpec
from kgen.models.checkpoints.checkpoint import apply_model_overrides, find_model
from kgen.recipes.jobs import ImageJob, ImageToImageJob
from kgen.recipes.prompts.resolution import resolve_prompts
from kgen.recipes.strength import count_denoising_steps
from kgen.tasks.base import ExecutionPlan, ImageOutputSpec, LoadedModels, PlanOptions
from kgen.tasks.controls import build_control_inputs
from kgen.tasks.events import EventCallback, ImageGenerated, Note, Progress
from kgen.tasks.planning import (
    CompanionSelector,
    build_model_requirement,
    resolve_model,
    resolve_sampler,
)
from kgen.tasks.references import add_references_to_plan

if TYPE_CHECKING:
    from torch import Generator

    from kgen.generate.image_pipeline import ImagePipeline
    from kgen.models.families.base import ModelFamily

DEFAULT_REFINER_START = 0.8


def _check_refiner(job: ImageJob, model: ModelSpec) -> None:
    refiner = find_model(job.refiner) if job.refiner else model
    # `mini` has SDXL's architecture, but a different latent space.
    is_mini, is_mini_refiner = (
        spec.source.location == BUILT_IN_DIRECTORY for spec in (model, refiner)
    )
    suggested_refiner = "mini-refiner" if is_mini else "sdxl-refiner"
    if refiner.family != model.family or (
        is_mini != is_mini_refiner and refiner.base_resolution != model.base_resolution
    ):
        raise InputError(
            f"{refiner.name} cannot refine {model.name}; try --refiner {suggested_refiner}"
        )
    if job.aesthetic_score is not None and "text_encoder" in refiner.components:
        raise InputError(
            f"only a refiner reads --aesthetic-score; add --refiner {suggested_refiner}"
        )


def apply_model_defaults[J: ImageJob](
    job: J, select_companion: CompanionSelector | None = None
) -> tuple[J, ModelSpec]:
    """Return the job with its model's defaults applied, and that model."""
    job, model = resolve_model(job, select_companion)
    _check_refiner(job, model)
    # Karras sigmas are dense at low noise, so a fraction of their steps is a much smaller fraction
    # of the noise.
    is_partial_schedule = isinstance(job, ImageToImageJob) or job.refiner
    job = resolve_sampler(
        job, model, model.img2img_sampler if is_partial_schedule else model.sampler
    )
    defaults: dict[str, Any] = {
        "guidance": model.guidance if job.guidance is None else job.guidance
    }
    if job.refiner:
        defaults["refiner"] = find_model(job.refiner).name
        defaults["refiner_from"] = job.refiner_from or DEFAULT_REFINER_START
    return job.model_copy(update=defaults), model


def resolve_strength[J: ImageToImageJob](job: J, default_strength: float) -> J:
    return job.model_copy(update={"strength": default_strength}) if job.strength is None else job


def build_image_plan[J: ImageJob](
    job: J, model: ModelSpec, options: PlanOptions, inputs: Mapping[str, Any]
) -> ExecutionPlan[J]:
    assert job.seed is not None
    prompts, tags = resolve_prompts(job, options.safe)
    requirements = {"model": build_model_requirement(job, model, tags)}
    if job.refiner:
        refiner = apply_model_overrides(find_model(job.refiner), job.clip_skip, None)
        requirements["refiner"] = requirements["model"]._replace(model=refiner, loras=())
    if isinstance(job, ImageToImageJob) and job.strength == 0:
        requirements = {}
    seeds = [job.seed + index for index in range(job.count)]
    plan = ExecutionPlan(
        job,
        ImageOutputSpec(seeds),
        prompts * job.count,
        inputs=inputs,
        requirements=requirements,
        options=options,
    )
    # `edit` passes its references to the model together with its input image.
    return plan if job.task == "edit" else add_references_to_plan(plan)


def build_image_pipeline[J: ImageJob](
    plan: ExecutionPlan[J],
    loaded_models: LoadedModels,
    total_steps: int,
    on_event: EventCallback,
    *,
    is_tiled: bool = False,
) -> "ImagePipeline":
    """Encode the prompts and build the pipeline, which reports progress out of `total_steps`."""
    from kgen.generate.end_to_end import create_image_pipeline
    from kgen.generate.tiled_diffusion import TiledPipeline
    from kgen.models.families.base import SDXLMicroConditioning

    job, model, step_counter = plan.job, loaded_models.models["model"], itertools.count(1)
    assert job.sampler and job.steps and job.guidance is not None
    if job.negative and job.guidance <= 1:
        on_event(Note("the negative prompt does nothing without guidance; set --guidance over 1"))
    size = job.size if job.size and not is_tiled else model.model.default_size
    for family in loaded_models.models.values():
        family.precompute_prompt_embeds(dict.fromkeys(plan.prompts), size, plan.prefetch_prompts)
    pipeline = create_image_pipeline(
        model=model,
        prompts=plan.prompts[0],
        sampler=job.sampler,
        steps=job.steps,
        guidance_scale=job.guidance,
        micro_conditioning=SDXLMicroConditioning(
            original_size=job.original_size,
            crop=job.crop,
            target_size=job.target_size,
            aesthetic_score=job.aesthetic_score,
        ),
        refiner=(loaded_models.models["refiner"], job.refiner_from) if job.refiner_from else None,
        on_step=lambda _step, _steps: on_event(
            Progress("Denoising", next(step_counter), total_steps, "steps")
        ),
        controls=build_control_inputs(plan, loaded_models),
    )
    if is_tiled:
        pipeline = TiledPipeline.from_pipeline(pipeline)
    # Without a size, the control images are computed for each window.
    return pipeline.with_control_images(job.size) if job.size else pipeline


def generate_images[J: ImageJob](
    plan: ExecutionPlan[J],
    loaded_models: LoadedModels,
    count_steps: Callable[["ModelFamily"], int],
    generate: Callable[["ImagePipeline", "Generator"], Image.Image],
    on_event: EventCallback,
    is_tiled: bool = False,
) -> None:
    """Generate one image per seed. At strength 0 no model is loaded and the input is returned."""
    import torch

    seeds, model = plan.image_spec.seeds, loaded_models.models.get("model")
    pipeline = (
        build_image_pipeline(
            plan, loaded_models, count_steps(model) * len(seeds), on_event, is_tiled=is_tiled
        )
        if model
        else None
    )
    for index, (seed, prompts) in enumerate(zip(seeds, plan.prompts, strict=True)):
        generator = torch.Generator().manual_seed(seed)
        image = (
            generate(replace(pipeline, prompts=prompts), generator)
            if pipeline
            else plan.inputs["image"]
        )
        on_event(ImageGenerated(index, image))


def count_inpaint_steps(job: ImageToImageJob, model: "ModelFamily") -> int:
    """Return the steps for one window: inpainting the mask, and then denoising its seam."""
    from kgen.generate.inpaint import SEAM_STRENGTH

    assert job.steps and job.strength is not None
    if model.model.family.is_end_to_end:
        return model.count_steps(job.steps, job.strength)
    seam_steps = count_denoising_steps(job.steps, SEAM_STRENGTH * job.strength)
    return model.count_steps(job.steps, job.strength) + seam_steps


def remove_hidden_colors(image: Image.Image) -> Image.Image:
    """Convert to RGB, replacing the colors stored in fully transparent pixels."""
    visible = image.convert("RGB")
    visible.paste(
        BACKGROUND_COLOR,
        mask=get_transparency_mask(image).point(lambda level: 255 * (level == 255)),
    )
    return visible


def apply_transparency(image: Image.Image, transparency_mask: Image.Image) -> Image.Image:
    if transparency_mask.getbbox():
        image.putalpha(ImageChops.invert(transparency_mask))
    return image
