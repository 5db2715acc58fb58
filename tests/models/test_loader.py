import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import init_empty_weights

from benchmarks.checkpoints import random_models
from kgen.core.types import PromptPair, Size
from kgen.generate.image_ops import pil_to_tensor
from kgen.models.auxiliary.depth import DepthModel
from kgen.models.auxiliary.preprocess import Preprocessor, read_preprocessor_config
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.loader import ModelManager
from kgen.models.tiling import run_tiled
from kgen.recipes.runtime import RuntimeConfig
from tests.mock_devices import force_disk_offload
from tests.support import (
    CPU,
    SHARED_DIRECTORY,
    create_generator,
    get_max_pixel_difference,
    load_model_family,
    modify_weights,
    needs_reference_files,
)

COMMAND = "txt2img 'a lake' -s 1 --steps 3 --size 64x64 --device cpu"


def test_a_repeated_prompt_loads_no_encoder(kgen, kandinsky, loaded_components):
    expected = kgen(f"{COMMAND} -m", kandinsky).image
    assert loaded_components == ["text_encoder", "unet", "movq"]
    assert get_max_pixel_difference(kgen(f"{COMMAND} -m", kandinsky).image, expected) == 0
    assert loaded_components[3:] == ["unet", "movq"]


def test_prompt_cache_handles_corruption_encoder_changes_and_size_limit(
    kgen, sdxl, tmp_path, loaded_components, monkeypatch
):
    model = shutil.copytree(sdxl, "model")
    expected = kgen(f"{COMMAND} -m", model).image
    directory = tmp_path / "cache/prompts"
    (entry,) = directory.iterdir()
    entry_bytes, damaged_entries = entry.read_bytes(), set()
    for damaged in (entry_bytes[:100], entry_bytes[:-2000] + bytes(1000) + entry_bytes[-1000:]):
        entry.write_bytes(damaged)
        damaged_entries.add(entry)
        assert get_max_pixel_difference(kgen(f"{COMMAND} -m", model).image, expected) == 0
        (entry,) = set(directory.iterdir()) - damaged_entries
    weights = Path("model/text_encoder/model.fp16.safetensors")
    modify_weights(weights, lambda tensors: next(iter(tensors.values())).add_(1))
    monkeypatch.setenv("KGEN_CACHE_SIZE", f"{len(entry_bytes) * 3 // 2}B")
    kgen(f"{COMMAND} -m", model)
    (new_entry,) = set(directory.iterdir()) - damaged_entries
    assert loaded_components.count("text_encoder") == 4 and new_entry != entry


@pytest.mark.parametrize(
    ("precision", "resident_fraction"), [("fp32", 0), ("fp32", 0.5), ("fp16", 0.5)]
)
def test_offloaded_modules_give_the_same_image(
    kgen, kandinsky, loaded_components, monkeypatch, tmp_path, precision, resident_fraction
):
    expected = kgen(f"{COMMAND} --precision {precision} -m", kandinsky).image
    shutil.rmtree(tmp_path / "cache")
    force_disk_offload(monkeypatch, resident_fraction)
    offloaded = kgen(f"{COMMAND} --precision {precision} -m", kandinsky).image
    assert loaded_components[3:] == ["text_encoder*", "unet*", "movq"]
    assert get_max_pixel_difference(offloaded, expected) <= (1 if precision == "fp32" else 6)


def test_offloaded_module_keeps_the_layers_that_fit_resident(sdxl, monkeypatch):
    force_disk_offload(monkeypatch, 0.5)
    model = load_model_family(sdxl)
    weights = list(model.model_manager.get_module(model.denoiser_component).parameters())
    resident_count = sum(weight.numel() for weight in weights if not weight.is_meta)
    assert 0.4 < resident_count / sum(map(torch.numel, weights)) <= 0.5


def test_least_recently_used_module_is_evicted(sdxl):
    model = load_model_family(sdxl)
    first, second, third = (
        model.text_encoder_components[0],
        model.text_encoder_components[1],
        model.vae_component,
    )
    model.model_manager.budget_bytes = (
        sum(map(model.model_manager.get_resident_bytes, (first, second, third))) - 1
    )
    for component in (first, second, first, third):
        model.model_manager.get_module(component)
    assert list(map(model.model_manager.is_resident, (first, second, third))) == [True, False, True]


def test_models_share_modules_loaded_from_the_same_files():
    base = load_model_family("mini")
    inpainting = type(base)(load_model_family("mini-inpaint").checkpoint, base.model_manager)
    assert base.model_manager.get_module(base.vae_component) is base.model_manager.get_module(
        inpainting.vae_component
    )
    assert base.denoiser_component != inpainting.denoiser_component


def test_insufficient_memory_is_reported_before_loading(kgen, sdxl, loaded_components):
    assert "GB more memory" in kgen(f"{COMMAND} --max-memory 100MB -m", sdxl, code=1).err
    assert loaded_components == []
    assert "needs a unit" in kgen(f"{COMMAND} --max-memory 10 -m", sdxl, code=2).err


def test_tiled_output_matches_untiled_output(photo, monkeypatch):
    source = torch.rand(1, 2, 37, 90, generator=create_generator(0))
    doubled = run_tiled(
        lambda tile: tile.repeat_interleave(2, 2).repeat_interleave(2, 3), source, 16, 1
    )
    torch.testing.assert_close(doubled[..., ::2, ::2], source)

    model = load_model_family("mini")
    pixels = pil_to_tensor(photo.resize((640, 320)), CPU)
    expected = model.decode_latents(model.encode_pixels(pixels))
    monkeypatch.setattr(model.model_manager, "get_available_bytes", lambda *_: 0)
    assert (
        0 < (model.decode_latents(model.encode_pixels(pixels)) - expected).abs().mean() < 2 / 127.5
    )


def test_t5_keeps_wo_layers_in_fp32_at_half_precision(kandinsky):
    model = load_model_family(kandinsky, precision="fp16")
    dense = (
        model.model_manager.get_module(model.text_encoder_components[0])
        .encoder.block[0]
        .layer[1]
        .DenseReluDense
    )
    assert (dense.wi_0.weight.dtype, dense.wo.weight.dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize("component", ["unet", "vae"])
def test_values_that_are_not_finite_are_never_saved(kgen, sdxl, home, component):
    model = Path(shutil.copytree(sdxl, "model"))
    name = "conv_out.bias" if component == "unet" else "decoder.conv_out.bias"
    modify_weights(
        next((model / component).glob("*.safetensors")),
        lambda weights: weights[name].fill_(torch.nan),
    )
    assert "not finite" in kgen(f"{COMMAND} -m model", code=1).err
    assert not list(home.glob("*.png"))


@pytest.mark.parametrize("damage", ["truncated", "weight", "vocabulary", "pickle", "pipeline"])
def test_corrupt_model_is_rejected(kgen, sdxl, damage):
    model = Path(shutil.copytree(sdxl, "model"))
    file = next(model.glob("unet/*.safetensors"))
    if damage == "truncated":
        file.write_bytes(file.read_bytes()[:-99])
    elif damage == "weight":
        modify_weights(file, lambda weights: weights.pop("conv_in.bias"))
    elif damage == "vocabulary":
        (model / "tokenizer/vocab.json").unlink()
    elif damage == "pickle":
        file.unlink()
        torch.save(
            {"conv_in.bias": Path("not a tensor")}, model / "unet/diffusion_pytorch_model.bin"
        )
    else:
        (model / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    expected = {
        "truncated": "damaged",
        "weight": "conv_in.bias",
        "vocabulary": "tokenizer",
        "pickle": "unsafe",
        "pipeline": "FluxPipeline",
    }
    assert expected[damage] in kgen(f"{COMMAND} -m model", code=2).err


@pytest.mark.parametrize(
    ("refiner", "channels", "count"),
    [(False, 4, 2_567_463_684), (False, 9, 2_567_478_084), (True, 4, 2_259_526_660)],
)
def test_full_size_unets_have_the_published_parameter_counts(refiner, channels, count):
    with init_empty_weights():
        assert random_models.build_sdxl_unet(True, refiner, channels).num_parameters() == count


@pytest.mark.parametrize("resample", [2, 3])
def test_preprocessing_on_the_device_matches_transformers(photo, home, resample):
    reference_processor = transformers.DPTImageProcessorPil(
        size={"height": 48, "width": 48}, resample=resample, image_std=[0.2, 0.3, 0.4]
    )
    reference_processor.save_pretrained(home)
    actual = Preprocessor(read_preprocessor_config(home), CPU)(pil_to_tensor(photo, CPU))
    torch.testing.assert_close(
        actual, reference_processor(photo, return_tensors="pt").pixel_values, atol=0.03, rtol=0
    )


@needs_reference_files
@pytest.mark.parametrize("name", ["dpt-swinv2-tiny-256", "dpt-hybrid-midas"])
def test_full_size_midas_runs(photo, name):
    directory = Path(
        shutil.copytree(SHARED_DIRECTORY / "configs" / name, "midas", copy_function=shutil.copyfile)
    )
    directory.chmod(0o755)
    module = transformers.DPTForDepthEstimation(
        transformers.DPTConfig(**json.loads((directory / "config.json").read_bytes()))
    )
    if "hybrid" in name:  # The Hub has this model only as a pickle.
        torch.save(module.state_dict(), directory / "pytorch_model.bin")
    else:
        module.save_pretrained(directory)
    disparity = DepthModel(directory, ModelManager(RuntimeConfig(device="cpu")))(
        pil_to_tensor(photo, CPU)
    )
    assert disparity.shape == (1, 1, 64, 128) and disparity.min() >= 0


def test_text_encoders_are_released_after_encoding():
    model = load_model_family(BUILT_IN_DIRECTORY)
    model.precompute_prompt_embeds([PromptPair("a lake", "fog"), PromptPair("hills")], Size(64, 64))
    assert not any(map(model.model_manager.is_resident, model.text_encoder_components))
    assert model.get_prompt_embeds("hills")["context"].shape == (77, 80)


def test_large_checkpoint_may_have_unexpected_keys(kgen, sdxl, monkeypatch):
    model = Path(shutil.copytree(sdxl, "model"))
    weights = next(model.glob("unet/*.safetensors"))
    modify_weights(weights, lambda tensors: tensors.update(extra=torch.ones(2)))
    monkeypatch.setattr("kgen.models.components.LARGE_MODEL_BYTES", 0)
    command = "txt2img fog -s 1 --steps 2 --size 32x32 --device cpu -m"
    assert get_max_pixel_difference(kgen(command, model).image, kgen(command, sdxl).image) == 0
