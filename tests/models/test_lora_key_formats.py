"""LoRAs for every parameter of klein, Z-Image and Wan, in each tool's key format.

The expected weights are computed manually in the original layout, and then renamed by diffusers'
converter for whole checkpoints, which shares nothing with kgen's key tables.
"""

import copy
import math
from pathlib import Path
from typing import NamedTuple

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from safetensors.torch import save_file

from kgen.models.lora.key_mapping import LayerNames
from kgen.models.lora.matching import match_lora
from kgen.models.lora.merging import LoraSet, LoraStateDict
from kgen.recipes.loras import Lora
from tests.flow_models import (
    MIN_MISMATCH_DIFFERENCE,
    convert_to_original_keys,
    load_klein_in_original_format,
    load_transformer_weights,
)
from tests.support import CPU, create_generator, get_max_pixel_difference
from tests.video_models import read_frame_directory

FILE, WEIGHT, RANK, ALPHA = "a.safetensors", 0.7, 2, 3.0
CLASS_NAMES = {
    "klein": "Flux2Transformer2DModel",
    "z_image": "ZImageTransformer2DModel",
    "wan": "WanTransformer3DModel",
}
Z_IMAGE_RENAMES = {
    r"all_(\w+)\.2-1": r"\1",
    r"attention\.to_[qkv]": "attention.qkv",
    r"to_out\.0": "out",
    r"norm_([qk])": r"\1_norm",
}
WAN_RENAMES = {
    "attn1": "self_attn",
    "attn2": "cross_attn",
    r"to_out\.0": "o",
    "to_([qkv])": r"\1",
    r"net\.(\d)(\.proj)?": r"\1",
    "norm2": "norm3",
    r"condition_embedder\.(\w+)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(\w+)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
    "^proj_out": "head.head",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
}


class KeyFormat(NamedTuple):
    prefix: str
    kind: str = "lora"
    factor_names: tuple[str, str] = ("lora_down.weight", "lora_up.weight")
    has_alpha: bool = True
    uses_diffusers_names: bool = False


PEFT = "lora_A.weight", "lora_B.weight"
PEFT_STATE = "lora_A.default.weight", "lora_B.default.weight"
KEY_FORMATS = {
    "comfyui": KeyFormat("diffusion_model."),
    "lightx2v": KeyFormat("diffusion_model.", "diff_m", has_alpha=False),
    "ai-toolkit": KeyFormat("diffusion_model.", "lora", PEFT, has_alpha=False),
    "ai-toolkit-alpha": KeyFormat("diffusion_model.", "lora", PEFT),
    "ai-toolkit-dora": KeyFormat("diffusion_model.", "magnitude", PEFT, has_alpha=False),
    "ai-toolkit-lokr": KeyFormat("diffusion_model.", "lokr", has_alpha=False),
    "musubi": KeyFormat("lora_unet_"),
    "musubi-loha": KeyFormat("lora_unet_", "loha"),
    "musubi-lokr": KeyFormat("lora_unet_", "lokr"),
    "musubi-diffusers-names": KeyFormat("lora_unet_", uses_diffusers_names=True),
    "videox-fun": KeyFormat("lora_unet__"),
    "lycoris-dora": KeyFormat("lycoris_", "dora_scale"),
    "lycoris-dora-on-inputs": KeyFormat("lycoris_", "input_dora_scale"),
    "simpletuner-lokr": KeyFormat("lycoris_", "lokr", uses_diffusers_names=True),
    "diffsynth": KeyFormat("", "lora", PEFT_STATE, has_alpha=False),
    "diffsynth-pipeline": KeyFormat("pipe.dit.", "lora", PEFT_STATE, has_alpha=False),
    "peft": KeyFormat("base_model.model.", "lora", PEFT, has_alpha=False),
    "onetrainer": KeyFormat("lora_transformer_", uses_diffusers_names=True),
    "diffusers": KeyFormat("transformer.", "lora", PEFT, False, uses_diffusers_names=True),
}


class TransformerFixture(NamedTuple):
    directory: Path
    module: torch.nn.Module
    original_weights: dict[str, torch.Tensor]


@pytest.fixture(scope="module", params=CLASS_NAMES)
def model(request, video_model_factory):
    name = request.param
    directory = video_model_factory("TI2V") if name == "wan" else request.getfixturevalue(name)
    module = getattr(diffusers, CLASS_NAMES[name]).from_pretrained(directory / "transformer")
    if name == "klein":
        weights = load_klein_in_original_format(directory)
    else:
        renames = WAN_RENAMES if name == "wan" else Z_IMAGE_RENAMES
        weights = convert_to_original_keys(load_transformer_weights(directory), renames)
    return TransformerFixture(
        directory, module.float(), {key: t.float() for key, t in weights.items()}
    )


def create_matrix_adapter(weight, key_format, sample_tensor):
    """Return one layer's tensors by suffix, and `weight` with them merged."""
    row_count, column_count = weight.flatten(1).shape
    up, down = sample_tensor(row_count, RANK), sample_tensor(RANK, column_count)
    if key_format.kind == "loha":
        second_up, second_down = (
            10 * sample_tensor(row_count, RANK),
            sample_tensor(RANK, column_count),
        )
        tensors = {"hada_w1_a": up, "hada_w1_b": down}
        tensors |= {"hada_w2_a": second_up, "hada_w2_b": second_down}
        delta = (up @ down) * (second_up @ second_down)
    elif key_format.kind == "lokr":
        outer = 5 * sample_tensor(math.gcd(row_count, 4), math.gcd(column_count, 4))
        up, down = up[:: len(outer)].contiguous(), down[:, :: outer.shape[1]].contiguous()
        factors = {"lokr_w2_a": up, "lokr_w2_b": down}
        tensors = {"lokr_w1": outer} | (factors if key_format.has_alpha else {"lokr_w2": up @ down})
        delta = torch.kron(outer, up @ down)
    else:
        factors = down.view(RANK, *weight.shape[1:]), up.view(*up.shape, *[1] * (weight.ndim - 2))
        tensors, delta = dict(zip(key_format.factor_names, factors, strict=True)), up @ down
    scale = ALPHA / RANK if key_format.has_alpha else 1
    if key_format.has_alpha:
        tensors["alpha"] = torch.tensor(ALPHA)
    merged = weight + WEIGHT * scale * delta.view_as(weight)
    if key_format.kind in ("magnitude", "dora_scale", "input_dora_scale"):
        kept_axis = int(key_format.kind == "input_dora_scale")
        axes = [axis for axis in range(weight.ndim) if axis != kept_axis]
        norm = torch.linalg.vector_norm(merged, dim=axes, keepdim=True)
        magnitude = norm * (1 + sample_tensor(*norm.shape))
        stored = magnitude.flatten() if key_format.kind == "magnitude" else magnitude
        tensors[key_format.kind.removeprefix("input_")] = stored
        merged = merged * magnitude / norm
    return tensors, merged


def write_lora_in_format(model, key_format):
    """Write FILE with a delta for every parameter, and return the expected state dict."""
    generator, tensors, expected = create_generator(0), {}, {}

    def sample_tensor(*shape):
        return 0.2 * torch.randn(shape, generator=generator)

    weights = (
        model.module.state_dict() if key_format.uses_diffusers_names else model.original_weights
    )
    for name, weight in weights.items():
        layer = name.removesuffix(".weight").removesuffix(".bias")
        if name.endswith(".weight") and weight.ndim > 1:
            by_suffix, expected[name] = create_matrix_adapter(weight, key_format, sample_tensor)
        else:
            delta, suffix = (
                sample_tensor(*weight.shape),
                "diff_b" if name.endswith("bias") else "diff",
            )
            if key_format.kind == "diff_m" and name.endswith(".modulation"):
                layer, suffix = layer.removesuffix(".modulation"), "diff_m"
            by_suffix, expected[name] = {suffix: delta}, weight + WEIGHT * delta
        layer = layer.replace(".", "_") if key_format.prefix.endswith("_") else layer
        tensors |= {f"{key_format.prefix}{layer}.{suffix}": t for suffix, t in by_suffix.items()}
    save_file(tensors, FILE)
    if not key_format.uses_diffusers_names:
        convert = SINGLE_FILE_LOADABLE_CLASSES[type(model.module).__name__]
        expected = convert["checkpoint_mapping_fn"](expected)
    return tensors.keys(), expected


@pytest.mark.parametrize("key_format", KEY_FORMATS)
def test_every_tensor_is_merged_into_the_right_rows(model, key_format):
    keys, expected = write_lora_in_format(model, KEY_FORMATS[key_format])
    lora, original = Lora(FILE, WEIGHT, WEIGHT), model.module.state_dict()
    matches, skipped = match_lora(lora, LayerNames(model.module), "transformer")
    assert {key for match in matches for key in match.get_keys()} == keys and not skipped

    module = copy.deepcopy(model.module)
    offloaded = dict(LoraStateDict(original, LoraSet([lora], module, "transformer"), CPU))
    LoraSet([lora], module, "transformer").merge_weights()
    assert expected.keys() == original.keys()
    for name, resident in module.state_dict().items():
        assert torch.allclose(resident, expected[name], atol=1e-5), name
        assert torch.equal(resident, offloaded[name]), name
        assert not torch.allclose(resident, original[name], atol=1e-3), name


def test_image_matches_same_delta_in_diffusers_keys(kgen, model):
    def generate_image(name, flags=""):
        is_video = isinstance(model.module, diffusers.WanTransformer3DModel)
        task = "txt2vid --frames 1" if is_video else "txt2img"
        command = f"{task} fox -s 3 --steps 1 --guidance 1 --size 32x32 -o {name}/ {flags} -m"
        assert "not applied" not in kgen(command, model.directory).err
        return read_frame_directory(name)

    _, expected = write_lora_in_format(model, KEY_FORMATS["lightx2v"])
    deltas = {}
    for name, weight in model.module.state_dict().items():
        layer = name.removesuffix(".weight").removesuffix(".bias")
        suffix = "diff_b" if name.endswith(".bias") else "diff"
        deltas[f"transformer.{layer}.{suffix}"] = expected[name] - weight
    save_file(deltas, "reference.safetensors")
    image = generate_image("authors", f"--lora {FILE}:{WEIGHT}")
    assert (
        get_max_pixel_difference(image, generate_image("reference", "--lora reference.safetensors"))
        <= 1
    )
    assert get_max_pixel_difference(image, generate_image("plain")) > MIN_MISMATCH_DIFFERENCE
