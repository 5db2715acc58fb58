import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from kgen.errors import InputError
from kgen.recipes.prompts.emphasis import parse_emphasis
from kgen.recipes.prompts.wildcards import (
    escape_wildcards,
    expand_prompt,
    has_wildcards,
    unescape_wildcards,
)

SMALL_IMAGE_FLAGS = "-m mini --steps 2 --size 32x32"


def write_lists(directory="wildcards", **lists):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name, text in lists.items():
        Path(directory, f"{name}.txt").write_text(text, "utf-8-sig", newline="\r\n")


def count_expansions(text, seed_count=60):
    return Counter(expand_prompt(text, str(seed)) for seed in range(seed_count))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a { red | blue }", {"a red", "a blue"}),
        ("{a|{b|c}d|}", {"a", "bd", "cd", ""}),
        ("{a|b}{a|b}", {"aa", "ab", "ba", "bb"}),
        ("{{a|b}} {c} {d|", {"{a} {c} {d|", "{b} {c} {d|"}),
        ("{2$$a|b}", {"a, b", "b, a"}),
        ("{1-2$$ and $$a|b}", {"a", "b", "a and b", "b and a"}),
        ("{0::a|(b:1.2)}", {"(b:1.2)"}),
        (r"\{a|b} \__c__ ___ a|b", {r"\{a|b} \__c__ ___ a|b"}),
        ("__Land__", {"#ff8800 hills", "calm sea", "wild sea"}),
        ("{2$$__sea/mood__}", {"calm, wild", "wild, calm"}),
    ],
)
def test_grammar(text, expected):
    write_lists(land="# places\n#off\n\n#ff8800 hills\n__mood__ sea \n")
    write_lists("wildcards/sea", mood="calm\nwild")
    assert count_expansions(text).keys() == expected


def test_weights_set_probabilities():
    assert count_expansions("{3::a|b}", 1000)["a"] == pytest.approx(750, abs=45)


def test_choice_is_independent_of_surrounding_text():
    for seed in "0123456789":
        assert (
            expand_prompt("{x|y} and {a|b|c}", seed)[-1] == expand_prompt("sea, {a|b|c}", seed)[-1]
        )


@given(st.lists(st.sampled_from([*"{}|\\a( ", "__", "_", "__a__"])).map("".join))
def test_escaping_preserves_text_and_disables_wildcards(text):
    escaped = escape_wildcards(text)
    assert not has_wildcards(escaped) and parse_emphasis(escaped) == parse_emphasis(
        text
    ) == parse_emphasis(unescape_wildcards(escaped))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{a|0::__absent__}", "no word list __absent__ in .*wildcards"),
        ("__outer__", "no word list __innr__.*did you mean inner"),
        ("__x/../../secret__", "no word list"),
        ("__empty__", "is empty"),
        ("__loop__", "names itself"),
        ("{9$$__long__} " * 500, "past the limit of 10000 characters"),
    ],
)
def test_errors_are_raised_for_any_seed(text, message):
    write_lists(outer="a\n__innr__", inner="b", empty="# c", loop="__loop__" * 9, long="x" * 9000)
    write_lists("wildcards/x", a="a")
    write_lists(".", secret="s")
    with pytest.raises(InputError, match=message):
        expand_prompt(text, "1")


def test_each_image_expands_by_its_seed_and_replays_without_lists(kgen, monkeypatch):
    write_lists("lists", land="hills\ndesert dunes\nthe sea\nsnowy mountains", hour="dawn\nnight")
    monkeypatch.setenv("KGEN_WILDCARD_DIR", "lists")
    Path("styles.yaml").write_text("timed: {prompt: '{prompt} at __hour__'}")
    monkeypatch.setenv("KGEN_STYLES", str(Path("styles.yaml").absolute()))
    flags = f"{SMALL_IMAGE_FLAGS} --style timed --negative '{{fog|rain}}' --json"
    original_records = kgen(f"txt2img __land__ {flags} -s 1 --count 4").records
    assert len({row["prompt"] for row in original_records}) > 1
    assert not any(
        has_wildcards(json.dumps([row["prompt"], row["negative"]])) for row in original_records
    )
    Path("a.txt").write_text("__land__")
    batch_records = kgen(f"batch a.txt {flags} -s 1 --count 4 --batch-size 1").records
    single_records = kgen(f"txt2img __land__ {flags} -s 4").records
    shutil.rmtree("lists")
    Path("again.jsonl").write_text(kgen("info --json", original_records[3]["path"]).out)
    replayed_records = kgen("batch again.jsonl --json").records
    contents = {
        Path(rows[-1]["path"]).read_bytes()
        for rows in (original_records, batch_records, single_records, replayed_records)
    }
    assert len(contents) == 1


def test_finished_batch_with_random_seeds_is_skipped(kgen):
    Path("a.txt").write_text("{hills|dunes|sea|peaks} at {dawn|noon|night}\n" * 3)
    command = f"batch a.txt {SMALL_IMAGE_FLAGS} --json"
    assert len(kgen(command).records) == 3
    assert [row["skipped"] for row in kgen(command).records] == [True] * 3


def test_video_scenes_share_wildcard_choices(kgen):
    Path("r.yaml").write_text(
        "fps: 1\nscenes:\n"
        + "".join(f"- {{prompt: '{{a|b|c|d}} {hour}', seconds: 1}}\n" for hour in ("dawn", "noon"))
    )
    first_prompts = set()
    for seed in range(6):
        dawn, noon = kgen(f"animate r.yaml -m mini -s {seed} --dry-run --json").records
        assert dawn["prompt"][0] == noon["prompt"][0]
        first_prompts.add(dawn["prompt"])
    assert len(first_prompts) > 1


def test_literal_disables_wildcards_and_unknown_embedding_is_rejected(kgen):
    text = "{a|b} __c__ embedding:d"
    assert kgen("txt2img --literal --dry-run --json", text).records[0]["prompt"] == text
    assert "no embedding d" in kgen("txt2img a --negative (embedding:d:1.2)", code=2).err
    kgen("txt2img '(embedding:1.2) word embedding: a diagram' --dry-run")


def test_content_filter_checks_expanded_list_entries(kgen):
    write_lists(thing="nude")
    assert "nude" in kgen("txt2img __thing__ -m mini --safe", code=2).err


def test_metadata_of_0_3_0_replays_wildcard_syntax_as_text(kgen):
    prompt = "{hills|sea} __dawn__ (snowy)1.9 embedding:x"
    job = {"task": "txt2img", "model": "mini", "size": "32x32", "seed": 3, "steps": 2}
    chunks = PngImagePlugin.PngInfo()
    metadata = {"format": 1, "kgen": "0.3.0", "job": job | {"prompt": prompt}, "read": []}
    chunks.add_text("kgen", json.dumps(metadata))
    Image.new("RGB", (8, 8)).save("old.png", pnginfo=chunks)
    Path("again.jsonl").write_text(kgen("info old.png --json").out)
    (row,) = kgen("batch again.jsonl --json").records
    spans = [("{hills|sea} __dawn__ ", 1), ("snowy", 1.1), ("1.9 embedding:x", 1)]
    # A video's resume state stores a digest of this resolved prompt.
    assert row["read"]["prompt"].startswith(spans[0][0])
    assert parse_emphasis(row["read"]["prompt"]) == [spans]
