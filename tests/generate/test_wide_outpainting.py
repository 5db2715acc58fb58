"""Tests outpainting far past the source."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.quality.consistency import generate_image
from benchmarks.quality.wide_outpainting import STEPS, has_added_sun, outpaint_to_panorama
from kgen.core.types import Size
from kgen.generate.crop_regions import Box
from kgen.generate.inpaint import FEATHER_PIXELS
from kgen.generate.wide_outpainting import is_wide_extension, stretch_margins
from kgen.models.catalog import MODELS
from tests.support import get_max_pixel_difference


@given(st.lists(st.integers(0, 90), min_size=4, max_size=4))
def test_stretching_keeps_the_source_and_the_order_of_the_layout(margins):
    left, right, top, bottom = layout_margins = [min(margin, 16) for margin in margins]
    layout = torch.arange((5 + top + bottom) * (7 + left + right)).view(1, 1, 5 + top + bottom, -1)
    stretched = stretch_margins(layout, layout_margins, margins)[0, 0]
    assert stretched.shape == (5 + sum(margins[2:]), 7 + sum(margins[:2]))
    assert stretched[margins[2] :, margins[0] :][:5, :7].equal(layout[0, 0, top:, left:][:5, :7])
    assert stretched.unique().equal(layout.flatten())
    assert all((stretched.diff(dim=axis) >= 0).all() for axis in (0, 1))


@pytest.mark.parametrize(
    ("margins", "expected"),
    [((256, 0), False), ((257, 0), True), ((100, 600), True), ((600, 600), False)],
)
def test_only_a_long_extension_on_one_axis_is_wide(margins, expected):
    x, y = margins
    source_box, canvas = Box(x, y, x + 256, y + 256), Size(256 + 2 * x, 256 + 2 * y)
    assert is_wide_extension(source_box, canvas, MODELS["mini"]) == expected


@pytest.mark.parametrize(
    ("model", "flags", "size", "offset"),
    [
        ("sdxl_inpaint", "--left 151 --down 5", (226, 66), (151, 0)),
        ("klein", "--up 70 --down 1", (75, 132), (0, 70)),
    ],
)
def test_the_source_keeps_its_position_and_bytes(kgen, request, photo, model, flags, size, offset):
    (photo := photo.resize((75, 61))).save("a.png")
    image = kgen(f"outpaint a.png a --steps 1 {flags} -m", request.getfixturevalue(model)).image
    assert image.size == size
    source_region = np.asarray(image)[offset[1] :, offset[0] :][:61, :75]
    interior = slice(FEATHER_PIXELS, -FEATHER_PIXELS), slice(FEATHER_PIXELS, None)
    assert get_max_pixel_difference(source_region[interior], np.asarray(photo)[interior]) == 0


def test_a_panorama_keeps_its_single_sun(home):
    """Sliding windows add three suns to this image."""
    prompt, seed = "desert dunes at sunset, with the sun", 1005
    source = generate_image(home, prompt=prompt, seed=seed, steps=STEPS)
    assert has_added_sun(np.tile(source, (1, 5, 1)))
    assert not has_added_sun(outpaint_to_panorama(home, prompt, seed, source))
