"""Compares the merged weights of each LoRA type and key format with peft or diffusers."""

import copy
import json
import re
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers import loaders
from safetensors.torch import save_file
from torch import nn

from kgen.errors import InputError
from kgen.models.lora.merging import LoraSet, LoraStateDict
from kgen.recipes.loras import Lora
from tests.model_files import convert_unet_key_to_ldm
from tests.reference_pipelines import FLAGS, load_reference_pipeline, run_reference_pipeline
from tests.support import CPU, create_generator, get_max_pixel_difference

FILE = "a.safetensors"
ADAPTER_CONFIGS = {
    "lora": (peft.LoraConfig, {"lora_alpha": 6}),
    "rslora": (peft.LoraConfig, {"use_rslora": True, "alpha_pattern": {"to_k": 1, "^conv_in": 9}}),
    "dora": (peft.LoraConfig, {"lora_alpha": 6, "use_dora": True}),
    "loha": (peft.LoHaConfig, {"alpha": 6}),
    "loha-tucker": (peft.LoHaConfig, {"alpha": 6, "use_effective_conv2d": True}),
    "lokr": (peft.LoKrConfig, {"alpha": 6, "decompose_both": True, "rank_pattern": {"to_q": 64}}),
    "lokr-tucker": (peft.LoKrConfig, {"alpha": 6, "use_effective_conv2d": True}),
}


@pytest.fixture(scope="module")
def unet():
    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32, 32),
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        cross_attention_dim=24,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=40,
    )


def find_layer_names(module, pattern=""):
    return [
        name
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and re.search(pattern, name)
    ]


def add_random_adapter(module, kind, pattern=""):
    """Return a copy of `module` with a random adapter on each layer that matches `pattern`."""
    config_class, options = ADAPTER_CONFIGS[kind]
    config = config_class(r=2, target_modules=find_layer_names(module, pattern), **options)
    model, generator = peft.get_peft_model(copy.deepcopy(module), config), create_generator(0)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            noise = torch.randn(weight.shape, generator=generator) * 0.2
            weight.data = weight.data * (1 + noise / 2) if "magnitude" in name else noise
    return model


def get_adapter_state_dict(model):
    state = peft.get_peft_model_state_dict(model)
    return {key.removeprefix("base_model.model."): tensor for key, tensor in state.items()}


def get_merged_weights(module, component="unet", weight=1, file=FILE):
    """Return the merged weights through the state dict that an offloaded module uses."""
    loras = LoraSet([Lora(file, weight, weight)], copy.deepcopy(module).to("meta"), component)
    return dict(LoraStateDict(module.state_dict(), loras, CPU))


def assert_merged_weights_match(actual, expected, baseline):
    expected = {
        name.replace(".base_layer", ""): tensor for name, tensor in expected.state_dict().items()
    }
    assert all(torch.allclose(actual[name], expected[name], atol=2e-5) for name in actual)
    assert (
        max((actual[name] - tensor).abs().max() for name, tensor in baseline.state_dict().items())
        > 1e-2
    )


def convert_to_kohya_keys(state, prefix, rename=str):
    roles = {"lora_A": "lora_down", "lora_B": "lora_up", "lora_magnitude_vector": "dora_scale"}
    tensors = {}
    for key, value in state.items():
        layer, role, suffix = re.fullmatch(r"(.*)\.((?:lora|hada|lokr)_\w+)(.*)", key).groups()
        stem = prefix + rename(layer).replace(".", "_")
        if role == "lora_magnitude_vector":
            value = value.reshape(-1, *[1] * max(1, value.ndim - 1))
        tensors[f"{stem}.{roles.get(role, role)}{suffix}"] = value
        tensors[f"{stem}.alpha"] = torch.tensor(6)
    return tensors


@pytest.mark.parametrize("kind", ADAPTER_CONFIGS)
def test_peft_adapter_matches_peft_merge(unet, kind):
    model = add_random_adapter(unet, kind, "^(conv_in|add_emb|mid_block)")
    model.save_pretrained("made")
    assert_merged_weights_match(
        get_merged_weights(unet, file="made/adapter_model.safetensors"),
        model.merge_and_unload(),
        unet,
    )


@pytest.mark.parametrize(
    ("kind", "ldm"), [("lora", False), ("lora", True), ("dora", True), ("loha-tucker", False)]
)
def test_full_unet_in_kohya_key_format(unet, kind, ldm):
    model, names = add_random_adapter(unet, kind), find_layer_names(unet)
    rename = (lambda name: convert_unet_key_to_ldm(name, names)) if ldm else str
    save_file(convert_to_kohya_keys(get_adapter_state_dict(model), "lora_unet_", rename), FILE)
    assert_merged_weights_match(get_merged_weights(unet), model.merge_and_unload(), unet)


def convert_to_processor_key(key):
    key = re.sub(r"(to_[qkv]|to_out)(\.0)?\.lora_", r"processor.\1_lora.", key)
    return key.replace(".A.", ".down.").replace(".B.", ".up.")


@pytest.mark.parametrize(
    "format_key",
    [
        convert_to_processor_key,
        lambda key: "unet." + convert_to_processor_key(key),
        "unet.unet.{}".format,
        "base_model.model.{}".format,
        "unet.base_model.model.{}".format,
        lambda key: key.replace(".weight", ".default.weight"),
        lambda key: "unet." + key.replace("_A.", ".down.").replace("_B.", ".up."),
    ],
)
def test_key_formats(unet, format_key):
    model = add_random_adapter(unet, "lora", r"mid_block.*attn\d")
    # The two factors together are scaled by alpha / rank.
    tensors = {
        format_key(key): tensor * 3**0.5 for key, tensor in get_adapter_state_dict(model).items()
    }
    save_file(tensors | {"bundle_emb.ink.clip_l": torch.ones(2, 8)}, FILE)
    assert_merged_weights_match(get_merged_weights(unet), model.merge_and_unload(), unet)


@pytest.mark.parametrize(
    "format_keys",
    [
        lambda state: convert_to_kohya_keys(state, "lora_te2_text_model_"),
        lambda state: {
            "text_encoder_2.text_model."
            + re.sub(r"(\w+)_proj\.lora_A", r"to_\1_lora.down", key)
            .replace("q_proj.lora_B", "to_q_lora.up")
            .replace("out_proj.lora_B", "to_out_lora.up"): tensor * 3**0.5
            for key, tensor in state.items()
        },
    ],
)
def test_text_encoders(format_keys):
    config = transformers.CLIPTextConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    clip = transformers.CLIPTextModel(config)
    model = add_random_adapter(clip, "lora", "(q|out)_proj")
    save_file(format_keys(get_adapter_state_dict(model)), FILE)
    assert_merged_weights_match(
        get_merged_weights(clip, "text_encoder_2"), model.merge_and_unload(), clip
    )
    assert all(
        torch.equal(tensor, clip.state_dict()[n])
        for n, tensor in get_merged_weights(clip, "text_encoder").items()
    )


def test_scaled_dora_matches_diffusers_and_zero_weight_is_noop(kgen, sdxl):
    pipeline, command = (
        load_reference_pipeline("StableDiffusionXL", sdxl),
        f"txt2img {FLAGS} --sampler euler --size 64x64",
    )
    state = get_adapter_state_dict(add_random_adapter(pipeline.unet, "dora", "to_[qv]$"))
    save_file({f"unet.{key}": tensor for key, tensor in state.items()}, FILE)
    pipeline.load_lora_weights(".", weight_name=FILE, adapter_name="a")
    pipeline.set_adapters("a", 0.7)
    actual, baseline = (
        kgen(f"{command} --lora {FILE}:0.7 -m", sdxl).image,
        kgen(f"{command} -m", sdxl).image,
    )
    assert (
        get_max_pixel_difference(actual, run_reference_pipeline(pipeline, width=64, height=64))
        <= 1
        < get_max_pixel_difference(actual, baseline)
    )
    assert (
        get_max_pixel_difference(kgen(f"{command} --lora {FILE}:0 -m", sdxl).image, baseline) == 0
    )


def test_lycoris_only_formats_match_manual_computation():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(6, 4), nn.Linear(6, 4), nn.LayerNorm(4))
    down, mid, up = torch.randn(2, 3, 1, 1), torch.randn(2, 2, 3, 3), torch.randn(4, 2, 1, 1)
    left_factor, right_factor, magnitudes = torch.randn(2, 2), torch.randn(2, 3), torch.rand(1, 6)
    tensors = {
        "0.lora_down.weight": down, "0.lora_mid.weight": mid, "0.lora_up.weight": up,
        "1.lokr_w1": left_factor, "1.lokr_w2": right_factor, "1.alpha": torch.tensor(1e10),
        "2.lokr_w1": left_factor, "2.lokr_w2": right_factor, "2.dora_scale": magnitudes,
        "3.w_norm": torch.ones(4), "3.b_norm": torch.ones(4),
    }  # fmt: skip
    save_file({f"lora_unet_{key}": tensor.clone() for key, tensor in tensors.items()}, FILE)
    actual, pixels = get_merged_weights(module, weight=0.5), torch.randn(1, 3, 5, 5)
    conv = nn.functional.conv2d
    expected = conv(pixels, module[0].weight) + conv(conv(conv(pixels, down), mid), up) / 2
    assert torch.allclose(conv(pixels, actual["0.weight"]), expected, atol=1e-4)
    assert torch.allclose(
        actual["1.weight"], module[1].weight + torch.kron(left_factor, right_factor) / 2
    )
    assert torch.allclose(actual["2.weight"].norm(dim=0), magnitudes[0])
    assert (actual["3.weight"].tolist(), actual["3.bias"].tolist()) == ([1.5] * 4, [0.5] * 4)


def build_klein():
    return diffusers.Flux2Transformer2DModel(
        num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=16, axes_dims_rope=[4] * 4,
    )  # fmt: skip


def build_z_image():
    return diffusers.ZImageTransformer2DModel(
        dim=32, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=16,
        axes_dims=[8, 4, 4], axes_lens=[64] * 3,
    )  # fmt: skip


def build_wan():
    return diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=16, text_dim=16, ffn_dim=32, num_layers=1
    )


def get_factor_shapes(layer, outputs=32, names=("lora_A", "lora_B")):
    return {f"{layer}.{names[0]}.weight": (2, 32), f"{layer}.{names[1]}.weight": (outputs, 2)}


KOHYA, QKV = ("lora_down", "lora_up"), "diffusion_model.double_blocks.0.img_attn.qkv"
WAN_Q, Z_OUT = "diffusion_model.blocks.0.self_attn.q", "diffusion_model.layers.0.attention.out"


@pytest.mark.parametrize(
    ("build", "mixin", "shapes"),
    [
        (build_klein, "Flux2", get_factor_shapes("transformer.transformer_blocks.0.attn.to_q")),
        (
            build_klein,
            "Flux2",
            get_factor_shapes(QKV, 96)
            | get_factor_shapes("diffusion_model.final_layer.adaLN_modulation.1", 64),
        ),
        (
            build_klein,
            "Flux2",
            get_factor_shapes("lora_unet_double_blocks_0_txt_attn_qkv", 96, KOHYA),
        ),
        (
            build_z_image,
            "ZImage",
            get_factor_shapes("lora_unet_layers_0_attention_to_k", 32, KOHYA),
        ),
        (build_z_image, "ZImage", get_factor_shapes(Z_OUT, 32, KOHYA) | {f"{Z_OUT}.alpha": ()}),
        (build_wan, "Wan", get_factor_shapes(WAN_Q, 32, KOHYA) | {f"{WAN_Q}.diff_b": (32,)}),
    ],
)
def test_transformers_match_diffusers(build, mixin, shapes):
    torch.manual_seed(0)
    module, convert = build(), getattr(loaders, f"{mixin}LoraLoaderMixin").lora_state_dict
    save_file({key: torch.rand(shape) for key, shape in shapes.items()}, FILE)
    expected = copy.deepcopy(module)
    expected.load_lora_adapter(convert(".", weight_name=FILE))
    expected.fuse_lora(0.5)
    assert_merged_weights_match(get_merged_weights(module, "transformer", 0.5), expected, module)


def test_fused_lokr_is_split_by_rows():
    module, left_factor, right_factor = build_klein(), torch.rand(4, 4), torch.rand(24, 8)
    save_file({f"{QKV}.lokr_w1": left_factor, f"{QKV}.lokr_w2": right_factor}, FILE)
    actual = get_merged_weights(module, "transformer")
    names = [f"transformer_blocks.0.attn.to_{projection}.weight" for projection in "qkv"]
    delta = torch.cat([actual[name] - module.get_parameter(name) for name in names])
    assert torch.allclose(delta, torch.kron(left_factor, right_factor), atol=1e-6)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (get_factor_shapes("lora_unet_input_blocks_4_1_proj_in", 32, KOHYA), "does not fit"),
        (
            get_factor_shapes("transformer.x_embedder", 128),
            r"x_embedder.weight: it is \[128, 32\], not \[32, 128\]",
        ),
    ],
)
def test_mismatched_lora_is_rejected_before_loading_weights(shapes, message):
    save_file({key: torch.rand(shape) for key, shape in shapes.items()}, FILE)
    with pytest.raises(InputError, match=message):
        LoraSet([Lora(FILE)], build_klein().to("meta"), "transformer")


def test_nonfinite_weights_and_corrupt_config_are_reported():
    module, tensors = nn.Sequential(nn.Linear(32, 32)), get_factor_shapes("0")
    save_file({key: torch.full(shape, torch.nan) for key, shape in tensors.items()}, FILE)
    with pytest.raises(InputError, match="not finite"):
        get_merged_weights(module)
    Path(FILE).rename("adapter_model.safetensors")
    Path("adapter_config.json").write_text(json.dumps([]))
    with pytest.raises(InputError, match=r"adapter_config\.json is damaged"):
        get_merged_weights(module, file="adapter_model.safetensors")
