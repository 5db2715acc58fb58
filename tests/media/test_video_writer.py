"""Compatibility of kgen's output videos with ffmpeg and browsers."""

import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import Image, ImageSequence

from kgen.core.types import Size
from kgen.media.video_writer import (
    AUDIO_SUFFIXES,
    EncoderConfig,
    VideoWriter,
    check_encoder,
    read_comment,
    remux_video,
)
from tests.support import get_max_pixel_difference, probe_video, read_video_frames

SMALL = Size(32, 32)


def run_ffmpeg(arguments, **options):
    command = [get_ffmpeg_exe(), "-v", "error", *arguments.split()]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def write_video(name, size=SMALL, fps=10, colors=("red",) * 5, **kwargs):
    video = EncoderConfig(Path(name).suffix, size, fps, len(colors), **kwargs)
    writer = VideoWriter(Path(name), video)
    for color in colors:
        writer.write(Image.new("RGB", size, color))
    writer.close()
    return video


@pytest.mark.parametrize("size", [Size(64, 64), Size(1280, 720), Size(33, 21)])
def test_y4m_colors_match_ffmpeg_defaults(size):
    colors = [(200, 30, 40), (20, 220, 60), (30, 40, 230)]
    write_video("a.y4m", size, colors=colors)
    piped, expected = Path("a.y4m").read_bytes(), [Image.new("RGB", size, c) for c in colors]
    raw = run_ffmpeg("-i - -f rawvideo -pix_fmt rgb24 -", input=piped)
    assert (
        get_max_pixel_difference(np.frombuffer(raw, np.uint8).reshape(np.shape(expected)), expected)
        <= 3
    )
    run_ffmpeg("-i - -vf scale=out_color_matrix=bt709 hd.mkv", input=piped)
    assert (
        "bt709" in probe_video("hd.mkv")
        and get_max_pixel_difference(read_video_frames("hd.mkv"), expected) <= 4
    )


@pytest.mark.parametrize(("fps", "frames"), [(24, 24), (50, 50), (59.94, 60), (120, 120), (120, 1)])
def test_gif_frame_delays_preserve_speed_in_browsers(fps, frames):
    video = write_video("a.gif", fps=fps, colors=[(2 * n, 0, 0) for n in range(frames)])
    delays = [frame.info["duration"] for frame in ImageSequence.Iterator(Image.open("a.gif"))]
    assert min(delays) >= 20 and sum(delays) == pytest.approx(1000 * frames / fps, abs=20)
    assert any(video.iter_warnings()) == (fps > 50)
    assert fps > 50 or len(delays) == frames


@pytest.mark.parametrize("suffix", AUDIO_SUFFIXES)
@pytest.mark.parametrize("source", ["a.ogg", "a.m4a", "a.mka", "a.mp3"])
def test_audio_metadata_is_not_copied(source, suffix):
    keys = "artist", "location", "handler_name", "title", "comment"
    tags = (f"-metadata{scope} {key}=secret" for key in keys for scope in ("", ":s:a"))
    run_ffmpeg(f"-f lavfi -i sine=d=0.2 {' '.join(tags)} {source}")
    assert b"secret" in Path(source).read_bytes()
    write_video(video_path := f"film{suffix}", audio=Path(source), comment="ours")
    assert b"secret" not in Path(video_path).read_bytes()
    assert "Audio" in probe_video(video_path) and read_comment(Path(video_path)) == "ours"


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
@pytest.mark.parametrize(
    ("layout", "rate", "kept"),
    [
        ("5.1(side)", 48_000, "5.1,"),
        ("mono", 11_025, "mono"),
        ("2.1", 192_000, "stereo"),
        ("7.1(wide)", 44_100, ".1,"),
        ("5.1.4", 48_000, ".1,"),
    ],
)
def test_any_channel_layout_and_sample_rate_is_encoded(suffix, layout, rate, kept):
    run_ffmpeg(f"-f lavfi -i aevalsrc=sin(2000*t)/4:c={layout}:s={rate}:d=0.5 a.wav")
    write_video(video_path := f"film{suffix}", audio=Path("a.wav"))
    assert kept in probe_video(video_path)
    assert np.frombuffer(run_ffmpeg(f"-i {video_path} -ac 1 -f f32le -"), np.float32).std() > 0.05


def test_on_windows_ffmpeg_has_a_process_group_of_its_own(monkeypatch):
    popen = Mock(return_value=Mock(wait=lambda: 0))
    get_ffmpeg_exe()  # Cache the path before Popen is patched.
    monkeypatch.setattr("kgen.media.video_writer.sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
    monkeypatch.setattr(subprocess, "Popen", popen)
    check_encoder(EncoderConfig(".mp4", SMALL, 10, 1))
    assert popen.call_args.kwargs["creationflags"] == 0x200


def test_dropped_gif_frames_emit_a_warning(kgen, photo):
    Path("r.yaml").write_text(
        "{image: photo.png, size: 32x16, depth: flat, scenes: [{seconds: 0.1}]}"
    )
    assert "50 fps at most" in kgen("animate r.yaml --preview --fps 60 -o a.gif").err


@pytest.mark.parametrize(("suffix", "codec"), [(".mp4", None), (".mov", "prores")])
def test_a_fragmented_file_plays_when_truncated_and_remuxes_to_a_fast_start_file(suffix, codec):
    run_ffmpeg("-f lavfi -i sine=d=4 a.wav")
    options = {"colors": [(8 * n, 0, 0) for n in range(30)], "audio": Path("a.wav"), "codec": codec}
    write_video(f"direct{suffix}", **options)
    config = write_video(f"fragmented{suffix}", is_fragmented=True, comment="ours", **options)
    content = Path(f"fragmented{suffix}").read_bytes()
    Path("growing.mp4").write_bytes(b"moof".join(content.split(b"moof")[:3])[:-4])
    assert 10 <= len(read_video_frames("growing.mp4")) < 30

    remux_video(Path(f"fragmented{suffix}"), final_path := Path(f"final{suffix}"), config)
    content = final_path.read_bytes()
    assert b"moof" not in content and content.index(b"moov") < content.index(b"mdat")
    assert read_comment(final_path) == "ours"
    # The checksums include each frame's and each audio packet's timestamp.
    assert run_ffmpeg(f"-i {final_path} -f framecrc -") == run_ffmpeg(
        f"-i direct{suffix} -f framecrc -"
    )
