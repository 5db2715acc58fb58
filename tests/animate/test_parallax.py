"""Tests `--parallax`, which renders camera motion over a photograph without denoising."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from kgen.animate.camera import compute_camera_transform
from kgen.animate.depth_layers import build_depth_layers, render_layers, sharpen_disparity
from kgen.core.types import Size
from kgen.generate.crop_regions import Box
from kgen.recipes.cameras import Velocity, compute_focal_length
from tests.animate.test_animate_command import read_png_frames
from tests.animate.test_geometry import create_flat_disparity
from tests.support import read_video_frames


def render_parallax(kgen, camera, seconds=2, extra_yaml=""):
    """Render an image whose red encodes x and green encodes y. Its disparity rises with y."""
    rows, columns = np.indices((64, 128), np.uint8)
    Image.fromarray(np.dstack([2 * columns, 4 * rows, 0 * rows])).save("places.png")
    Image.fromarray(4 * rows).save("depth.png")
    scenes = f"scenes: [{{camera: {camera}, seconds: {seconds}}}]"
    Path("r.yaml").write_text(f"size: 128x64\nfps: 6\n{scenes}\n{extra_yaml}")
    result = kgen("animate r.yaml --parallax -m sdxl --image places.png --depth depth.png -o f/")
    return read_png_frames("f").astype(int), result.err


@pytest.mark.parametrize("camera", ["right", "down", "zoom-out", "clockwise", "{yaw: 100}"])
def test_parallax_has_no_visible_border(kgen, camera):
    """Check strict monotonicity, since border padding would repeat the edge column or row."""
    frames, _ = render_parallax(kgen, camera)
    assert np.diff(frames[:, :, ::3, 0], axis=2).min() > 0
    assert np.diff(frames[:, ::3, :, 1], axis=1).min() > 0
    assert np.abs(frames[-1] - frames[0]).mean() > 3


def test_only_out_of_bounds_motion_is_scaled_down(kgen):
    frames, stderr = render_parallax(kgen, "zoom-in")
    assert np.abs(frames[0] - Image.open("places.png")).max() <= 1 and "as far" not in stderr
    Path("f").rename("g")
    assert "as far as asked" in render_parallax(kgen, "right")[1]


@pytest.mark.parametrize("camera", ["right", "spiral", "orbit-left"])
def test_looping_parallax_returns_to_first_frame(kgen, camera):
    frames, _ = render_parallax(kgen, camera, 4, "loop: true")
    frame_differences = np.abs(frames - np.roll(frames, -1, 0)).mean((1, 2, 3))
    assert 0 < frame_differences[-1] <= 1.5 * np.median(frame_differences)


def test_long_zoom_stays_centered(kgen):
    frames, _ = render_parallax(kgen, "{z: 10}")
    assert np.abs(frames[-1, 32, 64] - frames[0, 32, 64]).max() <= 4


def test_thin_object_stays_intact_and_disoccludes_background():
    disparity, pixels = create_flat_disparity(disparity=0.25), torch.zeros(1, 3, 101, 101)
    # The object's color extends one pixel beyond its disparity edge.
    disparity[..., 10:90, 40:42], pixels[..., 10:90, 39:43] = 1, 1
    transform = compute_camera_transform(Velocity(x=-12 / compute_focal_length(Size(101, 101))), 1)
    rendered = render_layers(
        build_depth_layers(pixels, sharpen_disparity(disparity)), transform, Box(0, 20, 101, 80)
    )[0, 0]
    assert rendered[:, 52:54].min() > 0.95
    assert rendered[:, :50].abs().max() < 0.02 and rendered[:, 56:].abs().max() < 0.02


@pytest.mark.parametrize(
    ("recipe_keys", "expected_size"),
    [("", (91, 60)), ("aspect: 1", (60, 60)), ("aspect: 3", (90, 30)), ("size: 32x48", (32, 48))],
)
def test_parallax_has_the_photographs_size_by_default(kgen, recipe_keys, expected_size):
    Image.new("RGB", (91, 60)).save("a.png")
    Path("r.yaml").write_text(
        f"depth: flat\nscenes: [{{image: a.png, seconds: 0.1}}]\n{recipe_keys}"
    )
    assert kgen("animate r.yaml --parallax").out == "r-parallax.mp4\n"
    assert read_video_frames("r-parallax.mp4").shape[2:0:-1] == expected_size


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [("", "needs a photograph"), ("--preview", "choose one"), ("--resume", "cannot be resumed")],
)
def test_invalid_parallax_is_rejected(kgen, flags, expected_message):
    Path("r.yaml").write_text("scenes: [{prompt: hills}]")
    assert expected_message in kgen(f"animate r.yaml --parallax {flags}", code=2).err
