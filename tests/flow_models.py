"""Reference diffusers flow-matching pipelines, and LoRAs for their transformers."""

import json
import re
from collections import defaultdict

import diffusers
import gguf
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks.checkpoints.random_flow_models import (
    write_bf16_module,
    write_image_vae,
    write_qwen,
    write_scheduler_and_index,
)
from benchmarks.checkpoints.random_models import edit_config
from tests.support import create_generator

PROMPT = "a red fox (in snow)"
FLAGS = f"'{PROMPT}' -s 3 --device cpu"
MIN_MISMATCH_DIFFERENCE = (
    8  # A wrong input must change the image by more than this many 8-bit levels.
)


def write_z_image(directory, full_size=False):
    torch.manual_seed(0)
    write_qwen(directory, full_size, tiny_layers=3)
    write_image_vae(
        directory, diffusers.AutoencoderKL, full_size, latent_channels=16, scaling_factor=0.3611,
        shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False,
    )  # fmt: skip
    tiny_config = {"dim": 32, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    tiny_config |= {"cap_feat_dim": 16, "axes_dims": [8, 4, 4], "axes_lens": [1024, 64, 64]}
    sizes = {"axes_lens": [1536, 512, 512]} if full_size else tiny_config
    write_bf16_module(directory / "transformer", diffusers.ZImageTransformer2DModel, **sizes)
    edit_config(directory / "transformer", "siglip_feat_dim")
    write_scheduler_and_index(directory, "ZImagePipeline", full_size, {"shift": 3.0})
    published_scheduler = {
        "_class_name": "FlowMatchEulerDiscreteScheduler", "_diffusers_version": "0.36.0.dev0",
        "num_train_timesteps": 1000, "use_dynamic_shifting": False, "shift": 3.0,
    }  # fmt: skip
    (directory / "scheduler/scheduler_config.json").write_text(json.dumps(published_scheduler))
    return directory


def load_reference_pipeline(pipeline_name, directory, **components):
    pipeline = getattr(diffusers, f"{pipeline_name}Pipeline").from_pretrained(
        directory, dtype=torch.float32, **components
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def run_reference_pipeline(pipeline, **options):
    return pipeline(**{"prompt": PROMPT, "generator": create_generator(3)} | options).images[0]


def create_box_mask(size):
    mask = Image.new("L", size)
    mask.paste(255, (16, 16, 80, 48))
    return mask


def load_transformer_weights(directory):
    return load_file(directory / "transformer" / "diffusion_pytorch_model.safetensors")


def write_lora(weights, path, format_key, alpha=None):
    """Write a LoRA for each matrix in `weights`.

    `format_key` takes a layer name and a role: "down", "up" or "alpha".
    """
    tensors, generator = {}, create_generator(0)
    for name, weight in weights.items():
        if weight.ndim == 2 and name.endswith(".weight"):
            layer, (rows, columns) = name.removesuffix(".weight"), weight.shape
            tensors[format_key(layer, "down")] = (
                torch.randn(2, columns, generator=generator) / columns**0.5
            )
            tensors[format_key(layer, "up")] = 0.3 * torch.randn(rows, 2, generator=generator)
            if alpha:
                tensors[format_key(layer, "alpha")] = torch.tensor(float(alpha))
    save_file(tensors, path)


def create_peft_key_formatter(prefix):
    return lambda layer, role: f"{prefix}.{layer}.lora_{'A' if role == 'down' else 'B'}.weight"


def format_kohya_key(layer, role):
    suffix = role if role == "alpha" else f"lora_{role}.weight"
    return f"lora_unet_{layer.replace('.', '_')}.{suffix}"


def write_gguf(tensors, path, quantization="Q8_0"):
    """Write GGUF, leaving vectors and narrow matrices unquantized as ComfyUI's converter does."""
    writer = gguf.GGUFWriter(path, "flux")
    for name, tensor in tensors.items():
        values = tensor.float().squeeze(0).numpy()
        if values.ndim == 1:
            type_name = "F32"
        elif values.shape[1] % 32:
            type_name = "BF16"
        else:
            type_name = quantization
        quant_type = gguf.GGMLQuantizationType[type_name]
        writer.add_tensor(name, gguf.quantize(values, quant_type), raw_dtype=quant_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


_KLEIN_KEY_PATTERNS = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "time_guidance_embed.timestep_embedder.linear_1": "time_in.in_layer",
    "time_guidance_embed.timestep_embedder.linear_2": "time_in.out_layer",
    r"(modulation\w*)\.linear": r"\1.lin",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "proj_out": "final_layer.linear",
    r"single_transformer_blocks(.*)attn.to_qkv_mlp_proj": r"single_blocks\1linear1",
    r"single_transformer_blocks(.*)attn.to_out": r"single_blocks\1linear2",
    r"single_transformer_blocks(.*)attn.norm_": r"single_blocks\1norm.",
    "transformer_blocks": "double_blocks",
    "attn.norm_added_": "txt_attn.norm.",
    "attn.norm_": "img_attn.norm.",
    "norm.q.weight": "norm.query_norm.scale",
    "norm.k.weight": "norm.key_norm.scale",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "attn.to_[qkv]": "img_attn.qkv",
    "attn.add_[qkv]_proj": "txt_attn.qkv",
    "ff.linear_": "img_mlp.",
    "ff_context.linear_": "txt_mlp.",
    r"mlp\.in": "mlp.0",
    r"mlp\.out": "mlp.2",
}


def convert_to_original_keys(weights, key_patterns):
    """Rename keys, and concatenate tensors that map to one key in q, k, v order."""
    tensors_by_key = defaultdict(list)
    for name in sorted(weights, key=lambda name: re.sub("(to|add)_q", r"\1_a", name)):
        original_key = name
        for pattern, replacement in key_patterns.items():
            original_key = re.sub(pattern, replacement, original_key)
        tensors_by_key[original_key].append(weights[name])
    return {name: torch.cat(tensors) for name, tensors in tensors_by_key.items()}


def load_klein_in_original_format(directory):
    weights = load_transformer_weights(directory)
    weights["norm_out.linear.weight"] = torch.cat(weights["norm_out.linear.weight"].chunk(2)[::-1])
    return convert_to_original_keys(weights, _KLEIN_KEY_PATTERNS)
