"""mask: select objects in an image, or track them through a video."""

from typing import Literal, Self

from PIL import Image
from pydantic import model_validator

from kgen.core.types import Size
from kgen.errors import InputError
from kgen.recipes.selection import Boxes, Points, SelectionKeys
from kgen.tasks.analysis import AnalysisJob, build_analysis_plan
from kgen.tasks.base import ExecutionPlan, LoadedModels, PlanOptions
from kgen.tasks.events import EventCallback, ImageGenerated
from kgen.tasks.selection import add_selection_to_plan, render_selection, select_image_objects
from kgen.tasks.video_input import OutputFrame, ResumableFrameReader, VideoInputTask
from kgen.tasks.video_masks import apply_frame_masks


class MaskJob(SelectionKeys, AnalysisJob):
    task: Literal["mask"] = "mask"
    model: None = None
    box: Boxes | None = None
    point: Points | None = None
    cutout: bool | None = None
    invert_mask: bool | None = None

    @model_validator(mode="after")
    def _check_selection(self) -> Self:
        if not (self.select or self.box or self.point):
            raise InputError("mask needs a description such as 'the car', a --box or a --point")
        return self

    @property
    def requires_alpha(self) -> bool:
        return bool(self.cutout)

    @property
    def title(self) -> str:
        return super().title.removesuffix("mask") + "cutout" if self.cutout else super().title


def _get_object_prompts(job: MaskJob, size: Size) -> list[tuple[float, ...]]:
    """Return the job's boxes and points as fractions of `size`. A box is clipped to the image."""
    prompts = []
    for flag, values in (("--box", job.box), ("--point", job.point)):
        for x, y, *extent in values or ():
            if x >= size.width or y >= size.height:
                raise InputError(f"{flag} is at {x},{y}, outside the {size} input")
            corners = [(x, y), (x + extent[0], y + extent[1])] if extent else [(x, y)]
            prompts.append(
                tuple(min(corner[axis] / size[axis], 1) for corner in corners for axis in (0, 1))
            )
    return prompts


class MaskTask(VideoInputTask[MaskJob]):
    job_class = MaskJob

    def create_plan(
        self, job: MaskJob, options: PlanOptions, on_event: EventCallback
    ) -> ExecutionPlan[MaskJob]:
        plan = build_analysis_plan(job, options, on_event, is_cutout=bool(job.cutout))
        size = plan.video_spec.size if job.video else Size(*plan.inputs["image"].size)
        return add_selection_to_plan(plan, _get_object_prompts(job, size))

    def execute_plan(
        self, plan: ExecutionPlan[MaskJob], loaded_models: LoadedModels, on_event: EventCallback
    ) -> None:
        from kgen.generate.matting import create_cutout

        job = plan.job

        def render_output(source: Image.Image, mask: Image.Image) -> Image.Image:
            return create_cutout(source, mask) if job.cutout else mask

        if job.image:
            image, objects = plan.inputs["image"], select_image_objects(plan, loaded_models)
            mask = render_selection(objects, Size(*image.size), job.invert_mask)
            on_event(ImageGenerated(0, render_output(image, mask)))
            return
        plan, on_event = apply_frame_masks(
            plan,
            loaded_models,
            on_event,
            composite=lambda frame, _: render_output(frame.source, frame.mask),
        )
        reader = ResumableFrameReader(plan)
        reader.emit_frames(map(OutputFrame, reader.read_frames(reader.start_index)), on_event)


TASK = MaskTask()
