import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgen.errors import InputError
from kgen.recipes.prompts.emphasis import (
    escape_emphasis,
    get_emphasis_warnings,
    parse_emphasis,
    strip_emphasis,
)
from kgen.recipes.prompts.language import map_non_latin_spans
from tests.support import get_max_pixel_difference, load_model_family

SQUARE_BRACKET_WEIGHT = round(1 / 1.1, 6)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a (x) [y]", [[("a ", 1), ("x", 1.1), (" ", 1), ("y", SQUARE_BRACKET_WEIGHT)]]),
        ("(x:1.3)(y: -.5 )", [[("x", 1.3), ("y", -0.5)]]),
        ("(x)1.3, ((y)2).4", [[("x", 1.3), (", ", 1), ("y", 0.8)]]),
        ("(x)1984 (y)1.8mm 1)2", [[("x", 1.1), ("1984 ", 1), ("y", 1.1), ("1.8mm 1)2", 1)]]),
        ("(x:1e1)", [[("x:1e1", 1.1)]]),
        ("((x:1.5))", [[("x", 1.65)]]),
        ("[(x)]", [[("x", 1)]]),
        ("a (x", [[("a ", 1), ("x", 1.1)]]),
        ("x) y] z:2)", [[("x) y] z:2)", 1)]]),
        (r"\(\)\[\]\\ a\b", [[(r"()[]\ ab", 1)]]),
        ("(x:big)", [[("x:big", 1.1)]]),
        ("(frame 16:9)", [[("frame 16", 9)]]),
        ("[note: fog]", [[("note: fog", SQUARE_BRACKET_WEIGHT)]]),
        ("[(x:0.5)]", [[("x", round(0.5 / 1.1, 6))]]),
        ("a AND b:0.6", [[("a AND b:0.6", 1)]]),
        ("a BREAK b BREAKS break", [[("a ", 1)], [(" b BREAKS break", 1)]]),
        ("BREAK a BREAK BREAK b BREAK ", [[], [(" a ", 1)], [(" ", 1)], [(" b ", 1)]]),
        ("(a BREAK b)", [[("a ", 1.1)], [(" b", 1.1)]]),
    ],
)
def test_grammar(prompt, expected):
    assert parse_emphasis(prompt) == expected


@pytest.mark.parametrize(
    "prompt", ["(x:1.2.3)", "[x:0.5]", "[a:b:0.5]", "[a::10]", "[a|b]", "(x:999)", "(" * 9999 + "x"]
)
def test_unsupported_syntax_is_rejected(kgen, prompt):
    assert "--literal" in kgen("txt2img -m mini --dry-run", prompt, code=2).err
    kgen("txt2img -m mini --dry-run --literal", prompt)


def test_ambiguous_syntax_produces_warnings():
    assert "weight 9" in get_emphasis_warnings("(frame 16:9)")[0]
    assert "AND" in get_emphasis_warnings("a AND b:0.6")[0]
    assert not get_emphasis_warnings("sand and (sea:1.5), 16:9")


PROMPT_STRATEGY = st.lists(st.sampled_from([*"()[]\\: |.a1", "BREAK", ":1.2)", "\n"])).map("".join)


@given(PROMPT_STRATEGY)
def test_escaped_text_parses_literally(text):
    assert parse_emphasis(escape_emphasis(text)) == [[(text, 1)]]


@given(PROMPT_STRATEGY)
def test_stripping_emphasis_preserves_letters(text):
    try:
        stripped = strip_emphasis(text)
    except InputError:
        return
    assert stripped.count("a") == text.count("a")


@given(st.lists(st.integers(5, 15).map(lambda n: n / 10), max_size=6))
def test_nested_weights_multiply(weights):
    prompt = "(" * len(weights) + "x" + "".join(f":{weight})" for weight in weights)
    assert parse_emphasis(prompt)[0][0].weight == pytest.approx(
        float(torch.tensor(weights).prod()), 1e-4
    )


def test_weights_scale_their_own_tokens_in_any_chunk(sdxl):
    model = load_model_family(sdxl)
    filler = "sea " * 80
    unweighted, weighted = (
        model.get_prompt_embeds(filler + suffix) for suffix in ("fog lake", "(fog:1.5) lake")
    )
    expected = unweighted["context"].clone()
    expected[77 + 1 + 5] *= 1.5
    torch.testing.assert_close(weighted["context"], expected)
    assert torch.equal(weighted["pooled"], unweighted["pooled"])


def test_sd15_keeps_each_chunks_mean(stable_diffusion_factory):
    model = load_model_family(stable_diffusion_factory("sd15"))
    unweighted, weighted = (
        model.get_prompt_embeds(text)["context"] for text in ("fog lake", "(fog:1.5) lake")
    )
    torch.testing.assert_close(weighted.mean(), unweighted.mean())
    torch.testing.assert_close(weighted[1] / unweighted[1], 1.5 * weighted[2] / unweighted[2])


def test_break_starts_a_chunk(sdxl):
    model = load_model_family(sdxl)
    chunk_embeds = [model.get_prompt_embeds(text)["context"] for text in ("fog", "lake")]
    torch.testing.assert_close(
        model.get_prompt_embeds("fog BREAK lake")["context"], torch.cat(chunk_embeds)
    )


def test_emphasis_affects_generated_images(kgen, sdxl, kandinsky):
    def generate_image(model, prompt, *flags):
        return kgen("txt2img -s 1 --steps 3 --size 64x64 -m", model, prompt, *flags)

    baseline = generate_image(sdxl, "a foggy lake").image
    assert get_max_pixel_difference(generate_image(sdxl, "a (foggy:1) lake").image, baseline) == 0
    assert get_max_pixel_difference(generate_image(sdxl, "a (foggy:1.9) lake").image, baseline) > 0
    literal = generate_image(sdxl, "a (foggy) lake", "--literal").image
    assert get_max_pixel_difference(literal, generate_image(sdxl, r"a \(foggy\) lake").image) == 0
    weighted_result = generate_image(kandinsky, "a (lake:1.5)")
    assert "no weights" in weighted_result.err
    assert (
        get_max_pixel_difference(weighted_result.image, generate_image(kandinsky, "a lake").image)
        == 0
    )


def test_emphasis_does_not_bypass_content_filter(kgen):
    assert "nude" in kgen("txt2img 'n(u)de' -m mini --safe", code=2).err


def test_translation_preserves_emphasis():
    translated = map_non_latin_spans("(кот:1.2) и [пёс] BREAK лес", lambda text: "x" * len(text))
    assert translated == "(xxx:1.2) и [xxx] BREAK xxx"
    assert map_non_latin_spans("(chat)1.3 gris", lambda _: "x", True) == "(x)1.3 x"
