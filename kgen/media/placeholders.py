"""The card that stands for a generated scene in a preview."""

import textwrap

from PIL import Image, ImageDraw, ImageFont

from kgen.core.types import Size

_LINE_CHARACTERS = 30
_MAX_LINES = 6


def create_text_card(text: str, size: Size) -> Image.Image:
    card = Image.new("RGB", size, (48, 48, 48))
    lines = textwrap.fill(text, _LINE_CHARACTERS, max_lines=_MAX_LINES, placeholder=" ...")
    font_size = min(1.6 * size.width / _LINE_CHARACTERS, size.height / (_MAX_LINES + 3))
    ImageDraw.Draw(card).text(
        (size.width / 2, size.height / 2),
        lines,
        font=ImageFont.load_default(max(font_size, 4)),
        anchor="mm",
        align="center",
    )
    return card
