"""Tests of incremental batches: dependency tracking, stale outputs and `--update`."""

import itertools
import json
import random
import shutil
import threading
import tracemalloc
from pathlib import Path

import pytest
from PIL import Image

from kgen.batch.runner import run_batch
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.recipes.importers.batch_file import Row
from kgen.runtime.executor import Executor
from kgen.runtime.runner import RunOptions
from kgen.storage.paths import OutputTarget
from kgen.tasks.events import Result
from tests.batch.support import BATCH_COMMAND, VIDEO_ROW, get_generated_paths, read_png_files
from tests.model_files import create_lora_layers, write_lora
from tests.support import modify_weights, write_rows


def build_named_rows(*prompts):
    return [{"prompt": prompt, "output": f"{index}.png"} for index, prompt in enumerate(prompts)]


def test_update_regenerates_only_edited_row_with_same_seed(kgen, fake_executor):
    write_rows(*build_named_rows("a lake", "hills"))
    initial_records = kgen(BATCH_COMMAND).records
    initial_files = read_png_files()
    write_rows(*build_named_rows("a lake", "dunes"))
    error_message = kgen(BATCH_COMMAND, code=2).err
    assert (
        "1.png exists" in error_message
        and "--update" in error_message
        and "--force" not in error_message
    )
    result = kgen(f"{BATCH_COMMAND} --update")
    assert get_generated_paths(result) == ["1.png"] and "--force" not in result.err
    assert [row["seed"] for row in result.records] == [row["seed"] for row in initial_records]
    assert (
        read_png_files()["0.png"] == initial_files["0.png"]
        and read_png_files()["1.png"] != initial_files["1.png"]
    )


def test_update_resumes_interrupted_forced_batch(kgen, fake_executor, photo):
    for index in range(3):
        photo.save(f"{index}.png")
    write_rows(*build_named_rows("a", "b", "c"))
    fake_executor.interrupt_after(1)
    assert "--update instead of --force" in kgen(f"{BATCH_COMMAND} --force", code=130).err
    assert get_generated_paths(kgen(f"{BATCH_COMMAND} --update")) == ["1.png", "2.png"]


def perturb_weights(path):
    modify_weights(Path(path), lambda weights: next(iter(weights.values())).add_(1))


def create_text_writer(path, text):
    return lambda: Path(path).write_text(text)


def overwrite_lora():
    write_lora(
        create_lora_layers(BUILT_IN_DIRECTORY, seed=1), Path("loras/ink.safetensors"), "peft"
    )


INPUT_CHANGES = {
    "lora": ({"lora": "loras/ink.safetensors"}, overwrite_lora),
    "tag": ({"prompt": "a <lora:ink:1>"}, overwrite_lora),
    "style": (
        {"style": "own"},
        create_text_writer("styles.yaml", "own: {prompt: 'oil, {prompt}'}"),
    ),
    "list": ({"prompt": "a __place__"}, create_text_writer("wildcards/place.txt", "canyon")),
    "seeded list": (
        {"prompt": "__place__", "seed": 1},
        create_text_writer("wildcards/place.txt", "canyon"),
    ),
    "config": (
        {"model": "own"},
        create_text_writer("config.yaml", "models: {own: {model: mini-refiner}}"),
    ),
    "weights": (
        {"model": "./tune"},
        lambda: perturb_weights("tune/vae/diffusion_pytorch_model.safetensors"),
    ),
    "depth": (
        VIDEO_ROW | {"prompt": None, "depth": "photo.png"},
        lambda: Image.new("L", (8, 8)).save("photo.png"),
    ),
}


@pytest.mark.parametrize("has_name", [True, False])
@pytest.mark.parametrize("change", INPUT_CHANGES)
def test_changed_input_marks_output_stale(
    kgen, fake_executor, photo, monkeypatch, change, has_name
):
    for directory in ("wildcards", "loras"):
        Path(directory).mkdir()
    Path("wildcards/place.txt").write_text("lake")
    Path("styles.yaml").write_text("own: {prompt: 'ink, {prompt}'}")
    Path("config.yaml").write_text("models: {own: {model: mini}}")
    for key, value in {
        "STYLES": "styles.yaml",
        "CONFIG": "config.yaml",
        "LORA_DIR": "loras",
    }.items():
        monkeypatch.setenv(f"KGEN_{key}", str(Path(value).absolute()))
    if change in ("lora", "tag"):
        write_lora(create_lora_layers(BUILT_IN_DIRECTORY), Path("loras/ink.safetensors"), "peft")
    if change == "weights":
        shutil.copytree(BUILT_IN_DIRECTORY, "tune")
    keys, apply_change = INPUT_CHANGES[change]
    output = ("a.gif" if "scenes" in keys else "a.png") if has_name else None
    write_rows({"prompt": "a", "model": "mini", "output": output} | keys)
    command = BATCH_COMMAND.replace("-m mini", "--update")
    assert len(get_generated_paths(kgen(command))) == 1 and get_generated_paths(kgen(command)) == []
    apply_change()
    assert len(get_generated_paths(kgen(command))) == 1 and get_generated_paths(kgen(command)) == []


@pytest.mark.parametrize("flag", ["--safe", "--no-metadata"])
def test_output_affecting_flag_marks_output_stale(kgen, fake_executor, flag):
    write_rows({"prompt": "a"}, *build_named_rows("b"))
    kgen(BATCH_COMMAND)
    assert len(get_generated_paths(kgen(f"{BATCH_COMMAND} {flag} --update"))) == 2


def test_row_staleness_tracks_dependency_content(kgen, fake_executor):
    dependent_row = {"task": "img2img", "image": "0.png", "prompt": "b", "output": "b.png"}
    write_rows({"prompt": "a", "seed": 1, "output": "0.png"}, dependent_row)
    kgen(BATCH_COMMAND)
    Path("0.png").unlink()
    # 0.png is regenerated with identical bytes, so b.png stays current.
    assert get_generated_paths(kgen(BATCH_COMMAND)) == ["0.png"]
    write_rows(*build_named_rows("a"), dependent_row)
    assert get_generated_paths(kgen(f"{BATCH_COMMAND} --update")) == ["0.png", "b.png"]
    Path("0.png").unlink()
    assert "b.png exists, but its row or inputs have changed" in kgen(BATCH_COMMAND, code=1).err
    assert get_generated_paths(kgen(f"{BATCH_COMMAND} --update")) == ["b.png"]
    write_rows(dependent_row, *build_named_rows("a"))
    assert "line 1 reads 0.png; put this row before" in kgen(BATCH_COMMAND, code=2).err


def test_row_fails_when_dependency_fails(kgen, photo):
    photo.save("0.png")
    dependent_row = {"task": "img2img", "image": "0.png", "prompt": "b", "model": "mini"}
    write_rows(*build_named_rows("a"), dependent_row)
    assert "could not be made" in kgen("batch rows.jsonl --force", code=1).err


@pytest.mark.parametrize("keys", [{"model": "nonesuch"}, {"sampler": "flash"}, {"lora": "no"}])
def test_dependent_row_is_validated_before_execution(kgen, keys):
    write_rows(*build_named_rows("a"), {"task": "img2img", "image": "0.png", "prompt": "b"} | keys)
    assert "line 2" in kgen("batch rows.jsonl --dry-run", code=2).err


@pytest.mark.parametrize("row", [{"prompt": "a"}, *build_named_rows("a"), VIDEO_ROW])
def test_modified_output_is_conflict_and_empty_output_is_regenerated(
    kgen, fake_executor, photo, row
):
    write_rows(row)
    (path,) = map(Path, get_generated_paths(kgen(BATCH_COMMAND)))
    original_bytes = path.read_bytes()
    for modified_bytes in (original_bytes[:-9], Path("photo.png").read_bytes()):
        path.write_bytes(modified_bytes)
        error_message = kgen(f"{BATCH_COMMAND} --update", code=2).err
        assert "not as this batch made it" in error_message and "--force" not in error_message
        assert path.read_bytes() == modified_bytes
    path.write_bytes(b"")
    assert get_generated_paths(kgen(BATCH_COMMAND)) == [str(path)] and path.stat().st_size


def test_update_rejects_untracked_file_and_other_batch_output(kgen, fake_executor, photo):
    write_rows(*build_named_rows("a"))
    fake_executor.interrupt_after(0)
    kgen(BATCH_COMMAND, code=130)
    photo.save("0.png")
    kgen(f"{BATCH_COMMAND} --update", code=2)
    Path("0.png").unlink()
    kgen(BATCH_COMMAND)
    write_rows(*build_named_rows("b"), path="other.jsonl")
    kgen(f"{BATCH_COMMAND.replace('rows', 'other')} --update", code=2)


def test_concurrent_runs_generate_each_row_once(fake_executor):
    rows = [
        Row(index, {"prompt": f"p{index}", "output": f"{index}.png" if index % 2 else "./"})
        for index in range(8)
    ]
    barrier = threading.Barrier(2, timeout=60)
    events = []

    def synchronize_first_image():
        if not fake_executor.generated_keys:
            barrier.wait()

    fake_executor.before_each = synchronize_first_image

    def run_rows():
        flags = {"model": "mini", "size": "16x16"}
        executor = Executor(None)
        run_batch(
            rows, Path("rows"), flags, RunOptions(OutputTarget("out/")), executor, events.append
        )

    threads = [threading.Thread(target=run_rows) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (
        len(fake_executor.generated_keys) == 8
        and sum(isinstance(event, Result) for event in events) == 16
    )
    assert len(list(Path("out").iterdir())) == 8 + 1  # The extra file is the manifest.


def test_copied_project_with_local_model_is_up_to_date(kgen, fake_executor, home, monkeypatch):
    shutil.copytree(BUILT_IN_DIRECTORY, "tune")
    write_rows({"prompt": "a"}, *build_named_rows("b"), VIDEO_ROW | {"output": "frames/"})
    command = BATCH_COMMAND.replace("mini", "./tune")
    kgen(command)
    monkeypatch.chdir(shutil.copytree(home, home.with_name("moved"), copy_function=shutil.copy))
    assert get_generated_paths(kgen(command)) == []


@pytest.mark.parametrize("output", ["a.png", None])
def test_increasing_count_generates_only_new_images(kgen, fake_executor, output):
    write_rows({"prompt": "a", "output": output})
    for previous_count, count in itertools.pairwise([0, 1, 9, 10]):
        existing_contents = set(read_png_files().values())
        assert (
            len(get_generated_paths(kgen(f"{BATCH_COMMAND} --count {count}")))
            == count - previous_count
        )
        assert (
            existing_contents <= set(read_png_files().values()) and len(read_png_files()) == count
        )
    assert not output or min(read_png_files()) == "a-01.png"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "size": "128x64"},
        {"prompt": "a", "width": 128, "height": 64},
        {"recipe": "r.yaml"},
    ],
)
def test_width_or_height_flag_preserves_other_dimension(kgen, row):
    Path("r.yaml").write_text("size: 128x64\nscenes: [{prompt: a}]")
    write_rows(row)
    command = "batch rows.jsonl -m mini --dry-run --json"
    sizes = [kgen(f"{command} {flag}").records[0]["size"] for flag in ("-W 256", "-H 32")]
    assert sizes == ["256x64", "128x32"]


def test_peak_memory_per_row_is_under_900_bytes():
    def measure_peak_bytes(count):
        rows = (
            Row(index, {"prompt": f"a mountain lake at dawn, number {index}"})
            for index in range(count)
        )
        tracemalloc.start()
        options = RunOptions(OutputTarget(), dry_run=True)
        run_batch(
            rows,
            Path("rows"),
            {"model": "mini"},
            options,
            None,
            lambda _: None,
            checks_memory=False,
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(1)
    assert measure_peak_bytes(600) / 600 < 900


def build_random_row(rng, index, rows):
    row = {
        "prompt": rng.choice("abc"),
        "seed": rng.randrange(3),
        "count": rng.choice([1, 1, 2]),
    }
    kind = rng.choice(["default", "named", "named", "reader", "frames"])
    sources = [
        other_row["output"]
        for other_row in rows
        if other_row.get("count") == 1 and "output" in other_row and "task" not in other_row
    ]
    if kind == "frames":
        return {
            "scenes": [{"prompt": row["prompt"], "seconds": 0.125}],
            "seed": row["seed"],
            "output": f"f{index}/",
        }
    if kind == "reader" and sources:
        row |= {"task": "img2img", "image": f"out/{rng.choice(sources)}"}
    return row if kind == "default" else row | {"output": f"{index}.png"}


def apply_random_edit(rng, index, rows):
    match rng.choice(["add", "add", "edit", "edit", "delete", "reorder", "lose"]):
        case "edit" if rows:
            rng.choice(rows)["seed"] = rng.randrange(3)
        case "delete" if rows:
            deleted_row = rows.pop(rng.randrange(len(rows)))
            rows[:] = [
                row for row in rows if row.get("image") != f"out/{deleted_row.get('output')}"
            ]
        case "reorder":
            rng.shuffle(rows)
            rows.sort(key=lambda row: "image" in row)
        case "lose" if files := sorted(Path("out").glob("*.png")):
            rng.choice(files).unlink()
    if len(rows) < 5:
        rows.append(build_random_row(rng, index, rows))


@pytest.mark.parametrize("seed", range(4))
def test_incremental_updates_match_clean_run_and_skip_current_outputs(
    kgen, fake_executor, home, monkeypatch, seed
):
    rng = random.Random(seed)
    rows = []
    command = f"{BATCH_COMMAND} -o out/ --update"
    for index in range(12):
        apply_random_edit(rng, index, rows)
        reference_directory = home.with_name(f"clean-{index}")
        reference_directory.mkdir()
        with monkeypatch.context() as patched:
            patched.chdir(reference_directory)
            write_rows(*rows)
            fake_executor.interrupt_after(-1)
            kgen(command)
        write_rows(*rows)
        expected_files, initial_files = (
            read_png_files(reference_directory / "out"),
            read_png_files("out"),
        )
        mtimes = {name: Path("out", name).stat().st_mtime_ns for name in initial_files}
        outdated_names = [
            name for name in expected_files if initial_files.get(name) != expected_files[name]
        ]
        fake_executor.generated_keys.clear()
        if outdated_names and rng.random() < 0.6:
            fake_executor.interrupt_after(rng.randrange(len(outdated_names)))
            kgen(command, code=130)
            if rng.random() < 0.4:
                continue  # Apply the next edit to a partially completed batch.
        fake_executor.interrupt_after(-1)
        kgen(command)
        assert expected_files.items() <= read_png_files("out").items(), json.dumps(rows)
        for name in expected_files.keys() - outdated_names:
            assert "/" in name or Path("out", name).stat().st_mtime_ns == mtimes[name], name
        assert outdated_names or not fake_executor.generated_keys


def test_other_batch_output_is_not_renumbered(kgen, fake_executor):
    for name in ("rows", "other"):
        write_rows({"prompt": "a", "output": "a.png"}, path=f"{name}.jsonl")
    kgen(BATCH_COMMAND)
    assert get_generated_paths(kgen(f"{BATCH_COMMAND.replace('rows', 'other')} --count 2")) == [
        "a-1.png",
        "a-2.png",
    ]
    assert Path("a.png").exists()


@pytest.mark.parametrize("output", [None, "a.mp4", "./"])
def test_force_restarts_video_with_corrupt_resume_state(kgen, fake_executor, output):
    write_rows(VIDEO_ROW | {"output": output})
    fake_executor.interrupt_after(2)
    kgen(BATCH_COMMAND, code=130)
    (state_path,) = Path().rglob("state.json")
    state_path.write_text("{")
    assert "state.json is damaged" in kgen(BATCH_COMMAND, code=1).err
    assert kgen(f"{BATCH_COMMAND} --force").records[0]["frames"] == 3


def test_stale_lock_is_removed_when_outputs_are_current(kgen, fake_executor, home):
    write_rows({"prompt": "a"})
    kgen(BATCH_COMMAND)
    initial_files = set(home.iterdir())
    Path(".kgen-0.lock").touch()
    assert get_generated_paths(kgen(BATCH_COMMAND)) == [] and set(home.iterdir()) == initial_files


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a"},
        {"prompt": "a", "output": "a.png"},
        {"prompt": "{a|b} <lora:ink:1>", "lora": None, "output": "a.png"},
        VIDEO_ROW | {"output": "a.gif"},
    ],
)
def test_lora_replaced_while_its_row_is_queued_fails_the_row(kgen, fake_executor, monkeypatch, row):
    Path("loras").mkdir()
    monkeypatch.setenv("KGEN_LORA_DIR", "loras")
    lora_path = Path("loras/ink.safetensors")
    write_lora(create_lora_layers(BUILT_IN_DIRECTORY), lora_path, "peft")
    write_rows({"lora": str(lora_path)} | row)

    def run_after_replacement(_, plan, on_event):
        overwrite_lora()
        fake_executor.run(plan, on_event)

    with monkeypatch.context() as patched:
        patched.setattr(Executor, "run_plan", run_after_replacement)
        assert "changed after the batch started" in kgen(BATCH_COMMAND, code=1).err
    assert not [*Path().glob("a*.png"), *Path().glob("a.gif")]
    assert len(get_generated_paths(kgen(f"{BATCH_COMMAND} --update"))) == 1


@pytest.mark.parametrize("flags", ["", "-s 4 --negative rain", "--style anime -n 2"])
def test_similar_rows_are_listed_as_if_each_were_alone(kgen, flags):
    rows = [
        {"prompt": "a lake", "seed": 1, "negative": "fog"},
        {"prompt": "(hills:1.2)", "seed": "2", "negative": "fog"},
        {"prompt": "{dunes|cliffs}", "seed": 3, "negative": "fog"},
        {"prompt": "a lake", "seed": 5, "style": "cartoon"},
        {"prompt": "the sea", "seed": 6},
    ]

    def list_results(*rows):
        write_rows(*rows)
        records = kgen(f"{BATCH_COMMAND} --dry-run {flags}").records
        return [record | {"line": None} for record in records]

    assert list_results(*rows) == [record for row in rows for record in list_results(row)]


@pytest.mark.parametrize(
    "keys", [{"seed": -2}, {"seed": "x"}, {"prompt": 7}, {"prompt": "a" * 10_001}]
)
def test_invalid_prompt_or_seed_is_rejected_after_a_similar_row(kgen, keys):
    write_rows({"prompt": "a", "seed": 1}, {"prompt": "b", "seed": 1} | keys)
    assert f"line 2: {min(keys)}: " in kgen(f"{BATCH_COMMAND} --dry-run", code=2).err
