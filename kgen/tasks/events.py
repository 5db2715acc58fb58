"""The events that a running job reports. An exception from the callback cancels the job."""

from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image

from kgen.core.types import PromptPair


class Note(NamedTuple):
    """A message for the user."""

    text: str


class Progress(NamedTuple):
    label: str
    done: int
    total: int
    unit: str


class PromptsResolved(NamedTuple):
    """The prompts as the model receives them, after styles and translation."""

    prompts: list[PromptPair]


class ImageGenerated(NamedTuple):
    """One image of an image job, or one frame of a video."""

    image_index: int
    image: Image.Image


class ImageFiltered(NamedTuple):
    """An image that the content filter rejected."""

    image_index: int


class ResumeCheckpoint(NamedTuple):
    """The state needed to resume after `frame_count` frames, which may be 0."""

    frame_count: int
    state: bytes
    step: int = 0  # Completed denoising steps of the frames that follow.


class AudioChunk(NamedTuple):
    """Generated audio that begins at `start_frame`. It is emitted before its frames."""

    wav: bytes
    start_frame: int = 0


class Result(NamedTuple):
    """A finished file, or one row of a dry run."""

    record: dict[str, Any]


Event = (
    Note
    | Progress
    | PromptsResolved
    | ImageGenerated
    | ImageFiltered
    | ResumeCheckpoint
    | AudioChunk
    | Result
)
type EventCallback = Callable[[Event], None]
