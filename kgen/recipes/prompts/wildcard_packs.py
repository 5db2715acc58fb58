"""Parses a wildcard pack: a YAML or JSON file whose nested keys name lists.

YAML scalars are read as text, so the entries `no` and `1984` are kept as written.
"""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from kgen.errors import InputError
from kgen.recipes.prompts.wildcard_syntax import Option, parse_option, remove_comments

PACK_SUFFIXES = ".yaml", ".yml", ".json"
MAX_PACK_DEPTH = 20
# The number of values that YAML aliases may add to one pack.
MAX_ALIAS_VALUES = 200_000
CHARACTERS_PER_VALUE = 100  # A long scalar counts as several values.
MAX_KEY_PATH_CHARACTERS = 1_000

_NULLS = "", "~", "null", "Null", "NULL"
_NUMBER_OR_BOOLEAN = re.compile(r"[-+]?[\d.]+|true|false", re.IGNORECASE)
_QUOTE_HINT = "put quotes around an entry that holds a colon or starts with a symbol"


class _Mapping(list[tuple[Any, Any]]):
    """Key-value pairs, so that a repeated key loses no entries."""


class _NonString(str):
    """A number or a boolean, as written. It can be an entry, but it is not a one-entry list."""


def _make_depth_error() -> InputError:
    return InputError(f"it is past the limit of {MAX_PACK_DEPTH} nesting levels")


class _YamlReader:
    """Builds values from parser events, since libyaml's composer has no recursion limit."""

    def __init__(self, text: str) -> None:
        self._text = text
        # PyYAML may be built without libyaml.
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        self._events: Iterator[Any] = yaml.parse(text, loader)
        # Maps an anchor to its value and expanded value count.
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._value_count = self._alias_value_count = 0

    def read_documents(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._read_value(event, 0)

    def _read_value(self, event: Any, depth: int, is_block_entry: bool = False) -> Any:
        line_number = event.start_mark.line + 1
        first_count = self._value_count
        if depth > MAX_PACK_DEPTH:
            raise _make_depth_error()
        if isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(str(event.anchor), line_number)
        if event.tag and event.tag.startswith("!"):
            raise InputError(f"line {line_number}: {_QUOTE_HINT}")
        self._value_count += 1
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value
            self._value_count += len(value) // CHARACTERS_PER_VALUE
            if not event.style and value in _NULLS:
                value = None
            elif not event.style and _NUMBER_OR_BOOLEAN.fullmatch(value):
                value = _NonString(value)
        else:
            value = self._read_collection(event, depth, is_block_entry)
        if event.anchor:
            self._anchors[event.anchor] = value, self._value_count - first_count
        return value

    def _resolve_alias(self, anchor: str, line_number: int) -> Any:
        if anchor not in self._anchors:
            raise InputError(f"line {line_number}: *{anchor} has no earlier anchor; {_QUOTE_HINT}")
        value, value_count = self._anchors[anchor]
        self._value_count += value_count
        self._alias_value_count += value_count
        if self._alias_value_count > MAX_ALIAS_VALUES:
            raise InputError(f"its aliases are past the limit of {MAX_ALIAS_VALUES} values")
        return value

    def _read_collection(self, start: Any, depth: int, is_block_entry: bool) -> Any:
        is_sequence = isinstance(start, yaml.SequenceStartEvent)
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            is_entry = is_sequence and not start.flow_style
            children.append(self._read_value(event, depth + 1, is_entry))
        keys, values = children[::2], children[1::2]
        # Unquoted, `{a|b}` and `- [word]` are flow collections to YAML, but prompts to the author.
        is_template = is_block_entry if is_sequence else any(map(_has_variant_syntax, keys))
        if start.flow_style and is_template and event.end_mark:
            return self._text[start.start_mark.index : event.end_mark.index]
        if is_sequence:
            return children
        pairs = _Mapping(pair for pair in zip(keys, values, strict=True) if pair[0] != "<<")
        for key, merged_value in zip(keys, values, strict=True):
            if key == "<<":
                _merge_mappings(
                    pairs, merged_value if type(merged_value) is list else [merged_value]
                )
        return pairs


def _has_variant_syntax(key: Any) -> bool:
    return isinstance(key, str) and any(symbol in key for symbol in ("|", "$$", "__"))


def _merge_mappings(pairs: _Mapping, parents: list[Any]) -> None:
    """Apply YAML's merge key: add the pairs of `parents` whose keys `pairs` lacks."""
    keys = {key for key, _ in pairs if isinstance(key, str)}
    for parent in parents:
        if not isinstance(parent, _Mapping):
            raise InputError("<< should name a mapping, as in <<: *defaults")
        added_entries = [
            (key, value) for key, value in parent if isinstance(key, str) and key not in keys
        ]
        keys.update(key for key, _ in added_entries)
        pairs += added_entries


def _join_lines(text: str) -> str:
    return " ".join(remove_comments(text).split())


def _parse_weighted_entry(entry: _Mapping, name: str) -> Option:
    fields = {key: value for key, value in entry if isinstance(key, str)}
    text = fields.get("text") or fields.get("content")
    if not isinstance(text, str):
        key = next(iter(fields), "")
        raise InputError(f"the entry {key!r} of {name} is a mapping with no `text`; {_QUOTE_HINT}")
    try:
        weight = float(fields.get("weight", 1))
    except (TypeError, ValueError):
        weight = math.nan
    if not 0 <= weight <= 1e9:
        raise InputError(f"the weight of {text!r} in {name} should be a number from 0 to 1e9")
    return Option(_join_lines(text), weight)


def _iterate_options(value: Any, name: str, depth: int) -> Iterator[Option]:
    if depth > MAX_PACK_DEPTH:
        raise _make_depth_error()
    if isinstance(value, _Mapping):
        yield _parse_weighted_entry(value, name)
    elif isinstance(value, list):
        for entry in value:
            yield from _iterate_options(entry, name, depth + 1)
    elif value is not None and value != "":
        yield parse_option(_join_lines(value) if isinstance(value, str) else json.dumps(value))


def _iterate_lists(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if len(keys) > MAX_PACK_DEPTH:
        raise _make_depth_error()
    if sum(map(len, keys)) > MAX_KEY_PATH_CHARACTERS:
        raise InputError(f"a list's name is past the limit of {MAX_KEY_PATH_CHARACTERS} characters")
    if isinstance(value, _Mapping):
        for key, child in value:
            if isinstance(key, str):
                yield from _iterate_lists(child, (*keys, key))
    elif isinstance(value, list) or type(value) is str:
        yield "/".join(keys), value


def _parse_documents(text: str, path: Path) -> list[Any]:
    try:
        if path.suffix.lower() != ".json":
            return list(_YamlReader(text).read_documents())
        hooks: dict[str, Any] = {"parse_int": _NonString, "parse_float": _NonString}
        return [json.loads(text, object_pairs_hook=_Mapping, strict=False, **hooks)]
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: invalid JSON ({error.msg})") from None
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"line {line_number}: {error.problem}; indent with spaces, and {_QUOTE_HINT}"
        ) from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"delete the control code {error.character:#04x}") from None
    except RecursionError:
        raise _make_depth_error() from None


def parse_pack(text: str, path: Path) -> Iterator[tuple[str, tuple[Option, ...] | InputError]]:
    """Yield each list's name and options, or the error that makes just that list unusable.

    A top-level list is named after the file.
    """
    try:
        for document in _parse_documents(text, path):
            for key_path, value in _iterate_lists(document, ()):
                name = key_path or path.stem
                try:
                    yield name, tuple(_iterate_options(value, name, 0))
                except InputError as error:
                    yield name, InputError(f"{path}: {error}")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
