"""Contact sheets: the labeled grid as one image, or several if it exceeds MAX_SHEET_SIZE."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from kgen.compare.anonymize import MAX_PREVIEW_SIZE, get_cell_preview_name
from kgen.compare.study import PREVIEWS_DIRECTORY, Case, Cell, Study
from kgen.core.atomic import iter_numbered_paths
from kgen.core.ownership import FileStatus, OwnedDirectory
from kgen.core.types import Size
from kgen.media.images import open_image, read_image
from kgen.media.labels import LINE_HEIGHT, draw_label, wrap_text
from kgen.storage.metadata import encode_image

SHEET_FILE = "sheet.png"
MAX_SHEET_SIZE = 4096
MAX_FULL_SIZE_CELLS = 64  # With more cells, previews are limited to half of MAX_PREVIEW_SIZE.
MIN_CELL_WIDTH = 112
LABEL_WIDTH = 232
GAP = 8
MAX_HEADER_LINES = 4
CAPTION_LINES = 3  # Lines reserved below each cell when cells have individual prompts.
TEXT_COLOR = "#1c1c1c"
MUTED_COLOR = "#666"
PLACEHOLDER_COLOR = "#eee"


class SheetLayout(NamedTuple):
    columns: list[str]
    rows: Sequence[tuple[Case, str, list[Cell | None]]]
    cell_size: Size
    row_height: int

    @property
    def width(self) -> int:
        return LABEL_WIDTH + 2 * GAP + (self.cell_size.width + GAP) * len(self.columns)


def _draw_sheet(study_directory: Path, layout: SheetLayout) -> Image.Image:
    columns, rows, cell_size, row_height = layout
    headers = [wrap_text(column, cell_size.width, MAX_HEADER_LINES) for column in columns]
    offsets = range(LABEL_WIDTH + 2 * GAP, layout.width, cell_size.width + GAP)
    top = LINE_HEIGHT * max(map(len, headers)) + 2 * GAP
    sheet = Image.new("RGB", (layout.width, top + row_height * len(rows)), "white")
    for x, header in zip(offsets, headers, strict=True):
        sheet.paste(draw_label([(line, TEXT_COLOR) for line in header], cell_size.width), (x, GAP))
    for row_index, (case, label, cells) in enumerate(rows):
        y = top + row_index * row_height
        max_lines = cell_size.height // LINE_HEIGHT
        details = wrap_text(label, LABEL_WIDTH, max_lines - 1)
        prompt = wrap_text(case.prompt, LABEL_WIDTH, max_lines - len(details))
        lines = [(line, TEXT_COLOR) for line in prompt] + [(line, MUTED_COLOR) for line in details]
        sheet.paste(draw_label(lines, LABEL_WIDTH), (GAP, y))
        for x, cell in zip(offsets, cells, strict=True):
            if cell is None:
                sheet.paste(Image.new("RGB", cell_size, PLACEHOLDER_COLOR), (x, y))
                continue
            image = read_image(study_directory / PREVIEWS_DIRECTORY / get_cell_preview_name(cell))
            image.thumbnail(cell_size)
            sheet.paste(image, (x, y))
            if cell.prompt:
                caption = [
                    (line, TEXT_COLOR)
                    for line in wrap_text(cell.prompt, cell_size.width, CAPTION_LINES)
                ]
                sheet.paste(draw_label(caption, cell_size.width), (x, y + cell_size.height))
    return sheet


def _compute_cell_size(study_directory: Path, study: Study) -> Size:
    """Return the cell size in pixels: the bounding size of all previews, clamped to the limits."""
    sizes = []
    for *_, cell in study.iter_cells():
        with open_image(
            study_directory / PREVIEWS_DIRECTORY / get_cell_preview_name(cell)
        ) as image:
            sizes.append(image.size)
    cell_size = Size(*map(max, zip(*sizes, strict=True)))
    max_size = MAX_PREVIEW_SIZE / 2 if len(sizes) > MAX_FULL_SIZE_CELLS else MAX_PREVIEW_SIZE
    cell_size = cell_size.scale_by(min(1, max_size / max(cell_size)))
    return Size(max(cell_size.width, MIN_CELL_WIDTH), max(cell_size.height, 3 * LINE_HEIGHT))


def plan_sheets(study_directory: Path, study: Study) -> list[SheetLayout]:
    cell_size = _compute_cell_size(study_directory, study)
    columns = study.columns
    has_captions = any(cell.prompt for *_, cell in study.iter_cells())
    row_height = cell_size.height + GAP + (CAPTION_LINES * LINE_HEIGHT if has_captions else 0)
    column_count = (MAX_SHEET_SIZE - LABEL_WIDTH - 2 * GAP) // (cell_size.width + GAP)
    row_count = (MAX_SHEET_SIZE - MAX_HEADER_LINES * LINE_HEIGHT - 2 * GAP) // row_height
    return [
        SheetLayout(
            columns[start : start + column_count],
            [(case, label, cells[start : start + column_count]) for case, label, cells in rows],
            cell_size,
            row_height,
        )
        for rows in batched(study.iter_rows(), row_count)
        for start in range(0, len(columns), column_count)
    ]


def list_sheets(directory: OwnedDirectory) -> list[Path]:
    """Return the sheets that kgen wrote, in numeric order, excluding similarly named user files."""
    paths = (
        path
        for path in directory.list_files()
        if path.parent == directory.root and re.fullmatch(r"sheet(-[0-9]+)?\.png", path.name)
    )
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def write_sheets(directory: OwnedDirectory, study: Study) -> list[Path]:
    """Write the sheets unless all exist unmodified. File names used by user files are skipped."""
    layouts = plan_sheets(directory.root, study)
    paths = list_sheets(directory)
    if [directory.get_status(path) for path in paths] == [FileStatus.OWNED] * len(layouts):
        return paths
    directory.remove_files(paths)
    free_paths = (
        path
        for path in iter_numbered_paths(directory.root / SHEET_FILE)
        if not os.path.lexists(path)
    )
    paths = list(islice(free_paths, len(layouts)))

    def write_sheet(path: Path, layout: SheetLayout) -> None:
        directory.write_file(path, encode_image(_draw_sheet(directory.root, layout), ".png"))

    with ThreadPoolExecutor(2) as thread_pool:
        list(thread_pool.map(write_sheet, paths, layouts))
    return paths
