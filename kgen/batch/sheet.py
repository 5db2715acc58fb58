"""The contact sheet of a batch: a thumbnail of each result, labeled with its file name."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched, islice
from pathlib import Path

from PIL import Image

from kgen.batch.items import BatchItem
from kgen.core.atomic import iter_numbered_paths
from kgen.core.ownership import FileStatus, OwnedDirectory
from kgen.core.types import Size
from kgen.errors import InputError, KgenError
from kgen.media.images import flatten_alpha, read_draft_image
from kgen.media.labels import LINE_HEIGHT, draw_label, wrap_text
from kgen.media.video_source import open_video_source
from kgen.storage.inputs import FileId, check_not_inputs
from kgen.storage.metadata import IMAGE_FORMATS, encode_image
from kgen.storage.paths import OutputTarget, check_writable
from kgen.storage.resume import FRAME_PATTERN
from kgen.tasks.events import EventCallback, Note, Progress

MANIFEST_NAME = ".kgen-sheets"
MAX_COLUMNS = 10
MAX_CELLS = 100  # Per page, which keeps both of its sides under 4,096 pixels.
CELL_SIZE = 256
GAP = 8
MAX_LABEL_LINES = 6
# Reaching a later frame of a video would decode every frame before it.
MAX_FRAME_INDEX = 48
TEXT_COLOR = "#1c1c1c"
PLACEHOLDER_COLOR = "#eee"


def _read_thumbnail(path: Path) -> Image.Image | None:
    """Return the reduced image or a frame of the video, or None if the file is unreadable."""
    with suppress(KgenError, StopIteration):
        if path.suffix.lower() in IMAGE_FORMATS.keys() - {".webp"} and path.is_file():
            image = read_draft_image(path, CELL_SIZE)[0]
        else:
            video = open_video_source(path)
            frame_index = min(video.frame_count // 2, MAX_FRAME_INDEX)
            image = next(islice(video.read_frames(), frame_index, None))
        image = flatten_alpha(image)
        image.thumbnail((CELL_SIZE, CELL_SIZE))
        return image
    return None


def draw_page(cells: Sequence[tuple[str, Image.Image | None]]) -> Image.Image:
    """Draw a grid of (label, thumbnail) pairs. A missing thumbnail is a gray placeholder."""
    column_count = min(MAX_COLUMNS, math.ceil(math.sqrt(len(cells))))
    labels = [wrap_text(label, CELL_SIZE, MAX_LABEL_LINES) for label, _ in cells]
    image_height = max((image.height for _, image in cells if image), default=CELL_SIZE)
    cell = Size(CELL_SIZE + GAP, image_height + LINE_HEIGHT * max(map(len, labels)) + 2 * GAP)
    row_count = math.ceil(len(cells) / column_count)
    size = GAP + cell.width * column_count, GAP + cell.height * row_count
    page = Image.new("RGB", size, "white")
    for index, ((_, image), lines) in enumerate(zip(cells, labels, strict=True)):
        row, column = divmod(index, column_count)
        left, top = GAP + column * cell.width, GAP + row * cell.height
        image = image or Image.new("RGB", (CELL_SIZE, image_height), PLACEHOLDER_COLOR)
        page.paste(image, (left, top + image_height - image.height))
        label = draw_label([(line, TEXT_COLOR) for line in lines], CELL_SIZE)
        page.paste(label, (left, top + image_height + GAP // 2))
    return page


class BatchSheet:
    """The pages `a.png`, `a-2.png` and so on. A later run updates them without --force."""

    def __init__(self, path: Path, items: Sequence[BatchItem], output: OutputTarget) -> None:
        self._path, self._output = path, output
        self._items = sorted(items, key=lambda item: item.line)
        self._page_paths = list(
            islice(iter_numbered_paths(path), math.ceil(len(items) / MAX_CELLS))
        )
        self._directory = OwnedDirectory(path.parent, path.parent / MANIFEST_NAME)

    def check_paths(self, input_ids: set[FileId]) -> None:
        """Raise InputError if a page would replace an input, a result or another tool's file."""
        if self._output.to_stdout:
            raise InputError("--sheet reads the results' files, so give -o a directory/")
        OutputTarget(str(self._path.absolute())).get_file_path(IMAGE_FORMATS)
        check_not_inputs(self._page_paths, input_ids, "--sheet")
        page_directory = self._path.parent.resolve()
        page_names = {path.name for path in self._page_paths}
        for item in self._items:
            is_frame = item.is_directory and self._path.match(FRAME_PATTERN)
            if (is_frame and item.path.resolve() == page_directory) or (
                item.path.name in page_names and item.path.parent.resolve() == page_directory
            ):
                raise InputError(
                    f"--sheet would overwrite {item.name}; give the sheet another name"
                )
        for path in self._page_paths:
            if not (self._output.force and path == self._path):
                self._directory.check_replaceable(path)
        check_writable(self._path.parent, "--sheet")

    def write_pages(self, failed_items: set[BatchItem], on_event: EventCallback) -> None:
        names = [os.path.abspath(item.name) for item in self._items]  # noqa: PTH100
        common_directory = os.path.commonpath(list(map(os.path.dirname, names)))

        def read_cell(item: BatchItem) -> tuple[str, Image.Image | None]:
            label = os.path.relpath(item.name, common_directory)
            image = None if item in failed_items else _read_thumbnail(item.path)
            return (label if image else f"{label} (failed)"), image

        pages = zip(self._page_paths, batched(self._items, MAX_CELLS), strict=True)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as threads:
            for page_number, (path, items) in enumerate(pages, 1):
                content = encode_image(draw_page(list(threads.map(read_cell, items))), path.suffix)
                self._directory.write_file(path, content, self._output.force and path == self._path)
                on_event(Progress("Sheet", page_number, len(self._page_paths), "pages"))
        for path in islice(iter_numbered_paths(self._path), len(self._page_paths), None):
            if self._directory.get_status(path) is not FileStatus.OWNED:
                break
            self._directory.remove_files([path])
        last_page = f" to {self._page_paths[-1]}" if len(self._page_paths) > 1 else ""
        on_event(Note(f"the sheet is in {self._path}{last_page}"))
