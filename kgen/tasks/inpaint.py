"""inpaint: regenerate the masked region of an image."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from PIL import Image, ImageChops, ImageStat

from kgen.core.types import Size
from kgen.errors import InputError
from kgen.media.images import get_transparency_mask, read_image, read_mask
from kgen.recipes.jobs import ImageToImageJob
from kgen.recipes.selection import RegionKeys
from kgen.recipes.yaml_loader import STANDARD_STREAM
from kgen.tasks.base import ExecutionPlan, LoadedModels, PlanOptions, Task
from kgen.tasks.controls import add_controls_to_plan
from kgen.tasks.events import EventCallback, Note
from kgen.tasks.image_common import (
    apply_model_defaults,
    apply_transparency,
    build_image_plan,
    count_inpaint_steps,
    generate_images,
    remove_hidden_colors,
    resolve_strength,
)
from kgen.tasks.selection import add_selection_to_plan, render_selection, select_image_objects

if TYPE_CHECKING:
    from torch import Generator

    from kgen.generate.image_pipeline import ImagePipeline
    from kgen.generate.mask_ops import Logits

# A selection is grown by this fraction of the image's longer side, since a segmenter's mask leaves
# out thin parts and the object's fringe.
GROWTH_FRACTION = 1 / 128


class InpaintJob(RegionKeys, ImageToImageJob):
    task: Literal["inpaint"] = "inpaint"
    size: None = None
    aspect: None = None
    invert_mask: bool = False


def _read_inpaint_mask(job: InpaintJob, image: Image.Image, on_event: EventCallback) -> Image.Image:
    if job.mask == job.image == STANDARD_STREAM:
        raise InputError("only one of the image and the mask can come from standard input")
    mask = read_mask(job.mask) if job.mask else get_transparency_mask(image)
    if mask.size != image.size:
        raise InputError(
            f"the mask is {Size(*mask.size)} but the image is {Size(*image.size)}; "
            "make them the same"
        )
    if not job.mask and not mask.getbbox():
        raise InputError(
            f"{job.image} has no transparent pixels; give --mask FILE, white where to inpaint, "
            "or --select TEXT"
        )
    mask = ImageChops.invert(mask) if job.invert_mask else mask
    if not mask.getbbox():
        raise InputError("the mask is empty; draw white where to inpaint, or check --invert-mask")
    if (coverage := ImageStat.Stat(mask).mean[0] / 255) > 0.5:
        on_event(Note(f"{coverage:.0%} of the image is masked; --invert-mask would keep that part"))
    return mask


def _iter_object_masks(objects: "list[Logits]", size: Size, invert: bool) -> Iterator[Image.Image]:
    """Yield each object's mask, or with `invert` one mask of everything else."""
    from kgen.generate.mask_ops import grow_mask, render_mask

    if invert:
        yield render_selection(objects, size, invert)
        return
    for logits in objects:
        yield grow_mask(render_mask([logits], size), GROWTH_FRACTION * max(size))


class InpaintTask(Task[InpaintJob]):
    job_class = InpaintJob

    def create_plan(
        self, job: InpaintJob, options: PlanOptions, on_event: EventCallback
    ) -> ExecutionPlan[InpaintJob]:
        job, model = apply_model_defaults(job, lambda model: model.inpainting_model)
        image = read_image(job.image)
        inputs, transparent_bounds = {"image": image}, None
        if not job.select:
            inputs["mask"] = mask = _read_inpaint_mask(job, image, on_event)
            transparent_bounds = ImageChops.darker(get_transparency_mask(image), mask).getbbox()
        plan = build_image_plan(
            resolve_strength(job, model.inpaint_strength), model, options, inputs
        )
        plan = add_controls_to_plan(plan, Size(*image.size), None if transparent_bounds else image)
        return add_selection_to_plan(plan)

    def execute_plan(
        self, plan: ExecutionPlan[InpaintJob], loaded_models: LoadedModels, on_event: EventCallback
    ) -> None:
        from kgen.generate.inpaint import inpaint_image
        from kgen.generate.region_repair import inpaint_object

        job, image, strength = plan.job, plan.inputs["image"], plan.job.strength
        assert strength is not None
        objects = select_image_objects(plan, loaded_models) if job.select else []
        crop_count = len(objects) if objects and not job.invert_mask else 1
        if crop_count > 1:
            on_event(Note(f"{crop_count} objects match {job.select!r}"))

        def generate_image(pipeline: "ImagePipeline", generator: "Generator") -> Image.Image:
            result, transparency_mask = remove_hidden_colors(image), get_transparency_mask(image)
            inpaint = inpaint_object if objects else inpaint_image
            for mask in (
                _iter_object_masks(objects, Size(*image.size), job.invert_mask)
                if objects
                else [plan.inputs["mask"]]
            ):
                result = inpaint(
                    pipeline,
                    result,
                    mask,
                    missing_mask=transparency_mask,
                    strength=strength,
                    generator=generator,
                )
                transparency_mask = ImageChops.subtract(transparency_mask, mask)
            return apply_transparency(result, transparency_mask)

        generate_images(
            plan,
            loaded_models,
            count_steps=lambda model: crop_count * count_inpaint_steps(job, model),
            generate=generate_image,
            on_event=on_event,
        )


TASK = InpaintTask()
