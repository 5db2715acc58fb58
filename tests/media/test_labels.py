import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageOps

from kgen.media.labels import draw_label, wrap_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sampler=dpmpp_2m_karras", ["sampler=", "dpmpp_2m_karras"]),
        ("style=impressionistically", ["style=", "impressionistically"]),
        ("steps=4, seed=7", ["steps=4,", "seed=7"]),
        (
            "watercolours_checkpoint5000.safetensors",
            ["watercolours_", "checkpoint5000.", "safetensors"],
        ),
        ("watercolour " * 9, ["watercolour", "watercolour", "watercolour..."]),
    ],
)
def test_lines_break_between_words(text, expected):
    assert wrap_text(text, 112, 3) == expected


@given(st.lists(st.text("abcdefgh", min_size=1, max_size=16), min_size=1, max_size=6))
def test_no_word_is_split(words):
    lines = wrap_text(" ".join(words), 112, 6)
    assert " ".join(lines).split() == words


def test_a_long_word_is_drawn_in_a_font_that_fits():
    right_edges = [
        ImageOps.invert(draw_label([("impressionistically", "black")], width)).getbbox()[2]
        for width in (100, 400)
    ]
    assert right_edges[0] < 100 < right_edges[1]


def test_text_without_spaces_is_wrapped():
    lines = wrap_text("x" * 50, 112, 9)
    assert len(lines) > 2 and "".join(lines) == "x" * 50
