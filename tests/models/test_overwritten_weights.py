"""Tests for weight files that are overwritten while a job runs."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from kgen.api import make
from kgen.errors import KgenError
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.loader import ModelManager
from kgen.tasks.events import Result
from tests.mock_devices import force_disk_offload

JOB = {"prompt": "a lake", "model": "model", "size": "32x32", "steps": 2, "seed": 1, "count": 2}


@pytest.fixture(autouse=True)
def float32_model(home):
    """Copy `mini` as float32, its compute dtype, so that loading needs no converted copy."""
    shutil.copytree(
        BUILT_IN_DIRECTORY, "model", ignore=shutil.ignore_patterns("refiner", "inpainting")
    )
    for path in list_weight_files():
        save_file({name: value.float() for name, value in load_file(path).items()}, "new")
        Path("new").replace(path)


def list_weight_files():
    return [next(Path("model", name).glob("*.safetensors")) for name in ("unet", "vae")]


def overwrite_weights(event):
    """Zero the second half of each weight file in place when `event` is a `Result`."""
    if not isinstance(event, Result):
        return
    for path in list_weight_files():
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 8 * 4)
            file.write(bytes(path.stat().st_size // 8 * 4))


def test_resident_weights_are_unaffected_by_an_overwrite():
    make(**JOB, output="before.png")
    make(**JOB, output="during.png", on_event=overwrite_weights)
    assert Path("during-2.png").read_bytes() == Path("before-2.png").read_bytes()


def test_overwriting_offloaded_weights_raises(monkeypatch):
    force_disk_offload(monkeypatch)
    with pytest.raises(KgenError, match="unet changed while"):
        make(**JOB, output="a.png", on_event=overwrite_weights)
    assert Path("a-1.png").exists() and not Path("a-2.png").exists()


def test_overwriting_memory_mapped_weights_raises(monkeypatch):
    monkeypatch.setattr("kgen.models.module_loader.MAX_MMAP_COPY_BYTES", 0)
    with pytest.raises(KgenError, match="unet changed while"):
        make(**JOB, output="a.png", on_event=overwrite_weights)


def test_overwriting_weights_before_they_load_raises(kgen, monkeypatch):
    original_read = ModelManager._load_pretrained

    def truncate_vae_and_read(self, component):
        if component.path.name == "unet":
            list_weight_files()[1].write_bytes(b"")
        return original_read(self, component)

    monkeypatch.setattr(ModelManager, "_load_pretrained", truncate_vae_and_read)
    assert "vae changed while" in kgen("txt2img lake -m model --steps 1 --size 32x32", code=1).err
