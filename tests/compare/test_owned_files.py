"""A study deletes and updates only the files that kgen wrote."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from kgen.compare import sheet
from kgen.compare.study import read_study
from kgen.core.ownership import OwnedDirectory
from tests.compare.conftest import SMALL_MODEL_FLAGS, write_votes
from tests.storage.test_written_by_0_4_0 import extract_fixture


def read_files(*names):
    return {name: Path("study", name).read_bytes() for name in names}


def list_sheet_names():
    return sorted(path.stem for path in Path("study").glob("sheet*"))


def test_only_owned_sheets_and_copies_are_deleted(kgen, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_SHEET_SIZE", 400)  # One column fits on each sheet.
    names = "sheet-2.png", f"previews/{'a' * 20}.jpg", f"ballot/pictures/{'a' * 20}.jpg"
    for path in (Path("study", name) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user file")
    # These simulate the outputs of another kgen command in the same directory.
    other_outputs = "photo.png", "previews/1.png"
    for name in other_outputs:
        OwnedDirectory(Path("study")).write_file(Path("study", name), b"other output")
    command = f"compare sea {SMALL_MODEL_FLAGS} --steps 1 --vary guidance=1,2"
    kgen(f"{command},3,4")
    assert list_sheet_names() == ["sheet", "sheet-2", "sheet-3", "sheet-4", "sheet-5"]
    assert "sheet-2.png" not in Path("study/report.html").read_text()

    Image.open("study/sheet.png").rotate(180).save("study/sheet.png")
    expected = read_files("sheet.png", *names, *other_outputs)
    kgen(f"{command} --force")
    assert read_files(*expected) == expected
    assert list_sheet_names() == ["sheet", "sheet-2", "sheet-3", "sheet-4"]
    assert len(list(Path("study").rglob("*.jpg"))) == 2 + 2 * 2

    write_votes(lambda *_: "tie")
    Path("study/report.html").write_text("edited")
    for command_line in (f"{command} --force", "tally study votes.json"):
        assert "report.html was modified" in kgen(command_line, code=2).err
    assert Path("study/report.html").read_text() == "edited"


@pytest.mark.parametrize("is_current_format", [False, True])
def test_a_study_without_an_ownership_manifest_is_adopted(kgen, is_current_format):
    extract_fixture("study")
    cells = [cell for *_, cell in read_study(Path("study")).iter_cells()]
    if is_current_format:
        kgen("tally study")
        Path("study/.kgen-files").unlink()
    shutil.copy("study/sheet.png", "study/sheet-2.png")
    expected = read_files("sheet-2.png", f"votes/{'a' * 20}.json")
    command = "compare prompts.txt -m mini --steps 4 --size 32x32 -q --vary guidance=2"
    kgen(f"{command},7,9 --dry-run")
    assert not Path("study/.kgen-files").exists()

    kgen(f"{command},7,9")
    assert [cell for _, index, cell in read_study(Path("study")).iter_cells() if index < 2] == cells
    assert read_files(*expected) == expected and list_sheet_names() == ["sheet", "sheet-2"]
    assert kgen("tally study --json").records[0]["votes"] == 4
    kgen(f"{command},9 --update")
    assert len(list(Path("study").rglob("*.jpg"))) == 2 * 4
