"""Removing metadata from each image format that kgen reads."""

from pathlib import Path

import pytest
from PIL import Image
from skimage import data

from kgen.curate.metadata import read_without_metadata
from kgen.media.images import read_image
from tests.support import get_max_pixel_difference
from tests.tagged_images import build_color_profile, find_markers, save_tagged_image

IMAGE = Image.fromarray(data.coffee()).resize((48, 32))


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    ("suffix", "mode", "options"),
    [
        (".jpg", "RGB", {}),
        (".jpg", "RGB", {"progressive": True, "restart_marker_blocks": 1}),
        (".jpg", "CMYK", {}),
        (".jpeg", "RGB", {"format": "MPO", "save_all": True, "append_images": [IMAGE]}),
        (".jpeg", "RGB", {"format": "PNG"}),
        (".png", "RGBA", {}),
        (".png", "P", {"transparency": 3}),
        (".webp", "RGB", {}),
        (".webp", "RGBA", {"lossless": True}),
        (".tif", "RGB", {}),
        (".tif", "RGB", {"big_tiff": True}),
        (".heic", "RGB", {}),
        (".avif", "RGBA", {"speed": 10}),
        (".gif", "P", {"transparency": 3}),
        (".jp2", "RGB", {}),
        (".tga", "RGBA", {}),
        (".ppm", "RGB", {}),
    ],
)
def test_only_the_metadata_is_removed(suffix, mode, options, orientation):
    image = IMAGE.convert(mode)
    if mode == "RGBA":
        image.putalpha(IMAGE.getchannel("G"))
    path = Path(f"tagged{suffix}")
    save_tagged_image(image, path, orientation, icc_profile=build_color_profile(), **options)
    assert find_markers(path.read_bytes())
    stripped = path.with_stem("stripped")
    stripped.write_bytes(read_without_metadata(path))
    assert find_markers(stripped.read_bytes(), str(Path.cwd())) == set()
    assert get_max_pixel_difference(read_image(stripped), read_image(path)) == 0
    assert Image.open(stripped).format == Image.open(path).format.replace("MPO", "JPEG")
    assert read_without_metadata(stripped) == stripped.read_bytes()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".bmp", ".ppm"])
def test_a_file_without_metadata_is_unchanged(suffix):
    IMAGE.save(path := Path(f"plain{suffix}"))
    assert read_without_metadata(path) == path.read_bytes()
