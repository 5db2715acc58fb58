"""Tiny random checkpoints of pipelines that have no native family, in the Hub layout."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from benchmarks.checkpoints import random_models
from benchmarks.checkpoints.random_flow_models import (
    create_byte_tokenizer,
    write_bf16_module,
    write_image_vae,
)

_LANGUAGE_MODEL: dict[str, Any] = {
    "vocab_size": 272, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 0,
}  # fmt: skip
_TRANSFORMER: dict[str, Any] = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16}
_VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]


def _write_text_encoder(directory: Path, model_class: Any, config: Any, suffix: str = "") -> None:
    tokenizer = create_byte_tokenizer()
    tokenizer.add_tokens(_VISION_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(directory / f"tokenizer{suffix}")
    write_bf16_module(directory / f"text_encoder{suffix}", model_class, config)


def _write_t5(directory: Path, suffix: str = "") -> None:
    config = transformers.T5Config(
        vocab_size=272, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    _write_text_encoder(directory, transformers.T5EncoderModel, config, suffix)


def _write_qwen_vl(directory: Path) -> None:
    config = transformers.Qwen2_5_VLConfig(
        text_config=_LANGUAGE_MODEL | {"rope_parameters": {"mrope_section": [2, 2, 4]}},
        vision_config={
            "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2,
            "out_hidden_size": 32,
        },
        tie_word_embeddings=True,
        vision_start_token_id=259, vision_end_token_id=260, image_token_id=261,
    )  # fmt: skip
    _write_text_encoder(directory, transformers.Qwen2_5_VLForConditionalGeneration, config)


def _write_flow_scheduler(directory: Path, is_dynamic: bool = True) -> None:
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3, use_dynamic_shifting=is_dynamic)
    scheduler.save_config(directory / "scheduler")


def _write_flux_vae(directory: Path) -> None:
    write_image_vae(directory, diffusers.AutoencoderKL, False, latent_channels=16, shift_factor=0.1)


def _write_flux(directory: Path, in_channels: int = 64) -> None:
    random_models.write_clip(directory, "", 16, 2, "<|endoftext|>")
    _write_t5(directory, "_2")
    _write_flux_vae(directory)
    _write_flow_scheduler(directory)
    write_bf16_module(
        directory / "transformer", diffusers.FluxTransformer2DModel, **_TRANSFORMER,
        in_channels=in_channels, out_channels=64, num_single_layers=1, joint_attention_dim=32,
        pooled_projection_dim=16, guidance_embeds=True, axes_dims_rope=[4, 4, 8],
    )  # fmt: skip


def _write_chroma(directory: Path) -> None:
    _write_t5(directory)
    _write_flux_vae(directory)
    _write_flow_scheduler(directory, is_dynamic=False)
    write_bf16_module(
        directory / "transformer", diffusers.ChromaTransformer2DModel, **_TRANSFORMER,
        in_channels=64, num_single_layers=1, joint_attention_dim=32, axes_dims_rope=[4, 4, 8],
        approximator_hidden_dim=32, approximator_layers=1,
    )  # fmt: skip
    random_models.edit_config(directory / "transformer", guidance_embeds=False)


def _write_sd3(directory: Path) -> None:
    for suffix in ("_1", "_2"):
        random_models.write_clip(directory, suffix, 16, 2, "!")
    for name in ("tokenizer", "text_encoder"):
        (directory / f"{name}_1").rename(directory / name)
    _write_flux_vae(directory)
    _write_flow_scheduler(directory, is_dynamic=False)
    write_bf16_module(
        directory / "transformer", diffusers.SD3Transformer2DModel, **_TRANSFORMER,
        sample_size=8, in_channels=16, out_channels=16, joint_attention_dim=32,
        caption_projection_dim=32, pooled_projection_dim=32, pos_embed_max_size=16,
    )  # fmt: skip


def _write_qwen_image(directory: Path) -> None:
    _write_qwen_vl(directory)
    write_bf16_module(
        directory / "vae", diffusers.AutoencoderKLQwenImage, base_dim=4, num_res_blocks=1
    )
    _write_flow_scheduler(directory)
    write_bf16_module(
        directory / "transformer", diffusers.QwenImageTransformer2DModel, **_TRANSFORMER,
        joint_attention_dim=32, axes_dims_rope=[4, 4, 8],
    )  # fmt: skip


def _write_qwen_image_edit(directory: Path) -> None:
    _write_qwen_image(directory)
    transformers.Qwen2VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(),
        tokenizer=transformers.AutoTokenizer.from_pretrained(directory / "tokenizer"),
        video_processor=transformers.Qwen2VLVideoProcessor(),
    ).save_pretrained(directory / "processor")


def _write_krea2(directory: Path) -> None:
    config = transformers.Qwen3VLConfig(
        text_config=_LANGUAGE_MODEL
        | {"head_dim": 16, "rope_parameters": {"mrope_section": [2, 2, 4]}},
        vision_config={
            "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2,
            "out_hidden_size": 32, "deepstack_visual_indexes": [0],
        },
    )  # fmt: skip
    _write_text_encoder(directory, transformers.Qwen3VLModel, config)
    write_bf16_module(
        directory / "vae", diffusers.AutoencoderKLQwenImage, base_dim=4, num_res_blocks=1
    )
    _write_flow_scheduler(directory)
    write_bf16_module(
        directory / "transformer", diffusers.Krea2Transformer2DModel, **_TRANSFORMER,
        num_key_value_heads=1, intermediate_size=32, text_hidden_dim=32, num_text_layers=2,
        text_num_attention_heads=2, text_num_key_value_heads=2, text_intermediate_size=32,
        num_layerwise_text_blocks=1, num_refiner_text_blocks=1, axes_dims_rope=[4, 4, 8],
    )  # fmt: skip


def _write_pixart(directory: Path) -> None:
    _write_t5(directory)
    write_image_vae(directory, diffusers.AutoencoderKL, False)
    diffusers.DPMSolverMultistepScheduler().save_config(directory / "scheduler")
    write_bf16_module(
        directory / "transformer", diffusers.PixArtTransformer2DModel, **_TRANSFORMER,
        sample_size=8, cross_attention_dim=32, caption_channels=32, interpolation_scale=1,
    )  # fmt: skip


def _write_instruct_pix2pix(directory: Path) -> None:
    random_models.write_clip(directory, "", 16, 2, "<|endoftext|>")
    write_image_vae(directory, diffusers.AutoencoderKL, False)
    diffusers.EulerAncestralDiscreteScheduler(**random_models.SCALED_LINEAR).save_config(
        directory / "scheduler"
    )
    write_bf16_module(
        directory / "unet", diffusers.UNet2DConditionModel, in_channels=8, sample_size=8,
        block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, attention_head_dim=2,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"], cross_attention_dim=16,
    )  # fmt: skip


def _write_hunyuan_image(directory: Path) -> None:
    _write_qwen_vl(directory)
    config = transformers.T5Config(
        vocab_size=384, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    write_bf16_module(directory / "text_encoder_2", transformers.T5EncoderModel, config)
    transformers.ByT5Tokenizer().save_pretrained(directory / "tokenizer_2")
    diffusers.AdaptiveProjectedMixGuidance(guidance_scale=3.5).save_config(directory / "guider")
    _write_flow_scheduler(directory, is_dynamic=False)
    write_bf16_module(
        directory / "vae", diffusers.AutoencoderKLHunyuanImage, in_channels=3, out_channels=3,
        latent_channels=4, block_out_channels=(32, 32, 32), layers_per_block=1,
        spatial_compression_ratio=4, sample_size=64, scaling_factor=1,
    )  # fmt: skip
    write_bf16_module(
        directory / "transformer", diffusers.HunyuanImageTransformer2DModel, **_TRANSFORMER,
        in_channels=4, out_channels=4, num_single_layers=1, num_refiner_layers=1,
        text_embed_dim=32, text_embed_2_dim=32, rope_axes_dim=(8, 8),
    )  # fmt: skip


def _write_cogvideox(directory: Path) -> None:
    _write_t5(directory)
    diffusers.CogVideoXDDIMScheduler().save_config(directory / "scheduler")
    write_bf16_module(
        directory / "vae", diffusers.AutoencoderKLCogVideoX, block_out_channels=(8,) * 4,
        latent_channels=4, layers_per_block=1, norm_num_groups=2,
    )  # fmt: skip
    write_bf16_module(
        directory / "transformer", diffusers.CogVideoXTransformer3DModel, **_TRANSFORMER,
        in_channels=4, out_channels=4, time_embed_dim=8, text_embed_dim=32, sample_width=4,
        sample_height=4, sample_frames=9, use_rotary_positional_embeddings=True,
    )  # fmt: skip


def _write_ltx(directory: Path) -> None:
    _write_t5(directory)
    _write_flow_scheduler(directory)
    write_bf16_module(
        directory / "vae", diffusers.AutoencoderKLLTXVideo, latent_channels=8,
        block_out_channels=(8,) * 4, decoder_block_out_channels=(8,) * 4,
        layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 5,
    )  # fmt: skip
    write_bf16_module(
        directory / "transformer", diffusers.LTXVideoTransformer3DModel, **_TRANSFORMER,
        in_channels=8, out_channels=8, cross_attention_dim=32, caption_channels=32,
    )  # fmt: skip


def _write_ltx2(directory: Path) -> None:
    config = transformers.Gemma3Config(
        text_config=_LANGUAGE_MODEL | {"head_dim": 16},
        vision_config={
            "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1,
            "num_attention_heads": 2, "vision_use_head": False,
        },
    )  # fmt: skip
    _write_text_encoder(directory, transformers.Gemma3ForConditionalGeneration, config)
    _write_flow_scheduler(directory)
    connector_config = {
        "num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1,
        "num_learnable_registers": 8,
    }  # fmt: skip
    write_bf16_module(
        directory / "connectors", diffusers.LTX2TextConnectors, caption_channels=32,
        text_proj_in_factor=3,
        **{
            f"{modality}_connector_{key}": value
            for modality in ("video", "audio")
            for key, value in connector_config.items()
        },
    )  # fmt: skip
    write_bf16_module(
        directory / "vae", diffusers.AutoencoderKLLTX2Video, latent_channels=8,
        block_out_channels=(16, 32, 64, 128), decoder_block_out_channels=(16, 32, 64),
        layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 4,
        decoder_spatial_padding_mode="zeros",
        spatial_compression_ratio=32, temporal_compression_ratio=8,
    )  # fmt: skip
    write_bf16_module(
        directory / "audio_vae", diffusers.AutoencoderKLLTX2Audio, base_channels=8,
        num_res_blocks=1, latent_channels=4, mel_bins=8,
    )  # fmt: skip
    write_bf16_module(
        directory / "vocoder", diffusers.LTX2Vocoder, in_channels=16, hidden_channels=64
    )
    write_bf16_module(
        directory / "transformer", diffusers.LTX2VideoTransformer3DModel, **_TRANSFORMER,
        in_channels=8, out_channels=8, cross_attention_dim=32, audio_in_channels=8,
        audio_out_channels=8, audio_num_attention_heads=2, audio_attention_head_dim=8,
        audio_cross_attention_dim=16, caption_channels=32,
    )  # fmt: skip


# By class name, without the "Pipeline" suffix.
WRITERS: dict[str, Callable[[Path], None]] = {
    "Flux": _write_flux,
    "FluxKontext": _write_flux,
    "FluxFill": lambda directory: _write_flux(directory, in_channels=384),
    "Chroma": _write_chroma,
    "StableDiffusion3": _write_sd3,
    "QwenImage": _write_qwen_image,
    "QwenImageEditPlus": _write_qwen_image_edit,
    "Krea2": _write_krea2,
    "PixArtSigma": _write_pixart,
    "HunyuanImage": _write_hunyuan_image,
    "StableDiffusionInstructPix2Pix": _write_instruct_pix2pix,
    "CogVideoX": _write_cogvideox,
    "LTX": _write_ltx,
    "LTX2": _write_ltx2,
}
_INDEX_ENTRIES: dict[str, dict[str, Any]] = {
    "Krea2": {"text_encoder_select_layers": [1, 2]},
    "StableDiffusion3": {"text_encoder_3": [None, None], "tokenizer_3": [None, None]},
    "StableDiffusionInstructPix2Pix": {
        "safety_checker": [None, None],
        "feature_extractor": [None, None],
    },
}


def _get_index_entry(directory: Path) -> list[str]:
    if directory.name == "processor":
        return ["transformers", "Qwen2VLProcessor"]
    config = json.loads(min(directory.glob("*config.json")).read_bytes())
    if class_name := config.get("_class_name"):
        return ["ltx2" if directory.name in ("connectors", "vocoder") else "diffusers", class_name]
    return ["transformers", config.get("tokenizer_class") or config["architectures"][0]]


def write_stock_model(directory: Path, name: str) -> Path:
    torch.manual_seed(0)
    WRITERS[name](directory)
    entries = {path.name: _get_index_entry(path) for path in sorted(directory.iterdir())}
    model_index = {"_class_name": f"{name}Pipeline"} | entries | _INDEX_ENTRIES.get(name, {})
    (directory / "model_index.json").write_text(json.dumps(model_index))
    return directory
