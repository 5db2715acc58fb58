"""txt2vid and img2vid: generate a video from a prompt, and optionally its first and last frames."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, islice, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from PIL import Image
from pydantic import Field, model_validator

from kgen.core.stage_timer import measure_iteration
from kgen.core.types import MAX_GENERATED_PIXELS, Size
from kgen.errors import InputError, error_location
from kgen.media.clip_audio import AUDIO_FADE_SECONDS, encode_wav
from kgen.media.images import flatten_alpha, read_image, resize_and_center_crop
from kgen.models.catalog import ModelSpec
from kgen.models.catalog.video_spec import MIN_TILE_PIXELS, SHARED_EXPERT_GUIDANCE, ShotRange
from kgen.models.checkpoints.checkpoint import find_model
from kgen.recipes.animation import MAX_FRAMES, Seconds
from kgen.recipes.annotations import InputFile, MayChangeOnResume
from kgen.recipes.config import get_setting
from kgen.recipes.fields import Codec, Fps
from kgen.recipes.jobs import PromptJob
from kgen.recipes.prompts.resolution import resolve_prompts
from kgen.tasks.base import (
    ExecutionPlan,
    LoadedModels,
    PlanOptions,
    Task,
    VideoOutputSpec,
    VideoSegment,
)
from kgen.tasks.events import (
    AudioChunk,
    EventCallback,
    Note,
    Progress,
)
from kgen.tasks.frame_stream import FrameStream
from kgen.tasks.planning import build_model_requirement, resolve_model, resolve_sampler

if TYPE_CHECKING:
    from torch import Tensor

    from kgen.generate.video_sampling import SamplingState
    from kgen.models.families.video import AudioWaveform, Shot, VideoFamily

END_IMAGE_MODELS = "mini-video or Wan-AI/Wan2.2-I2V-A14B-Diffusers"


class VideoJob(PromptJob):
    task: Literal["txt2vid", "img2vid"] = "txt2vid"
    image: Annotated[Path | None, InputFile] = None
    end_image: Annotated[Path | None, InputFile] = None
    seconds: Annotated[Seconds, Field(gt=0)] | None = None
    frames: Annotated[int, Field(ge=1, le=MAX_FRAMES)] | None = None
    fps: Fps | None = None
    codec: Annotated[Codec | None, MayChangeOnResume] = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.seconds and self.frames:
            raise InputError("give seconds or frames, not both")
        if bool(self.image) != (self.task == "img2vid"):
            raise InputError("img2vid needs an image, and txt2vid takes none")
        return self

    @property
    def produces_video(self) -> bool:
        return True

    @property
    def model_name(self) -> str:
        """The job's `model`, or the configured one if it generates video, or kandinsky6."""
        default_model = None if self.model else get_setting("model")
        if default_model and ((model := find_model(default_model)).video_model or model.video_spec):
            return default_model
        return self.model or "kandinsky6"


class ClipJob(VideoJob):
    """A generated scene of a storyboard. It is cached, and the runtime may supply its images."""


def _check_model(job: VideoJob, model: ModelSpec) -> None:
    assert model.video_spec
    with error_location("model"):
        if job.task == "img2vid" and not model.video_spec.supports_img2vid:
            raise InputError(f"{model.name} cannot start from an image; use txt2vid")
        if job.task == "txt2vid" and not model.video_spec.supports_txt2vid:
            raise InputError(f"{model.name} needs a first frame; use img2vid")
    with error_location("end_image"):
        if job.end_image and not model.video_spec.supports_end_image:
            raise InputError(f"{model.name} cannot end on a given image; use {END_IMAGE_MODELS}")


def _read_images(job: VideoJob) -> dict[str, Image.Image]:
    """Return the job's images by key. A path is read once, since it may be standard input."""
    read_once = cache(lambda path: flatten_alpha(read_image(path)))
    images = {}
    for key in ("image", "end_image"):
        if path := getattr(job, key):
            with error_location(key):
                images[key] = read_once(path)
    return images


@error_location("guidance")
def _resolve_guidance(job: VideoJob, model: ModelSpec, on_event: EventCallback) -> float | None:
    """Return the guidance scale, or None if each expert uses its own default."""
    assert model.video_spec
    guidance = model.guidance if job.guidance is None else job.guidance
    if guidance > 1 and not model.video_spec.supports_guidance:
        raise InputError(
            f"{model.name} is distilled to run without guidance, so it cannot use {guidance:g}; "
            "use --guidance 1, or an undistilled model"
        )
    if job.negative and guidance <= 1:
        on_event(Note(f"the negative prompt has no effect at guidance {guidance:g}"))
    return None if job.guidance is None and model.video_spec.low_noise_guidance else guidance


def _get_default_size(ratio: float | None, model: ModelSpec) -> Size:
    """Return a size with this aspect `ratio` and the model's native pixel count."""
    assert model.video_spec
    if ratio is None:
        return model.video_spec.size
    lengths = (math.sqrt(model.video_spec.size.pixels * factor) for factor in (ratio, 1 / ratio))
    return Size(
        *(model.size_multiple * max(1, round(length / model.size_multiple)) for length in lengths)
    )


def _create_audio_chunk(
    waveform: "AudioWaveform", shot_range: ShotRange, video_spec: VideoOutputSpec
) -> AudioChunk:
    """Return the slice of a shot's audio that plays with its new frames, as 16-bit WAV."""
    import torch

    frames, overlap = shot_range
    begin, start, end = (
        round(n * waveform.sample_rate / video_spec.fps)
        for n in (overlap, frames.start, frames.stop)
    )
    values = waveform.samples[begin : begin + end - start].cpu()
    values = values[:, None] if values.ndim == 1 else values
    ramp = torch.arange(len(values))[:, None] / (AUDIO_FADE_SECONDS * waveform.sample_rate)
    ramp = ramp.clamp(max=1)
    values = values * (ramp if frames.start else 1)
    values = values * (ramp.flip(0) if frames.stop != video_spec.frame_count else 1)
    samples = (values * 32767).round().short().numpy().tobytes()
    return AudioChunk(encode_wav(samples, values.shape[1], waveform.sample_rate), frames.start)


def _serialize_state(shot: "Shot", state: "SamplingState") -> bytes:
    import torch
    from safetensors.torch import save

    state = state | {"tile": torch.tensor(shot.tile_pixels)}
    if shot.first_frame is not None:
        state["first"] = shot.first_frame
    defaults = {"shift": shot.shift, "low_noise_guidance": shot.low_noise_guidance}
    state |= {key: torch.tensor(value) for key, value in defaults.items() if value}
    # Clone the tensors, since safetensors rejects tensors that share memory.
    return save({name: value.contiguous().clone() for name, value in state.items()})


class _StepReporter:
    """Reports progress over all shots, and offers each step's state as a resume checkpoint."""

    def __init__(self, total: int, stream: FrameStream, on_event: EventCallback) -> None:
        self._total_steps, self._stream, self._on_event = total, stream, on_event

    def __call__(
        self,
        frame_count: int,
        step_offset: int,
        shot: "Shot",
        completed_steps: int,
        state: "SamplingState",
    ) -> None:
        step = step_offset + completed_steps
        self._stream.emit_checkpoint(frame_count, partial(_serialize_state, shot, state), step)
        self._on_event(Progress("Denoising", step, self._total_steps, "steps"))


def _plan_shots(
    plan: ExecutionPlan[VideoJob], family: "VideoFamily"
) -> list[tuple[ShotRange, "Shot"]]:
    """Split the video into shots. An empty tensor is the placeholder for a continuation frame."""
    import torch

    from kgen.generate.image_ops import pad_to_size, pil_to_tensor
    from kgen.models.families.video import Shot

    job, model, model_manager = plan.job, family.model, family.model_manager
    assert model.video_spec and job.sampler and job.steps
    requested_size, frame_count, image = (
        plan.video_spec.size,
        plan.video_spec.frame_count,
        plan.inputs.get("image"),
    )
    available_values = (
        model_manager.get_available_bytes(family.vae_component)
        / model_manager.get_dtype(family.denoiser_component).itemsize
    )
    model.video_spec.check_memory(
        requested_size,
        frame_count,
        has_init_image=bool(image),
        size_multiple=model.size_multiple,
        available_values=available_values,
        hint=model_manager.memory_hint,
    )
    size = requested_size.round_up(model.size_multiple)
    first_frame, last_frame = (
        pad_to_size(pil_to_tensor(given_image, model_manager.device), size) if given_image else None
        for given_image in (image, plan.inputs.get("end_image"))
    )
    shot = Shot(
        prompts=plan.prompts[0],
        size=size,
        frame_count=frame_count,
        fps=plan.video_spec.fps,
        first_frame=first_frame,
        sampler=job.sampler,
        steps=job.steps,
        guidance_scale=model.guidance if job.guidance is None else job.guidance,
        tile_pixels=family.get_tile_pixels(size),
        shift=family.get_default_shift(),
        low_noise_guidance=model.video_spec.low_noise_guidance if job.guidance is None else None,
    )
    continuation = replace(shot, first_frame=torch.empty(0))
    # The last shot needs enough frames to reach an end image.
    shot_ranges = (
        model.video_spec.split_into_shots(frame_count)
        if last_frame is None
        else model.video_spec.split_evenly(frame_count)
    )
    return [
        (
            shot_range,
            replace(
                continuation if shot_range.overlap else shot,
                frame_count=len(shot_range.frames) + shot_range.overlap,
                last_frame=last_frame if shot_range.frames.stop == frame_count else None,
            ),
        )
        for shot_range in shot_ranges
    ]


def _restore_shot_settings(job: VideoJob, state: "SamplingState") -> dict[str, Any]:
    """Return the `Shot` fields that come from the resume state rather than from the job."""
    settings: dict[str, Any] = {"tile_pixels": int(state["tile"])}
    for key in ("shift", "low_noise_guidance"):
        settings[key] = float(state[key]) if key in state else None
    if job.guidance is None and settings["low_noise_guidance"] is None:
        settings["guidance_scale"] = SHARED_EXPERT_GUIDANCE
    return settings


def _emit_frames(
    stream: FrameStream, decoded_frames: Iterator["Tensor"], shot_range: ShotRange
) -> "Tensor":
    """Emit the shot's new frames, and return the last one without cropping."""
    for index, pixels in zip(
        shot_range.frames, islice(decoded_frames, shot_range.overlap, None), strict=False
    ):
        stream.emit_frame(index, pixels)
    stream.flush()
    assert index == shot_range.frames[-1]
    return pixels


class VideoGenerationTask(Task[VideoJob]):
    job_class = VideoJob

    def create_plan(
        self, job: VideoJob, options: PlanOptions, on_event: EventCallback
    ) -> ExecutionPlan[VideoJob]:
        job, model = resolve_model(job, lambda model: model.video_model, is_video=True)
        _check_model(job, model)
        video_spec = model.video_spec
        assert video_spec
        images = _read_images(job)
        image = next(iter(images.values()), None)
        ratio = job.aspect or (image.width / image.height if image else None)
        with error_location("size"):
            size = (job.size or _get_default_size(ratio, model)).check_limits(MAX_GENERATED_PIXELS)
            if max(size) > video_spec.max_side:
                raise InputError(
                    f"{model.name} makes {video_spec.max_side} pixels a side at most, not {size}"
                )
        if size.pixels > 2.5 * video_spec.size.pixels:
            on_event(
                Note(
                    f"{model.name} was trained at {video_spec.size}; "
                    f"at {size} it may duplicate objects"
                )
            )

        fps = job.fps or video_spec.fps
        frames = job.frames or (
            max(1, round(job.seconds * fps)) if job.seconds else video_spec.frame_count
        )
        if frames > MAX_FRAMES:
            raise InputError(f"the video is past the limit of {MAX_FRAMES} frames; split it")
        if job.end_image and frames < 2:
            raise InputError("a video with an end image needs 2 frames or more")
        if fps < video_spec.min_fps:
            raise InputError(f"{model.name} needs an --fps of {video_spec.min_fps} or more")
        if frames > video_spec.frame_count and not video_spec.supports_img2vid:
            on_event(
                Note(
                    f"{model.name} cannot continue a shot, "
                    f"so it cuts every {video_spec.frame_count} frames"
                )
            )

        guidance = _resolve_guidance(job, model, on_event)
        job = resolve_sampler(job, model, model.sampler).model_copy(
            update={"size": size, "aspect": None, "frames": frames, "seconds": None, "fps": fps}
            | {"guidance": guidance}
        )
        prompts, tags = resolve_prompts(job, options.safe)
        inputs = {key: resize_and_center_crop(image, size) for key, image in images.items()}
        requirements = {"model": build_model_requirement(job, model, tags)}
        return ExecutionPlan(
            job,
            VideoOutputSpec(size, fps, frames),
            prompts,
            inputs=inputs,
            requirements=requirements,
            options=options,
        )

    def execute_plan(
        self, plan: ExecutionPlan[VideoJob], loaded_models: LoadedModels, on_event: EventCallback
    ) -> None:
        import torch
        from safetensors.torch import load

        from kgen.generate.video_sampling import sample_shot
        from kgen.models.families.video import VideoFamily

        # An executor that divides videos passes the checkpoint as a cached one.
        resume = plan.resume or max(plan.cached_checkpoints, default=None)
        model = loaded_models.models["model"]
        assert isinstance(model, VideoFamily) and plan.job.seed is not None
        saved_state = load(resume.state) if resume else {}
        saved_state = {
            name: value.to(loaded_models.model_manager.device)
            for name, value in saved_state.items()
        }
        padded_size = plan.video_spec.size.round_up(model.model.size_multiple)
        if note := model.fit_vae_precision(
            padded_size, int(saved_state.get("tile", MIN_TILE_PIXELS))
        ):
            on_event(Note(note))
        shots = _plan_shots(plan, model)
        model.prepare_shot(shots[0][1], plan.prefetch_prompts)
        step_offsets = list(
            accumulate((sum(model.get_stage_steps(shot)) for _, shot in shots), initial=0)
        )
        stream = FrameStream(plan.video_spec, on_event, label="Decoding")
        report_step = _StepReporter(step_offsets.pop(), stream, on_event)
        generator = torch.Generator().manual_seed(plan.job.seed)
        last_frame = saved_state.get("first")
        restored_settings = _restore_shot_settings(plan.job, saved_state) if resume else {}
        for (shot_range, planned_shot), step_offset in zip(shots, step_offsets, strict=True):
            if resume and shot_range.frames.start < resume.frame_count:
                continue
            shot = replace(
                planned_shot,
                first_frame=last_frame if shot_range.overlap else planned_shot.first_frame,
                **restored_settings,
            )
            on_state = partial(report_step, shot_range.frames.start, step_offset, shot)
            result = sample_shot(model, shot, generator, saved_state, on_state)
            saved_state = {}
            if waveform := model.decode_audio(shot, result):
                on_event(_create_audio_chunk(waveform, shot_range, plan.video_spec))
            # Contiguous, as after a resume: the memory format selects the convolution kernel.
            last_frame = _emit_frames(
                stream, measure_iteration("vae", model.decode_frames(shot, result)), shot_range
            ).contiguous()

    def get_frame_cache_keys(self, plan: ExecutionPlan[VideoJob]) -> Iterator[object] | None:
        if not isinstance(plan.job, ClipJob):
            return None
        return repeat(plan.prompts[0], plan.video_spec.frame_count)

    def get_segments(self, plan: ExecutionPlan[VideoJob]) -> list[VideoSegment]:
        """A clip is one segment. The runtime adds its last checkpoint, which holds the audio."""
        if not isinstance(plan.job, ClipJob):
            return []
        return [VideoSegment(range(plan.video_spec.frame_count), is_independent=True)]


TASK = VideoGenerationTask()
