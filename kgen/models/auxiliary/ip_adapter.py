"""IP-Adapter's networks, which turn an image into keys and values for a U-Net's cross-attention.

Ye et al. 2023, "IP-Adapter". Parameters have the names of the published files.
"""

import hashlib
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from kgen.core.types import Size
from kgen.models.checkpoints.ip_adapters import get_layer_name, read_ip_adapter_config
from kgen.models.checkpoints.safetensors_header import TensorShapes, read_tensor_shapes
from kgen.models.components import ComponentSpec
from kgen.models.families.image_prompt import compute_attention
from kgen.models.finite_checks import check_finite
from kgen.models.loader import ModelManager
from kgen.models.text_encoders.prompt_cache import PromptEmbedsCache
from kgen.models.weights import LazyStateDict

RESAMPLER_HEAD_DIM = 64


def _create_linear(shapes: TensorShapes, name: str) -> nn.Linear:
    out_features, in_features = shapes[f"{name}.weight"]
    return nn.Linear(in_features, out_features, bias=f"{name}.bias" in shapes)


def _create_norm(shapes: TensorShapes, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(shapes[f"{name}.weight"][0])


class _ImageProjection(nn.Module):
    def __init__(self, shapes: TensorShapes) -> None:
        super().__init__()
        self.proj = _create_linear(shapes, "image_proj.proj")
        self.norm = _create_norm(shapes, "image_proj.norm")

    def forward(self, image_embeds: Tensor) -> Tensor:
        return self.norm(self.proj(image_embeds).unflatten(1, (-1, *self.norm.normalized_shape)))


class _PerceiverAttention(nn.Module):
    def __init__(self, shapes: TensorShapes, prefix: str) -> None:
        super().__init__()
        self.norm1, self.norm2 = (_create_norm(shapes, f"{prefix}.norm{n}") for n in (1, 2))
        self.to_q, self.to_kv, self.to_out = (
            _create_linear(shapes, f"{prefix}.to_{name}") for name in ("q", "kv", "out")
        )

    def forward(self, features: Tensor, latents: Tensor) -> Tensor:
        latents = self.norm2(latents)
        key, value = self.to_kv(torch.cat([self.norm1(features), latents], 1)).chunk(2, -1)
        head_count = key.shape[-1] // RESAMPLER_HEAD_DIM
        return self.to_out(compute_attention(self.to_q(latents), key, value, head_count=head_count))


class _ResamplerLayer(nn.ModuleList):
    def __init__(self, shapes: TensorShapes, prefix: str) -> None:
        feed_forward = nn.Sequential(
            _create_norm(shapes, f"{prefix}.1.0"),
            _create_linear(shapes, f"{prefix}.1.1"),
            nn.GELU(),
            _create_linear(shapes, f"{prefix}.1.3"),
        )
        super().__init__([_PerceiverAttention(shapes, f"{prefix}.0"), feed_forward])

    def forward(self, features: Tensor, latents: Tensor) -> Tensor:
        attention, feed_forward = self
        latents = latents + attention(features, latents)
        return latents + feed_forward(latents)


class _Resampler(nn.Module):
    def __init__(self, shapes: TensorShapes) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.empty(shapes["image_proj.latents"]))
        self.proj_in = _create_linear(shapes, "image_proj.proj_in")
        self.proj_out = _create_linear(shapes, "image_proj.proj_out")
        self.norm_out = _create_norm(shapes, "image_proj.norm_out")
        prefixes = takewhile(
            lambda prefix: f"{prefix}.0.to_q.weight" in shapes,
            (f"image_proj.layers.{index}" for index in count()),
        )
        self.layers = nn.ModuleList(_ResamplerLayer(shapes, prefix) for prefix in prefixes)

    def forward(self, hidden_states: Tensor) -> Tensor:
        features = self.proj_in(hidden_states)
        latents = self.latents.expand(len(features), -1, -1)
        for layer in self.layers:
            latents = layer(features, latents)
        return self.norm_out(self.proj_out(latents))


class _IPAdapterModule(nn.Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        shapes, config = read_tensor_shapes(path), read_ip_adapter_config(path)
        self.image_proj = _Resampler(shapes) if config.is_plus else _ImageProjection(shapes)
        self.ip_adapter = nn.ModuleDict()
        for layer_name in map(get_layer_name, range(len(config.layer_widths))):
            self.ip_adapter[layer_name] = nn.ModuleDict(
                {
                    name: _create_linear(shapes, f"ip_adapter.{layer_name}.{name}")
                    for name in ("to_k_ip", "to_v_ip")
                }
            )

    def forward(self, features: Tensor) -> Tensor:
        """Return (batch, key or value, tokens, the layers' widths concatenated)."""
        tokens = self.image_proj(features)
        layers = (
            torch.stack([projection(tokens) for projection in layer.children()], 1)
            for layer in self.ip_adapter.values()
        )
        return torch.cat(list(layers), -1)


def _preprocess_image(image: Image.Image, side: int) -> Tensor:
    """Resize, crop to the center square and normalize, as CLIP's image processor does."""
    size = Size(*(length * side // min(image.size) for length in image.size))
    left, top = ((length - side) // 2 for length in size)
    image = image.resize(size, Image.Resampling.BICUBIC).crop((left, top, left + side, top + side))
    pixels = (np.asarray(image) / 255 - OPENAI_CLIP_MEAN) / OPENAI_CLIP_STD
    return torch.from_numpy(pixels).float().permute(2, 0, 1)


def _get_cache_key(image: Image.Image) -> str:
    return f"{image.size} {hashlib.sha256(image.tobytes()).hexdigest()}"


class IPAdapter:
    def __init__(self, path: Path, encoder_directory: Path, model_manager: ModelManager) -> None:
        self.config, self._model_manager = read_ip_adapter_config(path), model_manager

        def build_empty_encoder() -> nn.Module:
            config = transformers.CLIPVisionConfig.from_json_file(encoder_directory / "config.json")
            return transformers.CLIPVisionModelWithProjection(config)

        # Like text encoders, these run before denoising and are not needed again.
        self._encoder = ComponentSpec(
            encoder_directory,
            "text",
            lambda: transformers.CLIPVisionModelWithProjection,
            build_empty_module=build_empty_encoder,
            name="image encoder",
        )
        self._adapter = ComponentSpec(
            path,
            "text",
            lambda: _IPAdapterModule,
            build_empty_module=lambda: _IPAdapterModule(path),
            load_converted_weights=lambda: LazyStateDict(path),
            name="IP-Adapter",
        )

    def _compute_features(self, image: Image.Image) -> Tensor:
        """Return the adapter's unconditional and conditional input."""
        encoder = self._model_manager.get_module(self._encoder)
        pixels = _preprocess_image(image, encoder.config.image_size)[None]
        pixels = pixels.to(self._model_manager.device, encoder.dtype)
        if self.config.is_plus:
            output = encoder(
                torch.cat([torch.zeros_like(pixels), pixels]), output_hidden_states=True
            )
            return output.hidden_states[-2]
        image_embeds = encoder(pixels).image_embeds
        return torch.cat([torch.zeros_like(image_embeds), image_embeds])

    def _compute_key_values(self, features: Tensor) -> Tensor:
        adapter = self._model_manager.get_module(self._adapter)
        key_values = adapter(features.to(next(adapter.parameters()).dtype))
        return check_finite(key_values.cpu(), "IP-Adapter")

    def encode_images(self, images: list[Image.Image]) -> Tensor:
        """Return the keys and values of RGB `images` on the CPU, from the disk cache if possible.

        The shape is (negative or positive, images, key or value, tokens, concatenated widths).
        """
        manager, components = self._model_manager, (self._encoder, self._adapter)
        cache = PromptEmbedsCache(
            manager.cache_directory,
            [component.path for component in components],
            ("IP-Adapter", manager.device.type, [*map(manager.get_dtype, components)]),
        )
        keys = list(map(_get_cache_key, images))
        entries = {key: entry for key in keys if (entry := cache.get_embeds(key))}
        features = {
            key: self._compute_features(image)
            for key, image in zip(keys, images, strict=True)
            if key not in entries
        }
        if features:
            manager.release_unless_persistent(self._encoder)
            new_entries = {
                key: {"key_values": self._compute_key_values(features[key])} for key in features
            }
            manager.release_unless_persistent(self._adapter)
            cache.put_embeds(new_entries)
            entries |= new_entries
        return torch.stack([entries[key]["key_values"] for key in keys], 1)
