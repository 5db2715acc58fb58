"""Flow-matching transformers with random weights in the Hub layout, full size or tiny for tests."""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.checkpoints import random_models

# For one message, this renders the same text as Qwen3's template.
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
    "{% endif %}"
)


def write_bf16_module(
    directory: Path, model_class: Any, *arguments: Any, shard_count: int = 1, **config: Any
) -> None:
    random_models.write_random_module(
        directory,
        lambda: model_class(*arguments, **config),
        shard_count=shard_count,
        dtype=torch.bfloat16,
    )


def create_byte_tokenizer() -> Any:
    """Return a Qwen2 tokenizer with one token per byte."""
    vocabulary = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.Qwen2Tokenizer(
        {token: token_id for token_id, token in enumerate(vocabulary)}, []
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def write_qwen(directory: Path, full_size: bool, tiny_layers: int) -> None:
    """Write a text encoder with Qwen3-4B's architecture, and its tokenizer."""
    create_byte_tokenizer().save_pretrained(directory / "tokenizer")
    sizes: tuple[Any, ...] = (
        (151936, 2560, 9728, 36, 32, 8, 128) if full_size else (272, 16, 32, tiny_layers, 2, 1, 8)
    )
    names = (
        "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
        "num_attention_heads", "num_key_value_heads", "head_dim",
    )  # fmt: skip
    config = transformers.Qwen3Config(
        **dict(zip(names, sizes, strict=True)), tie_word_embeddings=True
    )
    write_bf16_module(
        directory / "text_encoder", transformers.Qwen3ForCausalLM, config, shard_count=4
    )
    # The published config is from transformers 4.
    random_models.edit_config(
        directory / "text_encoder", "rope_parameters", rope_theta=1e6, rope_scaling=None
    )


def write_image_vae(directory: Path, model_class: Any, full_size: bool, **config: Any) -> None:
    write_bf16_module(
        directory / "vae", model_class,
        block_out_channels=(128, 256, 512, 512) if full_size else (8,) * 4,
        down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4,
        layers_per_block=2 if full_size else 1, norm_num_groups=32 if full_size else 4, **config,
    )  # fmt: skip


def write_scheduler_and_index(
    directory: Path,
    pipeline: str,
    full_size: bool,
    scheduler_config: dict[str, Any],
    **index_entries: object,
) -> Path:
    """Write the scheduler config and model_index.json for the components in `directory`."""
    diffusers.FlowMatchEulerDiscreteScheduler(**scheduler_config).save_config(
        directory / "scheduler"
    )
    configs = {
        name: json.loads((directory / name / "config.json").read_bytes())
        for name in ("text_encoder", "transformer", "vae")
    }
    if not full_size:  # A small `sample_size` keeps the inpainting crop region small.
        tiny_config = configs["transformer"] | {"sample_size": 8}
        (directory / "transformer" / "config.json").write_text(json.dumps(tiny_config))
    classes = {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler,
        "tokenizer": transformers.Qwen2Tokenizer,
        "text_encoder": getattr(transformers, configs.pop("text_encoder")["architectures"][0]),
        **{name: getattr(diffusers, config["_class_name"]) for name, config in configs.items()},
    }
    random_models.write_model_index(directory, pipeline, classes, **index_entries)
    return directory


def write_klein(directory: Path, full_size: bool = False) -> Path:
    torch.manual_seed(0)
    write_qwen(directory, full_size, tiny_layers=28)
    write_image_vae(directory, diffusers.AutoencoderKLFlux2, full_size, latent_channels=32)
    random_models.edit_config(directory / "vae", "decoder_block_out_channels", force_upcast=True)
    write_bf16_module(
        directory / "transformer", diffusers.Flux2Transformer2DModel,
        shard_count=4 if full_size else 1,
        num_layers=5 if full_size else 1, num_single_layers=20 if full_size else 2,
        num_attention_heads=24 if full_size else 2, attention_head_dim=128 if full_size else 16,
        joint_attention_dim=3 * (2560 if full_size else 16),
        axes_dims_rope=[32 if full_size else 4] * 4,
        guidance_embeds=False,
    )  # fmt: skip
    scheduler_config = {"shift": 3.0, "use_dynamic_shifting": True}
    return write_scheduler_and_index(
        directory,
        "Flux2KleinPipeline",
        full_size=full_size,
        scheduler_config=scheduler_config,
        is_distilled=True,
    )
