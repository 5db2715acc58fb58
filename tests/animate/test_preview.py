"""Tests that `--preview` follows the path of the full render."""

import math

import numpy as np
import pytest
from PIL import Image

from tests.animate.test_animate_command import read_png_frames
from tests.animate.test_timing import write_recipe
from tests.support import get_max_pixel_difference, get_mean_pixel_difference


@pytest.fixture
def coordinate_keys(home):
    """Return the keys of a recipe on an image whose red is 2x and whose green is 4y."""
    rows, columns = np.indices((64, 128), np.uint8)
    Image.fromarray(np.dstack([2 * columns, 4 * rows, 0 * rows])).save("coordinates.png")
    return {"image": "coordinates.png", "depth": "flat", "size": "128x64", "fps": 6}


def test_preview_matches_the_render_across_prompt_changes(kgen, coordinate_keys):
    scenes = [
        {"prompt": "hills", "camera": "right", "seconds": 1},
        {"prompt": "dunes", "camera": "spiral", "seconds": 1},
    ]
    write_recipe(*scenes, strength=0, steps=1, fov=70, **coordinate_keys)
    assert "as far" not in kgen("animate r.yaml --preview -o preview/").err
    kgen("animate r.yaml -o render/")
    preview, render = (read_png_frames(name)[:, 24:40, 48:80] for name in ("preview", "render"))
    assert get_max_pixel_difference(preview, render) <= 2
    assert get_mean_pixel_difference(preview[0], preview[-1]) > 10


@pytest.mark.parametrize("flag", ["--preview", "--parallax"])
@pytest.mark.parametrize("fov", [30, 90])
def test_fov_sets_the_focal_length(kgen, coordinate_keys, flag, fov):
    write_recipe({"camera": {"yaw": 6}, "seconds": 7 / 6}, fov=fov, **coordinate_keys)
    kgen(f"animate r.yaml {flag} -o f/")
    first_row, *_, last_row = read_png_frames("f")[:, 32, :, 0] / 2
    source_column = last_row[np.abs(last_row - 63.5).argmin()]
    shift = np.interp(source_column, first_row, range(128)) - np.abs(last_row - 63.5).argmin()
    zoom = 64 / (first_row[96] - first_row[32])
    expected_shift = 64 / math.tan(math.radians(fov / 2)) * math.tan(math.radians(6))
    assert shift / zoom == pytest.approx(expected_shift, abs=1)


def test_preview_arrives_at_the_anchor_and_end_image(kgen, coordinate_keys):
    Image.open("coordinates.png").rotate(180).save("rotated.png")
    scenes = [
        {"camera": "right", "seconds": 3},
        {"image": "rotated.png", "anchor": True, "end_image": "coordinates.png", "camera": "right"},
    ]
    write_recipe(*scenes, **coordinate_keys)
    kgen("animate r.yaml --preview -m sdxl -o f/")
    frames = read_png_frames("f")
    assert np.array_equal(frames[[18, -1]], [*map(Image.open, ["rotated.png", "coordinates.png"])])
    steps = [get_mean_pixel_difference(*frames[index : index + 2]) for index in (17, 18)]
    assert steps[0] == pytest.approx(steps[1], rel=0.2)
