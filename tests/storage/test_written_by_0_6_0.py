"""Tests that an unfinished animation in resume format 3 still resumes. The archive is frozen."""

import zipfile
from pathlib import Path

from tests.support import get_mean_pixel_difference
from tests.video_models import read_frame_directory


def test_an_interrupted_animation_finishes(kgen):
    with zipfile.ZipFile(Path(__file__).with_name("written_by_0.6.0") / "animate.zip") as archive:
        archive.extractall()
    outcome = kgen("animate scenes.yaml -m mini --steps 4 --size 32x32 -s 5 -o video/ --resume")
    assert "after 4" in outcome.err
    frames, expected = map(read_frame_directory, ("video", "expected"))
    assert len(frames) == 8 and get_mean_pixel_difference(frames, expected) < 0.5
