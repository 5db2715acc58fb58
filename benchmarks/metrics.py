"""Image and video quality metrics. Frames are H×W×3 uint8 RGB arrays."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from skimage import color, data, metrics

from kgen.generate.image_ops import tensor_to_pil
from kgen.video.warp import compute_warp_field

# Flow is measured across this many frames, so that its magnitude is several pixels.
MOTION_SPAN = 6

Pixels = NDArray[np.uint8]
Flow = NDArray[np.float32]  # H×W×2 offset from each pixel to its source in the previous frame


def _to_grayscale(frame: Pixels) -> Pixels:
    return np.asarray(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY))


def _warp_backward(source: NDArray, flow: Flow) -> NDArray:
    coordinates = np.stack(np.meshgrid(*map(np.arange, flow.shape[1::-1])), -1) + flow
    return cv2.remap(
        source.astype(np.float32),
        coordinates.astype(np.float32),
        None,
        cv2.INTER_LINEAR,
        borderMode=cv2.BORDER_REPLICATE,
    )


def estimate_optical_flow(previous_frame: Pixels, current_frame: Pixels) -> Flow:
    """Return the H×W×2 DIS optical flow from `current_frame` to `previous_frame`, in pixels."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    current, previous = _to_grayscale(current_frame), _to_grayscale(previous_frame)
    return np.asarray(estimator.calc(current, previous, None))  # type: ignore[call-overload]


def measure_flicker(frames: Sequence[Pixels], flows: Sequence[Flow]) -> float:
    """Return the mean absolute 8-bit error of each frame from its warped predecessor."""
    pairs = zip(frames, frames[1:], flows, strict=False)
    return float(
        np.mean(
            [
                np.abs(_warp_backward(previous_frame, flow) - current_frame).mean()
                for previous_frame, current_frame, flow in pairs
            ]
        )
    )


def measure_motion_ratio(frames: Sequence[Pixels], flows: Sequence[Flow]) -> float:
    """Return the estimated optical flow along the commanded `flows`, as a fraction of them.

    Pixels are weighted by corner strength, because flow is well defined only at corners.
    """
    projected_motion = 0.0
    commanded_motion = 0.0
    for start in range(0, len(frames) - MOTION_SPAN, MOTION_SPAN):
        commanded = flows[start]
        for flow in flows[start + 1 : start + MOTION_SPAN]:
            commanded = flow + _warp_backward(commanded, flow)
        previous_frame = frames[start]
        current_frame = frames[start + MOTION_SPAN]
        weight = np.sqrt(cv2.cornerMinEigenVal(_to_grayscale(current_frame), 7).clip(0))[
            16:-16, 16:-16
        ]
        estimated = estimate_optical_flow(previous_frame, current_frame)[16:-16, 16:-16]
        commanded = commanded[16:-16, 16:-16]
        projected_motion += float((weight * (estimated * commanded).sum(-1)).sum())
        commanded_motion += float((weight * (commanded**2).sum(-1)).sum())
    return projected_motion / commanded_motion


def measure_sharpness(frame: Pixels) -> float:
    """Return the variance of the Laplacian."""
    return float(cv2.Laplacian(_to_grayscale(frame), cv2.CV_64F).var())


def measure_edge_steepness(frame: Pixels, edge_mask: NDArray[np.bool_] | None = None) -> float:
    """Return the ratio of the 3×3 to the 9×9 morphological gradient within `edge_mask`.

    The default H×W mask selects the strongest 1% of edges.
    """
    gray = _to_grayscale(frame)
    narrow_gradient, wide_gradient = (
        cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, np.ones((size, size), np.uint8)).astype(float)
        for size in (3, 9)
    )
    edge_mask = (
        narrow_gradient >= np.quantile(narrow_gradient, 0.99) if edge_mask is None else edge_mask
    )
    return float(narrow_gradient[edge_mask].sum() / wide_gradient[edge_mask].sum())


def measure_discs(frame: Pixels) -> list[tuple[float, float]]:
    """Return (edge steepness, circularity) for each sun or moon in a dim sky."""
    bright = (_to_grayscale(frame) > 205).astype(np.uint8)
    measurements = []
    for contour in cv2.findContours(bright, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]:
        if (area := cv2.contourArea(contour)) > 100:
            edge_mask = cv2.drawContours(np.zeros_like(bright), [contour], 0, (1,)) > 0
            circle_area = np.pi * cv2.minEnclosingCircle(contour)[1] ** 2
            measurements.append((measure_edge_steepness(frame, edge_mask), area / circle_area))
    return measurements


def measure_color_distance(first: Pixels, second: Pixels) -> float:
    """Return the ΔE (CIE 1976) between the mean colors of two frames."""
    means = [color.rgb2lab(frame).mean((0, 1)) for frame in (first, second)]
    return float(np.linalg.norm(means[0] - means[1]))


def measure_seam_ratio(image: Pixels, inpaint_mask: NDArray[np.bool_]) -> float:
    """Return the mean difference of adjacent pixels across the edge of the H×W `inpaint_mask`.

    The result is relative to the mean difference within 16 pixels of the edge.
    """
    seam_differences = []
    nearby_differences = []
    for axis in (0, 1):
        differences = np.abs(np.diff(image.astype(float), axis=axis)).mean(-1)
        edge = np.diff(inpaint_mask, axis=axis)
        near_edge = (
            cv2.dilate(edge.astype(np.uint8), np.ones((33, 1) if axis == 0 else (1, 33))) > 0
        )
        seam_differences.append(differences[edge])
        nearby_differences.append(differences[near_edge & ~edge])
    return float(
        np.concatenate(seam_differences).mean() / np.concatenate(nearby_differences).mean()
    )


def measure_stereo_psnr() -> float:
    """Return the full-frame PSNR of Middlebury's left motorcycle view warped to the right view."""
    left, right, disparity = data.stereo_motorcycle()
    # Fill unmeasured pixels with the smaller disparity of their nearest measured row neighbors.
    columns = np.arange(left.shape[1])
    is_measured = np.isfinite(disparity)
    left_neighbor = np.maximum.accumulate(np.where(is_measured, columns, 0), 1)
    right_neighbor = np.minimum.accumulate(np.where(is_measured, columns, columns[-1])[:, ::-1], 1)[
        :, ::-1
    ]
    disparity = np.fmin(
        *(
            np.take_along_axis(disparity, neighbor, 1)
            for neighbor in (left_neighbor, right_neighbor)
        )
    )
    focal = 994.978
    camera_transform = np.eye(4)
    camera_transform[0, 3] = -disparity.max() / focal
    warp = compute_warp_field(
        torch.tensor(disparity / disparity.max())[None, None].float(), camera_transform, focal
    )
    view = tensor_to_pil(
        warp.resample_catmull_rom(torch.tensor(left).permute(2, 0, 1)[None] / 127.5 - 1)
    )
    return float(metrics.peak_signal_noise_ratio(right, np.asarray(view)))
