"""Tests loading, offloading and tiling at real model sizes and real GPU and Mac memory sizes.

The weight files are sparse, and the modules are stubs that return zeros of the correct shape.
"""

import json
import shutil
from collections import Counter

import pytest
import torch
from accelerate import init_empty_weights

from benchmarks.checkpoints import random_models
from benchmarks.checkpoints.random_flow_models import write_klein
from kgen.core.types import PromptPair, Size
from kgen.models.checkpoints.checkpoint import download_model, find_model
from kgen.models.components import ComponentSpec
from kgen.models.families.base import Conditioning, ModelFamily
from kgen.models.families.factory import create_model_family
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig
from tests.flow_models import write_z_image
from tests.mock_devices import mock_cuda_devices, mock_mps_device
from tests.support import CPU

MIDAS_PARAMETER_COUNT = 41_000_000


def write_sparse_module(directory, build, *_, **__):
    with init_empty_weights():
        module = build()
    directory.mkdir(parents=True)
    config = module.config
    if not isinstance(config, dict):
        config.architectures = [type(module).__name__]
    (directory / "config.json").write_text(
        module.to_json_string() if isinstance(config, dict) else config.to_json_string()
    )
    write_header(directory, {name: value.numel() for name, value in module.state_dict().items()})


def write_header(directory, counts):
    header, end = {}, 0
    for name, count in counts.items():
        header[name] = {"dtype": "F16", "shape": [count], "data_offsets": [end, end + 2 * count]}
        end += 2 * count
    text = json.dumps(header).encode()
    with (directory / "model.fp16.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def write_full_size_model(write, directory):
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(random_models, "write_random_module", write_sparse_module)
        write(directory, full_size=True)
    (directory / "depth").mkdir()
    write_header(directory / "depth", {"weight": MIDAS_PARAMETER_COUNT})
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def full_sdxl(tmp_path_factory):
    yield from write_full_size_model(random_models.write_sdxl, tmp_path_factory.mktemp("full"))


@pytest.fixture(scope="module", params=[write_klein, write_z_image], ids=["klein", "z-image"])
def full_flow(request, tmp_path_factory):
    yield from write_full_size_model(request.param, tmp_path_factory.mktemp("full"))


class MemorySimulation:
    """A model on the mocked device that records loads, offloading, tiles and peak memory."""

    def __init__(self, directory, monkeypatch):
        self.loads = Counter()
        self.offloaded = set()
        self.tiles = []
        self.peak_bytes = 0
        gpu_manager, self.model_manager = (
            ModelManager(RuntimeConfig()),
            ModelManager(RuntimeConfig(device="cpu")),
        )
        self.model_manager.budget_bytes, self.model_manager.get_dtype = (
            gpu_manager.budget_bytes,
            gpu_manager.get_dtype,
        )
        self.model_manager._load_module, self._original_get_module = (
            self._load_module,
            self.model_manager.get_module,
        )
        self.model_manager.get_module = self._get_module_and_track_peak
        monkeypatch.setattr("kgen.models.loader.empty_device_cache", lambda _: None)
        # This avoids hashing gigabytes of zeros.
        monkeypatch.setattr("kgen.models.text_encoders.prompt_cache.hash_path", str)
        self.model = model = create_model_family(
            download_model(find_model(str(directory))), self.model_manager
        )
        self.depth = ComponentSpec(directory / "depth", "exact", None)
        model.encode_prompts, channels = self._encode_prompts, model.latent_space.channels
        model._encode_tile = lambda _, tile, __: tile[:, :1, ::8, ::8].expand(-1, channels, -1, -1)
        model._decode_tile = self._decode_tile
        model._build_predictor = lambda batch_embeds, conditioning: ModelFamily._build_predictor(
            model, batch_embeds, conditioning
        )
        model.run_denoiser = lambda latents, t, batch_embeds, conditioning: (
            model._get_denoiser_module(conditioning, len(batch_embeds)) and latents
        )

    def _load_module(self, component, placement):
        self.loads[component.path.name] += 1
        if placement.is_offloaded:
            self.offloaded.add(component.path.name)
        return torch.nn.Identity()

    def _get_module_and_track_peak(self, component, activation_bytes=0, reserved_bytes=0):
        module = self._original_get_module(component, activation_bytes, reserved_bytes)
        self.peak_bytes = max(
            self.peak_bytes, self.model_manager.total_resident_bytes + activation_bytes
        )
        return module

    def _encode_prompts(self, prompts):
        for encoder in self.model.text_encoder_components:
            self.model_manager.get_module(encoder)
        return [{"context": torch.zeros(77, 1)} for _ in prompts]

    def _decode_tile(self, _, tile):
        self.tiles.append(8 * max(tile.shape[2:]))
        return torch.zeros(1, 1, 8 * tile.shape[2], 8 * tile.shape[3])

    def simulate_frames(self, resolution, frame_count):
        """Request each frame's modules in the same order as an animation does."""
        size, prompts = Size(resolution, resolution), [PromptPair("a lake")]
        self.model.precompute_prompt_embeds(prompts, size)
        pixels = torch.zeros(1, 1, resolution, resolution, device=CPU)
        for _ in range(frame_count):
            latents = self.model.encode_pixels(pixels)
            latents = self.model.build_denoiser(
                prompts, self.model.model.guidance, Conditioning(size)
            )(latents, torch.tensor(1))
            self.model.encode_pixels(self.model.decode_latents(latents))
            self.model_manager.get_module(self.depth)
        assert self.peak_bytes <= self.model_manager.budget_bytes
        return self


@pytest.mark.parametrize("capability", [(8, 6), (7, 5)], ids=["bf16", "no bf16"])
@pytest.mark.parametrize("free_gib", [6, 6.5, 8, 12, 24])
def test_gpu_loads_unet_once_and_keeps_it_resident(full_sdxl, monkeypatch, capability, free_gib):
    mock_cuda_devices(monkeypatch, capability, free_gib=free_gib)
    video_run = MemorySimulation(full_sdxl, monkeypatch).simulate_frames(
        640, 100 if capability == (8, 6) else 3
    )
    image_run = MemorySimulation(full_sdxl, monkeypatch).simulate_frames(1024, 3)
    assert video_run.loads["unet"] == image_run.loads["unet"] == 1
    assert not video_run.offloaded and not image_run.offloaded
    if free_gib >= 6.5:
        assert set(video_run.loads.values()) == {1}
    if free_gib >= 12:
        assert image_run.tiles == [1024] * 3


@pytest.mark.parametrize(("gib", "offloaded"), [(8, {"unet"}), (16, set())])
def test_mps_loads_each_module_once(full_sdxl, monkeypatch, gib, offloaded):
    mock_mps_device(monkeypatch, gib)
    video_run = MemorySimulation(full_sdxl, monkeypatch).simulate_frames(640, 100)
    assert set(video_run.loads.values()) == {1} and video_run.offloaded == offloaded


def test_small_gpu_offloads_only_excess_weights(full_sdxl, monkeypatch):
    mock_cuda_devices(monkeypatch, (8, 6), free_gib=4)
    simulation = MemorySimulation(full_sdxl, monkeypatch).simulate_frames(1024, 3)
    assert set(simulation.loads.values()) == {1}
    assert (
        simulation.model_manager.budget_bytes
        - simulation.model_manager.get_available_bytes(simulation.model.denoiser_component)
        > 2e9
    )


@pytest.mark.parametrize("free_gib", [7, 8, 16])
def test_gpu_loads_transformer_once(full_flow, monkeypatch, free_gib):
    mock_cuda_devices(monkeypatch, (8, 6), free_gib=free_gib)
    simulation = MemorySimulation(full_flow, monkeypatch).simulate_frames(1024, 3)
    assert set(simulation.loads.values()) == {1} and not simulation.model_manager.is_resident(
        simulation.model.text_encoder_components[0]
    )
    assert ("transformer" in simulation.offloaded) == (free_gib < 16)
    assert (
        simulation.model_manager.budget_bytes
        - simulation.model_manager.get_available_bytes(simulation.model.denoiser_component)
        > 4.5e9
    )
