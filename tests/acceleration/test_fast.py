from collections import Counter
from functools import partial

import diffusers
import pytest
import torch
from PIL import Image
from torch import nn

from kgen.acceleration.cpu import int8, layer_selection, onednn_prepack
from kgen.acceleration.easy_cache import EasyCacheDenoiser
from kgen.api import make
from kgen.core.types import PromptPair, Size
from kgen.generate.image_pipeline import ImagePipeline
from kgen.models import loader
from kgen.models.checkpoints.checkpoint import Checkpoint, download_model, find_model
from kgen.models.families.factory import create_model_family
from kgen.recipes.runtime import RuntimeConfig
from tests.model_files import create_lora_layers, write_lora
from tests.support import create_generator, get_max_pixel_difference

JOB = "txt2img fog -s 1 --steps 20 --size 64x64 --sampler euler --device cpu -m"


def load_cpu_model(directory, fast, **runtime_options):
    files = download_model(find_model(str(directory)))
    checkpoint = Checkpoint(files.model, files.paths, fast=fast)
    return create_model_family(
        checkpoint, loader.ModelManager(RuntimeConfig(device="cpu", **runtime_options))
    )


def count_batch_elements(model, steps):
    """Count batch elements through a shallow layer, a deep one and a cross-attention key layer."""
    unet, counts = model.model_manager.get_module(model.denoiser_component), Counter()
    key_projection = unet.mid_block.attentions[0].transformer_blocks[0].attn2.to_k
    for name, layer in enumerate((unet.conv_in, unet.mid_block.resnets[0], key_projection)):
        layer.register_forward_hook(lambda _, __, out, n=name: counts.update({n: len(out)}))
    linear, key_projection.forward = (
        key_projection.forward,
        lambda x: counts.update({3: len(x)}) or linear(x),
    )
    ImagePipeline(model, PromptPair("fog"), "euler", steps, 5).generate_image(
        Size(64, 64), create_generator(0)
    )
    return counts[0], counts[1], counts[3]


def test_cross_attention_keys_are_computed_once(sdxl):
    assert count_batch_elements(load_cpu_model(sdxl, fast=False), 20) == (40, 40, 2)


def test_fast_reduces_cfg_and_full_passes(sdxl):
    assert count_batch_elements(load_cpu_model(sdxl, fast=True), 20) == (
        2 * 13 + 7,
        2 * 6 + 2,
        2 + 1,
    )


def test_few_step_model_runs_only_full_passes(sdxl):
    shallow, deep, _ = count_batch_elements(load_cpu_model(sdxl, fast=True), 8)
    assert shallow == deep


def test_fast_is_in_metadata_and_does_not_affect_next_job(kgen, sdxl, in_process_worker):
    baseline = kgen(JOB, sdxl).image
    fast = kgen(JOB, sdxl, "--fast", "-o", "fast.png").image
    assert get_max_pixel_difference(baseline, fast) > 0
    assert kgen("info fast.png --json").records[0]["fast"] is True
    assert get_max_pixel_difference(kgen(JOB, sdxl).image, baseline) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_linear_is_accurate_at_any_token_magnitude(dtype):
    torch.manual_seed(0)
    layer = nn.Linear(512, 640).requires_grad_(False)
    tokens = torch.randn(2, 4, 512) * torch.tensor([0, 1e-2, 1, 1e3])[:, None]
    actual, expected = int8.Int8Linear(layer)(tokens.to(dtype)), layer(tokens)
    assert ((actual - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.02


def test_int8_convolution_is_accurate_and_batch_independent():
    torch.manual_seed(0)
    layer = nn.Conv2d(64, 48, 3, padding=1).requires_grad_(False)
    feature_maps = nn.functional.silu(torch.randn(3, 64, 5, 7))
    feature_maps *= torch.tensor([0, 1, 1e3]).view(-1, 1, 1, 1)
    int8_layer, expected = int8.Int8Conv2d(layer), layer(feature_maps).flatten(1)
    assert (
        (int8_layer(feature_maps).flatten(1) - expected).norm(dim=1) / expected.norm(dim=1)
    ).max() < 0.02
    assert torch.equal(int8_layer(feature_maps)[1:2], int8_layer(feature_maps[1:2]))


def test_the_largest_products_do_not_overflow():
    layer = nn.Linear(512, 16, bias=False).requires_grad_(False)
    layer.weight.fill_(1)
    assert torch.allclose(int8.Int8Linear(layer)(torch.ones(4, 512)), torch.tensor(512.0))


def test_easy_cache_skips_late_steps_per_batch_element():
    def sample_with_cache(targets):
        """Integrate the exact velocity field toward a normal distribution around each target."""
        evaluated_timesteps = []

        def predict_velocity(latents, timestep):
            evaluated_timesteps.append(float(timestep))
            sigma = timestep / 1000
            variance = (0.5 * (1 - sigma)) ** 2 + sigma**2
            return (latents - (1 - sigma) * targets) * (
                sigma - 0.25 * (1 - sigma)
            ) / variance - targets

        def integrate_euler(denoiser):
            latents = torch.randn(1, 64, generator=create_generator(0)).expand_as(targets)
            for timestep in torch.arange(1000.0, 0, -20):
                latents = latents - 0.02 * denoiser(latents, timestep)
            return latents

        expected = integrate_euler(predict_velocity)
        evaluated_timesteps.clear()
        return (
            integrate_euler(EasyCacheDenoiser(predict_velocity, last_timestep=20)),
            expected,
            evaluated_timesteps,
        )

    targets = torch.randn(2, 64, generator=create_generator(1)) * torch.tensor([[1], [4]])
    cached_result, expected, evaluated_timesteps = sample_with_cache(targets[:1])
    assert (
        evaluated_timesteps[:10] == list(range(1000, 800, -20))
        and len(evaluated_timesteps) < 35
        and evaluated_timesteps[-1] == 20
    )
    assert (cached_result - expected).norm() / expected.norm() < 0.05
    assert torch.equal(sample_with_cache(targets)[0][:1], cached_result)


@pytest.mark.parametrize("model", ["sdxl", "kandinsky"])
@pytest.mark.parametrize("capabilities", [(), ("avx2",), ("avx2", "avx512_bf16")])
def test_large_module_uses_available_cpu_instructions(request, monkeypatch, model, capabilities):
    def predict_noise(fast):
        family = load_cpu_model(request.getfixturevalue(model), fast)
        denoise = ImagePipeline(family, PromptPair("fog"), "ddim", 1, 1).build_denoiser(
            Size(64, 64), last_timestep=900
        )
        return family, denoise(
            torch.randn(1, 4, 8, 8, generator=create_generator(0)), torch.tensor(900)
        )

    expected = predict_noise(False)[1]
    monkeypatch.setattr("kgen.models.components.LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(layer_selection, "MIN_PARAMETER_COUNT", 256)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(capabilities, True))
    for fast in (False, True):
        family, prediction = predict_noise(fast)
        unet = family.model_manager.get_module(family.denoiser_component)
        assert unet.conv_in.weight.dtype == (torch.bfloat16 if capabilities[1:] else torch.float32)
        uses_int8 = any(isinstance(layer, int8.Int8Linear) for layer in unet.modules())
        assert uses_int8 == (fast and bool(capabilities))
        is_prepacked = any(
            isinstance(layer, onednn_prepack.PrepackedLinear) for layer in unet.modules()
        )
        has_kernels = not capabilities[1:] or onednn_prepack.is_onednn_bf16_supported()
        assert is_prepacked == (not fast and bool(capabilities) and has_kernels)
        assert (prediction - expected).norm() / expected.norm() < 0.05


def test_int8_module_is_not_compiled(kgen, sdxl, monkeypatch):
    monkeypatch.setattr("kgen.models.components.LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(layer_selection, "MIN_PARAMETER_COUNT", 256)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    monkeypatch.delattr(torch, "compile")
    job = f"{JOB} {sdxl} --fast --steps 2"
    assert get_max_pixel_difference(kgen(job, "--compile").image, kgen(job).image) == 0


def test_compiled_blocks_have_no_graph_breaks_and_match_eager(kgen, sdxl, monkeypatch):
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=record_graph, fullgraph=True)
    )
    command = f"{JOB} {sdxl} --fast --guidance 1"
    result = kgen(command, "--compile")
    unet = diffusers.UNet2DConditionModel.from_pretrained(sdxl / "unet", variant="fp16")
    class_names = Counter(type(module).__name__ for module in unet.modules())
    # Blocks of one class and shape share a graph.
    assert 1 < len(graphs) < class_names["ResnetBlock2D"] + class_names["BasicTransformerBlock"]
    assert "failed" not in result.err
    assert get_max_pixel_difference(result.image, kgen(command).image) <= 1


def test_loras_swap_exactly_in_a_prepacked_module(sdxl, home, monkeypatch, loaded_components):
    monkeypatch.setattr("kgen.models.components.LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(layer_selection, "MIN_PARAMETER_COUNT", 256)
    lora = write_lora(create_lora_layers(sdxl), home / "ink.safetensors", "peft")
    job = {"prompt": "fog", "seed": 1, "steps": 2, "size": "32x32", "model": str(sdxl)}

    def generate_image(**keys):
        return Image.open(make(**job, **keys)[0]["path"])

    fresh_image = generate_image(lora=str(lora))
    plain_image = generate_image()
    assert get_max_pixel_difference(plain_image, fresh_image) > 0
    assert get_max_pixel_difference(generate_image(lora=str(lora)), fresh_image) == 0
    assert loaded_components.count("unet") == 1
