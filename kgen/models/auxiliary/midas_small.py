"""MiDaS 2.1 small: an EfficientNet-Lite3 from timm, and a decoder that fuses four of its scales.

Layers are named as in the official checkpoint, which is loaded as tensors only.
"""

from pathlib import Path
from typing import Any

import timm
import torch.nn.functional as F
from torch import Tensor, nn

from kgen.models.checkpoints.torch_pickle import load_tensors
from kgen.models.components import ComponentSpec
from kgen.models.weights import LazyStateDict

PREPROCESSOR_CONFIG = {
    "size": 256,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
    "keep_aspect_ratio": True,
    "ensure_multiple_of": 32,
}
_ENCODER_CHANNELS = 32, 48, 136, 384
_DECODER_CHANNELS = 64, 128, 256, 512


def _create_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, bias: bool = True
) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=bias)


class _ResidualConvUnit(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = _create_conv(channels, channels), _create_conv(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.conv2(self.conv1(features.relu()).relu())


class _FeatureFusionBlock(nn.Module):
    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.resConfUnit1, self.resConfUnit2 = (
            _ResidualConvUnit(channels),
            _ResidualConvUnit(channels),
        )
        self.out_conv = _create_conv(channels, out_channels, 1)

    def forward(self, coarse_features: Tensor | None, skip_features: Tensor) -> Tensor:
        fused_features = (
            skip_features
            if coarse_features is None
            else coarse_features + self.resConfUnit1(skip_features)
        )
        fused_features = self.resConfUnit2(fused_features)
        return self.out_conv(
            F.interpolate(fused_features, scale_factor=2, mode="bilinear", align_corners=True)
        )


class MidasSmall(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        encoder: Any = timm.create_model("tf_efficientnet_lite3")
        stages = (
            # timm's norm layer includes the activation, which has its own index in the checkpoint.
            [encoder.conv_stem, encoder.bn1, nn.Identity(), *encoder.blocks[:2]],
            encoder.blocks[2:3],
            encoder.blocks[3:5],
            encoder.blocks[5:],
        )
        self.pretrained, self.scratch = nn.ModuleDict(), nn.ModuleDict()
        for level, (stage, encoder_channels, decoder_channels) in enumerate(
            zip(stages, _ENCODER_CHANNELS, _DECODER_CHANNELS, strict=True), 1
        ):
            self.pretrained[f"layer{level}"] = nn.Sequential(*stage)
            self.scratch[f"layer{level}_rn"] = _create_conv(
                encoder_channels, decoder_channels, bias=False
            )
            self.scratch[f"refinenet{level}"] = _FeatureFusionBlock(
                decoder_channels, max(decoder_channels // 2, 64)
            )
        self.scratch["output_conv"] = nn.Sequential(
            _create_conv(64, 32),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            _create_conv(32, 32),
            nn.ReLU(),
            _create_conv(32, 1, 1),
            nn.ReLU(),
        )

    def forward(self, features: Tensor) -> tuple[Tensor]:
        """Return disparity (B, H, W) in a one-element tuple, as transformers' models do."""
        stage_features = []
        for stage in self.pretrained.values():
            features = stage(features)
            stage_features.append(features)
        fused_features = None
        for level, skip_features in reversed(list(enumerate(stage_features, 1))):
            fused_features = self.scratch[f"refinenet{level}"](
                fused_features, self.scratch[f"layer{level}_rn"](skip_features)
            )
        return (self.scratch["output_conv"](fused_features)[:, 0],)


def create_component(path: Path) -> ComponentSpec:
    return ComponentSpec(
        path,
        "exact",
        lambda: MidasSmall,
        build_empty_module=MidasSmall,
        load_converted_weights=lambda: LazyStateDict.from_tensors(load_tensors(path)),
    )
