"""Bidirectional optical flow and scene cut detection. Does not import torch.

A flow field is H×W×2: the (x, y) displacement in pixels from each pixel of one frame to its
position in the other. It is computed with OpenCV's DIS (Kroeger et al. 2016, "Fast Optical Flow
using Dense Inverse Search").
"""

import math
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from kgen.core.types import Size

MIN_SIDE_PIXELS = 48  # DIS rejects smaller images.
CUT_SIMILARITY_THRESHOLD = 0.45
# Change of mean color, in 8-bit levels, that marks a cut between frames without texture.
CUT_COLOR_THRESHOLD = 48

# Gradient, in levels per pixel, above which an edge gets its full weight.
EDGE_GRADIENT_THRESHOLD = 4
FIT_RADII = 32, 16, 8, 4  # Neighborhood radii of the coarse-to-fine flow fit, in pixels.
# Reduction of the warp error, in levels, that a pixel's raw flow needs to be kept.
INDEPENDENT_MOTION_THRESHOLD = 0.5
REGULARIZATION_WEIGHT = 1  # Weight of the coarser fit, equivalent to this many edge pixels.

type Array = NDArray[Any]


def get_array_size(array: Array) -> Size:
    return Size(array.shape[1], array.shape[0])


@lru_cache(maxsize=4)
def get_pixel_grid(size: Size) -> Array:
    """Return the H×W×2 float32 grid of (x, y) pixel coordinates."""
    return np.stack(np.meshgrid(*(np.arange(side, dtype=np.float32) for side in size)), -1)


def resize_array(array: Array, size: Size) -> Array:
    if array.ndim == 3 and array.shape[2] > 4:  # INTER_AREA's channel limit at a fractional scale.
        return np.dstack([resize_array(channel, size) for channel in array.transpose(2, 0, 1)])
    is_downscale = size.pixels < get_array_size(array).pixels
    return cv2.resize(
        array, size, interpolation=cv2.INTER_AREA if is_downscale else cv2.INTER_LINEAR
    )


def resize_flow(flow: Array, size: Size) -> Array:
    """Resize an H×W×2 flow field to `size`, scaling its displacements accordingly."""
    return resize_array(flow * (np.float32(size) / np.float32(get_array_size(flow))), size)


def warp_backward(array: Array, flow: Array, cubic: bool = False) -> Array:
    """Sample the H×W[×C] `array` at each pixel plus its displacement in `flow`."""
    interpolation = cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR
    return cv2.remap(
        array,
        get_pixel_grid(get_array_size(flow)) + flow,
        None,
        interpolation,
        None,
        cv2.BORDER_REPLICATE,
    )


def _downscale_to_gray(frame: Array, max_pixels: float) -> Array:
    size = get_array_size(frame)
    size = size.scale_by(min(1, math.sqrt(max_pixels / size.pixels)))
    gray = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
    return resize_array(gray, Size(*(max(side, MIN_SIDE_PIXELS) for side in size)))


def _compute_dis_flow(start: Array, end: Array) -> Array:
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    estimator.setFinestScale(0)
    estimator.setGradientDescentIterations(12)
    estimator.setPatchSize(8)
    estimator.setPatchStride(4)
    estimator.setVariationalRefinementIterations(3)
    return estimator.calc(start, end, None)  # type: ignore[call-overload]


class BidirectionalFlow:
    """Optical flow between two H×W×3 uint8 frames, downscaled to at most `max_pixels`."""

    def __init__(self, previous_frame: Array, next_frame: Array, max_pixels: float) -> None:
        self.previous_gray, self.next_gray = (
            _downscale_to_gray(previous_frame, max_pixels),
            _downscale_to_gray(next_frame, max_pixels),
        )
        self._mean_color_change = np.abs(
            np.subtract(cv2.mean(previous_frame), cv2.mean(next_frame))[:3]
        ).max()
        self.forward, self.backward = (
            _compute_dis_flow(self.previous_gray, self.next_gray),
            _compute_dis_flow(self.next_gray, self.previous_gray),
        )

    def get_occlusion_mask(self) -> Array:
        """Return the H×W mask of forward-backward inconsistency (Sundaram et al. 2010)."""
        backward_flow, return_flow = self.backward, warp_backward(self.forward, self.backward)
        return (
            np.square(backward_flow + return_flow).sum(-1)
            > 0.01 * (backward_flow**2 + return_flow**2).sum(-1) + 0.5
        )

    def regularize_flow(self) -> Array:
        """Return the backward flow, interpolated from nearby edges where it is unconstrained.

        In textureless regions and along edges any flow fits (the aperture problem), but generated
        content there must not jitter. This is a coarse-to-fine least-squares fit of the normal
        flow.
        """
        gray, size = self.next_gray.astype(np.float32), get_array_size(self.next_gray)
        gradient_x, gradient_y = (
            cv2.Sobel(gray, cv2.CV_32F, *order) / 8 for order in ((1, 0), (0, 1))
        )
        error = self._compute_warp_error(self.backward, 3)
        confidence = ~self.get_occlusion_mask() / (
            gradient_x**2 + gradient_y**2 + EDGE_GRADIENT_THRESHOLD**2
        )
        confidence = confidence / (1 + (error / EDGE_GRADIENT_THRESHOLD) ** 2)
        fitted_flow = np.zeros_like(self.backward) + np.median(self.backward[::4, ::4], (0, 1))
        for radius in FIT_RADII:
            residual = self.backward - fitted_flow
            normal = gradient_x * residual[..., 0] + gradient_y * residual[..., 1]
            terms = (
                gradient_x**2,
                gradient_x * gradient_y,
                gradient_y**2,
                gradient_x * normal,
                gradient_y * normal,
            )
            downscaled_terms = resize_array(
                np.dstack(terms) * confidence[..., None], size.scale_by(2 / radius)
            )
            a, b, c, u, v = cv2.GaussianBlur(downscaled_terms, (0, 0), 2).transpose(2, 0, 1)
            a, c = a + REGULARIZATION_WEIGHT / radius**2, c + REGULARIZATION_WEIGHT / radius**2
            update = np.dstack([c * u - b * v, a * v - b * u]) / (a * c - b * b)[..., None]
            fitted_flow += resize_array(update, size)
        # Keep the raw flow where the fit has a clearly larger error, which indicates independent
        # motion.
        error_increase = self._compute_warp_error(fitted_flow, 9) - self._compute_warp_error(
            self.backward, 9
        )
        return (
            fitted_flow
            + (self.backward - fitted_flow)
            * (error_increase / INDEPENDENT_MOTION_THRESHOLD - 1).clip(0, 1)[..., None]
        )

    def _compute_warp_error(self, backward: Array, kernel_size: int) -> Array:
        warped_gray = warp_backward(self.previous_gray.astype(np.float32), backward)
        return cv2.blur(np.abs(warped_gray - self.next_gray), (kernel_size, kernel_size))

    def compute_similarity(self) -> float:
        """Return the mean local correlation of the flow-aligned frames' detail, from 0 to 1."""
        # Exclude letterbox bars, which would match across any cut.
        is_nonblack = np.maximum(self.previous_gray, self.next_gray) > 4
        content_region = np.ix_(
            is_nonblack.any(1) | ~is_nonblack.any(), is_nonblack.any(0) | ~is_nonblack.any()
        )
        pair = (
            warp_backward(self.previous_gray[content_region], self.backward[content_region]),
            self.next_gray[content_region],
        )
        reduced_size = get_array_size(pair[1]).scale_by(min(1, 128 / max(pair[1].shape)))
        previous_detail, next_detail = (
            cv2.GaussianBlur(gray, (0, 0), 0.7) - cv2.GaussianBlur(gray, (0, 0), 2)
            for gray in (resize_array(array.astype(np.float32), reduced_size) for array in pair)
        )
        covariance, energy = (
            cv2.blur(array, (9, 9))
            for array in (2 * previous_detail * next_detail, previous_detail**2 + next_detail**2)
        )
        return float(
            ((covariance / (energy + 1)).mean() + 0.02) / ((energy / (energy + 1)).mean() + 0.02)
        )

    def is_cut(self) -> bool:
        return (
            self._mean_color_change > CUT_COLOR_THRESHOLD
            or self.compute_similarity() < CUT_SIMILARITY_THRESHOLD
        )
