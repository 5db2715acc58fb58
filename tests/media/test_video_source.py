import subprocess
import sys
import tempfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import Image

from kgen.errors import InputError
from kgen.media import decoding
from kgen.media.video_source import is_video, open_video_source
from tests.video_helpers import (
    create_pan_frames,
    encode_frames,
    get_mean_difference,
    run_ffmpeg,
    set_stdin,
    write_frame_directory,
)

FRAMES = create_pan_frames(12)
EXACT = "-c:v libx264 -crf 1 -preset ultrafast -pix_fmt yuv444p"
STDIN = Path("-")


def read_video(name):
    video_source = open_video_source(Path(name))
    return video_source, np.stack(list(video_source.read_frames()))


@pytest.mark.parametrize(
    ("output", "fps"),
    [
        (f"{EXACT} -colorspace bt709 a.mp4", "30000/1001"),
        (f"{EXACT} -color_range pc -pix_fmt yuv444p10le a.mkv", "24000/1001"),
        (f"{EXACT} -bf 2 a.ts", "25"),
        ("-c:v ffv1 a.avi", "25/2"),
        ("-f apng a.png", "10"),
    ],
)
def test_decoding_preserves_frames_colors_and_fps(output, fps):
    frames = create_pan_frames(12, size=(63, 47))
    encode_frames(frames, output, fps)
    video_source, actual = read_video(name := output.split()[-1])
    assert (video_source.fps, video_source.frame_count, video_source.audio) == (
        Fraction(fps),
        12,
        None,
    )
    assert get_mean_difference(actual, frames) < 1 and is_video(Path(name))


def test_rotation_and_sample_aspect_ratio_are_applied():
    encode_frames(FRAMES, f"{EXACT} a.mp4")
    run_ffmpeg("-display_rotation 90 -i a.mp4 -c copy turned.mov -aspect 2 -c copy wide.mp4")
    assert get_mean_difference(read_video("turned.mov")[1], np.rot90(FRAMES, 1, (1, 2))) < 1
    assert read_video("wide.mp4")[0].size == (48, 96)
    encode_frames([np.zeros((16, 854, 3), np.uint8)], f"-vf setsar=1.002:max=1000 {EXACT} near.mp4")
    assert read_video("near.mp4")[0].size == (854, 16)


def test_edit_list_excludes_frames():
    encode_frames(FRAMES, f"{EXACT} a.mp4")
    run_ffmpeg("-ss 0.25 -i a.mp4 -c copy b.mp4")
    video_source, actual = read_video("b.mp4")
    assert video_source.frame_count == 9 and get_mean_difference(actual, FRAMES[3:]) < 1


def test_variable_frame_rate_preserves_timestamps():
    encode_frames(FRAMES, f"""-vf "select='not(between(n,4,6))'" -fps_mode vfr {EXACT} a.mp4""")
    video_source, actual = read_video("a.mp4")
    assert (video_source.fps, video_source.frame_count) == (12, 12)
    assert get_mean_difference(actual, [FRAMES[3 if 4 <= n <= 6 else n] for n in range(12)]) < 1


@given(st.sampled_from(["12", "24000/1001", "25", "30000/1001", "60"]), st.integers(200, 3000))
def test_millisecond_time_base_preserves_fps(fps, count):
    seconds = np.round(np.arange(count) / float(Fraction(fps)), 3)
    assert decoding.estimate_constant_fps(seconds) == Fraction(fps)


@pytest.mark.parametrize("curve", ["smpte2084", "arib-std-b67"])
def test_hdr_tone_mapping_restores_source_colors(curve):
    dim = [frame // 4 * 3 for frame in FRAMES[:2]]  # Below the tone curve's knee.
    hdr = f"zscale=tin=bt709:pin=bt709:t={curve}:p=bt2020:m=bt2020nc:r=tv:npl=203"
    encode_frames(dim, f"-vf format=gbrp16le,{hdr} {EXACT} -pix_fmt yuv444p10le a.mp4")
    assert get_mean_difference(read_video("a.mp4")[1], dim) < 2


def test_directory_is_read_in_numeric_order():
    write_frame_directory(FRAMES)
    for unrelated in ("._shot 1.png", "notes.txt"):
        Path("frames", unrelated).write_text("x")
    video_source, actual = read_video("frames")
    assert (video_source.fps, video_source.frame_count) == (None, 12) and get_mean_difference(
        actual, FRAMES
    ) == 0


@pytest.mark.parametrize("codec", ["png", "ppm", "bmp", "mjpeg -qmin 1 -q:v 1 -pix_fmt yuvj444p"])
def test_piped_images_are_read_incrementally(monkeypatch, codec):
    stream = set_stdin(
        monkeypatch, content := encode_frames(FRAMES, f"-f image2pipe -c:v {codec} -")
    )
    assert is_video(STDIN) and stream.tell() < len(content) / 3
    assert get_mean_difference(read_video("-")[1], FRAMES) <= 2 * codec.startswith("mjpeg")


def test_piped_container_preserves_audio(monkeypatch):
    encode_frames(FRAMES, f"-f lavfi -i sine=d=1 {EXACT} a.mp4")
    set_stdin(monkeypatch, Path("a.mp4").read_bytes())
    video_source, actual = read_video("-")
    assert video_source.audio.exists() and get_mean_difference(actual, FRAMES) < 1


@pytest.mark.parametrize(
    "output",
    [
        f"{EXACT} -movflags faststart a.mp4",
        f"{EXACT} a.mkv",
        "-c:v ffv1 a.avi",
        "-pix_fmt yuv444p a.y4m",
        "-pix_fmt yuv444p -f yuv4mpegpipe piped",
        "-f image2pipe -c:v png piped",
    ],
)
def test_truncated_video_yields_frames_then_raises(monkeypatch, output):
    encode_frames(FRAMES, f"-g 1 {output}")
    path = Path(output.split()[-1])
    path.write_bytes(content := path.read_bytes()[: int(path.stat().st_size * 0.63)])
    set_stdin(monkeypatch, content)
    actual = []
    with pytest.raises(InputError, match="is damaged"):
        actual.extend(open_video_source(path if path.suffix else STDIN).read_frames())
    assert len(actual) >= 4 and get_mean_difference(actual, FRAMES[: len(actual)]) < 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.mp4", b"\0\0\0\x18ftypisom", "holds no video"),
        ("a.txt", b"hello\n" * 500, "holds no video"),
        ("a.ffconcat", b"ffconcat version 1.0\nfile other.mp4\n", "holds no video"),
        ("-", b"", "is empty"),
        ("-", b"YUV4MPEG2 W90000 H90000 F24:1\nFRAME\n", "past the limit"),
        ("a.y4m", b"YUV4MPEG2 W90000 H90000 F24:1\nFRAME\n", "past the limit"),
    ],
)
def test_non_video_input_is_rejected(monkeypatch, name, content, cause):
    encode_frames(FRAMES[:1], f"{EXACT} other.mp4")
    Path(name).write_bytes(content)
    set_stdin(monkeypatch, content)
    with pytest.raises(InputError, match=cause):
        open_video_source(Path(name))


def test_frame_limit_is_checked_before_decoding(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_FRAMES", 11)
    encode_frames(FRAMES, f"{EXACT} a.mp4")
    with pytest.raises(InputError, match="past the limit of 11 frames"):
        open_video_source(Path("a.mp4"))


@pytest.mark.parametrize("encoder", ["libvpx -auto-alt-ref 0", "libvpx-vp9"])
def test_webm_keeps_its_alpha(encoder):
    alpha = np.tile(np.uint8([0, 255]).repeat(32), (48, 1))
    encode_frames(
        [np.dstack([frame, alpha]) for frame in FRAMES[:2]],
        f"-c:v {encoder} -pix_fmt yuva420p a.webm",
    )
    video_source, actual = read_video("a.webm")
    assert video_source.has_alpha and get_mean_difference(actual[..., 3], [alpha] * 2) < 2


@pytest.mark.parametrize(
    ("size", "matrix", "output"),
    [
        ((1280, 16), "bt709", f"{EXACT} a.mp4"),
        ((720, 720), "bt709", f"{EXACT} a.mkv"),
        ((1024, 576), "bt601", f"{EXACT} a.mp4"),
        ((1280, 16), "bt601", "-pix_fmt yuv444p a.y4m"),
        ((1280, 16), "bt601", f"{EXACT} -bsf:v h264_metadata=matrix_coefficients=6 a.ts"),
    ],
)
def test_an_untagged_matrix_is_the_one_that_players_assume(size, matrix, output):
    frames = [np.full((size[1], size[0], 3), (32, 192, 64), np.uint8)]
    untagged = f"scale=out_color_matrix={matrix},format=yuv444p,setparams=colorspace=unknown"
    encode_frames(frames, f"-vf {untagged} {output}")
    assert get_mean_difference(read_video(output.split()[-1])[1], frames) <= 1


@pytest.mark.parametrize("flags", ["180", "270", "90 -display_hflip", "0 -display_vflip"])
def test_a_display_matrix_is_applied_as_ffmpeg_applies_it(flags):
    encode_frames(FRAMES[:1], f"{EXACT} a.mp4")
    run_ffmpeg(f"-display_rotation {flags} -i a.mp4 -c copy b.mp4")
    run_ffmpeg("-i b.mp4 expected.png")
    assert get_mean_difference(read_video("b.mp4")[1], read_video("expected.png")[1]) < 1


def test_an_animated_avif_is_read_and_not_its_still_image():
    first, *others = map(Image.fromarray, FRAMES[:3])
    first.save("a.avif", save_all=True, append_images=others, duration=100, quality=100)
    assert get_mean_difference(read_video("a.avif")[1], FRAMES[:3]) < 4


def test_a_playlist_makes_kgen_open_no_other_file():
    encode_frames(FRAMES, f"{EXACT} -f hls a.m3u8")
    run_ffmpeg("-i a0.ts -frames:v 2 frame%d.exr")
    for playlist in ("a.m3u8", "frame%d.exr"):
        Path(playlist).touch()
        with pytest.raises(InputError, match="holds no video"):
            open_video_source(Path(playlist))


def test_oversized_piped_video_is_rejected(kgen, monkeypatch):
    monkeypatch.setattr("kgen.media.video_source.MAX_PIPED_VIDEO_BYTES", 1_000_000)
    stream = set_stdin(monkeypatch, b"y\n" * 2_000_000)
    assert "past the limit of 0.001 GB" in kgen("upscale - -m lanczos", code=2).err
    assert stream.tell() < 1_100_000


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("output", ["-f matroska -", "-f image2pipe -c:v png -"])
def test_full_temporary_directory_is_reported(kgen, monkeypatch, output):
    def create_full_directory():
        directory = tempfile.TemporaryDirectory()
        Path(directory.name, "piped").symlink_to("/dev/full")
        return directory

    monkeypatch.setattr("kgen.media.video_source.create_temporary_directory", create_full_directory)
    set_stdin(monkeypatch, encode_frames(FRAMES[:3], output))
    error = kgen("upscale - -m lanczos", code=1).err
    assert f"temporary directory {tempfile.gettempdir()}: No space left" in error


def test_only_reading_a_video_requires_pyav(kgen, monkeypatch, photo):
    code = "import sys, kgen.cli.app, kgen.api, kgen.tasks.registry; sys.exit('av' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    monkeypatch.setitem(sys.modules, "av", None)
    write_frame_directory(FRAMES[:2])
    kgen("upscale photo.png -m lanczos")
    kgen("upscale frames -m lanczos -o a.mp4")
    assert "requires PyAV" in kgen("upscale a.mp4 -m lanczos", code=1).err


def test_missing_alpha_decoder_is_reported_before_rendering(kgen, monkeypatch):
    encode_frames([np.zeros((16, 16, 4), np.uint8)], "-c:v libvpx-vp9 -pix_fmt yuva420p a.webm")
    monkeypatch.setattr("av.codecs_available", {"vp9"})
    assert "requires the libvpx-vp9 decoder" in kgen("upscale a.webm -o out/", code=1).err
    assert not Path("out").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for ffmpeg is a shell script")
@pytest.mark.parametrize(
    ("missing", "source_options", "expected"),
    [
        ("libvpx-vp9", "", "has no libvpx-vp9 encoder, which .webm requires"),
        ("libopus", "-f lavfi -i sine=d=0.1", "has no libopus encoder"),
        ("zscale", "-vf setparams=color_trc=smpte2084", "that has the zscale filter"),
    ],
)
def test_missing_ffmpeg_feature_is_reported_before_rendering(
    kgen, monkeypatch, missing, source_options, expected
):
    encode_frames(FRAMES[:2], f"{source_options} {EXACT} a.mp4")
    script = Path("ffmpeg").absolute()
    script.write_text(
        f'#!/bin/sh\ncase "$*" in *{missing}*) echo "Unrecognized option" >&2; exit 8;;\n'
        f'*-encoders*) "{get_ffmpeg_exe()}" "$@" | grep -v {missing}; exit;; esac\n'
        f'exec "{get_ffmpeg_exe()}" "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(script))
    assert expected in kgen("upscale a.mp4 -m lanczos -o b.webm", code=1).err
    assert not list(Path().glob("b.*"))
