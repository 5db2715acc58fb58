"""Adds a comment extension to a GIF, which ffmpeg cannot write (GIF89a, sections 18 to 26)."""

import shutil
from pathlib import Path

from kgen.core.atomic import create_partial_path, rename_atomically

_HEADER_BYTES = 13
_LOOP_EXTENSION_BYTES = 19


def add_gif_comment(path: Path, comment: str) -> None:
    """Insert `comment` before the frames and after the loop extension, which must come first."""
    text = comment.encode()
    sub_blocks = (text[start : start + 255] for start in range(0, len(text), 255))
    block = (
        b"!\xfe" + b"".join(bytes([len(sub_block)]) + sub_block for sub_block in sub_blocks) + b"\0"
    )
    with create_partial_path(path) as partial_path:
        with path.open("rb") as source, partial_path.open("wb") as target:
            target.write(header := source.read(_HEADER_BYTES))
            has_palette, palette_bits = header[10] >> 7, (header[10] & 7) + 1
            if has_palette:
                target.write(source.read(3 * 2**palette_bits))
            if source.peek(2).startswith(b"!\xff"):
                target.write(source.read(_LOOP_EXTENSION_BYTES))
            target.write(block)
            shutil.copyfileobj(source, target)
        rename_atomically(partial_path, path, replace=True)
