import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kgen.compare import sheet
from kgen.compare.reproduce_command import format_reproduce_command
from kgen.compare.study import read_study
from kgen.core.ownership import OwnedDirectory
from kgen.errors import KgenError
from kgen.runtime.executor import Executor
from kgen.tasks.registry import parse_job
from tests.compare.conftest import SMALL_MODEL_FLAGS, write_votes
from tests.support import get_max_pixel_difference, read_video_frames, write_rows


def list_generated_records(outcome):
    return [record for record in outcome.records if "variant" in record and "skipped" not in record]


def read_cells():
    return [cell for *_, cell in read_study(Path("study")).iter_cells()]


def run_in_shell(kgen, command, extra_arguments):
    """Parse `command` with a real shell, then run kgen in-process with its argv and stdin."""
    script = f"kgen() {{ cat > piped.jsonl; printf '%s\\0' \"$@\"; }}; {command}"
    arguments = subprocess.check_output(["sh", "-c", script], stdin=subprocess.DEVNULL, text=True)
    arguments = [
        "piped.jsonl" if argument == "-" else argument for argument in arguments.split("\0")[:-1]
    ]
    return kgen(f"{shlex.join(arguments)} {extra_arguments}")


def test_a_study_loads_the_model_once_and_keeps_results_when_extended(kgen, loaded_components):
    command = f"compare 'a lake' {SMALL_MODEL_FLAGS} --json --vary guidance=2,5 --vary steps=1,2"
    assert len(list_generated_records(kgen(command))) == 4
    assert loaded_components.count("unet") == 1
    original_cells, width = read_cells(), Image.open("study/sheet.png").width
    assert list_generated_records(kgen(command)) == []
    assert [
        record["guidance"]
        for record in list_generated_records(kgen(f"{command} --vary guidance=9"))
    ] == [9, 9]
    assert read_cells()[:4] == original_cells and all(cell.seconds for cell in original_cells)
    assert Image.open("study/sheet.png").width > width
    assert "drop 2 of its 6" in kgen(command, code=2).err
    kgen(f"{command} --update")
    assert read_cells() == original_cells
    assert [len(list(Path("study").glob(pattern))) for pattern in ("results/*", "**/*.jpg")] == [
        6,
        8,
    ]


def test_timings_exclude_model_loading_and_are_averaged_per_batch(kgen):
    records = list_generated_records(
        kgen(f"compare sea {SMALL_MODEL_FLAGS} --json --vary steps=1,2 --count 4 --batch-size 2")
    )
    first, second = read_cells()[::2], read_cells()[1::2]
    assert [cell.includes_load_time for cell in first + second] == [True] * 2 + [False] * 6
    mean_seconds = (records[2]["seconds"] + records[3]["seconds"]) / 2
    assert first[2].seconds == first[3].seconds == pytest.approx(mean_seconds, abs=1e-3)
    assert f"steps=1<td>4<td>{first[2].seconds:.2f}" in Path("study/report.html").read_text()


def test_an_unowned_report_is_not_replaced(kgen):
    Path("report.html").write_text("mine")
    for flags in ("", "--force"):
        outcome = kgen(f"compare sea {SMALL_MODEL_FLAGS} --vary steps=1,2 -o . {flags}", code=2)
        assert "report.html exists and was not written by kgen" in outcome.err
    assert Path("report.html").read_text() == "mine" and not Path("results").exists()


def test_a_failed_cell_is_generated_by_the_next_run(kgen, monkeypatch):
    command, run = f"compare sea {SMALL_MODEL_FLAGS} --json --vary steps=1-3", Executor.run_plan

    def run_or_fail(self, plan, on_event):
        if plan.job.steps == 2:
            raise KgenError("injected failure")
        run(self, plan, on_event)

    with monkeypatch.context() as patch:
        patch.setattr(Executor, "run_plan", run_or_fail)
        assert "steps=2: injected failure" in kgen(command, code=1).err
    assert Path("study/report.html").read_text().count("Not made") == 1
    assert len(list_generated_records(kgen(command))) == 1
    assert "Not made" not in Path("study/report.html").read_text()


def test_each_image_is_at_its_expected_sheet_position(kgen, monkeypatch):
    # Two columns and six rows fit on each sheet.
    monkeypatch.setattr(sheet, "MAX_SHEET_SIZE", 500)
    records = list_generated_records(
        kgen(
            f"compare sea {SMALL_MODEL_FLAGS} --json --vary steps=1-3 --vary cfg=1,9 --count 4 -s 0"
        )
    )
    sheets = [Image.open(path) for path in sheet.list_sheets(OwnedDirectory(Path("study")))]
    assert len(sheets) == 4 and max(max(image.size) for image in sheets) <= 500
    for record in records:
        sheet_column, column = divmod(record["steps"] - 1, 2)
        page, row = divmod(2 * record["seed"] + (record["guidance"] == 9), 6)
        left, top = 248 + 120 * column, 34 + 62 * row
        cell_image = sheets[2 * page + sheet_column].crop((left, top, left + 32, top + 32))
        assert get_max_pixel_difference(cell_image, Image.open(record["path"])) < 16


def test_the_ballot_does_not_leak_variants(kgen, eight_prompts):
    kgen(
        f"compare prompts.csv {SMALL_MODEL_FLAGS} --steps 1 --vary 'prompt={{prompt}} "
        f"(fog),{{prompt}} moon'"
    )
    study, files = read_study(Path("study")), list(Path("study/ballot/pictures").iterdir())
    page = re.sub(r"base64,[^\"]*", "", Path("study/ballot/index.html").read_text())
    for word in (
        "fog",
        "moon",
        "mini",
        study.secret,
        *(cell.file_name[-14:-4] for cell in read_cells()),
    ):
        assert word not in page + str([path.name for path in files])
    assert len({path.stat().st_mtime for path in files}) == 1
    assert {tuple(name for name, _ in Image.open(path).applist) for path in files} == {("APP0",)}
    assert all(
        names == sorted(names) for names in map(json.loads, re.findall(r'"files": (\[.*?\])', page))
    )
    assert "dunes 3" in page


def test_video_study_writes_blind_copies_and_previews(kgen):
    Path("a.yaml").write_text(
        "fps: 6\nscenes: [{prompt: sea, camera: right, seconds: 1, steps: 9}]"
    )
    kgen(f"compare a.yaml {SMALL_MODEL_FLAGS} --vary steps=1,2")
    first, second = (read_video_frames(f"study/results/{cell.file_name}") for cell in read_cells())
    assert get_max_pixel_difference(first, second) > 0
    blind, preview = (
        f"study/{path}/{read_cells()[0].blind_id}" for path in ("ballot/pictures", "previews")
    )
    assert get_max_pixel_difference(read_video_frames(f"{blind}.mp4"), first) == 0
    assert b"mini" not in Path(f"{blind}.mp4").read_bytes()
    tiles = np.asarray(Image.open(f"{preview}.jpg"), int).reshape(2, 32, 2, 32, 3).swapaxes(1, 2)
    errors = np.abs(tiles.reshape(4, 1, -1) - first.reshape(6, -1)).mean(2)
    assert errors.argmin(1).tolist() == [0, 2, 3, 5]
    run_in_shell(kgen, read_cells()[1].command, "-o again.mp4")
    assert get_max_pixel_difference(read_video_frames("again.mp4"), second) == 0


def test_the_command_reproduces_its_cell(kgen, photo, home):
    prompt = 'it\'s a "lake" $(touch oops) `x` {dawn|noon}\n=SUM(A1)'
    write_rows({"task": "img2img", "image": "photo.png", "prompt": prompt, "crop": "0,8"})
    kgen(f"compare rows.jsonl {SMALL_MODEL_FLAGS} --steps 2 --no-translate --vary strength=0.5,1")
    cell = read_cells()[0]
    assert cell.command.startswith("kgen img2img ./photo.png ")
    assert run_in_shell(kgen, cell.command, "").image.tobytes() == (
        Image.open(f"study/results/{cell.file_name}").tobytes()
    )
    assert not Path("oops").exists() and str(home) not in Path("study/report.html").read_text()


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "-"},
        {"prompt": "sea\nNegative prompt: fog"},
        {
            "prompt": "sea",
            "negative": "",
            "aspect": "16:9",
            "fast": True,
            "refiner": "mini-refiner",
        },
        {"task": "outpaint", "image": "photo.png", "prompt": "sea", "left": 8},
        {
            "task": "inpaint",
            "image": "photo.png",
            "mask": "mask.png",
            "prompt": "sea",
            "invert_mask": False,
        },
    ],
)
def test_commands_round_trip_every_job_field(kgen, photo, row):
    photo.convert("L").point(lambda level: 255 * (level > 99)).save("mask.png")
    write_rows(row := row | {"model": "mini", "seed": 0})
    command = format_reproduce_command(parse_job(row, Path(), {}, str), lambda name, _: name)
    (actual,) = run_in_shell(kgen, command, "--dry-run --json").records
    (expected,) = kgen("batch rows.jsonl --dry-run --json").records
    for key in expected.keys() - {"path", "line", "aspect", "image", "mask"}:
        assert actual[key] == expected[key]


def test_a_source_video_is_shown_unless_it_varies(kgen):
    for name, color in (("red.gif", "red"), ("blue.gif", "blue")):
        frames = [Image.new("RGB", (32, 32), frame_color) for frame_color in (color, "white")]
        frames[0].save(name, append_images=frames[1:], duration=100, comment="private")
    write_rows({"task": "vid2vid", "video": "red.gif", "prompt": "sea", "strength": 0})
    kgen(f"compare rows.jsonl {SMALL_MODEL_FLAGS} --vary steps=1,2")
    (name,) = read_study(Path("study")).cases[0].sources
    source = Path("study/ballot/pictures", name)
    assert (
        get_max_pixel_difference(read_video_frames(source)[:, 0, 0], [[255, 0, 0], [255] * 3]) < 4
    )
    assert b"private" not in source.read_bytes()
    kgen(f"compare rows.jsonl {SMALL_MODEL_FLAGS} --vary video=red.gif,blue.gif --update")
    assert read_study(Path("study")).cases[0].sources == [] and not source.exists()


def test_commands_record_the_precision_of_their_cells(kgen):
    command = f"compare sea {SMALL_MODEL_FLAGS} --steps 1 --vary guidance=1,2"
    kgen(f"{command} --precision bf16 --max-memory 4GB")
    kgen(f"{command},3")
    assert ["--precision bf16" in cell.command for cell in read_cells()] == [True, True, False]
    reproduced = run_in_shell(kgen, read_cells()[1].command, "").image
    assert (
        get_max_pixel_difference(
            reproduced, Image.open(f"study/results/{read_cells()[1].file_name}")
        )
        == 0
    )


def test_each_seed_is_captioned_with_its_own_wildcard_choice(kgen):
    records = list_generated_records(
        kgen(f"compare '{{sea|dunes|hills}}' {SMALL_MODEL_FLAGS} --steps 1 --json --vary seed=1-4")
    )
    prompts = [record["read"]["prompt"] for record in records]
    assert len(set(prompts)) > 1 and [cell.prompt for cell in read_cells()] == prompts


def test_a_variant_with_no_votes_is_listed(kgen):
    command = f"compare sea {SMALL_MODEL_FLAGS} --steps 1 --vary guidance=1,2"
    kgen(command)
    write_votes(lambda *_: "left")
    kgen(f"{command},3")
    printed = kgen("tally study votes.json").out
    assert "(1 vote, 1 prompt)" in printed
    for text in (printed, Path("study/report.html").read_text()):
        assert re.findall(r"(guidance=\d): no votes yet", text) == ["guidance=3"] * 2


def test_tally_merges_and_counts_vote_files(kgen, eight_prompts):
    def run_tally(*files):
        return json.loads(kgen("tally study --json", *files).out)

    command = f"compare prompts.csv {SMALL_MODEL_FLAGS} --vary steps=1,2"
    kgen(command)
    assert "No winner yet" in kgen("tally study/").out
    write_votes(lambda case, *_: "left" if case.category == "Sea" else "tie")
    first = run_tally("votes.json", "votes.json")
    assert first == run_tally("votes.json") and (first["voters"], first["votes"]) == (1, 16)
    category_results = [first["questions"][1]["overall"], *first["questions"][1]["categories"]]
    counts = [
        (result["category"], result["pairs"][0]["ties"], result["pairs"][0]["losses"])
        for result in category_results
    ]
    assert counts == [(None, 4, 4), ("Dunes", 4, 0), ("Sea", 0, 4)]
    assert category_results[0]["winner"] is None

    # Votes persist when the study is extended, and a voter's later votes replace earlier ones.
    kgen(f"{command},3")
    assert run_tally()["votes"] == 16
    write_votes(lambda *_: "left", time=1, path="later.json")
    overall = run_tally("later.json", "votes.json")["questions"][0]["overall"]
    assert (overall["winner"], overall["votes"]) == ("steps=3", 24)
    assert "1. steps=3 (rating" in kgen("tally study").out
    assert "The winner is steps=3." in Path("study/report.html").read_text()
    assert "left out 32 votes" in kgen(f"{command} --update").err


def test_invalid_or_mismatched_vote_files_are_rejected(kgen):
    command = f"compare sea {SMALL_MODEL_FLAGS} --vary steps=1,2"
    for directory in ("other", "study"):
        kgen(f"{command} -o {directory}")
        write_votes(lambda *_: "tie", path=f"{directory}.json", study_directory=directory)
    assert "another study" in kgen("tally study study.json other.json", code=2).err
    valid_votes = json.loads(Path("study.json").read_text())
    for text in ("", "[]", '{"format": 1}', json.dumps(valid_votes | {"voter": "../x"})):
        Path("bad.json").write_text(text)
        assert "bad.json is no file of votes" in kgen("tally study bad.json", code=2).err
    Path("bad.json").write_text(json.dumps(valid_votes | {"format": 3}))
    assert "newer kgen" in kgen("tally study bad.json", code=2).err
    assert "no study.json" in kgen("tally nowhere study.json", code=2).err
    Image.new("RGB", (32, 32)).save(f"study/results/{read_cells()[0].file_name}")
    assert "from before" in kgen("tally study study.json", code=2).err
    kgen(f"{command} --guidance 2 --update")
    assert "before a result changed" in kgen("tally study study.json", code=2).err
    assert not Path("study/votes").exists()


def test_real_siglip_scores_the_matching_image_higher(siglip, kgen, monkeypatch, loaded_components):
    monkeypatch.setenv("KGEN_JUDGE", siglip)
    Path("a.txt").write_text("sand dunes at noon\nозеро")
    vary = "--vary 'prompt={prompt},the sea at night'"
    command = f"compare a.txt -m mini --size 128x128 --steps 8 --no-translate --judge {vary}"
    assert "leaves out 1 of the prompts" in kgen(command).err
    matching_score, mismatched_score = map(
        float, re.findall(r"SigLIP&nbsp;([-\d.]+)", Path("study/report.html").read_text())
    )
    assert matching_score > mismatched_score + 0.03
    loaded_components.clear()
    kgen(command)
    assert not loaded_components
    assert json.loads(kgen("tally study --json").out)["votes"] == 0
    assert "A model's scores" in Path("study/report.html").read_text()
