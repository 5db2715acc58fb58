"""Tests that require a real NVIDIA GPU."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel

from kgen.acceleration import cuda_graphs
from kgen.acceleration.attention import enable_fused_attention
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig
from kgen.runtime.self_test import TRIALS
from tests.acceleration.test_attention import Attention
from tests.mock_devices import force_disk_offload
from tests.reference_pipelines import PROMPT, load_reference_pipeline, run_reference_pipeline
from tests.support import get_max_pixel_difference, get_mean_pixel_difference
from tests.train.support import write_dataset
from tests.video_models import interrupt_at_step, read_frame_directory

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

JOB = f"txt2img '{PROMPT}' -s 3 --steps 10 --guidance 5 --size 128x64"


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.5), ("auto", 1), ("bf16", 4)])
@pytest.mark.parametrize(
    "command",
    [
        "txt2img 'a lake' --size 128x64",
        "img2img photo.png 'a lake'",
        "inpaint photo.png 'a lake' --mask mask.png",
        "outpaint photo.png 'a lake' --left 32",
        "img2img photo.png 'a lake' --control depth",
        "animate scenes.yaml -o frames/ --force",
        "txt2vid 'a lake' --size 64x64 --frames 3 -o frames/ --force",
    ],
)
def test_mini_gpu_output_matches_cpu(kgen, photo, command, precision, tolerance):
    Image.linear_gradient("L").resize(photo.size).save("mask.png")
    Path("scenes.yaml").write_text(
        "size: 128x128\nscenes: [{prompt: a lake, camera: orbit-left, seconds: 0.125}]"
    )

    def generate_image(flags):
        path = Path(kgen(f"{command} -m mini -s 1 --steps 8 {flags}").out.strip())
        return Image.open(path / "frame_000002.png" if path.is_dir() else path).copy()

    assert (
        get_mean_pixel_difference(
            generate_image(f"--precision {precision}"), generate_image("--device cpu")
        )
        < tolerance
    )


def test_gpu_output_matches_diffusers(kgen, sdxl, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    actual = kgen(f"{JOB} --sampler euler --precision fp32 -m", sdxl).image
    expected = run_reference_pipeline(
        load_reference_pipeline("StableDiffusionXL", sdxl).to("cuda"),
        width=128,
        height=64,
        num_inference_steps=10,
    )
    assert get_max_pixel_difference(actual, expected) <= 1


@pytest.mark.parametrize("model", ["sdxl", "kandinsky", "klein", "z_image"])
@pytest.mark.parametrize("flags", ["", "--fast --steps 30", "--count 3 --batch-size 2"])
def test_cuda_graphs_preserve_pixels(kgen, request, monkeypatch, model, flags):
    def generate_images(graph_flag):
        command = f"{JOB} {flags} {graph_flag} -m"
        result = kgen(command, request.getfixturevalue(model))
        assert "failed" not in result.err
        return np.stack([Image.open(path) for path in result.out.split()])

    monkeypatch.setattr(cuda_graphs, "MIN_EAGER_CALLS", 2)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    graph_output = generate_images("--cuda-graphs")
    assert len(replays) >= 8
    assert get_max_pixel_difference(graph_output, generate_images("--no-cuda-graphs")) == 0


@torch.inference_mode()
def test_the_device_still_works_after_a_failed_capture(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MIN_EAGER_CALLS", 2)
    manager, notes = ModelManager(RuntimeConfig()), []
    manager.begin_job(notes.append)
    for key, function in {"read": lambda x: x * x[0].item(), "square": lambda x: x * x}.items():
        for value in range(5):
            result = manager.run_captured(key, function, torch.full([3], value, device="cuda"))
            assert result.tolist() == [value**2] * 3
    assert len(notes) == 1 and torch.cuda.current_stream() == torch.cuda.default_stream()


def test_every_optimization_passes_the_self_test(kgen):
    records = kgen("doctor --json").records
    assert sum(record["value"].startswith("works") for record in records) == 1 + len(TRIALS)


@pytest.mark.parametrize("model", ["sdxl", "klein", "z_image"])
def test_host_offload_preserves_pixels(kgen, request, monkeypatch, model):
    monkeypatch.setattr("kgen.models.module_loader.MIN_OFFLOADED_PARAMETERS", 0)
    command = f"{JOB} -m {request.getfixturevalue(model)}"
    expected, result = kgen(command).image, kgen(f"{command} --offload host")
    assert "failed" not in result.err and get_max_pixel_difference(result.image, expected) == 0


def test_offloaded_model_matches_resident(kgen, sdxl, monkeypatch, tmp_path):
    resident_output = kgen(f"{JOB} -m", sdxl).image
    shutil.rmtree(tmp_path / "cache")
    force_disk_offload(monkeypatch, 0.5)
    assert get_mean_pixel_difference(kgen(f"{JOB} -m", sdxl).image, resident_output) < 1


def test_compiled_blocks_match_eager(kgen):
    eager_output = kgen(f"{JOB} -m mini").image
    assert get_mean_pixel_difference(kgen(f"{JOB} -m mini --compile").image, eager_output) < 1


@pytest.mark.parametrize("model", ["kandinsky", "klein", "z_image"])
@pytest.mark.parametrize("command", ["txt2img fox --size 64x64", "img2img photo.png fox"])
def test_each_image_family_gives_the_cpus_result(kgen, request, photo, monkeypatch, model, command):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    command = f"{command} -s 1 --steps 4 -m {request.getfixturevalue(model)}"
    expected = kgen(f"{command} --device cpu").image
    assert get_mean_pixel_difference(kgen(f"{command} --precision fp32").image, expected) < 0.5
    assert get_mean_pixel_difference(kgen(command).image, expected) < 8


@pytest.mark.parametrize("kind", ["distilled", "guided", "TI2V", "I2V"])
def test_each_video_family_gives_the_cpus_result_and_resumes(
    kgen, video_model_factory, photo, monkeypatch, kind
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    command = (
        "img2vid photo.png fox -s 1 --steps 4 --size 64x32 --frames 5 -m "
        f"{video_model_factory(kind)}"
    )
    kgen(f"{command} -o cpu/ --device cpu")
    kgen(f"{command} -o fp32/ --precision fp32")
    assert (
        get_mean_pixel_difference(read_frame_directory("fp32"), read_frame_directory("cpu")) < 0.5
    )
    kgen(f"{command} -o default/")
    assert (
        get_mean_pixel_difference(read_frame_directory("default"), read_frame_directory("cpu")) < 8
    )
    interrupt_at_step(monkeypatch, 3)
    kgen(f"{command} -o resumed/", code=130)
    kgen(f"{command} -o resumed/ --resume")
    assert (
        get_max_pixel_difference(read_frame_directory("resumed"), read_frame_directory("default"))
        == 0
    )


def test_vid2vid_gives_the_cpus_result(kgen, photo):
    Path("source").mkdir()
    for index in range(3):
        photo.crop((index, 0, 64 + index, 64)).save(f"source/{index}.png")
    command = "vid2vid source dunes -m mini -s 1 --steps 8"
    kgen(f"{command} -o cpu/ --device cpu")
    kgen(f"{command} -o gpu/")
    assert get_mean_pixel_difference(read_frame_directory("gpu"), read_frame_directory("cpu")) < 1


@pytest.mark.parametrize("model", ["sdxl", "klein", "z_image"])
def test_a_lora_trains_and_changes_the_image(kgen, request, model):
    write_dataset()
    model = request.getfixturevalue(model)
    kgen(
        "train pictures --resolution 64 --rank 2 --steps 12 --learning-rate 0.01 --previews 1 "
        f"-o look.safetensors -m {model}"
    )
    assert all(tensor.isfinite().all() for tensor in load_file("look.safetensors").values())
    command = f"txt2img fox -s 1 --steps 2 --size 64x64 -m {model}"
    assert (
        get_max_pixel_difference(
            kgen(command).image, kgen(f"{command} --lora look.safetensors").image
        )
        > 2
    )


@torch.inference_mode()
def test_pre_sm80_attention_does_not_materialize_scores():
    """Use the memory-efficient kernel, their only fused one, at a default video's token count."""
    query, key, value = torch.randn(3, 1, 28, 50_000, 64, device="cuda", dtype=torch.bfloat16)
    layer = Attention()
    enable_fused_attention(layer)
    torch.cuda.reset_peak_memory_stats()
    allocated_bytes = torch.cuda.memory_allocated()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        output = layer(query, key, value, None)
    assert torch.cuda.max_memory_allocated() - allocated_bytes < 6 * value.nbytes
    expected = Attention()(query[:, :1].float(), key[:, :1].float(), value[:, :1].float(), None)
    assert (output[:, :1] - expected).norm() / expected.norm() < 2**-8
