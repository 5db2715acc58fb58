"""Select the interval between denoised frames for `--fast`. Does not import torch."""

import math

from kgen.recipes.cameras import Velocity

MAX_INTERVAL_SECONDS = 0.25
# The maximum interval during a prompt transition or a loop closure.
TRANSITION_INTERVAL_SECONDS = 0.125
# Maximum displacement of the nearest object in one interval, as a fraction of the image width.
MAX_DISPLACEMENT = 1 / 15
# Maximum change of strength in one interval, so that an audio-reactive pulse is not skipped.
MAX_STRENGTH_CHANGE = 0.1
# These all divide 12, so the keyframes of a scene realign when the cadence changes.
_CADENCES = 2, 3, 4, 6, 12


def _estimate_widths_per_second(velocity: Velocity) -> float:
    """Estimate the image motion at the border, assuming a focal length of one image width."""
    x, y, z, yaw, pitch, roll, orbit = velocity
    degrees = math.hypot(yaw, pitch) + abs(roll) / 2 + abs(orbit)
    return math.hypot(x, y) + abs(z) / 2 + math.radians(degrees)


def select_cadence(
    fps: float, velocity: Velocity, strength_change: float, is_transitioning: bool
) -> int:
    """Return the cadence in frames. `strength_change` is relative to the previous frame."""
    seconds = TRANSITION_INTERVAL_SECONDS if is_transitioning else MAX_INTERVAL_SECONDS
    fractions = (
        1 / fps / seconds,
        _estimate_widths_per_second(velocity) / fps / MAX_DISPLACEMENT,
        abs(strength_change) / MAX_STRENGTH_CHANGE,
    )
    return max((cadence for cadence in _CADENCES if cadence * max(fractions) <= 1.01), default=1)
