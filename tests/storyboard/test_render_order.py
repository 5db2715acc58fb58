"""Tests the order in which a storyboard's shots are rendered."""

from itertools import groupby
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from kgen.tasks.storyboard_shots import get_render_order


def create_shots(model_keys, joins):
    """`joins` has a character between each two shots: > continues, < arrives, ~ dissolves."""
    return [
        SimpleNamespace(
            model_key=None if model_key == "-" else model_key,
            continues=index > 0 and joins[index - 1] == ">",
            arrives=joins[index : index + 1] == "<",
            dissolve_count=joins[index : index + 1] == "~",
        )
        for index, model_key in enumerate(model_keys)
    ]


def list_loaded_models(model_keys, joins):
    order = get_render_order(create_shots(model_keys, joins), range(len(model_keys)))
    return "".join(key for key, _ in groupby(model_keys[i] for i in order if model_keys[i] != "-"))


@given(st.lists(st.tuples(st.sampled_from("abc-"), st.sampled_from("|~<>")), min_size=1))
def test_each_shot_is_rendered_once_after_its_dependencies(pairs):
    model_keys, joins = ("".join(characters) for characters in zip(*pairs, strict=True))
    shots = create_shots(model_keys, joins[:-1])
    order = get_render_order(shots, range(len(shots)))
    assert sorted(order) == list(range(len(shots)))
    for index, shot in enumerate(shots):
        assert not shot.continues or order.index(index - 1) < order.index(index)
        assert not shot.arrives or order.index(index + 1) < order.index(index)
    assert sorted(list_loaded_models(model_keys, "|" * len(shots))) == sorted({*model_keys} - {"-"})


def test_model_is_loaded_twice_only_if_dependencies_require_it():
    assert list_loaded_models("aba", "|>") == "ba"
    assert list_loaded_models("abab", "<|<") == "ba"
    assert list_loaded_models("a-ba", "|>>") == "ba"
    assert list_loaded_models("aba", ">>") == "aba"


def test_one_scene_needs_only_the_shots_that_it_depends_on():
    shots = create_shots("aaaaaa", "|>~<|")
    assert get_render_order(shots, [2]) == [1, 2, 4, 3]
    assert get_render_order(shots, [5]) == [5]
