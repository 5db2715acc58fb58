"""Tests tiled img2img, `--hires` and `--seamless`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.metrics import measure_sharpness
from benchmarks.quality.high_resolution import (
    measure_composition_error,
    measure_tile_border_ratio,
    measure_wrap_ratio,
)
from benchmarks.simulated_gpu import simulate_gpu
from kgen.core.types import PromptPair, Size
from kgen.generate.image_pipeline import ImagePipeline
from kgen.generate.seamless import resize_wrapped, run_wrapped
from kgen.generate.tile_layout import get_tile_overlap, plan_tiles
from kgen.generate.tiled_diffusion import TiledPipeline
from kgen.models.catalog import MODELS
from kgen.models.families.base import ModelFamily
from tests.support import create_generator, get_max_pixel_difference, load_model_family, write_rows

# In one image, scene content alone gives step ratios up to 1.9. The benchmark averages twenty.
MAX_STEP_RATIO = 2


@pytest.fixture
def device_sizes(monkeypatch):
    """Record the size in pixels of each input of the denoiser and the VAE."""
    sizes = set()

    def record_sizes(name, get_size):
        method = getattr(ModelFamily, name)
        monkeypatch.setattr(
            ModelFamily,
            name,
            lambda self, *args: sizes.add(tuple(get_size(*args))) or method(self, *args),
        )

    record_sizes("build_denoiser", lambda prompts, scale, conditioning: conditioning.size)
    record_sizes("encode_pixels", lambda pixels, *_: (pixels.shape[3], pixels.shape[2]))
    record_sizes("decode_latents", lambda latents: (8 * latents.shape[3], 8 * latents.shape[2]))
    return sizes


@given(
    st.sampled_from(["mini", "sd15", "sdxl", "kandinsky3", "flux2-klein"]),
    st.integers(1, 8192),
    st.integers(1, 8192),
)
def test_tiles_cover_the_image_within_the_size_and_cost_limits(name, width, height):
    model = MODELS[name]
    size = Size(width, height).round_up(model.size_multiple)
    tiles = plan_tiles(size, model)
    (tile_size,) = {tile.size for tile in tiles}
    assert max(tile_size) <= 1.5 * model.base_resolution
    assert len(tiles) * tile_size.pixels <= 1.4 * size.pixels
    for axis in (0, 1):
        starts = np.unique([tile[axis] for tile in tiles])
        assert starts[0] == 0 and starts[-1] + tile_size[axis] == size[axis]
        assert not (starts % model.size_multiple).any()
        assert (tile_size[axis] - np.diff(starts) >= get_tile_overlap(model)).all()


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 5), st.integers(0, 5))
def test_run_wrapped_restores_a_pointwise_result(height, width, margin_x, margin_y):
    values = torch.rand(2, 3, height, width, generator=create_generator(0))

    def upsample(tensor):
        return F.interpolate(tensor, scale_factor=2)

    torch.testing.assert_close(
        run_wrapped(upsample, values, (margin_x, margin_y)), upsample(values)
    )


def test_resize_wrapped_commutes_with_a_circular_shift(photo):
    def resize_shifted(offset):
        shifted = Image.fromarray(np.roll(photo, (offset, offset), (0, 1)))
        return np.roll(resize_wrapped(shifted, Size(256, 128), "xy"), -2 * offset, (0, 1))

    assert get_max_pixel_difference(resize_shifted(0), resize_shifted(9)) <= 1


@pytest.mark.parametrize("sampler", ["euler-a", "dpmpp-2m"])
def test_tiles_share_one_noise_field_and_one_solver(sampler):
    """With a pointwise denoiser and VAE, tiling must not change the result."""
    model = load_model_family("mini")
    model.model = replace(model.model, base_resolution=64)
    model.build_denoiser = lambda *_: lambda latents, timestep: latents.tanh()
    model.encode_pixels = lambda pixels, _: F.avg_pool2d(pixels, 8)[:, [0, 1, 2, 0]]
    model.decode_latents = lambda latents: F.interpolate(latents[:, :3], scale_factor=8)
    pipeline = ImagePipeline(model, PromptPair("a"), sampler, steps=6, guidance_scale=1)
    pixels = torch.rand(1, 3, 130, 203, generator=create_generator(0))
    torch.testing.assert_close(
        TiledPipeline.from_pipeline(pipeline).denoise_image(pixels, 0.5, create_generator(1)),
        pipeline.denoise_image(pixels, 0.5, create_generator(1)),
        atol=1e-4,
        rtol=0,
    )


def test_the_device_gets_only_tiles_unless_exact(kgen, sdxl, photo, device_sizes):
    command = f"img2img photo.png a --steps 1 --size 185x61 -m {sdxl}"
    result = kgen(command)
    assert result.image.size == (185, 61) and "duplicate" not in result.err
    assert device_sizes == {(72, 64)}
    assert "duplicate" in kgen(f"{command} --exact").err
    assert device_sizes == {(72, 64), (192, 64)}


def test_8k_is_accepted_and_more_is_rejected(kgen, photo):
    assert kgen("txt2img a --size 1920x1080 --hires 4 --dry-run --json").records[0]["hires"] == 4
    assert "limit" in kgen("txt2img a --hires 9 --dry-run", code=2).err
    assert "limit" in kgen("refine photo.png a --size 9000x9000 --dry-run", code=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--hires-strength 0.4", "add --hires"), ("--hires 0.5", "--hires"), ("--seamless z", "xy")],
)
def test_invalid_flags_are_rejected(kgen, flags, message):
    assert message in kgen(f"txt2img a {flags}", code=2).err


def test_hires_keeps_the_composition_and_adds_detail_without_seams(kgen):
    command = "txt2img 'rocky mountains at noon' -m mini -s 3 --steps 7 --size 256x160"
    small, large = kgen(command).image, kgen(f"{command} --hires 2.5").image
    assert large.size == (640, 400)
    assert measure_composition_error(small, large) < 4
    lanczos = small.resize(large.size, Image.Resampling.LANCZOS)
    assert measure_sharpness(np.asarray(large)) > 2 * measure_sharpness(np.asarray(lanczos))
    assert measure_tile_border_ratio([large]) < MAX_STEP_RATIO


def test_seamless_wraps_on_the_named_axis_only(kgen):
    command = "txt2img 'rocky mountains at noon' -m mini -s 3 --steps 6 --size 187x125"
    image = kgen(f"{command} --seamless x").image
    assert image.size == (187, 125)
    assert (
        measure_wrap_ratio([image], "x") < MAX_STEP_RATIO and measure_wrap_ratio([image], "y") > 5
    )
    image = kgen(f"{command} --seamless XY --hires 1.3").image
    assert max(measure_wrap_ratio([image], axis) for axis in "xy") < MAX_STEP_RATIO


def test_hires_replays_and_does_not_depend_on_the_batch(kgen, photo):
    command = (
        "txt2img hills -m mini -s 1 --steps 2 --size 64x40 --hires 1.5 --seamless x --count 2 "
        "--batch-size 2 --control depth --control-image photo.png"
    )
    path = kgen(command).out.split()[1]
    write_rows(*kgen("info --json", path).records)
    with Image.open(path) as image:
        assert "Size: 64x40" in image.info["parameters"]
        assert get_max_pixel_difference(kgen("batch rows.jsonl -o again.png").image, image) <= 1


@pytest.mark.parametrize("model", ["klein", "sdxl_inpaint"])
def test_other_models_run_in_tiles(kgen, request, model):
    command = "txt2img a --steps 2 --size 64x32 --hires 2.3 --seamless x -m"
    assert kgen(command, request.getfixturevalue(model)).image.size == (147, 74)


@pytest.mark.parametrize(
    "command",
    [
        "txt2img --size 40x40 --hires 3 --seamless x",
        "outpaint photo.png --right 70",
    ],
)
def test_a_gpu_gives_the_image_of_a_cpu(kgen, sdxl, photo, command):
    command += f" a -s 1 --steps 1 --guidance 1 --precision fp32 -m {sdxl} --device"
    expected = kgen(command, "cpu").image
    with simulate_gpu():
        assert get_max_pixel_difference(kgen(command, "cuda").image, expected) <= 1
