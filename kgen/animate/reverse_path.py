"""The path that leads back from a closure's image, whose frames the closure blends toward."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kgen.animate.closure import Closure
from kgen.animate.timeline import FrameParameters, Timeline
from kgen.recipes.cameras import Velocity
from kgen.video.color_matching import compute_color_statistics, match_color_statistics

# The color matching weight at which the finest octave reaches its target in one iteration.
DETAIL_RESTORATION_WEIGHT = 1 / 3


class ClosureTarget(NamedTuple):
    """A frame that a closure blends toward, stored in fp16 on the CPU to save VRAM."""

    pixels: Tensor
    latent_noise: Tensor


def iter_reverse_intervals(
    timeline: Timeline, closure: Closure
) -> Iterator[list[tuple[FrameParameters, FrameParameters]]]:
    """Yield the closure's frames from last to first, in groups that each end on a keyframe.

    Each frame is paired with the parameters that reach it from the frame after it.
    """
    later_frame = source_frame = timeline.get_closure_target(closure)
    frames = [timeline[index] for index in closure.frames if index != closure.target_index]
    frames = list(itertools.dropwhile(lambda frame: not frame.is_keyframe, frames))
    interval = []
    for frame in reversed(frames):
        velocity = Velocity(*(-speed for speed in later_frame.velocity))
        noise_index = 2**31 - frame.index_in_shot
        interval.append(
            (frame, replace(source_frame, index_in_shot=noise_index, velocity=velocity))
        )
        later_frame = frame
        is_full = len(interval) >= timeline.get_reverse_cadence(closure, velocity)
        if frame.is_keyframe and (is_full or frame is frames[0]):
            yield interval
            interval = []


def restore_detail(pixels: Tensor, detail_statistics: Tensor) -> Tensor:
    """Undo the blur of resampling, and leave the colors unchanged."""
    statistics = torch.cat([compute_color_statistics(pixels)[:2], detail_statistics])
    return match_color_statistics(pixels, statistics, DETAIL_RESTORATION_WEIGHT)
