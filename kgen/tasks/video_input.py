"""Planning and resume support for the tasks that read an input video."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from kgen.core.types import Size
from kgen.errors import InputError
from kgen.media.decoding import create_frame_limit_error
from kgen.media.images import resize_and_center_crop
from kgen.media.video_source import VideoSource, open_video_source
from kgen.recipes.animation import MAX_FRAMES
from kgen.recipes.jobs import Job
from kgen.tasks.base import ExecutionPlan, Task, VideoOutputSpec
from kgen.tasks.events import EventCallback, Note, ResumeCheckpoint
from kgen.tasks.frame_stream import FrameStream, ImageTransform

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_FPS = 24  # For image sequences without a frame rate.
# A checkpoint's state starts with a header: format version, frame count, and the frames' SHA-256.
_STATE_FORMAT = 1
_LEGACY_STATE_FORMAT = 0  # kgen 0.4.0's, which converted some videos differently
_COUNT_BYTES, _HEADER_BYTES = 7, 40


class OutputFrame(NamedTuple):
    """The arguments of `FrameStream.emit_frame` for one frame."""

    frame: "Tensor | Image.Image"
    postprocess: ImageTransform | None = None


def build_video_spec(video_source: VideoSource, size: Size) -> VideoOutputSpec:
    assert video_source.fps
    if video_source.frame_count > MAX_FRAMES:
        raise create_frame_limit_error("the video")
    return VideoOutputSpec(
        size,
        float(video_source.fps),
        video_source.frame_count,
        audio=video_source.audio,
        tracks=video_source.tracks,
        has_alpha=video_source.has_alpha,
    )


def open_input_video(path: Path, on_event: EventCallback) -> VideoSource:
    video_source = open_video_source(path)
    for note in video_source.notes:
        on_event(Note(note))
    return video_source


@dataclass(frozen=True)
class InputFrames:
    """A plan's input frames. Keeps the temporary files of `video_source` alive with the plan."""

    video_source: VideoSource
    size: Size
    use_0_4_0_decoding: bool = False

    def __iter__(self) -> Iterator[Image.Image]:
        read_frames = self.video_source.read_frames
        if self.use_0_4_0_decoding and self.video_source.read_legacy_frames:
            read_frames = self.video_source.read_legacy_frames
        return (resize_and_center_crop(frame, self.size) for frame in read_frames())


class VideoInputTask[J: Job](Task[J]):
    def resume_plan(self, plan: ExecutionPlan[J], checkpoint: ResumeCheckpoint) -> ExecutionPlan[J]:
        """Use legacy decoding for a checkpoint from 0.4.0, so that old and new frames match."""
        assert isinstance(plan.input_frames, InputFrames)
        input_frames = replace(
            plan.input_frames, use_0_4_0_decoding=checkpoint.state[0] == _LEGACY_STATE_FORMAT
        )
        return replace(plan, resume=checkpoint, input_frames=input_frames)


class ResumableFrameReader:
    """Reads a plan's input frames, and verifies them against the resume checkpoint's hash.

    Only the frames read so far are hashed, so a complete file can replace a truncated one.
    """

    def __init__(self, plan: ExecutionPlan[Any]) -> None:
        self._plan, self._frame_count, self._digest = plan, 0, hashlib.sha256()
        state = plan.resume.state if plan.resume else b""
        self._saved_header, self.state = state[:_HEADER_BYTES], state[_HEADER_BYTES:]
        self.start_index = (
            plan.resume.frame_count if plan.resume else 0
        )  # The first frame to generate.

    def _build_header(self) -> bytes:
        state_format = self._saved_header[0] if self._saved_header else _STATE_FORMAT
        return (
            bytes([state_format]) + self._frame_count.to_bytes(_COUNT_BYTES) + self._digest.digest()
        )

    def read_frames(self, first_index: int) -> Iterator[Image.Image]:
        saved_frame_count = int.from_bytes(self._saved_header[1 : 1 + _COUNT_BYTES])
        for frame in self._plan.input_frames or ():
            self._frame_count += 1
            self._digest.update(frame.tobytes())
            if (
                self._frame_count == saved_frame_count
                and self._build_header() != self._saved_header
            ):
                break
            if self._frame_count > first_index:
                yield frame
        else:
            if self._frame_count >= saved_frame_count:
                return
        raise InputError(
            "the video changed since the unfinished render began; restore it, or choose "
            "another name with -o"
        )

    def emit_frames(
        self,
        results: Iterable[OutputFrame],
        on_event: EventCallback,
        serialize_state: Callable[[], bytes] = bytes,
    ) -> None:
        """Emit `results` with periodic checkpoints, which include `serialize_state()`."""
        with FrameStream(self._plan.video_spec, on_event) as stream:
            for index, (frame, postprocess) in enumerate(results, self.start_index):
                if index == MAX_FRAMES:
                    raise create_frame_limit_error("the video")
                stream.emit_frame(
                    index,
                    frame,
                    lambda: self._build_header() + serialize_state(),
                    postprocess=postprocess,
                )
