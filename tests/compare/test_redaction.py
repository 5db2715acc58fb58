"""A study contains neither the directory names nor the metadata of its input files."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import ExifTags, Image

from kgen.compare.redaction import InputCollector, PublicNames, map_axes
from kgen.compare.study import read_study
from tests.compare.conftest import write_votes
from tests.model_files import create_lora_layers, write_lora
from tests.storage.test_written_by_0_4_0 import extract_fixture
from tests.support import ROOT, get_max_pixel_difference

MINI_MODEL_DIRECTORY = ROOT / "kgen/models/mini"


def find_files_containing(*texts):
    files = (path for path in Path("study").rglob("*") if path.is_file())
    return [path for path in files if any(text.encode() in path.read_bytes() for text in texts)]


@pytest.mark.parametrize(
    ("key", "values", "expected"),
    [
        ("lora", "none /home/ada/ink.pt:0.5 ~/x/oil.pt styles/pen", "none ink.pt:0.5 oil.pt pen"),
        ("lora", "a/ink.pt a/ink.pt:2 b/ink.pt c/ink-2.pt", "ink.pt ink.pt:2 ink-3.pt ink-2.pt"),
        ("model", "sdxl org/repo ~/models/sdxl ../ada/m.gguf", "sdxl org/repo ./sdxl ./m.gguf"),
        ("model", "ada/m.safetensors ada/models/m/", "./m.safetensors ./m"),
        ("control", "depth:0.5 pose=/home/ada/union:0.8", "depth:0.5 pose=./union:0.8"),
        ("image", "/home/ada/a.png a.png", "a-2.png a.png"),
        ("recipe", "/home/ada/a.yaml ada/b.yaml", "a.yaml b.yaml"),
        ("depth", "flat ./ada/depth.png", "flat ./depth.png"),
        ("negative", "a/b ./c", "a/b ./c"),
        ("fps", "30000/1001 24", "30000/1001 24"),
    ],
)
def test_labels_are_distinct_base_names(key, values, expected):
    map_axes(axes := {key: values.split()}, paths := InputCollector())
    assert map_axes(axes, PublicNames(paths).get_label) == {key: expected.split()}


def test_no_file_contains_input_directories_or_metadata(kgen, home, photo):
    for seed, directory in enumerate(("lovelace/first-run", "lovelace/second-run")):
        Path(directory).mkdir(parents=True)
        write_lora(
            create_lora_layers(MINI_MODEL_DIRECTORY, seed),
            Path(directory, "ink.safetensors"),
            "kohya",
        )
    Path("lovelace/landscapes").symlink_to(MINI_MODEL_DIRECTORY)
    exif = Image.Exif()
    exif[ExifTags.Base.Artist], exif[ExifTags.Base.Orientation] = "lovelace", 6
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = "gps-datum"
    photo.save("lovelace/photo.jpg", exif=exif, comment="lovelace", quality=95, subsampling=0)
    outcome = kgen(
        "compare sea -m lovelace/landscapes --size 32x32 --steps 2 --task img2img "
        f"--image {home}/lovelace/photo.jpg "
        f"--vary lora={home}/lovelace/first-run/ink.safetensors,lovelace/second-run/ink.safetensors"
    )
    assert "second-run/ink.safetensors as ink-2.safetensors" in outcome.err
    write_votes(lambda *_: "left")
    kgen("tally study votes.json")
    assert find_files_containing("lovelace", "-run/", "gps-datum", str(home.parent)) == []
    study = read_study(Path("study"))
    assert study.labels == ["lora=ink.safetensors", "lora=ink-2.safetensors"]
    assert "./photo.jpg sea --model ./landscapes" in study.cases[0].cells[1].command
    with Image.open(f"study/ballot/pictures/{study.cases[0].sources[0]}") as source:
        assert [name for name, _ in source.applist] == ["APP0"]
        assert get_max_pixel_difference(source, photo.rotate(-90, expand=True)) < 32


def test_tally_removes_the_paths_from_a_format_1_study(kgen):
    extract_fixture("study")
    stored = json.loads(Path("study/study.json").read_text())
    stored["axes"] = {"lora": ["/home/ada/a/ink.pt", "/home/ada/b/ink.pt:0.5"]}
    row = {"task": "animate", "model": "mini", "scenes": [{"image": "./../ada/first.png"}]}
    commands = [
        "kgen img2img ./../ada/in.png a/b --model mini --fast --lora /home/ada/a/ink.pt:1",
        f"printf '%s\\n' '{json.dumps(row)}' | kgen batch -",
    ]
    for cell, command in zip(stored["cases"][0]["cells"], commands, strict=True):
        cell["command"] = command
    Path("study/study.json").write_text(json.dumps(stored))
    shutil.copy("study/sheet.png", "study/sheet-2.png")
    old_sheet = Path("study/sheet.png").read_bytes()

    assert kgen("tally study --json").records[0]["votes"] == 4
    assert find_files_containing("ada/") == []
    study = read_study(Path("study"))
    assert (study.format, study.labels) == (2, ["lora=ink.pt", "lora=ink-2.pt:0.5"])
    assert [cell.command for cell in study.cases[0].cells] == [
        "kgen img2img ./in.png a/b --model mini --fast --lora ink.pt:1",
        commands[1].replace("../ada/", ""),
    ]
    sheets = [Path("study", name).read_bytes() for name in ("sheet.png", "sheet-2.png")]
    assert sheets[0] != old_sheet and sheets[1] == old_sheet
