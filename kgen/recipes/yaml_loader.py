"""Load YAML into validated models, with errors that give the file, line and likely fix.

Every scalar is parsed as a string and converted by the target pydantic model. This avoids YAML's
implicit typing, which reads `16:9` as 969 and the prompts `no` and `1984` as a bool and an int.
"""

import io
import json
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from kgen.core.types import format_suggestion, parse_path
from kgen.errors import InputError, Location
from kgen.recipes.fields import FrozenModel
from kgen.recipes.importers.comfyui import check_not_workflow

MAX_DOCUMENT_BYTES = 2_000_000
MAX_VALUES = 200_000  # counted after alias expansion
MAX_CHARACTERS = 10_000_000  # counted after alias expansion
MAX_DEPTH = 20

STANDARD_STREAM = Path("-")
# Regexes for characters that break a line pasted from a web page or chat, and a hint for each.
_PASTE_ARTIFACT_HINTS = {
    r"[ ]*\t": "it is indented with a tab; use spaces",
    r"[ -]*[\u00a0\u2000-\u200b\u202f\u3000]": "it is indented with a special space; retype it",
    r" *[\u2010-\u2015\u2022\u2212] ": "a list item needs a plain hyphen, -",
    r"[^:]*:[\u00a0\u202f]": "a special space follows the colon; retype it",
    r"```": "delete the ``` lines around the recipe",
}
_HASHTAG = re.compile(r"[ \t]*(#[^\W_]\S{0,30})")
_ANCHOR_OR_TAG = re.compile(r"&[\w-]+|!\S*")
_TEXT_KEYS = ("prompt", "negative", "negative_prompt")


def read_bytes(path: Path, max_bytes: int = MAX_DOCUMENT_BYTES) -> bytes:
    is_stdin = path == STANDARD_STREAM
    try:
        with nullcontext(sys.stdin.buffer) if is_stdin else parse_path(path).open("rb") as file:
            file_bytes = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(file_bytes) > max_bytes:
        raise InputError(f"{path} is past the limit of {max_bytes / 1e6:g} MB")
    return file_bytes


def read_text(path: Path, max_bytes: int = MAX_DOCUMENT_BYTES) -> str:
    """Read `path` as UTF-8, UTF-16 or UTF-32, with an optional BOM and universal newlines."""
    file_bytes = read_bytes(path, max_bytes)
    try:
        return io.TextIOWrapper(io.BytesIO(file_bytes), json.detect_encoding(file_bytes)).read()
    except UnicodeError:
        raise InputError(f"{path} is not Unicode text; save it as UTF-8") from None


def _iter_field_names(model: type[FrozenModel] = FrozenModel) -> Iterable[str]:
    yield from model.model_fields
    for subclass in model.__subclasses__():
        yield from _iter_field_names(subclass)


def _format_validation_error(error: ErrorDetails, target_type: Any) -> str:
    if error["type"] == "extra_forbidden":
        raw_value = str(error["loc"][-1])
        top_level_fields = getattr(target_type, "model_fields", {})
        if error["loc"][0] == "scenes" and raw_value in top_level_fields.keys() - {"scenes"}:
            return "this key is for the whole video, not one scene; move it above `scenes:`"
        if "scenes" in top_level_fields and len(error["loc"]) == 1:
            scene_class = get_args(top_level_fields["scenes"].annotation)[0]
            if raw_value in scene_class.model_fields:
                return "this key is for one scene; move it into an item of `scenes:`"
        if raw_value in (field_names := sorted(set(_iter_field_names()))):
            return "this key does not belong here, or is for another task"
        hint = format_suggestion(raw_value.casefold(), field_names)
        return f"unknown key; {hint}" if hint.endswith("?") else "unknown key"
    if error["type"] == "missing":
        return "this key is required"
    if error["type"] == "model_type":
        return "should be keys with values, such as `prompt: a lake`"
    if error["type"] == "string_type" and isinstance(error["input"], list | dict):
        return "should be text; put quotes around text that holds a colon or starts with a bracket"
    if error["type"] == "string_too_long":
        return f"is past the limit of {error['ctx']['max_length']} characters"
    if error["type"] == "string_unicode":
        return "is not Unicode text; check the encoding of the shell or the file"
    if error["type"] == "tuple_type":
        return "should be a list, with `- ` before each item"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    message = error["msg"].removeprefix("Input ").removeprefix("String ").split(", unable")[0]
    raw_value = repr(error["input"])
    return f"{message}, not {raw_value}" if len(raw_value) < 40 else message


def create_located_error(location_text: str, message: object) -> InputError:
    return InputError(f"{location_text}: {message}" if location_text else str(message))


_get_type_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def validate_as(
    target_type: Any, values: object, format_location: Callable[[Location], str]
) -> Any:
    """Validate `values` as `target_type`, or raise InputError with the error's location.

    `format_location` converts a pydantic location to its source, such as a flag or a line.
    """
    try:
        return _get_type_adapter(target_type).validate_python(values)
    except ValidationError as failure:
        # A misspelled key also causes a missing-key error, so report the unknown key first.
        error = min(failure.errors(), key=lambda e: e["type"] != "extra_forbidden")
        raise create_located_error(
            format_location(error["loc"]), _format_validation_error(error, target_type)
        ) from None


class _Loader(yaml.BaseLoader):
    def check_plain(self) -> bool:
        """Accept `@id` without quotes. YAML reserves the character, but gives it no meaning."""
        return self.peek() == "@" or super().check_plain()


class YamlDocument:
    """The parsed values of a YAML file, with the line number of each."""

    def __init__(
        self,
        path: Path,
        allow_empty: bool = False,
        *,
        text: str | None = None,
        allow_list: bool = False,
    ) -> None:
        """`text` is the content of `path`, if already read. A list at the root sets `items`."""
        self.path = path
        self._lines: dict[Location, int] = {}
        self._text = read_text(path) if text is None else text
        self._value_count = 0
        self._character_count = 0
        check_not_workflow(self._text, path)
        self._aliases = set(re.findall(r"\*[\w-]+", self._text))
        try:
            root = yaml.compose(self._text, _Loader)
        except yaml.MarkedYAMLError as error:
            raise self._create_syntax_error(
                error.problem_mark.line if error.problem_mark else 0,
                f"{error.problem}; check the indentation, and put quotes around text that holds a "
                "colon or starts with a symbol",
            ) from None
        except yaml.reader.ReaderError as error:
            line = self._text.count("\n", 0, error.position)
            raise self._create_syntax_error(
                line, f"delete the control code {error.character:#04x}"
            ) from None
        except RecursionError:
            raise self._create_size_error() from None
        if root is None and allow_empty:
            root = yaml.compose("{}")
        self.values: dict[str, Any] = {}
        self.items: list[Any] | None = None
        if isinstance(root, yaml.MappingNode):
            self.values = self._convert_node(root, (), root)
        elif allow_list:
            if isinstance(root, yaml.SequenceNode):
                self.items = self._convert_node(root, (), root)
        else:
            hint = ", and `kgen batch` runs a list" if isinstance(root, yaml.SequenceNode) else ""
            raise InputError(
                f"{path} should hold keys with values; `kgen init` writes an example{hint}"
            )

    def _create_syntax_error(self, index: int, message: str) -> InputError:
        """Return an error for line `index` (zero-based).

        A paste artifact on that line or the previous one is the likelier cause, so its hint
        replaces `message`.
        """
        lines = self._text.split("\n")
        for line_index in range(max(index - 1, 0), min(index + 1, len(lines))):
            for pattern, hint in _PASTE_ARTIFACT_HINTS.items():
                if re.match(pattern, lines[line_index]):
                    return create_located_error(f"{self.path}, line {line_index + 1}", hint)
        return create_located_error(f"{self.path}, line {index + 1}", message)

    def _create_size_error(self) -> InputError:
        return InputError(
            f"{self.path} is past the limit of {MAX_VALUES} values, {MAX_CHARACTERS} characters "
            f"or {MAX_DEPTH} levels, aliases included"
        )

    def _convert_node(self, node: yaml.Node, location: Location, start_node: yaml.Node) -> Any:
        self._lines[location] = start_node.start_mark.line + 1
        self._value_count += 1
        self._character_count += len(node.value)
        if (
            self._value_count > MAX_VALUES
            or self._character_count > MAX_CHARACTERS
            or len(location) > MAX_DEPTH
        ):
            raise self._create_size_error()
        if node.tag.startswith("!"):
            raise self._create_syntax_error(
                node.start_mark.line, "put quotes around text that starts with !"
            )
        if isinstance(node, yaml.SequenceNode):
            for item in node.value if not location else ():  # A batch's prompts.
                if message := self._get_truncated_prompt_error("prompt", item):
                    raise self._create_syntax_error(item.start_mark.line, message)
            return [
                self._convert_node(item, (*location, i), item) for i, item in enumerate(node.value)
            ]
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value in ("", "~", "null") else node.value
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if message := self._get_key_error(
                key, value, mapping
            ) or self._get_truncated_prompt_error(key.value, value):
                raise self._create_syntax_error(key.start_mark.line, message)
            mapping[key.value] = self._convert_node(value, (*location, key.value), key)
        inherited_values = mapping.pop("<<", {})  # YAML's merge key
        for parent in (
            inherited_values if isinstance(inherited_values, list) else [inherited_values]
        ):
            if not isinstance(parent, dict):
                raise create_located_error(
                    self.format_location((*location, "<<")), "should name keys, as in <<: *usual"
                )
            mapping = parent | mapping
        # A blank value leaves its key unset.
        return {key: value for key, value in mapping.items() if value is not None}

    def _get_key_error(self, key: yaml.Node, value: yaml.Node, existing_keys: dict) -> str | None:
        if not isinstance(key, yaml.ScalarNode):
            return "put quotes around text that starts with a bracket"
        if key.value in existing_keys:
            return f"{key.value} is given twice; keep one"
        if not key.style and any(re.match(pattern, key.value) for pattern in _PASTE_ARTIFACT_HINTS):
            return "retype the start of the line"
        # In {a: b, c} and {a:b}, YAML sees a key with no value, and the user's text would be lost.
        if value.value == "" and ":" not in self._text[key.end_mark.index : value.end_mark.index]:
            return (
                f"{key.value!r} has no value; put a space after each colon, quotes around text "
                "that holds a comma or braces, and . as the decimal point"
            )
        return None

    def _get_truncated_prompt_error(self, key: str, value: yaml.Node) -> str | None:
        """Return a message if YAML parsed part of a prompt as a comment, anchor or tag."""
        if key not in _TEXT_KEYS or not isinstance(value, yaml.ScalarNode) or value.style:
            return None
        if hashtag := _HASHTAG.match(self._text, value.end_mark.index):
            return (
                f"{hashtag[1]} could start a comment or be part of the {key}; put quotes "
                "around the text, or a space after a comment's #"
            )
        anchor_or_tag = _ANCHOR_OR_TAG.match(self._text, value.start_mark.index)
        if (
            anchor_or_tag
            and anchor_or_tag[0] != "!!str"
            and f"*{anchor_or_tag[0][1:]}" not in self._aliases
        ):
            return f"put quotes around text that starts with {anchor_or_tag[0][0]}"
        return None

    def get_line(self, location: Location) -> int:
        return self._lines[location]

    def has_location(self, location: Location) -> bool:
        return location in self._lines

    def format_location(self, location: Location) -> str:
        known_location = next(
            location[:n] for n in range(len(location), -1, -1) if location[:n] in self._lines
        )
        keys = [str(key) for key in location if isinstance(key, str)]
        return ": ".join([f"{self.path}, line {self._lines[known_location]}", *keys[-1:]])
