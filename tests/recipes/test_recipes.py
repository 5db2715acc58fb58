"""Parsing and validation of recipes and flags."""

import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgen.core.types import PromptPair, Size
from kgen.errors import InputError
from kgen.models.catalog import MODELS
from kgen.recipes.examples import load_examples
from kgen.recipes.merge import load_animation_job
from kgen.recipes.prompts.styles import load_styles
from kgen.recipes.schedule import Schedule
from kgen.recipes.yaml_loader import YamlDocument

VALID_RECIPE = "size: 854x480\nscenes:\n  - prompt: café at dawn\n    camera: zoom-in\n"


def load_recipe(text, encoding="utf-8", **flags):
    Path("r.yaml").write_bytes(text.encode(encoding))
    return load_animation_job(YamlDocument(Path("r.yaml")), flags)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (VALID_RECIPE, "utf-8-sig"),
        (VALID_RECIPE, "utf-16"),
        (VALID_RECIPE, "utf-16-be"),
        (VALID_RECIPE.replace("\n", "  \n\n"), "utf-8"),
        (VALID_RECIPE.replace("camera: zoom-in", "<<: [{camera: zoom-in}, {camera: up}]"), "utf-8"),
        (VALID_RECIPE + "    <<: {camera: up}\n", "utf-8"),
        (VALID_RECIPE.replace("zoom-in", "{z: 0.35, x: }"), "utf-8"),
        (VALID_RECIPE.replace("\n", "\r\n"), "utf-8"),
        (VALID_RECIPE.replace("dawn", "dawn # early").replace("zoom-in", "zoom-in #slow"), "utf-8"),
        (VALID_RECIPE.replace("zoom-in", "Zoom In"), "utf-8"),
        (VALID_RECIPE.replace("zoom-in", "[zoom_in]"), "utf-8"),
        (VALID_RECIPE.replace("854x480", "854 × 480"), "utf-8"),
        ("image:\n" + VALID_RECIPE + "    seconds:\n    style: ~\n", "utf-8"),
    ],
)
def test_equivalent_syntax_gives_same_job(text, encoding):
    assert load_recipe(text, encoding).model_dump() == load_recipe(VALID_RECIPE).model_dump()


def test_scalars_bypass_yaml_implicit_typing():
    job = load_recipe("aspect: 16:9\nscenes:\n- prompt: no\n- prompt: 1984\n- prompt: 1.10\n")
    assert job.aspect == 16 / 9
    assert [scene.prompt for scene in job.scenes] == ["no", "1984", "1.10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_RECIPE + "    secnds: 2\n", "line 5: secnds: unknown key; did you mean seconds"),
        (VALID_RECIPE + "size: 64x64\n", "line 5: size is given twice"),
        (VALID_RECIPE + "fps: 0\n", "line 5: fps: should be greater than or equal to 1"),
        (VALID_RECIPE.replace("café", "note: café"), "line 3: .*quotes around"),
        (VALID_RECIPE.replace("zoom-in", "zoomin"), "line 4: camera: .*did you mean zoom-in"),
        (VALID_RECIPE.replace("zoom-in", "{x: 2^t}"), r"line 4: .*\*\*"),
        (VALID_RECIPE + "strength: 0,35\n", "line 5: strength: .*decimal point"),
        (VALID_RECIPE + "fps: 240\n" + "aspect: 1:1\n", "size or an aspect"),
        (VALID_RECIPE.replace("    camera", "\tcamera"), "line 4: .*a tab"),
        (VALID_RECIPE.replace("  ", "\xa0\xa0"), "line 3: .*special space"),
        (VALID_RECIPE.replace("    camera", "  \xa0\xa0camera"), "line 4: .*special space"),
        (VALID_RECIPE.replace("size: ", "size:\xa0"), "line 1: a special space follows"),
        (VALID_RECIPE.replace("- ", "– "), "line 3: .*plain hyphen"),
        (f"```yaml\n{VALID_RECIPE}```\n", "line 1: delete the ```"),
        (VALID_RECIPE.replace("café", "\x1b[2J"), "line 3: .*control code 0x1b"),
        (VALID_RECIPE.replace("café at dawn", "[red]"), "line 3: prompt: .*quotes around"),
        (VALID_RECIPE.replace("café", "!wow"), "line 3: .*quotes around"),
        (VALID_RECIPE.replace("café", "!!wow"), "line 3: .*quotes around text that starts with !"),
        (VALID_RECIPE.replace("café", "&co"), "line 3: .*quotes around text that starts with &"),
        (VALID_RECIPE.replace("café", "#café"), "line 3: #café could start a comment.*quotes"),
        (VALID_RECIPE + "negative: red #f00, fog\n", "line 5: #f00, could start a comment"),
        (VALID_RECIPE.replace("café at dawn", "{a|b}"), "line 3: .*quotes around .*braces"),
        (VALID_RECIPE.replace("zoom-in", "{x:0.1}"), "line 4: .*space after each colon"),
        (VALID_RECIPE.replace("zoom-in", "{x: 0,5}"), "line 4: .*decimal point"),
        ("scenes: [{prompt: a lake, at dawn}]", "line 1: 'at dawn' .*holds a comma"),
        ("scenes:\n  prompt: a lake\n", "line 1: scenes: should be a list"),
        (VALID_RECIPE + f"image: {'a' * 300}.png\n", "line 5: image: .*too long"),
        ("scenes: []\n", "line 1: scenes: "),
        ("", "kgen init"),
        ("a: &a [*a]\n", "past"),
        (
            "a: &a0 [x]\n" + "".join(f"a{n}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "past",
        ),
        ("scenes: [{seconds: 86400}]\n", "limit of 500000 frames"),
    ],
)
def test_error_includes_line_number(text, message):
    with pytest.raises(InputError, match=message):
        load_recipe(text)


@pytest.mark.parametrize(
    ("extra_line", "message"),
    [
        (
            "strength: 35",
            "line 5: strength: scene 1: strength is 35 at t = 0; keep it within 0 to 1",
        ),
        ("    guidance: 30*t", "line 5: guidance: scene 1: guidance is 51.25"),
        ("  - camera: {x: 99}", "line 5: camera: scene 2: x is 99"),
        ("  - speed: 1/t", "line 5: speed: scene 2: '1/t' has no value"),
        ("  - seconds: 0.001", "line 5: seconds: scene 2: it is shorter than a frame"),
        ("  - prompt: a [b|c]", "line 5: scenes: [b|c] would change"),
        ("sampler: eulr", "line 5: sampler: there is no sampler 'eulr'; did you mean euler?"),
        ("model: minni", "line 5: model: 'minni' is no model"),
        ("image: absent.png", "line 5: image: cannot read"),
        ("audio: absent.mp3", "line 5: audio: cannot read"),
        ("depth: mdas", "line 5: depth: 'mdas' is no depth model"),
        ("lora: absent.safetensors", "line 5: lora: "),
    ],
)
def test_planning_error_includes_line_number(kgen, extra_line, message):
    Path("r.yaml").write_text(VALID_RECIPE + extra_line, "utf-8")
    assert f"r.yaml, {message}" in kgen("animate r.yaml", code=2).err


def test_flag_error_does_not_name_recipe(kgen):
    Path("r.yaml").write_text(VALID_RECIPE + "strength: 0.5", "utf-8")
    assert "r.yaml" not in kgen("animate r.yaml --strength 2", code=2).err


def test_legacy_encoding_is_rejected():
    with pytest.raises(InputError, match="save it as UTF-8"):
        load_recipe(VALID_RECIPE, "cp1252")


def test_flag_overrides_recipe_in_every_scene():
    job = load_recipe(VALID_RECIPE + "    steps: 9\n    strength: 0.9\n", steps=4, aspect="1:1")
    (scene,) = job.resolve_scenes()
    assert (scene.steps, scene.strength(0), job.size, job.aspect) == (4, 0.9, None, 1)


def test_paths_are_relative_to_the_recipe(home):
    (home / "project/custom").mkdir(parents=True)
    (home / "project/custom/model_index.json").touch()
    # It has no model config, so it does not shadow the catalog name.
    (home / "project/midas").mkdir()
    (home / "project/r.yaml").write_text(
        "image: a.png\nmodel: custom\ndepth: midas\n" + VALID_RECIPE
    )
    job = load_animation_job(YamlDocument(Path("project/r.yaml")), {})
    assert (job.image, job.model, job.depth) == (
        home / "project/a.png",
        str(home / "project/custom"),
        "midas",
    )


@pytest.mark.parametrize(
    ("source", "t", "value"),
    [
        ("0.3", 9, 0.3),
        ("3*sin(2*pi*t)", 0.25, 3),
        ("where(t < 1, 2, 5)", 1, 5),
        ("1 if t > 2 else -t**2", 2, -4),
        ({"0": "0.3", "2.5": "0.6"}, 1.25, 0.45),
        ({3: 1, 1: 5}, 0, 5),
        ({3: 1, 1: 5}, 7, 1),
    ],
)
def test_schedule_evaluation(source, t, value):
    assert Schedule(source)(t) == pytest.approx(value)


@pytest.mark.parametrize(
    "source",
    [
        "__import__('os')",
        "t.real",
        "'a'*9",
        "[1][0]",
        "lambda: 1",
        "9**9**9**9",
        "1/t",
        "sin",
        "sin()",
        "nan",
        "1<<99",
        "(" * 900 + "1",
        {},
        {"a": 1},
    ],
)
def test_schedules_reject_non_arithmetic(source):
    with pytest.raises(InputError):
        Schedule(source)(0)


@given(st.text("0123456789t+-*/%(),.<> sinpe", max_size=16), st.floats(0, 100))
def test_any_expression_gives_a_number_or_a_clear_error(text, t):
    try:
        assert math.isfinite(Schedule(text)(t))
    except InputError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("ratio", "size"),
    [
        (1, (1024, 1024)),
        (16 / 9, (1344, 768)),
        (9 / 16, (768, 1344)),
        (2 / 3, (832, 1216)),
        (3 / 2, (1216, 832)),
        (9, (2048, 512)),
    ],
)
def test_aspect_ratio_buckets(ratio, size):
    assert (
        MODELS["sdxl"].get_bucket_size(ratio) == MODELS["kandinsky3"].get_bucket_size(ratio) == size
    )


@given(st.floats(1 / 4, 4))
def test_bucket_approximates_ratio_and_model_area(ratio):
    size = MODELS["sdxl"].get_bucket_size(ratio)
    assert size == size.round_up(64)
    # The tolerance is half the largest log-ratio gap between buckets.
    assert abs(math.log(size.width / size.height / ratio)) < 0.08
    assert 0.89 < size.pixels / Size(1024, 1024).pixels <= 1


def test_builtin_and_user_defined_styles(monkeypatch):
    assert len(load_styles()) == 16 + 1  # including "none"
    Path("mine.yaml").write_text("Ink Wash: {prompt: ink on rice paper, negative: colour}\n")
    monkeypatch.setenv("KGEN_STYLES", str(Path("mine.yaml").absolute()))
    assert load_styles()["ink-wash"].apply(PromptPair("a {0} crane", "text")) == (
        "a {0} crane, ink on rice paper",
        "text, colour",
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.csv", 'name,prompt,negative_prompt\n-- inks --,,\nInk Wash,"ink {prompt}, wet",hue\n'),
        ("s.CSV", "Name;Prompt;Negative prompt;By\nInk wash;ink {prompt}, wet;{prompt}, hue;me"),
        (
            "s.json",
            '[{"name": "Ink Wash", "prompt": "ink {prompt}, wet", "negative_prompt": "hue"}]',
        ),
    ],
)
def test_third_party_style_formats(monkeypatch, name, text):
    Path(name).write_text(text, "utf-8-sig")
    monkeypatch.setenv("KGEN_STYLES", str(Path(name).absolute()))
    assert load_styles()["ink-wash"].apply(PromptPair("crane", "text")) == (
        "ink crane, wet",
        "text, hue",
    )


def test_yaml_alias_repeats_prompt():
    job = load_recipe("scenes:\n- prompt: &usual a lake\n- prompt: *usual\n")
    assert [scene.prompt for scene in job.scenes] == ["a lake"] * 2


def test_fractional_frame_rate(kgen):
    assert load_recipe(VALID_RECIPE + "fps: 30000/1001").fps == 30000 / 1001
    assert len(kgen("animate r.yaml --fps 25/2 --dry-run --json").records) == 50


@pytest.mark.parametrize("key", ["strength", "guidance"])
def test_error_suggests_global_time_keyframes(kgen, key):
    scenes = "fps: 2\nscenes: [{prompt: a, seconds: 2}, {seconds: 3}]\n"
    Path("r.yaml").write_text(scenes + f"{key}: {{0: 0.2, 2: 0.6, 3: 0.6, 4: 0.3}}")
    error_text = kgen("animate r.yaml", code=2).err
    assert "line 3" in error_text
    Path("r.yaml").write_text(scenes + error_text.split("`")[1])
    assert [frame[key] for frame in kgen("animate r.yaml --dry-run --json").records] == (
        pytest.approx([0.2, 0.3, 0.4, 0.5, 0.6, 0.6, 0.6, 0.45, 0.3, 0.3])
    )


@pytest.mark.parametrize(
    ("line", "max_strength"), [("", 0.75), ("arrival: 0.5", 0.5), ("arrival: 0", 0.3)]
)
def test_prompt_transition_peak_strength(kgen, line, max_strength):
    Path("r.yaml").write_text(f"strength: 0.3\nscenes: [{{prompt: a}}, {{prompt: b}}]\n{line}")
    frames = kgen("animate r.yaml --dry-run --json").records
    assert max(frame["repaint"] for frame in frames) == max_strength


@pytest.mark.parametrize("name", load_examples())
def test_every_example_plans(kgen, photo, name):
    assert kgen(f"init {name}").out == "scenes.yaml\n"
    extra_flags = "--preview --image photo.png" if name == "parallax" else ""
    assert len(kgen(f"animate scenes.yaml --dry-run --json {extra_flags}").records) >= 144
