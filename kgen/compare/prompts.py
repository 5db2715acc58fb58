"""Prompt sources of a study: a single prompt, a recipe, a batch file, or PartiPrompts."""

import csv
import os
import zlib
from collections import Counter
from pathlib import Path, PurePath
from typing import NamedTuple

from kgen.errors import InputError
from kgen.models.catalog import ModelSource
from kgen.models.checkpoints.checkpoint import add_error_hint
from kgen.models.checkpoints.hub import fetch_component
from kgen.recipes.importers.batch_file import parse_pasted_row, read_rows
from kgen.recipes.importers.yaml_rows import YAML_SUFFIXES, starts_with_list
from kgen.recipes.lines import Row
from kgen.recipes.prompts.emphasis import escape_emphasis
from kgen.recipes.yaml_loader import read_text
from kgen.runtime.downloads import create_download_callback
from kgen.tasks.events import EventCallback, Note
from kgen.tasks.registry import ROW_KEYS

CATEGORY_KEY = "category"
PARTI_SOURCE = ModelSource(
    "https://raw.githubusercontent.com/google-research/parti/"
    "5a657978134374ce28973948331b319adef164bd/PartiPrompts.tsv",
    "fab29e41bb512a169b56acab4cf2a41dcb675e285df2efcde6640c7dd3c440eb",
)
PARTI_CREDIT = (
    "The prompts are from PartiPrompts (Yu et al. 2022, Google Research), under the Apache 2.0 "
    "license: github.com/google-research/parti"
)
PARTI_SAMPLE_SIZE = 60  # Five prompts per category, as in the SDXL paper.

_PROMPT_FILE_SUFFIXES = (
    ".txt",
    ".csv",
    ".tsv",
    ".json",
    ".jsonl",
    ".ndjson",
    ".md",
    *YAML_SUFFIXES,
)


class PromptSet(NamedTuple):
    rows: list[Row]
    source: Path | None = None  # The file that the rows' line numbers refer to.
    credit: str = ""


def _sample_stratified(rows: list[Row], count: int | None) -> list[Row]:
    """Return `count` rows, chosen round-robin by category. Larger samples contain smaller ones."""
    category_counts = Counter[str]()

    def get_rank_in_category(row: Row) -> int:
        category = str(row.values.get(CATEGORY_KEY))
        category_counts[category] += 1
        return category_counts[category]

    shuffled_rows = sorted(rows, key=lambda row: zlib.crc32(ascii(row.values).encode()))
    return sorted(sorted(shuffled_rows, key=get_rank_in_category)[:count], key=lambda row: row.line)


def _load_parti_prompts(sample_size: int, literal: bool, on_event: EventCallback) -> PromptSet:
    with add_error_hint("give a file of your own prompts instead"):
        path = fetch_component(PARTI_SOURCE, "", create_download_callback(on_event))
    table = csv.DictReader(read_text(path).splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE)
    rows = [
        Row(
            line_number,
            {
                "prompt": (str if literal else escape_emphasis)(row["Prompt"]),
                CATEGORY_KEY: row["Category"],
            },
        )
        for line_number, row in enumerate(table, 2)
    ]
    on_event(Note(PARTI_CREDIT))
    rows = sorted(_sample_stratified(rows, sample_size), key=lambda row: row.values[CATEGORY_KEY])
    return PromptSet(rows, Path(path.name), PARTI_CREDIT)


def read_prompts(
    argument: str, sample_size: int | None, literal: bool, on_event: EventCallback
) -> PromptSet:
    if argument.casefold() == "parti":
        return _load_parti_prompts(sample_size or PARTI_SAMPLE_SIZE, literal, on_event)
    suffix = PurePath(argument).suffix.lower()
    if suffix in YAML_SUFFIXES and not starts_with_list(read_text(Path(argument))):
        return PromptSet([Row(1, {"recipe": argument})])
    if os.path.isdir(argument) and argument.endswith(("/", os.sep)):  # noqa: PTH112
        raise InputError(
            f"{argument} is a directory; give a prompt or a file, and the study with -o"
        )
    # An argument with a known suffix is a path even if it does not exist, so that a misspelled file
    # name raises an error instead of becoming a prompt.
    if (
        argument == "-"
        or suffix in _PROMPT_FILE_SUFFIXES
        or (os.path.exists(argument) and not os.path.isdir(argument))  # noqa: PTH110, PTH112
    ):
        rows = list(read_rows(Path(argument), ROW_KEYS | {CATEGORY_KEY}))
        return PromptSet(
            _sample_stratified(rows, sample_size) if sample_size else rows, Path(argument)
        )
    values = None if literal else parse_pasted_row(argument, ROW_KEYS, {})
    return PromptSet([Row(1, values or {"prompt": argument})])
