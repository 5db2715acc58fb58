"""Kandinsky's inpainting and Flash UNets, loaded from the original checkpoint format."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from accelerate import init_empty_weights
from diffusers import DDPMScheduler, Kandinsky3UNet
from PIL import Image
from safetensors.torch import load_file

from benchmarks.checkpoints.random_models import build_kandinsky_unet
from kgen.core.types import PromptPair, Size
from kgen.generate.image_ops import pil_to_tensor
from kgen.generate.image_pipeline import ImagePipeline
from kgen.models.catalog import MODELS, ModelSource
from kgen.models.families.base import Conditioning
from kgen.models.families.kandinsky3_original_format import convert_key_to_diffusers
from tests.support import CPU, create_generator, load_model_family

KEY_EXAMPLES = {
    "to_time_embed.1.weight": "time_embedding.linear_1.weight",
    "to_time_embed.3.bias": "time_embedding.linear_2.bias",
    "feature_pooling.attention.to_query.weight": "add_time_condition.attention.to_q.weight",
    "in_layer.bias": "conv_in.bias",
    "out_layer.0.weight": "conv_norm_out.weight",
    "out_layer.2.weight": "conv_out.weight",
    "down_samples.1.self_attention_block.attention.output_layer.weight":
        "down_blocks.1.attentions.0.attention.to_out.0.weight",
    "up_samples.0.resnet_attn_blocks.2.0.resnet_blocks.1.projection.bias":
        "up_blocks.0.resnets_in.2.resnet_blocks.1.projection.bias",
    "up_samples.0.resnet_attn_blocks.2.1.attention.to_value.weight":
        "up_blocks.0.attentions.3.attention.to_v.weight",
    "down_samples.3.resnet_attn_blocks.0.2.resnet_blocks.0.projection.weight":
        "down_blocks.3.resnets_out.0.resnet_blocks.0.projection.weight",
}  # fmt: skip


def convert_key_to_original(name):
    for diffusers_key, original_key in {
        "time_embedding.linear_1": "to_time_embed.1", "time_embedding.linear_2": "to_time_embed.3",
        "add_time_condition": "feature_pooling", "conv_in": "in_layer",
        "conv_norm_out": "out_layer.0",
        "conv_out": "out_layer.2", "down_blocks": "down_samples", "up_blocks": "up_samples",
        "attentions.0": "self_attention_block", "to_q.": "to_query.", "to_k.": "to_key.",
        "to_v.": "to_value.", "to_out.0": "output_layer",
    }.items():  # fmt: skip
        name = name.replace(diffusers_key, original_key)
    name = re.sub(r"attentions\.(\d)", lambda m: f"resnet_attn_blocks.{int(m[1]) - 1}.1", name)
    return re.sub(
        r"resnets_(in|out)\.(\d)",
        lambda m: f"resnet_attn_blocks.{m[2]}.{0 if m[1] == 'in' else 2}",
        name,
    )


def test_every_key_maps_at_full_size():
    assert {name: convert_key_to_diffusers(name) for name in KEY_EXAMPLES} == KEY_EXAMPLES
    with init_empty_weights():
        names = [
            name
            for name in build_kandinsky_unet(full_size=True).state_dict()
            if "encoder_hid_proj" not in name
        ]
    assert len(names) == 1068 and set(KEY_EXAMPLES.values()) <= set(names)
    assert [convert_key_to_diffusers(convert_key_to_original(name)) for name in names] == names


@pytest.fixture
def install_model(kandinsky, home, monkeypatch):
    """Register the tiny UNet under a catalog name, optionally with extra input channels."""

    def register_model(name, extra_input_weights=None):
        tensors = {
            k: v.float() for k, v in load_file(next(kandinsky.glob("unet/*.safetensors"))).items()
        }
        if extra_input_weights is not None:
            tensors["conv_in.weight"] = torch.cat(
                [tensors["conv_in.weight"], extra_input_weights], 1
            )
        projection_keys = {
            "0.weight": "linear.weight",
            "1.weight": "norm.weight",
            "1.bias": "norm.bias",
        }
        projection = {
            key: tensors.pop(f"encoder_hid_proj.projection_{suffix}")
            for key, suffix in projection_keys.items()
        }
        spec = MODELS[name]
        Path(spec.original_checkpoint.projection).parent.mkdir(parents=True)
        torch.save(projection, spec.original_checkpoint.projection)
        # With this null token, an absent negative prompt has the same embedding as in diffusers.
        torch.save(
            {
                "unet": {convert_key_to_original(k): v for k, v in tensors.items()},
                "null_embedding": projection["1.bias"],
            },
            spec.original_checkpoint.denoiser,
        )
        local_spec = replace(
            spec,
            source=ModelSource(kandinsky),
            base_resolution=64,
            original_checkpoint=spec.original_checkpoint._replace(source=ModelSource(home)),
        )
        monkeypatch.setitem(MODELS, name, local_spec)
        return load_model_family(name)

    return register_model


def test_prediction_matches_diffusers(install_model, kandinsky):
    model = install_model("kandinsky3-flash")
    latents = torch.randn(1, 4, 8, 8, generator=create_generator(0))
    t = torch.tensor(500)
    unet = Kandinsky3UNet.from_pretrained(kandinsky / "unet", variant="fp16")
    prompt_embeds = unet.encoder_hid_proj(model.get_prompt_embeds("a lake")["context"])[None]
    null_embeds = unet.encoder_hid_proj(torch.zeros(1, 1, 32))
    unet.encoder_hid_proj = torch.nn.Identity()
    # The padding is zero after the projection.
    padded = torch.cat([prompt_embeds, torch.zeros(1, 1, 32)], 1)
    noise_pred_cond = unet(latents, t, padded, padded.any(-1)).sample
    noise_pred_uncond = unet(latents, t, null_embeds, torch.ones(1, 1)).sample
    actual = model.build_denoiser([PromptPair("a lake")], 5, Conditioning(Size(64, 64)))(latents, t)
    torch.testing.assert_close(
        actual, 5 * noise_pred_cond - 4 * noise_pred_uncond, atol=1e-4, rtol=0
    )


def test_inpainting_input_is_latents_then_keep_mask_then_masked_image(install_model, photo):
    model = install_model(
        "kandinsky3-inpaint", 0.1 * torch.randn(8, 5, 3, 3, generator=create_generator(0))
    )
    inputs = []
    model.model_manager.get_module(model.denoiser_component).conv_in.register_forward_pre_hook(
        lambda _, arguments: inputs.append(arguments[0])
    )
    pixels, mask = pil_to_tensor(photo, CPU), torch.zeros(1, 1, 64, 128)
    mask[..., :32] = 1
    ImagePipeline(model, PromptPair("a lake"), "ddpm", 2, 5).inpaint_masked(
        pixels, mask, 1, create_generator(1)
    )
    latents, keep_mask, masked_image_latents = inputs[0][-1:].split([4, 1, 4], 1)
    torch.testing.assert_close(latents, torch.randn(1, 4, 8, 16, generator=create_generator(1)))
    assert keep_mask[0, 0].tolist() == [[0] * 4 + [1] * 12] * 8
    pixels[..., :32] = 0
    torch.testing.assert_close(masked_image_latents, model.encode_pixels(pixels))


def test_kandinsky3_selects_its_inpainting_model(kgen, install_model, photo, monkeypatch):
    install_model("kandinsky3-inpaint", torch.zeros(8, 5, 3, 3))
    monkeypatch.setitem(
        MODELS,
        "kandinsky3",
        replace(MODELS["kandinsky3"], inpainting_model=MODELS["kandinsky3-inpaint"]),
    )
    (result,) = kgen(
        "outpaint photo.png 'a lake' -m kandinsky3 --right 20 --steps 2 --json"
    ).records
    assert (Image.open(result["path"]).size, result["guidance"]) == ((148, 64), 5)


def test_flash_renoises_its_x0_prediction_at_four_timesteps(kgen, install_model, kandinsky):
    model = install_model("kandinsky3-flash")
    denoise = model.build_denoiser([PromptPair("a lake")], 1, Conditioning(Size(64, 64)))
    generator = create_generator(2)
    alphas_cumprod = DDPMScheduler.from_config(
        json.loads((kandinsky / "scheduler/scheduler_config.json").read_text())
    ).alphas_cumprod
    pred_original_sample = None
    for t in (979, 729, 479, 229):
        noise = torch.randn(1, 4, 8, 8, generator=generator)
        noisy_latents = (
            noise
            if pred_original_sample is None
            else alphas_cumprod[t].sqrt() * pred_original_sample
            + (1 - alphas_cumprod[t]).sqrt() * noise
        )
        pred_original_sample = (
            noisy_latents - (1 - alphas_cumprod[t]).sqrt() * denoise(noisy_latents, torch.tensor(t))
        ) / alphas_cumprod[t].sqrt()
    actual = pil_to_tensor(
        kgen("txt2img 'a lake' -m kandinsky3-flash -s 2 --size 64x64").image, CPU
    )
    torch.testing.assert_close(
        actual, model.decode_latents(pred_original_sample), atol=2 / 127.5, rtol=0
    )
