"""Tests `end_image` on img2vid."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from kgen.core.retiming import get_nearest_indices
from kgen.core.types import Size
from kgen.models.catalog.video_spec import VideoSpec
from tests.flow_models import MIN_MISMATCH_DIFFERENCE
from tests.models.test_video_parity import SIZE, run_reference_wan
from tests.support import get_max_pixel_difference
from tests.video_helpers import set_stdin
from tests.video_models import FLAGS, interrupt_at_step, read_frame_directory

COMMAND = f"img2vid first.png {FLAGS} --size 64x32 --end-image last.png"


@pytest.fixture
def end_frames(photo):
    images = photo.resize(SIZE), ImageOps.invert(ImageOps.mirror(photo)).resize(SIZE)
    for image, name in zip(images, ("first.png", "last.png"), strict=True):
        image.save(name)
    return images


@given(st.integers(2, 130), st.integers(2, 1000))
def test_even_shots_cover_video_within_max_length(max_frames, length):
    shot_ranges = VideoSpec(Size(64, 64), 24, max_frames).split_evenly(length)
    assert [index for frames, _ in shot_ranges for index in frames] == list(range(length))
    lengths = [len(frames) + overlap for frames, overlap in shot_ranges]
    assert max(lengths) == lengths[-1] <= max_frames and min(lengths) >= max(lengths[-1] - 1, 2)


@given(st.integers(1, 300), st.integers(2, 300))
def test_retiming_keeps_both_ends(source_count, target_count):
    indices = get_nearest_indices(source_count, target_count)
    assert (len(indices), indices[0], indices[-1]) == (target_count, 0, source_count - 1)
    assert 0 <= min(np.diff(indices)) >= max(np.diff(indices)) - 1
    assert len(set(indices)) == min(source_count, target_count)


def test_wan_matches_diffusers_at_any_length(kgen, video_model_factory, end_frames):
    directory, (first, last) = video_model_factory("I2V"), end_frames
    expected = np.stack(run_reference_wan(directory, 9, first, last_image=last))
    kgen(f"{COMMAND} --frames 9 -o a/ -m", directory)
    assert get_max_pixel_difference(read_frame_directory("a"), expected) <= 1
    kgen(f"{COMMAND} --frames 7 -o b/ -m", directory)
    assert get_max_pixel_difference(read_frame_directory("b"), expected[[0, 1, 3, 4, 5, 7, 8]]) <= 1
    kgen(f"{COMMAND} --end-image first.png --frames 9 -o c/ -m", directory)
    assert get_max_pixel_difference(read_frame_directory("c"), expected) > MIN_MISMATCH_DIFFERENCE


def test_mini_video_reaches_end_image_smoothly_and_resumes(kgen, monkeypatch, end_frames):
    kgen(f"{COMMAND} -m mini --frames 20 -o a/")
    frames = read_frame_directory("a")
    assert len(frames) == 20 and np.array_equal(frames[[0, -1]], np.stack(end_frames))
    steps = np.abs(np.diff(frames.astype(int), axis=0)).mean((1, 2, 3))
    assert steps[-1] <= 2 * np.median(steps)
    interrupt_at_step(monkeypatch, 2)
    kgen(f"{COMMAND} -m mini --frames 20 -o b/", code=130)
    changed = kgen(f"{COMMAND} --end-image first.png -m mini --frames 20 -o b/ --resume", code=2)
    assert "end_image changed" in changed.err
    kgen(f"{COMMAND} -m mini --frames 20 -o b/ --resume")
    assert np.array_equal(read_frame_directory("b"), frames)


def test_piped_image_at_both_ends_makes_a_moving_loop(kgen, monkeypatch, end_frames):
    set_stdin(monkeypatch, Path("first.png").read_bytes())
    kgen(f"img2vid - {FLAGS} --size 64x32 --end-image - -m mini --frames 5 -o a/")
    frames = read_frame_directory("a")
    assert np.array_equal(frames[[0, -1]], np.stack([Image.open("first.png")] * 2))
    assert np.abs(frames[1].astype(int) - frames[3]).mean() > 1


@pytest.mark.parametrize("model", ["wan", "kandinsky6"])
def test_other_models_refuse_an_end_image(kgen, end_frames, model):
    assert "cannot end on a given image" in kgen(f"{COMMAND} --dry-run -m {model}", code=2).err


def test_one_frame_cannot_have_an_end_image(kgen, end_frames):
    assert "2 frames or more" in kgen(f"{COMMAND} --dry-run -m mini --frames 1", code=2).err
