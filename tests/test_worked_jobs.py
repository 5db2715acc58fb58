"""Runs each command of docs/jobs.md, with flags that only make it smaller."""
# ruff: noqa: F811

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from benchmarks.quality.animation_features import write_drums
from tests.selection_models import OBJECT_COLOR, color_selection, grounding_dino, sam2  # noqa: F401
from tests.support import ROOT, probe_video, read_video_frames
from tests.train.support import write_dataset

PAGE = (ROOT / "docs/jobs.md").read_text()
SECTIONS = dict(re.findall(r"^## (.*)\n((?:.*\n)*?)(?=## |\Z)", PAGE, re.MULTILINE))
SMALL_VIDEO = "-s 1 --size 64x64 --fps 4 --steps 3"


@pytest.fixture
def run_job(kgen, monkeypatch):
    monkeypatch.setenv("KGEN_MODEL", "mini")

    def run_section(title, flags):
        for text, name in re.findall(r"```yaml\n(# (\S+)\n.*?)```", SECTIONS[title], re.DOTALL):
            Path(name).write_text(text)
        (command,) = re.findall(r"```sh\nkgen (.*)\n```", SECTIONS[title])
        kgen(command, *shlex.split(flags))

    return run_section


def test_the_page_has_no_other_job():
    assert len(SECTIONS) == PAGE.count("```sh") == 7


def test_music_video_and_storyboard(run_job):
    write_drums(Path("song.wav"), kicks=[0.5, 1.5, 2.5, 3.5], hats=[1, 2, 3])
    for title, path in {"A music video": "music.mp4", "A storyboard": "board.mp4"}.items():
        run_job(title, SMALL_VIDEO)
        assert len(read_video_frames(path)) == 16 and "Audio: aac" in probe_video(path)


def test_seamless_loop(run_job):
    run_job("A seamless loop", SMALL_VIDEO)
    with Image.open("loop.webp") as video:
        assert video.n_frames == 16 and video.info["loop"] == 0


def test_removing_an_object(run_job, photo, color_selection):
    photo.paste(OBJECT_COLOR, (40, 20, 60, 40))
    photo.save("street.jpg", "PNG")  # The detector's stand-in needs the exact color.
    run_job("Removing an object", f"--steps 2 {color_selection}")
    result = Image.open("empty.png")
    assert result.getpixel((50, 30)) != OBJECT_COLOR
    assert np.array_equal(np.asarray(result)[:, 100:], np.asarray(photo)[:, 100:])


def test_draft_to_4k(kgen, run_job):
    kgen("txt2img 'green hills' --steps 2 --size 64x40 -o draft.png")
    run_job("From a draft to 4K", "--dry-run")
    run_job("From a draft to 4K", "--size 448x252 --steps 3")
    assert Image.open("final.png").size == (448, 252)
    assert kgen("info final.png --json").records[0]["prompt"] == "green hills"


def test_style_lora(run_job):
    write_dataset()
    run_job("A style LoRA", "--resolution 64 --rank 2 --steps 2 --previews 0")
    assert any(name.endswith("lora_up.weight") for name in load_file("look.safetensors"))


def test_xyz_grid(run_job):
    run_job("An XYZ grid", "--size 32x32 --steps 2")
    assert len(list(Path("grid/results").glob("*.png"))) == 8 and Path("grid/sheet.png").exists()
