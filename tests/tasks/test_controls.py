"""`--control` on every task, with mini's ControlNet."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.families.controlnet import ControlNet
from kgen.recipes.controls import CONTROL_KINDS, Control, parse_control
from tests.support import get_max_pixel_difference, interrupt_at_frame, write_rows

SMALL_JOB_FLAGS = "-m mini -s 1 --steps 3 --force"


@pytest.fixture
def diagonal_depth_image():
    """A depth map with the sky in its upper right half."""
    y, x = np.mgrid[:128, :128]
    image = Image.fromarray(np.clip(2 * (y - x) + 40 * (y > x), 0, 255).astype("uint8"))
    image.save("slope.png")
    return image


@pytest.fixture
def control_images(monkeypatch):
    """Record the control image of each ControlNet forward pass, in [0, 255]."""
    recorded_images, compute_residuals = [], ControlNet.compute_residuals

    def record_control_image(self, module, latents, timestep, control_image, **model_kwargs):
        recorded_images.append(255 * control_image[0, 0].numpy())
        return compute_residuals(self, module, latents, timestep, control_image, **model_kwargs)

    monkeypatch.setattr(ControlNet, "compute_residuals", record_control_image)
    return recorded_images


@given(
    st.sampled_from(["", *CONTROL_KINDS]),
    st.sampled_from(["./depth", "/a b/c=d", "me/net", "C:/net"]),
    st.integers(0, 20),
)
def test_control_round_trips_through_str(kind, file, tenths):
    assert parse_control(str(control := Control(kind, file, tenths / 10))) == control


def test_terrain_follows_the_depth_image(kgen, diagonal_depth_image):
    ImageOps.mirror(diagonal_depth_image).save("mirrored.png")
    command = (
        f"txt2img 'hills at noon' {SMALL_JOB_FLAGS} --steps 6 --size 128x128 --control depth-mini"
    )
    for name, depth_image in (
        ("slope.png", diagonal_depth_image),
        ("mirrored.png", ImageOps.mirror(diagonal_depth_image)),
    ):
        generated = np.asarray(kgen(command, "--control-image", name).image)
        assert (
            (generated[..., 2] < generated[..., 1]) == (np.asarray(depth_image) > 0)
        ).mean() > 0.85


def test_txt2img_takes_its_aspect_ratio_from_the_control_image(kgen, photo):
    (job,) = kgen("txt2img a --control edges --control-image photo.png --dry-run --json").records
    assert job["size"] == "1408x704"


def test_study_can_disable_the_control(kgen, photo):
    command = "compare a -m mini --control-image photo.png --vary control=none,depth:0.5-1[2]"
    results = kgen(f"{command} -o study/ --dry-run --json").records
    assert [result.get("control") for result in results] == [None, ["depth:0.5"], ["depth:1"]]


def test_zero_weight_disables_control_and_control_image_is_padded(kgen, photo, control_images):
    command = f"img2img photo.png hills {SMALL_JOB_FLAGS} --size 50x30"
    uncontrolled = kgen(command).image
    assert (
        get_max_pixel_difference(kgen(f"{command} --control depth:0").image, uncontrolled) == 0
        and not control_images
    )
    assert get_max_pixel_difference(kgen(f"{command} --control depth").image, uncontrolled) > 5
    assert control_images[0].shape == (32, 56)


def test_each_crop_region_gets_its_crop_of_the_control_image(kgen, photo, control_images):
    # The gradient is 0 on the left.
    Image.linear_gradient("L").rotate(90).resize((1024, 256)).save("ramp.png")
    photo.resize((1024, 256)).save("wide.png")
    mask = Image.new("L", (1024, 256))
    mask.paste(255, (960, 100, 1000, 140))
    mask.save("mask.png")
    flags = (
        f"hills {SMALL_JOB_FLAGS} --steps 1 --guidance 1 --control depth-mini --control-image "
        "ramp.png"
    )
    kgen(f"inpaint wide.png {flags} --mask mask.png")
    assert control_images and all(image.min() > 180 for image in control_images)
    control_images.clear()
    photo.resize((896, 256)).save("wide.png")
    kgen(f"outpaint wide.png {flags} --left 128")
    assert control_images and all(image.max() < 80 for image in control_images)


def test_video_derives_control_from_each_frame_and_resumes(
    kgen, diagonal_depth_image, control_images, monkeypatch, without_cache
):
    Path("film.yaml").write_text(
        "control: depth=depth-mini\ncontrol_image: slope.png\n"
        "scenes: [{prompt: hills, camera: {x: 0.3}, seconds: 1}]"
    )
    command = "animate film.yaml -m mini -s 1 --size 64x64 --steps 3 --fps 4 -o"
    kgen(command, "whole/")
    assert (
        get_max_pixel_difference(
            control_images[0], diagonal_depth_image.resize((64, 64), Image.Resampling.LANCZOS)
        )
        <= 1
    )
    # The supplied image, and one per frame.
    assert len({image.tobytes() for image in control_images}) == 5
    interrupt_at_frame(monkeypatch, 2)
    kgen(command, "parts/", code=130)
    assert "control" in kgen(command, "parts/", "--resume", "--control", "depth:0.5", code=2).err
    kgen(command, "parts/", "--resume")
    assert (
        get_max_pixel_difference(*(Image.open(f"{n}/frame_000003.png") for n in ("whole", "parts")))
        == 0
    )

    control_images.clear()
    kgen(f"vid2vid whole snow {SMALL_JOB_FLAGS} --control depth -o restyled/")
    assert len({image.tobytes() for image in control_images}) == 4


def test_metadata_replays_in_a_worker_and_batch_detects_a_new_control_image(
    kgen, diagonal_depth_image, in_process_worker
):
    Path("private").mkdir()
    Path("private/net").symlink_to(BUILT_IN_DIRECTORY / "control")
    diagonal_depth_image.save("private/map.png")
    flags = "--size 32x32 --control depth=private/net:0.8 --control-image private/map.png"
    original_image = kgen(
        f"txt2img hills {SMALL_JOB_FLAGS} {flags} --keep-warm 0 -o private/a.png"
    ).image
    assert b"private" not in Path("private/a.png").read_bytes()
    (row,) = kgen("info private/a.png --json").records
    write_rows(row)
    assert get_max_pixel_difference(kgen("batch rows.jsonl").image, original_image) == 0

    write_rows({key: row[key] for key in row.keys() - {"sources"}} | {"output": "b.png"})
    kgen("batch rows.jsonl")
    ImageOps.flip(diagonal_depth_image).save("private/map.png")
    assert get_max_pixel_difference(kgen("batch rows.jsonl --update").image, original_image) > 10


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("txt2img a --control depth", "--control-image"),
        ("txt2img a --control-image photo.png", "needs a control"),
        ("txt2img a --control depth --control-image none.png", "none.png"),
        ("txt2img a --control depth --control-image a --control-image b", "one for each"),
        ("outpaint photo.png a --left 8 --control edges", "--control-image"),
        ("img2img photo.png a --control depth-sd15", "give the image"),
        ("img2img photo.png a --control depht", "is no ControlNet"),
        ("txt2img a --control photo.png", "goes after --control-image"),
        ("img2img photo.png a --control pose", "no default ControlNet"),
        ("img2img photo.png a --control depth:80", "from 0 to 2"),
        ("img2img photo.png a --control edges -m mini", "or use depth"),
        ("img2img photo.png a --control depth -m z-image", "--control is for"),
        ("refine photo.png a --control depth", "no default ControlNet"),
    ],
)
def test_invalid_controls_are_rejected_during_planning(kgen, photo, command, message):
    assert message in kgen(command, "--dry-run", code=2).err
