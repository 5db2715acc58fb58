"""Tests that user input is escaped in terminal output, ffmpeg arguments and output paths."""

import json
import os
import pty
import subprocess
import wave
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import KGEN_COMMAND, read_video_frames, run_kgen_process

SPECIAL_STRINGS = [
    "[red]a[/] [/b]",
    "%d %s {0}",
    "../../up",
    "-rf",
    'it\'s "$(touch pwned)"; `a`',
    "two\nlines",
    "\x1b[2J\x1b]0;title\x07",
    "concat:a|b=c#d\\",
    "猫" * 60,
]
SPECIAL_FILE_NAMES = [text.replace("/", "") for text in SPECIAL_STRINGS]
RECIPE = "{size: 32x32, fps: 2, depth: flat, scenes: [{seconds: 1}]}"


def list_files(directory):
    return {path for path in directory.rglob("*") if path.is_file() and "cache" not in path.parts}


@pytest.mark.parametrize("prompt", [*SPECIAL_STRINGS, ""])
def test_prompt_is_stored_verbatim_and_cannot_change_output_directory(kgen, home, photo, prompt):
    result = kgen("img2img --strength 0 --literal -o out/ -- photo.png", prompt)
    (output_path,) = list_files(home.parent) - {home / "photo.png"}
    assert result.out == f"out/{output_path.name}\n" and output_path.parent == home / "out"
    assert output_path.stem.replace("-", "").isalnum() and output_path.name[0] != "-"
    assert kgen("info --json", output_path).records[0]["prompt"] == prompt
    assert kgen("info", output_path).out.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", SPECIAL_FILE_NAMES)
def test_ffmpeg_receives_names_and_prompts_literally(kgen, home, photo, name):
    Path(f"{name}.yaml").write_text(
        RECIPE.replace("seconds", f"prompt: {json.dumps(name)}, seconds")
    )
    with wave.open(f"{name}.wav", "w") as wav_file:
        wav_file.setparams((1, 2, 8000, 0, "NONE", ""))
        wav_file.writeframes(bytes(8000))
    initial_files = list_files(home.parent)
    flags = f"--audio={name}.wav", f"--output={name}.mp4", "--", f"{name}.yaml"
    kgen("animate --preview --literal --image photo.png", *flags)
    assert list_files(home.parent) - initial_files == {home / f"{name}.mp4"}
    assert len(read_video_frames(home / f"{name}.mp4")) == 2
    assert kgen("info --json --", f"{name}.mp4").records[0]["scenes"][0]["prompt"] == name


def test_default_file_name_omits_control_characters(kgen, photo):
    Path("-a\n\x1bb.yaml").write_text(RECIPE)
    assert (
        kgen("animate --preview --image photo.png --", "-a\n\x1bb.yaml").out == "ab-preview.mp4\n"
    )


@pytest.mark.parametrize("text", ["[red]x[/b]", "x\x1b[2Jy", "x\ny", "x\x9by"])
@pytest.mark.parametrize(
    "command_template",
    [
        "img2img {}.png a",
        "txt2img a --style {}",
        "txt2img a --{}",
        "txt2img a {}",
        "{}",
        "batch {}",
    ],
)
def test_error_message_escapes_raw_input(kgen, command_template, text):
    message = kgen(
        "", *(argument.replace("{}", text) for argument in command_template.split()), code=2
    ).err
    assert message[:-1].isprintable() and repr(text)[1:-1] in message.replace("\\x0a", "\\n")


def test_terminal_output_escapes_control_sequences_in_file_name(in_process_worker):
    Path("a.jsonl").write_text(json.dumps({"prompt": "a", "output": "[red]\x1b]0;x\x07.png"}))
    master_fd, slave_fd = pty.openpty()
    command = [*KGEN_COMMAND, "batch", "a.jsonl", "-m", "mini", "--steps", "1", "--size", "16x16"]
    terminal_output = b""
    with subprocess.Popen(command, stdout=slave_fd, stderr=slave_fd), suppress(OSError):
        os.close(slave_fd)
        while chunk := os.read(master_fd, 4096):
            terminal_output += chunk
    os.close(master_fd)
    assert rb"[red]\x1b]0;x\x07.png" in terminal_output and b"\x1b]" not in terminal_output


@pytest.mark.parametrize("name", [b"caf\xe9.yaml", b"~draft.yaml", "סרט/a.yaml".encode()])
def test_path_is_printed_as_file_system_bytes(name):
    environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
    completed_process = run_kgen_process("init", "-o", os.fsdecode(name), env=environment)
    assert completed_process.stdout == name + b"\n" and Path(os.fsdecode(name)).exists()


@pytest.mark.parametrize("key", ["image", "model", "output", "lora"])
@pytest.mark.parametrize("name", ["a\0.png", "\ud800.png"])
def test_invalid_path_is_rejected_with_line_number(kgen, photo, key, name):
    row = {"task": "img2img", "prompt": "a", "image": "photo.png", key: name}
    Path("a.jsonl").write_text(json.dumps(row))
    assert "line 1" in kgen("batch a.jsonl", code=2).err
