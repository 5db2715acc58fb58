"""Tests of `id` and `@id`, by which rows read each other's results."""

import io
import json
import random
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.batch.support import BATCH_COMMAND, VIDEO_ROW, get_generated_paths, read_png_files
from tests.support import write_rows

PIPELINE = """
# Each row comes before the one that it reads.
- task: upscale
  model: lanczos
  image: @wide
  output: large.png
- {id: wide, task: outpaint, model: mini, steps: 1, image: "@draft", prompt: hills, right: 8}
- id: draft
  prompt: hills
  model: mini
  steps: 1
  size: 32x32
"""


def build_reader(row_id, source_id, **keys):
    return {"id": row_id, "task": "img2img", "image": f"@{source_id}", "prompt": "a"} | keys


def test_a_pipeline_reads_its_own_results_after_the_output_directory_changes(kgen):
    Path("jobs.yaml").write_text(PIPELINE)
    for seed, directory in enumerate(("first", "second")):
        draft, wide, large = kgen(f"batch jobs.yaml -s {seed} -o {directory}/ --json").records
        assert [row["line"] for row in (draft, wide, large)] == [8, 7, 3]
        assert (draft["id"], wide["id"]) == ("draft", "wide")
        assert Path(wide["image"]) == Path(draft["path"]).absolute()
        assert Path(large["image"]).parent.name == directory
        assert Image.open(f"{directory}/large.png").size == (80, 64)
    assert get_generated_paths(kgen("batch jobs.yaml -s 1 -o second/ --json")) == []


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"prompt": "a"}, build_reader("b", "nonesuch")], "line 2: @nonesuch: no row has the id"),
        ([{"id": "draft", "prompt": "a"}, build_reader("b", "darft")], "did you mean draft?"),
        ([build_reader("a", "a")], "line 1: the rows form a cycle: @a reads @a;"),
        (
            [build_reader(*pair) for pair in ("dc", "ab", "bc", "ca")],
            "line 2: the rows form a cycle: @a reads @b reads @c reads @a;",
        ),
        (
            [{"id": "a", "prompt": "a"}, build_reader("b", "a"), {"id": "a", "prompt": "b"}],
            "line 3: line 1 also has the id a",
        ),
        ([{"id": "a", "prompt": "a", "count": 3}, build_reader("b", "a")], "line 1 makes 3"),
        ([{"id": "a"} | VIDEO_ROW, build_reader("b", "a")], "line 2: image: @a is a video"),
        (
            [{"id": "a", "prompt": "a"}, {"task": "vid2vid", "video": "@a", "prompt": "a"}],
            "line 2: video: @a is an image",
        ),
        ([build_reader("b", "a"), {"id": "a", "prompt": "a", "seed": -2}], "line 2: seed"),
    ],
)
def test_an_invalid_graph_gives_one_error_with_its_line(kgen, fake_executor, rows, expected):
    write_rows(*rows)
    (message,) = kgen(BATCH_COMMAND, code=2).err.splitlines()
    assert expected in message and not fake_executor.generated_keys


def test_references_work_in_lists_with_weights_scenes_and_recipe_files(kgen):
    Path("film.yaml").write_text("image: @a\ndepth: @a\nscenes: [{prompt: a}]")
    write_rows(
        {"prompt": "a", "reference": ["@a:0.5"], "model": "sdxl"},
        {"scenes": [{"prompt": "a", "image": "@a"}], "audio": "@2"},
        {"recipe": "film.yaml", "ID": 2},
        {"id": "a", "prompt": "a", "output": "a.png"},
    )
    records = {row["line"]: row for row in kgen("batch rows.jsonl --dry-run --json").records}
    assert list(records) == [4, 1, 3, 2]
    source = str(Path("a.png").absolute())
    assert records[1]["reference"] == [f"{source}:0.5"]
    assert records[3]["image"] == records[3]["depth"] == records[2]["scenes"][0]["image"] == source
    assert records[2]["audio"] == str(Path(records[3]["path"]).absolute())


def test_a_file_named_with_an_at_sign_and_repeated_ids_still_work(kgen, fake_executor, photo):
    photo.save("@2x.png")
    write_rows(*(build_reader("group", "2x.png", seed=seed) for seed in range(2)))
    assert len(get_generated_paths(kgen(BATCH_COMMAND))) == 2


def test_reading_a_result_by_its_path_under_an_earlier_output_gets_a_note(kgen, fake_executor):
    write_rows({"prompt": "a", "output": "a.png"}, build_reader("b", "", image="first/a.png"))
    assert "@id" not in kgen(f"{BATCH_COMMAND} -o first/").err
    assert "but line 1 now writes second/a.png" in kgen(f"{BATCH_COMMAND} -o second/").err


def test_a_long_chain_in_reverse_order_is_sorted(kgen):
    length = sys.getrecursionlimit() + 1
    row = {"task": "upscale", "model": "lanczos"}
    readers = [row | {"id": n, "image": f"@{n + 1}", "output": f"{n}.png"} for n in range(length)]
    write_rows(*readers, {"id": length, "prompt": "a", "model": "mini"})
    records = kgen("batch rows.jsonl --dry-run --json").records
    assert [row["line"] for row in records] == list(range(length + 1, 0, -1))


@pytest.mark.parametrize("name", ["jobs.yaml", "jobs.txt", "-"])
def test_yaml_keeps_text_as_typed_and_supports_merge_keys(kgen, monkeypatch, name):
    text = "---\n- &first\n  prompt: no\n  aspect: 16:9\n- <<: *first\n  prompt: 1984\n- a lake\n"
    Path(name).write_text(text)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    records = kgen("batch -m mini --dry-run --json", name).records
    assert [(row["line"], row["prompt"]) for row in records] == [
        (2, "no"),
        (5, "1984"),
        (7, "a lake"),
    ]
    assert records[0]["size"] == records[1]["size"] != records[2]["size"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("- prompt: a\n- prompt: b\n  sead: 1", "line 2: sead: unknown key"),
        ("- a lake #sunset", "line 1: #sunset could start a comment"),
        ("- prompt: a\n  output: {id}.png", "line 2: "),
        ("- [a, b]", "line 1: should be a prompt"),
        ("prompt: a lake", "should be a list of rows"),
        ("[]", "has no rows"),
    ],
)
def test_invalid_yaml_batch_is_rejected(kgen, text, expected):
    Path("jobs.yaml").write_text(text)
    assert expected in kgen("batch jobs.yaml", code=2).err


def test_compare_reads_a_yaml_list_of_prompts(kgen):
    Path("prompts.yaml").write_text("- a lake\n- prompt: hills")
    records = kgen("compare prompts.yaml -m mini --vary steps=1,2 --dry-run --json").records
    assert sorted(row["prompt"] for row in records) == ["a lake", "a lake", "hills", "hills"]


def set_random_sources(rng, row, rows):
    """Make `row` read up to two images with a lower ID, which keeps the graph acyclic."""
    for key in ("task", "image", "control", "control_image"):
        row.pop(key, None)
    source_ids = [other["id"] for other in rows if other["id"] < row["id"]]
    if source_ids and rng.random() < 0.8:
        row |= {"task": "img2img", "image": f"@{rng.choice(source_ids)}"}
        if rng.random() < 0.4:
            row |= {"control": "depth", "control_image": f"@{rng.choice(source_ids)}"}


def apply_random_edit(rng, rows, new_id):
    row = rng.choice(rows) if rows else None
    match rng.choice(["add", "prompt", "seed", "rewire", "remove", "lose"]) if rows[3:] else "add":
        case "add":
            output = rng.choice([None, "{id}.png", f"named/{new_id}.png", "{id}-{seed}.png"])
            rows.append(
                {"id": new_id, "prompt": rng.choice("ab"), "seed": new_id, "output": output}
            )
            set_random_sources(rng, rows[-1], rows)
        case "prompt":
            row["prompt"] = rng.choice("ab")
        case "seed":
            row["seed"] = row["id"] + 100 * rng.randrange(2)
        case "rewire":
            set_random_sources(rng, row, rows)
        case "remove":
            rows.remove(row)
            for reader in rows:
                if f"@{row['id']}" in reader.values():
                    set_random_sources(rng, reader, rows)
        case "lose" if paths := sorted(Path("out").rglob("*.png")):
            rng.choice(paths).unlink()
    rng.shuffle(rows)


@pytest.mark.parametrize("seed", range(4))
def test_edited_and_interrupted_graphs_end_as_one_clean_run_does(kgen, fake_executor, seed):
    rng, rows = random.Random(seed), []
    for step in range(12):
        apply_random_edit(rng, rows, step)
        write_rows(*rows)
        fake_executor.interrupt_after(-1)
        kgen(f"{BATCH_COMMAND} -o clean-{step}/")
        expected_files, initial_files = read_png_files(f"clean-{step}"), read_png_files("out")
        assert len(expected_files) == len(rows)
        outdated_count = len(expected_files.items() - initial_files.items())
        fake_executor.generated_keys.clear()
        command = f"{BATCH_COMMAND} -o out/ --update"
        if outdated_count and rng.random() < 0.6:
            fake_executor.interrupt_after(rng.randrange(outdated_count))
            kgen(command, code=130)
            if rng.random() < 0.4:
                continue  # The next edit applies to a partly updated batch.
        fake_executor.interrupt_after(-1)
        kgen(command)
        assert expected_files.items() <= read_png_files("out").items(), json.dumps(rows)
        assert len(fake_executor.generated_keys) == outdated_count, json.dumps(rows)
