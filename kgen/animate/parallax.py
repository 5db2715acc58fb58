"""Implements `--parallax`: camera motion over one image, cropped so that no border shows."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from kgen.animate.camera import CameraTransform
from kgen.animate.depth_layers import build_depth_layers, render_layers, sharpen_disparity
from kgen.animate.renderer import accumulate_transforms
from kgen.animate.timeline import Timeline
from kgen.core.types import Size
from kgen.generate.crop_regions import Box
from kgen.generate.image_ops import get_tensor_size
from kgen.recipes.cameras import Velocity, compute_focal_length
from kgen.recipes.curves import smoothstep
from kgen.video.warp import get_projection_matrix

type CameraPath = Callable[
    [float], list[CameraTransform]
]  # speed multiplier -> one transform per frame


def _interpolate_transform(transform: CameraTransform, fraction: float) -> CameraTransform:
    """Interpolate from the identity to `transform`, keeping the rotation orthonormal."""
    interpolated_transform = (1 - fraction) * np.eye(4) + fraction * transform
    left, _, right = np.linalg.svd(interpolated_transform[:3, :3])
    interpolated_transform[:3, :3] = left @ right
    return interpolated_transform


def compute_shot_transforms(
    timeline: Timeline, shot: range, disparity: Tensor, speed: float
) -> list[CameraTransform]:
    """Return the transform from the shot's first frame to each of its frames.

    In its second half, the last shot of a loop returns to its starting pose.
    """
    closes_loop = timeline.is_loop and shot.stop == len(timeline)
    stop = shot.stop + 1 if closes_loop else shot.stop
    frames = [timeline[index % len(timeline)] for index in range(shot.start + 1, stop)]
    scaled_frames = [
        replace(frame, velocity=Velocity(*(speed * v for v in frame.velocity))) for frame in frames
    ]
    transforms = [np.eye(4), *accumulate_transforms(scaled_frames, timeline.fps, disparity)]
    # Remove the scaling: a single image has a fixed unit of distance.
    for transform in transforms:
        transform[:3] /= math.hypot(*transform[0, :3])
    if not closes_loop:
        return transforms
    inverse_transform = np.linalg.inv(transforms.pop())
    return [
        _interpolate_transform(inverse_transform, smoothstep(2 * n / len(shot) - 1)) @ transform
        for n, transform in enumerate(transforms)
    ]


class CropWindow(NamedTuple):
    """The visible region of the image, in fractions of its width and height."""

    left: float = 0
    top: float = 0
    scale: float = 1


def _find_borderless_window(
    disparity: Tensor, transforms: list[CameraTransform], fov_degrees: float
) -> CropWindow:
    """Return the largest window in which the image border never appears, nearest the center."""
    size, disparities = get_tensor_size(disparity), disparity[0, 0].cpu().numpy()
    x, y = np.meshgrid(*map(np.arange, size))
    points = np.stack([x, y, np.ones_like(x), disparities], dtype=np.float32, casting="unsafe")
    edges = points[..., 0], points[:, 0], points[..., -1], points[:, -1]
    low, high = np.zeros(2), np.ones(2)
    for transform in transforms:
        matrix = get_projection_matrix(transform, size, compute_focal_length(size, fov_degrees))
        projected_edges = (matrix @ edge for edge in edges)
        left, top, right, bottom = (
            edge_points[:2] / edge_points[2].clip(1e-3) for edge_points in projected_edges
        )
        low = np.maximum(low, np.divide([left[0].max(), top[1].max()], size))
        high = np.minimum(high, np.divide([right[0].min() + 1, bottom[1].min() + 1], size))
    scale = (high - low).min()
    corner = np.clip((1 - scale) / 2, low, high - scale)
    return CropWindow(corner[0], corner[1], scale)


def fit_crop_window(
    disparity: Tensor, camera_path: CameraPath, *, max_zoom: float, fov_degrees: float
) -> tuple[CropWindow, float]:
    """Return a window that hides the border, and the speed multiplier that `max_zoom` allows."""
    speed, disparity = 1.0, sharpen_disparity(disparity)
    while (
        window := _find_borderless_window(disparity, camera_path(speed), fov_degrees)
    ).scale < 1 / max_zoom:
        speed *= min(max((1 - 1 / max_zoom) / (1 - window.scale), 0.25), 0.95)
    return window, speed


def render_parallax_frames(
    pixels: Tensor,
    disparity: Tensor,
    transforms: Iterable[CameraTransform],
    *,
    window: CropWindow,
    size: Size,
    fov_degrees: float,
) -> Iterator[Tensor]:
    """Yield a 1×3×H×W frame of `size` for each transform.

    The image is resized first, so that the window is aligned to whole pixels.
    """
    scaled_size = Size(*(math.ceil(extent / window.scale - 0.01) for extent in size))
    left, top = (
        min(math.ceil(fraction * length - 0.01), length - extent)
        for fraction, length, extent in zip(window[:2], scaled_size, size, strict=True)
    )
    layers = build_depth_layers(
        F.interpolate(pixels, scaled_size[::-1], mode="bicubic", antialias=True),
        sharpen_disparity(F.interpolate(disparity, scaled_size[::-1], mode="bilinear")),
    )
    for transform in transforms:
        yield render_layers(
            layers,
            transform,
            Box(left, top, left + size.width, top + size.height),
            fov_degrees=fov_degrees,
        )
