"""The main job on the default models at full size, with random weights. `make test-full-size`."""

import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

from benchmarks.checkpoints.random_depth_models import write_midas
from benchmarks.checkpoints.random_models import write_sdxl
from kgen.models.catalog import DEPTH_MODELS, MODELS
from tests.support import SHARED_DIRECTORY, run_kgen_process, write_rows
from tests.video_models import read_frame_directory

pytestmark = pytest.mark.full_size

SIDE, FRAME_COUNT = (640, 12) if torch.cuda.is_available() else (128, 2)
SCENE = {"prompt": "a cup of coffee", "camera": "zoom-in", "seconds": FRAME_COUNT / 24}
RECIPE = {"image": "photo.png", "size": f"{SIDE}x{SIDE}", "seed": 1, "scenes": [SCENE]}
TIMEOUT_SECONDS = 3600


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    """A hub cache that holds `sdxl` and `midas`, so that the commands name no model."""
    root = tmp_path_factory.mktemp("hub")
    for source, write_model, config_name in (
        (MODELS["sdxl"].source, lambda path: write_sdxl(path, full_size=True), "sdxl-base"),
        (DEPTH_MODELS["midas"], write_midas, "dpt-swinv2-tiny-256"),
    ):
        repository = "models--" + source.location.replace("/", "--")
        directory = write_model(root / repository / "snapshots" / source.revision)
        if (published := SHARED_DIRECTORY / "configs" / config_name).exists():
            for path in published.rglob("*.*"):
                shutil.copyfile(path, directory / path.relative_to(published))
    yield root
    shutil.rmtree(root)


@pytest.fixture
def run_kgen(hub_cache):
    Image.fromarray(data.coffee()).save("photo.png")
    Path("scenes.yaml").write_text(json.dumps(RECIPE))
    environment = os.environ | {"HF_HUB_CACHE": str(hub_cache)}

    def run(*arguments):
        finished = run_kgen_process(*arguments, env=environment, text=True, timeout=TIMEOUT_SECONDS)
        print(finished.stderr, file=sys.stderr)
        assert finished.returncode == 0
        return finished.stdout

    return run


def check_scene(run_kgen, directory):
    frames = read_frame_directory(directory).astype(int)
    assert frames.shape == (FRAME_COUNT, SIDE, SIDE, 3)
    photo = np.asarray(Image.open("photo.png").crop((100, 0, 500, 400)).resize((SIDE, SIDE)))
    assert np.abs(frames[0] - photo).mean() < 3
    assert all(np.abs(change).mean() > 1 for change in np.diff(frames, axis=0))
    assert all(frame.std() > 5 for frame in frames)
    record = json.loads(run_kgen("info", "--json", directory))
    assert (record["model"], record["depth"]) == ("sdxl", "midas")
    cache_rows = map(json.loads, run_kgen("cache", "info", "--json").splitlines())
    assert next(row["files"] for row in cache_rows if row["kind"] == "scenes") > 0


def test_a_photograph_is_animated(run_kgen):
    run_kgen("animate", "scenes.yaml", "-o", "frames/")
    check_scene(run_kgen, "frames")


@pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")
def test_a_photograph_is_animated_on_ray(run_kgen):
    write_rows({"recipe": "scenes.yaml", "output": "frames/"})
    run_kgen("batch", "rows.jsonl", "--ray", "local")
    check_scene(run_kgen, "frames")
