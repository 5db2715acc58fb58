"""Parser for a batch that is a YAML list of rows or of prompts."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from kgen.errors import InputError
from kgen.recipes.importers.key_aliases import ID_KEY, normalize_key
from kgen.recipes.lines import Row
from kgen.recipes.yaml_loader import YamlDocument

YAML_SUFFIXES = ".yaml", ".yml"
_PREAMBLE = r"(?:\s|\#.*+|---|```.*+)*+"
_FIRST_KEY = re.compile(rf"{_PREAMBLE}-\s+(?:&[\w-]+\s+)?(?:\{{\s*)?(\w+):\s")
_FIRST_ITEM = re.compile(rf"{_PREAMBLE}(?:-\s|\[)")


def starts_with_list(text: str) -> bool:
    return bool(_FIRST_ITEM.match(text))


def starts_with_yaml_row(text: str, keys: Collection[str]) -> bool:
    """Return whether `text` starts like `- prompt: a lake`, with one of `keys` or `id`."""
    match = _FIRST_KEY.match(text)
    return bool(match and (match[1] == ID_KEY or normalize_key(match[1]) in keys))


def parse_yaml_rows(text: str, path: Path) -> Iterator[Row]:
    document = YamlDocument(path, text=text, allow_list=True)
    if document.items is None:
        if "scenes" in document.values:
            raise InputError(f"{path} looks like a recipe; render it with `kgen animate`")
        raise InputError(f"{path} should be a list of rows, with `- ` before each")
    for index, item in enumerate(document.items):
        if isinstance(item, list):
            location = document.format_location((index,))
            raise InputError(f"{location}: should be a prompt, or keys such as `prompt: a lake`")
        if item is not None:
            values = {"prompt": item} if isinstance(item, str) else item
            yield Row(document.get_line((index,)), values)
