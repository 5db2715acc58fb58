"""Restyles a video with img2img, preserving its motion, duration and audio."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from PIL import Image

from kgen.media.images import flatten_alpha, get_transparency_mask
from kgen.media.video_source import to_rational_fps
from kgen.recipes.annotations import InputFile, MayChangeOnResume
from kgen.recipes.fields import Codec, Fps, UnitInterval
from kgen.recipes.prompts.resolution import resolve_prompts
from kgen.recipes.selection import RegionKeys
from kgen.tasks.base import ExecutionPlan, LoadedModels, PlanOptions
from kgen.tasks.controls import add_controls_to_plan, build_control_inputs
from kgen.tasks.events import EventCallback
from kgen.tasks.image_common import apply_transparency
from kgen.tasks.img2img import DEFAULT_STRENGTHS, ScalableJob
from kgen.tasks.planning import (
    build_model_requirement,
    resolve_model,
    resolve_sampler,
    resolve_size,
)
from kgen.tasks.references import add_references_to_plan
from kgen.tasks.video_input import (
    DEFAULT_FPS,
    InputFrames,
    OutputFrame,
    ResumableFrameReader,
    VideoInputTask,
    build_video_spec,
    open_input_video,
)
from kgen.tasks.video_masks import add_video_mask_to_plan, apply_frame_masks


class Vid2VidJob(RegionKeys, ScalableJob):
    task: Literal["vid2vid"] = "vid2vid"
    video: Annotated[Path, InputFile, MayChangeOnResume]
    strength: UnitInterval | None = None
    fps: Fps | None = None
    codec: Annotated[Codec | None, MayChangeOnResume] = None

    @property
    def produces_video(self) -> bool:
        return True


def _copy_transparency(source: Image.Image, image: Image.Image) -> Image.Image:
    return apply_transparency(image, get_transparency_mask(source))


class Vid2VidTask(VideoInputTask[Vid2VidJob]):
    job_class = Vid2VidJob

    def create_plan(
        self, job: Vid2VidJob, options: PlanOptions, on_event: EventCallback
    ) -> ExecutionPlan[Vid2VidJob]:
        job, model = resolve_model(job)
        job = resolve_sampler(job, model, model.video_sampler)
        prompts, tags = resolve_prompts(job, options.safe)
        video_source = open_input_video(job.video, on_event)
        video_source = video_source.resample_fps(
            to_rational_fps(job.fps or float(video_source.fps or DEFAULT_FPS))
        )
        size = job.get_output_size(video_source.size, model)
        output_spec = build_video_spec(video_source, size)
        defaults = {
            "scale": None,
            "fps": output_spec.fps if output_spec.fps >= 1 else None,
            "strength": DEFAULT_STRENGTHS["img2img"] if job.strength is None else job.strength,
            "guidance": model.guidance if job.guidance is None else job.guidance,
        }
        job = resolve_size(job.model_copy(update=defaults), size, model, on_event)
        requirements = {"model": build_model_requirement(job, model, tags)} if job.strength else {}
        plan = ExecutionPlan(
            job,
            output_spec,
            prompts,
            {},
            requirements,
            options,
            input_frames=InputFrames(video_source, size),
        )
        plan = add_video_mask_to_plan(plan, on_event)
        return add_controls_to_plan(add_references_to_plan(plan), size)

    def execute_plan(
        self, plan: ExecutionPlan[Vid2VidJob], loaded_models: LoadedModels, on_event: EventCallback
    ) -> None:
        from kgen.generate.end_to_end import create_image_pipeline
        from kgen.video.vid2vid import SourceFrame, Vid2VidProcessor, Vid2VidState

        plan, on_event = apply_frame_masks(plan, loaded_models, on_event)
        job = plan.job
        reader = ResumableFrameReader(plan)
        device = loaded_models.model_manager.device
        if not job.strength:
            reader.emit_frames(map(OutputFrame, reader.read_frames(reader.start_index)), on_event)
            return
        assert job.sampler and job.steps and job.guidance is not None and job.seed is not None
        model, size = loaded_models.models["model"], plan.video_spec.size
        pipeline = create_image_pipeline(
            model,
            prompts=plan.prompts[0],
            sampler=job.sampler,
            steps=job.steps,
            guidance_scale=job.guidance,
        )
        pipeline = replace(
            pipeline, controls=build_control_inputs(plan, loaded_models)
        ).with_control_images(size)
        base_processor = Vid2VidProcessor(pipeline, job.strength, job.seed)
        padded_size = pipeline.get_padded_size(size)
        model.precompute_prompt_embeds(plan.prompts, padded_size)
        last_state = Vid2VidState.from_bytes(reader.state, device) if reader.start_index else None

        def generate_frames() -> Iterator[OutputFrame]:
            nonlocal last_state
            previous_source = None
            for frame in reader.read_frames(max(reader.start_index - 1, 0)):
                source = SourceFrame.from_image(flatten_alpha(frame), padded_size, device)
                processor = replace(
                    base_processor, pipeline=pipeline.with_frame_controls(source.pixels)
                )
                if not last_state:
                    last_state = processor.start_shot(source.pixels)
                elif previous_source is not None:
                    last_state = processor.process_next_frame(last_state, previous_source, source)
                else:  # This is the last frame that was rendered before resuming.
                    previous_source = source
                    continue
                yield OutputFrame(last_state.pixels, partial(_copy_transparency, frame))
                previous_source = source

        def serialize_state() -> bytes:
            assert last_state
            return last_state.to_bytes()

        reader.emit_frames(generate_frames(), on_event, serialize_state)


TASK = Vid2VidTask()
