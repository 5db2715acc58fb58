"""Parser for plain-text batches: prompts, flag lines, `parameters` blocks and comments."""

import re
from collections.abc import Collection, Iterator

from kgen.errors import InputError
from kgen.recipes.importers.webui import (
    NEGATIVE_PROMPT_LABEL,
    TRAILER,
    find_settings_start,
    parse_flags,
    parse_parameters,
)
from kgen.recipes.lines import COMMENT, Line, Row, iter_nonblank_lines

_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_NEEDS_QUOTES = re.compile(r'[,;"#\t]|//|--')
_QUOTING_HINT = "to use it as a prompt, put the line in double quotes"


def _parse_line(line: Line, keys: Collection[str]) -> Row:
    text = line.text
    if (quoted_match := _QUOTED.fullmatch(text)) and _NEEDS_QUOTES.search(quoted_match[1]):
        return Row(line.number, {"prompt": quoted_match[1].replace('""', '"').strip()})
    try:
        if "--" in text and (values := parse_flags(text, keys)):
            return Row(line.number, values)
    except InputError as error:
        raise line.create_error(error) from None
    if "#" in text and re.search(r"^#|\s#\s", text):
        raise line.create_error(
            "its # could start a comment or be part of a prompt; begin a comment's own line with "
            f"# and a space, or {_QUOTING_HINT}"
        )
    if "\t" in text:
        raise line.create_error(
            "with its tab, it could be a table's row or a prompt; name a table's columns in its "
            f"first line, such as prompt and seed, or {_QUOTING_HINT}"
        )
    return Row(line.number, {"prompt": text})


def _split_blocks(lines: Iterator[Line]) -> Iterator[tuple[list[Line], bool]]:
    """Yield each block of lines and whether it ends in a settings line.

    A block without settings ends at its negative prompt, or else is a single line.
    """
    block: list[Line] = []
    negative_end = 0  # number of lines up to and including the negative prompt
    has_settings = False
    for line in lines:
        if has_settings and not block and TRAILER.match(line.text):
            continue
        if NEGATIVE_PROMPT_LABEL.search(line.text):
            if negative_end:
                yield block[:negative_end], False
            block = block[negative_end:]
            negative_end = len(block) + 1
        block.append(line)
        if find_settings_start(line.text) is not None:
            yield block, True
            block = []
            negative_end = 0
            has_settings = True
    if negative_end:
        yield block[:negative_end], False
    yield from (([line], False) for line in block[negative_end:])


def parse_prompt_list(text: str, keys: Collection[str]) -> Iterator[Row]:
    lines = (line for line in iter_nonblank_lines(text) if not COMMENT.match(line.text))
    if "Steps:" not in text and not NEGATIVE_PROMPT_LABEL.search(text):
        yield from (_parse_line(line, keys) for line in lines)
        return
    blocks = list(_split_blocks(lines))
    all_have_settings = all(has_settings for _, has_settings in blocks)
    for block, _ in blocks:
        values = parse_parameters("\n".join(line.text for line in block))
        if values and "\n" in values["prompt"] and not all_have_settings:
            raise block[0].create_error(
                "the lines from here could be several prompts, or one with the settings below "
                "them; put one prompt on one line, and plain prompts after the last settings"
            )
        yield Row(block[0].number, values) if values else _parse_line(block[0], keys)
