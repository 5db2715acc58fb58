"""Single-file transformers: in the original format, in fp8, and as GGUF."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode

from kgen.models.catalog import MODELS
from kgen.models.checkpoints.checkpoint import find_model
from kgen.models.quantized_weights import TransformerFile
from tests.flow_models import (
    FLAGS,
    MIN_MISMATCH_DIFFERENCE,
    create_peft_key_formatter,
    load_klein_in_original_format,
    load_reference_pipeline,
    load_transformer_weights,
    run_reference_pipeline,
    write_gguf,
    write_lora,
)
from tests.mock_devices import force_disk_offload
from tests.support import CPU, get_max_pixel_difference, load_model_family

CHECKPOINT_PATH = "model/own.safetensors"
COMMAND = f"txt2img {FLAGS} --size 64x64 -m"
REFERENCE_KWARGS = {"num_inference_steps": 4, "guidance_scale": 1, "width": 64, "height": 64}


@pytest.fixture
def weights(klein):
    """Copy the model without its transformer weights, and return those in the original format."""
    shutil.copytree(klein, "model")
    next(Path("model/transformer").glob("*.safetensors")).unlink()
    return load_klein_in_original_format(klein)


def quantize_to_fp8(weights, scale_name, per_row=False):
    """Return the fp8 state dict with its scales, and the dequantized equivalent."""
    quantized, dequantized = dict(weights), dict(weights)
    for name, weight in weights.items():
        if weight.ndim == 2:
            scale = (weight.abs().amax(1, True) if per_row else weight.abs().max()).float() / 448
            quantized[name] = (weight.float() / scale).to(torch.float8_e4m3fn)
            quantized[name.removesuffix("weight") + scale_name] = scale
            quantized[name.removesuffix("weight") + "input_scale"] = torch.ones(())
            dequantized[name] = quantized[name].float() * scale
    return quantized, dequantized


def generate_reference_image(klein, source, **options):
    transformer = diffusers.Flux2Transformer2DModel.from_single_file(
        source, config=str(klein), subfolder="transformer", dtype=torch.float32, **options
    )
    return run_reference_pipeline(
        load_reference_pipeline("Flux2Klein", klein, transformer=transformer), **REFERENCE_KWARGS
    )


@pytest.mark.parametrize("layout", ["authors", "comfy", "diffusers"])
def test_single_file_matches_its_directory(kgen, klein, weights, layout):
    if layout == "comfy":
        weights = {f"model.diffusion_model.{name}": tensor for name, tensor in weights.items()}
    save_file(
        load_transformer_weights(klein) if layout == "diffusers" else weights, CHECKPOINT_PATH
    )
    assert (
        get_max_pixel_difference(kgen(COMMAND, CHECKPOINT_PATH).image, kgen(COMMAND, klein).image)
        == 0
    )


@pytest.mark.parametrize(
    ("scale_name", "per_row"),
    [("weight_scale", False), ("scale_weight", False), ("weight_scale", True)],
)
def test_fp8_with_scales(kgen, klein, weights, scale_name, per_row):
    quantized, dequantized = quantize_to_fp8(weights, scale_name, per_row)
    save_file(quantized, CHECKPOINT_PATH)
    assert (
        get_max_pixel_difference(
            kgen(COMMAND, CHECKPOINT_PATH).image, generate_reference_image(klein, dequantized)
        )
        <= 1
    )


def test_plain_fp8(kgen, klein, weights):
    save_file(
        {name: tensor.to(torch.float8_e4m3fn) for name, tensor in weights.items()}, CHECKPOINT_PATH
    )
    assert (
        get_max_pixel_difference(
            kgen(COMMAND, CHECKPOINT_PATH).image, generate_reference_image(klein, CHECKPOINT_PATH)
        )
        <= 1
    )


class FakeMps(TorchFunctionMode):
    """Rejects fp8 as MPS does, and otherwise substitutes the meta device for MPS."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.to and arguments[1:] == (torch.device("mps"),):
            if arguments[0].is_floating_point() and arguments[0].itemsize == 1:
                raise TypeError(f"the MPS backend does not support {arguments[0].dtype}")
            return arguments[0].to("meta")
        return function(*arguments, **options or {})


@pytest.mark.parametrize("resident_bytes", [0, 10**6])
@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fn])
def test_fp8_is_dequantized_before_it_moves_to_mps(dtype, resident_bytes):
    name, path = "proj_out.weight", Path("fp8.safetensors")
    save_file({name: torch.ones(4, 2).to(dtype), f"{name}_scale": torch.tensor(3.0)}, path)
    weights = TransformerFile(path, dict, {name: torch.empty(4, 2)})
    with FakeMps():
        weight = weights.to_device(torch.device("mps"), resident_bytes)[name]
    assert (weight.device.type, weight.dtype, weight.shape) == ("meta", torch.float32, (4, 2))
    assert torch.equal(weights.to_device(CPU, resident_bytes)[name], torch.full((4, 2), 3.0))


def test_gguf_matches_diffusers(kgen, klein, weights):
    write_gguf(weights, "model/own.gguf", "Q4_0")
    actual = kgen(COMMAND, "model/own.gguf").image
    config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    assert (
        get_max_pixel_difference(
            actual, generate_reference_image(klein, "model/own.gguf", quantization_config=config)
        )
        <= 1
    )
    assert get_max_pixel_difference(actual, kgen(COMMAND, klein).image) > MIN_MISMATCH_DIFFERENCE


def test_lora_applies_to_offloaded_quantized_weights(kgen, klein, weights, monkeypatch):
    write_gguf(weights, "model/own.gguf")
    write_lora(
        load_transformer_weights(klein), "a.safetensors", create_peft_key_formatter("transformer")
    )
    expected = kgen(COMMAND, "model/own.gguf", "--lora", "a.safetensors").image
    force_disk_offload(monkeypatch, resident_fraction=0.1)
    assert (
        get_max_pixel_difference(
            kgen(COMMAND, "model/own.gguf", "--lora", "a.safetensors").image, expected
        )
        <= 1
    )


def test_resident_quantized_weights_are_read_once(weights):
    write_gguf(weights, "model/own.gguf")
    lazy_weights = load_model_family("model/own.gguf").denoiser_component.weights
    expected, resident_weights = (
        dict(lazy_weights),
        lazy_weights.to_device(CPU, lazy_weights.quantized_bytes),
    )
    assert 0 < lazy_weights.quantized_bytes < 2 * sum(lazy_weights.element_counts.values())
    Path("model/own.gguf").unlink()
    torch.testing.assert_close(dict(resident_weights), expected, atol=0, rtol=0)


def test_standalone_transformer_uses_catalog_components():
    signature_tensor = torch.zeros(9216, 3072, dtype=torch.float8_e4m3fn)
    save_file({"single_stream_modulation.lin.weight": signature_tensor}, "own.safetensors")
    model = find_model("own.safetensors")
    assert (model.source, model.steps) == (MODELS["flux2-klein"].source, 4)


def test_unsupported_files_are_rejected(kgen, weights):
    def get_error(path):
        return kgen(COMMAND, path, code=2).err

    save_file(weights, "alone.safetensors")
    assert "of another size" in get_error("alone.safetensors")
    write_gguf({"token_embd.weight": torch.zeros(2, 32)}, "llama.gguf")
    assert "should be a transformer of" in get_error("llama.gguf")
    write_gguf(weights, "model/cut.gguf")
    Path("model/cut.gguf").write_bytes(Path("model/cut.gguf").read_bytes()[:-3000])
    assert "no whole GGUF file" in get_error("model/cut.gguf")
    write_gguf(weights, "model/odd.gguf", "MXFP4")
    assert "quantized as MXFP4" in get_error("model/odd.gguf")
    name, quantized = "img_in.weight", quantize_to_fp8(weights, "weight_scale")[0]
    for overrides, cause in (
        ({name: weights[name].to(torch.int8)}, "integers"),
        ({f"{name}_scale": torch.ones(32, 4)}, "scaled blocks"),
        ({name: quantized[name][:, :64].contiguous()}, "lacks 1 of its weights"),
        ({"single_blocks.0.other.weight": torch.ones(2)}, "a layer that its family lacks"),
    ):
        save_file(quantized | overrides, CHECKPOINT_PATH)
        assert cause in get_error(CHECKPOINT_PATH)


@pytest.mark.parametrize(("group_size", "marks_header"), [(0, False), (16, False), (4, True)])
def test_comfyui_int8_file_matches_its_dequantized_weights(kgen, weights, group_size, marks_header):
    block = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2
    rotation = {0: torch.eye(1), 4: block, 16: torch.kron(block, block)}[group_size]
    marker = {"format": "int8_tensorwise", "convrot": group_size > 0}
    marker["convrot_groupsize"] = group_size or 256
    quantized, dequantized, markers = dict(weights), dict(weights), {}
    for name, weight in weights.items():
        if weight.ndim == 2 and "blocks" in name:
            rotated = (weight.float().unflatten(1, (-1, len(rotation))) @ rotation.T).flatten(1)
            quantized[f"{name}_scale"] = scale = rotated.abs().amax(1, True) / 127
            quantized[name] = (rotated / scale).round().to(torch.int8)
            groups = (quantized[name] * scale).unflatten(1, (-1, len(rotation)))
            dequantized[name] = (groups @ rotation).flatten(1)
            markers[name.removesuffix(".weight")] = marker
    metadata = {"_quantization_metadata": json.dumps({"layers": markers})} if marks_header else None
    for layer in () if marks_header else markers:
        quantized[f"{layer}.comfy_quant"] = torch.tensor([*json.dumps(marker).encode()]).byte()
    save_file(quantized, CHECKPOINT_PATH, metadata)
    save_file(dequantized, "model/dequantized.safetensors")
    expected = kgen(COMMAND, "model/dequantized.safetensors").image
    assert get_max_pixel_difference(kgen(COMMAND, CHECKPOINT_PATH).image, expected) == 0
