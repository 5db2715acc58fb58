"""Tests of help, of flags as other tools spell them, and of the hints for misplaced input."""

import re
import sys
from pathlib import Path

import pytest

from kgen.cli.app import build_root_command
from kgen.cli.help import COMMAND_SECTIONS


def test_every_command_is_in_a_section_of_the_root_help(kgen):
    help_text = kgen("--help").out
    assert all(f"\n{title}:\n" in help_text for title in COMMAND_SECTIONS)
    assert sorted(re.findall(r"^  ([a-z0-9]+)  ", help_text, re.M)) == sorted(
        build_root_command().commands
    )
    assert "images and video" in help_text


@pytest.mark.parametrize(
    ("command", "shown_flags", "hidden_flags"),
    [
        ("txt2img", "--vae --control --batch-size --crop --prompt", "--strength"),
        ("txt2vid", "--lora --shift --progress", "--vae --control --clip-skip --batch-size"),
        (
            "edit",
            "--reference --lora --pipeline-arg",
            "--refiner --refiner-from --crop --embedding --control",
        ),
        ("upscale", "--device --tile", "--batch-size --compile --prompt"),
        ("batch", "--batch-size --vae --sheet", "--prompt"),
    ],
)
def test_help_shows_only_flags_that_apply(kgen, command, shown_flags, hidden_flags):
    flags = set(re.findall(r"(?:^  |, )(--[a-z-]+)", kgen(f"{command} --help").out, re.M))
    assert flags >= set(shown_flags.split()) and flags.isdisjoint(hidden_flags.split())


@pytest.mark.parametrize("width", [36, 60, 80])
def test_help_and_lists_fit_a_narrow_terminal_without_losing_text(kgen, monkeypatch, width):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True, raising=False)
    monkeypatch.setenv("NO_COLOR", "1")
    for command in ("--help", "animate --help", "list cameras"):
        monkeypatch.setenv("COLUMNS", "200")
        expected_words = kgen(command).out.split()
        monkeypatch.setenv("COLUMNS", str(width))
        text = kgen(command).out
        assert text.split() == expected_words and "\x1b" not in text
        assert all(len(line) <= width or line.startswith("  kgen ") for line in text.splitlines())


def test_flags_from_other_tools_give_the_same_job(kgen, photo):
    command = "img2img photo.png -m mini -s 1 --dry-run --json"
    expected = kgen(f"{command} sea --guidance 3 --count 2 --strength 0.4 --size 1920x1080").records
    assert (
        kgen(f"{command} --prompt sea --cfg 3 -n 2 --denoise 0.4 --size 1080p").records == expected
    )


@pytest.mark.parametrize(("name", "expected"), [("720p", "1280x720"), ("4K", "3840x2160")])
def test_named_sizes(kgen, name, expected):
    assert kgen(f"txt2img a -m mini --size {name} --dry-run --json").records[0]["size"] == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("txt2img a --denoise 0.5", "txt2img has no flag --denoise; it is for img2img,"),
        ("txt2vid a -n 2", "txt2vid has no flag -n; it is for txt2img,"),
        ("txt2img a --num_inference_steps=3", "no flag --num_inference_steps; use --steps"),
        ("txt2img a --stpes 3", "did you mean --steps?"),
        ("txt2img a --frobnicate", "txt2img has no flag --frobnicate (see"),
        ("txt2img '-5 degrees'", "text that starts with a dash goes last"),
        ("info --draft.png", "text that starts with a dash goes last"),
        ("txt2img a --prompt b", "give PROMPT or --prompt, not both"),
        ("vid2vid photo.png a -m wan", "vid2vid denoises each frame with an image model"),
        ("animate scene.yaml", "line 3: lora: this key is for the whole video"),
        ("animate top.yaml", "line 1: camera: this key is for one scene"),
    ],
)
def test_misplaced_input_gets_a_specific_hint(kgen, photo, command, expected):
    Path("scene.yaml").write_text("scenes:\n- prompt: a\n  lora: ink")
    Path("top.yaml").write_text("camera: zoom-in\nscenes: [{prompt: a}]")
    assert expected in kgen(command, code=2).err
