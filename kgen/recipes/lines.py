"""Lazy iteration over the lines of a batch file, which may have a million rows."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from kgen.errors import InputError

# Excludes `#sunset`, which may be a hashtag. The last alternative is a Markdown code fence.
COMMENT = re.compile(r"#(?![^\W_])|//|```")


class Row(NamedTuple):
    line: int
    values: dict[str, Any]


class Line(NamedTuple):
    number: int
    text: str
    start: int  # character offset in the file

    def create_error(self, message: object) -> InputError:
        return InputError(f"line {self.number}: {message}")


def iter_nonblank_lines(text: str) -> Iterator[Line]:
    """Yield the nonblank lines of `text`, stripped of surrounding whitespace."""
    number, start = 1, 0
    for match in re.finditer(r"[^\s\ufeff\u200b].*", text):
        number += text.count("\n", start, match.start())
        start = match.start()
        yield Line(number, match[0].rstrip(), start)
