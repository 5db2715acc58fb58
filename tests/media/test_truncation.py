import random
from pathlib import Path

import av
import numpy as np
import pytest

from kgen.errors import InputError
from kgen.media.video_source import is_video, open_video_source
from tests.video_helpers import create_pan_frames, encode_frames, read_frames

FRAMES = create_pan_frames(12)
H264 = "-c:v libx264 -crf 4 -preset veryfast -g 4"
HEVC = "-c:v libx265 -preset ultrafast -x265-params log-level=0:keyint=4:qp=4"


def read_until_damage(path, content):
    path.write_bytes(content)
    frames = []
    with pytest.raises(InputError, match="damaged or cut short"):
        frames.extend(map(np.asarray, open_video_source(path).read_frames()))
    return frames


@pytest.mark.parametrize(
    "output",
    [
        "a.gif",
        "-f apng a.png",
        "-c:v libwebp_anim a.webp",
        f"{H264} a.ts",
        f"{HEVC} a.m2ts",
        f"-f lavfi -i sine=d=1 {H264} -movflags frag_keyframe+empty_moov a.mp4",
        "-c:v libvpx -b:v 1M -live 1 a.webm",
        f"{H264} a.avi",
        "-c:v libtheora -q:v 10 -g 1 a.ogv",
        "-q:v 1 -g 1 a.wmv",
        "-q:v 1 a.mxf",
    ],
)
def test_truncated_file_yields_intact_frames_then_raises(output):
    encode_frames(FRAMES, output, fps=25)
    path, generator = Path(output.split()[-1]), random.Random(output)
    content, expected = path.read_bytes(), read_frames(path)
    frame_counts = []
    for _ in range(8):
        frames = read_until_damage(path, content[: int(len(content) * generator.uniform(0.3, 0.9))])
        assert all(map(np.array_equal, frames, expected))
        frame_counts.append(len(frames))
    assert len(expected) == 12 and max(frame_counts) >= 4


@pytest.mark.parametrize("codec", [H264, HEVC])
def test_a_cut_between_transport_packets_is_detected_inside_a_frame(codec):
    encode_frames(FRAMES, f"{codec} a.ts")
    content = Path("a.ts").read_bytes()
    with av.open("a.ts") as container:
        packets = [packet for packet in container.demux() if packet.size > 400]
    for packet in packets[-4:]:
        read_until_damage(Path("a.ts"), content[: packet.pos + 188])


def test_a_whole_frame_that_fills_its_last_transport_packet_is_not_damage():
    encode_frames(FRAMES, f"{H264} a.ts")
    content = Path("a.ts").read_bytes()
    last = content[-188:]
    assert last[3] & 0x20
    # H.264 allows zero bytes after a NAL unit, in place of the adaptation field's stuffing.
    unstuffed = last[:3] + bytes([last[3] & ~0x20]) + last[5 + last[4] :]
    Path("a.ts").write_bytes(content[:-188] + unstuffed.ljust(188, b"\0"))
    assert len(read_frames("a.ts")) == 12


def test_gif_truncated_in_second_frame_is_read_as_video():
    encode_frames(FRAMES, "a.gif")
    with av.open("a.gif") as container:
        first_frame_end = next(container.demux()).size
    read_until_damage(Path("a.gif"), Path("a.gif").read_bytes()[:first_frame_end])
    assert is_video(Path("a.gif"))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.gif", "a.avi"])
def test_a_trailer_after_a_whole_file_is_not_damage(name):
    encode_frames(FRAMES[:3], name)
    Path(name).write_bytes(Path(name).read_bytes() + b"camera maker's notes")
    assert len(read_frames(name)) == 3
