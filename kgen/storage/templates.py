"""Output templates such as `out/{model}/{seed}.png` and `sea_%04d.png`.

A value is untrusted, so it becomes part of one path component: it has no separator or control
character, no leading dot or dash, and a bounded length.
"""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from kgen.core.types import parse_path
from kgen.errors import InputError
from kgen.recipes.annotations import PathAnnotation, map_paths
from kgen.recipes.importers.key_aliases import find_misspelled_key, normalize_key
from kgen.recipes.jobs import Job
from kgen.storage.metadata import describe_job
from kgen.storage.paths import OutputTarget, create_slug

STANDARD_FIELDS = frozenset({"id", "seed", "prompt", "index", "model"})
MAX_VALUE_BYTES = 60

_FIELD = r"[^\W\d][\w -]*(?::[^{}/]*)?"
_COUNTER = r"0[1-9]d"  # This excludes the % in `50%done` and `a%20dog`.
_TOKEN = re.compile(
    rf"\{{(?P<escaped_field>\{{{_FIELD}\}})\}}|%(?P<escaped_counter>%{_COUNTER})"
    rf"|\{{(?P<field>{_FIELD})\}}|%(?P<counter>{_COUNTER})"
)
_WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_WEIGHTS_SUFFIX = re.compile(r"\.(safetensors|ckpt|gguf|pth?|bin)$", re.IGNORECASE)


class _Field(NamedTuple):
    name: str
    spelling: str
    min_digits: int


def sanitize_value(value: object) -> str:
    """Return `value` as text that is safe in a file name on every platform."""
    if isinstance(value, list):
        value = " ".join(map(str, value))
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "".join(
        character if character in "._-" or unicodedata.category(character)[0] in "LMN" else " "
        for character in str(value)
    )
    text = re.sub(r"\.{2,}", " ", text).lstrip(" .-")
    text = "-".join(text.split()).encode()[:MAX_VALUE_BYTES].decode(errors="ignore").rstrip(".-")
    return f"_{text}" if not text or _WINDOWS_DEVICE_NAME.match(text) else text


def _get_stem(raw_value: str, annotation: PathAnnotation) -> str:
    path = PurePath(raw_value)
    return path.stem if annotation.kind == "file" else _WEIGHTS_SUFFIX.sub("", path.name)


def get_job_fields(job: Job) -> dict[str, Any]:
    """Return the template fields of a single result's job. A path is reduced to its stem."""
    values = describe_job(job)
    if job.model is None and job.has_field("model"):
        values["model"] = job.model_name
    return map_paths(type(job), values, _get_stem) | {"prompt": create_slug(job.title)}


@dataclass(frozen=True)
class OutputTemplate:
    text: str
    parts: tuple[str | _Field, ...]
    fields: frozenset[str]
    needs_suffix: bool  # Whether it names a file, and leaves the suffix to the kind of result.

    @property
    def literal_directory(self) -> Path:
        """The directory that contains every result, whatever the values are."""
        prefix = str(self.parts[0])
        return parse_path(prefix + "x").parent

    def render_path(self, values: Mapping[str, Any], default_suffix: str) -> str:
        """Return the path with `values` substituted. It ends in a slash if the template does."""
        path = "".join(
            part
            if isinstance(part, str)
            else sanitize_value(self._get_value(part, values)).zfill(part.min_digits)
            for part in self.parts
        )
        return path + default_suffix if self.needs_suffix else path

    def _get_value(self, field: _Field, values: Mapping[str, Any]) -> Any:
        if values.get(field.name) is not None:
            return values[field.name]
        if key := find_misspelled_key(field.name, values):
            hint = f"did you mean {{{key}}}?"
        else:
            hint = f"set it, or write {{{{{field.spelling}}}}} for literal braces"
        raise InputError(f"{self.text}: this job has no {field.spelling}; {hint}")


def _parse_token(token: re.Match[str]) -> str | _Field:
    if token["counter"]:
        return _Field("index", "index", int(token["counter"][:-1]))
    if not token["field"]:
        return token["escaped_field"] or token["escaped_counter"]
    spelling, _, format_spec = token["field"].partition(":")
    if not re.fullmatch(r"(0[1-9]\d?)?d?", format_spec):
        raise InputError(f"{token[0]} can only be padded with zeros, as in {{{spelling}:04}}")
    return _Field(normalize_key(spelling), spelling, int(format_spec.removesuffix("d") or 0))


def _is_in_existing_directory(token: re.Match[str], base_directory: Path) -> bool:
    """Return whether `token` is in the name of a directory such as `{draft}` or `5%04d`."""
    is_standard = token["field"] and normalize_key(token["field"]) in STANDARD_FIELDS
    end = token.string.find("/", token.end())
    if is_standard or end < 0:
        return False
    return (base_directory / parse_path(token.string[:end])).is_dir()


def parse_template(text: str | None, base_directory: Path = Path()) -> OutputTemplate | None:
    """Return the template in `text`, or None if it is a literal path under `base_directory`."""
    if text is None or not ("{" in text or "%" in text):
        return None
    parse_path(_TOKEN.sub("x", text))
    parts: list[str | _Field] = []
    position = 0
    for token in _TOKEN.finditer(text):
        if not _is_in_existing_directory(token, base_directory):
            parts += [text[position : token.start()], _parse_token(token)]
            position = token.end()
    if not parts:
        return None
    fields = frozenset(part.name for part in parts if isinstance(part, _Field))
    file_name = _TOKEN.sub("x", text).rpartition("/")[2]
    return OutputTemplate(
        text=text,
        parts=(*parts, text[position:]),
        fields=fields,
        needs_suffix=bool(fields and file_name and "." not in file_name),
    )


def parse_output_template(output: OutputTarget) -> tuple[OutputTarget, OutputTemplate | None]:
    """Return `output` and its template, or if it has no fields, the literal output and None."""
    template = None if output.is_literal else parse_template(output.target)
    if template and not template.fields:
        return replace(output, target=template.render_path({}, ""), is_literal=True), None
    return output, template
