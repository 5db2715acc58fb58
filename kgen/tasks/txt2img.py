"""txt2img: generate an image from a prompt."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from kgen.core.types import normalize_name
from kgen.errors import InputError, error_location
from kgen.generate.tile_layout import MAX_TILED_PIXELS
from kgen.recipes.fields import UnitInterval
from kgen.recipes.jobs import ImageJob
from kgen.recipes.strength import count_denoising_steps
from kgen.tasks.base import ExecutionPlan, LoadedModels, PlanOptions, Task
from kgen.tasks.controls import add_controls_to_plan, read_control_images
from kgen.tasks.events import EventCallback, ImageGenerated
from kgen.tasks.image_common import apply_model_defaults, build_image_pipeline, build_image_plan
from kgen.tasks.planning import resolve_size

DEFAULT_HIRES_STRENGTH = 0.3

WrapAxes = Annotated[
    Literal["x", "y", "xy"], BeforeValidator(lambda raw_value: normalize_name(str(raw_value)))
]


class Txt2ImgJob(ImageJob):
    task: Literal["txt2img"] = "txt2img"
    # The output's size as a multiple of `size`, which is that of the first pass.
    hires: Annotated[float, Field(ge=1, le=16)] | None = None
    hires_strength: UnitInterval | None = None
    seamless: WrapAxes | None = None

    @model_validator(mode="after")
    def _check_hires_strength(self) -> Self:
        if self.hires_strength is not None and not self.hires:
            raise InputError("--hires-strength needs a factor; add --hires 2")
        return self


class Txt2ImgTask(Task[Txt2ImgJob]):
    job_class = Txt2ImgJob
    supports_batching = True

    def create_plan(
        self, job: Txt2ImgJob, options: PlanOptions, on_event: EventCallback
    ) -> ExecutionPlan[Txt2ImgJob]:
        job, model = apply_model_defaults(job)
        if model.family.is_end_to_end and (job.hires or job.seamless):
            raise InputError(
                f"--hires and --seamless need kgen's sampling loop, but {model.name} runs its own; "
                "omit them, or use a model such as sdxl"
            )
        control_images = read_control_images(job)
        aspect_ratio = (
            control_images[0].width / control_images[0].height
            if control_images and control_images[0]
            else 1
        )
        size = job.size or model.get_bucket_size(job.aspect or aspect_ratio)
        if job.hires:
            with error_location("hires"):
                size.scale_by(job.hires).check_limits(MAX_TILED_PIXELS)
            if job.hires_strength is None:
                job = job.model_copy(update={"hires_strength": DEFAULT_HIRES_STRENGTH})
        plan = build_image_plan(resolve_size(job, size, model, on_event), model, options, {})
        return add_controls_to_plan(plan, size, control_images=control_images)

    def execute_plan(
        self, plan: ExecutionPlan[Txt2ImgJob], loaded_models: LoadedModels, on_event: EventCallback
    ) -> None:
        import torch

        from kgen.generate.hires import run_hires_pass
        from kgen.generate.image_ops import tensor_to_pil
        from kgen.generate.seamless import resize_wrapped
        from kgen.generate.tiled_diffusion import TiledPipeline

        job, (seeds, batch_size) = plan.job, plan.image_spec
        assert job.size and job.steps
        starts = range(0, len(seeds), batch_size)
        size, wrap_axes, hires_strength = job.size, job.seamless or "", job.hires_strength or 0
        total_steps = len(starts) * job.steps
        total_steps += len(seeds) * count_denoising_steps(job.steps, hires_strength)
        pipeline = build_image_pipeline(plan, loaded_models, total_steps, on_event)
        if wrap_axes:
            # Cropping would break the wrap, so the padded size is generated and then resized.
            size = pipeline.get_padded_size(size)
            pipeline = TiledPipeline.from_pipeline(pipeline, is_tiled=False, wrap_axes=wrap_axes)
            if size != job.size:
                pipeline = pipeline.with_control_images(size)
        for start in starts:
            batch_slice = slice(start, start + batch_size)
            generators = [torch.Generator().manual_seed(seed) for seed in seeds[batch_slice]]
            images = pipeline.generate_batch(size, plan.prompts[batch_slice], generators)
            for index, (pixels, generator) in enumerate(
                zip(images, generators, strict=True), start
            ):
                image = resize_wrapped(tensor_to_pil(pixels), job.size, wrap_axes)
                if job.hires:
                    image = run_hires_pass(
                        replace(pipeline, prompts=plan.prompts[index]),
                        image,
                        job.size.scale_by(job.hires),
                        strength=hires_strength,
                        wrap_axes=wrap_axes,
                        generator=generator,
                    )
                on_event(ImageGenerated(index, image))


TASK = Txt2ImgTask()
