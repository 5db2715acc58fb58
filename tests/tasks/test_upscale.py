import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import spandrel
import torch
from PIL import Image
from skimage import data

from benchmarks.checkpoints.random_upscalers import write_real_esrgan
from kgen.errors import InputError
from kgen.media.video_source import open_video_source
from kgen.runtime.ray_executor import Actor, RayExecutor
from kgen.tasks.base import PlanOptions
from kgen.tasks.events import ImageGenerated
from kgen.tasks.upscale import TASK, UpscaleJob
from tests.support import get_max_pixel_difference, probe_video, read_video_frames, write_rows
from tests.video_helpers import (
    create_pan_frames,
    encode_frames,
    get_mean_difference,
    read_frame_directory,
    run_ffmpeg,
    set_stdin,
    write_frame_directory,
)


@pytest.fixture(scope="module")
def upscaler(tmp_path_factory):
    return write_real_esrgan(tmp_path_factory.mktemp("upscaler") / "x4.pth", "tiny")


def test_image_matches_spandrel(kgen, upscaler, photo):
    pixels = torch.tensor(np.asarray(photo)).permute(2, 0, 1)[None] / 255
    expected = spandrel.ModelLoader().load_from_file(upscaler)(pixels)[0].permute(1, 2, 0)
    actual = kgen("upscale photo.png --scale 4 -m", upscaler).image
    assert get_max_pixel_difference(actual, (expected * 255).round()) <= 1
    assert get_mean_difference(actual, photo.resize(actual.size)) > 5


@pytest.mark.parametrize("shape", ["--scale 4", "--scale 1.37", "--size 400x400"])
def test_tiles_leave_no_seam(kgen, upscaler, shape):
    Image.fromarray(data.coffee()[:229, :251]).save("a.png")
    whole, tiled = (kgen(f"upscale a.png {shape} --tile {n} -m", upscaler).image for n in (999, 90))
    assert get_max_pixel_difference(whole, tiled) <= 1


def test_alpha_is_preserved_without_color_bleed(kgen, upscaler, photo):
    results = []
    for hidden in ("red", "blue"):
        rgba_image = photo.convert("RGBA")
        rgba_image.paste(hidden, (0, 0, 64, 64))
        rgba_image.putalpha(Image.fromarray(np.tile(np.uint8([0, 255]).repeat(64), (64, 1))))
        rgba_image.save("cut.png")
        results.append(kgen("upscale cut.png -m", upscaler).image)
    alpha = np.asarray(results[0].getchannel("A"))
    assert alpha.shape == (128, 256) and alpha[:, :120].max() == 0 and alpha[:, 136:].min() == 255
    assert get_max_pixel_difference(*results) == 0


@pytest.mark.parametrize("output", ["out/", "a.webm", "a.mov --codec prores"])
def test_video_preserves_alpha(kgen, output):
    alpha = np.tile(np.uint8([0, 255]).repeat(32), (48, 1))
    write_frame_directory([np.dstack([frame, alpha]) for frame in create_pan_frames(2)])
    kgen(f"upscale frames -m lanczos --fps 48 -o {output}")
    frames = np.stack(list(open_video_source(Path(output.split()[0])).read_frames()))
    assert frames.shape == (4, 48, 64, 4) and get_mean_difference(frames[1, ..., 3], alpha) < 2


def test_video_preserves_duration_and_audio_sync(kgen, upscaler):
    audio = "-f lavfi -i sine=d=1,adelay=750 -f lavfi -i anullsrc=d=1"
    tracks = "-map 0 -map 1 -map 2 -metadata:s:a:1 language=fra -c:a flac -c:v ffv1"
    encode_frames(create_pan_frames(12), f"{audio} {tracks} -vf setpts=PTS+0.25/TB a.mkv")
    (outputs,) = kgen("upscale a.mkv --fps 30 --size 96x72 -o b.mp4 --json -m", upscaler).records
    assert (outputs["frames"], read_video_frames("b.mp4").shape) == (30, (30, 72, 96, 3))
    assert re.findall(r"\((\w+)\): Audio", probe_video("b.mp4")) == ["und", "fra"]
    samples = np.frombuffer(run_ffmpeg("-i b.mp4 -map 0:a:0 -ar 8000 -f f32le -"), np.float32)
    assert np.argmax(np.abs(samples) > 0.05) / 8000 == pytest.approx(0.5, abs=0.01)


def test_stdin_accepts_an_image_or_a_video(kgen, photo, monkeypatch):
    set_stdin(monkeypatch, Path("photo.png").read_bytes())
    assert kgen("upscale - -m mini").image.size == (256, 128)
    set_stdin(
        monkeypatch, encode_frames(frames := create_pan_frames(5), "-f image2pipe -c:v png -")
    )
    kgen("upscale - --source-fps 10 --fps 20 -o out/ --sheet sheet.png")
    assert get_max_pixel_difference(read_frame_directory("out")[::2], frames) == 0
    assert Image.open("sheet.png").size == (6 * 68 - 4, 2 * 52 - 4)


def test_truncated_video_resumes_from_the_complete_file(kgen, monkeypatch):
    monkeypatch.setattr("kgen.tasks.frame_stream.CHECKPOINT_INTERVAL_SECONDS", 0)
    whole = encode_frames(frames := create_pan_frames(8), "-pix_fmt yuv444p -f yuv4mpegpipe -")
    command = "upscale a.y4m -m lanczos --scale 1.5 --fps 30 -o"
    Path("a.y4m").write_bytes(whole[: len(whole) * 9 // 16])
    assert "a.y4m is damaged or cut short after 4 frames" in kgen(command, "b.y4m", code=2).err
    assert len(read_video_frames("b.partial.y4m")) == 8
    encode_frames(frames[::-1], "-pix_fmt yuv444p a.y4m")
    assert "the video changed" in kgen(command, "b.y4m", "--resume", code=2).err
    Path("a.y4m").write_bytes(whole)
    assert "after 8 of 20 frames" in kgen(command, "b.y4m", "--resume").err
    kgen(command, "c.y4m")
    assert Path("b.y4m").read_bytes() == Path("c.y4m").read_bytes()


def test_batch_rows_chain_skip_and_replay(kgen, photo):
    write_frame_directory(create_pan_frames(3))
    write_rows(
        {"task": "upscale", "image": "photo.png", "scale": 1.5, "output": "a.png"},
        {"task": "upscale", "video": "frames", "fps": 48, "output": "a.mp4"},
        {"task": "upscale", "video": "a.mp4"},
    )
    outputs = kgen("batch rows.jsonl -m mini --json").records
    assert [item["size"] for item in outputs] == ["192x96", "64x48", "128x96"]
    assert all(item["skipped"] for item in kgen("batch rows.jsonl -m mini --json").records)
    Path("again.jsonl").write_text(kgen("info a.mp4 --json").out)
    kgen("batch again.jsonl -o again.mp4")
    assert get_max_pixel_difference(read_video_frames("again.mp4"), read_video_frames("a.mp4")) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("photo.png --fps 30", "an image has no frame rate"),
        ("photo.png --scale 2 --size 64x64", "not both"),
        ("photo.png -m other.pt", "no upscaler that spandrel knows"),
        ("photo.png -m photo.png", "is a PNG image"),
        ("absent.mp4", "cannot read absent.mp4"),
        ("frames --size 9000x9000", "past the limit"),
        ("frames -m lanczos -o frames/ --force", "is what this job reads"),
    ],
)
def test_invalid_options_are_reported(kgen, photo, flags, cause):
    write_frame_directory(create_pan_frames(2))
    torch.save({"weight": torch.ones(1)}, "other.pt")
    assert cause in kgen(f"upscale {flags}", code=2).err


def test_ray_actor_receives_frames_and_survives_corrupt_video():
    method_names = "start_job", "get_events", "put_frame"
    actor = Actor({"device": "cpu"})
    calls = {n: SimpleNamespace(remote=getattr(actor, n)) for n in method_names}
    executor = RayExecutor.__new__(RayExecutor)
    executor._actor = SimpleNamespace(**calls)
    executor._ray = SimpleNamespace(get=lambda x: x, exceptions=SimpleNamespace(RayError=OSError))
    whole, events = encode_frames(create_pan_frames(3), "-pix_fmt yuv420p -f yuv4mpegpipe -"), []
    job = UpscaleJob(video="a.y4m", model="lanczos")
    Path("a.y4m").write_bytes(whole[:-100])
    with pytest.raises(InputError, match="cut short"):
        executor.run_plan(TASK.create_plan(job, PlanOptions(), events.append), lambda _: None)
    Path("a.y4m").write_bytes(whole)
    executor.run_plan(TASK.create_plan(job, PlanOptions(), events.append), events.append)
    assert [item.image.size for item in events if isinstance(item, ImageGenerated)] == [
        (128, 96)
    ] * 3
