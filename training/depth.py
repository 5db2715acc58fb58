"""A small DPT that, like MiDaS, predicts inverse depth up to scale and shift."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DPTConfig, DPTForDepthEstimation

from training.data import Bucket, normalize_pixels, sample_batch_indices
from training.fit import DEVICE

RESOLUTION = 128
BATCH_SIZE = 8


def build_depth_model() -> DPTForDepthEstimation:
    config = DPTConfig(
        image_size=RESOLUTION,
        patch_size=8,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=2,
        backbone_out_indices=[0, 1, 2, 3],
        readout_type="ignore",
        reassemble_factors=[2, 1, 0.5, 0.25],
        neck_hidden_sizes=[24, 32, 48, 64],
        fusion_hidden_size=24,
        use_auxiliary_head=False,
        initializer_range=0.05,
    )
    model = DPTForDepthEstimation(config)
    # A positive bias keeps the final ReLU active.
    output_layer: Any = model.head.head[-2]
    torch.nn.init.constant_(output_layer.bias, 2)
    return model


def _normalize_scale_and_shift(maps: Tensor) -> Tensor:
    centered = maps - maps.mean((2, 3), keepdim=True)
    return centered / (centered.abs().mean((2, 3), keepdim=True) + 1e-4)


def build_depth_loss(
    model: DPTForDepthEstimation, buckets: list[Bucket]
) -> Callable[[float], Tensor]:
    def compute_loss(_progress: float) -> Tensor:
        bucket, indices = sample_batch_indices(buckets, BATCH_SIZE)
        images, ground_truth = (
            F.interpolate(
                maps.to(DEVICE), (RESOLUTION, RESOLUTION), mode="bilinear", antialias=True
            )
            for maps in (
                normalize_pixels(bucket.pixels[indices]),
                bucket.disparity[indices].float(),
            )
        )
        prediction = model(images).predicted_depth[:, None].float()
        # Scale- and shift-invariant loss with multiscale gradient matching (Ranftl et al. 2020,
        # "Towards Robust Monocular Depth Estimation").
        error = _normalize_scale_and_shift(prediction) - _normalize_scale_and_shift(ground_truth)
        gradient_losses = [
            error[..., ::stride, ::stride].diff(dim=axis).abs().mean()
            for stride in (1, 2, 4)
            for axis in (2, 3)
        ]
        return error.abs().mean() + 0.5 * torch.stack(gradient_losses).sum()

    return compute_loss
