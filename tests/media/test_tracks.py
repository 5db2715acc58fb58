"""Subtitles are copied to the output, and omitted streams are reported."""

from pathlib import Path

import av
import pytest

from kgen.media.subtitles import Cue, format_subrip
from tests.video_helpers import create_pan_frames, encode_frames, run_ffmpeg

SUBRIP = """1
00:00:00,100 --> 00:00:00,500
<i>Première</i>, 字幕
second line

2
00:00:00,700 --> 00:00:09,000
past the end
"""


@pytest.mark.parametrize(("source", "output"), [("a.mkv", "b.mp4"), ("a.mp4", "b.webm")])
def test_subtitles_keep_their_text_time_and_language(kgen, source, output):
    Path("a.srt").write_text(SUBRIP, "utf-8")
    codecs = "-c:s:0 srt -c:s:1 ass" if source == "a.mkv" else "-c:s mov_text"
    tags = "-metadata:s:s:1 language=fra -metadata:s:s title=secret"
    inputs = "-i a.srt -f lavfi -i sine=d=1 -map 0 -map 1 -map 1 -map 2 -c:a flac"
    encode_frames(
        create_pan_frames(12),
        f"{inputs} {codecs} {tags} -vf setpts=PTS+3 -fps_mode passthrough {source}",
    )
    assert not kgen(f"upscale {source} -m lanczos --scale 1 -o {output}").err
    with av.open(output) as container:
        assert [stream.language or "und" for stream in container.streams.subtitles] == [
            "und",
            "fra",
        ]
        assert len(container.streams.audio) == 1 and container.duration < 1.05e6
    for index in range(2):
        lines = (
            run_ffmpeg(f"-i {output} -map 0:s:{index} -c:s webvtt -f webvtt -")
            .decode()
            .splitlines()
        )
        assert [line for line in lines if line][1:] == [
            "00:00.000 --> 00:00.250",
            "<i>Première</i>, 字幕",
            "second line",
            "00:00.450 --> 00:01.000",
            "past the end",
        ]
    assert b"secret" not in Path(output).read_bytes()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-map 0 -map 0 a.mkv", "video stream 1 (h264)"),
        ("-attach font.ttf -metadata:s:t mimetype=font/ttf a.mkv", "attachment stream 1"),
        ("-timecode 01:00:00:00 a.mov", "data stream 1"),
    ],
)
def test_omitted_stream_is_reported(kgen, options, expected):
    Path("font.ttf").write_bytes(b"font")
    encode_frames(create_pan_frames(2), options)
    name = options.split()[-1]
    outcome = kgen(f"upscale {name} -m lanczos -o b.mp4 --dry-run")
    assert f"not carried over from {name}: {expected}" in outcome.err


def test_subtitles_follow_a_change_of_speed(kgen):
    Path("a.srt").write_text(SUBRIP, "utf-8")
    encode_frames(create_pan_frames(12), "-i a.srt a.mkv")
    kgen("upscale a.mkv -m lanczos --scale 1 --source-fps 6 -o b.mp4")
    assert b"00:00:00,200 --> 00:00:01,000" in run_ffmpeg("-i b.mp4 -f srt -")


def test_simultaneous_cues_are_shown_together():
    document = format_subrip([Cue(0, 3, "sign"), Cue(0, 1, "speech")], duration_seconds=2)
    assert document == (
        "1\n00:00:00,000 --> 00:00:01,000\nsign\nspeech\n\n"
        "2\n00:00:01,000 --> 00:00:02,000\nsign\n\n"
    )
