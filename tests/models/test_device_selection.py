"""Tests device and precision selection with mocked GPUs."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from kgen.errors import InputError, KgenError
from kgen.models import devices
from kgen.models.checkpoints.checkpoint import download_model, find_model
from kgen.models.devices import (
    HEADROOM_BYTES,
    get_device_fallback_warning,
    get_memory_budget,
    select_device,
)
from kgen.models.families.factory import create_model_family
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig
from tests.mock_devices import mock_cuda_devices, mock_mps_device

JOB = "txt2img fog -m mini --steps 1 --size 32x32"


@pytest.fixture(autouse=True)
def mock_no_gpu(monkeypatch):
    mock_cuda_devices(monkeypatch)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)


def test_old_driver_warns_and_falls_back_to_cpu(kgen, monkeypatch):
    def raise_driver_error():
        raise RuntimeError("The NVIDIA driver is too old. Please update it")

    mock_cuda_devices(monkeypatch, (8, 6))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raise_driver_error)
    assert "using cpu, as a GPU was skipped: The NVIDIA driver is too old;" in kgen(JOB).err
    assert "driver is too old" in kgen(f"{JOB} --device cuda", code=2).err


@pytest.mark.parametrize(
    ("capabilities", "device", "is_skipped"),
    [
        ([(8, 9)], "cuda", False),
        ([(13, 0)], "cuda", False),
        ([(6, 1)], "cpu", True),
        ([(7, 0), (7, 5)], "cuda:1", True),
    ],
)
def test_gpu_without_kernels_is_skipped(monkeypatch, capabilities, device, is_skipped):
    mock_cuda_devices(monkeypatch, *capabilities)
    selected_device = select_device("auto")
    assert (
        str(selected_device),
        "has no code" in str(get_device_fallback_warning(selected_device, False)),
    ) == (device, is_skipped)
    with pytest.raises(InputError, match="no device cuda:2"):
        select_device("cuda:2")


def test_cpu_only_torch_warns_when_gpu_is_present(kgen, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    assert "built without CUDA" in kgen(JOB).err
    assert kgen(f"{JOB} --device cpu").err == ""


def test_only_large_model_warns_of_cpu_fallback(kgen, monkeypatch):
    assert kgen(JOB).err == ""
    monkeypatch.setattr("kgen.models.components.LARGE_MODEL_BYTES", 0)
    assert "using the CPU" in kgen(JOB).err
    assert kgen(f"{JOB} --device cpu").err == ""


def test_busy_gpu_raises_one_line_error(monkeypatch):
    def raise_busy_error(_):
        raise torch.AcceleratorError("CUDA error: device(s) is/are busy\nSearch for...")

    mock_cuda_devices(monkeypatch, (8, 6))
    monkeypatch.setattr(torch.cuda, "mem_get_info", raise_busy_error)
    with pytest.raises(KgenError, match=r"cuda is full or busy \(CUDA error: .* busy\);"):
        ModelManager(RuntimeConfig())


def test_mps_budget_uses_recommended_memory_or_limit(monkeypatch):
    mock_mps_device(monkeypatch, 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5 * 10**9))
    mps, used_bytes = torch.device("mps"), psutil.Process().memory_info().rss
    assert get_memory_budget(mps, None).budget_bytes == 2**35 // 3 - HEADROOM_BYTES
    assert get_memory_budget(mps, 14 * 10**9).budget_bytes == pytest.approx(
        13.4e9 - used_bytes, abs=5e7
    )
    empty_cache_calls = []
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: empty_cache_calls.append(1))
    ModelManager(RuntimeConfig()).unload_all()
    assert empty_cache_calls


@pytest.mark.parametrize(("limit", "hint"), [(4, "raise --max-memory"), (20, "free some memory")])
def test_memory_hint_names_binding_limit(monkeypatch, limit, hint):
    mock_cuda_devices(monkeypatch, (8, 6), free_gib=8)
    assert get_memory_budget(torch.device("cuda"), limit * 10**9).hint == hint


@pytest.mark.parametrize(
    ("hardware", "precision", "model", "expected"),
    [
        (None, "auto", "sdxl", "float32 float32"),
        ((8, 6), "auto", "sdxl", "float16 bfloat16"),
        ((7, 5), "auto", "sdxl", "float16 float32"),
        ((7, 5), "auto", "fp16_vae", "float16 float16"),
        ((7, 5), "auto", "sd15", "float16 float16"),
        ((8, 6), "auto", "kandinsky", "float16 float32"),
        ((8, 6), "fp16", "sdxl", "float16 bfloat16"),
        ((8, 6), "bf16", "sdxl", "bfloat16 bfloat16"),
        ((8, 6), "fp32", "sdxl", "float32 float32"),
        ("mac", "auto", "sdxl", "float16 bfloat16"),
    ],
)
def test_precision_by_component(
    request, stable_diffusion_factory, monkeypatch, hardware, precision, model, expected
):
    if model == "fp16_vae":
        directory = shutil.copytree(request.getfixturevalue("sdxl"), Path("fp16_vae"))
        config = directory / "vae/config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"force_upcast": False}))
    else:
        directory = (
            stable_diffusion_factory(model) if model == "sd15" else request.getfixturevalue(model)
        )
    model_family = create_model_family(
        download_model(find_model(str(directory))), ModelManager(RuntimeConfig())
    )
    if hardware == "mac":
        mock_mps_device(monkeypatch, 16)
    elif hardware:
        mock_cuda_devices(monkeypatch, hardware)
    model_manager = ModelManager(RuntimeConfig(precision=precision))
    model_dtype, vae_dtype = (getattr(torch, name) for name in expected.split())
    components = (
        model_family.denoiser_component,
        model_family.text_encoder_components[0],
        model_family.vae_component,
    )
    assert list(map(model_manager.get_dtype, components)) == [model_dtype, model_dtype, vae_dtype]
