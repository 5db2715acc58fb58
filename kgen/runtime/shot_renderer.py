"""Render one shot of a storyboard to its directory, and read its frames back. No torch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from kgen.errors import KgenError
from kgen.media.clip_audio import ClipAudio
from kgen.media.video_source import VideoSource
from kgen.runtime.cached_segments import attach_segment_cache, select_scene_executor
from kgen.runtime.executor import Executor
from kgen.storage.inputs import hash_weights
from kgen.storage.resume import ResumeStore, get_checkpoint_name
from kgen.storage.video_sink import VideoSink
from kgen.tasks.base import ExecutionPlan
from kgen.tasks.events import Event, EventCallback, Note, ResumeCheckpoint
from kgen.tasks.registry import TASKS


@dataclass(frozen=True)
class ShotFrames:
    """A shot's frames at the video's frame rate, but at their own size."""

    read_frames: Callable[[range], Iterator[Image.Image]]  # The indices start at 0 in each shot.
    audio: ClipAudio | None = None


def open_file_frames(clip: VideoSource) -> ShotFrames:
    """Frames beyond the file's length repeat its last one."""

    def iter_padded_frames() -> Iterator[Image.Image]:
        for frame in clip.read_frames():
            yield frame
        while True:
            yield frame

    audio = None
    if clip.audio and clip.tracks:
        audio = ClipAudio(clip.audio, clip.tracks.start, next(iter(clip.tracks.languages)))
    return ShotFrames(lambda frames: islice(iter_padded_frames(), frames.start, frames.stop), audio)


def _is_generated_clip(plan: ExecutionPlan[Any]) -> bool:
    return any(requirement.model.video_spec for requirement in plan.models.values())


def _finish_shot(plan: ExecutionPlan[Any], sink: VideoSink) -> None:
    """Save the final checkpoint, whose state is the generated audio."""
    store = sink.resume_store
    assert store
    audio_path = store.join_audio()
    checkpoint = ResumeCheckpoint(
        plan.video_spec.frame_count, audio_path.read_bytes() if audio_path else b""
    )
    # `animate` emits the checkpoint of its last segment itself.
    if sink.segment_cache and _is_generated_clip(plan):
        sink.segment_cache.add_checkpoint(checkpoint)
    store.add_checkpoint(checkpoint)


def render_shot(
    plan: ExecutionPlan[Any],
    store: ResumeStore,
    executor: Executor,
    *,
    on_event: EventCallback,
    before_saving: Callable[[], None],
) -> Path | None:
    """Fill `store` with the frames that it and the segment cache lack. Return the audio's path."""
    frame_count, resumed_count = plan.video_spec.frame_count, 0
    if checkpoint := store.load_checkpoint():
        resumed_count = checkpoint.frame_count
        if resumed_count < frame_count:
            plan = TASKS[plan.job.task].resume_plan(plan, checkpoint)
            progress = f"step {checkpoint.step}" if checkpoint.step else f"frame {resumed_count}"
            on_event(Note(f"resuming after {progress}"))
    sink = VideoSink(on_event, None, None, store, sheet=None, build_metadata=None)

    def receive_event(event: Event) -> None:
        if isinstance(event, ResumeCheckpoint):
            before_saving()
        sink(event)

    if resumed_count < frame_count:
        with ExitStack() as stack:
            plan, cached_count = attach_segment_cache(
                plan, sink, stack, environment_fingerprint=None, weights_digest=hash_weights(plan)
            )
            if cached_count:
                on_event(Note(f"reusing {cached_count} frames from an earlier render"))
                before_saving()
            is_cached = resumed_count + cached_count == frame_count
            try:
                if not is_cached:
                    select_scene_executor(plan, executor).run_plan(plan, receive_event)
                sink.finish_video()
            except BaseException:
                with suppress(KgenError, OSError):
                    sink.close()
                raise
            if not (is_cached and _is_generated_clip(plan)):
                _finish_shot(plan, sink)
    state_path = store.directory / get_checkpoint_name(frame_count, 0)
    return state_path if state_path.stat().st_size else None
