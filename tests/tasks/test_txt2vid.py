"""Tests txt2vid and img2vid: lengths, sizes, formats, audio, resuming and invalid input."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kgen.acceleration import easy_cache
from kgen.api import make
from kgen.core.types import Size
from kgen.errors import KgenError
from kgen.generate import video_sampling
from kgen.models.catalog import MODELS
from kgen.models.catalog.video_spec import VideoSpec
from kgen.models.families.flow_video import FlowVideoFamily
from kgen.models.families.kandinsky6 import Kandinsky6
from kgen.models.families.wan import Wan
from kgen.models.tiling import blend_tiles, plan_tile_windows
from kgen.tasks import frame_stream
from tests.support import (
    create_generator,
    get_max_pixel_difference,
    interrupt_at_frame,
    probe_video,
    read_video_frames,
    write_rows,
)
from tests.video_models import FLAGS, interrupt_at_step, read_audio_samples, read_frame_directory


@pytest.fixture
def short_shots(monkeypatch):
    """Limit every model's shot length to five frames."""
    split_into_shots = VideoSpec.split_into_shots
    monkeypatch.setattr(
        VideoSpec,
        "split_into_shots",
        lambda self, length: split_into_shots(self._replace(frame_count=5), length),
    )


@given(st.integers(2, 130), st.integers(1, 1000), st.booleans())
def test_shots_cover_video_within_max_length(max_frames, length, supports_img2vid):
    shot_ranges = VideoSpec(Size(64, 64), 24, max_frames, supports_img2vid).split_into_shots(length)
    assert [index for shot_range in shot_ranges for index in shot_range.frames] == list(
        range(length)
    )
    assert [shot_range.overlap for shot_range in shot_ranges] == [0] + [supports_img2vid] * (
        len(shot_ranges) - 1
    )
    assert all(len(frames) + overlap == max_frames for frames, overlap in shot_ranges[:-1])
    assert 0 < len(shot_ranges[-1].frames) <= max_frames - shot_ranges[-1].overlap


@given(st.integers(1, 160), st.integers(1, 160), st.integers(24**2, 4000), st.sampled_from([4, 8]))
def test_tiles_respect_max_area_and_reconstruct_source(height, width, max_area, overlap):
    source = torch.rand(1, 1, height, width, generator=create_generator(0))
    windows = plan_tile_windows((height, width), max_area, overlap)
    tiles = [source[..., *window] for window in windows]
    assert max(tile.numel() for tile in tiles) <= max_area
    assert len(tiles) == 1 or source.numel() > max_area
    assert torch.allclose(blend_tiles(tiles, windows, (height, width)), source, atol=1e-5)


@pytest.mark.parametrize(
    ("command", "size", "frames", "fps"),
    [
        ("txt2vid sea", "864x480", 121, 24),
        ("txt2vid sea -m wan --seconds 2.5", "1280x704", 60, 24),
        ("txt2vid sea --aspect 9:16 --seconds 10 --fps 30000/1001", "480x864", 300, 30000 / 1001),
        ("img2vid photo.png sea --frames 7", "912x448", 7, 24),
    ],
)
def test_defaults(kgen, photo, monkeypatch, command, size, frames, fps):
    # A default model that cannot generate video is ignored.
    monkeypatch.setenv("KGEN_MODEL", "sdxl")
    (metadata,) = kgen(f"{command} --dry-run --json").records
    assert (metadata["size"], metadata["frames"], metadata["fps"]) == (
        size,
        frames,
        pytest.approx(fps),
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("txt2vid sea -m sdxl", "sdxl makes no video; choose from kandinsky6, wan"),
        ("txt2img sea -m wan", "wan only makes video"),
        ("txt2vid sea --seconds 1 --frames 9", "not both"),
        ("txt2vid sea --frames 0", "--frames"),
        ("txt2vid sea --seconds 86400", "past the limit"),
        ("txt2vid sea --size 2064x480", "2048 pixels a side"),
        ("txt2vid sea --fps 2", "3 or more"),
        ("txt2vid sea --sampler ddim", "choose from euler"),
        ("txt2vid sea --guidance 4", "distilled to run without guidance"),
        ("txt2vid sea --guidance 4 -m {distilled}", "distilled to run without guidance"),
        ("txt2vid sea --shift 0", "--shift"),
        ("txt2vid sea --shift 5 -m mini", "--shift is for FLUX.2 klein, Z-Image, Kandinsky 6, Wan"),
        ("txt2vid sea -m {I2V}", "needs a first frame"),
        ("img2vid photo.png sea -m {T2V}", "cannot start from an image"),
    ],
)
def test_bad_input(kgen, photo, video_model_factory, command, message):
    command = command.format(
        **{
            kind: video_model_factory(kind)
            for kind in ("I2V", "T2V", "distilled")
            if kind in command
        }
    )
    assert message in kgen(f"{command} --dry-run", code=2).err


def test_oversized_video_is_rejected_before_download_with_suggestion(kgen):
    command = "txt2vid sea --device cpu --precision bf16 --max-memory 8GB --size"
    error = kgen(command, "1920x1080", code=1).err
    assert "121 frames of 1920x1080 do not fit in memory; --size 1040x592 or --frames 31 " in error
    assert not list(Path().iterdir())
    for extra_arguments in (["1040x592"], ["1920x1080", "--frames", 31]):
        # The memory check passes, and then the download fails.
        assert "offline" in kgen(command, *extra_arguments, code=1).err
    assert "do not fit" in kgen(command, "1920x1080", "--frames", 32, code=1).err


@given(st.integers(16, 2048), st.integers(16, 2048), st.integers(1, 300), st.floats(1e9, 1e10))
def test_suggested_size_fits_in_memory(width, height, length, available_values):
    video_spec = MODELS["wan"].video_spec
    try:
        video_spec.check_memory(Size(width, height), length, False, 32, available_values, "")
    except KgenError as error:
        size = Size(*map(int, str(error).split("--size ")[1].split()[0].split("x")))
        video_spec.check_memory(size, length, False, 32, available_values, "")
        assert size.pixels < Size(width, height).round_up(32).pixels


def test_next_shot_continues_from_last_frame(kgen, video_model_factory, short_shots, monkeypatch):
    requested_shots, sample_shot = [], video_sampling.sample_shot
    monkeypatch.setattr(
        video_sampling,
        "sample_shot",
        lambda *args: requested_shots.append(args[1]) or sample_shot(*args),
    )
    kgen(f"txt2vid {FLAGS} --size 51x19 --frames 11 -o a/ -m", video_model_factory("TI2V"))
    frames = read_frame_directory("a")
    assert frames.shape == (11, 19, 51, 3) and [shot.frame_count for shot in requested_shots] == [
        5,
        5,
        3,
    ]
    assert requested_shots[0].first_frame is None
    for shot, last_frame in zip(requested_shots[1:], frames[[4, 8]], strict=True):
        conditioning_pixels = shot.first_frame[0, :, 6:25, 6:57].permute(1, 2, 0) * 127.5 + 127.5
        assert get_max_pixel_difference(conditioning_pixels.round(), last_frame) == 0


def test_text_only_model_warns_of_cuts(kgen, video_model_factory):
    error = kgen("txt2vid sea --seconds 6 --dry-run -m", video_model_factory("T2V")).err
    assert "cuts every 81 frames" in error


@pytest.mark.parametrize("suffix", ["mp4", "webm"])
def test_audio_of_each_shot_is_synchronized(
    kgen, video_model_factory, short_shots, monkeypatch, suffix
):
    frequencies, decode_audio = iter([400, 800, 1200]), Kandinsky6.decode_audio

    def generate_tone(*arguments):
        values, rate = samples = decode_audio(*arguments)
        cycles = torch.arange(len(values)) * next(frequencies) / rate
        return samples._replace(samples=torch.sin(2 * torch.pi * cycles) / 2)

    monkeypatch.setattr(Kandinsky6, "decode_audio", generate_tone)
    model, path = video_model_factory("distilled"), f"a.{suffix}"
    kgen(f"txt2vid {FLAGS} --steps 1 --size 32x16 --frames 11 --fps 10 -o {path} -m", model)
    waveform = read_audio_samples(path)
    assert len(read_video_frames(path)) == 11 and len(waveform) / 44100 == pytest.approx(
        1.1, abs=0.03
    )
    peaks = [10 * np.abs(np.fft.rfft(chunk)).argmax() for chunk in np.split(waveform[:48510], 11)]
    assert peaks == [400] * 5 + [800] * 4 + [1200] * 2
    assert json.loads(kgen("info --json", path).out)["frames"] == 11


def test_formats_without_audio_warn(kgen, video_model_factory, monkeypatch):
    command = (
        f"txt2vid {FLAGS} --steps 1 --size 32x16 --frames 2 -m {video_model_factory('distilled')} "
        "-o"
    )
    assert "carry audio" in kgen(command, "a.gif").err and Image.open("a.gif").n_frames == 2
    with Path("piped.y4m").open("w") as piped, monkeypatch.context() as patched:
        patched.setattr(sys, "stdout", piped)
        kgen(command, "-")
    assert read_video_frames("piped.y4m").shape == (2, 16, 32, 3)


def test_batch_and_python_api_generate_same_video(kgen, video_model_factory, photo):
    job = {"task": "img2vid", "image": "photo.png", "prompt": "sea", "frames": 2, "steps": 1}
    job |= {"size": "32x16", "seed": 1, "model": str(video_model_factory("distilled"))}
    write_rows(job | {"output": "row.mov"})
    kgen("batch rows.jsonl")
    make(**job, output="made.mov")
    assert np.array_equal(read_video_frames("row.mov"), read_video_frames("made.mov"))
    assert "Audio: aac" in probe_video("row.mov")


@pytest.mark.parametrize(("kind", "flags"), [("TI2V", "--fast --steps 14"), ("distilled", "")])
def test_resume_repeats_no_step_and_gives_same_video(
    kgen, video_model_factory, short_shots, monkeypatch, kind, flags
):
    command = f"txt2vid {FLAGS} {flags} --size 32x32 --frames 7 -m {video_model_factory(kind)} -o"
    steps = 14 if flags else 4
    # A random model's predictions never converge, so reuse needs a high tolerance.
    monkeypatch.setattr(easy_cache, "TOLERANCE", 100)
    kgen(command, "whole.mp4")
    # Interrupt at the second shot's last step.
    calls = interrupt_at_step(monkeypatch, 2 * steps)
    assert "--resume" in kgen(command, "a.mp4", code=130).err
    interrupt_at_frame(monkeypatch, 1)  # Interrupt again while that shot is decoded.
    assert f"after step {2 * steps - 1}" in kgen(command, "a.mp4", "--resume", code=130).err
    kgen(command, "a.mp4", "--resume")
    assert next(calls) == 2 * steps + 2
    assert Path("a.mp4").read_bytes() == Path("whole.mp4").read_bytes()
    assert sorted(path.name for path in Path().iterdir()) == ["a.mp4", "whole.mp4"]


def test_a_later_shots_first_frame_has_the_strides_that_a_resume_restores(
    kgen, short_shots, monkeypatch
):
    first_frames, sample_shot = [], video_sampling.sample_shot

    def record_first_frame(model, shot, *arguments):
        first_frames.append(shot.first_frame)
        return sample_shot(model, shot, *arguments)

    monkeypatch.setattr(video_sampling, "sample_shot", record_first_frame)
    kgen("txt2vid sea -m mini --steps 2 --size 32x32 --frames 6 -o frames/")
    assert first_frames[1].is_contiguous()


def test_fast_keeps_a_cache_for_each_expert_and_runs_the_last_step(
    kgen, video_model_factory, monkeypatch
):
    timesteps, predict = [], Wan.run_denoiser
    # This tolerance skips every eligible step.
    monkeypatch.setattr(easy_cache, "TOLERANCE", 1e9)
    monkeypatch.setattr(
        Wan, "run_denoiser", lambda *args: timesteps.append(int(args[2])) or predict(*args)
    )
    command = (
        f"txt2vid fox -s 1 --size 16x16 --frames 1 --guidance 1 -m {video_model_factory('T2V')} -o"
    )
    kgen(command, "all/")
    every_step, timesteps[:] = list(timesteps), []
    assert len(every_step) == 40 and sum(timestep >= 875 for timestep in every_step) == 26
    kgen(command, "fast/", "--fast")
    assert timesteps == [*every_step[:10], *every_step[26:28], every_step[-1]]


def test_each_experts_default_guidance_survives_resuming_and_replay(
    kgen, video_model_factory, monkeypatch
):
    model = video_model_factory("T2V")
    command = f"txt2vid {FLAGS} --size 16x16 --frames 1 -m {model} -o"
    kgen(command, "whole/")
    interrupt_at_step(monkeypatch, 2)
    kgen(command, "resumed/", code=130)
    kgen(command, "resumed/", "--resume")
    write_rows(kgen("info whole --json").records[0] | {"output": "replayed/"})
    kgen("batch rows.jsonl --device cpu -m", model)
    kgen(command, "shared/", "--guidance", 4)
    differences = [
        get_max_pixel_difference(read_frame_directory(name), read_frame_directory("whole"))
        for name in ("resumed", "replayed", "shared")
    ]
    assert differences[:2] == [0, 0] and differences[2] > 1


def test_tiles_stream_and_stay_the_same_on_resuming(kgen, video_model_factory, monkeypatch):
    command = (
        f"txt2vid {FLAGS} --steps 2 --size 256x32 --frames 9 -m {video_model_factory('TI2V')} -o"
    )
    kgen(command, "whole/")
    events, decode_chunks, create_event = [], Wan._decode_chunks, frame_stream.ImageGenerated

    def record_chunks(*arguments):
        for chunk in decode_chunks(*arguments):
            yield events.append("chunk") or chunk

    with monkeypatch.context() as patched:
        patched.setattr(FlowVideoFamily, "get_tile_pixels", lambda *_: 160 * 32)
        patched.setattr(Wan, "_decode_chunks", record_chunks)
        patched.setattr(
            frame_stream,
            "ImageGenerated",
            lambda *args: events.append("frame") or create_event(*args),
        )
        kgen(command, "tiled/")
        interrupt_at_step(patched, 2)
        kgen(command, "resumed/", code=130)
    kgen(command, "resumed/", "--resume")
    assert events == ["chunk"] * 2 + ["frame"] + (["chunk"] * 2 + ["frame"] * 4) * 2
    assert np.array_equal(read_frame_directory("resumed"), read_frame_directory("tiled"))
    assert (
        0
        < np.abs(read_frame_directory("tiled").astype(int) - read_frame_directory("whole")).mean()
        < 20
    )
