"""How `mini-video`, which was not trained for it, ends a shot on a given frame.

Its keyframes are interpolated between the two given frames, so a shot always has the same number of
generated frames, and is then retimed.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from kgen.models.families.video import Shot

# The mean difference between the two frames, in [0, 2], at which the added orbit is 1/e as large.
ORBIT_FALLOFF = 0.03
CORRECTION_FRAMES = 12  # Generated frames over which the VAE's round-trip error fades in.


def get_orbit_flow(
    first_axis: Tensor, second_axis: Tensor, first_frame: Tensor, last_frame: Tensor
) -> Tensor:
    """Return the flow at 1/4, 1/2 and 3/4 of a closed path on two (1, 2, H, W) flow axes.

    Without it a loop would be a still. Frames that differ imply their own motion, so it vanishes.
    """
    flow = torch.cat([(second_axis + first_axis) / 2, second_axis, (second_axis - first_axis) / 2])
    return flow * torch.exp(-(first_frame - last_frame).abs().mean() / ORBIT_FALLOFF)


def _get_uniform_positions(latents: Tensor, frame_count: int) -> list[float]:
    """Return fractional indices into `latents` (T, C, H, W) at equal intervals of arc length."""
    distances = latents.diff(dim=0).abs().mean((1, 2, 3)).cpu().double().numpy() + 1e-6
    arc_lengths = np.cumsum([0, *distances])
    targets = np.linspace(0, arc_lengths[-1], frame_count)
    positions: list[float] = np.interp(targets, arc_lengths, range(len(latents))).tolist()
    return positions


def decode_to_last_frame(
    shot: Shot, latents: Tensor, decode: Callable[[Tensor], Tensor]
) -> Iterator[Tensor]:
    """Yield `shot.frame_count` frames that change at a constant rate, up to `shot.last_frame`."""
    assert shot.last_frame is not None
    last_index = len(latents) - 1
    first_error = 0 if shot.first_frame is None else shot.first_frame - decode(latents[:1])
    last_error = shot.last_frame - decode(latents[-1:])

    @lru_cache(2)
    def decode_frame(index: int) -> Tensor:
        first_weight, last_weight = (
            max(1 - distance / CORRECTION_FRAMES, 0) for distance in (index, last_index - index)
        )
        frame = decode(latents[index : index + 1])
        return (frame + first_weight * first_error + last_weight * last_error).clamp(-1, 1)

    for position in _get_uniform_positions(latents, shot.frame_count):
        index = min(int(position), last_index - 1)
        yield torch.lerp(decode_frame(index), decode_frame(index + 1), position - index)
