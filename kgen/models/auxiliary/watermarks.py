"""A probe that detects overlaid text in SigLIP's patch features; `training.watermarks` trains it.

SigLIP's pooled embedding is insensitive to a line of text in a corner, but its middle layers are
not.
"""

from functools import cache

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from kgen.models.catalog.auxiliary_models import WATERMARK_PROBE

SIGLIP_LAYERS = 6, 8
FEATURE_DIM = 768
HIDDEN_DIM = 32
TOP_K_PATCHES = 2  # The score averages the logits of this many top patches.
# The logit that gives a score of 0.5. It is positive because some of an image's many patches exceed
# 0 by chance.
LOGIT_OFFSET = 2.3


class WatermarkProbe(nn.Module):
    """Maps patch features (..., layers, FEATURE_DIM) to one watermark logit per patch."""

    def __init__(self) -> None:
        super().__init__()
        in_features = len(SIGLIP_LAYERS) * FEATURE_DIM
        self.spread = nn.BatchNorm1d(in_features, affine=False)
        self.head = nn.Sequential(
            nn.Dropout(0.2), nn.Linear(in_features, HIDDEN_DIM), nn.ReLU(), nn.Linear(HIDDEN_DIM, 1)
        )

    def forward(self, patches: Tensor) -> Tensor:
        features = nn.functional.layer_norm(patches, (FEATURE_DIM,)).reshape(
            -1, len(SIGLIP_LAYERS) * FEATURE_DIM
        )
        return self.head(self.spread(features)).view(patches.shape[:-2])


@cache
def _load_probe() -> WatermarkProbe:
    probe = WatermarkProbe().eval()
    probe.load_state_dict(load_file(WATERMARK_PROBE))
    return probe


@torch.inference_mode()
def compute_watermark_scores(patches: Tensor) -> Tensor:
    """Return a score in [0, 1] per image, from `patches` (N, patches, layers, FEATURE_DIM)."""
    return (_load_probe()(patches).topk(TOP_K_PATCHES).values.mean(1) - LOGIT_OFFSET).sigmoid()
