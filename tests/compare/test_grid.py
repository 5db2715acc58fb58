import hashlib
import json
import threading
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from kgen.compare import prompts
from kgen.compare.axes import parse_axes
from kgen.models.catalog import ModelSource
from tests.support import write_rows


@pytest.mark.parametrize(
    ("argument", "key", "values"),
    [
        ("steps=10, 20,", "steps", "10|20"),
        ("steps=1-3,8", "steps", "1|2|3|8"),
        ("steps=10..30 (+10)", "steps", "10|20|30"),
        ("steps=30-10(10)", "steps", "30|20|10"),
        ("steps=1-10 [3]", "steps", "1|6|10"),
        ("strength=0-0.3 (+0.1)", "strength", "0|0.1|0.2|0.3"),
        ("CFG scale=1-2[3]", "guidance", "1|1.5|2"),
        ("clip-skip=1,2,1", "clip_skip", "1|2"),
        ("lora=None,ink:-1-1 [3]", "lora", "none|ink:-1|ink:0|ink:1"),
        ("model=1-5,sdxl", "model", "1-5|sdxl"),
        ("aspect=16:9,1:1", "aspect", "16:9|1:1"),
        ('negative=,"dark, blurry",a=b', "negative", "none|dark, blurry|a=b"),
    ],
)
def test_parse_axes_expands_lists_and_ranges(argument, key, values):
    assert parse_axes([argument]) == {key: values.split("|")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lake", "two values or more"),
        ("lake --vary steps", "a key and its values"),
        ("lake --vary gudance=1,2", "did you mean guidance"),
        ("lake --vary guidance=1-2.5", "how 1-2.5 is divided"),
        ("lake --vary 'steps=1-5 (+0)'", "how 1-5 is divided"),
        ("lake --vary seed=1-99999999999", "past the limit"),
        ("lake --vary seed=1-100 --vary steps=1-100", "past the limit"),
        ("lake --vary steps=1,2 --count 100000", "past the limit"),
        ("lake --vary steps=1,2 --vary cfg=1,2 --vary seed=1,2 --vary fast=no,yes", "up to 3"),
        ("lake --vary steps=1,900", "steps=900"),
        ("lake --vary steps=1,2 --steps 3", "not both"),
        ("lake --vary guidance=5,5.0", "same as guidance=5"),
        ("lake --vary strength=0,1", "txt2img has no strength"),
        ("lake --vary task=txt2img,txt2vid", "images and videos"),
        ("lake --vary steps=1,2 -o sheet.png", "a study is a directory"),
        ("lake --vary steps=1,2 -o -", "a study is a directory"),
        ("promts.csv --vary steps=1,2", "cannot read promts.csv"),
        ("prompts.csv --vary size=32x32,8000x8000", "prompts.csv, line 2, with size=8000x8000"),
    ],
)
def test_invalid_arguments_fail_before_any_output_is_written(
    kgen, home, eight_prompts, arguments, message
):
    assert message in kgen(f"compare {arguments} -m mini", code=2).err
    assert [path.name for path in home.iterdir()] == ["prompts.csv"]


def run_dry(kgen, arguments):
    return kgen(f"compare {arguments} -m mini --dry-run --json").records


def test_seeds_are_shared_across_variants_and_stable_per_prompt(kgen, home):
    def count_seeds(*lines):
        Path("a.txt").write_text("\n".join(lines))
        records = run_dry(kgen, "a.txt --vary steps=1,2 --count 2")
        return Counter((record["prompt"], record["seed"]) for record in records)

    original_seeds, extended_seeds = (
        count_seeds("dunes", "sea"),
        count_seeds("hills", "sea", "dunes", "sea"),
    )
    assert set(extended_seeds.values()) == {2} and len({seed for _, seed in extended_seeds}) == 8
    assert original_seeds < extended_seeds
    assert not (home / "study").exists()


def test_seeds_are_variants_only_without_other_axes(kgen):
    assert [record["variant"] for record in run_dry(kgen, "sea --vary seed=4,5")] == [
        {"seed": n} for n in "45"
    ]
    records = run_dry(kgen, "sea --vary seed=4,5 --vary steps=1,2 --count 2")
    assert [(record["variant"], record["seed"]) for record in records] == [
        ({"steps": steps}, seed) for steps in "12" for seed in (4, 5, 6)
    ]


def test_variant_values_override_row_values(kgen):
    write_rows({"prompt": "sea", "size": "64x32", "negative": "fog", "output": "x.png"})
    arguments = "--vary aspect=1:1 --vary negative=none --vary 'prompt={prompt},calm {prompt}'"
    records = run_dry(kgen, f"rows.jsonl {arguments}")
    assert [(record["prompt"], record["size"], record.get("negative")) for record in records] == [
        ("sea", "256x256", None),
        ("calm sea", "256x256", None),
    ]


def test_parti_prompts_are_verified_cached_and_sampled(kgen, home, monkeypatch):
    lines = [f'"Lake" (no. {n})\t{"XYZ"[n % 3] if n < 30 else "X"}\tBasic\t' for n in range(90)]
    Path("p.tsv").write_text("\n".join(["Prompt\tCategory\tChallenge\tNote", *lines]))
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    command = "compare parti --vary steps=1,2 -m mini --size 32x32"
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=home)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/p.tsv"
        monkeypatch.setattr(prompts, "PARTI_SOURCE", ModelSource(url, "0" * 64))
        assert "checksum" in kgen(command, code=1).err
        digest = hashlib.sha256(Path("p.tsv").read_bytes()).hexdigest()
        monkeypatch.setattr(prompts, "PARTI_SOURCE", ModelSource(url, digest))
        assert "Yu et al" in kgen(f"{command} --sample 3").err
        server.shutdown()
    # This fails if the larger sample drops any of the first three prompts.
    kgen(f"{command} --sample 6")
    cases = json.loads(Path("study/study.json").read_text())["cases"]
    assert [case["category"] for case in cases] == list("XXYYZZ")
    assert all(case["prompt"].startswith('"Lake" (no. ') for case in cases)
    assert len(kgen(f"{command} --dry-run --json").records) == 120
    for page in ("report.html", "ballot/index.html"):
        assert "Yu et al" in Path("study", page).read_text()
