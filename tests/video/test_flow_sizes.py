"""Optical flow at sizes that the pyramid's levels do not divide."""

import numpy as np
import pytest
from skimage import data

from kgen.video.optical_flow import BidirectionalFlow


@pytest.mark.parametrize(("width", "height"), [(100, 70), (384, 216)])
def test_regularized_flow_recovers_a_pan(width, height):
    frames = (data.coffee()[100 : 100 + height, left : left + width] for left in (100, 102))
    flow = BidirectionalFlow(*frames, max_pixels=width * height).regularize_flow()
    assert np.abs(flow - (2, 0)).mean() < 0.1
