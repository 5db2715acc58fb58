"""Random IP-Adapters and a CLIP image encoder, in the layout of the authors' repository."""

import json
from pathlib import Path

import diffusers
import torch
import transformers
from safetensors.torch import save_file

HIDDEN_SIZE, PROJECTION_DIM, RESAMPLER_DIM, IMAGE_SIZE = 32, 24, 128, 28


def write_image_encoder(directory: Path) -> Path:
    torch.manual_seed(0)
    config = transformers.CLIPVisionConfig(
        hidden_size=HIDDEN_SIZE, projection_dim=PROJECTION_DIM, intermediate_size=64,
        num_hidden_layers=3, num_attention_heads=2, image_size=IMAGE_SIZE, patch_size=7,
    )  # fmt: skip
    transformers.CLIPVisionModelWithProjection(config).save_pretrained(directory)
    return directory


def _list_projection_shapes(is_plus: bool, output_dim: int) -> dict[str, tuple[int, ...]]:
    dim = RESAMPLER_DIM
    biased_layers: dict[str, tuple[int, ...]]
    shapes: dict[str, tuple[int, ...]] = {}
    if is_plus:
        shapes["latents"] = 1, 16, dim
        biased_layers = {
            "proj_in": (dim, HIDDEN_SIZE), "proj_out": (output_dim, dim), "norm_out": (output_dim,),
        }  # fmt: skip
        for prefix in (f"layers.{index}" for index in range(4)):
            biased_layers |= {f"{prefix}.{name}": (dim,) for name in ("0.norm1", "0.norm2", "1.0")}
            shapes |= {
                f"{prefix}.0.to_q.weight": (dim, dim),
                f"{prefix}.0.to_kv.weight": (2 * dim, dim),
                f"{prefix}.0.to_out.weight": (dim, dim),
                f"{prefix}.1.1.weight": (4 * dim, dim),
                f"{prefix}.1.3.weight": (dim, 4 * dim),
            }
    else:
        biased_layers = {"proj": (4 * output_dim, PROJECTION_DIM), "norm": (output_dim,)}
    for name, shape in biased_layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {f"image_proj.{name}": shape for name, shape in shapes.items()}


def write_ip_adapter(path: Path, model_directory: Path, is_plus: bool) -> Path:
    """Write an adapter whose layers are numbered as diffusers lists the U-Net's processors."""
    config = json.loads((model_directory / "unet" / "config.json").read_text("utf-8"))
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel.from_config(config)
    shapes = _list_projection_shapes(is_plus, config["cross_attention_dim"])
    for number, name in enumerate(unet.attn_processors):
        if name.endswith("attn2.processor"):
            shape = unet.get_submodule(name.removesuffix(".processor")).to_k.weight.shape
            shapes |= {f"ip_adapter.{number}.to_{kind}_ip.weight": shape for kind in "kv"}
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator) / shape[-1] ** 0.5
        is_norm_weight = len(shape) == 1 and name.endswith("weight")
        # Without this gain, a random U-Net would barely respond to the image.
        gain = 4 if "to_v_ip" in name else 1
        tensors[name] = (gain * values + is_norm_weight).half()
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)
    return path
