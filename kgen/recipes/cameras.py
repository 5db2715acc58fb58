"""Camera velocities and presets.

A preset names the camera's motion, so `left` shifts the image content to the right.

Each axis is a velocity per second. `x` (right), `y` (up) and `z` (forward) are in units of the
distance to the nearest visible surface. `yaw` (right), `pitch` (up) and `roll` (clockwise) are in
degrees, as is `orbit`, which circles to the right around the subject at the image center.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from kgen.core.types import Size, resolve_choice
from kgen.errors import InputError
from kgen.recipes.schedule import ScheduleField

DEFAULT_FOV_DEGREES = 55  # field of view along the image's longer side


def compute_focal_length(size: Size, fov_degrees: float = DEFAULT_FOV_DEGREES) -> float:
    """Return the focal length in pixels for an image of `size` with square pixels."""
    return max(size) / 2 / math.tan(math.radians(fov_degrees) / 2)


class Velocity(NamedTuple):
    x: float = 0
    y: float = 0
    z: float = 0
    yaw: float = 0
    pitch: float = 0
    roll: float = 0
    orbit: float = 0


PRESETS: dict[str, dict[str, float | str]] = {
    "static": {},
    "up": {"y": 0.12},
    "down": {"y": -0.12},
    "left": {"x": -0.25},
    "right": {"x": 0.25},
    "zoom-in": {"z": 0.35},
    "zoom-out": {"z": -0.3},
    "clockwise": {"roll": 8},
    "counterclockwise": {"roll": -8},
    "pan-left": {"yaw": -8},
    "pan-right": {"yaw": 8},
    "tilt-up": {"pitch": 4},
    "tilt-down": {"pitch": -4},
    "orbit-left": {"orbit": -8},
    "orbit-right": {"orbit": 8},
    "spiral": {"z": 0.35, "roll": 8},
    "sway": {"z": 0.2, "x": "0.25*cos(pi*t/2)", "roll": "-3*cos(pi*t/2)"},
    "wave": {"x": 0.2, "y": "0.12*cos(pi*t)"},
    "live": {"x": "0.04*cos(1.1*t)", "y": "0.025*cos(1.7*t)", "roll": "0.5*cos(0.7*t)"},
    "handheld": {
        "yaw": "5*noise(1.3*time)",
        "pitch": "4*noise(1.6*time + 100)",
        "roll": "4*noise(1.1*time + 200)",
    },
}


def _parse_moves(value: Any) -> list[dict[str, Any]]:
    if value is None:
        return []
    if isinstance(value, str):
        return [PRESETS[resolve_choice(name, PRESETS, "camera move")] for name in value.split(",")]
    if isinstance(value, Mapping):
        return [
            {resolve_choice(axis, Velocity._fields, "axis"): speed for axis, speed in value.items()}
        ]
    if isinstance(value, list | tuple):
        return [move for item in value for move in _parse_moves(item)]
    raise InputError("should be a move such as zoom-in, axes such as {x: 0.1}, or a list of these")


# Simultaneous camera moves, whose velocities are summed.
Camera = Annotated[tuple[dict[str, ScheduleField], ...], BeforeValidator(_parse_moves)]
