"""Tests the division of one video among executors, with executors that render no real frames."""

import threading
from dataclasses import replace

import pytest
from PIL import Image

from kgen.errors import KgenError, WorkerDiedError
from kgen.recipes.animation import AnimationJob
from kgen.recipes.runtime import RuntimeConfig
from kgen.runtime.executor import Executor
from kgen.runtime.parallel_executor import ParallelExecutor
from kgen.tasks.animate import TASK
from kgen.tasks.base import PlanOptions
from kgen.tasks.events import ImageGenerated, Note, Progress, PromptsResolved, ResumeCheckpoint

TIMEOUT_SECONDS = 30


class FakeExecutor(Executor):
    """Emits frames whose pixel is their index, and a checkpoint after every other frame."""

    def __init__(self, before_frame):
        super().__init__(RuntimeConfig())
        self.before_frame = before_frame

    def run_plan(self, plan, on_event):
        on_event(PromptsResolved(plan.prompts))
        on_event(Note("a warning"))
        start, stop = plan.frame_range
        start = max([start, *(checkpoint.frame_count for checkpoint in plan.cached_checkpoints)])
        for index in range(start, stop):
            self.before_frame(index)
            on_event(ImageGenerated(index, Image.new("L", (1, 1), index)))
            if index % 2:
                on_event(ResumeCheckpoint(index + 1, b"state"))


def run_plan(before_frame, on_event, **plan_fields):
    """Run four anchored scenes of six frames on two executors."""
    scenes = [{"prompt": "a", "seconds": 1, "anchor": True}] * 4
    plan = TASK.create_plan(AnimationJob(model="mini", fps=6, scenes=scenes), PlanOptions(), print)
    executors = [FakeExecutor(before_frame) for _ in range(2)]
    executor = ParallelExecutor(RuntimeConfig(), lambda: executors)
    executor.run_plan(replace(plan, **plan_fields), on_event)


def list_frames(events):
    return [event.image.getpixel((0, 0)) for event in events if isinstance(event, ImageGenerated)]


def test_events_are_in_order_when_the_first_scene_finishes_last():
    last_frame_started, events = threading.Event(), []

    def delay_first_frame(index):
        if index == 23:
            last_frame_started.set()
        assert index or last_frame_started.wait(TIMEOUT_SECONDS)

    run_plan(delay_first_frame, events.append)
    assert list_frames(events) == [*range(24)]
    assert [type(event) for event in events].count(Note) == 1
    assert [event.done for event in events if isinstance(event, Progress)] == [*range(1, 25)]
    checkpoint_positions = {
        event.frame_count: len(list_frames(events[:position]))
        for position, event in enumerate(events)
        if isinstance(event, ResumeCheckpoint)
    }
    assert {count: count for count in range(6, 25, 6)}.items() <= checkpoint_positions.items()


def test_resumed_and_cached_frames_are_not_rendered():
    events, cached_checkpoints = [], [ResumeCheckpoint(16, b"state"), ResumeCheckpoint(24, b"")]
    resume = ResumeCheckpoint(8, b"state")
    run_plan(lambda _: None, events.append, resume=resume, cached_checkpoints=cached_checkpoints)
    assert list_frames(events) == [8, 9, 10, 11, 16, 17]


def test_scene_continues_from_its_checkpoint_after_its_executor_dies():
    started_indices, events = [], []

    def fail_once(index):
        started_indices.append(index)
        if index == 9 and started_indices.count(9) == 1:
            raise WorkerDiedError("died")

    run_plan(fail_once, events.append)
    assert list_frames(events) == [*range(24)]
    assert sorted(started_indices) == sorted([*range(24), 8, 9])


@pytest.mark.parametrize("error_class", [WorkerDiedError, KgenError, KeyboardInterrupt])
@pytest.mark.parametrize("is_in_callback", [False, True])
def test_persistent_error_stops_every_thread(error_class, is_in_callback):
    def fail_at_frame_9(index):
        if index == 9:
            raise error_class("frame 9")

    def fail_in_callback(event):
        fail_at_frame_9(getattr(event, "image_index", None))

    callbacks = (
        (lambda _: None, fail_in_callback) if is_in_callback else (fail_at_frame_9, lambda _: None)
    )
    threads = set(threading.enumerate())
    with pytest.raises(error_class, match="frame 9"):
        run_plan(*callbacks)
    assert set(threading.enumerate()) <= threads
