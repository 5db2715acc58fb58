"""Implements `--scene`: one scene of an animation, with the frames that it has in the whole video.

The scene's output is numbered from 0, and its plan's `frame_range` locates it in the whole video.
That range is rendered with the whole video's segment cache, so each reuses the other's frames.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from kgen.runtime.executor import Executor
from kgen.storage.inputs import hash_weights
from kgen.storage.segment_cache import SegmentCache
from kgen.tasks.base import ExecutionPlan
from kgen.tasks.events import Event, EventCallback, ImageGenerated, Note, Progress, ResumeCheckpoint

# Returns the segment cache's environment fingerprint, or None to disable caching.
type FingerprintFunction = Callable[[ExecutionPlan[Any], Executor], str | None]


def _plan_whole_video(plan: ExecutionPlan[Any]) -> tuple[ExecutionPlan[Any], range]:
    """Return the plan of the video up to the scene's end, and the scene's frames in it."""
    assert plan.frame_range
    frames, resume = range(*plan.frame_range), plan.resume
    whole_plan = replace(
        plan,
        options=plan.options._replace(scene=None),
        output_spec=plan.video_spec._replace(frame_count=frames.stop),
        resume=resume._replace(frame_count=frames.start + resume.frame_count) if resume else None,
    )
    return whole_plan, frames


def _renumber_events(events: Iterable[Event], frames: range, on_event: EventCallback) -> None:
    """Forward `events` with indices relative to `frames`, and drop those of other frames."""
    for event in events:
        match event:
            case ImageGenerated(index, image):
                if index in frames:
                    on_event(ImageGenerated(index - frames.start, image))
            case ResumeCheckpoint(frame_count):
                if frame_count - 1 in frames:
                    on_event(event._replace(frame_count=frame_count - frames.start))
            case Progress(done=done, unit="frames") if done <= frames.start:
                on_event(event._replace(label="Earlier scenes", total=frames.start))
            case Progress(done=done, unit="frames"):
                on_event(event._replace(done=done - frames.start, total=len(frames)))
            case _:
                on_event(event)


class SceneExecutor(Executor):
    def __init__(self, executor: Executor, get_fingerprint: FingerprintFunction) -> None:
        super().__init__(executor.runtime_config)
        self._executor, self._get_fingerprint = executor, get_fingerprint

    def run_plan(self, plan: ExecutionPlan, on_event: EventCallback) -> None:
        plan, frames = _plan_whole_video(plan)
        fingerprint = self._get_fingerprint(plan, self._executor)
        if not fingerprint:
            self._executor.run_plan(plan, lambda event: _renumber_events([event], frames, on_event))
            return
        # Frames that continue a resumed state may come from another environment.
        is_writable = plan.resume is None

        def receive_event(event: Event) -> None:
            if isinstance(event, ImageGenerated):
                _renumber_events(cache.replay_events(event.image_index), frames, on_event)
                if is_writable:
                    cache.add_frame(*event)
            elif isinstance(event, ResumeCheckpoint) and is_writable:
                cache.add_checkpoint(event)
            _renumber_events([event], frames, on_event)

        with SegmentCache(plan, fingerprint, None, hash_weights(plan)) as cache:
            if cached_count := cache.count_cached_frames():
                on_event(
                    Note(f"reusing {cached_count} of {len(frames)} frames from an earlier render")
                )
            checkpoints = list(cache.iter_checkpoints())
            self._executor.run_plan(replace(plan, cached_checkpoints=checkpoints), receive_event)
            _renumber_events(cache.replay_events(sys.maxsize), frames, on_event)
