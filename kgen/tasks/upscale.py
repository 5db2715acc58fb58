"""Upscales an image or a video, and interpolates video frames."""

import math
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal, Self

from PIL import Image
from pydantic import Field, model_validator

from kgen.core.types import MAX_IMAGE_PIXELS, Size, normalize_name
from kgen.errors import InputError, error_location
from kgen.media.images import resize_and_center_crop
from kgen.media.video_source import read_probed_image, to_rational_fps
from kgen.models.catalog import BUILT_IN_DIRECTORY, MODELS
from kgen.models.catalog.auxiliary_models import UPSCALERS
from kgen.models.checkpoints.checkpoint import find_source
from kgen.models.checkpoints.url_download import is_url
from kgen.recipes.annotations import AuxiliaryModelName, InputFile, MayChangeOnResume
from kgen.recipes.fields import Codec, Fps, SizeField
from kgen.recipes.jobs import Job
from kgen.tasks.base import (
    AuxiliaryModelRequirement,
    ExecutionPlan,
    ImageOutputSpec,
    LoadedModels,
    PlanOptions,
)
from kgen.tasks.events import EventCallback, ImageGenerated, Note, Progress
from kgen.tasks.video_input import (
    DEFAULT_FPS,
    InputFrames,
    OutputFrame,
    ResumableFrameReader,
    VideoInputTask,
    build_video_spec,
    open_input_video,
)

LANCZOS = "lanczos"  # Resampling without a model.
DEFAULT_MODEL = "real-esrgan"
DEFAULT_SCALE = 2
MAX_FRAME_PIXELS = 8192 * 4352  # The limit of the highest H.264 and VP9 levels.


class UpscaleJob(Job):
    task: Literal["upscale"] = "upscale"
    model: Annotated[str | None, AuxiliaryModelName] = None
    seed: None = None
    image: Annotated[Path | None, InputFile] = None
    video: Annotated[Path | None, InputFile, MayChangeOnResume] = None
    scale: Annotated[float, Field(gt=0, le=16)] | None = None
    size: SizeField | None = None
    fps: Fps | None = None
    source_fps: Fps | None = None
    codec: Annotated[Codec | None, MayChangeOnResume] = None
    tile: Annotated[Annotated[int, Field(ge=32, le=16_384)] | None, MayChangeOnResume] = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if bool(self.image) == bool(self.video):
            raise InputError("upscale needs either an image or a video")
        if self.scale and self.size:
            raise InputError("give a scale or a size, not both")
        if self.image and (self.fps or self.source_fps or self.codec):
            raise InputError("an image has no frame rate or codec; omit them, or give a video")
        return self

    @property
    def produces_video(self) -> bool:
        return self.video is not None

    @property
    def title(self) -> str:
        return f"{Path(self.image or self.video or '').stem[:30]} upscaled"

    @property
    def model_name(self) -> str:
        return self.model or DEFAULT_MODEL


@error_location("model")
def _resolve_upscaler(model_name: str) -> tuple[str, AuxiliaryModelRequirement | None]:
    """Return the upscaler's name and requirement.

    A diffusion model's name selects DEFAULT_MODEL, or Lanczos if the model is built in.
    """
    if model := MODELS.get(normalize_name(model_name)):
        offline = Path(model.source.location).is_relative_to(BUILT_IN_DIRECTORY)
        model_name = LANCZOS if offline else DEFAULT_MODEL
    if normalize_name(model_name) == LANCZOS:
        return LANCZOS, None
    source = find_source(model_name, UPSCALERS, "upscaler")
    if not (is_url(source) or Path(source.location).is_file()):
        names = ", ".join([*UPSCALERS, LANCZOS])
        raise InputError(
            f"{model_name} is not an upscaler; give a .safetensors or .pth file, or {names}"
        )
    name = normalize_name(model_name) if is_url(source) else str(source.location)
    return name, AuxiliaryModelRequirement(
        source, f"to work offline, use -m {LANCZOS} or an upscaler's file"
    )


def _get_input_size(source_size: Size, size: Size) -> Size:
    """Return the size of the source's center crop to the aspect ratio of `size`, at most `size`."""
    zoom = max(size.width / source_size.width, size.height / source_size.height)
    return size.scale_by(1 / max(zoom, 1))


def _build_upscale_function(
    plan: ExecutionPlan[UpscaleJob],
    loaded_models: LoadedModels,
    on_tile: Callable[[int, int], None],
) -> Callable[[Image.Image], Image.Image]:
    size = plan.job.size
    assert size

    def resize_lanczos(image: Image.Image) -> Image.Image:
        return image.resize(size, Image.Resampling.LANCZOS)

    if "upscaler" not in loaded_models.auxiliary_paths:
        return resize_lanczos

    import torch

    from kgen.generate.image_ops import fill_push_pull, grayscale_to_tensor, pil_to_tensor
    from kgen.models.auxiliary.upscaler import Upscaler

    upscaler = Upscaler(
        loaded_models.auxiliary_paths["upscaler"], loaded_models.model_manager, plan.job.tile
    )

    def upscale_image(image: Image.Image) -> Image.Image:
        cpu = torch.device("cpu")
        pixels = pil_to_tensor(image, cpu)
        if image.mode != "RGBA":
            return upscaler(pixels, size, on_tile)
        # The RGB values of transparent pixels would bleed into the edges.
        alpha = image.getchannel("A")
        visible = (grayscale_to_tensor(alpha, cpu) > 0).float()
        result = upscaler(fill_push_pull(pixels, visible), size, on_tile)
        result.putalpha(resize_lanczos(alpha))
        return result

    return upscale_image


class UpscaleTask(VideoInputTask[UpscaleJob]):
    job_class = UpscaleJob

    def create_plan(
        self, job: UpscaleJob, options: PlanOptions, on_event: EventCallback
    ) -> ExecutionPlan[UpscaleJob]:
        name, requirement = _resolve_upscaler(job.model_name)
        if job.video:
            video_source = open_input_video(job.video, on_event)
            source_size = video_source.size
        else:
            assert job.image
            image = read_probed_image(job.image)
            source_size = Size(*image.size)
        size = job.size or source_size.scale_by(job.scale or (1 if job.fps else DEFAULT_SCALE))
        size.check_limits(MAX_FRAME_PIXELS if job.video else MAX_IMAGE_PIXELS)
        input_size = (
            source_size if job.scale and job.scale >= 1 else _get_input_size(source_size, size)
        )
        if (
            abs(math.log(source_size.width * size.height / source_size.height / size.width)) > 0.02
            and job.size
        ):
            on_event(
                Note(f"{source_size} is cropped to the shape of {size}; --scale keeps all of it")
            )
        requirements = {"upscaler": requirement} if requirement and input_size != size else {}
        job = job.model_copy(update={"model": name, "size": size, "scale": None})
        if not job.video:
            return ExecutionPlan(
                job,
                ImageOutputSpec(),
                [],
                {"image": resize_and_center_crop(image, input_size)},
                requirements,
                options,
            )

        source_fps = to_rational_fps(job.source_fps or float(video_source.fps or DEFAULT_FPS))
        if job.source_fps and video_source.audio and source_fps != video_source.fps:
            raise InputError("--source-fps would desynchronize the video and its audio; omit it")
        fps = to_rational_fps(job.fps) if job.fps else source_fps
        video_source = video_source.change_speed(source_fps).resample_fps(min(source_fps, fps))
        step = min(source_fps, fps) / fps
        output_spec = build_video_spec(video_source.resample_fps(fps), size)
        inputs = {"step": step.as_integer_ratio()}
        job = job.model_copy(update={"fps": output_spec.fps if output_spec.fps >= 1 else None})
        return ExecutionPlan(
            job,
            output_spec,
            [],
            inputs,
            requirements,
            options,
            input_frames=InputFrames(video_source, input_size),
        )

    def execute_plan(
        self, plan: ExecutionPlan[UpscaleJob], loaded_models: LoadedModels, on_event: EventCallback
    ) -> None:
        if not plan.job.video:
            upscale_image = _build_upscale_function(
                plan,
                loaded_models,
                lambda done, total: on_event(Progress("Upscaling", done, total, "tiles")),
            )
            on_event(ImageGenerated(0, upscale_image(plan.inputs["image"])))
            return
        from kgen.video.frame_interpolation import interpolate_frames

        reader = ResumableFrameReader(plan)
        step = Fraction(*plan.inputs["step"])
        frames = reader.read_frames(math.floor(reader.start_index * step))
        frames = map(_build_upscale_function(plan, loaded_models, lambda *_: None), frames)
        frames = interpolate_frames(frames, step, reader.start_index)
        reader.emit_frames(map(OutputFrame, frames), on_event)


TASK = UpscaleTask()
