"""Render an image from new viewpoints as depth layers, each inpainted behind its occluders.

Unlike a warp computed for each view, layers preserve thin objects, antialias their edges, and show
a consistent background in disoccluded regions.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.animate.camera import CameraTransform
from kgen.animate.disparity import MIN_DISPARITY
from kgen.generate.crop_regions import Box
from kgen.generate.image_ops import dilate_mask, fill_push_pull, get_tensor_size
from kgen.recipes.cameras import DEFAULT_FOV_DEGREES, compute_focal_length
from kgen.video.warp import get_projection_matrix

LAYER_COUNT = 10
LAYER_THICKNESS = (1 - MIN_DISPARITY) / LAYER_COUNT
# Disparity difference between adjacent pixels that indicates an object boundary.
DEPTH_EDGE_THRESHOLD = 1.5 * LAYER_THICKNESS


class DepthLayer(NamedTuple):
    color: Tensor
    opacity: Tensor
    # Defined at every pixel, and extrapolated smoothly past the layer's edges.
    disparity: Tensor


def sharpen_disparity(disparity: Tensor) -> Tensor:
    """Close holes in a 1×1×H×W disparity map and turn its blurred edges into steps.

    The foreground is dilated to include the fringe pixels that contain its color.
    """
    disparity = -dilate_mask(-dilate_mask(disparity, 2), 2)
    for _ in range(2):
        near_disparity, far_disparity = dilate_mask(disparity, 2), -dilate_mask(-disparity, 2)
        snapped_disparity = torch.where(
            disparity - far_disparity > (near_disparity - far_disparity) / 4,
            near_disparity,
            far_disparity,
        )
        disparity = torch.where(
            near_disparity - far_disparity > DEPTH_EDGE_THRESHOLD, snapped_disparity, disparity
        )
    neighborhoods = (
        F.pad(dilate_mask(disparity, 1), (2,) * 4, "replicate").unfold(2, 5, 1).unfold(3, 5, 1)
    )
    return neighborhoods[..., ::2, ::2].flatten(4).median(4).values


def _blur_mask(mask: Tensor) -> Tensor:
    return F.avg_pool2d(mask, 3, 1, 1, count_include_pad=False)


def _smooth_disparity(disparity: Tensor) -> Tensor:
    """Low-pass the disparity, since small depth errors would bend straight lines."""
    coarse_disparity = _blur_mask(F.avg_pool2d(disparity, 8, ceil_mode=True))
    return F.interpolate(coarse_disparity, disparity.shape[2:], mode="bilinear")


def build_depth_layers(pixels: Tensor, disparity: Tensor) -> list[DepthLayer]:
    """Split 1×3×H×W `pixels` into layers by `disparity`, nearest first. The last is opaque."""
    layer_indices = (
        ((disparity - MIN_DISPARITY) / LAYER_THICKNESS).floor().clamp(0, LAYER_COUNT - 1)
    )
    # These pixels may contain the color of an adjacent foreground object.
    fringe_mask = (dilate_mask(disparity, 2) - disparity > DEPTH_EDGE_THRESHOLD).float()
    layers: list[DepthLayer] = []
    for layer_index in layer_indices.unique().tolist():
        layer_mask, occluder_mask = (
            (layer_indices == layer_index).float(),
            (layer_indices > layer_index).float(),
        )
        # Extend the layer behind occluders wherever it makes up most of their surroundings.
        coverage = (fill_push_pull(layer_mask, 1 - occluder_mask) > 0.5).float()
        # On a slope, also extend it under the next layer, so that no crack opens between them.
        coverage = torch.maximum(coverage, occluder_mask * dilate_mask(layer_mask, 3))
        source_mask = (
            layer_mask * (1 - fringe_mask) if (layer_mask > fringe_mask).any() else layer_mask
        )
        filled_channels = fill_push_pull(torch.cat([pixels, disparity], 1), source_mask)
        fill_weight = torch.maximum(
            _blur_mask(fringe_mask),
            occluder_mask * (disparity - filled_channels[:, 3:] > DEPTH_EDGE_THRESHOLD),
        )
        layers.append(
            DepthLayer(
                torch.lerp(pixels, filled_channels[:, :3], fill_weight),
                _blur_mask(coverage),
                _smooth_disparity(filled_channels[:, 3:]),
            )
        )
    return layers[::-1]


def render_layers(
    layers: list[DepthLayer],
    transform: CameraTransform,
    window: Box,
    *,
    fov_degrees: float = DEFAULT_FOV_DEGREES,
) -> Tensor:
    """Composite the `window` region after the camera `transform`, as 1×3×H×W in [-1, 1]."""
    reference = layers[0].color
    size = get_tensor_size(reference)
    matrix = get_projection_matrix(transform, size, compute_focal_length(size, fov_degrees))
    inverse_matrix = np.linalg.inv(matrix[:, :3])
    shift = reference.new_tensor(inverse_matrix @ matrix[:, 3])
    columns, rows = (torch.arange(*window[n::2], device=reference.device) for n in (0, 1))
    x, y = torch.meshgrid(columns.float(), rows.float(), indexing="xy")
    rays = torch.stack([x, y, torch.ones_like(x)], -1).view(-1, 3) @ reference.new_tensor(
        inverse_matrix.T
    )
    horizon = rays[:, :2] / rays[:, 2:].clamp(min=1e-3)
    # The source of a pixel is `far_coordinates + disparity * parallax`, in grid_sample's
    # coordinates.
    far_coordinates = (2 * horizon + 1) / reference.new_tensor(size) - 1
    parallax = 2 * (horizon * shift[2] - shift[:2]) / reference.new_tensor(size)

    def sample_at(source: Tensor, coordinates: Tensor, mode: str = "bilinear") -> Tensor:
        return F.grid_sample(source, coordinates[None, None], mode, "border", False)[0, :, 0].T

    color, transmittance = (
        reference.new_zeros(len(far_coordinates), 3),
        reference.new_ones(len(far_coordinates), 1),
    )
    for layer in layers:
        coordinates = far_coordinates.add(parallax, alpha=float(layer.disparity.mean()))
        for _ in range(2):
            coordinates = far_coordinates.addcmul(parallax, sample_at(layer.disparity, coordinates))
        weight = transmittance * sample_at(layer.opacity, coordinates)
        visible_indices = (weight[:, 0] > 1e-4).nonzero()[:, 0]
        color[visible_indices] += weight[visible_indices] * sample_at(
            layer.color, coordinates[visible_indices], "bicubic"
        )
        transmittance -= weight
    return color.T.reshape(1, 3, *x.shape)
