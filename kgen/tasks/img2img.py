"""img2img: denoise a whole image again. `refine` is the same task with other defaults."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from PIL import Image
from pydantic import Field, model_validator

from kgen.core.types import MAX_GENERATED_PIXELS, Size
from kgen.errors import InputError
from kgen.generate.tile_layout import MAX_TILED_PIXELS, needs_tiles
from kgen.media.images import (
    flatten_alpha,
    get_transparency_mask,
    read_image,
    resize_and_center_crop,
)
from kgen.models.catalog import ModelSpec
from kgen.recipes.fields import Text
from kgen.recipes.jobs import ImageToImageJob, PromptJob
from kgen.recipes.yaml_loader import validate_as
from kgen.tasks.base import ExecutionPlan, LoadedModels, PlanOptions, Task
from kgen.tasks.controls import add_controls_to_plan
from kgen.tasks.events import EventCallback, Note
from kgen.tasks.image_common import (
    apply_model_defaults,
    apply_transparency,
    build_image_plan,
    generate_images,
    resolve_strength,
)
from kgen.tasks.planning import resolve_size
from kgen.tasks.recorded_prompt import read_recorded_prompts

if TYPE_CHECKING:
    from torch import Generator

    from kgen.generate.image_pipeline import ImagePipeline

DEFAULT_STRENGTHS = {"img2img": 0.6, "refine": 0.2}


class ScalableJob(PromptJob):
    """A job whose output size defaults to the size of its input."""

    scale: Annotated[float, Field(gt=0, le=16)] | None = None

    @model_validator(mode="after")
    def _check_single_size(self) -> Self:
        if self.scale and (self.size or self.aspect):
            raise InputError("give a scale, a size or an aspect, not several")
        return self

    def get_output_size(
        self, source_size: Size, model: ModelSpec, max_pixels: int = MAX_GENERATED_PIXELS
    ) -> Size:
        derived_size = (
            model.get_bucket_size(self.aspect)
            if self.aspect
            else source_size.scale_by(self.scale or 1)
        )
        return (self.size or derived_size).check_limits(max_pixels)


class Img2ImgJob(ScalableJob, ImageToImageJob):
    task: Literal["img2img", "refine"] = "img2img"
    # If it is None, planning sets it to the prompt that the image records.
    prompt: Text | None = None  # type: ignore[assignment]

    @property
    def title(self) -> str:
        return self.image.stem if self.prompt is None else self.prompt

    @property
    def default_model(self) -> str:
        return "sdxl-refiner" if self.task == "refine" else super().default_model


def _apply_recorded_prompts(
    job: Img2ImgJob, image: Image.Image, on_event: EventCallback
) -> Img2ImgJob:
    if job.literal:
        raise InputError("--literal needs a prompt, since a recorded one is already parsed")
    prompt, negative = read_recorded_prompts(image)
    on_event(Note(f"using the image's prompt: {prompt!r}"))
    negative = negative if job.negative is None else job.negative
    prompts = {"prompt": prompt, "negative": negative}
    validate_as(dict[str, Text | None], prompts, lambda _: "the image's prompt")
    return job.model_copy(update=prompts)


def _uses_tiles(job: Img2ImgJob, size: Size, model: ModelSpec) -> bool:
    return needs_tiles(size, model) and not (job.exact or model.family.is_end_to_end)


class Img2ImgTask(Task[Img2ImgJob]):
    job_class = Img2ImgJob

    def create_plan(
        self, job: Img2ImgJob, options: PlanOptions, on_event: EventCallback
    ) -> ExecutionPlan[Img2ImgJob]:
        job, model = apply_model_defaults(job)
        job = resolve_strength(job, DEFAULT_STRENGTHS[job.task])
        image = read_image(job.image)
        if job.prompt is None:
            job = _apply_recorded_prompts(job, image, on_event)
        size = job.get_output_size(Size(*image.size), model, MAX_TILED_PIXELS)
        if not _uses_tiles(job, size, model):
            job = resolve_size(job, size, model, on_event)
        job = job.model_copy(update={"size": size, "aspect": None, "scale": None})
        image = resize_and_center_crop(image, size)
        plan = build_image_plan(job, model, options, {"image": image})
        return add_controls_to_plan(plan, size, image)

    def execute_plan(
        self, plan: ExecutionPlan[Img2ImgJob], loaded_models: LoadedModels, on_event: EventCallback
    ) -> None:
        import torch

        from kgen.generate.image_ops import pil_to_tensor, tensor_to_pil

        image, steps, strength = plan.inputs["image"], plan.job.steps, plan.job.strength
        assert steps and strength is not None
        requirement = plan.models.get("model")

        def generate_image(pipeline: "ImagePipeline", generator: "Generator") -> Image.Image:
            pixels = pil_to_tensor(flatten_alpha(image), torch.device("cpu"))
            generated_image = tensor_to_pil(pipeline.denoise_image(pixels, strength, generator))
            return apply_transparency(generated_image, get_transparency_mask(image))

        generate_images(
            plan,
            loaded_models,
            count_steps=lambda model: model.count_steps(steps, strength),
            generate=generate_image,
            on_event=on_event,
            is_tiled=requirement is not None
            and _uses_tiles(plan.job, Size(*image.size), requirement.model),
        )


TASK = Img2ImgTask()
