"""Text wrapping and rendering for sheet labels. A word that fits on a line is never split."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from PIL import Image, ImageDraw, ImageFont

LINE_HEIGHT = 18
FONT_SIZE, MIN_FONT_SIZE = 13, 9
MAX_CHARACTERS = 2000
ELLIPSIS = "..."
# Line break patterns in priority order, each with the font size at which a token must fit to remain
# unsplit.
_BREAK_RULES = (
    (r"(?<= )", FONT_SIZE),
    (r"(?<==)", MIN_FONT_SIZE),
    (r"(?<=[-_/.,:;])", MIN_FONT_SIZE),
)


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Load a system font if available, since Pillow's default font covers little beyond ASCII."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def _fits_width(text: str, width: int, font_size: int = FONT_SIZE) -> bool:
    return _load_font(font_size).getlength(text.rstrip()) <= width


def _split_tokens(text: str, width: int, rules: Sequence[tuple[str, int]]) -> Iterator[str]:
    if not rules:
        yield from text
        return
    pattern, font_size = rules[0]
    for token in filter(None, re.split(pattern, text)):
        if _fits_width(token, width, font_size):
            yield token
        else:
            yield from _split_tokens(token, width, rules[1:])


def wrap_text(text: str, width: int, max_lines: int) -> list[str]:
    """Wrap `text` into at most `max_lines` lines of `width` pixels.

    A word wider than `width` gets a separate line, which `draw_label` renders in a smaller font.
    """
    lines: list[str] = []
    for token in _split_tokens(" ".join(text[:MAX_CHARACTERS].split()), width, _BREAK_RULES):
        if lines and _fits_width(lines[-1] + token, width):
            lines[-1] += token
        elif len(lines) < max_lines:
            lines.append(token)
        else:
            lines[-1] = lines[-1].rstrip() + ELLIPSIS
            break
    return [line.rstrip() for line in lines]


def draw_label(lines: Sequence[tuple[str, str]], width: int) -> Image.Image:
    """Draw each (text, color) line. As a separate image, the label cannot overlap a cell."""
    label = Image.new("RGB", (width, LINE_HEIGHT * len(lines)), "white")
    draw = ImageDraw.Draw(label)
    for index, (text, color) in enumerate(lines):
        sizes = (
            size for size in range(FONT_SIZE, MIN_FONT_SIZE, -1) if _fits_width(text, width, size)
        )
        draw.text((0, index * LINE_HEIGHT), text, color, _load_font(next(sizes, MIN_FONT_SIZE)))
    return label
