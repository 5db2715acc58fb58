"""The driver through which every video task emits its frames, progress and resume checkpoints."""

import time
from collections import deque
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple, Self

from PIL import Image

from kgen.tasks.base import VideoOutputSpec
from kgen.tasks.events import EventCallback, ImageGenerated, Note, Progress, ResumeCheckpoint

if TYPE_CHECKING:
    from torch import Tensor

CHECKPOINT_INTERVAL_SECONDS = 2  # This bounds the work that an interruption loses.
# Frames that may be in transfer from a CUDA device while the next one is computed.
MAX_PENDING_TRANSFERS = 1

type ImageTransform = Callable[[Image.Image], Image.Image]


class _PendingFrame(NamedTuple):
    frame_index: int
    wait_for_image: Callable[[], Image.Image]
    postprocess: ImageTransform | None
    state: bytes | None


class FrameStream:
    """Use it as a context manager, which emits the pending frames unless an exception is raised.

    All events are emitted in order on the calling thread, so an exception from `on_event` cancels
    the task.
    """

    def __init__(
        self, video_spec: VideoOutputSpec, on_event: EventCallback, label: str = "Rendering"
    ) -> None:
        """`label` is that of the `Progress` event that follows each frame."""
        self._video_spec, self._on_event, self._label = video_spec, on_event, label
        self._pending_frames: deque[_PendingFrame] = deque()
        self._next_checkpoint_time = 0.0
        self._uses_pinned_memory = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        exception_type: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if exception is None:
            self.flush()

    def emit_frame(
        self,
        index: int,
        frame: "Tensor | Image.Image",
        serialize_state: Callable[[], bytes] | None = None,
        *,
        force_checkpoint: bool = False,
        postprocess: ImageTransform | None = None,
    ) -> None:
        """Emit `frame`: an image, or 1×3×H×W pixels, which are center-cropped to the video's size.

        `serialize_state` returns the state to resume from after this frame. It is called before
        this method returns, if a checkpoint is due. `postprocess` is applied on the host.
        """
        wait_for_image, is_asynchronous = self._start_transfer(frame)
        state = self._serialize_if_due(serialize_state, force_checkpoint)
        self._pending_frames.append(_PendingFrame(index, wait_for_image, postprocess, state))
        self.flush(MAX_PENDING_TRANSFERS if is_asynchronous and state is None else 0)

    def emit_checkpoint(
        self, frame_count: int, serialize_state: Callable[[], bytes], step: int = 0
    ) -> None:
        """Emit a checkpoint, if one is due, after `step` denoising steps of the next frames."""
        self.flush()
        if (state := self._serialize_if_due(serialize_state, force=False)) is not None:
            self._on_event(ResumeCheckpoint(frame_count, state, step))

    def flush(self, max_pending_count: int = 0) -> None:
        """Emit the oldest pending frames, until at most `max_pending_count` remain."""
        while len(self._pending_frames) > max_pending_count:
            index, wait_for_image, postprocess, state = self._pending_frames.popleft()
            image = wait_for_image()
            self._on_event(ImageGenerated(index, postprocess(image) if postprocess else image))
            if state is not None:
                self._on_event(ResumeCheckpoint(index + 1, state))
            self._on_event(Progress(self._label, index + 1, self._video_spec.frame_count, "frames"))

    def _serialize_if_due(
        self, serialize_state: Callable[[], bytes] | None, force: bool
    ) -> bytes | None:
        if not (serialize_state and (force or time.monotonic() >= self._next_checkpoint_time)):
            return None
        state = serialize_state()
        self._next_checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
        return state

    def _start_transfer(
        self, frame: "Tensor | Image.Image"
    ) -> tuple[Callable[[], Image.Image], bool]:
        """Return a function that returns the image, and whether its copy is asynchronous."""
        if isinstance(frame, Image.Image):
            return lambda: frame, False
        from kgen.generate.image_ops import crop_to_size, start_host_copy, tensor_to_pil

        pixels = crop_to_size(frame, self._video_spec.size)
        if pixels.is_cuda and self._uses_pinned_memory:
            if wait_for_image := start_host_copy(pixels):
                return wait_for_image, True
            self._uses_pinned_memory = False
            self._on_event(Note("pinned memory is unavailable, so frames are copied synchronously"))
        image = tensor_to_pil(pixels)
        return lambda: image, False
