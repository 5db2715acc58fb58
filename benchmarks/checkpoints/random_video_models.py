"""Kandinsky 6 and Wan with random weights in the Hub layout, full size or tiny for tests."""

import json
import re
import string
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.checkpoints import random_models
from benchmarks.checkpoints.random_flow_models import create_byte_tokenizer, write_bf16_module
from kgen.models.families.kandinsky6 import PROMPT_TEMPLATE


def _write_scheduler_and_index(
    directory: Path, pipeline: str, scheduler: Any, component_classes: Any, **index_entries: Any
) -> Path:
    """`component_classes` lists the components whose configs do not name their class."""
    scheduler.save_config(directory / "scheduler")
    classes = {"scheduler": type(scheduler), **component_classes}
    for path in directory.glob("*/config.json"):
        if name := json.loads(path.read_bytes()).get("_class_name"):
            classes[path.parent.name] = getattr(diffusers, name)
    random_models.write_model_index(directory, pipeline, classes, **index_entries)
    return directory


def _write_qwen_vl(directory: Path, full_size: bool) -> None:
    """Write Qwen2.5-VL, with a vocabulary size that gives the template its real token count."""
    create_byte_tokenizer().train_new_from_iterator(
        [PROMPT_TEMPLATE], 475, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    ).save_pretrained(directory / "tokenizer")
    width, sections = (3584, [16, 24, 24]) if full_size else (32, [2, 2, 4])
    text_config: dict[str, Any] = {
        "vocab_size": 152064 if full_size else 475, "hidden_size": width,
        "intermediate_size": 18944 if full_size else 32,
        "num_hidden_layers": 28 if full_size else 2,
        "num_attention_heads": 28 if full_size else 2, "num_key_value_heads": 4 if full_size else 1,
        "bos_token_id": 0, "eos_token_id": 0, "rms_norm_eps": 1e-6,
    }  # fmt: skip
    config = transformers.Qwen2_5_VLConfig(
        text_config=text_config | {"rope_parameters": {"mrope_section": sections}},
        # The LM head and the vision tower do not affect prompt embeddings.
        tie_word_embeddings=True,
        vision_config={
            "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2,
            "out_hidden_size": width,
        },
    )  # fmt: skip
    # The published files are from transformers 4, with its tensor names and its flat config.
    random_models.write_random_module(
        directory / "text_encoder",
        lambda: transformers.Qwen2_5_VLForConditionalGeneration(config),
        shard_count=8 if full_size else 2,
        dtype=torch.bfloat16,
        convert_key=lambda name: re.sub(r"^model\.(?=visual)|language_model\.", "", name),
    )
    flat_config = text_config | {"rope_theta": 1e6}
    flat_config["rope_scaling"] = {"type": "mrope", "mrope_section": sections}
    random_models.edit_config(directory / "text_encoder", "text_config", **flat_config)


def _write_audio_vae(directory: Path, sizes: dict[str, Any], vocoder_sizes: dict[str, Any]) -> None:
    """Write the published layout: weights that include the vocoder, and the original config."""

    def build_with_vocoder() -> Any:
        module = diffusers.MMAudioVAE(**sizes)
        module.vocoder = diffusers.MMAudioVocoder(**vocoder_sizes)
        return module

    write_bf16_module(directory, build_with_vocoder)
    config = {
        "mode": "44k", "sample_rate": 44100, "downsample_factor": 1024, "scaling_factor": 0.417,
        "vocoder_config": {"hop_size": 512},
    }  # fmt: skip
    (directory / "config.json").write_text(json.dumps(config | sizes))


def write_kandinsky6(directory: Path, full_size: bool = False, distilled: bool = True) -> Path:
    torch.manual_seed(0)
    _write_qwen_vl(directory, full_size)
    random_models.write_clip(
        directory,
        "_2",
        *((768, 12) if full_size else (16, 2)),
        "<|endoftext|>",
        has_projection=False,
    )
    width = 1792 if full_size else 32
    grid_size = 10 if distilled else 1
    write_bf16_module(
        directory / "transformer", diffusers.Kandinsky6Transformer3DModel,
        shard_count=4 if full_size else 1,
        out_visual_dim=16 * grid_size, in_audio_dim=40, out_audio_dim=40 * grid_size,
        in_text_dim=3584 if full_size else 32, in_text_dim2=768 if full_size else 16,
        time_dim=512 if full_size else 16, model_dim=width, ff_dim=4 * width,
        model_dim_a=width // 2,
        ff_dim_a=2 * width, num_text_blocks=2 if full_size else 1,
        num_visual_blocks=32 if full_size else 2,
        axes_dims=(16, 24, 24) if full_size else (4, 6, 6), audio_freqs_scaling=0.144,
        text_token_padding=True, ca_rope=True, cross_gates=True, fix_modulation=True,
        visual_token_type_num_embeddings=2,
    )  # fmt: skip
    tiny_configs: dict[str, dict[str, Any]] = {
        "vae": {"block_out_channels": [8] * 4, "layers_per_block": 1, "norm_num_groups": 4},
        "audio_vae": {"mel_bins": 16, "hidden_channels": 8, "layers_per_block": 1},
        "vocoder": {
            "num_mels": 16, "upsample_initial_channel": 64, "resblock_kernel_sizes": [3],
            "resblock_dilation_sizes": [[1]],
        },
    }  # fmt: skip
    sizes = {name: {} if full_size else config for name, config in tiny_configs.items()}
    write_bf16_module(directory / "vae", diffusers.AutoencoderKLHunyuanVideo, **sizes["vae"])
    _write_audio_vae(directory / "audio_vae", sizes["audio_vae"], sizes["vocoder"])
    write_bf16_module(directory / "vocoder", diffusers.MMAudioVocoder, **sizes["vocoder"])
    random_models.edit_config(directory / "transformer", is_multimodal=True)
    scheduler = (
        diffusers.PiflowScheduler()
        if distilled
        else diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    )
    component_classes = {
        "tokenizer": transformers.Qwen2Tokenizer,
        "tokenizer_2": transformers.CLIPTokenizer,
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration,
        "text_encoder_2": transformers.CLIPTextModel,
        "audio_vae": diffusers.MMAudioVAE,
    }
    return _write_scheduler_and_index(
        directory, "Kandinsky6TI2VAPipeline", scheduler, component_classes
    )


def write_wan(directory: Path, full_size: bool = False, variant: str = "TI2V") -> Path:
    """`variant` is TI2V, or T2V or I2V for a tiny two-expert model."""
    torch.manual_seed(0)
    pieces = [
        "<pad>",
        "</s>",
        "<unk>",
        "▁",
        *string.ascii_letters,
        *string.punctuation,
        *"色调静态",
    ]
    tokenizer = transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0)
    tokenizer.save_pretrained(directory / "tokenizer")
    sizes: tuple[Any, ...] = (
        (256384, 4096, 64, 10240, 24, 64) if full_size else (len(pieces), 16, 8, 32, 2, 2)
    )
    names = "vocab_size", "d_model", "d_kv", "d_ff", "num_layers", "num_heads"
    config = transformers.UMT5Config(**dict(zip(names, sizes, strict=True)))
    write_bf16_module(
        directory / "text_encoder", transformers.UMT5EncoderModel, config, shard_count=4
    )
    # As published: the config unties the embedding table, which is stored only as `shared`.
    random_models.edit_config(directory / "text_encoder", tie_word_embeddings=False)

    channels, has_experts = (48, False) if variant == "TI2V" else (16, True)
    patched_vae_config = {
        "is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12,
        "scale_factor_spatial": 16, "decoder_base_dim": 256 if full_size else 8,
    }  # fmt: skip
    write_bf16_module(
        directory / "vae", diffusers.AutoencoderKLWan, base_dim=160 if full_size else 8,
        z_dim=channels,
        dim_mult=[1, 2, 4, 4] if full_size else [1, 2, 2, 2], num_res_blocks=2 if full_size else 1,
        latents_mean=(0.2 * torch.randn(channels)).tolist(),
        latents_std=(0.5 + torch.rand(channels)).tolist(),
        **({} if has_experts else patched_vae_config),
    )  # fmt: skip
    # The two-expert models use Wan 2.1's VAE, whose config predates these keys.
    if has_experts:
        random_models.edit_config(directory / "vae", *patched_vae_config, "scale_factor_temporal")
    else:
        random_models.edit_config(directory / "vae", clip_output=False)
    for name in ("transformer", "transformer_2") if has_experts else ("transformer",):
        write_bf16_module(
            directory / name, diffusers.WanTransformer3DModel, shard_count=5 if full_size else 1,
            num_attention_heads=24 if full_size else 2, attention_head_dim=128 if full_size else 12,
            in_channels=36 if variant == "I2V" else channels, out_channels=channels,
            text_dim=config.d_model, ffn_dim=14336 if full_size else 32,
            num_layers=30 if full_size else 2,
        )  # fmt: skip
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction",
        use_flow_sigmas=True,
        flow_shift=3.0 if has_experts else 5.0,
    )
    return _write_scheduler_and_index(
        directory, "WanImageToVideoPipeline" if variant == "I2V" else "WanPipeline", scheduler,
        {"tokenizer": transformers.T5Tokenizer, "text_encoder": transformers.UMT5EncoderModel},
        boundary_ratio=0.875 if has_experts else None, expand_timesteps=not has_experts,
    )  # fmt: skip
