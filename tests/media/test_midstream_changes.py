"""Videos whose clock, frame size, interlacing or audio format changes midstream."""

from pathlib import Path

import numpy as np
import pytest

from kgen.media.video_source import open_video_source
from tests.video_helpers import (
    create_pan_frames,
    encode_frames,
    get_mean_difference,
    read_frames,
    run_ffmpeg,
)

H264 = "-c:v libx264 -crf 4 -preset veryfast -pix_fmt yuv444p"
FRAMES = create_pan_frames(12)


def write_segment(name, frames=FRAMES, options="", sample_rate=48_000):
    """One second, with a beep that starts at 0.5 s."""
    beep = f"""-f lavfi -i "aevalsrc='sin(4000*t)*between(t,0.5,0.6)':d=1:s={sample_rate}" """
    encode_frames(frames, f"{beep} {H264} -c:a aac {options} {name}")


def join_files(target, *names):
    Path(target).write_bytes(b"".join(Path(name).read_bytes() for name in names))


def get_beep_times(path):
    samples = np.frombuffer(run_ffmpeg(f"-i {path} -ac 1 -ar 8000 -f f32le -"), np.float32)
    times = np.flatnonzero(np.abs(samples) > 0.1) / 8000
    return list(times[np.diff(times, prepend=-1) > 0.2])


@pytest.mark.parametrize(
    ("options", "sample_rate", "expected_times"),
    [
        ("", 48_000, [0.5, 1.5, 2.5]),
        ("-output_ts_offset 500 -bf 0", 48_000, [0.5, 1.5, 2.5]),
        ("-ac 6", 32_000, [0.5, 1.5, 2.5]),
        ("-an", 48_000, [0.5, 2.5]),
    ],
)
def test_joined_files_keep_every_frame_and_their_audio_in_sync(
    kgen, options, sample_rate, expected_times
):
    write_segment("a.ts")
    write_segment("b.ts", FRAMES[::-1], options, sample_rate)
    join_files("joined.ts", "a.ts", "b.ts", "a.ts")
    assert get_mean_difference(read_frames("joined.ts"), FRAMES + FRAMES[::-1] + FRAMES) < 2
    assert not kgen("upscale joined.ts -m lanczos --scale 1 -o out.mp4").err
    assert get_beep_times("out.mp4") == pytest.approx(expected_times, abs=0.03)


def test_a_change_of_pid_keeps_the_frames_in_order():
    write_segment("a.ts")
    write_segment("b.ts", FRAMES[::-1], "-mpegts_start_pid 0x300")
    join_files("joined.ts", "a.ts", "b.ts")
    frames = read_frames("joined.ts")
    assert (
        get_mean_difference(frames[:10], FRAMES[:10]) < 2
        and get_mean_difference(frames[-12:], FRAMES[::-1]) < 2
    )


def test_audio_that_starts_in_the_second_file_plays_there(kgen):
    write_segment("silent.ts", options="-an")
    write_segment("a.ts")
    join_files("joined.ts", "silent.ts", "a.ts")
    kgen("upscale joined.ts -m lanczos --scale 1 -o out.mp4")
    assert get_beep_times("out.mp4") == pytest.approx([1.5], abs=0.03)


def test_audio_codec_change_is_reported():
    write_segment("a.ts")
    write_segment("b.ts", options="-c:a ac3")
    join_files("joined.ts", "a.ts", "b.ts")
    (note,) = open_video_source(Path("joined.ts")).notes
    assert "the undecodable part of audio stream 1" in note


@pytest.mark.parametrize(
    ("size", "options", "expected_box"),
    [
        ((24, 48), "", (20, 0, 44, 48)),
        ((128, 48), "", (0, 12, 64, 36)),
        ((32, 24), "-pix_fmt yuv420p", (0, 0, 64, 48)),
        ((64, 48), "-vf setsar=2", (0, 12, 64, 36)),
    ],
)
def test_frame_size_change_preserves_aspect_ratio(size, options, expected_box):
    write_segment("a.ts", options="-an -bf 0")
    write_segment(
        "b.ts", [np.full((size[1], size[0], 3), 200, np.uint8)] * 12, f"-an -bf 0 {options}"
    )
    join_files("joined.ts", "a.ts", "b.ts")
    frames = list(open_video_source(Path("joined.ts")).read_frames())
    assert get_mean_difference(frames[:12], FRAMES) < 2
    assert [(frame.size, frame.getbbox()) for frame in frames[12:]] == [
        ((64, 48), expected_box)
    ] * 12


def test_interlacing_that_starts_later_is_removed():
    def measure_combing(frames):
        return get_mean_difference(frames[:, 2:], frames[:, 1:-1]) / get_mean_difference(
            frames[:, 2:], frames[:, :-2]
        )

    fields = np.stack(create_pan_frames(24, step=4))
    interlaced = fields[::2].copy()
    interlaced[:, 1::2] = fields[1::2, 1::2]
    write_segment("a.ts", options="-an")
    write_segment("b.ts", list(interlaced), "-an -vf setfield=tff -flags +ildct")
    join_files("joined.ts", "a.ts", "b.ts")
    frames = read_frames("joined.ts")
    assert len(frames) == 24 and get_mean_difference(frames[:12], FRAMES) < 2
    assert measure_combing(interlaced) > 1.3 and measure_combing(frames[12:]) < 0.8


def test_a_capture_that_starts_between_keyframes_is_read_from_the_first_keyframe():
    write_segment("a.ts", options="-an -g 6 -sc_threshold 0")
    Path("capture.ts").write_bytes(Path("a.ts").read_bytes()[188 * 6 :])
    assert open_video_source(Path("capture.ts")).frame_count == 6
    assert get_mean_difference(read_frames("capture.ts"), FRAMES[6:]) < 2
