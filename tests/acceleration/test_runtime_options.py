"""`--quantize`, `--offload` and `--compile`, on the CPU."""

import pytest
import torch

from kgen.acceleration.compilation import CompilationCache
from kgen.acceleration.fallbacks import FallbackRegistry
from kgen.acceleration.host_offload import OPTIMIZATION_NAME, offload_to_host
from kgen.acceleration.quantization import quantize_linear
from kgen.models import module_loader
from tests.support import (
    CPU,
    get_max_pixel_difference,
    get_mean_pixel_difference,
    load_model_family,
)

JOB = "txt2img fog -s 1 --steps 2 --size 32x32 -m"


@pytest.mark.parametrize(("model", "quantization"), [("klein", "int8"), ("sdxl", "fp8")])
def test_quantization_shrinks_the_denoiser_and_keeps_the_image(
    kgen, request, monkeypatch, model, quantization
):
    monkeypatch.setattr(module_loader, "supports_int8", lambda _: False)  # Selects torchao.
    directory = request.getfixturevalue(model)
    expected = kgen(JOB, directory).image
    actual = kgen(JOB, directory, "--quantize", quantization).image
    assert 0 < get_mean_pixel_difference(actual, expected) < 3

    family = load_model_family(directory, quantize=quantization)
    manager, component = family.model_manager, family.denoiser_component
    weights = [
        getattr(weight, "qdata", weight) for weight in manager.get_module(component).parameters()
    ]
    assert any(weight.itemsize == 1 for weight in weights)
    assert sum(weight.nbytes for weight in weights) == manager.get_resident_bytes(component)


def test_offload_is_forced_or_forbidden(kgen, sdxl, loaded_components, monkeypatch):
    expected = kgen(JOB, sdxl).image
    assert get_max_pixel_difference(kgen(JOB, sdxl, "--offload", "disk").image, expected) <= 1
    assert [name for name in loaded_components if "unet" in name] == ["unet", "unet*"]
    assert "needs an NVIDIA GPU" in kgen(JOB, sdxl, "--offload", "host", code=2).err
    assert "--offload" in kgen(JOB, sdxl, "--offload", "ram", code=2).err
    unet_bytes = 2 * next(sdxl.glob("unet/*.safetensors")).stat().st_size
    monkeypatch.setattr("kgen.models.loader.get_memory_budget", lambda *_: (unet_bytes * 0.8, ""))
    assert "remove --offload none" in kgen(JOB, sdxl, "--offload", "none", code=1).err


def test_a_failed_compilation_gives_the_right_image_and_one_note(kgen, sdxl, monkeypatch):
    def fail_to_compile(*_, **__):
        raise RuntimeError("no C compiler\nmore details")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail_to_compile)
    result = kgen(JOB, sdxl, "--compile")
    assert result.err.count("compilation failed for UNet2DConditionModel (no C compiler)") == 1
    assert get_max_pixel_difference(result.image, kgen(JOB, sdxl).image) == 0


def test_compiled_kernels_are_kept_between_runs(tmp_path, monkeypatch):
    loaded_artifacts = []
    monkeypatch.setattr(torch.compiler, "save_cache_artifacts", lambda: (b"kernels", None))
    monkeypatch.setattr(torch.compiler, "load_cache_artifacts", loaded_artifacts.append)
    monkeypatch.setitem(torch._dynamo.utils.counters["stats"], "unique_graphs", 1)
    for module in (torch.nn.Identity(), torch.nn.ReLU(), torch.nn.Identity()):
        cache = CompilationCache(CPU, tmp_path / "cache")
        cache.load_artifacts(module)
        cache.save_artifacts()
    assert loaded_artifacts == [b"kernels"]


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_quantized_layers_can_be_offloaded(tmp_path, quantization):
    layers = [torch.nn.Linear(32, 32).requires_grad_(False) for _ in range(2)]
    network, inputs = torch.nn.Sequential(*layers), torch.randn(3, 32)
    for layer in layers:
        quantize_linear(layer, quantization, is_compiled=False)
    expected = network(inputs)
    network.cpu()
    # A CPU has no streams, so this takes the fallback.
    fallbacks = FallbackRegistry(CPU, tmp_path / "cache")
    fallbacks.disable_optimization(OPTIMIZATION_NAME, "this GPU", RuntimeError())
    offload_to_host(network, layers, CPU, fallbacks=fallbacks, pin_weights=False)
    with torch.inference_mode():
        assert all(torch.equal(network(inputs), expected) for _ in range(2))
