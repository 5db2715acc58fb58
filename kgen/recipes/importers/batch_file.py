"""Read a batch file in any supported format into rows with normalized job keys."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from kgen.errors import InputError
from kgen.recipes.fields import Count
from kgen.recipes.importers.comfyui import (
    WORKFLOW_ERROR_MESSAGE,
    check_not_workflow,
    is_workflow,
    may_contain_workflow,
)
from kgen.recipes.importers.csv_tables import Header, find_header, parse_table_rows
from kgen.recipes.importers.key_aliases import UNUSED_KEY, find_misspelled_key, normalize_key
from kgen.recipes.importers.prompt_lists import parse_prompt_list
from kgen.recipes.importers.webui import (
    WEBUI_KEYS,
    convert_webui_keys,
    parse_flags,
    parse_parameters,
)
from kgen.recipes.importers.yaml_rows import YAML_SUFFIXES, parse_yaml_rows, starts_with_yaml_row
from kgen.recipes.lines import Row, iter_nonblank_lines
from kgen.recipes.yaml_loader import MAX_DOCUMENT_BYTES, read_text, validate_as

MAX_BATCH_BYTES = 200_000_000
MAX_RESULTS = 1_000_000
TABLE_SUFFIXES = (".csv", ".tsv")

_COMMENTS = r"(?:\#|//|```).*+"
_STARTS_AS_JSON = re.compile(rf'(?:[\s\[]|{_COMMENTS})*+\{{\s*"[^"|]*"\s*:')
# Skips brackets and commas, so that a JSON array parses like JSON Lines.
_BETWEEN_OBJECTS = re.compile(rf"(?:[\s,\[\]\ufeff]|{_COMMENTS})*+")
# These options apply to a whole run. A row that sets one is rejected rather than run without it.
_RUN_KEYS = frozenset({"safe", "force", "device", "precision", "no_metadata", "dry_run"})


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        key_counts = Counter(key for key, _ in pairs)
        raise InputError(f"{key_counts.most_common(1)[0][0]} is given twice; keep one")
    if None in values.values():
        return {key: value for key, value in pairs if value is not None}
    return values


def parse_json_rows(text: str) -> Iterator[Row]:
    """Yield a row for each JSON object in `text`; an object may span several lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_build_unique_dict)
    line = 1
    start = end = 0
    while (separator := _BETWEEN_OBJECTS.match(text, end)) and separator.end() < len(text):
        line += text.count("\n", start, separator.end())
        start = separator.end()
        try:
            values, end = decoder.raw_decode(text, start)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
        except (ValueError, RecursionError) as error:
            values = getattr(error, "msg", "too large a value")
        if not isinstance(values, dict):
            cause = f" ({values})" if text[start] == "{" else ""
            raise InputError(f'line {line}: should be JSON like {{"prompt": "a lake"}}{cause}')
        yield Row(line, values)


def _is_table_header(header: Header, text: str) -> bool:
    """Return whether `header` starts a table, for a file without a table suffix."""
    if len(header.cells) > 1 and (
        header.known_key_count > 1 or not header.has_space_after_delimiter
    ):
        return True
    if not any(cell.casefold() in ("prompt", "prompts") for cell in header.cells):
        return False
    if len(header.cells) == 1 and header.line == next(iter_nonblank_lines(text)):
        return True
    raise header.line.create_error(
        "it could be a table's header or a prompt; name a table's file .csv, or reword the prompt"
    )


def _parse_raw_rows(text: str, suffix: str, keys: frozenset[str]) -> Iterator[Row]:
    """Detect the format of `text` and return its rows with unnormalized keys."""
    if suffix in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(text):
        return parse_json_rows(text)
    header = find_header(text, keys)
    if header and (suffix in TABLE_SUFFIXES or _is_table_header(header, text)):
        return parse_table_rows(text, header, keys)
    if suffix in TABLE_SUFFIXES and (first_line := next(iter_nonblank_lines(text), None)):
        raise first_line.create_error("the first row should name the columns, such as prompt,seed")
    return parse_prompt_list(text, keys)


@lru_cache(maxsize=1024)
def _find_unused_keys(names: tuple[str, ...], keys: frozenset[str]) -> list[str]:
    """Return the `names` that are not job keys.

    A misspelling of a key that the row lacks is excluded, so that validation rejects it.
    """
    known_keys, present_keys = keys | _RUN_KEYS | {UNUSED_KEY}, {None, *names}
    return [
        name
        for name in names
        if name not in known_keys and find_misspelled_key(name, keys) in present_keys
    ]


@lru_cache(maxsize=1024)
def _are_normalized(names: tuple[str, ...], keys: frozenset[str]) -> bool:
    return all(name in keys - WEBUI_KEYS and normalize_key(name) == name for name in names)


def normalize_row(raw_values: dict[str, Any], keys: frozenset[str]) -> dict[str, Any]:
    """Normalize a row's keys, and move those not in `keys` under `unused` as spelled."""
    if _are_normalized(tuple(raw_values), keys):
        return raw_values
    spellings: dict[str, str] = {}
    for key in raw_values:
        name = normalize_key(key)
        if name in spellings and name in keys:
            raise InputError(f"give {spellings[name]} or {key}, not both")
        spellings[key if name in spellings else name] = key
    values = {name: raw_values[key] for name, key in spellings.items()}
    if not WEBUI_KEYS.isdisjoint(values):
        values = convert_webui_keys(values)
    stored_unused = values.pop(UNUSED_KEY, {})
    unused_values = (
        stored_unused if isinstance(stored_unused, dict) else {UNUSED_KEY: stored_unused}
    )
    names = _find_unused_keys(tuple(values), keys)
    unused_values = unused_values | {spellings.get(name, name): values.pop(name) for name in names}
    return values | {UNUSED_KEY: unused_values} if unused_values else values


def _normalize_rows(
    raw_rows: Callable[[], Iterable[Row]], path: Path, keys: frozenset[str], checks_workflows: bool
) -> Iterator[Row]:
    try:
        for line, raw_values in raw_rows():
            try:
                if checks_workflows and is_workflow(raw_values):
                    raise InputError(f"this is {WORKFLOW_ERROR_MESSAGE}")
                yield Row(line, normalize_row(raw_values, keys))
            except InputError as error:
                raise InputError(f"line {line}: {error}") from None
    except InputError as error:
        raise InputError(f"{path}, {error}") from None


def parse_rows(text: str, path: Path, keys: frozenset[str]) -> Iterator[Row]:
    raw_rows = partial(_parse_raw_rows, text, path.suffix.lower(), keys | WEBUI_KEYS)
    return _normalize_rows(raw_rows, path, keys, checks_workflows=may_contain_workflow(text))


def _parse_yaml_batch(text: str, path: Path, keys: frozenset[str]) -> list[Row]:
    if len(text.encode()) > MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{path} is past YAML's limit of {MAX_DOCUMENT_BYTES / 1e6:g} MB; use JSON lines or CSV"
        )
    raw_rows = list(parse_yaml_rows(text, path))
    return list(_normalize_rows(lambda: raw_rows, path, keys, checks_workflows=False))


def parse_pasted_row(
    text: str, keys: frozenset[str], overrides: dict[str, Any]
) -> dict[str, Any] | None:
    """Parse a prompt argument as a `parameters` block or flag line, or return None."""
    check_not_workflow(text, "the prompt")
    raw_values = parse_flags(text, keys) if text.startswith("--prompt") else parse_parameters(text)
    return normalize_row(raw_values | overrides, keys) if raw_values else raw_values


def format_unused_keys(names: Iterable[str]) -> str:
    return f"not used: {', '.join(names)}"


def _parse_result_count(count: object) -> int:
    """Return `count` as an integer, or 1 if it is invalid, which validation reports later."""
    try:
        return 1 if count is None else validate_as(Count, count, str)
    except InputError:
        return 1


def read_rows(path: Path, keys: frozenset[str], count: int | None = None) -> Iterator[Row]:
    """Return an iterator over the rows of the batch file at `path`.

    `keys` are the keys that a row may use, and `count` overrides each row's count. Unless it is
    YAML, the file is parsed once to check it and again lazily, so that rows are not kept in memory.
    """
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook; save its sheet as CSV")
    text = read_text(path, MAX_BATCH_BYTES)
    is_yaml = path.suffix.lower() in YAML_SUFFIXES or starts_with_yaml_row(text, keys)
    yaml_rows = _parse_yaml_batch(text, path, keys) if is_yaml else []
    result_count = 0
    for row in yaml_rows if is_yaml else parse_rows(text, path, keys):
        result_count += _parse_result_count(count or row.values.get("count"))
        if result_count > MAX_RESULTS:
            raise InputError(f"{path} is past the limit of {MAX_RESULTS} results; split it")
    if not result_count:
        raise InputError(f"{path} has no rows; write a prompt on each line")
    return iter(yaml_rows) if is_yaml else parse_rows(text, path, keys)
