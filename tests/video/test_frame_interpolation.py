import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage import data

from kgen.video.frame_interpolation import interpolate_frames
from tests.video_helpers import create_pan_frames, get_mean_difference

IMAGES = list(map(Image.fromarray, create_pan_frames(6, size=(32, 32))))


def interpolate_arrays(frames, step):
    return np.stack(list(interpolate_frames(map(Image.fromarray, frames), Fraction(step))))


def test_interpolated_frames_match_ground_truth():
    frames = create_pan_frames(7, size=(128, 96))
    interior = np.s_[:7, :, 8:-8]
    assert (
        get_mean_difference(
            interpolate_arrays(frames[::3], "1/3")[interior], np.array(frames)[interior]
        )
        < 1
    )


@pytest.mark.parametrize("kind", ["photographs", "letterboxed", "dark", "colors"])
def test_nothing_is_blended_across_a_cut(kind):
    shots = [
        create_pan_frames(1, size=(128, 96), photo=photo)[0].copy()
        for photo in (data.coffee, data.astronaut)
    ]
    for shot, color in zip(shots, [(200, 0, 0), (0, 102, 0)], strict=True):
        if kind == "letterboxed":
            shot[:16] = shot[-16:] = 0
        elif kind != "photographs":
            shot[:] = shot // 4 if kind == "dark" else color
    assert get_mean_difference(interpolate_arrays(shots, "1/2"), np.repeat(shots, 2, 0)) == 0


def test_fade_is_not_detected_as_cut():
    frame = create_pan_frames(1)[0]
    assert (
        get_mean_difference(
            interpolate_arrays([frame, (frame * 0.8).astype(np.uint8)], "1/2")[1], frame * 0.9
        )
        < 2
    )


@settings(max_examples=10)
@given(st.fractions(Fraction(1, 5), 1, max_denominator=30), st.integers(0, 5))
def test_interpolation_preserves_duration_and_resumes_at_any_frame(step, start):
    all_frames = list(interpolate_frames(IMAGES, step))
    assert len(all_frames) == math.ceil(len(IMAGES) / step)
    assert (
        list(interpolate_frames(IMAGES[math.floor(start * step) :], step, start))
        == all_frames[start:]
    )
