"""SDXL and Kandinsky 3 with random weights in the Hub layout, full size or tiny for tests.

Tiny models reduce only channel and layer counts, so they keep the real size constraints and
conditioning.
"""

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import sentencepiece
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import save_file
from torch import Tensor, nn

from kgen.models.catalog import BUILT_IN_DIRECTORY

SCALED_LINEAR = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "timestep_spacing": "leading",
    "steps_offset": 1,
}
_POOL_SIZE = 1 << 22
# Output layers are scaled down: the UNet's to keep CFG sampling stable, and the vocoder's to keep
# the audio from clipping.
_OUTPUT_LAYER_GAINS = {"conv_out.weight": 0.3, "conv_post.weight": 0.01}
_TIED_WEIGHT_KEYS = "encoder.embed_tokens.weight", "lm_head.weight"


def _sample_weight(name: str, shape: torch.Size, pool: Tensor) -> Tensor:
    """Return weights that keep activations near unit scale, and no zeros that mask an input."""
    start = int(torch.randint(_POOL_SIZE // 2, ()))
    count = shape.numel()
    values = (
        pool[start : start + count]
        if count < _POOL_SIZE // 2
        else pool.repeat(count // _POOL_SIZE + 1)[:count]
    ).view(shape)
    if len(shape) <= 1:
        # A larger query norm makes attention sensitive to positions.
        norm_scale = 3 if ".norm_q." in name else 1
        mean = norm_scale if name.endswith(("weight", "running_var")) else 0
        return 0.1 * values + mean
    gain = _OUTPUT_LAYER_GAINS.get(name, 0.2 if name.endswith(".q.weight") else 1)
    return values * (gain * shape[1:].numel() ** -0.5)


def write_random_module(
    directory: Path,
    build: Callable[[], Any],
    shard_count: int = 1,
    dtype: torch.dtype = torch.float16,
    convert_key: Callable[[str], str] = str,
) -> None:
    """Write random half-precision weights shard by shard, so the module need not fit in memory.

    `convert_key` maps each state dict key to its published name, where the two differ.
    """
    with init_empty_weights():
        module = build()
    directory.mkdir(parents=True)
    from_diffusers = isinstance(module, diffusers.ModelMixin)
    if not from_diffusers:
        module.config.architectures = [type(module).__name__]
    (module.save_config if from_diffusers else module.config.save_pretrained)(directory)
    prefix = "text_model." if type(module).__name__ == "CLIPTextModel" else ""
    shapes = [
        (convert_key(prefix + name.removeprefix(prefix)), value.shape)
        for name, value in module.state_dict().items()
        if not name.endswith(_TIED_WEIGHT_KEYS)
    ]
    stem = "diffusion_pytorch_model" if from_diffusers else "model"
    pool = torch.randn(_POOL_SIZE).to(dtype)
    variant = ".fp16" if dtype == torch.float16 else ""
    weight_map: dict[str, str] = {}
    for shard in range(shard_count):
        shard_suffix = f"-{shard + 1:05}-of-{shard_count:05}" if shard_count > 1 else ""
        file = f"{stem}{variant}{shard_suffix}.safetensors"
        shard_shapes = shapes[
            shard * len(shapes) // shard_count : (shard + 1) * len(shapes) // shard_count
        ]
        tensors = {name: _sample_weight(name, shape, pool) for name, shape in shard_shapes}
        save_file(
            {
                name: tensor.float() if ".wo." in name else tensor
                for name, tensor in tensors.items()
            },
            directory / file,
            {"format": "pt"},
        )
        weight_map |= dict.fromkeys(tensors, file)
    if shard_count > 1:
        _write_json(
            directory / f"{stem}.safetensors.index{variant}.json",
            {"metadata": {}, "weight_map": weight_map},
        )


def _write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def edit_config(directory: Path, *absent_keys: str, **values: object) -> None:
    """Remove `absent_keys` from the config and set `values`, to match a published config."""
    (path,) = directory.glob("*config.json")
    config = json.loads(path.read_bytes()) | values
    _write_json(path, {key: value for key, value in config.items() if key not in absent_keys})


def write_model_index(
    directory: Path, pipeline: str, classes: dict[str, Any], **index_entries: object
) -> None:
    components = {
        name: [model_class.__module__.split(".")[0], model_class.__name__]
        if model_class
        else [None, None]
        for name, model_class in classes.items()
    }
    _write_json(
        directory / "model_index.json", {"_class_name": pipeline, **components, **index_entries}
    )


def write_clip(
    directory: Path,
    suffix: str,
    width: int,
    layer_count: int,
    pad_token: str,
    has_projection: bool = True,
) -> None:
    bpe_model = json.loads((BUILT_IN_DIRECTORY / "tokenizer" / "tokenizer.json").read_bytes())[
        "model"
    ]
    tokenizer = directory / f"tokenizer{suffix}"
    _write_json(tokenizer / "vocab.json", bpe_model["vocab"])
    _write_json(
        tokenizer / "tokenizer_config.json",
        {"model_max_length": 77, "pad_token": pad_token, "tokenizer_class": "CLIPTokenizer"},
    )
    (tokenizer / "merges.txt").write_text(
        "\n".join(["#version: 0.2", *map(" ".join, bpe_model["merges"])]), "utf-8"
    )
    config = transformers.CLIPTextConfig(
        vocab_size=49408 if width >= 768 else len(bpe_model["vocab"]),
        hidden_size=width, projection_dim=width, intermediate_size=4 * width,
        num_hidden_layers=layer_count, num_attention_heads=max(2, width // 64),
        hidden_act="gelu" if suffix else "quick_gelu",
        bos_token_id=0, eos_token_id=2,
    )  # fmt: skip
    model_class = (
        transformers.CLIPTextModelWithProjection
        if suffix and has_projection
        else transformers.CLIPTextModel
    )
    write_random_module(directory / f"text_encoder{suffix}", lambda: model_class(config))


def build_sdxl_unet(full_size: bool, refiner: bool = False, in_channels: int = 4) -> nn.Module:
    clip_l_dim, clip_g_dim, time_embed_dim = (768, 1280, 256) if full_size else (16, 24, 8)
    block_channels = (384, 768, 1536, 1536) if refiner else (320, 640, 1280)
    block_types = ["", "CrossAttn", "CrossAttn", ""][: len(block_channels)]
    return diffusers.UNet2DConditionModel(
        sample_size=128 if full_size else 8,
        in_channels=in_channels,
        block_out_channels=block_channels
        if full_size
        else [8 * (width // 320) + 8 for width in block_channels],
        layers_per_block=2 if full_size else 1,
        down_block_types=[f"{block_type}DownBlock2D" for block_type in block_types],
        up_block_types=[f"{block_type}UpBlock2D" for block_type in reversed(block_types)],
        transformer_layers_per_block=(4 if refiner else (1, 2, 10)) if full_size else 1,
        attention_head_dim=[width // 64 for width in block_channels] if full_size else 2,
        norm_num_groups=32 if full_size else 4,
        cross_attention_dim=clip_g_dim if refiner else clip_l_dim + clip_g_dim,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=time_embed_dim,
        projection_class_embeddings_input_dim=clip_g_dim + (5 if refiner else 6) * time_embed_dim,
    )


def write_sdxl(
    directory: Path, full_size: bool = False, refiner: bool = False, in_channels: int = 4
) -> Path:
    torch.manual_seed(0)
    write_random_module(
        directory / "vae",
        lambda: diffusers.AutoencoderKL(
            block_out_channels=(128, 256, 512, 512) if full_size else (8, 8, 16, 16),
            down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4,
            layers_per_block=2 if full_size else 1, norm_num_groups=32 if full_size else 4,
            scaling_factor=0.13025,
        ),
    )  # fmt: skip
    write_clip(directory, "_2", *((1280, 32) if full_size else (24, 3)), "!")
    if not refiner:
        write_clip(directory, "", *((768, 12) if full_size else (16, 3)), "<|endoftext|>")
    write_random_module(
        directory / "unet", lambda: build_sdxl_unet(full_size, refiner, in_channels)
    )
    diffusers.EulerDiscreteScheduler(beta_schedule="scaled_linear", **SCALED_LINEAR).save_config(
        directory / "scheduler"
    )
    classes = {
        "scheduler": diffusers.EulerDiscreteScheduler,
        "text_encoder": None if refiner else transformers.CLIPTextModel,
        "text_encoder_2": transformers.CLIPTextModelWithProjection,
        "tokenizer": None if refiner else transformers.CLIPTokenizer,
        "tokenizer_2": transformers.CLIPTokenizer,
        "unet": diffusers.UNet2DConditionModel,
        "vae": diffusers.AutoencoderKL,
    }
    extra = {"requires_aesthetics_score": True} if refiner else {}
    pipeline = "StableDiffusionXLImg2ImgPipeline" if refiner else "StableDiffusionXLPipeline"
    write_model_index(
        directory, pipeline, classes, force_zeros_for_empty_prompt=not refiner, **extra
    )
    return directory


def train_sentencepiece(lines: list[str]) -> bytes:
    """Train a SentencePiece model with T5's special token ids."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=200, hard_vocab_limit=False,
        pad_id=0, eos_id=1, unk_id=2, bos_id=-1, minloglevel=2, num_threads=1,
        character_coverage=1.0,
    )  # fmt: skip
    return model.getvalue()


def build_kandinsky_unet(full_size: bool) -> nn.Module:
    if full_size:
        return diffusers.Kandinsky3UNet()
    return diffusers.Kandinsky3UNet(
        time_embedding_dim=16, groups=2, attention_head_dim=8, block_out_channels=(16, 16, 32, 32),
        cross_attention_dim=32, encoder_hid_dim=32, layers_per_block=2,
    )  # fmt: skip


def write_kandinsky(directory: Path, full_size: bool = False) -> Path:
    torch.manual_seed(0)
    write_random_module(directory / "unet", lambda: build_kandinsky_unet(full_size))
    write_random_module(
        directory / "movq",
        lambda: diffusers.VQModel(
            block_out_channels=(256, 512, 512, 1024) if full_size else (32, 32, 32, 32),
            down_block_types=["DownEncoderBlock2D"] * 3 + ["AttnDownEncoderBlock2D"],
            up_block_types=["AttnUpDecoderBlock2D"] + ["UpDecoderBlock2D"] * 3,
            layers_per_block=2 if full_size else 1, latent_channels=4, vq_embed_dim=4,
            num_vq_embeddings=16384 if full_size else 32, norm_type="spatial",
        ),
    )  # fmt: skip
    sizes: tuple[Any, ...] = (
        (32128, 4096, 256, 16384, 32, 16) if full_size else (320, 32, 8, 64, 2, 4)
    )
    names = "vocab_size", "d_model", "d_kv", "d_ff", "num_layers", "num_heads"
    config = transformers.T5Config(
        **dict(zip(names, sizes, strict=True)), feed_forward_proj="gated-silu"
    )
    write_random_module(
        directory / "text_encoder", lambda: transformers.T5EncoderModel(config), shard_count=5
    )
    _write_json(
        directory / "tokenizer" / "tokenizer_config.json", {"tokenizer_class": "T5Tokenizer"}
    )
    words = json.loads((BUILT_IN_DIRECTORY / "words.json").read_bytes())
    (directory / "tokenizer" / "spiece.model").write_bytes(train_sentencepiece([*words, "a, b. c"]))
    diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2", **SCALED_LINEAR).save_config(
        directory / "scheduler"
    )
    classes = {
        "movq": diffusers.VQModel,
        "scheduler": diffusers.DDPMScheduler,
        "text_encoder": transformers.T5EncoderModel,
        "tokenizer": transformers.T5Tokenizer,
        "unet": diffusers.Kandinsky3UNet,
    }
    write_model_index(directory, "Kandinsky3Pipeline", classes)
    return directory
