"""Keys that are skipped with a note, and the choice of Wan's expert."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from kgen.errors import InputError
from kgen.models.families.factory import create_model_family
from kgen.models.lora.experts import HIGH_NOISE, LOW_NOISE, find_named_expert
from kgen.models.lora.notes import _abbreviate_names, collect_lora_notes
from kgen.recipes.loras import Lora
from tests.flow_models import load_transformer_weights
from tests.support import create_generator, load_model_family

FILE = "a.safetensors"


def create_factors(layer, shape, seed=0, names=("lora_down.weight", "lora_up.weight")):
    generator = create_generator(seed)
    down, up = (torch.randn(s, generator=generator) for s in [(2, shape[1]), (shape[0], 2)])
    return {f"{layer}.{names[0]}": down, f"{layer}.{names[1]}": up}


def compute_product(factors):
    down, up = factors.values()
    return up @ down


def open_with_lora(directory, tensors, file=FILE, metadata=None):
    """Return the model with `tensors` as its LoRA, and the notes about it."""
    save_file(tensors, file, metadata)
    base_model = load_model_family(directory, precision="fp32")
    model = create_model_family(
        replace(base_model.checkpoint, loras=(Lora(file),)), base_model.model_manager
    )
    return model, collect_lora_notes(
        model.checkpoint, model.denoiser_component, model.text_encoder_components
    )


def get_weight_deltas(model, component=None):
    """Return the merged weights minus the stored ones, for those that differ."""
    component = component or model.denoiser_component
    merged = model.model_manager.get_module(component).state_dict()
    deltas = {name: weight - component.weights[name].float() for name, weight in merged.items()}
    return {name: delta for name, delta in deltas.items() if delta.any()}


def assert_deltas_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.fixture
def wan_query_shape(video_model_factory):
    return load_transformer_weights(video_model_factory("T2V"))["blocks.0.attn1.to_q.weight"].shape


def test_a_wan_image_lora_skips_the_layers_that_the_model_lacks(
    video_model_factory, wan_query_shape
):
    width = wan_query_shape[0]
    query = create_factors("diffusion_model.blocks.0.self_attn.q", wan_query_shape)
    extra = {
        "img_emb.proj.0.diff": torch.ones(4),
        "patch_embedding.diff": torch.ones(width, 36, 1, 2, 2),
        "patch_embedding.diff_b": torch.ones(width),
        "blocks.1.diff_m": torch.ones(6, width),
    }
    for index in range(2):
        extra |= create_factors(f"blocks.{index}.cross_attn.k_img", wan_query_shape)
        extra[f"blocks.{index}.cross_attn.norm_k_img.diff"] = torch.ones(width)
    tensors = query | {f"diffusion_model.{key}": tensor for key, tensor in extra.items()}
    model, notes = open_with_lora(video_model_factory("T2V"), tensors)
    assert [note.replace("diffusion_model.", "") for note in notes[1:]] == [
        f"{FILE}: 7 tensors are not applied, since the model has no such layer: "
        "blocks.{0..1}.cross_attn.k_img, blocks.{0..1}.cross_attn.norm_k_img.diff, "
        "img_emb.proj.0.diff",
        f"{FILE}: 1 tensor is not applied, since the layer has 16 input channels in this model, "
        "not 36: patch_embedding.diff",
    ]
    expected = {
        "blocks.0.attn1.to_q.weight": compute_product(query),
        "blocks.1.scale_shift_table": torch.ones(1, 6, width),
        "patch_embedding.bias": torch.ones(width),
    }
    assert_deltas_close(get_weight_deltas(model), expected)


@pytest.mark.parametrize("layer", ["blocks.99.self_attn.q", "vace_blocks.0.self_attn.q"])
def test_lora_for_another_wan_model_is_rejected(video_model_factory, wan_query_shape, layer):
    with pytest.raises(InputError, match=f"{layer}.*made for this family"):
        open_with_lora(video_model_factory("T2V"), create_factors(layer, wan_query_shape))


def test_a_layer_stored_both_fused_and_unfused_is_applied_once(z_image):
    prefix, names = "diffusion_model.layers.0.attention", ("lora.down.weight", "lora.up.weight")
    fused = create_factors(f"{prefix}.qkv", (96, 32), 0, names)
    unfused = {
        name: create_factors(f"{prefix}.to.{name}", (32, 32), seed, names)
        for seed, name in enumerate("qkv", 1)
    }
    tensors = fused | unfused["q"] | unfused["k"] | unfused["v"]
    tensors |= {f"{prefix}.to_{name}.alpha": torch.tensor(1.0) for name in "qkv"}
    model, (note,) = open_with_lora(z_image, tensors)
    assert note.endswith(f"another key changes the same weight: {prefix}.qkv")
    expected = {
        f"layers.0.attention.to_{name}.weight": compute_product(factors) / 2
        for name, factors in unfused.items()
    }
    assert_deltas_close(get_weight_deltas(model), expected)


def test_the_unused_alpha_of_a_full_lokr_may_have_overflowed(z_image):
    layer, outer, inner = "layers.0.attention.to_q", torch.ones(4, 4), torch.eye(8)
    tensors = {"lokr_w1": outer, "lokr_w2": inner, "alpha": torch.tensor(1e10).half()}
    model, (note,) = open_with_lora(z_image, {f"{layer}.{k}": t for k, t in tensors.items()})
    assert note.endswith(f": {layer}.alpha")
    assert_deltas_close(get_weight_deltas(model), {f"{layer}.weight": torch.kron(outer, inner)})


@pytest.mark.parametrize(
    "prefix", ["text_encoder.", "lora_te_model_", "text_encoders.qwen3_4b.transformer.model."]
)
def test_text_encoder_layers_are_applied_or_reported(z_image, prefix):
    shape = (
        load_model_family(z_image)
        .text_encoder_components[0]
        .weights["layers.0.mlp.up_proj.weight"]
        .shape
    )
    first, last = (create_factors(f"{prefix}layers.{i}.mlp.up_proj", shape) for i in (0, 2))
    model, (note,) = open_with_lora(z_image, first | last)
    assert note.endswith(f"has no such layer: {prefix}layers.2.mlp.up_proj")
    deltas = get_weight_deltas(model, model.text_encoder_components[0])
    assert_deltas_close(deltas, {"layers.0.mlp.up_proj.weight": compute_product(first)})


def test_sdxl_reports_unused_alpha_and_missing_text_projection(sdxl):
    tensors = create_factors("lora_te1_text_projection", (16, 16))
    tensors["lora_te1_text_model_final_layer_norm.diff"] = torch.ones(16)
    tensors["lora_unet_conv_in.alpha"] = torch.tensor(1.0)
    _, notes = open_with_lora(sdxl, tensors)
    names = [note.rpartition(": ")[2] for note in notes]
    assert names == ["lora_te1_text_projection", "lora_unet_conv_in.alpha"]


def test_notes_are_repeated_when_the_model_is_already_loaded(
    kgen, klein, in_process_worker, loaded_components
):
    width = len(load_transformer_weights(klein)["x_embedder.weight"])
    tensors = create_factors("lora_unet_double_blocks_0_img_attn_proj", (width, width))
    tensors |= create_factors("lora_unet_guidance_in_in_layer", (width, 256))
    tensors |= create_factors("lora_te1_text_model_encoder_layers_0_mlp_fc1", (4, 4))
    tensors |= {"lora_unet_img_in.alpha": torch.tensor(1.0), "bundle_emb.ink.clip_l": torch.ones(4)}
    save_file(tensors, FILE)
    for _ in range(2):
        stderr = kgen(f"txt2img fox -s 1 --steps 1 --size 32x32 --lora {FILE} -m", klein).err
        for name in ("guidance_in_in_layer", "mlp_fc1", "img_in.alpha", "bundle_emb.ink.clip_l"):
            assert re.search(f"not applied.*{name}", stderr)
    assert loaded_components.count("transformer") == 1


@given(st.sets(st.tuples(st.integers(0, 12), st.sampled_from(["q", "ffn.0"])), max_size=20))
def test_abbreviated_names_expand_to_the_original_names(layers):
    names = sorted(f"blocks.{index}.{layer}" for index, layer in layers)
    expanded = []
    for abbreviation in _abbreviate_names(names):
        prefix, indices, suffix = re.fullmatch(r"(blocks\.)(\d+|\{.*\})(.*)", abbreviation).groups()
        numbers = list(map(int, re.findall(r"\d+", indices)))
        numbers = range(numbers[0], numbers[1] + 1) if ".." in indices else numbers
        expanded += [f"{prefix}{number}{suffix}" for number in numbers]
    assert sorted(expanded) == names


EXPERT_FILE_NAMES = {
    HIGH_NOISE: """
        look_HN look-hn-v2 walkHN SlowHighNoise slowhighnoise wan22cshotHighNoise high_noise_model
        Wan_2_2_I2V_A14B_HIGH_lightx2v_4step_lora_v1030_rank_64_bf16 look-22-H-e8 look_h Wan22High
        LookHighV2 look_34epoc-high-k3nk low_poly_HIGH HIGH_low_angle low_light_high_noise look_Hi
        look_high_lighting_fp16 look.HIGH.v1 e20high HighLoRA 水墨高噪 high/look
        Wan2.2-I2V_high_noise_lora/epoch-4 low_noise/look_high yellow_HIGH
    """,
    LOW_NOISE: """
        look_LN SlowLowNoise looklownoise lownoise-v2 Wan22-LOW look_L 56Low-noise-look look_lo
        wan2.2_t2v_A14b_low_noise_lora_rank64_lightx2v_4step_1217 Wan_LOW_rank64 A14B_LOW_LightX2V
        high_heels_low highway_LOW HighHeelsLow look(low) lookLowI2V 水墨低噪 LOW/look
        high_speed_LN look_LOW_NOISE
    """,
    None: """
        highway HighWay slow slow_motion SlowMo flowers thigh-highs glow_noise slownoise yellow
        yellownoise lowpoly LowPoly low_poly high_heels high-res low_angle lo-fi hi_res LoRA my_lora
        John kiln_v2 h264 L_shaped_room look_high_low look_HighAndLow HighCastle highlights/look
        lightx2v_T2V_14B_cfg_step_distill_v2_lora_rank64_bf16 low_vram/look
    """,
}


@pytest.mark.parametrize("expert", EXPERT_FILE_NAMES)
def test_the_expert_is_read_from_the_file_name(expert):
    names = EXPERT_FILE_NAMES[expert].split()
    assert [
        name for name in names if find_named_expert(Path(f"{name}.safetensors")) != expert
    ] == []


@pytest.mark.parametrize(
    ("name", "scales", "note"),
    [
        ("look_HN", (3, 0), "applied to the high-noise expert"),
        ("look_LN", (0, 3), "applied to the low-noise expert"),
        ("slow_highway", (3, 3), "applied to both experts"),
    ],
)
def test_a_note_names_the_experts_that_change(
    video_model_factory, wan_query_shape, name, scales, note
):
    """The file's metadata sets alpha, for the second expert too."""
    factors = create_factors("transformer.blocks.0.attn1.to_q", wan_query_shape)
    metadata = {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 6})}
    model, notes = open_with_lora(
        video_model_factory("T2V"), factors, f"{name}.safetensors", metadata
    )
    assert len(notes) == 1 and note in notes[0]
    for expert, scale in zip(model._experts, scales, strict=True):
        expected = {"blocks.0.attn1.to_q.weight": scale * compute_product(factors)}
        assert_deltas_close(get_weight_deltas(model, expert), expected if scale else {})


def test_one_file_may_hold_both_experts(video_model_factory, wan_query_shape):
    high, low = (
        create_factors(f"diffusion_model.transformer_{n}.blocks.0.self_attn.q", wan_query_shape, n)
        for n in (1, 2)
    )
    model, (note,) = open_with_lora(video_model_factory("T2V"), high | low, "high.safetensors")
    assert "both experts" in note
    for expert, factors in zip(model._experts, (high, low), strict=True):
        expected = {"blocks.0.attn1.to_q.weight": compute_product(factors)}
        assert_deltas_close(get_weight_deltas(model, expert), expected)
    _, (note,) = open_with_lora(video_model_factory("TI2V"), high | low)
    assert note.endswith("no such component: diffusion_model.transformer_2.blocks.0.self_attn.q")
