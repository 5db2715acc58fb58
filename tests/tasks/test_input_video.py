"""Input video properties that tasks pass to the runner: color matrix and subtitle tracks."""

import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT, get_max_pixel_difference
from tests.video_helpers import create_pan_frames, encode_frames, read_frame_directory


def test_an_untagged_hd_video_started_by_0_4_0_resumes_with_the_same_colors(kgen, monkeypatch):
    monkeypatch.setattr("kgen.tasks.frame_stream.CHECKPOINT_INTERVAL_SECONDS", 0)
    with zipfile.ZipFile(ROOT / "tests/media/unfinished_upscale_0.4.0.zip") as archive:
        archive.extractall()
    command, content = "upscale source.mkv -m lanczos --scale 0.25", Path("source.mkv").read_bytes()
    Path("source.mkv").write_bytes(content[: len(content) * 3 // 4])
    assert "resuming after 1 " in kgen(f"{command} -o video/ --resume", code=2).err
    Path("source.mkv").write_bytes(content)
    assert "resuming after 1 " not in kgen(f"{command} -o video/ --resume").err
    assert (
        get_max_pixel_difference(read_frame_directory("video"), read_frame_directory("expected"))
        == 0
    )
    kgen(f"{command} -o fresh/")
    assert (
        get_max_pixel_difference(read_frame_directory("fresh"), read_frame_directory("expected"))
        > 15
    )


@pytest.mark.parametrize("output", ["out/", "b.gif"])
def test_subtitles_unsupported_by_the_output_format_are_reported(kgen, output):
    Path("a.srt").write_text("1\n00:00:00,000 --> 00:00:00,100\nhello\n")
    encode_frames(create_pan_frames(2), "-i a.srt a.mkv")
    assert "carry subtitles" in kgen(f"upscale a.mkv -m lanczos -o {output}").err
