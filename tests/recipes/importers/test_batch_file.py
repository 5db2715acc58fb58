"""Parsing of batch files and pasted prompts in every supported format."""

import csv
import io
import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgen.errors import InputError
from kgen.recipes.importers.batch_file import parse_rows
from kgen.recipes.importers.key_aliases import find_misspelled_key, normalize_key
from kgen.tasks.registry import ROW_KEYS

EXPECTED_ROW = {"prompt": "a lake, at dawn", "seed": "7"}
PARAMETERS = (
    "a (misty:1.2) lake\nNegative prompt: boats, piers\n"
    "Steps: 9, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 3.5, Seed: 21, Size: 96x48"
)
EXPECTED_JOB = {
    "prompt": "a (misty:1.2) lake",
    "negative": "boats, piers",
    "steps": 9,
    "sampler": "dpmpp-2m-karras",
    "guidance": 3.5,
    "seed": 21,
    "size": "96x48",
}


def parse_values(text, name="-"):
    return [row.values for row in parse_rows(text, Path(name), ROW_KEYS)]


def set_stdin(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


@pytest.mark.parametrize("name", ["-", "a.txt", "a.csv", "a.tsv"])
@pytest.mark.parametrize(
    "text",
    [
        'prompt,seed\n"a lake, at dawn",7',
        'Prompt, Seed\n"a lake, at dawn" , 7\n',
        "seed\tprompt\n7\ta lake, at dawn\t\n",
        "prompt;seed\na lake, at dawn;７",
        "prompt;seed\na lake, at dawn;7E+00",
        "sep=;\nPrompt *;Seed (optional)\na lake, at dawn;7",
        'Prompts,\nSpring set, version 2\n,\nprompt,seed\n"a lake, at dawn",7',
        '# prompt, size\nprompt,seed\n# hills,3\n"a lake, at dawn",7\n// "open quote',
        'prompt,seed\n"a lake, at dawn",7\nprompt,seed\n',
        "```\n| prompt | seed |\n|:---|---:|\n| a lake, at dawn | 7 |\n```",
    ],
)
def test_table_is_detected_with_any_file_name(text, name):
    assert parse_values(text, name) == [EXPECTED_ROW]


@pytest.mark.parametrize("name", ["-", "a.txt", "a.csv", "a.tsv"])
def test_one_column_is_not_split(name):
    rows = parse_values('Prompt\na lake, at dawn; mist\n"the ""open"" sea"\n', name)
    assert rows == [{"prompt": "a lake, at dawn; mist"}, {"prompt": 'the "open" sea'}]


cells = st.text(st.sampled_from('ab ,;\t"|\n#'), min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_quoted_csv_round_trip(rows, delimiter):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    writer.writerows([("id", "prompt", "note"), *((n, *row) for n, row in enumerate(rows))])
    assert parse_values(file.getvalue()) == [
        {"prompt": prompt, "unused": {"id": str(n), "note": note}}
        for n, (prompt, note) in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("# set one\n#\n## two\nlake\n  // hills\n//sea", ["lake"]),
        ("sky in #ff8800 // dusk", ["sky in #ff8800 // dusk"]),
        ('"#sunset"\n"a lake, # 5"\n"STOP"', ["#sunset", "a lake, # 5", '"STOP"']),
        ("recipe, food photo\nstyle, model, seed", ["recipe, food photo", "style, model, seed"]),
        ("a lake -- at dawn --wow\n{a|b} sea", ["a lake -- at dawn --wow", "{a|b} sea"]),
        ('{"a"|"b"} sign\nSteps: 9', ['{"a"|"b"} sign', "Steps: 9"]),
        ('// jobs\n{"prompt": "#1"}\n# {"prompt": "b"}', ["#1"]),
    ],
)
def test_comments_are_removed_and_prompts_kept(text, prompts):
    assert parse_values(text) == [{"prompt": prompt} for prompt in prompts]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lake\n#sunset over dunes", "line 2: its # could start a comment or be part of a prompt"),
        ("a lake # too dark", "line 1: its # could"),
        ("a lake\t7", "line 1: .*a table's row or a prompt"),
        ("prompt, elegant, 4k\nhills", "line 1: .*a table's header or a prompt"),
        ("lake\nprompt\nhills", "line 2: .*a table's header or a prompt"),
        (f"hills\n{PARAMETERS}\nsea", "line 1: .*several prompts, or one"),
        ("prompt,seed\nlake,1.000", "line 2: seed: 1.000 could be 1000 or 1;"),
        ("prompt,seed\nlake,1.23457E+12", "line 2: seed: .* may have lost digits"),
        ("prompt,seed\nlake,1\nTotal,1", "line 3: .*a row of totals or a job"),
        ("text,seed\nlake,1", "line 1: .*a table's header, but names no prompt"),
        ("id,prompt,topic\n1,a lake, at dawn", "line 2: a cell has no column"),
        ("Title\npromt,seed\nlake,1", "line 2: promt: unknown key; did you mean prompt"),
        ("prompt,cfg,Guidance\nlake,1,2", "guidance is given twice"),
        ('--prompt "a lake --steps 4', "line 1: --prompt lacks its closing quote"),
        ('{"prompt": "a", "styles": ["anime", "sketch"]}', "one style"),
        ('{"prompt": "a", "init_images": ["AAAA"]}', "give `task` and `image`"),
    ],
)
def test_ambiguous_input_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        parse_values(text)


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("--prompt a child's \\(toy\\) --steps=4", {"prompt": "a child's \\(toy\\)", "steps": "4"}),
        ('--prompt "a \\"b\\" --c" --no-fast', {"prompt": 'a "b" --c', "fast": False}),
        ("--negative-prompt 'fog' --prompt “sea”", {"negative": "fog", "prompt": "sea"}),
        ("sea --ar 3:2 --no fog", {"prompt": "sea", "aspect": "3:2", "negative": "fog"}),
        ("sea --lora a --lora b:2", {"prompt": "sea", "lora": ["a", "b:2"]}),
        ("sea --n_iter 2 --batch_size 3 --seed -1", {"prompt": "sea", "count": 6, "seed": "-1"}),
        ("--prompt sea --tiling true", {"prompt": "sea", "unused": {"tiling": "true"}}),
    ],
)
def test_flag_line_parsing(line, values):
    assert parse_values(f"hills\n{line}") == [{"prompt": "hills"}, values]


@pytest.mark.parametrize(
    "text",
    [
        PARAMETERS,
        f"parameters\n\n{PARAMETERS}, Version: v1.10.1\nTemplate: a {{b|c}}\n",
        PARAMETERS.replace(": ", ":\xa0").replace("Negative ", "Negative\xa0"),
        "Prompt: " + PARAMETERS.replace("\n", " "),
        PARAMETERS.replace("2M, Schedule type: Karras", "2M Karras").replace("\n", "\r\n"),
        PARAMETERS + ', Lora hashes: "a: 01, Seed: 5", Hashes: {"a": "1", "Size": "2"}, ENSD: 3',
        PARAMETERS + ", Denoising strength: 0.4, Hires upscale: 2, Batch size: 4, VAE: x.pt",
        '--prompt "a (misty:1.2) lake" --negative_prompt boats, piers --steps 9 --cfg_scale 3.5 '
        '--sampler_name "DPM++ 2M Karras" --seed 21 --width 96 --height 48',
    ],
)
def test_webui_parameters_parse_as_one_job(kgen, monkeypatch, text):
    for command in ("batch -", "txt2img -"):
        set_stdin(monkeypatch, text)
        (job,) = kgen(f"{command} -m mini --dry-run --json").records
        assert {key: job[key] for key in EXPECTED_JOB} == EXPECTED_JOB


def test_multiple_parameters_blocks():
    rows = parse_values(
        f"first line\n\n{PARAMETERS}\n\nsea\nSteps: 3, Seed: 4, Model: sd_xl_base_1.0"
    )
    assert rows[0]["prompt"] == "first line\n" + EXPECTED_JOB["prompt"]
    assert rows[1:] == [{"prompt": "sea", "steps": "3", "seed": "4", "model": "sdxl"}]
    assert parse_values("a\nNegative prompt: b\nc\nNegative prompt: d\ne") == [
        {"prompt": "a", "negative": "b"}, {"prompt": "c", "negative": "d"}, {"prompt": "e"},
    ]  # fmt: skip


def test_flags_override_pasted_settings_and_literal_disables_parsing(kgen, photo):
    text = PARAMETERS + ", Denoising strength: 0.4, Hires upscale: 2"
    outcome = kgen("img2img photo.png -m mini --steps 5 --dry-run --json", text)
    (job,) = outcome.records
    assert (job["steps"], job["strength"], job["seed"]) == (5, 0.4, 21)
    assert "Hires upscale" in outcome.err
    assert kgen("txt2img -m mini --literal --dry-run --json", text).records[0]["prompt"] == text


def test_webui_api_json(kgen):
    job = {
        "prompt": "sea", "sampler_index": "Euler", "sampler_name": "Euler a", "seed": -1,
        "scheduler": "SGM Uniform", "styles": [], "n_iter": 2, "denoising_strength": 0.7,
        "override_settings": {"sd_model_checkpoint": "mini [0a1b]", "CLIP_stop_at_last_layers": 2},
    }  # fmt: skip
    Path("a.json").write_text(json.dumps(job))
    first, second = kgen("batch a.json --dry-run --json").records
    keys = "sampler", "spacing", "model", "clip_skip", "unused"
    assert [first[key] for key in keys] == [
        "euler-a", "trailing", "mini", 2, {"denoising_strength": 0.7},
    ]  # fmt: skip
    assert first["path"] != second["path"]


def test_unsupported_schedule_type_is_unused():
    (row,) = parse_values("sea\nSteps: 3, Sampler: Euler, Schedule type: Exponential")
    assert row["unused"] == {"Schedule type": "Exponential"}


def test_unused_columns_are_reported_once_and_do_not_regenerate(kgen):
    command = "batch a.csv -m mini --steps 1 --size 16x16 --json"
    Path("a.csv").write_text(",Prompt,Topic\n0,lake,water\n1,hills,land\n")
    outcome = kgen(command)
    assert [row["unused"]["Topic"] for row in outcome.records] == ["water", "land"]
    assert outcome.err.count("column 1, Topic") == 1
    Path("a.csv").write_text("Prompt,Topic\nlake,wet\nhills,dry\n")
    rerun_rows = [(row["skipped"], row["unused"]) for row in kgen(command).records]
    assert rerun_rows == [(True, {"Topic": "wet"}), (True, {"Topic": "dry"})]


@pytest.mark.parametrize("column", ["sead", "Seeds", "stpes", "Guidence", "negatve prompt", "with"])
def test_misspelled_key_is_reported_once(kgen, column):
    Path("a.csv").write_text(f"prompt,{column}\n" + "lake,3\n" * 30)
    (error,) = kgen("batch a.csv", code=2).err.splitlines()
    assert "line 1" in error and "did you mean" in error


def test_common_columns_are_not_misspellings():
    columns = "id no name title topic category challenge note notes tags type date status country"
    assert not [
        name for name in columns.split() if find_misspelled_key(normalize_key(name), ROW_KEYS)
    ]
    assert parse_values("prompt,seed,speed\nlake,1,2")[0]["unused"] == {"speed": "2"}


def test_row_cannot_set_run_options(kgen):
    Path("a.jsonl").write_text('{"prompt": "a", "safe": true}')
    assert "safe" in kgen("batch a.jsonl", code=2).err


@pytest.mark.parametrize(
    ("aspect", "equivalent"), [("1,5", "3:2"), ("2,39:1", "2.39"), ("16:09:00", "16:9")]
)
def test_spreadsheet_number_formats(kgen, aspect, equivalent):
    Path("a.csv").write_text(
        f"prompt;aspect;seed\nlake;{aspect};1.234.567\nlake;{equivalent};1234567"
    )
    first, second = kgen("batch a.csv --dry-run --json").records
    assert (first["size"], first["seed"]) == (second["size"], second["seed"])


def test_ambiguous_comma_aspect_is_rejected(kgen):
    assert "16:9 or 16.9" in kgen("txt2img a --aspect 16,9", code=2).err


@pytest.mark.parametrize(
    ("alias", "sampler"),
    [
        ("DPM++ 2M", "dpmpp-2m"),
        ("dpm++2m karras", "dpmpp-2m-karras"),
        ("DPM++ 2M SDE Karras", "dpmpp-2m-sde"),
        ("euler_ancestral", "euler-a"),
        ("uni_pc", "unipc"),
    ],
)
def test_sampler_aliases(kgen, alias, sampler):
    assert kgen("txt2img a --dry-run --json --sampler", alias).records[0]["sampler"] == sampler


def test_flags_clear_row_values(kgen):
    row = {"prompt": "a (b)", "seed": 2**40, "fast": True, "literal": True}
    row |= {"lora": "absent", "vae": "absent", "refiner": "mini-refiner", "refiner_from": 0.5}
    Path("a.jsonl").write_text(json.dumps(row))
    flags = "-s -1 --no-fast --no-literal --lora none --vae none --refiner none"
    (job,) = kgen(f"batch a.jsonl {flags} --dry-run --json").records
    assert job.get("seed") != 2**40 and job.keys() & row.keys() <= {"prompt", "seed"}


@given(st.lists(st.sampled_from([*'",;\t\n #{}[]:|', "prompt", "--seed", *PARAMETERS.split()])))
def test_any_text_parses_or_reports_line_number(parts):
    try:
        assert all(parse_values("".join(parts)))
    except InputError as error:
        assert str(error).startswith("-, line ")
