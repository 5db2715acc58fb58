"""Tests img2img, inpaint and outpaint."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from kgen.acceleration.deep_cache import CachedUNetRunner
from kgen.core.types import Size
from kgen.generate.crop_regions import Box, get_inpaint_window, iter_outpaint_windows
from kgen.generate.inpaint import FEATHER_PIXELS
from kgen.models.catalog import PIPELINES
from tests.support import get_max_pixel_difference

FLAGS = "'a lake' -m mini -s 1 --steps 3"


def save_mask(size, box, name="mask.png"):
    mask = Image.new("L", size)
    mask.paste(255, box)
    mask.save(name)


@pytest.fixture
def forward_shapes(monkeypatch):
    """Record the shape of the latents at each U-Net forward pass."""
    shapes, original_call = [], CachedUNetRunner.__call__
    monkeypatch.setattr(
        CachedUNetRunner,
        "__call__",
        lambda self, unet, x, *args, **kwargs: (
            shapes.append(x.shape) or original_call(self, unet, x, *args, **kwargs)
        ),
    )
    return shapes


@pytest.mark.parametrize("model", ["sdxl", "kandinsky"])
@pytest.mark.parametrize(
    ("command", "size"),
    [
        ("txt2img --size 67x41", (67, 41)),
        ("img2img odd.png", (43, 61)),
        ("refine odd.png --scale 2", (86, 122)),
        ("inpaint odd.png --mask mask.png", (43, 61)),
        ("outpaint odd.png --left 3 --down 10", (46, 71)),
        ("outpaint odd.png --size 50x70", (50, 70)),
        ("outpaint odd.png --aspect 1:1", (61, 61)),
        ("outpaint odd.png --zoom-out 1.2", (52, 73)),
    ],
)
def test_every_task_gives_the_exact_size(kgen, request, photo, model, command, size, monkeypatch):
    photo.resize((43, 61)).save("odd.png")
    save_mask((43, 61), (5, 5, 20, 20))
    monkeypatch.setitem(
        PIPELINES, "Kandinsky3", replace(PIPELINES["Kandinsky3"], base_resolution=64)
    )
    assert (
        kgen(f"{command} 'a lake' --steps 1 -m", request.getfixturevalue(model)).image.size == size
    )


def test_zero_strength_is_noop_and_nonzero_runs_a_step(kgen, photo, forward_shapes):
    assert get_max_pixel_difference(kgen("img2img photo.png a --strength 0").image, photo) == 0
    assert forward_shapes == []
    kgen(f"img2img photo.png {FLAGS} --strength 0.01")
    assert len(forward_shapes) == 1


@pytest.mark.parametrize("invert", [False, True])
def test_pixels_beyond_the_feather_keep_their_bytes(kgen, photo, invert):
    photo = photo.resize((256, 256))
    photo.save("photo.png")
    save_mask(photo.size, (100, 0, 256, 256) if invert else (0, 0, 100, 256))
    result = kgen(
        f"inpaint photo.png {FLAGS} --mask mask.png" + (" --invert-mask" if invert else "")
    ).image
    changed = (np.asarray(result) != np.asarray(photo)).any(-1)
    assert changed[:, :100].mean() > 0.99 and not changed[:, 100 + FEATHER_PIXELS :].any()


def test_thin_mask_stroke_survives_downscaling(kgen):
    source, mask = Image.new("RGB", (3000, 2000), "gray"), Image.new("1", (3000, 2000))
    for image, fill_color in ((source, "#f0f"), (mask, 1)):
        ImageDraw.Draw(image).line((100, 100, 2900, 1900), fill_color)
    source.save("scratched.bmp")
    mask.save("mask.png")
    result = np.asarray(kgen(f"inpaint scratched.bmp {FLAGS} --mask mask.png").image, int)
    assert (result[np.asarray(mask)][:, 0] - result[np.asarray(mask)][:, 1]).max() < 100


def test_a_24_megapixel_photo_costs_the_same_denoising_as_a_small_one(kgen, photo, forward_shapes):
    for size in ((400, 300), (6000, 4000)):
        photo.resize(size, Image.Resampling.NEAREST).save("photo.bmp")
        save_mask(size, (200, 100, 260, 150))
        assert (
            kgen(f"inpaint photo.bmp {FLAGS} --mask mask.png -o {size[0]}.jpg").image.size == size
        )
    # Each image takes three inpainting steps and one seam step.
    assert forward_shapes == [(2, 9, 32, 32)] * 2 * (3 + 1)


def test_transparent_pixels_form_mask_and_their_color_is_ignored(kgen, photo):
    results = []
    for hidden_color in ("red", "blue"):
        transparent_image = photo.convert("RGBA")
        transparent_image.paste(
            (*Image.new("RGB", (1, 1), hidden_color).getpixel((0, 0)), 0), (30, 20, 60, 40)
        )
        transparent_image.save("erased.png")
        results.append(kgen(f"inpaint erased.png {FLAGS} --strength 0.7").image)
    assert results[0].mode == "RGB" and get_max_pixel_difference(*results) == 0


def test_alpha_is_preserved_outside_mask(kgen, photo):
    cut_out = photo.convert("RGBA")
    cut_out.paste((0, 0, 0, 0), (100, 0, 128, 64))
    cut_out.save("cut.png")
    save_mask(photo.size, (0, 0, 20, 20))
    for command in (
        "img2img cut.png",
        "inpaint cut.png --mask mask.png",
        "outpaint cut.png --down 8",
    ):
        alpha = kgen(f"{command} {FLAGS}").image.getchannel("A").crop((0, 0, 128, 64))
        assert get_max_pixel_difference(alpha, cut_out.getchannel("A")) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("inpaint photo.png", "no transparent pixels"),
        ("inpaint photo.png --mask empty.png", "empty"),
        ("inpaint photo.png --mask small.png", "32x16 but the image is 128x64"),
        ("inpaint photo.png --mask erased.png", "has transparency"),
        ("outpaint photo.png", "--zoom-out"),
        ("outpaint photo.png --aspect 2:1", "would not grow"),
        ("outpaint photo.png --size 256x32", "does not fit"),
        ("outpaint photo.png --size 256x64 --up 8", "in one way"),
        ("outpaint photo.png --right 16383", "limit"),
        ("img2img missing.png", "cannot read missing.png"),
    ],
)
def test_invalid_input_is_rejected_before_model_loading(kgen, photo, flags, message):
    save_mask(photo.size, (0, 0, 0, 0), "empty.png")
    save_mask((32, 16), (0, 0, 9, 9), "small.png")
    photo.putalpha(Image.linear_gradient("L").resize(photo.size))
    photo.save("erased.png")
    assert message in kgen(f"{flags} 'a cat' -m sdxl", code=2).err


def test_outpainting_preserves_source_position(kgen, photo):
    photo = photo.resize((256, 256))
    photo.save("photo.png")
    result = kgen(f"outpaint photo.png {FLAGS} --left 40 --up 24").image
    assert (
        get_max_pixel_difference(
            result.crop((40 + FEATHER_PIXELS, 24 + FEATHER_PIXELS, 296, 280)),
            photo.crop((FEATHER_PIXELS, FEATHER_PIXELS, 256, 256)),
        )
        == 0
    )


def test_a_refiner_can_finish_an_inpainting_model(kgen, sdxl_inpaint, refiner, photo):
    save_mask(photo.size, (0, 0, 40, 64))
    command = f"inpaint photo.png a -s 1 --steps 5 --mask mask.png -m {sdxl_inpaint}"
    assert (
        get_max_pixel_difference(kgen(command).image, kgen(f"{command} --refiner {refiner}").image)
        > 2
    )


sides, margins = st.integers(16, 300), st.sampled_from([0, 0, 1, 50, 400])


@given(sides, sides, margins, margins, margins, margins)
def test_windows_cover_canvas_and_overlap_known_pixels(width, height, left, up, right, down):
    known_mask = np.pad(np.ones((height, width), bool), ((up, down), (left, right)))
    for box in iter_outpaint_windows(
        Box(left, up, left + width, up + height), Size(*known_mask.shape[::-1]), 128
    ):
        window = known_mask[box.top : box.bottom, box.left : box.right]
        assert window.shape[::-1] == box.size and window.any() and not window.all()
        window[:] = True
    assert known_mask.all()


@given(
    st.lists(st.integers(0, 5000), min_size=3, max_size=3, unique=True).map(sorted),
    st.lists(st.integers(0, 5000), min_size=3, max_size=3, unique=True).map(sorted),
)
def test_window_contains_mask_and_is_inside_image(xs, ys):
    box = get_inpaint_window(Box(xs[0], ys[0], xs[1], ys[1]), Size(xs[2], ys[2]), 1024)
    assert 0 <= box.left <= xs[0] < xs[1] <= box.right <= xs[2]
    assert 0 <= box.top <= ys[0] < ys[1] <= box.bottom <= ys[2]
