"""Tests that files written by release 0.3.0 still load, replay and resume."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.support import read_video_frames

SMALL_JOB_FLAGS = "-m mini --steps 2 --size 16x16"
BATCH_COMMAND = f"batch rows.jsonl {SMALL_JOB_FLAGS} -o out/ --json"
ANIMATE_COMMAND = f"animate film.yaml {SMALL_JOB_FLAGS} -o film.mp4 --resume --json"


@pytest.fixture(autouse=True)
def legacy_files(home):
    shutil.copytree(Path(__file__).with_name("written_by_0.3.0"), home, dirs_exist_ok=True)


def get_generated_lines(outcome):
    return [row["line"] for row in outcome.records if not row.get("skipped")]


def test_an_image_replays(kgen):
    Path("again.jsonl").write_text(kgen("info picture.png --json").out)
    replayed_image = kgen("batch again.jsonl").image
    assert (
        replayed_image.tobytes() == kgen(f"txt2img 'a lake' {SMALL_JOB_FLAGS} -s 7").image.tobytes()
    )


def test_a_partial_batch_resumes_and_is_then_tracked_by_content(kgen):
    original_files = {path: path.read_bytes() for path in Path("out").glob("*.png")}
    assert (
        get_generated_lines(kgen(f"{BATCH_COMMAND} --dry-run"))
        == get_generated_lines(kgen(BATCH_COMMAND))
        == [4, 5]
    )
    assert (
        get_generated_lines(kgen(BATCH_COMMAND)) == [] and len(list(Path("out").glob("*.png"))) == 6
    )
    assert all(path.read_bytes() == content for path, content in original_files.items())
    Path("config.yaml").write_text("anime: {prompt: 'a drawing of {prompt}'}")
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("KGEN_STYLES", "config.yaml")
        assert get_generated_lines(kgen(f"{BATCH_COMMAND} --update")) == [2, 3]


def test_an_edited_row_is_stale(kgen):
    Path("rows.jsonl").write_text('{"prompt": "red hills", "output": "hills.png"}')
    assert "--update" in kgen(BATCH_COMMAND, code=2).err
    assert get_generated_lines(kgen(f"{BATCH_COMMAND} --update")) == [1]


def test_a_killed_animation_resumes(kgen):
    seed = json.loads(Path("film.mp4.resume/state.json").read_text())["settings"]["seed"]
    third_frame = Image.open("film.mp4.resume/frame_000002.png").copy()
    assert "fps changed" in kgen(f"{ANIMATE_COMMAND} --fps 12", code=2).err
    assert "model changed" in kgen(f"{ANIMATE_COMMAND} -m mini-inpaint", code=2).err
    outcome = kgen(ANIMATE_COMMAND)
    assert "resuming after 3" in outcome.err and outcome.records[0]["seed"] == seed
    frames = read_video_frames("film.mp4").astype(int)
    assert len(frames) == 6 and abs(frames[2] - third_frame).mean() < 8
