"""End-to-end tests of the `kgen animate` command."""

import json
import os
import shlex
import signal
import subprocess
import time
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from kgen.core.types import Size
from kgen.media.video_writer import EncoderConfig, VideoWriter
from kgen.models.auxiliary.depth import DepthModel
from tests.support import (
    KGEN_COMMAND,
    get_max_pixel_difference,
    interrupt_at_frame,
    probe_video,
    read_video_frames,
    run_kgen_process,
    write_rows,
)

RECIPE = """
model: mini
size: 70x50
fps: 8
steps: 6
scenes:
  - {prompt: hills at noon, camera: [zoom-in, orbit-left], seconds: 1}
  - {prompt: the sea at night, camera: right, seconds: 1}
"""


@pytest.fixture(autouse=True)
def recipe(home):
    Path("r.yaml").write_text(RECIPE)
    return Path("r.yaml")


def read_png_frames(directory):
    return np.stack([Image.open(path) for path in sorted(Path(directory).glob("*.png"))])


def test_video_has_expected_size_frame_count_and_color_tags(kgen, home):
    (result,) = kgen("animate r.yaml --json --sheet sheet.png").records
    assert (result["path"], result["frames"], result["model"]) == ("r.mp4", 16, "mini")
    assert read_video_frames("r.mp4").shape == (16, 50, 70, 3)
    assert "h264" in probe_video("r.mp4") and "yuv420p(tv, bt709" in probe_video("r.mp4")
    content = Path("r.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    assert Image.open("sheet.png").size == (6 * 74 - 4, 3 * 54 - 4)
    assert sorted(path.name for path in home.iterdir()) == ["r.mp4", "r.yaml", "sheet.png"]
    assert kgen("animate r.yaml --preview").out == "r-preview.mp4\n"
    assert kgen("animate r.yaml --fps 2").out == "r-2.mp4\n"


@pytest.mark.parametrize("size", [Size(640, 640), Size(854, 480), Size(480, 854), Size(101, 75)])
@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_primary_colors_survive_encoding(home, size, suffix):
    colors = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    writer = VideoWriter(home / f"v{suffix}", EncoderConfig(suffix, size, 24, 3))
    for color in colors:
        writer.write(Image.new("RGB", size, color))
    writer.close()
    assert (
        get_max_pixel_difference(
            read_video_frames(f"v{suffix}"), [Image.new("RGB", size, color) for color in colors]
        )
        <= 4
    )


@pytest.mark.parametrize("name", ["a.gif", "a.mov", "a.y4m", "-%d [x]:'.MP4", "new/deep/a.webm"])
def test_output_formats_and_special_file_names(kgen, photo, name):
    kgen("animate r.yaml --preview --image photo.png --fps 10 -o", name)
    assert read_video_frames(Path(name).absolute()).shape == (20, 50, 70, 3)


def write_silent_wav(path, seconds):
    with wave.open(str(path), "w") as wav_file:
        wav_file.setparams((1, 2, 8000, 0, "NONE", ""))
        wav_file.writeframes(bytes(int(16000 * seconds)))


def test_tilde_expands_to_home_directory(kgen, photo, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_silent_wav(tmp_path / "a.wav", 1)
    photo.save(tmp_path / "first.png")
    (tmp_path / "r.yaml").write_text(RECIPE + "image: first.png")
    kgen("animate ~/r.yaml --preview --audio=~/a.wav --sheet=~/sheet.png --output=~/a.mp4")
    assert "Audio: aac" in probe_video(tmp_path / "a.mp4")
    assert (tmp_path / "sheet.png").is_file() and not Path("~").exists()
    assert json.loads(kgen("info ~/a.mp4 --json").out)["audio"] == str(tmp_path / "a.wav")


@pytest.mark.parametrize("seconds", [0.5, 5])
def test_audio_does_not_change_video_duration(kgen, photo, seconds):
    write_silent_wav("a.wav", seconds)
    kgen("animate r.yaml --preview --image photo.png --audio a.wav -o a.mp4")
    assert "Audio: aac" in probe_video("a.mp4") and "Duration: 00:00:02.0" in probe_video("a.mp4")
    assert len(read_video_frames("a.mp4")) == 16


def test_encoder_and_audio_are_validated_before_model_loading(kgen, monkeypatch):
    assert "no audio" in kgen("animate r.yaml -m sdxl --audio r.yaml", code=2).err
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", "false")
    assert "ffmpeg" in kgen("animate r.yaml -m sdxl", code=1).err


def test_first_frame_equals_txt2img_output(kgen):
    kgen("animate r.yaml -s 5 -o f/")
    txt2img_output = kgen(
        "txt2img 'hills at noon' -m mini -s 5 --size 70x50 --steps 6 --sampler euler"
    ).image
    assert get_max_pixel_difference(read_png_frames("f")[0], txt2img_output) == 0


def test_cut_starts_from_scene_seed_or_image(kgen, photo, recipe):
    cut_scenes = "  - {cut: true, seed: 9, seconds: 0.25}\n  - {image: ../photo.png, seconds: 0.25}"
    Path("in").mkdir()
    Path("in/r.yaml").write_text(RECIPE.replace("70x50", "128x64") + cut_scenes)
    kgen("animate in/r.yaml --fps 4 -o f/")
    txt2img_output = kgen(
        "txt2img 'the sea at night' -m mini -s 9 --size 128x64 --steps 6 --sampler euler"
    )
    assert get_max_pixel_difference(read_png_frames("f")[8:], [txt2img_output.image, photo]) == 0


def test_loop_ends_on_init_image(kgen, photo):
    Path("r.yaml").write_text("loop: true\nscenes: [{prompt: hills, seconds: 1}]")
    kgen("animate r.yaml -m mini --image photo.png --size 128x64 --fps 6 --steps 6 -o f/")
    assert get_max_pixel_difference(read_png_frames("f")[-1], photo) <= 1
    assert get_max_pixel_difference(read_png_frames("f")[2], photo) > 1
    assert "four frames" in kgen("animate r.yaml --fps 3", code=2).err


@pytest.mark.usefixtures("without_cache")
def test_loop_closes_after_resume(kgen, recipe, monkeypatch):
    recipe.write_text(RECIPE + "loop: true\nseed: 1\ncadence: 2")
    kgen("animate r.yaml -o whole/")
    frames = read_png_frames("whole").astype(int)
    frame_differences = np.abs(frames - np.roll(frames, -1, 0)).mean((1, 2, 3))
    assert frame_differences[-1] <= 1.5 * np.median(frame_differences[:4])
    interrupt_at_frame(monkeypatch, 14)
    kgen("animate r.yaml -o broken/", code=130)
    kgen("animate r.yaml -o broken/ --resume")
    assert get_max_pixel_difference(read_png_frames("broken"), frames) == 0


def test_codec_flag_selects_prores(kgen, photo):
    write_silent_wav("a.wav", 1)
    command = "animate r.yaml --preview --image photo.png --size 71x51 --audio a.wav"
    kgen(command, "-o", "f/")
    assert kgen(command, "--codec", "ProRes").out == "r-preview.mov\n"
    stream_info = probe_video("r-preview.mov")
    assert all(
        expected in stream_info
        for expected in ("prores (HQ)", "yuv422p10le(tv, bt709", "pcm_s24le")
    )
    assert np.abs(read_video_frames("r-preview.mov") - read_png_frames("f").astype(int)).mean() < 3
    write_rows({"task": "animate", "recipe": "r.yaml", "codec": "prores"})
    assert kgen("batch rows.jsonl --dry-run --json").records[0]["path"].endswith(".mov")
    assert ".mov" in kgen(f"{command} --codec prores -o a.mp4", code=2).err


def test_animated_webp_preserves_colors_and_frame_duration(kgen, photo):
    for output in ("f/", "a.webp"):
        kgen("animate r.yaml --parallax --image photo.png -o", output)
    with Image.open("a.webp") as webp_image:
        frames = [
            (frame.convert("RGB"), frame.info["duration"])
            for frame in ImageSequence.Iterator(webp_image)
        ]
        assert webp_image.info["loop"] == 0 and [duration for _, duration in frames] == [125] * 16
    assert np.abs([frame for frame, _ in frames] - read_png_frames("f").astype(int)).mean() < 4


def test_cadence_estimates_depth_once_per_denoised_frame(kgen, monkeypatch):
    depth_calls = []
    estimate_depth = DepthModel.__call__

    def record_call(*args):
        depth_calls.append(1)
        return estimate_depth(*args)

    monkeypatch.setattr(DepthModel, "__call__", record_call)
    kgen("animate r.yaml --cadence 4 -o סרט/")
    # Depth is estimated for frames 0, 4, 8, 12 and 15.
    assert (len(depth_calls), len(read_png_frames("סרט"))) == (5, 16)


@pytest.mark.parametrize("flags", ["", "--cadence 3", "--fast --fps 16"])
@pytest.mark.usefixtures("without_cache")
def test_resumed_render_equals_uninterrupted_render(kgen, monkeypatch, flags):
    command = f"animate r.yaml {flags} -o broken/ --resume"
    # These counts interrupt the render in each scene and in the transition.
    for frame_count in (2, 5, 4):
        with monkeypatch.context() as patched:
            interrupt_at_frame(patched, frame_count)
            assert "--resume" in kgen(command, code=130).err
    (result,) = kgen(command, "--json").records
    kgen(f"animate r.yaml {flags} -o whole/ -s {result['seed']}")
    assert get_max_pixel_difference(read_png_frames("broken"), read_png_frames("whole")) == 0


@pytest.mark.usefixtures("without_cache")
def test_resume_allows_edits_only_to_unrendered_scenes(kgen, monkeypatch, recipe):
    interrupt_at_frame(monkeypatch, 3)
    kgen("animate r.yaml -o a.mp4", code=130)
    assert len(read_video_frames("a.partial.mp4")) == 3 and not Path("a.mp4").exists()
    assert "--resume" in kgen("animate r.yaml -o a.mp4", code=2).err
    assert "size changed" in kgen("animate r.yaml -o a.mp4 --resume --size 64x64", code=2).err
    recipe.write_text(RECIPE.replace("hills", "dunes"))
    assert "scenes changed" in kgen("animate r.yaml -o a.mp4 --resume", code=2).err
    recipe.write_text(RECIPE.replace("the sea", "dunes"))
    kgen("animate r.yaml -o a.mp4 --resume")
    assert len(read_video_frames("a.mp4")) == 16 and not Path("a.partial.mp4").exists()
    assert "no unfinished render" in kgen("animate r.yaml -o a.mp4 --resume", code=2).err


@pytest.mark.usefixtures("without_cache")
def test_process_group_signals_preserve_rendered_frames(kgen):
    flags = "animate r.yaml -s 1 --fps 24 --cadence 2 -o a.mp4"
    for signal_number, expected_exit_code, frame_index in [
        (signal.SIGINT, 130, 6),
        (signal.SIGKILL, -9, 18),
    ]:
        child_process = subprocess.Popen(
            [*KGEN_COMMAND, *flags.split(), "--resume"],
            start_new_session=True,
            stderr=subprocess.DEVNULL,
        )
        while not Path(f"a.mp4.resume/frame_{frame_index:06}.png").exists():
            assert child_process.poll() is None
            time.sleep(0.005)
        if signal_number == signal.SIGINT:
            child_process.send_signal(signal.SIGSTOP)
            assert "another kgen" in kgen(f"{flags} --resume", code=2).err
        os.killpg(child_process.pid, signal_number)
        child_process.send_signal(signal.SIGCONT)
        assert child_process.wait() == expected_exit_code
        if signal_number == signal.SIGINT:
            assert len(read_video_frames("a.partial.mp4")) > frame_index
    kgen(f"{flags} --resume")
    kgen(flags.replace("a.mp4", "b.mp4"))
    assert get_max_pixel_difference(read_video_frames("a.mp4"), read_video_frames("b.mp4")) == 0


def test_y4m_streams_to_stdout_and_closed_pipe_exits_1(photo, in_process_worker):
    flags = shlex.split("animate r.yaml --preview --image photo.png --size 256x128 -q -o -")
    Path("piped.y4m").write_bytes(run_kgen_process(*flags).stdout)
    assert read_video_frames("piped.y4m").shape == (16, 128, 256, 3)
    child_process = subprocess.Popen(
        [*KGEN_COMMAND, *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    assert child_process.stdout.read(9) == b"YUV4MPEG2"
    child_process.stdout.close()
    assert (child_process.stderr.read(), child_process.wait()) == (b"", 1)


@pytest.mark.parametrize("model", ["sdxl", "sdxl_inpaint", "kandinsky"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_animate_supports_each_model_family(kgen, request, model, precision):
    kgen(
        f"animate r.yaml --fps 2 --depth mini --precision {precision} -o a.mp4 -m",
        request.getfixturevalue(model),
    )
    assert read_video_frames("a.mp4").shape == (4, 50, 70, 3)


def test_overwriting_output_requires_force(kgen, photo):
    for name in ("a.mp4", "b.partial.mp4", "f/frame_000099.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("mine")
    for flags in ("-o a.mp4", "-o b.mp4", "-o f/", "--sheet photo.png"):
        assert "--force" in kgen(f"animate r.yaml {flags}", code=2).err
    kgen("animate r.yaml -m sdxl -o a.mp4 --force", code=1)
    assert Path("a.mp4").read_text() == "mine"
    kgen("animate r.yaml --fps 2 -o f/ --force")
    assert Path("f/frame_000099.png").read_text() == "mine"
    assert len(list(Path("f").glob("*.png"))) == 4 + 1


def test_video_metadata_omits_directories(kgen, photo, home):
    kgen("animate r.yaml -s 4 --fps 2 -o a.mp4 --image", home / "photo.png")
    content = Path("a.mp4").read_bytes().decode("latin-1")
    metadata = json.JSONDecoder().raw_decode(content, content.index('{"format"'))[0]
    assert (metadata["format"], metadata["job"]["seed"], metadata["job"]["image"]) == (
        2,
        4,
        "photo.png",
    )
    assert str(home) not in content
