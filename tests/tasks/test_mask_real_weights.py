"""`kgen mask` on the trained weights of DETR and SAM 2.1."""

import numpy as np
import pytest
from PIL import Image
from skimage import data

from tests.conftest import _download_model


@pytest.fixture(scope="session")
def model_flags():
    return f"--detector {_download_model('detr')} --segmenter {_download_model('sam2')}"


def test_the_motorcycle_is_selected(kgen, model_flags):
    # A wide canvas limits the detector's input size, and so the test's time.
    image = Image.new("RGB", (1800, 500), "gray")
    image.paste(Image.fromarray(data.stereo_motorcycle()[0]))
    image.save("garage.png")
    mask = kgen(f"mask garage.png 'the motorcycles' {model_flags}").image
    seat, tank, engine, front_tire = (240, 200), (400, 200), (380, 330), (672, 400)
    floor, shelf, bench = (400, 450), (650, 100), (200, 140)
    assert all(map(mask.getpixel, (seat, tank, engine, front_tire)))
    assert not any(map(mask.getpixel, (floor, shelf, bench)))
    assert np.abs(np.subtract(mask.getbbox(), (92, 75, 686, 453))).max() < 15

    # DETR's config names a hat, but its training data has none.
    error = kgen(f"mask garage.png hat {model_flags}", code=2).err
    assert "has no label 'hat'" in error and "handbag, horse" in error
