"""Tests of `batch --sheet`."""

from pathlib import Path

import pytest
from PIL import Image

from kgen.batch import sheet
from kgen.errors import KgenError
from tests.batch.support import BATCH_COMMAND, VIDEO_ROW, get_generated_paths
from tests.support import write_rows

pytestmark = pytest.mark.usefixtures("fake_executor")

SHEET_COMMAND = f"{BATCH_COMMAND} -o out/ --sheet sheet.png"


@pytest.fixture
def drawn_labels(monkeypatch):
    """Record the text that is drawn under each cell."""
    labels, draw_label = [], sheet.draw_label

    def record_label(lines, width):
        labels.append("".join(text for text, _ in lines))
        return draw_label(lines, width)

    monkeypatch.setattr(sheet, "draw_label", record_label)
    return labels


def test_the_sheet_shows_finished_and_new_results_with_their_names(kgen, drawn_labels):
    rows = [{"prompt": "a lake " * 9}, {"prompt": "b", "output": "more/b.webp"}]
    write_rows(*rows)
    kgen(SHEET_COMMAND)
    drawn_labels.clear()
    write_rows(*rows, VIDEO_ROW | {"output": "c.mp4"}, VIDEO_ROW | {"output": "d/"})
    records = kgen(SHEET_COMMAND).records
    assert drawn_labels == [Path(row["path"]).relative_to("out").as_posix() for row in records]
    expected_color = Image.open(records[0]["path"]).getpixel((0, 0))
    assert Image.open("sheet.png").getpixel((sheet.GAP, sheet.GAP)) == expected_color


def test_a_full_page_with_the_longest_labels_is_within_4096_pixels():
    cell = "w" * 255, Image.new("RGB", (sheet.CELL_SIZE, sheet.CELL_SIZE))
    assert max(sheet.draw_page([cell] + [("", None)] * (sheet.MAX_CELLS - 1)).size) <= 4096


def test_a_large_sheet_is_split_and_surplus_pages_are_removed(kgen, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_CELLS", 2)
    write_rows({"prompt": "a"})
    assert "sheet.png to sheet-3.png" in kgen(f"{SHEET_COMMAND} -n 5").err
    assert get_generated_paths(kgen(f"{SHEET_COMMAND} -n 3")) == []
    assert sorted(map(str, Path().glob("*.png"))) == ["sheet-2.png", "sheet.png"]


def test_a_failed_row_has_a_placeholder(kgen, fake_executor, drawn_labels):
    def fail_first_row():
        fake_executor.before_each = lambda: None
        raise KgenError("out of memory")

    fake_executor.before_each = fail_first_row
    write_rows({"prompt": "a", "output": "a.png"}, {"prompt": "b", "output": "b.png"})
    kgen(SHEET_COMMAND, code=1)
    assert drawn_labels == ["a.png (failed)", "b.png"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--sheet other.png", "other.png exists and was not written by kgen"),
        ("--sheet other.jpg --force", "other-2.jpg exists and was not written by kgen"),
        ("--sheet photo.png --force", "an input is never replaced"),
        ("--sheet a-1.png --force", "--sheet would overwrite a-1.png"),
        ("--sheet sheet.txt", "should end in .png"),
    ],
)
def test_a_sheet_replaces_no_other_file(kgen, fake_executor, photo, monkeypatch, flags, expected):
    monkeypatch.setattr(sheet, "MAX_CELLS", 1)
    for name in ("other.png", "other-2.jpg"):
        photo.save(name)
    write_rows({"task": "img2img", "image": "photo.png", "prompt": "a", "output": "a.png"})
    assert expected in kgen(f"{BATCH_COMMAND} -n 2 {flags}", code=2).err
    assert not fake_executor.generated_keys
