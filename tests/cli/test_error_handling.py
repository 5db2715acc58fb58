"""Tests that each failure prints one error, sets the exit code and preserves completed output."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import imageio_ffmpeg
import pytest
from PIL import Image

from kgen.models.catalog import BUILT_IN_DIRECTORY
from tests.support import (
    KGEN_COMMAND,
    get_max_pixel_difference,
    interrupt_at_frame,
    read_video_frames,
)

TXT2IMG_COMMAND = "txt2img 'a lake' -m mini --steps 2 --size 32x32 -s 1"
ANIMATE_COMMAND = "animate r.yaml -m mini --steps 2 --size 64x64 -s 1 -o a.mp4"


@pytest.fixture
def recipe(home):
    Path("r.yaml").write_text("{fps: 12, scenes: [{prompt: hills, camera: right, seconds: 1}]}")


def get_error_line(result):
    (error,) = [line for line in result.err.splitlines() if line.startswith("kgen: error: ")]
    assert all(line.startswith("kgen: ") for line in result.err.splitlines())
    return error


def simulate_full_disk_after(monkeypatch, image_count):
    original_write_bytes = Path.write_bytes
    remaining_writes = iter(range(image_count))

    def write_until_full(path, content):
        if content.startswith(b"\x89PNG") and next(remaining_writes, None) is None:
            original_write_bytes(path, content[:9])
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)


def test_full_disk_preserves_saved_images(kgen, home, monkeypatch):
    simulate_full_disk_after(monkeypatch, 1)
    result = kgen(f"{TXT2IMG_COMMAND} --count 3 -o a.png", code=1)
    assert "cannot write a-2.png: No space" in get_error_line(result)
    assert list(home.iterdir()) == [home / "a-1.png"] and result.image.size == (32, 32)


def test_video_resumes_after_full_disk(kgen, recipe, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("kgen.tasks.frame_stream.CHECKPOINT_INTERVAL_SECONDS", 0)
        simulate_full_disk_after(patched, 5)
        assert "No space" in get_error_line(kgen(ANIMATE_COMMAND, code=1))
    assert not Path("a.mp4").exists() and len(read_video_frames("a.partial.mp4")) == 5
    assert "resuming after 5" in kgen(f"{ANIMATE_COMMAND} --resume").err
    assert len(read_video_frames("a.mp4")) == 12


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    "command_line", ["init -o -", "list styles", "txt2img a -m mini --dry-run"]
)
def test_stdout_on_full_disk_exits_1(command_line):
    with Path("/dev/full").open("wb") as full_device:
        completed_process = subprocess.run(
            [*KGEN_COMMAND, *command_line.split()], stdout=full_device, stderr=subprocess.PIPE
        )
    assert completed_process.returncode == 1
    assert completed_process.stderr == b"kgen: error: cannot write: No space left on device\n"


@pytest.mark.parametrize("command_line", ["txt2img a", "animate r.yaml", "batch r.txt"])
def test_read_only_directory_is_rejected_before_model_loading(
    kgen, recipe, monkeypatch, command_line
):
    # The error is mocked because file permissions do not apply to root.
    def raise_read_only_error(*_, dir=None, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    Path("r.txt").write_text("a")
    assert "Not a directory" in get_error_line(kgen(f"{command_line} -o r.txt/new/", code=2))
    monkeypatch.setattr("tempfile.TemporaryFile", raise_read_only_error)
    assert "Read-only" in get_error_line(kgen(f"{command_line} -o new/", code=2))
    assert not Path("new").exists()


@pytest.mark.usefixtures("without_cache")
def test_video_resumes_after_ffmpeg_crash(kgen, recipe, home, monkeypatch):
    crashing_ffmpeg = home.parent / "ffmpeg"
    crashing_ffmpeg.write_text(
        '#!/bin/sh\ncase "$*" in *partial*) head -c 30000 >/dev/null; kill -9 $$;; esac\n'
        f'exec "{imageio_ffmpeg.get_ffmpeg_exe()}" "$@"\n'
    )
    crashing_ffmpeg.chmod(0o700)
    with monkeypatch.context() as patched:
        patched.setattr("kgen.tasks.frame_stream.CHECKPOINT_INTERVAL_SECONDS", 0)
        patched.setenv("IMAGEIO_FFMPEG_EXE", str(crashing_ffmpeg))
        result = kgen(ANIMATE_COMMAND, code=1)
    assert "ffmpeg" in get_error_line(result) and "--resume" in result.err
    assert not Path("a.mp4").exists()
    assert "resuming after" in kgen(f"{ANIMATE_COMMAND} --resume").err
    kgen(ANIMATE_COMMAND.replace("a.mp4", "b.mp4"))
    assert get_max_pixel_difference(read_video_frames("a.mp4"), read_video_frames("b.mp4")) == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("state.json", b'{"format": 1, "fra'),
        ("state.json", b'{"format": 1}'),
        ("state.json", b"[]"),
        ("key-2.state", b"\0" * 99),
        ("frame_000001.png", b""),
    ],
)
def test_corrupt_resume_file_is_reported_and_preserved(kgen, recipe, monkeypatch, name, content):
    interrupt_at_frame(monkeypatch, 3)
    kgen(ANIMATE_COMMAND, code=130)
    Path("a.mp4.resume", name).write_bytes(content)
    assert name in get_error_line(kgen(f"{ANIMATE_COMMAND} --resume", code=2))
    assert Image.open("a.mp4.resume/frame_000002.png").size == (64, 64)
    assert len(read_video_frames("a.partial.mp4")) == 3


@pytest.mark.parametrize(
    "name",
    [
        "model_index.json",
        "scheduler/scheduler_config.json",
        "tokenizer/tokenizer.json",
        "text_encoder/config.json",
        "text_encoder_2/model.safetensors",
        "unet/config.json",
        "vae/diffusion_pytorch_model.safetensors",
    ],
)
def test_truncated_model_file_is_reported(kgen, name):
    path = shutil.copytree(BUILT_IN_DIRECTORY, Path("model")) / name
    path.write_bytes(path.read_bytes()[:-50])
    assert "is damaged" in get_error_line(kgen(f"{TXT2IMG_COMMAND} -m model", code=2))


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (ImportError("No module named 'sentencepiece'"), "not installed (No module named 'sent"),
        (OSError(errno.EACCES, "Permission denied"), "Permission denied"),
        (OSError(errno.EMFILE, "Too many open files"), "Too many open files"),
    ],
)
def test_environment_error_is_not_reported_as_corrupt_model(
    kgen, monkeypatch, error, expected_message
):
    shutil.copytree(BUILT_IN_DIRECTORY, "model")
    monkeypatch.setattr("transformers.CLIPTokenizer.from_pretrained", Mock(side_effect=error))
    message = get_error_line(kgen(f"{TXT2IMG_COMMAND} -m model", code=1))
    assert expected_message in message and "delete" not in message


def test_weight_shape_mismatch_names_component(kgen):
    path = shutil.copytree(BUILT_IN_DIRECTORY, Path("model")) / "unet/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"cross_attention_dim": 64}))
    assert "model/unet" in get_error_line(kgen(f"{TXT2IMG_COMMAND} -m model", code=2))


@pytest.mark.parametrize(
    "patch_target",
    [
        "kgen.storage.image_sink.encode_image",
        "kgen.models.families.base.apply_cfg",
        "kgen.tasks.image_common.resolve_prompts",
    ],
)
def test_out_of_memory_is_reported_at_each_stage(kgen, home, monkeypatch, patch_target):
    monkeypatch.setattr(patch_target, lambda *_: bytes(2**62))
    assert "out of memory" in get_error_line(kgen(TXT2IMG_COMMAND, code=1))
    assert not list(home.iterdir())


def test_sigterm_leaves_only_complete_images(home):
    command = [*KGEN_COMMAND, "txt2img", "a", "-m", "mini", "--steps", "1", "--count", "9999", "-q"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child_process:
        printed_paths = [child_process.stdout.readline() for _ in range(3)]
        child_process.send_signal(signal.SIGTERM)
        assert (child_process.stderr.read(), child_process.wait()) == ("kgen: interrupted\n", 130)
    assert {home / line.strip() for line in printed_paths} <= set(home.iterdir())
    assert all(path.suffix == ".png" and Image.open(path).load() for path in home.iterdir())
