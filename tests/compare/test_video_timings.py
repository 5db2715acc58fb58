"""A variant's timing covers a complete, uncached render."""

from pathlib import Path

from kgen.compare.study import read_study
from kgen.generate import image_ops
from tests.compare.conftest import SMALL_MODEL_FLAGS
from tests.support import interrupt_at_frame

RECIPE = "fps: 3\nseed: 1\nscenes: [{prompt: sea, camera: right, seconds: 1}]"


def test_a_study_bypasses_the_segment_cache(kgen, monkeypatch):
    Path("a.yaml").write_text(RECIPE)
    kgen(f"animate a.yaml {SMALL_MODEL_FLAGS} --steps 1")
    frames, to_image = [], image_ops.tensor_to_pil
    monkeypatch.setattr(
        image_ops, "tensor_to_pil", lambda frame: frames.append(frame) or to_image(frame)
    )
    kgen(f"compare a.yaml {SMALL_MODEL_FLAGS} --vary steps=1,2")
    assert len(frames) == 2 * 3


def test_a_resumed_video_has_no_timing(kgen, monkeypatch):
    Path("a.yaml").write_text(RECIPE)
    interrupt_at_frame(monkeypatch, 2)
    kgen(command := f"compare a.yaml {SMALL_MODEL_FLAGS} --vary steps=1,2", code=130)
    kgen(command)
    resumed, uninterrupted = read_study(Path("study")).cases[0].cells
    assert resumed.seconds is None and uninterrupted.seconds > 0
