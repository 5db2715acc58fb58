import io
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kgen.core import atomic
from kgen.models.loader import ModelManager
from kgen.recipes.importers.batch_file import read_rows
from kgen.storage.replay import read_metadata
from kgen.tasks.registry import ROW_KEYS
from tests.support import KGEN_COMMAND, get_max_pixel_difference, write_rows

SMALL_JOB_FLAGS = "-m mini --steps 2 --size 32x32"
PROMPTS = ["a lake, at dawn", 'the "open" sea', "1984"]
BATCH_FILE_CONTENTS = {
    "a.txt": 'a lake, at dawn\n\n  the "open" sea \n1984',
    "a.jsonl": "\n\n".join(json.dumps({"prompt": prompt, "seed": None}) for prompt in PROMPTS),
    "a.json": json.dumps([{"prompt": prompt} for prompt in PROMPTS], indent=2),
    "a.csv": 'prompt,seed\n"a lake, at dawn",\n,\n"the ""open"" sea",\n1984\n',
    "b.csv": 'sep=;\nPrompt ;Seed;\na lake, at dawn;;\n"the ""open"" sea";;\n1984;;\n',
    "c.CSV": '\nprompt\tseed\na lake, at dawn\t\nthe "open" sea\t\n1984\t\n',
}


@pytest.mark.parametrize("name", BATCH_FILE_CONTENTS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_read_rows_supports_formats_encodings_and_newlines(name, encoding, newline):
    Path(name).write_text(BATCH_FILE_CONTENTS[name], encoding, newline=newline)
    assert [row.values for row in read_rows(Path(name), ROW_KEYS)] == [
        {"prompt": prompt} for prompt in PROMPTS
    ]


@given(st.lists(st.text(), min_size=1, max_size=5), st.sampled_from([None, 1]))
def test_json_rows_preserve_text_and_line_numbers(tmp_path_factory, prompts, indent):
    path = tmp_path_factory.getbasetemp() / "rows.jsonl"
    rows = [json.dumps({"prompt": prompt}, ensure_ascii=False, indent=indent) for prompt in prompts]
    path.write_text("\n".join(rows), "utf-8")
    lines_per_row = 3 if indent else 1
    assert list(read_rows(path, ROW_KEYS)) == [
        (1 + index * lines_per_row, {"prompt": prompt}) for index, prompt in enumerate(prompts)
    ]


def test_csv_accepts_column_aliases_and_decimal_commas(kgen):
    Path("a.csv").write_text("Prompt;CFG scale;Negative prompt;Width;Height\nlake;7,5;fog;64;48\n")
    (row,) = kgen("batch a.csv --dry-run --json").records
    assert (row["guidance"], row["negative"], row["size"]) == (7.5, "fog", "64x48")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"seed,prompt\n1,a lake, at dawn", "line 2: a cell has no column"),
        ("a.csv", b"a lake,3\nhills,4", "line 1: the first row should name"),
        ("a.csv", b'prompt,seed\n"lake,3\nhills,4', "line 2: unexpected end"),
        ("a.csv", b"prompt,seed,Seed\nlake,3,4", "seed is given twice"),
        ("a.txt", b"caf\xe9 au lait", "save it as UTF-8"),
        ("a.txt", b"\n \n", "has no rows"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b"', "line 3: should be JSON"),
        ("a.jsonl", b'{"prompt": "a", "prompt": "b"}', "line 1: prompt is given twice"),
        ("a.jsonl", b'{"prompt": "a", "sead": 1}', "line 1: sead: unknown key; did you mean seed"),
        ("a.jsonl", b'{"prompt": "a", "task": "draw"}', "line 1: there is no task"),
        ("a.jsonl", b'{"prompt": "a", "sampler": "flash"}', "line 1: sdxl cannot use"),
        ("a.jsonl", b'{"task": "refine", "prompt": "a", "image": "no.png"}', "line 1: cannot read"),
        ("a.jsonl", b'{"prompt": "a", "output": "a.png"}\n' * 2, "line 1 also writes a.png"),
        ("a.jsonl", b'{"recipe": "no.yaml"}', "line 1: cannot read no.yaml"),
        ("a.yaml", b"scenes: []", "kgen animate"),
    ],
)
def test_invalid_batch_file_is_rejected(kgen, name, content, message):
    Path(name).write_bytes(content)
    assert message in kgen("batch", name, code=2).err


def test_all_invalid_rows_are_reported_before_execution(kgen, home):
    write_rows({"prompt": "a"}, {"prompt": "b", "seed": -2}, {"prompt": "c", "style": "oil"})
    seed_error, style_error = kgen(f"batch rows.jsonl {SMALL_JOB_FLAGS}", code=2).err.splitlines()
    assert "line 2: seed" in seed_error and "line 3: style" in style_error
    assert not list(home.glob("*.png"))


@pytest.mark.usefixtures("without_cache")
def test_row_output_equals_command_output(kgen, photo):
    Path("in").mkdir()
    Path("photo.png").rename("in/photo.png")
    Path("in/film.yaml").write_text("scenes: [{prompt: hills, seconds: 0.125}]")
    write_rows(
        {"prompt": "a lake", "steps": 9, "size": "32x32", "count": 2},
        {"task": "outpaint", "image": "photo.png", "prompt": "hills", "left": 8},
        {"recipe": "film.yaml", "size": "32x32"},
        path="in/rows.jsonl",
    )
    flags = "-m mini -s 5 --steps 2"
    records = kgen(f"batch in/rows.jsonl {flags} -o out/ --json").records
    paths = {(row["line"], row["seed"]): Path(row["path"]) for row in records}
    for row, command in {
        (1, 6): f"txt2img 'a lake' {flags} -s 6 --size 32x32",
        (2, 5): f"outpaint in/photo.png hills {flags} --left 8",
        (3, 5): f"animate in/film.yaml {flags} --size 32x32",
    }.items():
        assert paths[row].read_bytes() == Path(kgen(command).out.strip()).read_bytes()
    assert sorted(Path("out").iterdir()) == sorted(paths.values()) and len(paths) == 4


def test_components_load_once_and_prompts_are_precomputed(
    kgen, sdxl, kandinsky, loaded_components, monkeypatch
):
    # Release components after each job, as kgen does when memory is low.
    monkeypatch.setattr(ModelManager, "release_unless_persistent", ModelManager.release_modules)
    models = [str(sdxl), str(kandinsky)] * 3
    write_rows(
        *(
            {"prompt": "lake " * index, "model": model_path}
            for index, model_path in enumerate(models, 1)
        )
    )
    assert len(kgen("batch rows.jsonl --steps 1 --size 64x64").out.splitlines()) == 6
    assert loaded_components == [
        "text_encoder",
        "text_encoder_2",
        "unet",
        "vae",
        "text_encoder",
        "unet",
        "movq",
    ]


@pytest.mark.parametrize(("model", "sampler"), [("sdxl", "euler-a"), ("kandinsky", "ddpm")])
def test_batched_denoising_matches_sequential_denoising(kgen, request, model, sampler):
    prompts = ["a lake", "a lake", "a lake", "snowy hills, " * 30, "hills"]
    write_rows(
        *(
            {"prompt": prompt, "seed": index, "negative": "fog" if index == 1 else None}
            for index, prompt in enumerate(prompts)
        )
    )
    command = f"batch rows.jsonl --steps 3 --size 64x64 --sampler {sampler}"
    command += f" -m {request.getfixturevalue(model)}"
    sequential_paths, batched_paths = (
        kgen(f"{command} --batch-size {batch_size} -o {batch_size}/").out.split()
        for batch_size in (1, 3)
    )
    assert len(sequential_paths) == 5
    for sequential_path, batched_path in zip(sequential_paths, batched_paths, strict=True):
        assert get_max_pixel_difference(Image.open(sequential_path), Image.open(batched_path)) <= 1


@pytest.mark.parametrize("flags", ["", "--no-metadata"])
def test_rerun_generates_only_missing_outputs(kgen, flags):
    rows = [{"prompt": "a lake"}, {"prompt": "a lake"}, {"prompt": "hills", "output": "b/c.jpg"}]
    write_rows(*rows)
    command = f"batch rows.jsonl {SMALL_JOB_FLAGS} {flags} --json"
    initial_paths = [row["path"] for row in kgen(command).records]
    assert len(set(initial_paths)) == 3
    Path(initial_paths[1]).unlink()
    write_rows({"prompt": "the sea"}, *rows)
    rerun_records = kgen(command).records
    assert [row["path"] for row in rerun_records if row.get("skipped")] == [
        initial_paths[0],
        initial_paths[2],
    ]
    assert len(rerun_records) == 4 and Path(initial_paths[1]).exists()
    assert not any(row.get("skipped") for row in kgen(f"{command} --force").records)


def test_untracked_output_file_is_reported_as_conflict(kgen, photo):
    write_rows({"prompt": "a lake", "output": "photo.png"})
    assert "photo.png exists" in kgen(f"batch rows.jsonl {SMALL_JOB_FLAGS}", code=2).err
    kgen(f"batch rows.jsonl {SMALL_JOB_FLAGS} --force --device cuda:9", code=1)
    assert "photo.png exists" in kgen(f"batch rows.jsonl {SMALL_JOB_FLAGS}", code=2).err
    kgen(f"batch rows.jsonl {SMALL_JOB_FLAGS} --force")
    write_rows({"prompt": "hills", "output": "photo.png"})
    assert "photo.png exists" in kgen(f"batch rows.jsonl {SMALL_JOB_FLAGS}", code=2).err


def test_modified_input_image_regenerates_row(kgen, photo):
    write_rows({"task": "img2img", "image": "photo.png", "prompt": "a lake"})
    initial_output = kgen(f"batch rows.jsonl {SMALL_JOB_FLAGS}").out
    photo.rotate(180).save("photo.png")
    assert kgen(f"batch rows.jsonl {SMALL_JOB_FLAGS}").out != initial_output


def test_row_can_read_output_of_earlier_row(kgen):
    write_rows(
        {"prompt": "a lake", "output": "a.png"},
        {"task": "outpaint", "image": "a.png", "prompt": "a lake", "up": 8, "output": "b.png"},
        {"task": "img2img", "image": "b.png", "prompt": "a lake", "output": "c.png"},
    )
    for _ in range(2):
        assert kgen(f"batch rows.jsonl {SMALL_JOB_FLAGS}").out == "a.png\nb.png\nc.png\n"
    assert Image.open("b.png").size == (32, 40)


def test_batch_continues_after_failed_row(kgen):
    write_rows({"prompt": "a cat"}, {"prompt": "a lake", "model": "mini"})
    result = kgen("batch rows.jsonl --steps 1 --size 32x32", code=1)
    assert "line 1: cannot download" in result.err and "1 of 2 failed" in result.err
    assert result.image.size == (32, 32)


def test_stdin_rows_get_numbered_output_names(kgen, monkeypatch):
    for text in (b"a lake\nhills\n", b'{"prompt": "a lake"}\n{"prompt": "hills"}'):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
        assert kgen(f"batch - {SMALL_JOB_FLAGS} -o a.png --force").out == "a-1.png\na-2.png\n"
        assert read_metadata(Path("a-2.png"))["job"]["prompt"] == "hills"


def test_interrupted_video_resumes_with_saved_random_seed(kgen, monkeypatch):
    write_rows({"scenes": [{"prompt": "hills", "seconds": 0.25}], "output": "a.mp4"})
    with monkeypatch.context() as patched:
        patched.setattr(
            "kgen.animate.renderer.AnimationRenderer._render_keyframe",
            lambda *_, **__: signal.raise_signal(2),
        )
        kgen(f"batch rows.jsonl {SMALL_JOB_FLAGS}", code=130)
    seed = json.loads(Path("a.mp4.resume/state.json").read_text())["settings"]["seed"]
    result = kgen(f"batch rows.jsonl {SMALL_JOB_FLAGS} --json")
    assert "resuming after 1" in result.err and result.records[0]["seed"] == seed


def test_killed_batch_resumes_without_duplicate_images(kgen, in_process_worker):
    write_rows(*({"prompt": "a lake" + " hills" * (index % 7)} for index in range(90)))
    command = ["batch", "rows.jsonl", "-m", "mini", "--steps", "1", "--size", "16x16", "-o", "out/"]
    for line_count in (9, 36, 63):
        with subprocess.Popen(
            [*KGEN_COMMAND, *command, "-q"], stdout=subprocess.PIPE
        ) as child_process:
            assert all(child_process.stdout.readline() for _ in range(line_count))
            child_process.kill()
    Path(f"out/{atomic._get_partial_prefix()}{child_process.pid}-0.partial").touch()
    initial_mtimes = {path: path.stat().st_mtime_ns for path in Path("out").glob("*.png")}
    printed_paths = list(map(Path, kgen("", *command).out.splitlines()))
    assert sorted(printed_paths) == sorted(Path("out").iterdir()) and len(printed_paths) == 90
    assert all(path.stat().st_mtime_ns == mtime_ns for path, mtime_ns in initial_mtimes.items())
    assert all(Image.open(path).load() for path in printed_paths)


def test_dry_run_rejects_a_row_that_does_not_fit_in_memory(kgen):
    video_row = {"task": "txt2vid", "prompt": "the sea", "size": "1080p"}
    write_rows({"prompt": "a lake", "model": "mini"}, video_row)
    error = kgen("batch rows.jsonl --max-memory 8GB --dry-run", code=1).err.splitlines()[-1]
    assert "line 2: " in error and "do not fit in memory" in error
