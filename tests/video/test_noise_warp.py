"""Warped noise stays white, follows the motion, and survives a resume."""

import numpy as np
import pytest
import torch
from safetensors.torch import save

from kgen.animate.camera import compute_camera_transform
from kgen.animate.renderer import KeyframeState
from kgen.core.types import Size
from kgen.recipes.cameras import Velocity, compute_focal_length
from kgen.video.band_limited_noise import BandLimitedNoiseWarper
from kgen.video.frame_noise import FrameNoisePrefetcher, sample_frame_noise
from kgen.video.noise_warp import PooledNoiseWarper
from kgen.video.warp import compute_warp_field
from tests.support import CPU, create_generator

SIZE = Size(256, 192)
WARPERS = [
    warper_class(channels, 8)
    for warper_class in (PooledNoiseWarper, BandLimitedNoiseWarper)
    for channels in (4, 16)
]


def create_warp(velocity, seconds):
    disparity = torch.ones(1, 1, SIZE.height, SIZE.width)
    return compute_warp_field(disparity, compute_camera_transform(velocity, seconds))


def create_shift(pixels):
    return create_warp(Velocity(x=pixels / compute_focal_length(SIZE)), 1)


def get_correlation(first, second):
    return np.corrcoef(first.flatten(), second.flatten())[0, 1]


@pytest.mark.parametrize("velocity", [Velocity(z=2), Velocity(z=-2), Velocity(x=0.3, roll=40)])
@pytest.mark.parametrize("warper", WARPERS, ids=repr)
def test_warped_noise_stays_white(velocity, warper):
    generator, warp = create_generator(0), create_warp(velocity, 1 / 24)
    noise = warper.sample_field(SIZE, generator)
    for index in range(24):
        noise = warper.warp_field(noise, warp, warper.sample_field(SIZE, generator), index)
    latent_noise = warper.downsample_field(noise)
    assert float(latent_noise.std()) == pytest.approx(1, abs=0.04)
    assert abs(get_correlation(latent_noise[..., 1:], latent_noise[..., :-1])) < 0.06


@pytest.mark.parametrize("warper", WARPERS, ids=repr)
def test_warped_noise_tracks_subpixel_motion(warper):
    shape, warp = warper.sample_field(SIZE, create_generator(0)).shape, create_shift(0.5)
    sample_pixels = SIZE.width // shape[3]
    noise = torch.arange(0.0, SIZE.width, sample_pixels).expand(shape)
    for index in range(40):
        noise = warper.warp_field(noise, warp, torch.zeros(shape), index)
    assert float(noise[0, 0, 16, 30 // sample_pixels]) == pytest.approx(50, abs=sample_pixels)


@pytest.mark.parametrize("speed", [0.1, 0.3, 0.7])
def test_band_limited_noise_follows_slow_motion_within_a_second(speed):
    warper, warp = BandLimitedNoiseWarper(1, 8), create_shift(speed)
    noise = torch.arange(0.0, SIZE.width, 2).expand(1, 1, SIZE.height // 2, -1)
    for index in range(1, 25):
        noise = warper.warp_field(noise, warp, torch.zeros_like(noise), index)
    assert float(noise[0, 0, 16, 15]) == pytest.approx(30 + 24 * speed, abs=2)


def test_band_limited_noise_does_not_alias_when_shifted_by_half_a_latent_pixel():
    def get_shift_correlation(warper):
        noise = warper.sample_field(SIZE, create_generator(0))
        shifted_noise = warper.warp_field(noise, create_shift(4), noise.flip(2), 0)
        spectrum = torch.fft.rfft(warper.downsample_field(noise))
        phase = torch.exp(1j * torch.pi * torch.fft.rfftfreq(SIZE.width // 8))
        expected = torch.fft.irfft(spectrum * phase)
        return get_correlation(warper.downsample_field(shifted_noise), expected)

    assert get_shift_correlation(BandLimitedNoiseWarper(4, 8)) > 0.93
    assert get_shift_correlation(PooledNoiseWarper(4, 8)) < 0.7


@pytest.mark.parametrize("renewal_fraction", [0, 0.36, 1])
def test_renewal_replaces_that_fraction_of_the_variance(renewal_fraction):
    warper, generator = BandLimitedNoiseWarper(4, 8), create_generator(0)
    noise, fresh_noise = (warper.sample_field(SIZE, generator) for _ in range(2))
    renewed_noise = warper.warp_field(
        noise, create_shift(0), fresh_noise, frame_index=1, renewal_fraction=renewal_fraction
    )
    expected = (1 - renewal_fraction) ** 0.5 * noise + renewal_fraction**0.5 * fresh_noise
    torch.testing.assert_close(renewed_noise, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("warper", WARPERS, ids=repr)
def test_latent_noise_can_be_replaced(warper):
    noise = warper.sample_field(SIZE, generator := create_generator(0))
    latent_noise = torch.randn(1, warper.channels, 24, 32, generator=generator)
    torch.testing.assert_close(
        warper.downsample_field(warper.replace_in_field(noise, latent_noise)), latent_noise
    )


@pytest.mark.parametrize("channels", [4, 16])
def test_a_state_of_format_2_keeps_its_latent_noise(channels):
    pooled_warper, warper = PooledNoiseWarper(channels, 8), BandLimitedNoiseWarper(channels, 8)
    noise = pooled_warper.sample_field(SIZE, create_generator(0))
    tensors = {
        "picture": torch.zeros(1, 3, SIZE.height, SIZE.width),
        "nearness": torch.ones(1, 1, SIZE.height, SIZE.width),
        "noise": noise,
        "palette": torch.ones(3, 3),
    }
    keyframe = KeyframeState.from_bytes(0, save(tensors), device=CPU, noise_warper=warper)
    torch.testing.assert_close(
        warper.downsample_field(keyframe.noise), pooled_warper.downsample_field(noise)
    )
    restored = KeyframeState.from_bytes(0, keyframe.to_bytes(), device=CPU, noise_warper=warper)
    assert torch.equal(restored.noise, keyframe.noise)


def test_prefetching_changes_no_random_value():
    prefetcher, warper = FrameNoisePrefetcher(), BandLimitedNoiseWarper(4, 8)
    for seed, index in [(1, 1), (1, 2), (1, 8), (1, 14), (2, 20), (2, 3), (2, 3)]:
        noise, generator = prefetcher.get_noise(warper, SIZE, seed, index)
        expected_noise, expected_generator = sample_frame_noise(warper, SIZE, seed, index)
        assert torch.equal(noise, expected_noise)
        assert torch.equal(generator.get_state(), expected_generator.get_state())
