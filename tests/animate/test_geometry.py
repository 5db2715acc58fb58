"""Tests the camera and the warp against analytic geometry and a real stereo pair."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

from benchmarks.metrics import measure_stereo_psnr
from kgen.animate.camera import compute_camera_transform, iter_camera_poses
from kgen.animate.disparity import MIN_DISPARITY, normalize_disparity
from kgen.animate.renderer import accumulate_transforms
from kgen.core.types import Size
from kgen.recipes.cameras import PRESETS, Velocity, compute_focal_length
from kgen.video import color_matching
from kgen.video.warp import compute_warp_field
from tests.animate.test_timeline import create_timeline
from tests.support import create_generator

velocities = st.builds(Velocity, *[st.floats(-0.5, 0.5)] * 3, *[st.floats(-20, 20)] * 4)


def create_flat_disparity(width=101, height=101, disparity=1.0):
    return torch.full((1, 1, height, width), float(disparity))


def get_displacement(warp, x, y):
    """Return the image's (right, down) displacement in pixels at (`x`, `y`)."""
    return x - float(warp.x[0, 0, y, x]), y - float(warp.y[0, 0, y, x])


# The sign of the (right, down) displacement at a point right of the center and at one below it.
EXPECTED_DIRECTIONS = {
    "static": [(0, 0), (0, 0)],
    "up": [(0, 1), (0, 1)],
    "down": [(0, -1), (0, -1)],
    "left": [(1, 0), (1, 0)],
    "right": [(-1, 0), (-1, 0)],
    "zoom-in": [(1, 0), (0, 1)],
    "zoom-out": [(-1, 0), (0, -1)],
    "clockwise": [(0, -1), (1, 0)],
    "counterclockwise": [(0, 1), (-1, 0)],
    "pan-left": [(1, 0), (1, 0)],
    "pan-right": [(-1, 0), (-1, 0)],
    "tilt-up": [(0, 1), (0, 1)],
    "tilt-down": [(0, -1), (0, -1)],
    "orbit-left": [(1, 0), (1, 0)],  # The plane is nearer than the pivot.
    "orbit-right": [(-1, 0), (-1, 0)],
    "spiral": [(1, -1), (1, 1)],
    "sway": [(-1, 1), (-1, 1)],
    "wave": [(-1, 1), (-1, 1)],
    "live": [(-1, 1), (-1, 1)],
}


def test_the_handheld_camera_shakes_without_drifting():
    timeline = create_timeline({"prompt": "a", "camera": "handheld", "seconds": 20})
    speeds = np.array([timeline[index].velocity.yaw for index in range(len(timeline))])
    assert speeds.std() > 1 and np.abs(speeds.cumsum() / timeline.fps).max() < 5


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "handheld"])
def test_preset_displacement_direction(name):
    velocity = create_timeline({"prompt": "a", "camera": name})[1].velocity
    warp = compute_warp_field(create_flat_disparity(), compute_camera_transform(velocity, 1 / 24))
    shifts = np.array([get_displacement(warp, 80, 50), get_displacement(warp, 50, 80)])
    assert (np.sign(shifts) * (np.abs(shifts) > 0.02)).tolist() == np.array(
        EXPECTED_DIRECTIONS[name]
    ).tolist()


def test_sideways_motion_is_focal_length_times_distance_over_depth():
    for disparity in (1, 0.25):
        warp = compute_warp_field(
            create_flat_disparity(200, 100, disparity), compute_camera_transform(Velocity(x=0.1), 1)
        )
        assert get_displacement(warp, 60, 20) == pytest.approx(
            (-0.1 * disparity * 100 / math.tan(math.radians(27.5)), 0), abs=1e-3
        )


def test_roll_neither_shears_nor_depends_on_depth():
    disparity = torch.linspace(0.25, 1, 480)[:, None].expand(1, 1, 480, 854)
    warp = compute_warp_field(disparity, compute_camera_transform(Velocity(roll=1), 1))
    angle = math.radians(1)
    for x, y in [(626, 240), (427, 440), (100, 60)]:
        offset_x, offset_y = x - 426.5, y - 239.5
        source = (
            offset_x * math.cos(angle) - offset_y * math.sin(angle),
            offset_x * math.sin(angle) + offset_y * math.cos(angle),
        )
        assert get_displacement(warp, x, y) == pytest.approx(
            (offset_x - source[0], offset_y - source[1]), abs=0.01
        )


@pytest.mark.parametrize("subject_disparity", [0.4, 1])
def test_orbit_keeps_subject_stationary(subject_disparity):
    disparity = create_flat_disparity(disparity=0.25)
    disparity[..., 35:66, 35:66] = subject_disparity
    frames = list(create_timeline({"prompt": "a", "camera": "orbit-right", "seconds": 1}))
    warp = compute_warp_field(disparity, accumulate_transforms(frames, 24, disparity)[-1])
    assert get_displacement(warp, 50, 50) == pytest.approx((0, 0), abs=0.05)
    assert get_displacement(warp, 50, 10)[0] > 3


def test_foreground_occludes_and_disoccludes_background():
    disparity, pixels = create_flat_disparity(disparity=0.25), torch.zeros(1, 3, 101, 101)
    disparity[..., 30:70, 40:60], pixels[..., 30:70, 40:60] = 1, 1
    warp = compute_warp_field(
        disparity,
        compute_camera_transform(Velocity(x=-12 / compute_focal_length(Size(101, 101))), 1),
    )
    row = warp.resample_catmull_rom(pixels)[0, 0, 50]
    # The foreground object is intact and is not duplicated.
    assert (row > 0.5).nonzero().flatten().tolist() == list(range(52, 72))
    assert (warp.disocclusion_mask[0, 0, 50] > 0.5).nonzero().flatten().tolist() == [
        0,
        1,
        2,
        *range(43, 52),
    ]


def test_warp_reconstructs_right_stereo_view():
    assert measure_stereo_psnr() >= 23


@given(velocities)
def test_fps_does_not_change_the_path(velocity):
    low_fps_pose, high_fps_pose = (
        list(iter_camera_poses([velocity] * (fps + 1), fps))[-1] for fps in (6, 60)
    )
    assert low_fps_pose == pytest.approx(high_fps_pose, abs=1e-4)


@given(velocities, st.integers(16, 70), st.integers(16, 70), st.sampled_from([0.04, 1, 10]))
def test_any_transform_gives_finite_image_without_holes(velocity, width, height, seconds):
    disparity = normalize_disparity(torch.rand(1, 1, height, width, generator=create_generator(0)))
    warp = compute_warp_field(disparity, compute_camera_transform(velocity, seconds))
    torch.testing.assert_close(
        warp.resample_catmull_rom(create_flat_disparity(width, height, 0.5)),
        create_flat_disparity(width, height, 0.5),
    )
    assert (
        warp.disparity.min() > 0
        and 0 <= warp.compute_denoise_weight().min() <= warp.compute_denoise_weight().max() <= 1
    )


def test_repeated_small_warps_neither_ring_nor_drift():
    edge = torch.tanh((torch.arange(101.0) - 60) / 3).expand(1, 1, 101, 101)
    warp = compute_warp_field(
        create_flat_disparity(),
        compute_camera_transform(Velocity(x=0.25 / compute_focal_length(Size(101, 101))), 1),
    )
    warped = edge
    for _ in range(48):
        warped = warp.resample_catmull_rom(warped)
    assert (warped[..., :80] - edge[..., 12:92]).abs().max() < 0.06


@given(st.floats(0.01, 5000), st.floats(0, 100))
def test_disparity_normalization_is_scale_and_shift_invariant(scale, shift):
    estimate = torch.rand(1, 1, 32, 32, generator=create_generator(0), dtype=torch.float64) + 1
    normalized = normalize_disparity(scale * (estimate + shift))
    torch.testing.assert_close(normalized, normalize_disparity(estimate))
    assert (normalized.min(), normalized.max()) == (MIN_DISPARITY, 1)


def test_constant_depth_normalizes_to_one():
    assert all(
        normalize_disparity(create_flat_disparity(disparity=level)).unique().tolist() == [1]
        for level in (0.0, 900.0)
    )


def test_color_matching_removes_cast_and_clamps():
    pixels = torch.rand(1, 3, 32, 32, generator=create_generator(0)) - 0.5
    magenta = pixels + torch.tensor([0.1, -0.1, 0.1]).view(1, 3, 1, 1)
    torch.testing.assert_close(
        color_matching.match_color_statistics(
            magenta, color_matching.compute_color_statistics(pixels), 1
        ),
        pixels,
    )
    assert (
        color_matching.match_color_statistics(
            pixels, color_matching.compute_color_statistics(pixels + 1), 1
        ).max()
        == 1
    )


def test_color_matching_restores_finest_octave():
    downscaled = torch.from_numpy(data.coffee()[::4, ::4]).permute(2, 0, 1)[None] / 255
    pixels = torch.nn.functional.interpolate(downscaled, scale_factor=2, mode="bilinear")
    target_statistics = color_matching.compute_color_statistics(pixels) * torch.tensor(
        [[1.0] * 3, [1] * 3, [1.1, 1, 1]]
    )
    restored = color_matching.compute_color_statistics(
        color_matching.match_color_statistics(pixels, target_statistics, 1 / 3)
    )
    assert 1.06 < restored[2, 0] / color_matching.compute_color_statistics(pixels)[2, 0] <= 1.1


def test_color_matching_preserves_detail_across_warps():
    matched = unmatched = pixels = (
        torch.from_numpy(data.coffee()[::4, ::4]).permute(2, 0, 1)[None] / 255
    )
    target_statistics = color_matching.compute_color_statistics(pixels)
    warp = compute_warp_field(
        create_flat_disparity(150, 100), compute_camera_transform(Velocity(roll=5), 1 / 24)
    )
    for _ in range(12):
        matched, unmatched = (
            color_matching.match_color_statistics(
                warp.resample_catmull_rom(matched), target_statistics, 0.3
            ),
            warp.resample_catmull_rom(unmatched),
        )
    assert color_matching.compute_color_statistics(unmatched)[2, 0] < 0.7 * target_statistics[2, 0]
    assert color_matching.compute_color_statistics(matched)[2].tolist() == pytest.approx(
        target_statistics[2].tolist(), rel=0.1
    )
