"""Identifiers use the field's standard terms, and functions are named with a verb and a noun."""

import ast
import re

from tests.support import ROOT

# Words that have a standard replacement in every one of their meanings.
NONSTANDARD_WORDS = {
    "picture", "pictures", "film", "films", "footage", "music", "soundtrack", "paint", "painted",
    "repaint", "wording", "backbone", "brush", "nearness", "novelty", "coasting", "streamed",
    "milestone", "ledger", "journal", "folder", "folders", "patience", "wanted", "usual", "crew",
    "remedy", "advice", "colours", "catalogue", "licence", "grey", "optimiser", "quantised",
}  # fmt: skip
# Names that a framework or a protocol sets.
FRAMEWORK_NAMES = {"forward", "main", "close", "read", "write", "make"}
MAX_ONE_WORD_FRACTION = 0.15


def parse_modules(*directories):
    for directory in directories:
        for path in sorted((ROOT / directory).rglob("*.py")):
            yield path, ast.parse(path.read_bytes())


def split_words(name):
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z0-9]*", name)]


def get_declared_name(node):
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.arg(arg=name):
            return name
        case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
            return name
    return ""


def test_no_identifier_has_a_nonstandard_word():
    found = {
        f"{path.relative_to(ROOT)}: {name}"
        for path, module in parse_modules("kgen")
        for name in map(get_declared_name, ast.walk(module))
        if NONSTANDARD_WORDS & set(split_words(name))
    }
    assert found == set()


def test_few_functions_have_a_one_word_name():
    names = [
        node.name
        for _, module in parse_modules("kgen")
        for node in ast.walk(module)
        if isinstance(node, ast.FunctionDef)
        and not node.name.startswith("__")
        and node.name not in FRAMEWORK_NAMES
        and not re.search(
            r"property|commands\.add", " ".join(map(ast.unparse, node.decorator_list))
        )
    ]
    one_word_names = [name for name in names if len(split_words(name)) == 1]
    assert len(one_word_names) <= MAX_ONE_WORD_FRACTION * len(names), one_word_names
