"""CUDA graphs, host offload and their fallbacks, on a stand-in GPU."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import simulated_gpu
from benchmarks.simulated_gpu import GPU, simulate_gpu
from benchmarks.speed.gpu_counts import count_frame_work
from kgen.acceleration import attention, cuda_graphs
from kgen.models.loader import ModelManager
from kgen.models.weights import LazyStateDict
from kgen.recipes.runtime import RuntimeConfig
from kgen.tasks import frame_stream
from tests.model_files import create_lora_layers, write_lora
from tests.support import get_max_pixel_difference, load_model_family, modify_weights, write_rows

JOB = "txt2img fog -s 1 --steps 4 --size 32x32 --precision fp32"


@pytest.fixture
def gpu(monkeypatch):
    """A GPU that captures a call at its second occurrence, and verifies it at the third."""
    monkeypatch.setattr(cuda_graphs, "MIN_EAGER_CALLS", 2)
    monkeypatch.setattr("kgen.models.module_loader.MIN_OFFLOADED_PARAMETERS", 2000)
    monkeypatch.setattr("kgen.models.loader.empty_device_cache", lambda _: None)
    monkeypatch.setenv("KGEN_DEVICE", "cuda")
    with simulate_gpu() as gpu:
        yield gpu


@pytest.fixture
def expected_image(kgen, sdxl):
    return kgen(f"{JOB} --device cpu -m {sdxl}").image


def raise_runtime_error(*_, **__):
    raise RuntimeError("injected failure")


def test_a_simulated_graph_replays_frozen_values_and_rejects_host_access(gpu):
    values, scale = torch.ones(2).to(GPU), 2
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(2)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    output = values * scale
    with pytest.raises(RuntimeError, match="capturing"):
        values.sum().item()
    graph.capture_end()
    scale = 3
    values.fill_(5)
    graph.replay()
    assert output.tolist() == [10, 10] and gpu.synchronizations == ["tolist"]


@pytest.mark.parametrize("model", ["sdxl", "kandinsky", "klein", "z_image"])
def test_each_image_family_is_captured_and_gives_the_cpus_image(kgen, request, gpu, model):
    command = f"{JOB} -m {request.getfixturevalue(model)}"
    result = kgen(command)
    assert gpu.replay_count == 2 and "failed" not in result.err
    assert get_max_pixel_difference(result.image, kgen(f"{command} --device cpu").image) <= 1


def test_a_short_job_captures_nothing(kgen, sdxl):
    with simulate_gpu() as gpu:
        kgen(f"{JOB} --device cuda -m {sdxl}")
    assert gpu.replay_count == 0 < gpu.uploaded_bytes


@pytest.mark.parametrize("method", ["capture_begin", "capture_end", "replay", "wrong replay"])
def test_a_failed_graph_gives_the_right_image_and_one_note(
    kgen, sdxl, expected_image, gpu, monkeypatch, method
):
    def end_capture_with_error(graph):
        gpu.capturing_graph = None
        raise_runtime_error()

    name, replacement = {
        "capture_end": ("capture_end", end_capture_with_error),
        "wrong replay": ("replay", lambda _: None),
    }.get(method, (method, raise_runtime_error))
    monkeypatch.setattr(simulated_gpu._Graph, name, replacement)
    result = kgen(f"{JOB} -m {sdxl}")
    assert result.err.count("CUDA graph capture failed for UNet2DConditionModel") == 1
    assert get_max_pixel_difference(result.image, expected_image) <= 1
    assert "failed" not in kgen(f"{JOB} -m {sdxl}").err


@torch.inference_mode()
def test_a_frozen_value_is_detected_and_graphs_end_with_their_job(gpu):
    manager, notes = ModelManager(RuntimeConfig()), []
    manager.begin_job(notes.append)
    ones = torch.ones(3).to(GPU)
    for scale in range(6):
        assert manager.run_captured("frozen", lambda x, s=scale: x * s, ones)[0] == scale
    assert len(notes) == 1 and "differed" in notes[0]
    for offset in (1, 2):
        manager.begin_job(notes.append)
        for scale in range(5):
            result = manager.run_captured("offset", lambda x, o=offset: x + o, ones * scale)
            assert result[0] == scale + offset
    assert len(notes) == 1 and gpu.replay_count == 1 + 2 * 3


@pytest.mark.parametrize("component", ["unet", "vae"])
def test_values_that_are_not_finite_are_never_saved(kgen, sdxl, home, gpu, component):
    name = "conv_out.bias" if component == "unet" else "decoder.conv_out.bias"
    weights_path = next((shutil.copytree(sdxl, home / "model") / component).glob("*.safetensors"))
    modify_weights(weights_path, lambda weights: weights[name].fill_(torch.nan))
    source = "denoiser" if component == "unet" else "VAE"
    assert f"the {source} gave values that are not finite" in kgen(f"{JOB} -m model", code=1).err
    assert not list(home.glob("*.png"))


def count_weight_reads(monkeypatch):
    names, read_tensor = [], LazyStateDict.__getitem__
    monkeypatch.setattr(
        LazyStateDict,
        "__getitem__",
        lambda self, name: names.append(name) or read_tensor(self, name),
    )
    return names


@pytest.mark.parametrize("failure", [None, "pinning", "no room to pin"])
def test_host_offload_reads_no_file_at_a_step(
    kgen, sdxl, expected_image, gpu, monkeypatch, failure
):
    if failure == "pinning":
        monkeypatch.setattr(gpu, "pin_tensor", raise_runtime_error)
    elif failure:
        monkeypatch.setattr("kgen.models.module_loader.get_host_budget", lambda: 0)
    read_names = count_weight_reads(monkeypatch)
    result = kgen(f"{JOB} --offload host -m {sdxl}")
    assert get_max_pixel_difference(result.image, expected_image) <= 1
    assert len(read_names) == len(set(read_names))
    unet_bytes = sum(path.stat().st_size for path in sdxl.glob("unet/*.safetensors"))
    assert gpu.uploaded_bytes > 4 * unet_bytes and gpu.replay_count == 0
    assert result.err.count("pinned memory failed") == (failure == "pinning")


def test_layers_beyond_ram_are_read_from_disk(kgen, sdxl, expected_image, gpu, monkeypatch):
    monkeypatch.setattr("kgen.models.loader.get_host_budget", lambda: 500_000)
    read_names = count_weight_reads(monkeypatch)
    result = kgen(f"{JOB} --offload host -m {sdxl}")
    assert get_max_pixel_difference(result.image, expected_image) <= 1
    assert len(read_names) > len(set(read_names))


@pytest.mark.parametrize("flags", ["--device cpu", "", "--offload host"])
def test_a_batch_of_loras_loads_the_denoiser_once(kgen, sdxl, gpu, loaded_components, home, flags):
    paths = [
        write_lora(create_lora_layers(sdxl, seed=seed), home / f"{seed}.safetensors", "peft")
        for seed in range(2)
    ]
    row = {"prompt": "fog", "seed": 1, "steps": 2, "size": "32x32", "model": str(sdxl)}
    loras = [[], paths[:1], paths[1:], paths, []]
    write_rows(
        *(
            row | {"lora": list(map(str, files)), "output": f"{index}.png"}
            for index, files in enumerate(loras)
        )
    )
    kgen(f"batch rows.jsonl --precision fp32 {flags}")
    assert sum(name.startswith("unet") for name in loaded_components) == 1
    images = [np.asarray(Image.open(f"{index}.png")) for index in range(len(loras))]
    assert len({image.tobytes() for image in images}) == 4
    assert get_max_pixel_difference(images[0], images[-1]) == 0
    fresh_image = kgen(f"{JOB} --steps 2 {flags} -m {sdxl} --lora {paths[1]}").image
    assert get_max_pixel_difference(images[2], fresh_image) == 0


@pytest.mark.parametrize("has_ram", [True, False])
def test_an_evicted_module_waits_in_ram(sdxl, gpu, loaded_components, monkeypatch, has_ram):
    monkeypatch.setattr("kgen.models.loader.get_host_budget", lambda: 10**10 * has_ram)
    model = load_model_family(sdxl)
    manager = ModelManager(RuntimeConfig(device="cuda"))
    components = model.vae_component, model.text_encoder_components[1]
    manager.budget_bytes = sum(map(manager.get_resident_bytes, components)) - 1
    for component in components * 2:
        assert next(manager.get_module(component).parameters()).is_cuda
        assert manager.total_resident_bytes == manager.get_resident_bytes(component)
    assert len(loaded_components) == (2 if has_ram else 4)


def test_the_denoiser_is_read_while_the_prompt_is_encoded(kgen, sdxl, gpu, monkeypatch):
    read_names = count_weight_reads(monkeypatch)
    first_image = kgen(f"{JOB} -m {sdxl}").image
    assert not read_names
    monkeypatch.setattr("kgen.models.weight_prefetch.load_file", raise_runtime_error)
    kgen("cache clear")
    assert get_max_pixel_difference(kgen(f"{JOB} -m {sdxl}").image, first_image) == 0
    assert "conv_in.weight" in read_names


def test_fast_selects_cudnn_attention_and_channels_last(kgen, sdxl, gpu, monkeypatch):
    backends, modules, load_module = [], [], ModelManager._load_module
    select_kernel = attention.sdpa_kernel
    monkeypatch.setattr(
        attention,
        "sdpa_kernel",
        lambda order, **options: backends.append(order[0].name) or select_kernel(order, **options),
    )
    monkeypatch.setattr(
        ModelManager,
        "_load_module",
        lambda *arguments: modules.append(load_module(*arguments)) or modules[-1],
    )
    for flags in ("", "--fast"):
        kgen(f"{JOB} {flags} -m {sdxl}")
        weight = [module for module in modules if hasattr(module, "conv_in")][-1].conv_in.weight
        assert weight.is_contiguous(memory_format=torch.channels_last) == bool(flags)
        assert set(backends) == ({"CUDNN_ATTENTION"} if flags else set())


def test_a_steady_frame_launches_little_and_synchronizes_twice(sdxl, home, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MIN_EAGER_CALLS", 1)
    monkeypatch.setattr(frame_stream, "CHECKPOINT_INTERVAL_SECONDS", 10**6)
    counts = count_frame_work(sdxl, home / "a.mp4", frame_count=12, steady_frame_count=3)
    assert 0 < counts.operator_calls.total() <= 500
    assert counts.synchronizations <= 2 and counts.blocking_uploads == 0


def test_prefetched_weights_are_dropped_when_their_memory_is_needed(sdxl, gpu, monkeypatch):
    model, manager = load_model_family(sdxl), ModelManager(RuntimeConfig())
    read_names = count_weight_reads(monkeypatch)
    manager.prefetch_weights(model.denoiser_component, beside=[])
    assert manager._prefetcher.pending_bytes
    vae_bytes = manager.get_resident_bytes(model.vae_component)
    manager.get_module(model.vae_component, manager.budget_bytes - vae_bytes)
    assert not manager._prefetcher.pending_bytes and not read_names
