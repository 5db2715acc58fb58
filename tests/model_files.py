"""Single-file checkpoints and LoRAs, with key conversion written independently of diffusers."""

import re
import shutil

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.checkpoints import random_models
from tests.support import create_generator


def _build_unet(variant):
    block_channels, has_attention = {
        "refiner": ((64, 64, 128, 128), (0, 1, 1, 0)),
        "sd15": ((32, 64, 64, 64), (1, 1, 1, 0)),
    }.get(variant, ((64, 64, 128), (0, 1, 1)))
    options = {"attention_head_dim": 8, "cross_attention_dim": 128}
    if variant != "sd15":
        options = {
            "attention_head_dim": [width // 64 for width in block_channels],
            "cross_attention_dim": 192 if variant == "refiner" else 320,
            "transformer_layers_per_block": 2 if variant == "refiner" else (1, 1, 2),
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 192 + 256 * (5 if variant == "refiner" else 6),
        }
    block_types = ["CrossAttn" if enabled else "" for enabled in has_attention]
    return diffusers.UNet2DConditionModel(
        sample_size=64 if variant == "sd15" else 128,
        in_channels=9 if variant == "inpaint" else 4,
        block_out_channels=block_channels,
        down_block_types=[f"{block_type}DownBlock2D" for block_type in block_types],
        up_block_types=[f"{block_type}UpBlock2D" for block_type in reversed(block_types)],
        **options,
    )


def write_stable_diffusion(directory, variant):
    """`variant` is base, refiner, inpaint or sd15."""
    torch.manual_seed(0)
    random_models.write_random_module(directory / "unet", lambda: _build_unet(variant))
    random_models.write_random_module(
        directory / "vae",
        lambda: diffusers.AutoencoderKL(
            block_out_channels=(32, 32, 64, 64),
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            scaling_factor=0.18215 if variant == "sd15" else 0.13025,
        ),
    )
    classes = {"unet": diffusers.UNet2DConditionModel, "vae": diffusers.AutoencoderKL}
    has_clip_l, has_clip_g = variant != "refiner", variant != "sd15"
    if has_clip_l:
        random_models.write_clip(directory, "", 128, 2, "<|endoftext|>")
    classes["text_encoder"] = transformers.CLIPTextModel if has_clip_l else None
    classes["tokenizer"] = transformers.CLIPTokenizer if has_clip_l else None
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    if has_clip_g:
        random_models.write_clip(directory, "_2", 192, 2, "!")
        classes["text_encoder_2"] = transformers.CLIPTextModelWithProjection
        classes["tokenizer_2"] = transformers.CLIPTokenizer
        index_entries = {"force_zeros_for_empty_prompt": has_clip_l}
    else:
        classes |= {"safety_checker": None, "feature_extractor": None}
        index_entries = {"requires_safety_checker": False}
    spacing = "leading" if has_clip_g else "linspace"
    scheduler = diffusers.EulerDiscreteScheduler(**betas, steps_offset=1, timestep_spacing=spacing)
    scheduler.save_config(directory / "scheduler")
    pipeline = "StableDiffusionXLPipeline" if has_clip_g else "StableDiffusionPipeline"
    random_models.write_model_index(
        directory, pipeline, classes | {"scheduler": type(scheduler)}, **index_entries
    )
    return directory


def _apply_key_rules(name, rules):
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def convert_unet_key_to_ldm(name, names):
    """Convert a key; `names` lists all UNet keys, to detect which blocks have attention."""

    def convert_upsampler(match):
        has_attention = any(key.startswith(f"up_blocks.{match[1]}.attentions") for key in names)
        return f"output_blocks.{3 * int(match[1]) + 2}.{1 + has_attention}"

    def convert_layer(match):
        direction, first_index = ("input", 1) if match[1] == "down" else ("output", 0)
        index = first_index + 3 * int(match[2]) + int(match[4])
        return f"{direction}_blocks.{index}.{int(match[3] == 'attentions')}"

    resnet_layer_names = {
        "norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1",
        "norm2": "out_layers.0", "conv2": "out_layers.3", "conv_shortcut": "skip_connection",
    }  # fmt: skip
    return _apply_key_rules(
        name,
        [
            (r"(resnets\.\d\.)(\w+)", lambda m: m[1] + resnet_layer_names[m[2]]),
            (r"(down|up)_blocks\.(\d)\.(resnets|attentions)\.(\d)", convert_layer),
            (r"down_blocks\.(\d)\.downsamplers\.0\.conv",
             lambda m: f"input_blocks.{3 * int(m[1]) + 3}.0.op"),
            (r"up_blocks\.(\d)\.upsamplers\.0", convert_upsampler),
            (r"mid_block\.resnets\.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
            (r"mid_block\.attentions\.0", "middle_block.1"),
            (r"time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
            (r"add_embedding\.linear_(\d)", lambda m: f"label_emb.0.{2 * int(m[1]) - 2}"),
            ("^conv_in", "input_blocks.0.0"), ("^conv_norm_out", "out.0"), ("^conv_out", "out.2"),
        ],
    )  # fmt: skip


def convert_vae_to_ldm(tensors):
    rules = [
        (r"down_blocks\.(\d)\.resnets", r"down.\1.block"),
        (r"down_blocks\.(\d)\.downsamplers\.0", r"down.\1.downsample"),
        (r"up_blocks\.(\d)\.resnets", lambda m: f"up.{3 - int(m[1])}.block"),
        (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"up.{3 - int(m[1])}.upsample"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        ("to_out.0", "proj_out"), (r"to_([qkv])\.", r"\1."), ("group_norm", "norm"),
        ("conv_shortcut", "nin_shortcut"), ("conv_norm_out", "norm_out"),
    ]  # fmt: skip
    return {
        _apply_key_rules(name, rules): tensor[..., None, None] if tensor.ndim == 2 else tensor
        for name, tensor in tensors.items()
    }


def convert_to_open_clip(tensors):
    rules = [
        (r"^text_model\.", ""), (r"encoder\.layers", "transformer.resblocks"),
        ("layer_norm([12])", r"ln_\1"), ("final_layer_norm", "ln_final"),
        ("fc1", "c_fc"), ("fc2", "c_proj"), ("self_attn", "attn"),
        (r"embeddings\.position_embedding\.weight", "positional_embedding"), (r"embeddings\.", ""),
    ]  # fmt: skip
    result = {_apply_key_rules(name, rules): tensor for name, tensor in tensors.items()}
    for name in [name for name in result if ".q_proj." in name]:
        joined = torch.cat([result.pop(name.replace("q_proj", f"{c}_proj")) for c in "qkv"])
        result[name.replace("q_proj.", "in_proj_")] = joined
    result["text_projection"] = result.pop("text_projection.weight").T.contiguous()
    return result | {"logit_scale": torch.ones(())}


def load_component_weights(directory):
    return load_file(next(directory.glob("*.safetensors"))) if directory.exists() else {}


def build_single_file_tensors(unet, vae, clip_l, clip_g):
    components = {
        "model.diffusion_model.": {
            convert_unet_key_to_ldm(name, unet): tensor for name, tensor in unet.items()
        },
        "first_stage_model.": convert_vae_to_ldm(vae),
        ("conditioner.embedders.0" if clip_g else "cond_stage_model") + ".transformer.": clip_l,
        f"conditioner.embedders.{int(bool(clip_l))}.model.": convert_to_open_clip(clip_g)
        if clip_g
        else {},
    }
    return {
        prefix + name: tensor
        for prefix, state_dict in components.items()
        for name, tensor in state_dict.items()
    }


def write_single_file(directory, path, modify=lambda tensors: None, tokenizers=True):
    components = (
        load_component_weights(directory / name)
        for name in ("unet", "vae", "text_encoder", "text_encoder_2")
    )
    tensors = build_single_file_tensors(*components)
    modify(tensors)
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path)
    for tokenizer in directory.glob("tokenizer*") if tokenizers else ():
        shutil.copytree(tokenizer, path.parent / tokenizer.name, dirs_exist_ok=True)
    return path


def create_lora_layers(directory, seed=0, ranks=(4,)):
    """Return {(component, layer): (down, up, alpha)} for linear layers and some convolutions."""
    layers, generator = {}, create_generator(seed)
    target_pattern = (
        r"(to_[qkv]|to_out\.0|ff\.net\.(0\.proj|2)|proj_in|conv1|([qkv]|out)_proj|fc1)\.weight"
    )
    for component in ("unet", "text_encoder", "text_encoder_2"):
        for name, weight in load_component_weights(directory / component).items():
            if re.search(target_pattern, name):
                rank = ranks[len(layers) % len(ranks)]
                down = torch.randn(rank, *weight.shape[1:], generator=generator)
                up = torch.randn(len(weight), rank, *[1] * (weight.ndim - 2), generator=generator)
                matrices = down / down[0].numel() ** 0.5, 0.15 * up
                layers[component, name.removesuffix(".weight")] = *matrices, rank**2 / 8
    return layers


def write_lora(layers, path, style):
    """`style` is peft, kohya, or kohya-ldm, which uses the LDM numbering of UNet blocks."""
    tensors, names = {}, [name for _, name in layers]
    has_second_encoder = any(component == "text_encoder_2" for component, _ in layers)
    kohya_prefixes = {
        "unet": "unet",
        "text_encoder": "te1" if has_second_encoder else "te",
        "text_encoder_2": "te2",
    }
    for (component, name), (down, up, alpha) in layers.items():
        if style == "peft":
            tensors[f"{component}.{name}.lora_A.weight"] = down
            tensors[f"{component}.{name}.lora_B.weight"] = up * alpha / len(down)
            continue
        name = (
            convert_unet_key_to_ldm(name, names)
            if (style, component) == ("kohya-ldm", "unet")
            else name
        )
        stem = f"lora_{kohya_prefixes[component]}_{name.replace('.', '_')}"
        tensors[f"{stem}.lora_down.weight"], tensors[f"{stem}.lora_up.weight"] = down, up
        tensors[f"{stem}.alpha"] = torch.tensor(alpha)
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path)
    return path
