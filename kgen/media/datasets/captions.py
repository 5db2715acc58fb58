"""Finds each image's caption in sidecar files and metadata tables. Does not import torch."""

import csv
import io
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Literal

from kgen.errors import InputError
from kgen.recipes.fields import MAX_PROMPT_CHARACTERS
from kgen.recipes.importers.batch_file import MAX_BATCH_BYTES, parse_json_rows
from kgen.recipes.lines import Row
from kgen.recipes.yaml_loader import read_text

SIDECAR_SUFFIXES = ".txt", ".caption"
METADATA_TABLE_NAMES = "metadata.jsonl", "metadata.csv"
DEFAULT_CAPTION_NAME = "default.txt"  # ai-toolkit's caption for the images that have none

_CAPTION_KEYS = "text", "caption", "prompt"
_EMPTY_LINE = re.compile(r"[,; ]*|```\w*")  # only separators, or a Markdown code fence

type CaptionSource = Literal["sidecar", "metadata", "folder"]
type CaptionLines = Literal["random", "first", "join"]


def normalize_file_name(name: str) -> str:
    """Return a key that is equal for names that Windows or macOS treats as the same file."""
    return unicodedata.normalize("NFC", name).casefold()


def normalize_caption(text: str) -> str | None:
    """Collapse the whitespace in each line and drop empty lines. Return None if none is left."""
    lines = (" ".join(line.split()) for line in text.replace("\ufeff", " ").splitlines())
    caption = "\n".join(filter(None, lines))
    if len(caption) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"its caption is past the limit of {MAX_PROMPT_CHARACTERS} characters")
    if re.search(r"[\x00\ud800-\udfff]", caption):
        raise InputError("its caption is not Unicode text; save it as UTF-8")
    return caption or None


def split_caption(caption: str, mode: CaptionLines) -> list[str]:
    """Return the caption alternatives that training samples from."""
    if mode == "join":
        return [caption.replace("\n", " ")]
    caption = "\n".join(line for line in caption.split("\n") if not _EMPTY_LINE.fullmatch(line))
    if not caption.endswith(","):  # otherwise every alternative may end in a comma
        caption = caption.replace(",\n", ", ")
    lines = caption.split("\n")
    return lines[:1] if mode == "first" else lines


def _read_table_rows(path: Path) -> Iterator[Row]:
    text = read_text(path, MAX_BATCH_BYTES)
    try:
        if path.suffix.lower() == ".jsonl":
            yield from parse_json_rows(text)
        else:
            delimiter = max(",;\t", key=text.partition("\n")[0].count)
            reader = csv.DictReader(
                io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
            )
            for values in reader:
                if None in values:
                    raise csv.Error(f"line {reader.line_num}: put quotes around the caption")
                if any(values.values()):
                    yield Row(reader.line_num, values)
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}, {error}") from None


def _read_table_captions(directory: Path, table_name: str) -> Iterator[tuple[str, str]]:
    """Yield each row's image name, relative to `directory`, and its caption."""
    has_caption_column = False
    has_rows = False
    for line_number, raw_values in _read_table_rows(directory / table_name):
        values = {key.strip().casefold(): value for key, value in raw_values.items()}
        name = values.get("file_name")
        caption = next((values[key] for key in _CAPTION_KEYS if values.get(key)), "")
        if not (name and isinstance(name, str) and isinstance(caption, str)):
            raise InputError(
                f"{directory / table_name}, line {line_number}: "
                "should have a file_name and a text, both as text"
            )
        has_rows = True
        has_caption_column = has_caption_column or not values.keys().isdisjoint(_CAPTION_KEYS)
        name = posixpath.join(posixpath.dirname(table_name), name.replace("\\", "/"))
        yield posixpath.normpath(name), caption
    if has_rows and not has_caption_column:
        raise InputError(f"{directory / table_name} has no captions; call their column text")


class CaptionIndex:
    """Looks up each image's caption, and tracks the captions that no image uses."""

    def __init__(
        self, directory: Path, names: list[str], suffixes: tuple[str, ...] = SIDECAR_SUFFIXES
    ) -> None:
        self._directory = directory
        self._suffixes = suffixes
        self._sidecars = defaultdict[str, list[str]](list)
        self._rows = defaultdict[str, list[tuple[str, str, str]]](list)
        self._unused: dict[str, str] = {}
        self._overridden: dict[str, str] = {}
        for name in names:
            if PurePosixPath(name).name.lower() in METADATA_TABLE_NAMES:
                self.add_rows(name, _read_table_captions(directory, name))
            else:
                self._sidecars[normalize_file_name(name)].append(name)
                self._unused[name] = "a caption without an image"

    def add_rows(self, table_name: str, rows: Iterable[tuple[str, str]]) -> None:
        """Add the (image name, caption) rows of a table."""
        for image_name, caption in rows:
            # The curation page displays the label and must not disclose an external path.
            is_outside = re.search(r"^(/|~|\.\./)|(^|/)[A-Za-z]:/", image_name)
            display_name = PureWindowsPath(image_name).name if is_outside else image_name
            label = f"{table_name}'s row for {display_name}"
            self._rows[normalize_file_name(image_name)].append((image_name, label, caption))
            self._unused[label] = "matches no image"

    def _iterate_candidates(self, name: str) -> Iterator[tuple[str, CaptionSource, str]]:
        """Yield (label, source, text) for each caption of image `name`, in precedence order.

        Among names that differ only in case, an exact match takes precedence.
        """
        for stem in name, posixpath.splitext(name)[0]:
            for suffix in self._suffixes:
                files = self._sidecars.get(normalize_file_name(stem + suffix), [])
                for file in [file for file in files if file.startswith(stem)] or files:
                    self._unused.pop(file, None)
                    yield file, "sidecar", read_text(self._directory.absolute() / file)
        rows = self._rows.get(normalize_file_name(name), [])
        for _, label, caption in [row for row in rows if row[0] == name] or rows:
            self._unused.pop(label, None)
            yield label, "metadata", caption

    def find_caption(self, name: str) -> tuple[str | None, CaptionSource | None]:
        selected_caption: tuple[str | None, CaptionSource | None] = None, None
        for label, source, text in self._iterate_candidates(name):
            if (caption := normalize_caption(text)) and not selected_caption[0]:
                selected_caption = caption, source
            elif caption and caption != selected_caption[0]:
                self._overridden[label] = "its image has another caption, which takes precedence"
        return selected_caption

    def find_default_caption(self, name: str) -> str | None:
        """Return the `default.txt` in the directory of image `name`."""
        default_name = posixpath.join(posixpath.dirname(name), DEFAULT_CAPTION_NAME)
        for file in self._sidecars.get(normalize_file_name(default_name), []):
            self._unused.pop(file, None)
            return normalize_caption(read_text(self._directory.absolute() / file))
        return None

    def get_unused(self) -> dict[str, str]:
        """Map each caption file or row that no image uses to the reason."""
        return self._unused | self._overridden
