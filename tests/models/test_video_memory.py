"""Checks that default videos fit in VRAM by counting allocations on the meta device."""

import shutil
import weakref
from collections import Counter
from functools import cache, partial

import pytest
import torch
from accelerate import init_empty_weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.checkpoints import random_models, random_video_models
from kgen.core.types import PromptPair
from kgen.models import loader as loading
from kgen.models.catalog import MODELS
from kgen.models.catalog.video_spec import MIN_TILE_PIXELS
from kgen.models.checkpoints.checkpoint import download_model, find_model
from kgen.models.families.factory import create_model_family
from kgen.models.families.video import Shot
from kgen.models.module_loader import cast_parameters
from kgen.recipes.runtime import RuntimeConfig
from tests.mock_devices import mock_cuda_devices
from tests.models.test_memory_plans import write_sparse_module
from tests.support import create_generator


@pytest.fixture(scope="module")
def get_full_size_model(tmp_path_factory):
    root = tmp_path_factory.mktemp("full")

    def write_model(name):
        with pytest.MonkeyPatch.context() as patched:
            patched.setattr(random_models, "write_random_module", write_sparse_module)
            return getattr(random_video_models, f"write_{name}")(root / name, full_size=True)

    yield cache(write_model)
    shutil.rmtree(root)


class GpuMemoryTracker(TorchDispatchMode):
    """Loads modules on the meta device, and sums their resident bytes and all live tensors."""

    def __init__(self):
        super().__init__()
        self.loads = Counter()
        self.offloaded = set()
        self.live_allocations = {}
        self.peak_bytes = 0
        self._outputs, self._loading = {}, False
        gpu_manager, self.model_manager = (
            loading.ModelManager(RuntimeConfig()),
            loading.ModelManager(RuntimeConfig(device="cpu")),
        )
        self.model_manager.budget_bytes, self.model_manager.get_dtype = (
            gpu_manager.budget_bytes,
            gpu_manager.get_dtype,
        )
        self.model_manager.device, self.model_manager._load_module = (
            torch.device("meta"),
            self._load_module,
        )

    def _load_module(self, component, placement):
        self.loads[component.path.name] += 1
        if placement.is_offloaded:
            self.offloaded.add(component.path.name)
        if component.role == "text":
            return torch.nn.Identity()
        config, self._loading = component.get_class().load_config(component.path), True
        depth_overrides = dict.fromkeys(config.keys() & {"num_layers", "num_visual_blocks"}, 2)
        with init_empty_weights():
            module = component.get_class().from_config(config | depth_overrides).to("meta")
        cast_parameters(module, self.model_manager.get_dtype(component))
        self._loading = False
        return module

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        """Track allocations. Output shapes are cached per call, because meta kernels are slow."""
        inputs = tree_leaves((arguments, options))
        call = (
            function,
            *((x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in inputs),
        )
        create_cached_output = self._outputs.get(call)
        result = (
            create_cached_output()
            if create_cached_output
            else function(*arguments, **options or {})
        )
        input_storages = [x.untyped_storage() for x in inputs if torch.is_tensor(x)]
        for output in filter(torch.is_tensor, () if self._loading else tree_leaves(result)):
            if (storage := output.untyped_storage()) not in input_storages and output.is_meta:
                self.live_allocations[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live_allocations.pop, id(storage))
                if output is result:
                    self._outputs[call] = partial(
                        torch.empty_strided,
                        output.shape,
                        output.stride(),
                        dtype=output.dtype,
                        device="meta",
                    )
        self.peak_bytes = max(
            self.peak_bytes,
            self.model_manager.total_resident_bytes + sum(self.live_allocations.values()),
        )
        return result


@pytest.mark.parametrize(
    ("name", "free_gib", "offloaded", "vae_dtype"),
    [
        ("kandinsky6", 11.3, {"text_encoder"}, torch.bfloat16),
        ("wan", 15.3, {"transformer"}, torch.float32),
        ("wan", 11.3, {"transformer"}, torch.bfloat16),
    ],
    ids=["kandinsky6 on 12 GiB", "wan on 16 GiB", "wan on 12 GiB"],
)
@torch.inference_mode()
def test_default_img2vid_fits_in_vram(
    get_full_size_model, monkeypatch, name, free_gib, offloaded, vae_dtype
):
    mock_cuda_devices(monkeypatch, (8, 6), free_gib=free_gib)
    monkeypatch.setattr(loading, "empty_device_cache", lambda _: None)
    monkeypatch.setattr("kgen.models.checkpoints.digests.compute_sha256", lambda *_: "0" * 64)
    for module in ("flow_video", "kandinsky6"):
        monkeypatch.setattr(f"kgen.models.families.{module}.check_finite", lambda values, _: values)
    # Fused GPU attention does not materialize the scores, but the meta kernel would.
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention", lambda query, *_, **__: query.clone()
    )
    tracker, spec = GpuMemoryTracker(), find_model(str(get_full_size_model(name)))
    model, video_spec = (
        create_model_family(download_model(spec), tracker.model_manager),
        MODELS[name].video_spec,
    )
    assert spec.video_spec == video_spec
    width = model.denoiser_config.get("in_text_dim", 4096)
    model.encode_prompts = lambda prompts: [
        {"context": torch.ones(200, width), "pooled": torch.ones(768)}
        for _ in prompts
        if list(map(tracker.model_manager.get_module, model.text_encoder_components))
    ]
    first_frame = torch.empty(1, 3, *reversed(video_spec.size), device="meta")
    note = model.fit_vae_precision(video_spec.size, MIN_TILE_PIXELS)
    assert tracker.model_manager.get_dtype(model.vae_component) == vae_dtype
    assert bool(note) == (name == "wan" and vae_dtype != torch.float32)
    sampling = spec.sampler, 1, 1, model.get_tile_pixels(video_spec.size)
    shot = Shot(
        PromptPair("a lake"),
        video_spec.size,
        video_spec.frame_count,
        video_spec.fps,
        first_frame,
        *sampling,
    )
    model.prepare_shot(shot, [])
    with tracker:
        stage = model.prepare_stage(shot, 0, None, create_generator(0))
        stage.denoiser(stage.latents, stage.scheduler.timesteps[0])
        model.decode_audio(shot, stage.latents)
        frames = model.decode_frames(shot, stage.latents)
        for _ in range(6):
            assert next(frames).shape == first_frame.shape
    assert (
        0.7 * tracker.model_manager.budget_bytes
        < tracker.peak_bytes
        <= tracker.model_manager.budget_bytes
    )
    assert tracker.offloaded == offloaded
    assert tracker.loads["transformer"] == 1
