"""Convert affine-invariant depth estimates to a temporally stable disparity.

A disparity map is 1×1×H×W normalized inverse depth, from `MIN_DISPARITY` to 1 (nearest).
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from kgen.models.auxiliary.control_preprocessors import create_depth_control_image
from kgen.video.stages import EAGER_RUNNER, StageRunner

MIN_DISPARITY = 0.25  # The background is four times as distant as the nearest object.
SMOOTHING_SECONDS = 0.25

type DepthEstimator = Callable[[Tensor], Tensor]  # 1×3×H×W pixels -> 1×1×H×W inverse depth


def estimate_flat_depth(pixels: Tensor) -> Tensor:
    return torch.ones_like(pixels[:, :1])


def normalize_disparity(estimate: Tensor) -> Tensor:
    """Rescale inverse depth to [MIN_DISPARITY, 1], ignoring outliers. A constant map becomes 1."""
    return MIN_DISPARITY + (1 - MIN_DISPARITY) * create_depth_control_image(estimate)[:, :1]


def _blend_disparity(warped_disparity: Tensor, estimate: Tensor, weight: Tensor) -> Tensor:
    return torch.lerp(warped_disparity, normalize_disparity(estimate), weight)


def smooth_disparity(
    warped_disparity: Tensor,
    estimate: Tensor,
    seconds: float,
    run_stage: StageRunner = EAGER_RUNNER,
) -> Tensor:
    """Blend `warped_disparity` toward a new `estimate` by exponential smoothing over `seconds`."""
    weight = -math.expm1(-seconds / SMOOTHING_SECONDS)
    return run_stage(_blend_disparity, warped_disparity, estimate, weight)


def estimate_subject_distance(disparity: Tensor) -> float:
    """Return the distance of the upper-quartile disparity in the center of the image."""
    height, width = disparity.shape[2:]
    center = disparity[..., 2 * height // 5 : 3 * height // 5, 2 * width // 5 : 3 * width // 5]
    return 1 / float(center.flatten().sort().values[center.numel() * 3 // 4])
