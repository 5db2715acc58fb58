"""Builds a contact sheet: evenly spaced video frames, labeled with their timestamps."""

import math

from PIL import Image, ImageDraw

from kgen.core.types import Size
from kgen.media.images import flatten_alpha

COLUMNS = 6
ROWS = 4
MAX_THUMBNAIL_SIDE = 256
GAP_PIXELS = 4


class ContactSheet:
    def __init__(self, frame_count: int, size: Size, fps: float) -> None:
        """If `frame_count` is 0 (a stream), the stride doubles whenever the sheet is full."""
        count = min(frame_count, COLUMNS * ROWS)
        self._selected_indices = {
            round(slot * (frame_count - 1) / max(count - 1, 1)) for slot in range(count)
        }
        self._fps, self._thumbnail_size = fps, size.scale_by(min(1, MAX_THUMBNAIL_SIDE / max(size)))
        self._stride = 1
        self._thumbnails: dict[int, Image.Image] = {}

    def add_frame(self, index: int, frame: Image.Image) -> None:
        is_selected = (
            index in self._selected_indices if self._selected_indices else index % self._stride == 0
        )
        if is_selected:
            self._thumbnails[index] = flatten_alpha(frame).resize(
                self._thumbnail_size, Image.Resampling.LANCZOS
            )
        if len(self._thumbnails) > COLUMNS * ROWS:
            self._stride *= 2
            self._thumbnails = {
                n: thumbnail for n, thumbnail in self._thumbnails.items() if n % self._stride == 0
            }

    @property
    def image(self) -> Image.Image:
        count = len(self._thumbnails)
        width, height = (side + GAP_PIXELS for side in self._thumbnail_size)
        image = Image.new(
            "RGB",
            (
                min(count, COLUMNS) * width - GAP_PIXELS,
                math.ceil(count / COLUMNS) * height - GAP_PIXELS,
            ),
        )
        for slot, (index, thumbnail) in enumerate(self._thumbnails.items()):
            left, top = slot % COLUMNS * width, slot // COLUMNS * height
            image.paste(thumbnail, (left, top))
            label = f"{index / self._fps:.2f} s"
            ImageDraw.Draw(image).text(
                (left + 4, top + 2), label, "white", stroke_width=1, stroke_fill="black"
            )
        return image
