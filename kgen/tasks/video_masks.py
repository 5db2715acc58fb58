"""A mask for each frame of an input video, from a mask file or from object tracking.

`apply_frame_masks` wraps a task's input frames and its events, so the task needs no mask logic.
"""

import io
import itertools
import math
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageChops

from kgen.core.types import Size
from kgen.errors import InputError, error_location
from kgen.media.images import resize_and_center_crop
from kgen.media.masks import convert_to_mask
from kgen.media.video_source import VideoSource, open_video_source
from kgen.media.video_writer import convert_temporary_file_errors
from kgen.recipes.selection import MAX_SELECTED_OBJECTS
from kgen.recipes.yaml_loader import STANDARD_STREAM
from kgen.tasks.base import ExecutionPlan, LoadedModels
from kgen.tasks.events import Event, EventCallback, ImageGenerated, Note, Progress, ResumeCheckpoint
from kgen.tasks.selection import (
    add_selection_to_plan,
    build_selector,
    create_no_match_error,
    render_selection,
)
from kgen.tasks.video_input import InputFrames

# The width of the feather outside a mask, as a fraction of the frame's longer side.
FEATHER_FRACTION = 1 / 100
MIN_FEATHER_PIXELS = 2
MAX_ASPECT_DIFFERENCE = 0.02
# A checkpoint's state is the task's own, then the tracker's, then the length of the tracker's.
_LENGTH_BYTES = 8


class MaskedFrame(NamedTuple):
    source: Image.Image
    mask: Image.Image
    # Returns the tracker's state after this frame, which is empty until the first match.
    serialize_state: Callable[[], bytes] = bytes


# Returns the output frame, given the frame that the task generated.
type FrameCompositor = Callable[[MaskedFrame, Image.Image], Image.Image]


@dataclass(frozen=True, kw_only=True)
class _FramesAndMasks(InputFrames):
    """Yields each frame and then its mask, since a plan has one stream of input frames."""

    mask_source: VideoSource
    mask_path: Path

    def __iter__(self) -> Iterator[Image.Image]:
        masks = self.mask_source.read_frames()
        for index, frame in enumerate(super().__iter__()):
            if (image := next(masks, None)) is None:
                raise InputError(
                    f"the mask {self.mask_path} ends after {index} frames, before the video does"
                )
            mask = convert_to_mask(image, self.mask_path, self.mask_path.is_dir())
            yield frame
            yield resize_and_center_crop(mask, self.size)


def _check_aspect_ratio(mask_size: Size, video_size: Size) -> None:
    ratio = mask_size.width * video_size.height / (mask_size.height * video_size.width)
    if abs(math.log(ratio)) > MAX_ASPECT_DIFFERENCE:
        raise InputError(
            f"the mask is {mask_size} but the video is {video_size}; give them one aspect ratio"
        )


@error_location("mask")
def _add_mask_file(plan: ExecutionPlan[Any], on_event: EventCallback) -> ExecutionPlan[Any]:
    job, frames = plan.job, plan.input_frames
    assert isinstance(frames, InputFrames) and frames.video_source.fps
    if job.mask == STANDARD_STREAM and STANDARD_STREAM in (job.video, *(job.control_image or ())):
        raise InputError("only one of the inputs can come from standard input")
    mask_source = open_video_source(job.mask)
    for note in mask_source.notes if job.mask.is_dir() else ():
        on_event(Note(note))
    _check_aspect_ratio(mask_source.size, frames.video_source.size)
    if mask_source.is_single_image:
        mask = convert_to_mask(next(mask_source.read_frames()), job.mask)
        if not (ImageChops.invert(mask) if job.invert_mask else mask).getbbox():
            raise InputError(
                "the mask is empty; draw white where to restyle, or check --invert-mask"
            )
        mask = resize_and_center_crop(mask, frames.size)
        return replace(plan, inputs={**plan.inputs, "mask": mask})
    mask_source = mask_source.resample_fps(frames.video_source.fps)
    mask_count, frame_count = mask_source.frame_count, frames.video_source.frame_count
    if 0 < mask_count < frame_count:
        raise InputError(f"the mask has {mask_count} frames but the video has {frame_count}")
    if 0 < frame_count < mask_count:
        on_event(Note(f"the mask has {mask_count} frames; only the first {frame_count} are used"))
    input_frames = _FramesAndMasks(
        frames.video_source, frames.size, mask_source=mask_source, mask_path=job.mask
    )
    return replace(plan, input_frames=input_frames)


def add_video_mask_to_plan(plan: ExecutionPlan[Any], on_event: EventCallback) -> ExecutionPlan[Any]:
    """Return `plan` with the inputs and models for its job's `mask` or `select`."""
    if plan.job.invert_mask and not (plan.job.mask or plan.job.select):
        raise InputError("--invert-mask needs --mask or --select")
    return add_selection_to_plan(_add_mask_file(plan, on_event) if plan.job.mask else plan)


def _iter_file_masks(plan: ExecutionPlan[Any]) -> Iterator[MaskedFrame]:
    frames = iter(plan.input_frames)
    for frame in frames:
        mask = plan.inputs.get("mask") or next(frames)
        yield MaskedFrame(frame, ImageChops.invert(mask) if plan.job.invert_mask else mask)


class _FrameSpool:
    """Stores frames in a temporary file, so that memory use does not depend on their count."""

    def __init__(self, file: io.IOBase) -> None:
        self._file, self._lengths = file, list[int]()

    def append_frame(self, frame: Image.Image) -> None:
        buffer = io.BytesIO()
        frame.save(buffer, "PNG", compress_level=1)
        with convert_temporary_file_errors():
            self._lengths.append(self._file.write(buffer.getvalue()))
            self._file.flush()

    def read_frames(self) -> Iterator[Image.Image]:
        self._file.seek(0)
        for length in self._lengths:
            yield Image.open(io.BytesIO(self._file.read(length))).copy()


def _defer_until_match(
    frames: Iterator[MaskedFrame], plan: ExecutionPlan[Any], on_event: EventCallback
) -> Iterator[MaskedFrame]:
    """Yield nothing before the first match, so that a video without one writes no file."""
    spec, start_index = plan.video_spec, plan.resume.frame_count if plan.resume else 0
    empty_mask = render_selection([], spec.size, plan.job.invert_mask)
    with convert_temporary_file_errors():
        file = tempfile.TemporaryFile()  # noqa: SIM115
    with file:
        spool = _FrameSpool(file)
        for count, frame in enumerate(frames, start_index + 1):
            if frame.mask != empty_mask:
                break
            spool.append_frame(frame.source)
            on_event(Progress("Searching", count, spec.frame_count, "frames"))
        else:
            raise create_no_match_error(plan.job, "video")
        yield from (MaskedFrame(source, empty_mask) for source in spool.read_frames())
    yield frame
    yield from frames


def _iter_tracked_masks(
    plan: ExecutionPlan[Any], loaded_models: LoadedModels, state: bytes, on_event: EventCallback
) -> Iterator[MaskedFrame]:
    from kgen.video.object_tracking import ObjectTracker, deserialize_objects, serialize_objects

    tracker = ObjectTracker(build_selector(plan, loaded_models), plan.video_spec.fps)
    frames, previous_frame = enumerate(plan.input_frames), None
    for _, previous_frame in itertools.islice(
        frames, plan.resume.frame_count if plan.resume else 0
    ):
        yield MaskedFrame(previous_frame, previous_frame)  # Its output exists, so it needs no mask.

    def track_frames(previous_frame: Image.Image | None) -> Iterator[MaskedFrame]:
        objects = deserialize_objects(state, loaded_models.model_manager.device) if state else []
        has_warned = False
        for index, frame in frames:
            logits, objects, exceeds_limit = tracker.track_frame(
                index, frame, previous_frame=previous_frame, objects=objects
            )
            if exceeds_limit and not has_warned:
                has_warned = True
                on_event(Note(f"only {MAX_SELECTED_OBJECTS} of the matches are tracked at once"))
            mask = render_selection(logits, Size(*frame.size), plan.job.invert_mask)
            yield MaskedFrame(frame, mask, partial(serialize_objects, objects))
            previous_frame = frame

    tracked_frames = track_frames(previous_frame)
    yield from tracked_frames if state else _defer_until_match(tracked_frames, plan, on_event)


def composite_on_source(masked_frame: MaskedFrame, generated_frame: Image.Image) -> Image.Image:
    """Return the source frame, with `generated_frame` blended in under the feathered mask."""
    from kgen.generate.mask_ops import feather_mask

    source, mask, _ = masked_frame
    radius = max(MIN_FEATHER_PIXELS, FEATHER_FRACTION * max(mask.size))
    return Image.composite(generated_frame.convert(source.mode), source, feather_mask(mask, radius))


def apply_frame_masks(
    plan: ExecutionPlan[Any],
    loaded_models: LoadedModels,
    on_event: EventCallback,
    *,
    composite: FrameCompositor = composite_on_source,
) -> tuple[ExecutionPlan[Any], EventCallback]:
    """Return the plan and the callback with which a task's frames pass through `composite`.

    The task must generate one frame for each input frame. Without a mask, nothing changes.
    """
    has_tracking = "segmenter" in plan.requirements
    if not (has_tracking or plan.job.mask):
        return plan, on_event
    resume, tracker_state = plan.resume, b""
    if resume:
        end = len(resume.state) - _LENGTH_BYTES
        start = end - int.from_bytes(resume.state[end:])
        resume, tracker_state = resume._replace(state=resume.state[:start]), resume.state[start:end]
    pending_frames = deque[MaskedFrame]()
    serialize_state: Callable[[], bytes] = bytes

    def read_frames(masked_frames: Iterable[MaskedFrame]) -> Iterator[Image.Image]:
        for index, masked_frame in enumerate(masked_frames):
            if not resume or index >= resume.frame_count:
                pending_frames.append(masked_frame)
            yield masked_frame.source

    def handle_event(event: Event) -> None:
        nonlocal serialize_state
        if isinstance(event, ImageGenerated):
            masked_frame = pending_frames.popleft()
            serialize_state = masked_frame.serialize_state
            event = event._replace(image=composite(masked_frame, event.image))
        elif isinstance(event, ResumeCheckpoint):
            state = serialize_state()
            event = event._replace(state=event.state + state + len(state).to_bytes(_LENGTH_BYTES))
        on_event(event)

    masked_frames = (
        _iter_tracked_masks(plan, loaded_models, tracker_state, on_event)
        if has_tracking
        else _iter_file_masks(plan)
    )
    return replace(plan, resume=resume, input_frames=read_frames(masked_frames)), handle_event
