"""Updating the directory that `kgen curate -o` wrote."""

import random
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.curate.test_curation import read_directory_contents
from tests.tagged_images import find_markers, save_tagged_image

CURATE_COMMAND = "curate --only size --min-size 16 --no-page"


def write_image(name, seed, caption=None, size=16):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    Image.frombytes("L", (size, size), random.Random(seed).randbytes(size**2)).save(path)
    if caption:
        path.with_suffix(".txt").write_text(caption)
    return path


def read_files(directory):
    return {
        name: data
        for name, data in read_directory_contents(directory).items()
        if not name.startswith(".")
    }


def test_export_preserves_caption_lines(kgen):
    write_image("in/barn.png", 0, "a red barn\r\nbarn, snow\r\n\r\nA barn.")
    kgen(f"{CURATE_COMMAND} in -o out")
    assert Path("out/barn.txt").read_text() == "a red barn\nbarn, snow\nA barn.\n"


@pytest.mark.parametrize("flags", ["", "--force"])
def test_edited_captions_and_images_are_preserved_and_reported(kgen, flags):
    for seed, name in enumerate("abcd"):
        write_image(f"in/{name}.png", seed, "original")
    kgen(f"{CURATE_COMMAND} in -o out")
    for name in "a.txt", "b.txt", "c.png":
        Path("out", name).write_text("edited")
    Path("in/b.png").unlink()
    Path("in/d.txt").write_text("changed in the source")
    outcome = kgen(f"{CURATE_COMMAND} in -o out {flags}")
    assert "kept the edited caption out/a.txt" in outcome.err
    assert (
        "kept out/b.txt: it may hold your edits" in outcome.err and "kept out/c.png" in outcome.err
    )
    write_image("in/b.png", 1)
    kgen(f"{CURATE_COMMAND} in -o out {flags}")
    files = read_files("out")
    assert files["a.txt"] == files["b.txt"] == files["c.png"] == b"edited"
    assert files["d.txt"] == b"changed in the source\n" and "b.png" in files


def test_edited_caption_keeps_its_image_on_name_collision(kgen):
    write_image("in/a.png", 0, "shared")
    kgen(f"{CURATE_COMMAND} in -o out")
    Path("out/a.txt").write_text("edited")
    write_image("in/a.jpg", 1)
    kgen(f"{CURATE_COMMAND} in -o out")
    assert read_files("out").keys() == {"a.png", "a.txt", "a-2.jpg", "a-2.txt"}
    Path("in/a.png").unlink()
    for _ in range(2):
        kgen(f"{CURATE_COMMAND} in -o out")
        assert read_files("out").keys() == {"a.txt", "a-2.jpg", "a-2.txt"}


@pytest.mark.parametrize("seed", range(3))
def test_updated_export_equals_new_export_plus_user_files(kgen, seed):
    generator, user_files = random.Random(seed), {}
    write_image("in/constant.png", -1)
    for run_index in range(5):
        for _ in range(5):
            path = Path("in", generator.choice(["", "2_x"]), generator.choice("abc") + ".png")
            path.unlink(missing_ok=True)
            path.with_suffix(".txt").unlink(missing_ok=True)
            if size := generator.choice([0, 8, 16, 16]):
                write_image(path, generator.random(), generator.choice([None, "x", "y"]), size)
        kgen(f"{CURATE_COMMAND} in -o out {generator.choice(['', '--force'])}")
        kgen(f"{CURATE_COMMAND} in -o fresh{run_index}")
        assert read_files("out") == read_files(f"fresh{run_index}") | user_files
        name = generator.choice(["a.txt", "b.txt", "a-2.png", "notes.md"])
        user_files[name] = f"edit {run_index}".encode()
        Path("out", name).write_bytes(user_files[name])


def test_user_restored_image_is_preserved(kgen):
    write_image("in/a.png", 0)
    write_image("in/small.png", 1, size=8)
    kgen(f"{CURATE_COMMAND} in -o out")
    shutil.copy("in/small.png", "out")
    assert "1 image from elsewhere: small.png" in kgen(f"{CURATE_COMMAND} in -o out --force").err
    assert Path("out/small.png").exists()


def test_datasets_sharing_an_output_directory_preserve_each_others_files(kgen):
    for seed, name in enumerate(["one/a", "one/b", "one/c", "two/a"]):
        write_image(f"{name}.png", seed)
    kgen(f"{CURATE_COMMAND} one -o out")
    assert "add --force" in kgen(f"{CURATE_COMMAND} two -o out", code=2).err
    kgen(f"{CURATE_COMMAND} two -o out --force")
    assert read_files("out").keys() == {"a.png", "b.png", "c.png", "a-2.png"}
    Path("one").rename("moved")
    Path("moved/b.png").unlink()
    kgen(f"{CURATE_COMMAND} moved -o out")
    assert read_files("out").keys() == {"a.png", "c.png", "a-2.png"}


def test_export_from_0_4_0_is_updated_and_keeps_edits(kgen):
    """That release copied images byte for byte, joined caption lines and wrote no manifest."""
    write_image("in/a.png", 0, "one\ntwo")
    write_image("in/rejected.png", 1, "small", size=8)
    save_tagged_image(Image.new("RGB", (16, 16)), Path("in/b.jpg"))
    shutil.copytree("in", "out")
    for name, text in {"a": "one two\n", "rejected": "small\n", "b": "edited"}.items():
        Path(f"out/{name}.txt").write_text(text)
    write_image("out/mine.png", 2)
    for name, seed, size in ("a copy", 0, 16), ("tiny", 3, 8):
        shutil.copy(write_image(f"in/{name}.png", seed, size=size), "out")
    Path("out/a copy.txt").write_text("one two\n")
    Path("out/tiny.txt").write_text("edited")
    assert "kept out/tiny.txt" in kgen(f"{CURATE_COMMAND} in --only duplicates -o out").err
    files = read_files("out")
    assert files.keys() == {"a.png", "a.txt", "b.jpg", "b.txt", "mine.png", "tiny.txt"}
    assert (files["a.txt"], files["b.txt"]) == (b"one\ntwo\n", b"edited")
    assert not find_markers(files["b.jpg"])


def test_force_overwrites_only_named_files(kgen):
    write_image("in/a.png", 0, "a caption")
    original_bytes = write_image("out/a.png", 1).read_bytes()
    Path("in-curated.html").write_text("mine")
    assert "kept out/a.png" in kgen("curate in --only size --min-size 0 -o out --force").err
    assert read_files("out") == {"a.png": original_bytes}
    assert Path("in-curated.html").read_text() == "mine" and Path("in-curated-2.html").exists()
