"""Conversion of Deforum's per-frame motion to velocities with equal pixel displacement."""

import math

import numpy as np

from kgen.core.types import Size
from kgen.recipes.cameras import compute_focal_length
from kgen.recipes.importers.deforum.curves import Curve, round_significant
from kgen.recipes.importers.deforum.settings import DeforumSettings

_TRANSLATION_DIVISOR = 200  # Deforum divides its translations by this
# Deforum's depth is uniform in [1, 2], and its roll is inversely proportional to depth.
_MEAN_DISPARITY = math.log(2)


def convert_2d_motion(settings: DeforumSettings, size: Size, fps: float) -> dict[str, Curve]:
    """Convert 2D mode, which specifies image motion in pixels, to a curve for each axis."""
    speed_per_pixel = round_significant(fps / compute_focal_length(size))
    for name in ("transform_center_x", "transform_center_y"):
        if (settings.get_curve(name, default=0.5).values != 0.5).any():
            settings.report_unsupported(name, "kgen zooms and rolls about the middle")
    return {
        "x": settings.get_curve("translation_x", default=0, transform=f"{-speed_per_pixel}*v"),
        "y": settings.get_curve("translation_y", default=0, transform=f"{speed_per_pixel}*v"),
        "z": settings.get_curve("zoom", default=1, transform=f"{fps:g}*log(v)"),
        "roll": settings.get_curve("angle", default=0, transform=f"{fps:g}*v"),
    }


def convert_3d_motion(settings: DeforumSettings, size: Size, fps: float) -> dict[str, Curve]:
    """Convert 3D mode, which specifies camera motion; translations match at the nearest depth."""
    projection_scale = settings.get_curve(
        "fov_schedule", "fov", default=70, transform="1/tan(v*pi/360)"
    ).values
    half_width, half_height = (side / 2 / compute_focal_length(size) for side in size)
    if (settings.get_curve("aspect_ratio_schedule", default=1).values != 1).any():
        settings.report_unsupported("aspect_ratio_schedule", "kgen's pixels are square")
    axes = {}
    for axis, name, factor in (
        ("x", "translation_x", half_width / _TRANSLATION_DIVISOR),
        ("y", "translation_y", half_height / _TRANSLATION_DIVISOR),
        ("z", "translation_z", 1 / _TRANSLATION_DIVISOR),
        ("yaw", "rotation_3d_y", half_width),
        ("pitch", "rotation_3d_x", half_height),
        ("roll", "rotation_3d_z", _MEAN_DISPARITY),
    ):
        curve = settings.get_curve(name, default=0)
        gain = fps * factor * projection_scale
        axes[axis] = (
            Curve(curve.values * gain)
            if np.ptp(gain)
            else curve.apply_expression(f"{round_significant(gain[0])}*v")
        )
    return axes
