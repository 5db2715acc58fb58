"""Tests of the work that a process does, and skips, before its first model is loaded."""

import math
import threading
from dataclasses import replace

from kgen.models.checkpoints.checkpoint import download_model, find_model
from kgen.runtime import cold_start
from kgen.runtime.downloads import DownloadedModels


def get_downloads(directory):
    return DownloadedModels({"model": download_model(find_model(str(directory)))}, {}, None, {})


def test_weight_files_are_listed_once_with_text_encoders_last(sdxl, home):
    (home / "depth.pt").touch()
    downloads = get_downloads(sdxl)
    downloads.checkpoints["refiner"] = downloads.checkpoints["model"]
    files = cold_start.list_weight_files(
        replace(downloads, auxiliary_paths={"depth": home / "depth.pt"})
    )
    assert sorted(files) == sorted([*sdxl.glob("*/*.safetensors"), home / "depth.pt"])
    assert [file.parent.name for file in files[-2:]] == ["text_encoder", "text_encoder_2"]


def test_prefetch_ends_at_its_limit_or_when_stopped(sdxl, monkeypatch):
    monkeypatch.setattr(cold_start, "PREFETCH_CHUNK_BYTES", 1000)
    downloads, stop = get_downloads(sdxl), threading.Event()
    total_bytes = sum(file.stat().st_size for file in sdxl.glob("*/*.safetensors"))
    assert cold_start.prefetch_weights(downloads, math.inf, stop) == total_bytes
    assert cold_start.prefetch_weights(downloads, 2500, stop) == 3000
    stop.set()
    assert cold_start.prefetch_weights(downloads, math.inf, stop) == 0
