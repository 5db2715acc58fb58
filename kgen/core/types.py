"""Shared value types, size limits, and name and path parsers that do not depend on pydantic."""

import difflib
import math
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from kgen.errors import InputError

MAX_GENERATED_PIXELS = 4096 * 4096  # per forward pass
MAX_IMAGE_PIXELS = 128_000_000  # per input or output file
MAX_SIDE_PIXELS = 16_383  # WebP's limit, the lowest among the formats
MAX_PATH_BYTES = 4_000


def format_suggestion(raw_name: str, names: Collection[str]) -> str:
    """Return a hint with the closest match to `raw_name`, or else all of `names`."""
    close_matches = difflib.get_close_matches(raw_name, names, n=1)
    return (
        f"did you mean {close_matches[0]}?" if close_matches else f"choose from {', '.join(names)}"
    )


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_]+", "-", name.strip().casefold())


def resolve_choice(raw_name: str, names: Collection[str], kind: str) -> str:
    """Return the entry of `names` matching `raw_name`, ignoring case and separator style."""
    name = normalize_name(raw_name)
    if name not in names:
        raise InputError(f"there is no {kind} {raw_name!r}; {format_suggestion(name, names)}")
    return name


def parse_path(raw_path: str | Path) -> Path:
    """Validate a user-supplied path and expand `~`; `~draft.png` stays a file name."""
    try:
        encoded_path = os.fsencode(Path(raw_path).as_posix())
    except UnicodeError:
        encoded_path = b"\0"
    if b"\0" in encoded_path:
        raise InputError(f"{str(raw_path)!r} holds a character that no file name can")
    if len(encoded_path) > MAX_PATH_BYTES or max(map(len, encoded_path.split(b"/"))) > 255:
        raise InputError(f"the name {str(raw_path)[:40]}... is too long for a file; shorten it")
    return Path(os.path.expanduser(raw_path))  # noqa: PTH111


class PromptPair(NamedTuple):
    """A prompt and a negative prompt. `negative=None` differs from an empty string."""

    prompt: str
    negative: str | None = None


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def pixels(self) -> int:
        return self.width * self.height

    def scale_by(self, factor: float) -> "Size":
        return Size(*(max(1, round(side * factor)) for side in self))

    def round_up(self, multiple: int) -> "Size":
        return Size(*(math.ceil(side / multiple) * multiple for side in self))

    def check_limits(self, max_pixels: int) -> "Size":
        if self.pixels > max_pixels or max(self) > MAX_SIDE_PIXELS:
            raise InputError(
                f"{self} is past the limit of {max_pixels / 1e6:.1f} megapixels and "
                f"{MAX_SIDE_PIXELS} pixels a side; ask for a smaller size"
            )
        return self
