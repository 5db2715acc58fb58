"""Tests of output templates, in `-o` and in a row's `output`."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgen.api import make
from kgen.storage.templates import MAX_VALUE_BYTES, parse_template
from tests.batch.support import BATCH_COMMAND, VIDEO_ROW, get_generated_paths, read_png_files
from tests.support import write_rows

pytestmark = pytest.mark.usefixtures("fake_executor")

IMAGE_COMMAND = "txt2img 'The sea' -m mini --steps 1 --size 16x16 -s 7"
UNSAFE_VALUES = [
    "../../up", "..", ".", "/etc/name", "a/b", "a\\b", "C:\\a", "~", "line\nbreak", "\0", "-rf",
    "x" * 1000, "海" * 1000, "{seed}%d", ".kgen-batch", "\x1b[31m", "NUL",
]  # fmt: skip


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("sea_%04d.png", ["sea_0001.png", "sea_0002.png"]),
        ("{seed}.png", ["7.png", "8.png"]),
        ("{model}/{prompt}-{index:02}.jpg", ["mini/the-sea-01.jpg", "mini/the-sea-02.jpg"]),
        ("{sampler}_{size}_{Seed}", ["dpmpp-2m_16x16_7.png", "dpmpp-2m_16x16_8.png"]),
        ("{model}/", ["mini/the-sea-7.png", "mini/the-sea-8.png"]),
        ("{{seed}}%%04d.png", ["{seed}%04d-1.png", "{seed}%04d-2.png"]),
        (
            "50%done a%20dog {1} {a,b} {{.png",
            [f"50%done a%20dog {{1}} {{a,b}} {{{{-{n}.png" for n in "12"],
        ),
    ],
)
def test_a_command_and_a_batch_render_the_same_names(kgen, template, expected):
    assert kgen(f"{IMAGE_COMMAND} -n 2 -o", template).out.splitlines() == expected
    assert all(Path(name).is_file() for name in expected)
    if not template.endswith("/"):
        write_rows({"prompt": "The sea", "seed": 7, "count": 2, "output": template})
        assert get_generated_paths(kgen(f"{BATCH_COMMAND} -o a/")) == [f"a/{n}" for n in expected]
        paths = get_generated_paths(kgen(f"{BATCH_COMMAND} -o", f"b/{template}"))
        assert paths == [f"b/{name}" for name in expected]


def test_an_existing_directory_with_braces_is_literal(kgen):
    Path("{draft} 5%04d").mkdir()
    assert kgen(IMAGE_COMMAND, "-o", "{draft} 5%04d/{seed}.png").out == "{draft} 5%04d/7.png\n"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-n 2 -o {prompt}.png", "names 2 results the-sea.png"),
        ("-o {sead}.png", "did you mean {seed}?"),
        ("-o {draft}.png", "write {{draft}} for literal braces"),
        ("-o {seed:x}.png", "padded with zeros"),
        ("-o {seed}.mp4", "should end in .png"),
        ("-n 2 -o {index}.png", "2.png exists"),
    ],
)
def test_an_invalid_template_is_rejected_before_any_work(kgen, fake_executor, flags, expected):
    Path("2.png").touch()
    assert expected in kgen(f"{IMAGE_COMMAND} {flags}", code=2).err
    assert not fake_executor.generated_keys


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            [{"prompt": "a", "topic": "x/y"}, {"prompt": "b", "topic": "x y"}],
            "line 1 also writes x-y",
        ),
        ([{"prompt": "a", "topic": "x", "count": 2}], "two of its results are named x.png"),
        ([{"prompt": "a", "topic": "x"}, {"prompt": "b"}], "line 2: {topic}.png: this job has no"),
    ],
)
def test_a_batch_rejects_a_shared_name_or_a_missing_column(kgen, fake_executor, rows, expected):
    write_rows(*rows)
    assert expected in kgen(BATCH_COMMAND, "-o", "{topic}.png", code=2).err
    assert not fake_executor.generated_keys


def test_columns_ids_and_indices_name_images_and_videos(kgen):
    write_rows(
        {"task": "img2img", "image": "@b", "prompt": "a", "id": "a", "Shot name": "Wide shot"},
        {"prompt": "b", "id": "b", "Shot name": "Été", "note": "x"},
        VIDEO_ROW | {"id": "c", "Shot name": 1.5},
    )
    result = kgen(BATCH_COMMAND, "-o", "out/{index}-{id}-{shot name}")
    expected = ["out/1-a-Wide-shot.png", "out/2-b-Été.png", "out/3-c-1.5.mp4"]
    assert get_generated_paths(result) == expected and "not used: note\n" in result.err


def test_unsafe_values_stay_inside_the_output_directory(kgen, home):
    write_rows(*({"prompt": "a", "id": value, "topic": value} for value in UNSAFE_VALUES))
    paths = get_generated_paths(kgen(BATCH_COMMAND, "-o", "out/{topic}/{id}-{index}.png"))
    assert len(paths) == len(UNSAFE_VALUES)
    assert sorted(home.parent.rglob("*.png")) == sorted(home / path for path in paths)
    assert all(Path(path).parent.parent == Path("out") for path in paths)
    for index, prompt in enumerate(("../../up", "a/b\nc", "x" * 1000)):
        path = kgen("txt2img -m mini -o", f"../x/{{prompt}}{index}.png", prompt).out.strip()
        assert Path(path).resolve().parent == home.parent / "x"


@given(st.text() | st.text("./\\~-a \n"), st.text("./"))
def test_any_values_give_one_safe_path_component(first, second):
    name = parse_template("{a}{b}/").render_path({"a": first, "b": second}, "").removesuffix("/")
    assert name.isprintable() and not set(name) & set('/\\:*?"<>|{}%~ ')
    assert name[0] not in ".-" and len(name.encode()) <= 2 * MAX_VALUE_BYTES + 2


@pytest.mark.parametrize("template", ["{seed}.png", "{seed}/", "{index}-{prompt}.png"])
def test_a_second_run_finds_names_that_depend_on_random_seeds(kgen, template):
    row = {"prompt": "{a|b|c|d} {e|f|g|h}"}
    write_rows(row | {"count": 2}, row, {"prompt": "a"}, {"prompt": "a"})
    command = f"{BATCH_COMMAND} -o out/{template}"
    first_path, *other_paths = get_generated_paths(kgen(command))
    assert len(other_paths) == 4 and get_generated_paths(kgen(command)) == []
    Path(first_path).unlink()
    assert len(get_generated_paths(kgen(command))) == 1 and len(read_png_files()) == 5


def test_an_edited_row_with_an_id_keeps_its_random_seed(kgen):
    command = f"{BATCH_COMMAND} -o {{id}}-{{seed}}.png --update"
    write_rows({"id": "a", "prompt": "a lake"})
    paths = get_generated_paths(kgen(command))
    write_rows({"id": "a", "prompt": "hills"})
    assert get_generated_paths(kgen(command)) == paths


def test_a_video_is_named_by_its_random_seed(kgen, fake_executor):
    Path("a.yaml").write_text(json.dumps(VIDEO_ROW))
    command = "animate a.yaml -m mini --size 16x16 --json -o {prompt}-{seed}.gif"
    (record,) = kgen(command).records
    assert record["path"] == f"hills-{record['seed']}.gif"
    assert fake_executor.generated_keys[0][1] == record["seed"]
    assert "--resume needs --seed" in kgen(f"{command} --resume", code=2).err


def test_the_api_takes_a_template_and_a_batch_size(fake_executor, monkeypatch):
    batch_sizes = []

    def record_batch_size(_, plan, on_event):
        batch_sizes.append(plan.image_spec.batch_size)
        fake_executor.run(plan, on_event)

    monkeypatch.setattr("kgen.runtime.executor.Executor.run_plan", record_batch_size)
    results = make(prompt="a", model="mini", seed=1, count=2, batch_size=2, output="{seed}.png")
    assert [row["path"] for row in results] == ["1.png", "2.png"] and batch_sizes == [2]
    with pytest.raises(ValueError, match="batch_size"):
        make(prompt="a", batch_size=0)
