"""`kgen depth`, and reading its maps back in `--control` and `animate`."""
# ruff: noqa: F811

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from benchmarks.checkpoints.random_selection_models import write_depth_anything
from benchmarks.simulated_gpu import simulate_gpu
from tests.support import get_max_pixel_difference, get_mean_pixel_difference, write_rows
from tests.tasks.test_controls import control_images  # noqa: F401
from tests.video_helpers import (
    create_pan_frames,
    read_frame_directory,
    read_frames,
    write_frame_directory,
)

CONTROLLED_JOB = "txt2img fog -m mini -s 1 --steps 1 --size 128x64 --control depth --control-image"


def save_narrow_range_map():
    """Save depth.png's levels in 0.3% of the 16-bit range, where 8 bits would be constant."""
    Image.fromarray(np.asarray(Image.open("depth.png")) // 330 + 2450).save("narrow.png")


@pytest.fixture
def depth_map(kgen, photo):
    return kgen("depth photo.png -m mini -o depth.png").image


@torch.inference_mode()
def test_depth_anything_matches_transformers(kgen, photo, tmp_path):
    directory = write_depth_anything(tmp_path / "depth-anything")
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    model = transformers.DepthAnythingForDepthEstimation.from_pretrained(directory)
    estimate = model(**processor(photo, return_tensors="pt")).predicted_depth
    assert estimate.shape == (1, 70, 140)
    estimate = torch.nn.functional.interpolate(estimate[None], (64, 128), mode="bilinear")[0, 0]
    with simulate_gpu():
        levels = np.asarray(kgen(f"depth photo.png -m {directory} --device cuda").image)
    is_unclipped = (levels > 0) & (levels < 65_535)
    assert is_unclipped.mean() > 0.9 and len(np.unique(levels)) > 1000
    assert np.corrcoef(levels[is_unclipped], estimate.numpy()[is_unclipped])[0, 1] > 0.999


def test_control_reads_a_map_as_the_estimate_of_its_image(kgen, depth_map, control_images):
    kgen("depth photo.png -m mini -o depth.jpg")
    kgen("depth photo.png -m mini -o depth.webp")
    save_narrow_range_map()
    kgen(CONTROLLED_JOB, "photo.png")
    expected = control_images[-1]
    for name, tolerance in {
        "depth.png": 0.6,
        "narrow.png": 2,
        "depth.jpg": 9,
        "depth.webp": 12,
    }.items():
        kgen(CONTROLLED_JOB, name)
        assert np.abs(control_images[-1] - expected).max() < tolerance, name


def test_animate_reads_a_map_at_16_bits(kgen, depth_map):
    save_narrow_range_map()
    Path("move.yaml").write_text("scenes: [{prompt: fog, seconds: 0.75, camera: {x: 1}}]")

    def render_last_frame(depth):
        command = "animate move.yaml -m mini --image photo.png --size 128x64 --fps 4 --preview"
        kgen(f"{command} --depth {depth} -o {depth}-frames/")
        return read_frame_directory(f"{depth}-frames")[-1]

    expected, flat = render_last_frame("mini"), render_last_frame("flat")
    assert get_max_pixel_difference(render_last_frame("depth.png"), expected) <= 1
    error = get_mean_pixel_difference(render_last_frame("narrow.png"), expected)
    assert error < 0.1 * get_mean_pixel_difference(flat, expected)


def test_a_video_has_the_map_of_each_frame(kgen):
    write_frame_directory(create_pan_frames(2))
    expected = np.stack([kgen(f"depth 'frames/shot {n}.png' -m mini").image for n in (1, 2)])
    kgen("depth frames -m mini -o maps/")
    assert get_max_pixel_difference(read_frame_directory("maps"), expected) == 0
    kgen("depth frames -m mini -o maps.mp4 --sheet sheet.png")
    assert get_mean_pixel_difference(read_frames("maps.mp4")[..., 1], expected // 257) < 3


def test_a_diffusion_model_selects_its_depth_model(kgen, photo, sdxl):
    write_rows({"task": "depth", "image": "photo.png"})
    for model, expected in (
        (sdxl, "midas"),
        ("sd15", "midas"),
        ("Depth_Anything", "depth-anything"),
    ):
        assert kgen("batch rows.jsonl --dry-run --json -m", model).records[0]["model"] == expected
