"""Dynamic Prompts' syntax beyond plain variants and text files."""

import json
import os
import unicodedata
from collections import Counter
from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from kgen.errors import InputError
from kgen.recipes.prompts import wildcard_lists
from kgen.recipes.prompts.emphasis import strip_emphasis
from kgen.recipes.prompts.wildcards import escape_wildcards, expand_prompt, has_wildcards

PACK = """\
looks:
  light: &light [soft, hard]
  alias: *light
  année: [né 日本]
  scalars: [1984, no, 1.50, null]
  single: one {1|2}
  unquoted:
    - {2$$a|b}
    - [dim]
  weighted: ["6::a", {text: b, weight: 3}, {content: c}, "0::d"]
  twice: [a]
  twice: [b]
  toy:
    - |
      # Usage: __looks/toy(figure=fox)__
      #Steps: 35
      a ${figure} toy,  # trailing comment
      __looks/single__
  colon:
    - style: bold
base: &base {x: [a], y: [b], 1234: 5678, flurp: 12345}
derived: {<<: *base, y: [c]}
"""
FILES = {
    "color.txt": "red\nblue",
    "Dutch Art/painters, women.txt": "Ruysch",
    "Dutch Art/old/l'école (1).TXT": "Hals",
    "Dutch Art/empty.txt": "",
    "Dutch Art/.hidden/copy.txt": "hidden",
    unicodedata.normalize("NFD", "crème brûlée.txt"): "dessert",
    "clothes.txt": "${season:summer} hat, ${season:summer} coat",
    "local.txt": "${c?=green}${c}",
    "film.txt": "Tri-X\t# Classic, grainy\n0::never",
    "broken/typo.txt": "0.000001::__absent__\nfine",
    "pack.yaml": PACK,
    "sub/flat.json": '["j", 2]',
    "sub/nested.JSON": '{"a": {"b": [{"text": "k", "weight": 2}]}}',
    "sub/short.yml": "- y",
}


def write_files(files, directory="wildcards"):
    for name, text in files.items():
        (path := Path(directory, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8-sig", newline="\r\n")


def expand_seeds(text, seed_count=40):
    return [expand_prompt(text, str(seed), seed) for seed in range(seed_count)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("__Dutch Art/painters, women__", {"Ruysch"}),
        (r"__dutch art\old\L'école (1)__ __crème brûlée__s", {"Hals desserts"}),
        ("__Dutch Art/*__", {"Ruysch", "Hals"}),
        ("__**/old/**__ __col*__", {"Hals red", "Hals blue"}),
        ("{2$$__Dutch Art/**__}", {"Ruysch, Hals", "Hals, Ruysch"}),
        ("__broken/*__", {"fine"}),
        ("__film____film_____film__ {__film__}", {"Tri-XTri-X_Tri-X Tri-X"}),
        ("__{film|flat}__", {"Tri-X", "j", "2"}),
        ("${kind=light} __looks/${kind}__", {"soft", "hard"}),
        ("__looks/alias__", {"soft", "hard"}),
        ("__année__ __sub/a/b__ __short__", {"né 日本 k y"}),
        ("__looks/scalars__", {"1984", "no", "1.50"}),
        ("__looks/unquoted__", {"a, b", "b, a", "[dim]"}),
        ("__looks/twice__", {"a", "b"}),
        ("__derived/*__", {"a", "c"}),
        ("__looks/toy(figure=fox)__", {"a fox toy, one 1", "a fox toy, one 2"}),
        ("${c=!__color__} a ${c} ${c}", {"a red red", "a blue blue"}),
        ("${c={a|b}}${c}${c}", {"aa", "ab", "ba", "bb"}),
        ("${c} ${c=a}${c=${c}b}${c?=x} $${c} ${d:{e|e}}${f:}", {"ab $ab e"}),
        ("__local__ ${c:unset}", {"green unset"}),
        ("${c=red}__local__", {"red"}),
        ("__clothes__", {"summer hat, summer coat"}),
        ("${season=!{a|b}}__clothes__", {"a hat, a coat", "b hat, b coat"}),
        (
            "${season=a}__clothes(x=1, season=(${season}:1.2), b)__",
            {"(a:1.2), b hat, (a:1.2), b coat"},
        ),
        ("{-2$$+$$a|b}", {"a", "b", "a+b", "b+a"}),
        ("{1-$$|$$__color__}", {"red", "blue", "red|blue", "blue|red"}),
        ("{2$${1$$a|a}|b}", {"a, b", "b, a"}),
        ("{~.5::a|1.::b}", {"a", "b"}),
        ("%{art of ..., framed$$__film__}", {"art of Tri-X, framed"}),
        ("# top\n{\n  a\n  # | b\n  #| c\n  | d  # note\n}\nend", {"a end", "d end"}),
        ("room # 5, {F#|F#} major #tag # note", {"room # 5, F# major #tag"}),
    ],
)
def test_template_gives_expected_prompts(text, expected):
    write_files(FILES)
    assert set(expand_seeds(text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "a fox # on snow\n#sunset",
        "snake__case and other__words",
        "<lora:a__b:1> <lora:c__d:1>",
        "fill __ in __ the ____ blanks ^__^ -__- >__<",
        "costs ${5}, 100%{off} {@user} {{masterpiece}}",
        '{"subject": {"name": "a fox"}}',
        r"\${c} $\{c} \__Dutch Art/painters__",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert not has_wildcards(text)
    assert expand_prompt(text, "1") == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{a|b|c} {a|b|c}", ["b a", "a a", "c b"]),
        ("{3-1$$ & $$a|b|c}", ["c", "a & b", "b & c & a"]),
        ("{1-9$$a|b|c}", ["c, a, b", "b, c, a", "a, c, b"]),
        ("__land__, __LAND__", ["wet dunes, hills", "calm sea, forest", "peaks, dry dunes"]),
        ("{2$$__land__}", ["peaks, wet dunes", "dry dunes, calm sea", "dry dunes, hills"]),
        ("${5|10},  {a|\nb} {x} #1", ["$10,  a {x} #1", "$5,  a {x} #1", "$10,  a {x} #1"]),
        ("{@ann|@bob|@cy} C# {a|b}", ["@bob C# b", "@cy C# a", "@cy C# b"]),
        ("{3$$3::a|0.5::b|0::e|{c|d}}", ["d, a, b", "b, a, d", "a, c, b"]),
    ],
)
def test_seeds_give_the_choices_of_0_4_0(text, expected):
    land = "hills\n{wet|dry} dunes\n__mood__ sea\npeaks\nforest"
    write_files({"land.txt": land, "sea/mood.txt": "calm\nwild\nfrozen"})
    assert [expand_prompt(text, f"{seed} prompt") for seed in (1, 2, 3)] == expected


@pytest.mark.parametrize(
    ("text", "cycle"),
    [
        ("{@a|b|c} __@color__", ["a red", "b blue", "c red", "a blue", "b red", "c blue"]),
        ("{@a|{b|c}}", ["a", "b", "a", "c"]),
        ("{@1-2$$$$a|b}", ["a", "b", "a, b", "b, a"]),
        ("{@3$$-$$a|b|c|d}", ["-".join(order) for order in permutations("abcd", 3)]),
    ],
)
def test_cyclical_sampler_advances_with_the_seed(text, cycle):
    write_files(FILES)
    assert expand_seeds(text, 2 * len(cycle)) == 2 * cycle


def test_pack_weights_apply_to_sampling_without_replacement():
    write_files(FILES)
    counts = Counter(expand_seeds("{2$$__looks/weighted__}", 2000))
    weights = {"a": 0.6, "b": 0.3, "c": 0.1}
    expected = {
        f"{x}, {y}": 2000 * weights[x] * weights[y] / (1 - weights[x])
        for x, y in permutations(weights, 2)
    }
    assert counts == pytest.approx(expected, abs=60)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{a|0::${typo}}", r"variable \$\{typo\} is not set"),
        ("${c=${c}}${c}", r"variable \$\{c\} is not set"),
        ("__looks/toy__", r"pack.yaml: the variable \$\{figure\}"),
        ("${c={a|b} ${c}", "no closing brace"),
        ("${c=a|b}${c}", "needs braces around its options"),
        ("${my color=red}", "needs a variable name"),
        ("{1,2$$a|b}", "needs a count"),
        ("{% for x in y %}", "Jinja2"),
        ("__Dutch Art/paintres, women__", "did you mean Dutch Art/painters, women"),
        ("__Dutch Art__", r"__Dutch Art/\*__ takes all"),
        ("__pack__", "named by their keys"),
        ("__nothing/*__", "correct the pattern"),
        ("__base/flurp__", "no word list"),
        ("__y__", "could be base/y or derived/y"),
        ("__looks/colon__", "'style' of looks/colon.*put quotes"),
        ("__broken/typo__", "typo.txt: there is no word list __absent__"),
        ("__../secret__", "no word list"),
        ("__../*__", "no word list"),
        ("${up=..}__${up}/secret__", "no word list"),
        ("${path=CWD/secret}__${path}__", "no word list"),
        ("${a=!xxxxxxxx}" + "${a=!${a}${a}}" * 40, "10000 characters"),
        ("${a=}" + "${a=${a}${a}${a}}" * 15 + "${a}", "10000 choices"),
        ("${a:" * 2000 + "}" * 2000, "20 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_error_names_the_cause(text, message):
    write_files(FILES | {"../secret.txt": "secret"})
    with pytest.raises(InputError, match=message):
        expand_prompt(text.replace("CWD", Path.cwd().as_posix()), "1")


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bad.yaml", "bad:\n  - {a|b} hat", "line 2.*put quotes"),
        ("bad.yaml", "bad: &a [*a]", "no earlier anchor"),
        ("bad.yaml", "bad: !!python/name:os.getcwd x\nb: [!x y]", "line 2"),
        ("bad.yaml", ALIAS_BOMB, "aliases are past the limit"),
        ("bad.yaml", "[" * 100_000, "nesting"),
        ("bad.json", '{"bad":' + "[" * 100 + "]" * 100 + "}", "20 nesting levels"),
        ("bad.json", '{"bad": ["a",\n"b"', "line 2: invalid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_pack_is_reported_without_affecting_other_lists(name, content, message):
    write_files(FILES | {name: content})
    for text in ("__bad__", "__bad*__"):
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            expand_prompt(text, "1")
    assert expand_prompt("__sub/a/*__ __short__", "1") == "k y"


def test_edited_and_added_lists_are_read_again():
    write_files({"p.yaml": "a: [old]"})
    Path("wildcards/loop").symlink_to(".")
    assert expand_prompt("__*__", "1") == "old"
    write_files({"p.yaml": "a: [newer]"})
    assert expand_prompt("__a__", "1") == "newer"
    write_files({"a.txt": "text"})
    assert expand_prompt("__a__", "1") == "text"


def test_file_accesses_per_prompt_do_not_grow_with_the_collection(monkeypatch):
    names = [f"many/{index}" for index in range(100)]
    write_files({f"{name}.txt": name for name in names})
    write_files({"all.txt": "\n".join(f"__{name}__" for name in names)})
    monkeypatch.setattr(wildcard_lists, "CHECK_INTERVAL_SECONDS", 3600)
    expand_prompt("__all__ __many/*__", "first")
    paths, real_stat = [], os.stat
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda path, **kw: paths.append(path) or real_stat(path, **kw))
        assert len(set(expand_seeds("__all__ __many/*__"))) > 30
    assert not [path for path in paths if Path(path).is_relative_to(Path.cwd() / "wildcards")]


TOKENS = [*"{}|()\\a@~#,* \n=!:/", "__", "_", "${", "%{", "$$", "2", "::", "${a=", "${a}", "(a="]


@settings(max_examples=400, derandomize=True)
@given(st.lists(st.sampled_from(TOKENS), max_size=14).map("".join))
def test_any_text_expands_completely_or_is_rejected(text):
    escaped = escape_wildcards(text)
    assert not has_wildcards(escaped) and strip_emphasis(escaped) == strip_emphasis(text)
    try:
        expanded = expand_prompt(text, "1")
    except InputError:
        return
    assert not has_wildcards(expanded)


def test_commands_cycle_by_seed_and_keep_comments_out_of_styles(kgen, monkeypatch):
    Path("styles.yaml").write_text("timed: {prompt: '{prompt} at {@dawn|noon}'}")
    monkeypatch.setenv("KGEN_STYLES", str(Path("styles.yaml").absolute()))
    prompts = ["${c=!{@red|blue}} a ${c} ${c} # note", "room # B"]
    Path("rows.json").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    rows = kgen("batch rows.json -m mini --style timed -s 0 --count 2 --dry-run --json").records
    assert [row["prompt"] for row in rows] == [
        "a red red at dawn", "a blue blue at noon", "room # B at dawn", "room # B at noon",
    ]  # fmt: skip


def test_metadata_of_0_4_0_replays_newer_syntax_as_text(kgen):
    prompt = "${c=!red} a ${c} hat by __Dutch Art/painters__"
    job = {"task": "txt2img", "model": "mini", "seed": 3, "prompt": prompt}
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("kgen", json.dumps({"format": 2, "kgen": "0.4.0", "job": job}))
    Image.new("RGB", (8, 8)).save("old.png", pnginfo=chunks)
    Path("again.jsonl").write_text(kgen("info old.png --json").out)
    (row,) = kgen("batch again.jsonl --dry-run --json").records
    assert strip_emphasis(row["prompt"]) == prompt
