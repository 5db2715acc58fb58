"""Tests of command-line behavior: output names, pipes, error messages and startup imports."""

import errno
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from kgen.core.atomic import write_file
from tests.support import get_max_pixel_difference, run_kgen_process

TXT2IMG_COMMAND = "txt2img 'A lake, at dawn' -m mini --steps 2 --size 32x32"


def test_each_image_is_reproducible_from_its_seed(kgen):
    records = kgen(f"{TXT2IMG_COMMAND} -s 0 --count 3 --sampler euler-a --json").records
    assert [(record["path"], record["seed"], record["model"]) for record in records] == [
        (f"a-lake-at-dawn-{seed}.png", seed, "mini") for seed in range(3)
    ]
    assert all(record["seconds"] > 0 for record in records)
    rerun = kgen(f"{TXT2IMG_COMMAND} -s 2 --sampler euler-a")
    assert rerun.out == "a-lake-at-dawn-2-2.png\n"
    assert Path(rerun.out.strip()).read_bytes() == Path(records[2]["path"]).read_bytes()


def test_output_flag_sets_path_and_format(kgen):
    assert kgen(f"{TXT2IMG_COMMAND} -s 1 -o new/").out == "new/a-lake-at-dawn-1.png\n"
    assert kgen(f"{TXT2IMG_COMMAND} --count 2 -o a.jpg").out == "a-1.jpg\na-2.jpg\n"
    assert [
        Image.open(kgen(f"{TXT2IMG_COMMAND} -o {name}").out.strip()).format
        for name in ("b.JPG", "b.webp")
    ] == ["JPEG", "WEBP"]


def test_existing_output_is_rejected_before_generation(kgen):
    Path("a-2.png").write_text("mine")
    assert "--force" in kgen("txt2img cat --count 2 -o a.png", code=2).err
    assert Path("a-2.png").read_text() == "mine"
    assert kgen(f"{TXT2IMG_COMMAND} -o a-2.png --force").image.size == (32, 32)


@pytest.mark.parametrize("supports_hard_links", [True, False])
def test_name_collision_preserves_both_files(home, monkeypatch, supports_hard_links):
    def raise_permission_error(*_):
        raise OSError(errno.EPERM, "no links here")

    if not supports_hard_links:
        monkeypatch.setattr(os, "link", raise_permission_error)
    for content in (b"first", b"second"):
        write_file(home / "a.png", content, replace=False)
    assert {path.name: path.read_bytes() for path in home.iterdir()} == {
        "a.png": b"first",
        "a-2.png": b"second",
    }


def test_metadata_contains_resolved_job_without_directories(kgen, photo, home, sdxl):
    command = f"img2img {home / 'photo.png'} lake -s 5 --steps 2 --style anime -m {sdxl}"
    expected_job = {
        "task": "img2img",
        "prompt": "lake",
        "image": "photo.png",
        "model": f"./{sdxl.name}",
        "size": "128x64",
        "style": "anime",
        "seed": 5,
        "steps": 2,
        "sampler": "euler",
        "count": 1,
        "guidance": 5,
        "strength": 0.6,
    }
    for metadata in (
        kgen(command).image.info["kgen"],
        Image.open(kgen(f"{command} -o a.jpg").out.strip()).getexif()[0x010E],
    ):
        assert (json.loads(metadata)["format"], json.loads(metadata)["job"]) == (2, expected_job)
    assert "kgen" not in kgen(f"{command} --no-metadata").image.info


def test_defaults_and_precedence(kgen, photo, monkeypatch):
    def get_planned_settings(command_line):
        (record,) = kgen(f"{command_line} --dry-run --json").records
        return [record.get(key) for key in ("model", "size", "strength", "sampler")]

    assert get_planned_settings("txt2img cat --aspect 16:9") == [
        "sdxl",
        "1344x768",
        None,
        "dpmpp-2m-karras",
    ]
    assert get_planned_settings("img2img photo.png cat") == ["sdxl", "128x64", 0.6, "euler"]
    assert get_planned_settings("refine photo.png cat --scale 2") == [
        "sdxl-refiner",
        "256x128",
        0.2,
        "euler",
    ]
    monkeypatch.setenv("KGEN_MODEL", "kandinsky3")
    assert get_planned_settings("txt2img cat -W 100 -H 50") == [
        "kandinsky3",
        "100x50",
        None,
        "ddpm",
    ]
    assert get_planned_settings("txt2img cat -m MINI --sampler Euler_A")[::3] == ["mini", "euler-a"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-m sdx", "did you mean sdxl"),
        ("--size big", "--size: 'big' should be two whole numbers"),
        ("--size 9000x9000", "limit"),
        ("--steps 0", "--steps: should be greater"),
        ("--guidance nan", "--guidance: "),
        ("--style oil", "no style 'oil'"),
        ("-m kandinsky3 --sampler euler", "cannot use euler"),
        ("-m kandinsky3 --crop 0,8", "SDXL models only"),
        ("--refiner-from 0.5", "needs a refiner"),
        ("-m mini --refiner sdxl-refiner", "try --refiner mini-refiner"),
        ("--refiner mini-refiner", "try --refiner sdxl-refiner"),
        ("--aesthetic-score 7", "only a refiner"),
        ("--sed 3", "--seed"),
        ("at dawn", "put quotes around a prompt"),
        ("-foggy", "after --"),
        ("--seed seven", "'--seed'"),
        (f"-o {'a' * 300}.png", "too long"),
        ("--negative caf\udce9", "not Unicode"),
        ("-o a.txt", "should end in"),
        ("-o - --json", "choose one"),
        ("-m mini --device cuda:9", "no device"),
    ],
)
def test_invalid_flag_prints_single_line_error(kgen, flags, message):
    result = kgen(f"txt2img lake {flags}", code=2)
    assert message in result.err and result.err.count("\n") == 1 and result.out == ""


def test_images_pipe_between_commands(kgen, in_process_worker):
    flags = ["-m", "mini", "--steps", 2, "-s", 1, "-o", "-"]
    txt2img_result = run_kgen_process("txt2img", "-", "--size", "32x32", *flags, input=b"a lake\n")
    outpaint_result = run_kgen_process(
        "outpaint", "-", "a lake", "--right", 8, *flags, input=txt2img_result.stdout
    )
    assert (
        txt2img_result.stderr,
        outpaint_result.stderr,
        Image.open(io.BytesIO(outpaint_result.stdout)).size,
    ) == (
        b"",
        b"",
        (40, 32),
    )
    assert (
        get_max_pixel_difference(
            Image.open(io.BytesIO(txt2img_result.stdout)),
            kgen("txt2img 'a lake' -m mini --steps 2 -s 1 --size 32x32").image,
        )
        == 0
    )


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("models", "kandinsky3-flash"),
        ("styles", "khokhloma"),
        ("cameras", "orbit-left"),
        ("samplers", "unipc"),
        ("examples", "tour"),
    ],
)
def test_list_prints_known_names(kgen, kind, name):
    assert name in [row["name"] for row in kgen(f"list {kind} --json").records]
    assert name in [output_line.split()[0] for output_line in kgen(f"list {kind}").out.splitlines()]


@pytest.mark.parametrize("command", ["", "txt2img", "init", "pull"])
def test_help_omits_metavar_for_boolean_flags(kgen, command):
    help_text = kgen(f"{command} --help").out
    assert "--help" in help_text and "bool" not in help_text


def test_shell_completion_lists_style_names():
    completion_environment = {
        "_KGEN_COMPLETE": "complete_bash",
        "COMP_WORDS": "kgen txt2img --style pi",
        "COMP_CWORD": "3",
    }
    assert run_kgen_process(env=os.environ | completion_environment).stdout.split() == [
        b"pixel-art",
        b"picasso",
    ]


def test_planning_never_imports_torch(photo):
    command_lines = [
        "--help",
        "animate --help",
        "list models",
        "init",
        "animate scenes.yaml --dry-run",
        "outpaint photo.png a --up 8 --dry-run",
        "pull mini",
        "schema",
    ]
    script = (
        "import sys; from kgen.cli.main import run_command; "
        f"print([run_command(line.split()) for line in {command_lines}], 'torch' in sys.modules)"
    )
    last_line = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    ).stdout.splitlines()[-1]
    assert last_line == f"{[0] * len(command_lines)} False"
