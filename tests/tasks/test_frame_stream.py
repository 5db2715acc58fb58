"""The frame stream's events, and the queue that saves them."""

import threading
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from PIL import ImageOps

from kgen.core.types import Size
from kgen.generate import image_ops
from kgen.storage import background_writer
from kgen.storage.background_writer import BackgroundWriter
from kgen.tasks import frame_stream
from kgen.tasks.base import VideoOutputSpec
from kgen.tasks.events import ImageGenerated, Note, Progress, ResumeCheckpoint
from kgen.tasks.frame_stream import FrameStream

VIDEO_SPEC = VideoOutputSpec(Size(4, 2), fps=24, frame_count=4)


class CudaTensor(torch.Tensor):
    """A CPU tensor that takes the stream's CUDA path."""

    is_cuda = True


def create_frame(level):
    return torch.full((1, 3, 4, 8), level / 127.5 - 1)


def describe_events(events):
    letters = {ImageGenerated: "i", ResumeCheckpoint: "c", Progress: "p", Note: "n"}
    return "".join(letters[type(event)] for event in events)


def get_levels(events):
    return [event.image.getpixel((0, 0))[0] for event in events if type(event) is ImageGenerated]


@pytest.fixture(autouse=True)
def without_periodic_checkpoints(monkeypatch):
    monkeypatch.setattr(frame_stream, "CHECKPOINT_INTERVAL_SECONDS", 10**6)


def test_state_is_serialized_only_for_the_first_and_forced_checkpoints():
    events, serialized_indices = [], []

    def serialize_state(index):
        serialized_indices.append(index)
        return bytes([index])

    with FrameStream(VIDEO_SPEC, events.append) as stream:
        for index in range(4):
            stream.emit_frame(
                index,
                create_frame(10 * index),
                partial(serialize_state, index),
                force_checkpoint=index == 2,
                postprocess=ImageOps.invert,
            )
    assert describe_events(events) == "icpipicpip" and serialized_indices == [0, 2]
    assert events[6] == ResumeCheckpoint(3, b"\2") and events[0].image.size == (4, 2)
    assert get_levels(events) == [255, 245, 235, 225]
    assert events[-1] == Progress("Rendering", 4, 4, "frames")


def test_a_cuda_frame_is_emitted_after_the_next_one_and_before_a_checkpoint(monkeypatch):
    monkeypatch.setattr(
        image_ops, "start_host_copy", lambda pixels: partial(image_ops.tensor_to_pil, pixels)
    )
    events = []
    with FrameStream(VIDEO_SPEC, events.append) as stream:
        for index in range(3):
            stream.emit_frame(index, create_frame(index).as_subclass(CudaTensor))
            assert get_levels(events) == list(range(index))
        stream.emit_checkpoint(3, bytes, step=5)
        assert events[-1] == ResumeCheckpoint(3, b"", 5) and get_levels(events) == [0, 1, 2]
        stream.emit_frame(3, create_frame(3).as_subclass(CudaTensor))
    assert get_levels(events) == [0, 1, 2, 3]


def test_a_pinning_failure_gives_the_same_frames_and_one_note(monkeypatch):
    def allocate_or_fail(*arguments, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return allocate(*arguments, **options)

    allocate, events = torch.empty, []
    monkeypatch.setattr(torch, "empty", allocate_or_fail)
    with FrameStream(VIDEO_SPEC, events.append) as stream:
        for index in range(3):
            stream.emit_frame(index, create_frame(index).as_subclass(CudaTensor))
    assert describe_events(events) == "nipipip" and get_levels(events) == [0, 1, 2]


def test_quantization_rounds_and_clamps_each_channel():
    pixels = 1.2 * (2 * torch.rand(1, 3, 5, 7, generator=torch.Generator().manual_seed(0)) - 1)
    expected = np.clip(np.round(127.5 * pixels[0].permute(1, 2, 0).numpy() + 127.5), 0, 255)
    assert np.array_equal(image_ops.tensor_to_pil(pixels), expected)


@pytest.mark.parametrize(
    ("byte_count", "expected_count"),
    [(0, background_writer.MAX_PENDING_WRITES), (background_writer.MAX_PENDING_BYTES // 3, 3)],
)
def test_the_write_queue_is_ordered_and_bounded(byte_count, expected_count):
    writer, written, is_full = BackgroundWriter(), [], threading.Event()

    def write(index):
        assert is_full.wait(30)
        written.append(index)

    for index in range(30):
        writer.submit(partial(write, index), byte_count)
        assert index + 1 - len(written) <= expected_count
        if index + 1 == expected_count:
            is_full.set()
    writer.close()
    assert written == list(range(30))


def test_no_write_follows_a_failed_one():
    writer, written = BackgroundWriter(), []

    def write(index):
        if index == 2:
            raise OSError("disk full")
        written.append(index)

    with suppress(OSError):
        for index in range(6):
            writer.submit(partial(write, index))
    with pytest.raises(OSError, match="disk full"):
        writer.close()
    assert written == [0, 1]
