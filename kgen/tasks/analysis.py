"""The base of the tasks that derive one image from an image, or from each frame of a video."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import model_validator

from kgen.errors import InputError
from kgen.media.video_source import read_probed_image, to_rational_fps
from kgen.recipes.annotations import InputFile, MayChangeOnResume
from kgen.recipes.fields import Codec, Fps
from kgen.recipes.jobs import Job
from kgen.tasks.base import ExecutionPlan, ImageOutputSpec, PlanOptions
from kgen.tasks.events import EventCallback
from kgen.tasks.video_input import DEFAULT_FPS, InputFrames, build_video_spec, open_input_video


class AnalysisJob(Job):
    seed: None = None
    image: Annotated[Path | None, InputFile] = None
    video: Annotated[Path | None, InputFile, MayChangeOnResume] = None
    fps: Fps | None = None
    codec: Annotated[Codec | None, MayChangeOnResume] = None

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if bool(self.image) == bool(self.video):
            raise InputError(f"{self.task} needs either an image or a video")
        if self.image and (self.fps or self.codec):
            raise InputError("an image has no frame rate or codec; omit them, or give a video")
        return self

    @property
    def produces_video(self) -> bool:
        return self.video is not None

    @property
    def title(self) -> str:
        return f"{Path(self.image or self.video or '').stem[:30]} {self.task}"


def build_analysis_plan(
    job: AnalysisJob, options: PlanOptions, on_event: EventCallback, *, is_cutout: bool = False
) -> ExecutionPlan[Any]:
    """Return a plan with the job's input. Only a cutout has alpha, audio and subtitles."""
    if job.image:
        inputs = {"image": read_probed_image(job.image)}
        return ExecutionPlan(job, ImageOutputSpec(), inputs=inputs, options=options)
    assert job.video
    video_source = open_input_video(job.video, on_event)
    video_source = video_source.resample_fps(
        to_rational_fps(job.fps or float(video_source.fps or DEFAULT_FPS))
    )
    output_spec = build_video_spec(video_source, video_source.size)._replace(has_alpha=is_cutout)
    return ExecutionPlan(
        job.model_copy(update={"fps": output_spec.fps if output_spec.fps >= 1 else None}),
        output_spec if is_cutout else output_spec._replace(audio=None, tracks=None),
        options=options,
        input_frames=InputFrames(video_source, video_source.size),
    )
