"""outpaint: extend an image past its edges."""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

from PIL import Image
from pydantic import Field, model_validator

from kgen.core.types import MAX_IMAGE_PIXELS, MAX_SIDE_PIXELS, Size
from kgen.errors import InputError
from kgen.generate.crop_regions import Box
from kgen.media.images import get_transparency_mask, read_image
from kgen.recipes.jobs import ImageToImageJob
from kgen.recipes.strength import count_denoising_steps
from kgen.tasks.base import ExecutionPlan, LoadedModels, PlanOptions, Task
from kgen.tasks.controls import add_controls_to_plan
from kgen.tasks.events import EventCallback
from kgen.tasks.image_common import (
    apply_model_defaults,
    apply_transparency,
    build_image_plan,
    count_inpaint_steps,
    generate_images,
    remove_hidden_colors,
    resolve_strength,
)

if TYPE_CHECKING:
    from torch import Generator

    from kgen.generate.image_pipeline import ImagePipeline
    from kgen.models.families.base import ModelFamily

Margin = Annotated[int, Field(ge=0, le=MAX_SIDE_PIXELS)]


class OutpaintJob(ImageToImageJob):
    task: Literal["outpaint"] = "outpaint"
    left: Margin = 0
    right: Margin = 0
    up: Margin = 0
    down: Margin = 0
    zoom_out: Annotated[float, Field(gt=1, le=16)] | None = None

    @classmethod
    def accepts_flag(cls, flag: str, row_keys: Collection[str]) -> bool:
        """Ignore a batch's --size for a row that specifies its own extension."""
        sets_extension = any(
            key in row_keys for key in ("left", "right", "up", "down", "aspect", "zoom_out")
        )
        return cls.has_field(flag) and not (flag == "size" and sets_extension)

    @model_validator(mode="after")
    def _check_single_extension(self) -> Self:
        extensions = (
            self.left + self.right + self.up + self.down,
            self.size,
            self.aspect,
            self.zoom_out,
        )
        if sum(map(bool, extensions)) != 1:
            raise InputError(
                "say how to grow the image in one way: --left/--right/--up/--down PIXELS, "
                "--size 1920x1080, --aspect 16:9 or --zoom-out 2"
            )
        return self


def compute_canvas(job: OutpaintJob, image_size: Size) -> tuple[Box, Size]:
    """Return the image's box on the extended canvas, and the canvas size."""
    width, height = image_size
    size = Size(width + job.left + job.right, height + job.up + job.down)
    left, top = job.left, job.up
    if size == image_size:
        size = job.size or image_size.scale_by(job.zoom_out or 1)
        if job.aspect:
            size = Size(
                max(width, round(height * job.aspect)), max(height, round(width / job.aspect))
            )
        left, top = (size.width - width) // 2, (size.height - height) // 2
    if size.width < width or size.height < height:
        raise InputError(
            f"the image is {image_size} and does not fit in {size}; ask for a larger --size, or "
            "for that shape with --aspect"
        )
    if size == image_size:
        raise InputError(f"the image is {image_size} and would not grow; ask for another shape")
    return Box(left, top, left + width, top + height), size.check_limits(MAX_IMAGE_PIXELS)


class OutpaintTask(Task[OutpaintJob]):
    job_class = OutpaintJob

    def create_plan(
        self, job: OutpaintJob, options: PlanOptions, on_event: EventCallback
    ) -> ExecutionPlan[OutpaintJob]:
        job, model = apply_model_defaults(job, lambda model: model.inpainting_model)
        job, image = resolve_strength(job, model.inpaint_strength), read_image(job.image)
        _, size = compute_canvas(job, Size(*image.size))
        if not job.strength:
            raise InputError("at strength 0 nothing would be generated; raise --strength")
        return add_controls_to_plan(build_image_plan(job, model, options, {"image": image}), size)

    def execute_plan(
        self, plan: ExecutionPlan[OutpaintJob], loaded_models: LoadedModels, on_event: EventCallback
    ) -> None:
        from kgen.generate.inpaint import list_outpaint_windows, outpaint_image
        from kgen.generate.wide_outpainting import (
            get_detail_strength,
            is_wide_extension,
            outpaint_wide_image,
        )

        image, strength = plan.inputs["image"], plan.job.strength
        assert strength
        source_box, size = compute_canvas(plan.job, Size(*image.size))
        model_spec = plan.models["model"].model
        # A control image already determines the layout.
        is_wide = is_wide_extension(source_box, size, model_spec) and not (
            plan.job.control or model_spec.family.is_end_to_end
        )
        outpaint = outpaint_wide_image if is_wide else outpaint_image
        transparency_mask = Image.new("L", size)
        transparency_mask.paste(get_transparency_mask(image), source_box)

        def generate_image(pipeline: "ImagePipeline", generator: "Generator") -> Image.Image:
            generated_image = outpaint(
                pipeline,
                remove_hidden_colors(image),
                source_box,
                size=size,
                strength=strength,
                generator=generator,
            )
            return apply_transparency(generated_image, transparency_mask)

        def count_steps(model: "ModelFamily") -> int:
            if not is_wide:
                window_count = len(list_outpaint_windows(source_box, size, model_spec))
                return window_count * count_inpaint_steps(plan.job, model)
            assert plan.job.steps
            return model.count_steps(plan.job.steps, strength) + count_denoising_steps(
                plan.job.steps, get_detail_strength(model_spec, strength)
            )

        # The model denoises windows at its native resolution, whatever the canvas size.
        plan = replace(plan, job=plan.job.model_copy(update={"size": None}))
        generate_images(
            plan,
            loaded_models,
            count_steps=count_steps,
            generate=generate_image,
            on_event=on_event,
        )


TASK = OutpaintTask()
