"""Smooth functions of one variable: easing curves and gradient noise."""

import hashlib
import math
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator

from kgen.core.types import normalize_name, resolve_choice

# The speed multiplier at a fraction of the scene. Each has a mean of 1, so the distance is kept.
EASING_CURVES: dict[str, Callable[[float], float]] = {
    "none": lambda fraction: 1,
    "in": lambda fraction: 2 * fraction,
    "out": lambda fraction: 2 * (1 - fraction),
    "in-out": lambda fraction: 6 * fraction * (1 - fraction),
}
_EASING_ALIASES = {"true": "in-out", "yes": "in-out", "false": "none", "no": "none"}
# The frequency, phase and amplitude of each octave. One octave alone is 0 at every integer.
_NOISE_OCTAVES = (1, 0.37, 1.4), (2.03, 101.71, 0.6)


def smoothstep(fraction: float) -> float:
    fraction = min(max(fraction, 0), 1)
    return fraction * fraction * (3 - 2 * fraction)


def smoothstep_between(start: float, end: float, x: float) -> float:
    """Return 0 at `start` and 1 at `end`, as GLSL's `smoothstep`. Equal edges give a step."""
    return float(x >= start) if start == end else smoothstep((x - start) / (end - start))


def _get_gradient(cell: int) -> float:
    """Return a pseudorandom slope in [-1, 1] that is the same on every platform."""
    digest = hashlib.blake2b(str(cell).encode(), digest_size=4).digest()
    return int.from_bytes(digest) / 2**31 - 1


def _compute_perlin_noise(x: float) -> float:
    """Return one-dimensional gradient noise (Perlin 1985), in [-0.5, 0.5]."""
    cell = math.floor(x)
    fraction = x - cell
    left, right = _get_gradient(cell) * fraction, _get_gradient(cell + 1) * (fraction - 1)
    return left + smoothstep(fraction) * (right - left)


def compute_noise(x: float) -> float:
    """Return smooth noise in [-1, 1]. Its integral is bounded, so as a velocity it never drifts."""
    return sum(
        amplitude * _compute_perlin_noise(frequency * x + phase)
        for frequency, phase, amplitude in _NOISE_OCTAVES
    )


def _parse_easing(value: Any) -> str:
    name = normalize_name(str(value)).removeprefix("ease-")
    return resolve_choice(_EASING_ALIASES.get(name, name), EASING_CURVES, "ease")


EasingName = Annotated[str, BeforeValidator(_parse_easing)]
