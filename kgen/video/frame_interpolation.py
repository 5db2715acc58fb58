"""Frame interpolation from bidirectional optical flow. Does not import torch."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, pairwise

import cv2
import numpy as np
from PIL import Image

from kgen.video.optical_flow import (
    Array,
    BidirectionalFlow,
    get_array_size,
    resize_flow,
    warp_backward,
)

# Flow resolution in pixels, per pixel of the frame's mean side length. Coarse flow tracks fast
# motion best.
FLOW_PIXELS_PER_SIDE_PIXEL = 40


def _estimate_intermediate_flow(flow_pair: BidirectionalFlow, fraction: float) -> Array:
    """Return the H×W×2 frame-to-frame flow of the content at each pixel at time `fraction`.

    The forward and backward flows each give a candidate. They are blended by the photometric error
    between the endpoints of each.
    """
    candidate_flows = (
        warp_backward(flow_pair.forward, -fraction * flow_pair.forward),
        -warp_backward(flow_pair.backward, (fraction - 1) * flow_pair.backward),
    )
    errors = []
    for flow in candidate_flows:
        endpoints = (
            warp_backward(flow_pair.previous_gray, -fraction * flow),
            warp_backward(flow_pair.next_gray, (1 - fraction) * flow),
        )
        errors.append((cv2.blur(cv2.absdiff(*endpoints).astype(np.float32), (9, 9)) + 4) ** 2)
    return cv2.blendLinear(candidate_flows[0], candidate_flows[1], errors[1], errors[0])


def _interpolate_pair(
    previous_frame: Image.Image, next_frame: Image.Image, fractions: list[float]
) -> Iterator[Image.Image]:
    # Interpolate with premultiplied alpha, so that the colors of transparent pixels do not bleed
    # in.
    mode, output_mode = (
        ("RGB", "RGB") if previous_frame.mode == next_frame.mode == "RGB" else ("RGBa", "RGBA")
    )
    previous_pixels, next_pixels = (
        np.asarray(frame.convert(output_mode).convert(mode))
        for frame in (previous_frame, next_frame)
    )
    size = get_array_size(previous_pixels)
    flow_pair = BidirectionalFlow(
        previous_pixels, next_pixels, FLOW_PIXELS_PER_SIDE_PIXEL * math.sqrt(size.pixels)
    )
    if flow_pair.is_cut():
        yield from [previous_frame] * len(fractions)
        return
    for fraction in fractions:
        flow = _estimate_intermediate_flow(flow_pair, fraction)
        previous_warped, next_warped = (
            warp_backward(frame, resize_flow(flow_scale * flow, size), cubic=True)
            for frame, flow_scale in ((previous_pixels, -fraction), (next_pixels, 1 - fraction))
        )
        blended_frame = cv2.addWeighted(previous_warped, 1 - fraction, next_warped, fraction, 0)
        yield Image.frombytes(mode, size, blended_frame.data).convert(output_mode)


def interpolate_frames(
    frames: Iterable[Image.Image], step: Fraction, start: int = 0
) -> Iterator[Image.Image]:
    """Yield a frame every `step` source frames, beginning at output index `start`.

    `frames` must begin with the last source frame at or before that position. The last frame before
    a cut is repeated.
    """
    position = start * step
    for index, (previous_frame, next_frame) in enumerate(
        pairwise(chain(frames, [None])), math.floor(position)
    ):
        if position == index:
            assert previous_frame
            yield previous_frame
            position += step
        fractions = []
        while position < index + 1:
            fractions.append(float(position - index))
            position += step
        if previous_frame and fractions:
            yield from (
                _interpolate_pair(previous_frame, next_frame, fractions)
                if next_frame
                else [previous_frame] * len(fractions)
            )
