"""Tests that files from release 0.4.0 still load and resume, and default file names are stable.

Each archive in written_by_0.4.0 is a working directory in which that release ran the command of its
test. Unfinished jobs were stopped with SIGKILL, and `expected*` is the result of an uninterrupted
run. The archives are frozen: a changed format gets a migration, and never a new archive.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from kgen.models.schedulers import DiffusionScheduler, FlowMatchingScheduler
from tests.support import get_max_pixel_difference, read_video_frames
from tests.video_models import read_audio_samples, read_frame_directory

SMALL_JOB_FLAGS = "-m mini --steps 4 --size 32x32"
RANDOM_MODEL_COMMAND = "txt2vid 'a fox' -m ./model -s 3 --device cpu"
# Each name ends in its row's digest, so the list pins the identity of every task and input type.
BATCH_FILE_NAMES = [
    "a-lake-d927ba560f.png",
    "a-lake-bf7d1b4353.png",
    "a-lake-5e6e260758.png",
    "a-calm-lake-1328aa89b9.png",
    "a-green-lake-5b28add5ee.png",
    "a-lake-95f24a0e1c.png",
    "a-lake-066e7d1aba.png",
    "dunes-8a69c0bcba.png",
    "dunes-364e58066f.png",
    "make-it-autumn-814f7352fa.png",
    "a-sun-3644d704a9.png",
    "hills-88763a21e4.png",
    "a-lake-efc79896c5.mp4",
    "the-sea-88ca4e87b7.mp4",
    "the-sea-fc35191491.mp4",
    "the-sea-29fe1ce9c3.mp4",
    "the-sea-4cf8fccb35.mp4",
    "dunes-afa72ae893.mp4",
    "input-upscaled-2363c67962.png",
    "source-upscaled-c734a9793f.mp4",
    "a-lake-7f6714e745.png",
    "a-lake-06c385fba3.png",
]


def extract_fixture(name):
    with zipfile.ZipFile(Path(__file__).with_name("written_by_0.4.0") / f"{name}.zip") as archive:
        archive.extractall()


def get_generated_lines(outcome):
    return [row["line"] for row in outcome.records if not row.get("skipped")]


def get_mean_difference(first, second):
    assert np.shape(first) == np.shape(second)
    return np.abs(np.subtract(first, second, dtype=int)).mean()


@pytest.fixture
def scheduler_steps(monkeypatch):
    """Record each scheduler step's timestep, to distinguish a resumed job from a restarted one."""
    timesteps = []
    for scheduler_class in (DiffusionScheduler, FlowMatchingScheduler):

        def record_step(self, prediction, timestep, *arguments, step=scheduler_class.step):
            timesteps.append(float(timestep))
            return step(self, prediction, timestep, *arguments)

        monkeypatch.setattr(scheduler_class, "step", record_step)
    return timesteps


@pytest.mark.parametrize(
    "name",
    ["txt2img.png", "img2img.jpg", "outpaint.webp", "animate.mp4", "vid2vid.webm", "txt2vid.gif"],
)
def test_metadata_keeps_every_value_and_replays(kgen, home, name):
    extract_fixture("records")
    row = kgen("info --json", name).out
    expected = json.loads(Path("expected", f"{name}.json").read_text())
    assert json.loads(row.replace(f"{home}/", "")) == expected

    original, replayed = Path(name), Path(name).with_stem("replayed")
    Path("replay.jsonl").write_text(json.dumps(json.loads(row) | {"output": replayed.name}))
    kgen("batch replay.jsonl")
    read_pixels = read_video_frames if original.suffix in (".mp4", ".webm") else read_last_frame
    # The tolerance allows for lossy codecs.
    assert get_mean_difference(read_pixels(replayed), read_pixels(original)) < 2


def read_last_frame(path):
    with Image.open(path) as image:
        image.seek(getattr(image, "n_frames", 1) - 1)
        return np.asarray(image.convert("RGB"))


def test_default_file_names_and_identity_digests_are_unchanged(kgen, monkeypatch):
    extract_fixture("identity")
    monkeypatch.setenv("KGEN_CONFIG", "config.yaml")
    rows = kgen("batch rows.jsonl -o out/ --dry-run --json").records
    assert [Path(row["path"]).name for row in rows] == BATCH_FILE_NAMES
    for command, expected in {
        "txt2img 'A lake, at dawn!'": "a-lake-at-dawn-7.png",
        "img2img input.png dunes": "dunes-7.png",
        "txt2vid 'the sea'": "the-sea.mp4",
        "vid2vid source.mp4 dunes": "dunes.mp4",
    }.items():
        assert kgen(f"{command} -m mini -s 7 --dry-run --json").records[0]["path"] == expected


def test_a_killed_batch_generates_only_its_missing_rows(kgen):
    extract_fixture("batch")
    command = f"batch rows.jsonl {SMALL_JOB_FLAGS} -o out/ --json"
    finished = {path: path.read_bytes() for path in Path("out").glob("*.png")}
    assert get_generated_lines(kgen(command)) == [4, 5]
    assert get_generated_lines(kgen(command)) == []
    assert len(finished) == 4 and len(list(Path("out").glob("*.png"))) == 6
    assert all(path.read_bytes() == content for path, content in finished.items())

    rows = Path("rows.jsonl")
    rows.write_text(rows.read_text().replace("red hills", "green hills"))
    assert "--update" in kgen(command, code=2).err
    assert get_generated_lines(kgen(f"{command} --update")) == [1]


def test_a_killed_animation_finishes(kgen):
    extract_fixture("animate")
    outcome = kgen(f"animate scenes.yaml {SMALL_JOB_FLAGS} -s 5 -o video.mp4 --resume")
    assert "after 4" in outcome.err
    # The tolerance allows for H.264 compression.
    assert get_mean_difference(read_video_frames("video.mp4"), read_frame_directory("expected")) < 4
    assert sorted(path.name for path in Path().iterdir()) == [
        "expected",
        "scenes.yaml",
        "video.mp4",
    ]


def test_a_killed_vid2vid_finishes(kgen):
    extract_fixture("vid2vid")
    outcome = kgen(f"vid2vid source.mp4 dunes {SMALL_JOB_FLAGS} -s 5 -o video/ --resume")
    assert "after 1" in outcome.err
    assert (
        get_mean_difference(read_frame_directory("video"), read_frame_directory("expected")) < 0.5
    )


@pytest.mark.parametrize(
    ("name", "command", "remaining_steps"),
    [
        ("keyframes", "txt2vid 'the sea' -m mini -s 3 --steps 3 --frames 5", 4),
        ("experts", f"{RANDOM_MODEL_COMMAND} --steps 6 --frames 1", 5),
        (
            "fast",
            f"{RANDOM_MODEL_COMMAND} --steps 40 --frames 1 --guidance 1 --fast --precision fp32",
            27,
        ),
    ],
)
def test_a_killed_txt2vid_finishes(kgen, scheduler_steps, name, command, remaining_steps):
    extract_fixture(f"txt2vid-{name}")
    kgen(f"{command} --size 32x32 -o video/ --resume")
    assert len(scheduler_steps) == remaining_steps
    assert (
        get_max_pixel_difference(read_frame_directory("video"), read_frame_directory("expected"))
        <= 1
    )


def test_a_killed_txt2vid_keeps_the_audio_of_its_first_shot(kgen, scheduler_steps):
    extract_fixture("txt2vid-audio")
    kgen(
        f"{RANDOM_MODEL_COMMAND} --steps 2 --size 16x16 --frames 125 --fps 120 -o video.mp4 "
        "--resume"
    )
    assert len(scheduler_steps) == 1
    assert (
        get_mean_difference(read_video_frames("video.mp4"), read_video_frames("expected.mp4")) < 2
    )
    audio, expected_audio = read_audio_samples("video.mp4"), read_audio_samples("expected.mp4")
    assert len(audio) == len(expected_audio) > 44100
    assert np.abs(audio - expected_audio).mean() < 0.1 * np.abs(expected_audio).mean()


def test_a_killed_training_run_finishes(kgen):
    extract_fixture("train")
    outcome = kgen(
        "train images -m mini --device cpu --resolution 64 --rank 1 --layers attention --steps 4 "
        "--seed 1 --previews 0 -o look.safetensors --resume"
    )
    assert "after step 2 of 4" in outcome.err
    assert not Path("look.safetensors.resume").exists()
    torch.testing.assert_close(
        load_file("look.safetensors"), load_file("expected.safetensors"), atol=1e-3, rtol=0
    )


def test_a_study_keeps_its_votes_when_it_is_tallied_and_extended(kgen):
    def read_expected(name):
        return json.loads(Path(f"expected-{name}.json").read_text())

    def run_tally(*vote_files):
        """Run `kgen tally` and return only the keys that 0.4.0 printed."""
        (result,) = kgen("tally study/ --json", *vote_files).records
        return {key: result[key] for key in ("voters", "votes", "confidence", "questions")}

    extract_fixture("study")
    assert run_tally() == run_tally("votes-a.json") == read_expected("one-voter")
    assert run_tally("votes-b.json") == read_expected("two-voters")
    rows = kgen(
        f"compare prompts.txt {SMALL_JOB_FLAGS} --vary guidance=2,7,9 -o study/ --json"
    ).records
    assert [bool(row.get("skipped")) for row in rows if "variant" in row].count(False) == 2
    assert run_tally()["votes"] == 8
