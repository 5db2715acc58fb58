"""Parser for CSV, TSV and Markdown tables, exported from spreadsheets or written by hand."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import NamedTuple

from kgen.errors import InputError
from kgen.recipes.importers.key_aliases import MAX_KEY_LENGTH, find_misspelled_key, normalize_key
from kgen.recipes.lines import Line, Row, iter_nonblank_lines

MAX_TITLE_LINES = 12
MAX_HEADER_CHARACTERS = 10_000

_MAIN_KEYS = {"prompt", "recipe", "task"}  # a header must contain one
_DECIMAL_KEYS = {
    "guidance", "strength", "denoising_strength", "scale", "zoom_out", "refiner_from", "fps",
    "aesthetic_score", "seconds", "colour_hold", "arrival",
}  # fmt: skip
_INTEGER_KEYS = {"seed", "count", "width", "height", "left", "right", "up", "down"}
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.'’\s])\d{3}(?:\1\d{3})*")
_SCIENTIFIC = re.compile(r"(\d)[.,]?(\d*)[eE]\+(\d\d?)")
_TOTAL = re.compile(r"(?i)(grand )?totals?:?( +[-\d.,]+)+")
# A lone `#` may be a column title. The last alternative is a Markdown header separator.
_IGNORED_LINE = re.compile(r"\s*(#+ |//|```|[|: ]*---[-|: ]*$)")


class Header(NamedTuple):
    line: Line
    delimiter: str
    cells: list[str]
    known_key_count: int  # cells that match a key or a misspelling of one

    @property
    def names(self) -> list[str]:
        return list(map(normalize_key, self.cells))

    @property
    def has_space_after_delimiter(self) -> bool:
        """Whether a space follows the comma or semicolon delimiter, as in prose."""
        return self.delimiter in ",;" and f"{self.delimiter} " in self.line.text


def _iter_lines_from(text: str, line: Line) -> Iterator[str]:
    start = text.rfind("\n", 0, line.start) + 1
    return (match[0] for match in re.compile(r".*\n|.+").finditer(text, start))


def find_header(text: str, keys: Collection[str]) -> Header | None:
    """Return the leading line that matches the most `keys`; earlier lines are titles."""
    candidates = []
    for line in itertools.islice(iter_nonblank_lines(text), MAX_TITLE_LINES + 1):
        if _IGNORED_LINE.match(line.text) or len(line.text) > MAX_HEADER_CHARACTERS:
            continue
        full_line = next(_iter_lines_from(text, line))[-MAX_HEADER_CHARACTERS:]
        for delimiter in "\t,;|":
            (cells,) = csv.reader([full_line], delimiter=delimiter, skipinitialspace=True)
            names = [normalize_key(cell) for cell in cells if len(cell.strip()) <= MAX_KEY_LENGTH]
            has_seed_column = (
                "seed" in names and len(names) > 1 and f"{delimiter} " not in line.text
            )
            if has_seed_column or any(
                name in _MAIN_KEYS or find_misspelled_key(name, _MAIN_KEYS) for name in names
            ):
                known_key_count = sum(
                    name in keys or bool(find_misspelled_key(name, keys)) for name in names
                )
                candidates.append(
                    Header(line, delimiter, [cell.strip() for cell in cells], known_key_count)
                )
    return max(
        candidates, key=lambda header: (header.known_key_count, len(header.cells)), default=None
    )


def _check_header(header: Header, keys: Collection[str]) -> None:
    names = header.names
    for name in dict.fromkeys(names):
        if name in keys and names.count(name) > 1:
            raise header.line.create_error(f"{name} is given twice; keep one")
        if (intended_key := find_misspelled_key(name, keys)) and intended_key not in names:
            raise header.line.create_error(
                f"{name}: unknown key; did you mean {intended_key}? If not, rename the column"
            )
    if _MAIN_KEYS.isdisjoint(names):
        raise header.line.create_error(
            "it reads as a table's header, but names no prompt; call that column prompt, or put a "
            "line that is itself a prompt in double quotes"
        )


def _normalize_number(name: str, cell: str) -> str:
    if name not in _DECIMAL_KEYS and name not in _INTEGER_KEYS:
        return cell
    cell = unicodedata.normalize("NFKC", cell)
    if name in _DECIMAL_KEYS:
        return re.sub(r"^(\d*),(\d+)$", r"\1.\2", cell)
    if scientific := _SCIENTIFIC.fullmatch(cell):
        if len(scientific[2]) != int(scientific[3]):
            raise InputError(f"{name}: {cell} may have lost digits; format its column as text")
        return scientific[1] + scientific[2]
    if thousands_match := _THOUSANDS.fullmatch(cell):
        digits = cell.replace(thousands_match[1], "")
        if re.fullmatch(r"\d+[,.]000", cell):
            raise InputError(
                f"{name}: {cell} could be {digits} or {digits[:-3]}; write one of those"
            )
        return digits
    return cell


def _iter_records(text: str, header: Header) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each record's line number, raw text and cells. A quoted cell may span lines."""
    raw_lines: list[str] = []
    line_number = header.line.number
    # Matches spaces after a closing quote, which `csv` rejects in strict mode.
    padded = re.compile(rf'("(?:[^"]|"")*+")(?: ++(?=[{header.delimiter}]|$))?')

    def iter_source_lines() -> Iterator[str]:
        nonlocal line_number
        for line in _iter_lines_from(text, header.line):
            if raw_lines or not _IGNORED_LINE.match(line):
                is_complete_record = not raw_lines and line.count('"') % 2 == 0
                raw_lines.append(line)
                yield padded.sub(r"\1", line) if is_complete_record and '" ' in line else line
            else:
                line_number += 1

    try:
        for cells in csv.reader(
            iter_source_lines(), delimiter=header.delimiter, skipinitialspace=True, strict=True
        ):
            yield line_number, "".join(raw_lines), [cell.strip() for cell in cells]
            line_number += len(raw_lines)
            raw_lines.clear()
    except csv.Error as error:
        raise InputError(f"line {line_number}: {error}; check its quotes") from None


def parse_table_rows(text: str, header: Header, keys: Collection[str]) -> Iterator[Row]:
    """Yield the table's rows, keyed by the unnormalized header cells."""
    _check_header(header, keys)
    names = header.names
    column_count = max(column_index for column_index, cell in enumerate(header.cells, 1) if cell)
    titles = [
        cell or f"column {column_index}"
        for column_index, cell in enumerate(header.cells[:column_count], 1)
    ]
    # Unused columns that would silently receive the rest of a prompt with an unquoted comma.
    overflow_columns = [
        column_index
        for column_index in range(
            1,
            column_count if header.delimiter == "," and not header.has_space_after_delimiter else 0,
        )
        if names[column_index - 1] in ("prompt", "negative") and names[column_index] not in keys
    ]
    for line_number, raw_text, cells in _iter_records(text, header):
        if not any(cells) or cells == header.cells:
            continue
        try:
            pairs = (
                cells[column_index - 1 : column_index + 1] for column_index in overflow_columns
            )
            if any(cells[column_count:]) or any(
                len(pair) == 2 and all(pair) and ", ".join(pair) in raw_text for pair in pairs
            ):
                raise InputError(
                    f"a cell has no column; put quotes around text that holds {header.delimiter!r}"
                )
            if names[0] == "prompt" and _TOTAL.fullmatch(" ".join(cells).rstrip()):
                raise InputError("it could be a row of totals or a job; delete it, or reword it")
            columns = zip(titles, names, cells, strict=False)
            yield Row(
                line_number,
                {title: _normalize_number(name, cell) for title, name, cell in columns if cell},
            )
        except InputError as error:
            raise InputError(f"line {line_number}: {error}") from None
