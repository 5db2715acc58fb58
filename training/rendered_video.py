"""Render videos with camera, cloud and water motion, and their ground-truth optical flow."""

import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from training.render import CLOUD_CURVATURE, WAVE_SPEED_RATIO, SceneMotion, View
from training.terrain import World, smoothstep

# Each speed is offset + scale * code, for a motion code component in [-1, 1].
SPEED_OFFSET_AND_SCALE = (
    SceneMotion(forward=0.45, up=0.05),
    SceneMotion(0.2, 0.45, 0.15, 0.16, 0.06, 1.1),
)
RAY_STRIDE = 3  # Flow is computed for every third ray.
RAYS_PER_LATENT = 4


class RenderedVideo:
    """A video of random camera motion in `world`, rendered at `seconds`, which start at 0.

    `frames` is an F×3×H×W tensor in [0, 1].
    """

    def __init__(
        self, world: World, terrain: str, size: tuple[int, int], seconds: Sequence[float]
    ) -> None:
        self.motion_code = [random.uniform(-1, 1) for _ in SceneMotion._fields]
        motion = SceneMotion(
            *(a + b * n for a, b, n in zip(*SPEED_OFFSET_AND_SCALE, self.motion_code, strict=True))
        )
        self.view = view = View(world, size, motion=motion, seconds=seconds)
        self.seconds = torch.tensor(seconds)
        hits = view.trace_rays(terrain)
        self.frames = view.split_frames(hits.color).clamp(0, 1)
        self.labels = view.get_labels(terrain, hits)

        # Apparent motion follows the waves at sea and the reflections on a lake. The sun is static.
        outside_sun = smoothstep(view.sun_angle - view.sun_radius, 0.01, 0.08)
        waves = hits.is_water * outside_sun * (terrain == "sea")
        disparity = torch.lerp(1 / hits.reflection_distance, 1 / hits.distance, waves)
        cloud_density, cloud_distance = view.sample_clouds()
        cloud = (
            smoothstep(cloud_density, -0.6, -0.1)
            * outside_sun
            * (disparity == 0)
            * (view.weather == "clouds")
        )
        maps = (
            view.east,
            view.slope,
            view.north,
            disparity,
            disparity + cloud / cloud_distance,
            waves,
            cloud,
        )
        self._maps = torch.stack(maps)[:, 1::RAY_STRIDE, 1::RAY_STRIDE].unflatten(
            1, (len(seconds), -1)
        )

    def compute_flow(self, starts: list[int], ends: list[int]) -> tuple[Tensor, Tensor]:
        """Return the flow from frames `starts` to frames `ends`, and the disparity of `starts`.

        Both are at latent resolution: N×2×H×W flow in latent pixels, and N×1×H×W disparity.
        """
        view = self.view
        start_indices = torch.tensor(2 * starts)
        frames = torch.tensor(starts + ends)
        east, slope, north, surface_disparity, disparity, waves, cloud = self._maps[
            :, start_indices
        ]
        time = (self.seconds[frames] - self.seconds[start_indices])[:, None, None]
        wind_factor = WAVE_SPEED_RATIO * waves + (cloud > 0)
        east = east + disparity * time * (wind_factor * view.wind[0] - view.velocity[0])
        north = north + disparity * time * (wind_factor * view.wind[1] - view.velocity[1])
        cloud_curvature = (
            (cloud > 0) * CLOUD_CURVATURE * (1 - torch.hypot(east, north)) * slope.sign()
        )
        up = slope - surface_disparity * time * view.vertical_speed + cloud_curvature

        right, forward = _rotate_2d(east, north, view.headings[frames])
        up, forward = _rotate_2d(up, forward, view.pitches[frames])
        right, up = _rotate_2d(right, up, torch.tensor([view.roll]))
        start_position, end_position = (
            torch.stack([right, -up], 1) / forward.clamp(min=0.1)[:, None]
        ).chunk(2)
        flow = (end_position - start_position) * view.focal / (RAY_STRIDE * RAYS_PER_LATENT)

        # Weight the pooling so that an edge takes its nearer side's flow, and a rock ignores the
        # flow of the surrounding waves.
        surface_disparity = surface_disparity[: len(starts), None]
        waves = waves[: len(starts), None]
        weight = (surface_disparity + 0.02) ** 2 * (1 - 0.9 * waves)
        sums = torch.cat([flow * weight, surface_disparity * weight, weight], 1)
        sums = F.avg_pool2d(sums, 2 * RAYS_PER_LATENT, RAYS_PER_LATENT, RAYS_PER_LATENT // 2)
        return sums[:, :2] / sums[:, 3:], sums[:, 2:3] / sums[:, 3:]


def _rotate_2d(x: Tensor, y: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angles.cos()[:, None, None], angles.sin()[:, None, None]
    return x * cos - y * sin, x * sin + y * cos
