"""Parses the template syntax of Dynamic Prompts: variants, list references and variables.

A parse covers one nesting level. A node holds its children as source text, which is parsed when it
is expanded. Whatever is not a node is literal text, backslash escapes included.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

MAX_NAME_CHARACTERS = 200
ESCAPE_HINT = "for plain text, put a backslash before it or pass --literal"

_BRACKET_TOKEN = re.compile(r"\\.|[(){|},]|\$\$", re.DOTALL)
_NODE_START = re.compile(r"\\.|[$%]?\{|__(?!_)", re.DOTALL)
_SIMPLE_NAME = re.compile(rf"[^\W_](?:[^\W_]|[/*.-]|_(?!_)){{0,{MAX_NAME_CHARACTERS}}}+(?=__)")
# These exclude emoticons, blanks to fill in and LoRA tags, which also have double underscores.
_NAME_START = re.compile(r"[~@!]?(?=[^\W_]|[*/]\S|\.\.?[/\\]|\$?\{|[\[?]\w)")
_NAME_CHARACTER = re.compile(r'[^\\:<>|"}\n]|\\(?=[^\W_]|[*.])')
_NAME_END = re.compile(r"[^\s,;(\[]")
_VARIABLE_NAME = r"[^\W\d][\w-]*"
_ARGUMENT = re.compile(rf"\s*({_VARIABLE_NAME})\s*=")
_VARIABLE = re.compile(rf"\$\{{\s*({_VARIABLE_NAME})\s*(\??=\s*!?|:|(?=\}}))")
_MALFORMED_VARIABLE = re.compile(r"\$\{(?:[^{|}=]{0,100}=|[^{|}]{0,100}?[^\W\d][^{|}]{0,100}\})")
_SAMPLER = re.compile(r"\s*([~@!])(?!\s*[|}])")
_COUNT = re.compile(
    r"\s*(?=-? *\d)(?P<min>\d{1,9})? *(?:(?P<dash>-) *(?P<max>\d{1,9})? *)?\$\$"
    r"(?:(?P<separator>[^${}]*)\$\$)?"
)
_MALFORMED_COUNT = re.compile(r"\s*(?:\$\{[\w-]+\}|\d[\d,.~\u2013\u2014-]{1,20})\$\$")
_WEIGHT = re.compile(r"\s*(\d{1,9}(?:\.\d*)?|\.\d+) *::")
_JINJA_STATEMENT = re.compile(r"%-?\s*(?:for|if|set|prompt)\b")
# `C#`, `#sunset`, `#ff8800` and `room # 5` are text.
_COMMENT = re.compile(r"\A[ \t]*#(?!\w).*|(?<![\w\\])#(?=\s|\Z)(?! \d+\b).*")
_COMMENT_LINE = re.compile(r"^[ \t]*#(?![\da-fA-F]{6}\b).*", re.MULTILINE)


class Option(NamedTuple):
    text: str
    weight: float = 1


class ListReference(NamedTuple):
    """`__name__`, `__@name__` or `__name(variable=value)__`."""

    name: str
    sampler: str = ""
    arguments: tuple[tuple[str, str], ...] = ()


class Variant(NamedTuple):
    """`{a|b}`, with its optional sampler, count range and separator."""

    options: tuple[Option, ...]
    sampler: str
    count_range: tuple[int, int | None] | None
    separator: str


class Assignment(NamedTuple):
    """`${name=value}`. `=!` makes it immediate, and `?=` keeps an existing value."""

    name: str
    value: str
    is_immediate: bool = False
    keeps_existing: bool = False


class VariableAccess(NamedTuple):
    """`${name}` or `${name:default}`."""

    name: str
    default: str | None


class Wrap(NamedTuple):
    """`%{prefix ... suffix$$inner}`."""

    wrapper: str
    inner: str


class MalformedNode(NamedTuple):
    """A syntax error. Parsing raises none, so that any text can be tested and escaped."""

    problem: str


type Node = ListReference | Variant | Assignment | VariableAccess | Wrap | MalformedNode


class NodeSpan(NamedTuple):
    start: int
    end: int
    node: Node


def parse_option(text: str) -> Option:
    """Split a leading weight, as in `3::red`, from `text`."""
    weight = _WEIGHT.match(text) if "::" in text else None
    return Option(text[weight.end() :], float(weight[1])) if weight else Option(text)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        # Maps an opening brace's or parenthesis's index to the closing one's.
        self._closers: dict[int, int] = {}
        # Maps (opening index, delimiter) to the indices of the top-level delimiters.
        self._delimiters: dict[tuple[int, str], list[int]] = {}
        braces: list[int] = []
        parentheses: list[int] = []
        for token in _BRACKET_TOKEN.finditer(text):
            symbol, index = token[0], token.start()
            stack = parentheses if symbol in "()," else braces
            if symbol in ("(", "{"):
                stack.append(index)
            elif not stack or symbol[0] == "\\":
                continue
            elif symbol in (")", "}"):
                self._closers[stack.pop()] = index
            elif symbol != "," or not braces or braces[-1] < stack[-1]:
                self._delimiters.setdefault((stack[-1], symbol), []).append(index)

    def parse_spans(self) -> Iterator[NodeSpan]:
        index = previous_end = 0
        while token := _NODE_START.search(self._text, index):
            start = token.start()
            span = None
            if token[0] == "__":
                # In `__a____b__` and `__a_____b__` the preceding underscores close a reference.
                is_adjacent = previous_end > 0 and start - previous_end <= 1
                if is_adjacent or self._text[start - 1 : start] != "_":
                    span = self._parse_reference(start, is_adjacent)
            elif token[0] == "${":
                span = self._parse_variable(start) or self._parse_variant(start + 1)
            elif token[0] == "%{":
                span = self._parse_variant(start + 1) or self._parse_wrap(start)
            elif token[0] == "{":
                span = self._parse_variant(start)
            if span:
                yield span
                previous_end = span.end
            index = span.end if span else token.end()

    def _split_at_delimiters(self, opener: int, start: int, delimiter: str) -> list[str]:
        """Split the text from `start` to the closer of `opener` at its top-level delimiters."""
        indices = (i for i in self._delimiters.get((opener, delimiter), ()) if i >= start)
        bounds = [start - len(delimiter), *indices, self._closers[opener]]
        return [self._text[left + len(delimiter) : right] for left, right in pairwise(bounds)]

    def _parse_reference(self, start: int, is_adjacent: bool) -> NodeSpan | None:
        text = self._text
        if simple_name := _SIMPLE_NAME.match(text, start + 2):
            return NodeSpan(start, simple_name.end() + 2, ListReference(simple_name[0]))
        if not (sampler := _NAME_START.match(text, start + 2)):
            return None
        index = sampler.end()
        for _ in range(MAX_NAME_CHARACTERS):
            closer = self._closers.get(index)
            if closer and text[index] == "{":
                index = closer + 1
            elif closer and _ARGUMENT.match(text, index + 1) and text.startswith("__", closer + 1):
                name = text[sampler.end() : index].rstrip()
                return NodeSpan(start, closer + 3, self._parse_call(name, sampler[0], index))
            elif text.startswith("__", index):
                name = text[sampler.end() : index]
                # Underscores inside words are text, as in `snake__case and other__words`.
                is_inside_word = text[start - 1 : start].isalnum() and not is_adjacent
                if not _NAME_END.match(name[-1]) or (is_inside_word and "/" not in name):
                    return None
                return NodeSpan(start, index + 2, ListReference(name, sampler[0]))
            elif _NAME_CHARACTER.match(text, index):
                index += 1
            else:
                break
        return None

    def _parse_call(self, name: str, sampler: str, opener: int) -> ListReference:
        """Parse a reference's arguments. A comma starts a new one only before `variable=`."""
        arguments: list[tuple[str, list[str]]] = []
        for part in self._split_at_delimiters(opener, opener + 1, ","):
            if argument := _ARGUMENT.match(part):
                arguments.append((argument[1], [part[argument.end() :]]))
            elif part.strip():
                arguments[-1][1].append(part)
        values = ((key, re.sub(r"\\([,=])", r"\1", ",".join(parts))) for key, parts in arguments)
        return ListReference(name, sampler, tuple((key, value.strip()) for key, value in values))

    def _parse_variable(self, start: int) -> NodeSpan | None:
        closer = self._closers.get(start + 1)
        has_bar = (start + 1, "|") in self._delimiters
        node: Node
        if not (header := _VARIABLE.match(self._text, start)):
            if not (closer and _MALFORMED_VARIABLE.match(self._text, start)):
                return None
            node = MalformedNode(
                "needs a variable name of letters, digits, _ and -, led by a letter"
            )
        elif closer is None:
            return NodeSpan(start, header.end(), MalformedNode("has no closing brace"))
        elif has_bar:
            node = MalformedNode("needs braces around its options, as in ${color=!{red|blue}}")
        else:
            name, operator = header[1], header[2]
            value = self._text[header.end() : closer].strip()
            if "=" in operator:
                node = Assignment(
                    name, value, is_immediate="!" in operator, keeps_existing="?" in operator
                )
            else:
                node = VariableAccess(name, value if operator else None)
        return NodeSpan(start, closer + 1, node)

    def _parse_wrap(self, start: int) -> NodeSpan | None:
        if start + 1 not in self._closers or (start + 1, "$$") not in self._delimiters:
            return None
        wrapper, *inner_parts = self._split_at_delimiters(start + 1, start + 2, "$$")
        node = Wrap(wrapper.strip(), "$$".join(inner_parts).strip())
        return NodeSpan(start, self._closers[start + 1] + 1, node)

    def _parse_variant(self, start: int) -> NodeSpan | None:
        """Parse `{a|b}`, or return None for literal braces.

        Braces with no bar, count or weight are literal, unless they contain just a reference.
        """
        text = self._text
        closer = self._closers.get(start)
        if closer is None:
            return None
        marker = _SAMPLER.match(text, start + 1)
        for bar in self._delimiters.get((start, "|"), ()):
            if (
                marker
                and (other_marker := _SAMPLER.match(text, bar + 1))
                and other_marker[1] == marker[1]
            ):
                marker = None  # A repeated marker is text, as in `{@alice|@bob}`.
        index = marker.end() if marker else start + 1
        if _JINJA_STATEMENT.match(text, index):
            return NodeSpan(start, closer + 1, MalformedNode("is Jinja2, which kgen does not run"))
        count = _COUNT.match(text, index, closer)
        if not count and _MALFORMED_COUNT.match(text, index, closer):
            return NodeSpan(start, closer + 1, MalformedNode("needs a count such as 2$$ or 1-3$$"))
        if not (
            count
            or (start, "|") in self._delimiters
            or _WEIGHT.match(text, index)
            or self._is_reference(index, closer)
        ):
            return None
        count_range = None
        if count:
            max_count = count["max"] if count["dash"] else count["min"]
            count_range = int(count["min"] or 1), int(max_count) if max_count else None
        options = tuple(
            map(
                parse_option, self._split_at_delimiters(start, count.end() if count else index, "|")
            )
        )
        separator = count["separator"] if count and count["separator"] else ", "
        node = Variant(
            options,
            sampler=marker[1] if marker else "",
            count_range=count_range,
            separator=separator,
        )
        return NodeSpan(start, closer + 1, node)

    def _is_reference(self, start: int, end: int) -> bool:
        while self._text[start].isspace():
            start += 1
        if not self._text.startswith("__", start):
            return False
        span = self._parse_reference(start, is_adjacent=False)
        return bool(span and span.end <= end and not self._text[span.end : end].strip())


def may_have_nodes(text: str) -> bool:
    return "{" in text or "__" in text


@lru_cache(maxsize=4096)
def parse_template(text: str) -> tuple[NodeSpan, ...]:
    """Return the nodes of `text` that are not inside another."""
    return tuple(_Parser(text).parse_spans()) if may_have_nodes(text) else ()


def get_sole_reference(variant: Variant) -> ListReference | None:
    """Return the reference of a variant such as `{2$$__name__}`, whose list gives the options."""
    if len(variant.options) == 1:
        text = variant.options[0].text.strip()
        for start, end, node in parse_template(text):
            if isinstance(node, ListReference) and end - start == len(text):
                return node
    return None


def remove_comments(text: str) -> str:
    if "#" not in text:
        return text
    if "\n" in text.strip():
        text = _COMMENT_LINE.sub("", text)
    return _COMMENT.sub("", text)
