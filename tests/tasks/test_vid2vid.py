from pathlib import Path

import numpy as np
import pytest
from skimage import data

from kgen.runtime.worker import client
from kgen.video.frame_denoiser import NOISE_FITTING_ITERATIONS, FrameDenoiser
from kgen.video.optical_flow import BidirectionalFlow
from tests.support import get_max_pixel_difference, interrupt_at_frame, read_video_frames
from tests.video_helpers import (
    create_pan_frames,
    encode_frames,
    get_mean_difference,
    read_frame_directory,
    set_stdin,
    write_frame_directory,
)

JOB = "'snowy mountains' -m mini -s 1 --steps 5"


def test_output_follows_source_motion_unlike_img2img(kgen):
    write_frame_directory(frames := create_pan_frames(4, step=3, size=(96, 64)))
    kgen(f"vid2vid frames {JOB} -o out/")
    actual = read_frame_directory("out")
    independent_frames = np.stack(
        [kgen(f"img2img 'frames/shot {n}.png' {JOB}").image for n in range(1, 5)]
    )
    assert get_max_pixel_difference(actual[0], independent_frames[0]) == 0
    flickers = [
        get_mean_difference(item[1:, :, :-3], item[:-1, :, 3:])
        for item in (actual, independent_frames)
    ]
    assert flickers[0] < flickers[1] / 3
    assert get_mean_difference(actual, frames) == pytest.approx(
        get_mean_difference(independent_frames, frames), rel=0.15
    )


def test_shots_are_independent(kgen):
    second = create_pan_frames(2, photo=data.astronaut, size=(63, 47))
    write_frame_directory(create_pan_frames(2, size=(63, 47)) + second, "both")
    write_frame_directory(second, "second")
    for name in ("both", "second"):
        kgen(f"vid2vid {name} {JOB} -o {name}-out/")
    assert (
        get_max_pixel_difference(
            read_frame_directory("both-out")[2:], read_frame_directory("second-out")
        )
        == 0
    )


def test_only_changed_regions_of_a_static_scene_are_denoised(kgen):
    frames = [frame.copy() for frame in create_pan_frames(2, step=0, size=(128, 64))]
    frames[1][20:44, 8:32] = 0, 0, 255
    write_frame_directory(frames)
    kgen(f"vid2vid frames {JOB} --strength 0.4 -o out/")
    first, second = read_frame_directory("out")
    assert get_mean_difference(first[24:40, 12:28], second[24:40, 12:28]) > 30
    assert get_mean_difference(first[:, 72:], second[:, 72:]) < 3


def test_piped_video_resumes_to_identical_frames(kgen, monkeypatch):
    content = encode_frames(create_pan_frames(4), "-pix_fmt yuv420p -f yuv4mpegpipe -")
    set_stdin(monkeypatch, content)
    assert kgen(f"vid2vid - {JOB} -o whole/ --json").records[0]["frames"] == 4
    monkeypatch.setattr("kgen.tasks.frame_stream.CHECKPOINT_INTERVAL_SECONDS", 0)
    interrupt_at_frame(monkeypatch, 2)
    set_stdin(monkeypatch, content)
    kgen(f"vid2vid - {JOB} -o out/", code=130)
    set_stdin(monkeypatch, content)
    assert "resuming after 2 frames" in kgen(f"vid2vid - {JOB} -o out/ --resume").err
    assert get_max_pixel_difference(read_frame_directory("out"), read_frame_directory("whole")) == 0


def test_worker_receives_frames_and_survives_corrupt_video(kgen, in_process_worker, monkeypatch):
    content = encode_frames(create_pan_frames(3), "-pix_fmt yuv420p -f yuv4mpegpipe -")
    set_stdin(monkeypatch, content[:-100])
    assert "standard input is damaged" in kgen(f"vid2vid - {JOB} -o a.mp4", code=2).err
    assert len(read_video_frames("a.partial.mp4")) == 2
    for name, flags in (("there", ""), ("here", "--keep-warm 0")):
        set_stdin(monkeypatch, content)
        kgen(f"vid2vid - {JOB} -o {name}.y4m {flags}")
    assert next(client.broadcast_command("status"))["bytes"] > 0
    assert Path("there.y4m").read_bytes() == Path("here.y4m").read_bytes()


def test_y4m_preserves_colors_and_fps(kgen):
    encode_frames(create_pan_frames(3), "-pix_fmt yuv420p a.y4m", "30000/1001")
    kgen("vid2vid a.y4m hills -m mini --strength 0 -o b.y4m")
    assert b" F30000:1001 " in Path("b.y4m").read_bytes()[:80]
    assert get_mean_difference(read_video_frames("b.y4m"), read_video_frames("a.y4m")) < 1


def test_flow_matching_model_is_supported(kgen, klein):
    write_frame_directory(create_pan_frames(2))
    kgen("vid2vid frames hills --size 32x32 -o out/ -m", klein)
    assert read_frame_directory("out").shape == (2, 32, 32, 3)


def test_fast_denoises_a_slow_pan_intermittently(kgen, monkeypatch):
    write_frame_directory(create_pan_frames(5, step=1, size=(96, 64)))
    calls, denoise = [], FrameDenoiser.denoise_frame
    monkeypatch.setattr(
        FrameDenoiser,
        "denoise_frame",
        lambda *args, **kwargs: calls.append(1) or denoise(*args, **kwargs),
    )
    kgen(f"vid2vid frames {JOB} --fast -o out/")
    actual = read_frame_directory("out")
    assert len(calls) == NOISE_FITTING_ITERATIONS + 1
    assert get_mean_difference(actual[1:, :, :-1], actual[:-1, :, 1:]) < 1


def test_a_blank_sky_moves_with_the_ground():
    before, after = (frame.copy() for frame in create_pan_frames(2, step=3, size=(128, 96)))
    for seed, frame in enumerate((before, after)):
        frame[:56] = np.random.default_rng(seed).integers(199, 202, frame[:56].shape)
    motion = BidirectionalFlow(before, after, 1e6)
    steady, plain = (
        np.abs(item - (3, 0)).mean() for item in (motion.regularize_flow(), motion.backward)
    )
    assert steady < plain / 2
