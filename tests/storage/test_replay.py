"""Tests for embedded job metadata, replay and the Python API."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from kgen import __version__
from kgen.api import make
from kgen.errors import InputError
from kgen.tasks.events import Progress

SMALL_JOB_FLAGS = "-m mini --steps 3"


def replay_file(kgen, path):
    """Rerun the job in the metadata of `path`, and return the new output path."""
    Path("again.jsonl").write_text(kgen("info --json", path).out)
    return Path(kgen(f"batch again.jsonl -o again{Path(path).suffix}").out.strip())


@pytest.mark.parametrize(
    "command",
    [
        "txt2img 'a lake ☀ \"x\"' --aspect 4:1 --style anime --count 2 --crop 0,8 -o in/a.png",
        "txt2img lake --negative '' --size 40x24 -o in/a.jpg",
        "img2img in/photo.png lake --scale 0.5 -o in/a.webp",
        "inpaint in/photo.png lake --mask in/mask.png --invert-mask -o in/a.png",
        "outpaint in/photo.png lake --aspect 21:9 -o in/a.png",
        "animate film.yaml --image in/photo.png --size 32x16 -o in/a.mp4",
    ],
)
@pytest.mark.usefixtures("without_cache")
def test_replay_gives_the_same_bytes(kgen, photo, command):
    Path("in").mkdir()
    Path("photo.png").rename("in/photo.png")
    photo.convert("L").save("in/mask.png")
    Path("film.yaml").write_text(
        "strength: {0: 0.3, 1: 0.5}\nscenes: [{prompt: 'a=b; #c \\', camera: sway, seconds: 0.2}]"
    )
    output_path = Path(kgen(f"{command} {SMALL_JOB_FLAGS}").out.splitlines()[-1])
    assert replay_file(kgen, output_path).read_bytes() == output_path.read_bytes()


def test_a_webm_embeds_its_job_metadata(kgen):
    Path("scenes.yaml").write_text("scenes: [{prompt: hills, seconds: 0.1}]")
    kgen(f"animate scenes.yaml {SMALL_JOB_FLAGS} -s 9 --size 32x32 -o a.webm")
    assert "seed: 9\n" in kgen("info a.webm").out


def test_replay_does_not_resolve_a_directory_name_to_a_catalog_model(kgen, sdxl):
    shutil.copytree(sdxl, "models/mini")
    kgen("txt2img lake -m models/mini --steps 1 -o a.png")
    Path("again.jsonl").write_text(kgen("info a.png --json").out)
    assert "no model" in kgen("batch again.jsonl", code=2).err


def write_png_with_metadata(metadata):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("kgen", json.dumps(metadata))
    Image.new("RGB", (8, 8)).save("a.png", pnginfo=chunks)


def test_format_1_is_read_and_untrusted_paths_are_stripped(kgen):
    job = {"task": "img2img", "prompt": "\x1b[2J", "image": "/x/secret.png", "output": "/x/a.png"}
    write_png_with_metadata({"format": 1, "kgen": "0.1.0", "job": job, "read": []})
    assert kgen("info a.png --json").records == [
        {"task": "img2img", "prompt": "\x1b[2J", "image": "./secret.png"}
    ]
    assert "\x1b" not in kgen("info a.png").out


@pytest.mark.parametrize(
    ("metadata", "message"),
    [([], "no record"), ({"format": 3, "job": {"task": "txt2img"}}, "newer kgen")],
)
def test_malformed_or_newer_metadata_is_rejected(kgen, metadata, message):
    write_png_with_metadata(metadata)
    assert message in kgen("info a.png", code=2).err


def test_format_1_applies_animation_keyframes_per_scene(kgen):
    scenes = [{"prompt": "{a|b}", "seconds": 1}, {"seconds": 1}]
    job = {"task": "animate", "fps": 2, "strength": {"0.0": 0.2, "4.0": 0.6}, "scenes": scenes}
    write_png_with_metadata({"format": 1, "kgen": "0.3.0", "job": job, "read": []})
    Path("again.yaml").write_text(kgen("info a.png --json").out)
    frames = kgen("animate again.yaml --dry-run --json").records
    assert [frame["strength"] for frame in frames] == pytest.approx([0.2, 0.25] * 2)
    assert frames[0]["prompt"] == "{a|b}"


@pytest.mark.parametrize(
    ("name", "prefix", "encoding"),
    [
        ("a.png", None, None),
        ("a.jpg", b"UNICODE\0", "utf-16-be"),
        ("a.jpg", b"ASCII\0\0\0", "utf-8"),
        ("a.webp", b"UNICODE\0", "utf-16-le"),
    ],
)
def test_an_image_with_webui_metadata_replays(kgen, monkeypatch, name, prefix, encoding):
    text = (
        "✓ {hills|sea}\nNegative prompt: fog\n"
        "Steps: 2, Sampler: Euler a, CFG scale: 2.5, Seed: 7, Model: dreamy, Hires upscale: 2"
    )
    chunks, exif = PngImagePlugin.PngInfo(), Image.Exif()
    chunks.add_text("parameters", text)
    if prefix:
        exif.get_ifd(0x8769)[0x9286] = prefix + text.encode(encoding)
    Image.new("RGB", (32, 16)).save(name, pnginfo=chunks, exif=exif)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(name).read_bytes())))
    info_outcome = kgen("info --json", name)
    assert kgen("info --json -").out == info_outcome.out
    assert (info_outcome.records[0]["seed"], info_outcome.records[0]["guidance"]) == (7, 2.5)
    Path("again.jsonl").write_text(info_outcome.out)
    assert "dreamy" in kgen("batch again.jsonl", code=2).err
    replay_outcome = kgen("batch again.jsonl -m mini")
    flags = "-m mini --steps 2 --sampler euler-a --guidance 2.5 -s 7 --size 32x16 --negative fog"
    assert (
        replay_outcome.image.tobytes()
        == kgen(f"txt2img '✓ {{hills|sea}}' --literal {flags}").image.tobytes()
    )
    assert "not used: Hires upscale" in replay_outcome.err


def test_webui_parameters_are_written_to_png_and_exif(kgen):
    command = (
        "txt2img 'lake ✓\nSteps: "
        f"9' --negative fog {SMALL_JOB_FLAGS} -s 7 --size 32x16 --no-translate"
    )
    expected = (
        "lake ✓\nSteps : 9\nNegative prompt: fog\nSteps: 3, Sampler: Euler a, CFG scale: 2.5, "
        f"Seed: 7, Size: 32x16, Model: mini, RNG: CPU, Version: kgen-{__version__}"
    )
    command += " --sampler euler-a --guidance 2.5"
    assert kgen(command).image.info["parameters"] == expected
    for name in ("a.jpg", "a.webp"):
        exif_ifd = Image.open(kgen(command, "-o", name).out.strip()).getexif().get_ifd(0x8769)
        assert exif_ifd[0x9286] == b"UNICODE\0" + expected.encode("utf-16-be")


def test_metadata_too_long_for_a_jpeg_is_rejected_before_generation(kgen):
    assert "too long for a JPEG" in kgen("txt2img -o a.jpg", "é" * 9000, code=2).err


def test_the_python_api_matches_the_cli(kgen, capfd):
    events = []
    options = {"model": "mini", "steps": 3, "size": "32x32", "seed": 1}
    (result_row,) = make(prompt="a lake", output=Path("a.png"), on_event=events.append, **options)
    assert capfd.readouterr() == ("", "") and Progress("Denoising", 3, 3, "steps") in events
    cli_output_path = kgen(f"txt2img 'a lake' {SMALL_JOB_FLAGS} --size 32x32 -s 1").out.strip()
    assert Path(result_row["path"]).read_bytes() == Path(cli_output_path).read_bytes()
    assert make(scenes=[{"prompt": "hills", "seconds": 0.125}], **options)[0]["frames"] == 3
    with pytest.raises(InputError, match="did you mean seed"):
        make(prompt="a lake", sead=1)
