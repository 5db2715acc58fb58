"""Camera motion. Does not import torch.

Camera axes: x right, y up, z forward. A `CameraTransform` is a 4×4 matrix that maps a point from
the camera's coordinates before a motion to those after it. Transforms compose by multiplication,
with the latest on the left.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from kgen.recipes.cameras import Velocity

# The orbit radius when there is no disparity map to estimate it from.
DEFAULT_PIVOT_DISTANCE = 2.0

CameraTransform = NDArray[np.floating]


def _integrate_velocity(
    velocity: Velocity, seconds: float, pivot_distance: float
) -> CameraTransform:
    """Return the 4×4 camera pose after `seconds`, relative to the initial pose."""
    x, y, z = (seconds * speed for speed in velocity[:3])
    yaw, pitch, roll, orbit = (math.radians(seconds * speed) for speed in velocity[3:])
    # An orbit is a lateral translation combined with an opposite yaw.
    yaw, x = yaw - orbit, x + pivot_distance * orbit
    twist = np.array([[0, roll, yaw, x], [-roll, 0, pitch, y], [-yaw, -pitch, 0, z], [0, 0, 0, 0]])
    # Rodrigues' formula integrates the twist exactly, so the path does not depend on fps.
    angle = math.hypot(yaw, pitch, roll)
    second_order, third_order = (
        ((1 - math.cos(angle)) / angle**2, (angle - math.sin(angle)) / angle**3)
        if angle > 1e-4
        else (1 / 2, 1 / 6)
    )
    return np.eye(4) + twist + second_order * twist @ twist + third_order * twist @ twist @ twist


def compute_camera_transform(
    velocity: Velocity, seconds: float, pivot_distance: float = DEFAULT_PIVOT_DISTANCE
) -> CameraTransform:
    """Return the transform over `seconds`, orbiting the point `pivot_distance` units ahead.

    The unit of length is the distance to the nearest object. It shrinks as the camera advances, so
    forward motion never passes through the scene.
    """
    forward_distance = velocity.z * seconds
    scaled_velocity = velocity._replace(z=-math.expm1(-forward_distance) / seconds)
    transform = np.linalg.inv(_integrate_velocity(scaled_velocity, seconds, pivot_distance))
    transform[:3] *= math.exp(forward_distance)
    return transform


def iter_camera_poses(velocities: Iterable[Velocity], fps: float) -> Iterator[dict[str, float]]:
    """Yield each frame's position, and its rotation in degrees, relative to the first frame."""
    pose = np.eye(4)
    for index, velocity in enumerate(velocities):
        if index:
            pose = pose @ _integrate_velocity(velocity, 1 / fps, DEFAULT_PIVOT_DISTANCE)
        angles = (
            math.atan2(pose[0, 2], pose[2, 2]),
            math.asin(np.clip(pose[1, 2], -1, 1)),
            math.atan2(-pose[1, 0], pose[1, 1]),
        )
        values = *pose[:3, 3].tolist(), *map(math.degrees, angles)
        yield {
            axis: round(value, 6) + 0.0
            for axis, value in zip(Velocity._fields, values, strict=False)
        }
