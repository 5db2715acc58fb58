"""Runs jobs on a fake device, which detects tensors left on the CPU without needing a GPU."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from benchmarks.checkpoints.random_controlnets import write_controlnet
from kgen.models.catalog import BUILT_IN_DIRECTORY
from tests.flow_models import load_klein_in_original_format, write_gguf
from tests.mock_devices import force_disk_offload, mock_mps_device
from tests.model_files import create_lora_layers, write_lora, write_single_file
from tests.support import get_mean_pixel_difference
from tests.video_models import interrupt_at_step, read_frame_directory

FAKE_DEVICE = torch.device("mps")
# These are built once, since every tensor operation checks them.
CONTAINER_TYPES = dict | list | tuple
DEVICE_TYPES = torch.device | str
METADATA_QUERIES = {"shape", "dtype", "ndim", "dim", "size", "numel", "is_floating_point"}
CROSS_DEVICE_FUNCTIONS = (
    "to",
    "copy_",
    "_has_compatible_shallow_copy_type",
    "_parse_to",
    "view_as",
    "expand_as",
    "__set__",
)


def is_on_fake_device(value):
    return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "on_fake_device")


def is_device_argument(value):
    return isinstance(value, DEVICE_TYPES) and str(value) in ("cpu", "mps")


def iter_leaves(values):
    for value in values:
        if isinstance(value, CONTAINER_TYPES):
            yield from iter_leaves(value.values() if isinstance(value, dict) else value)
        else:
            yield value


class FakeDeviceMode(TorchFunctionMode):
    """Keeps tensors on the CPU, but tags their storage and enforces a real device's rules."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        is_query = name in METADATA_QUERIES or attribute in METADATA_QUERIES
        if is_query or function is torch.device or name == "_parse_to":
            return function(*args, **kwargs or {})
        if attribute == "is_cpu" and is_on_fake_device(args[0]):
            return False
        if attribute == "device":
            return FAKE_DEVICE if is_on_fake_device(args[0]) else function(*args)
        arguments = list(iter_leaves([args, kwargs]))
        tensors = [leaf for leaf in arguments if isinstance(leaf, Tensor)]
        is_on_device = any(map(is_on_fake_device, tensors))
        is_indexing = name in ("__getitem__", "__setitem__") and is_on_fake_device(args[0])
        if is_on_device and name not in CROSS_DEVICE_FUNCTIONS and not is_indexing:
            assert name != "numpy", "a tensor on the device was read as an array"
            assert all(is_on_fake_device(t) or not t.ndim for t in tensors), f"{name} mixes devices"
        targets = [torch.device(leaf).type for leaf in arguments if is_device_argument(leaf)]
        if targets or name == "cpu":
            is_on_device = targets == ["mps"]
        if targets:
            args, kwargs = tree_map(
                lambda leaf: "cpu" if is_device_argument(leaf) else leaf, (args, kwargs)
            )
        result = function(*args, **kwargs or {})
        if (
            any(result is t for t in tensors)
            and is_on_fake_device(result) != is_on_device
            and name != "copy_"
        ):
            result = result.clone()
        for leaf in iter_leaves([result]):
            if isinstance(leaf, Tensor) and is_on_device and name != "copy_":
                leaf.untyped_storage().on_fake_device = True
        return result


def test_fake_device_detects_mixed_devices():
    with FakeDeviceMode():
        device_output = torch.ones(2, device=FAKE_DEVICE)
        assert (device_output * torch.tensor(2)).device == FAKE_DEVICE
        with pytest.raises(AssertionError, match="mixes devices"):
            device_output + torch.ones(2)


@pytest.mark.parametrize("model", ["sdxl", "kandinsky"])
@pytest.mark.parametrize(
    "command",
    [
        "txt2img '(fog:1.2)' --negative sea --size 64x64",
        "txt2img fog --size 64x64 --sampler dpmpp-2m --fast",
        "img2img photo.png fog",
        "inpaint photo.png fog --mask mask.png",
        "outpaint photo.png fog --left 16",
        "animate scenes.yaml -o frames/ --force",
    ],
)
def test_a_job_keeps_its_tensors_on_the_device(kgen, request, monkeypatch, photo, model, command):
    directory = request.getfixturevalue(model)
    mock_mps_device(monkeypatch)
    Image.linear_gradient("L").resize(photo.size).save("mask.png")
    Path("scenes.yaml").write_text(
        "size: 64x64\nfps: 4\ncadence: 2\ndepth: mini\nscenes:\n"
        "  - {prompt: fog, camera: orbit-left, seconds: 1}\n  - {prompt: sea, seconds: 0.5}"
    )
    Path("../config/kgen").mkdir(parents=True)
    Path("../config/kgen/config.yaml").write_text(
        f"models: {{m: {{model: {directory}, side: 64}}}}"
    )

    def generate_image(device):
        command_line = f"{command} -m m -s 1 --steps 3 --precision fp32 --device {device}"
        path = Path(kgen(command_line).out.strip())
        return Image.open(path / "frame_000002.png" if path.is_dir() else path).copy()

    with FakeDeviceMode():
        device_output = generate_image("mps")
    assert np.abs(np.subtract(device_output, generate_image("cpu"), dtype=int)).mean() < 1


def test_controls_and_an_embedding_in_half_precision(kgen, monkeypatch, photo):
    mock_mps_device(monkeypatch)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    write_controlnet(Path("union"), BUILT_IN_DIRECTORY, union=True)
    save_file({"clip_l": torch.randn(2, 32), "clip_g": torch.randn(2, 48)}, "ink.safetensors")
    command_line = "img2img photo.png 'ink fog' -m mini --size 32x32 --steps 2 -s 1"
    command_line += " --embedding ink.safetensors --control depth --control edges=union:0.1"
    with FakeDeviceMode():
        device_output = kgen(f"{command_line} --device mps").image
    assert get_mean_pixel_difference(device_output, kgen(f"{command_line} --device cpu").image) < 1


def test_a_single_file_with_a_lora_in_half_precision(kgen, stable_diffusion_factory, monkeypatch):
    mock_mps_device(monkeypatch)
    # FakeDeviceMode is thread-local, so loading must be synchronous.
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    write_single_file(stable_diffusion_factory("sd15"), Path("a.safetensors"))
    write_lora(create_lora_layers(stable_diffusion_factory("sd15")), Path("b.safetensors"), "kohya")
    command_line = "txt2img fog -m a.safetensors --lora b.safetensors --size 64x64 --steps 2 -s 1"
    with FakeDeviceMode():
        device_output = kgen(f"{command_line} --device mps").image
    assert get_mean_pixel_difference(device_output, kgen(f"{command_line} --device cpu").image) < 1


@pytest.mark.parametrize(("task", "model"), [("edit", "klein/a.gguf"), ("img2img", "z")])
def test_offloaded_and_quantized_flow_models(kgen, klein, z_image, monkeypatch, photo, task, model):
    mock_mps_device(monkeypatch)
    force_disk_offload(monkeypatch, resident_fraction=0.1)
    write_gguf(
        load_klein_in_original_format(klein), shutil.copytree(klein, Path("klein")) / "a.gguf"
    )
    Path("z").symlink_to(z_image)
    command_line = f"{task} photo.png fog -m {model} --steps 2 -s 1 --precision fp32"
    with FakeDeviceMode():
        device_output = kgen(f"{command_line} --device mps").image
    assert get_mean_pixel_difference(device_output, kgen(f"{command_line} --device cpu").image) < 1


@pytest.mark.parametrize("kind", ["distilled", "TI2V"])
def test_video_resumes_on_device(kgen, video_model_factory, monkeypatch, photo, kind):
    mock_mps_device(monkeypatch)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    command_line = (
        f"img2vid photo.png fog -m {video_model_factory(kind)} --size 32x32 --frames 5 --steps 3 "
        "-s 1"
    )
    kgen(f"{command_line} --precision fp32 --device cpu -o cpu/")
    interrupt_at_step(monkeypatch, 2)
    with FakeDeviceMode():
        kgen(f"{command_line} --precision fp32 --device mps -o device/", code=130)
        kgen(f"{command_line} --precision fp32 --device mps -o device/ --resume")
    assert (
        np.abs(
            np.subtract(read_frame_directory("device"), read_frame_directory("cpu"), dtype=int)
        ).mean()
        < 1
    )
