"""Tests `mini-video` with its shipped weights."""

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.metrics import estimate_optical_flow
from kgen.core.types import PromptPair, Size
from kgen.generate.sampling import sample_latents
from kgen.generate.video_sampling import sample_shot
from kgen.models.families.mini_motion import (
    INTERPOLATION_TIMESTEP,
    ReferenceFrames,
    splat_forward,
    warp_backward,
)
from kgen.models.families.video import Shot
from kgen.runtime.worker import client
from tests.support import create_generator, get_max_pixel_difference, load_model_family, write_rows


def read_frames(directory):
    return np.stack([Image.open(path) for path in sorted(directory.glob("*.png"))])


def test_video_starts_with_txt2img_output_and_moves_smoothly(kgen, home):
    job = "'snowy mountains at noon' -m mini -s 1 --size 128x128 --steps 6"
    kgen(f"txt2vid {job} --frames 17 -o clip/")
    frames = read_frames(home / "clip")
    assert (
        len(frames) == 17 and get_max_pixel_difference(frames[0], kgen(f"txt2img {job}").image) <= 1
    )
    frame_differences = np.abs(np.diff(frames.astype(int), axis=0)).mean((1, 2, 3))
    assert np.linalg.norm(estimate_optical_flow(frames[0], frames[-1]), axis=-1).mean() > 4
    assert frame_differences.max() < 2 * frame_differences.min()


def test_img2vid_first_frame_equals_input_at_any_size(kgen, home):
    image = kgen("txt2img 'a red canyon at noon' -m mini -s 1 --size 100x70 -o a.png").image
    kgen("img2vid a.png canyon -m mini -s 1 --size 100x70 --frames 3 --steps 2 -o clip/")
    first, second, _ = read_frames(home / "clip").astype(int)
    assert get_max_pixel_difference(first, image) == 0 and 0 < np.abs(second - first).mean() < 8


def test_worker_and_batch_row_generate_same_video(kgen, home, in_process_worker):
    job = "txt2vid hills -m mini -s 1 --size 32x32 --frames 3 --steps 2"
    kgen(f"{job} -o there/")
    assert next(client.broadcast_command("status"))["bytes"] > 0
    row = {"task": "txt2vid", "prompt": "hills", "model": "mini", "seed": 1, "size": "32x32"}
    write_rows(row | {"frames": 3, "steps": 2, "output": "row/"})
    kgen("batch rows.jsonl --keep-warm 0")
    assert read_frames(home / "there").shape == (3, 32, 32, 3)
    assert np.array_equal(read_frames(home / "there"), read_frames(home / "row"))


@torch.inference_mode()
def test_interpolating_identical_frames_preserves_latents():
    model = load_model_family("mini-video")
    shot = Shot(PromptPair("snow"), Size(64, 64), 5, 24, None, "dpmpp-2m", 6, 3, tile_pixels=256**2)
    first = sample_latents(
        *model.prepare_stage(shot, 0, None, create_generator(0))[:3], create_generator(0)
    )
    stage = model.prepare_stage(shot, 3, torch.cat([first, first]), create_generator(0))
    assert stage.scheduler.timesteps.tolist() == [INTERPOLATION_TIMESTEP]
    interpolated, round_trip = (
        sample_latents(*stage[:3], create_generator(0)),
        model.encode_pixels(model.decode_latents(first)),
    )
    assert (interpolated - first).abs().mean() < 0.5 * (round_trip - first).abs().mean()


@torch.inference_mode()
def test_a_shot_resumes_in_every_stage_to_the_same_frames():
    model, states = load_model_family("mini-video"), []
    shot = Shot(
        PromptPair("hills"), Size(32, 32), 2, 24, None, "dpmpp-2m", 2, 1, tile_pixels=256**2
    )
    uninterrupted = sample_shot(
        model, shot, create_generator(5), {}, lambda _, state: states.append(state)
    )
    assert len(states) == sum(model.get_stage_steps(shot))
    for state in states[::2]:
        assert torch.equal(
            sample_shot(model, shot, create_generator(6), state, lambda *_: None), uninterrupted
        )


@torch.inference_mode()
def test_interpolator_beats_crossfade_on_pan(kgen):
    model = load_model_family("mini-video")
    panorama = kgen("txt2img 'snowy mountains at noon' -m mini -s 3 --steps 6").image
    panorama = torch.tensor(np.array(panorama)).permute(2, 0, 1)[..., 48:208, :] / 127.5 - 1
    ground_truth = torch.stack([panorama[..., 6 * n : 6 * n + 192] for n in range(5)])
    start, stop = (
        ReferenceFrames(end, model.encode_pixels(end)) for end in ground_truth[::4].split(1)
    )
    conditioning, _ = model.model_manager.get_module(model.interpolator).build_conditioning(
        start, stop, model.encode_pixels
    )
    crossfade = ground_truth[0].lerp(
        ground_truth[4], torch.tensor([0.25, 0.5, 0.75]).view(3, 1, 1, 1)
    )
    draft_error, crossfade_error = (
        (estimate - ground_truth[1:4]).square().mean()
        for estimate in (model.decode_latents(conditioning.draft_latents), crossfade)
    )
    assert draft_error < crossfade_error / 2


@pytest.mark.parametrize("scale", [1, 4])
def test_flow_is_in_latent_pixels_at_any_resolution(scale):
    feature_maps = torch.rand(1, 2, 6 * scale, 8 * scale, generator=create_generator(0))
    actual = warp_backward(
        feature_maps, torch.tensor([2.0, 1]).view(1, 2, 1, 1).expand(-1, -1, 6, 8)
    )
    expected = feature_maps[..., scale:, 2 * scale :]
    torch.testing.assert_close(actual[..., :-scale, : -2 * scale], expected, atol=1e-5, rtol=0)


def test_splatting_occludes_background_and_leaves_hole():
    foreground = torch.zeros(1, 1, 4, 24)
    foreground[..., 4:10] = 1
    splatted, density = splat_forward(
        foreground, torch.cat([9 * foreground, 0 * foreground], 1), foreground
    )
    assert (splatted[..., 14:18] > 0.9).all() and (splatted[..., 21:] < 0.01).all()
    assert density[..., 1:3, 6].max() < 0.5 and density[..., 1:3, 15:17].min() > 1.9
