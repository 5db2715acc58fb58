"""Render a landscape and its ground-truth depth through a pinhole camera.

World axes: x right, y up, z forward. Rays with the same compass bearing share one terrain profile.
The running maximum of its elevation is sorted, so one binary search finds a ray's first hit.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from training.terrain import EXTENT, Color, World, blend_colors, sample_texture, smoothstep

SUPERSAMPLING = 1.5
STAR_SPACING = 0.11  # radians
CLOUD_CURVATURE = 0.16  # The cloud layer descends by this much per unit of distance.
WAVE_SPEED_RATIO = 0.25  # Wave speed as a fraction of the wind speed.


class Lighting(NamedTuple):
    zenith: Color
    horizon: Color
    disc: Color
    direct: Color
    ambient: Color
    cloud: Color
    # Elevation range of the sun or moon, in radians.
    elevation: tuple[float, float]


# fmt: off
LIGHTING_BY_TIME = {
    "dawn": Lighting((.36, .45, .74), (1, .78, .74), (1, .97, .85), (.72, .56, .48),
        (.43, .42, .56), (1, .82, .84), (.06, .24)),
    "noon": Lighting((.16, .42, .86), (.72, .86, .98), (1, 1, .95), (.72, .68, .58),
        (.42, .47, .56), (1, 1, 1), (.35, .8)),
    "sunset": Lighting((.27, .16, .42), (1, .5, .18), (1, .92, .6), (.9, .46, .2),
        (.3, .22, .32), (.85, .33, .3), (.05, .22)),
    "night": Lighting((.01, .01, .06), (.08, .13, .3), (.93, .95, 1), (.27, .34, .5),
        (.1, .15, .27), (.2, .24, .37), (.18, .42)),
}
# fmt: on
WEATHERS = ("clear", "clouds", "fog")


@dataclass(frozen=True)
class SceneLabels:
    """The attributes of a rendered image that a caption can state."""

    terrain: str
    time: str
    weather: str
    disc: str  # Position of the sun or moon: left, middle, right or hidden.
    # Centroid (x, y) of the disc's visible part, in pixels.
    disc_center: tuple[float, float] | None = None


class SceneMotion(NamedTuple):
    """Camera and wind velocities per second.

    Angles are in radians, for a focal length equal to the geometric mean of width and height.
    """

    forward: float = 0
    right: float = 0
    up: float = 0
    yaw: float = 0
    pitch: float = 0
    wind: float = 0  # Positive values move to the right.


NO_MOTION = SceneMotion()


class RayHits(NamedTuple):
    """Per-ray results of ray casting."""

    color: Tensor
    distance: Tensor  # Horizontal distance; infinite for sky.
    is_water: Tensor
    # Distance of the reflected point for water, and `distance` elsewhere.
    reflection_distance: Tensor


def _get_sample_distances() -> Tensor:
    return torch.logspace(math.log10(0.7), math.log10(48), 440)


def _compute_ray_directions(
    width: int, height: int, focal: float, pitches: Tensor, roll: float
) -> Tensor:
    """Return 3×(F·H)×W ray directions, each with unit length along the camera's axis."""
    u = (torch.arange(width) + 0.5 - width / 2)[None] / focal
    v = (height / 2 - 0.5 - torch.arange(height))[:, None] / focal
    x, y = u * math.cos(roll) + v * math.sin(roll), v * math.cos(roll) - u * math.sin(roll)
    cos, sin = pitches.cos()[:, None, None], pitches.sin()[:, None, None]
    return torch.stack(torch.broadcast_tensors(x, y * cos + sin, cos - y * sin)).flatten(1, 2)


def _choose_viewpoint(world: World) -> tuple[float, float, float]:
    """Return (x, z, heading) of the least obstructed of 14 random viewpoints."""
    x, z, heading = torch.rand(3, 14, 1) * torch.tensor([EXTENT, EXTENT, math.tau])[:, None, None]
    bearing = heading + torch.linspace(-0.4, 0.4, 5).repeat(8)
    distances = torch.linspace(0, 9, 8).repeat_interleave(5)
    ground = sample_texture(
        world.height, x + distances * bearing.sin(), z + distances * bearing.cos()
    )[0]
    best_index = ground.clamp(min=0).mean(1).argmin()
    return float(x[best_index]), float(z[best_index]), float(heading[best_index])


def _find_first_hit(profile: Tensor, column: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    """Return each ray's distance to its column's slope profile, and a hit mask."""
    distances = _get_sample_distances()
    steps = profile.shape[1]
    profile = profile.clamp(-15, 15)
    offsets = 32 * torch.arange(len(profile), dtype=torch.float64)[:, None]
    keys = (profile.cummax(1).values + offsets).flatten()
    index = torch.searchsorted(keys, slope.double() + 32 * column) - column * steps
    upper_index = index.clamp(1, steps - 1)
    low, high = profile[column, upper_index - 1], profile[column, upper_index]
    weight = ((slope - low) / (high - low + 1e-9)).clamp(0, 1)
    return torch.lerp(distances[upper_index - 1], distances[upper_index], weight), index < steps


class View:
    """A random camera, sun and weather in `world`, evaluated at each time in `seconds`.

    Per-ray tensors stack the F frames vertically, as (F·H)×W, so all frames render at once.
    """

    def __init__(
        self,
        world: World,
        size: tuple[int, int],
        motion: SceneMotion = NO_MOTION,
        seconds: Sequence[float] = (0.0,),
    ) -> None:
        time = random.choice(list(LIGHTING_BY_TIME))
        weather = random.choices(WEATHERS, (4, 4, 1.5))[0]
        self.world = world
        self.time = time
        self.lighting = LIGHTING_BY_TIME[time]
        self.weather = weather
        self.size = size
        width, height = (int(length * SUPERSAMPLING) for length in size)
        mean_size = math.sqrt(width * height)
        timestamps = torch.tensor(seconds)
        self.focal = focal = mean_size * math.exp(random.uniform(-0.3, 0.55))
        pitch = math.atan(random.triangular(-0.42, 0.36, -0.03) * height / focal)
        self.roll = random.gauss(0, 0.3 if random.random() < 0.35 else 0.02)
        x, z, heading = _choose_viewpoint(world)
        self.pitches = pitch + motion.pitch * mean_size / focal * timestamps
        self.headings = heading + motion.yaw * mean_size / focal * timestamps
        sin, cos = math.sin(heading), math.cos(heading)
        # Both `wind` and `velocity` are (east, north).
        self.wind = motion.wind * cos, -motion.wind * sin
        self.velocity = (
            motion.forward * sin + motion.right * cos,
            motion.forward * cos - motion.right * sin,
        )
        self.vertical_speed = motion.up

        def repeat_rows(values: Tensor, row_count: int) -> Tensor:
            return values.repeat_interleave(row_count)[:, None]

        rays = _compute_ray_directions(width, height, focal, pitches=self.pitches, roll=self.roll)
        self.horizontal_length = torch.hypot(rays[0], rays[2])
        self.slope = rays[1] / self.horizontal_length
        relative_bearing = torch.atan2(rays[0], rays[2])
        self.bearing = relative_bearing + repeat_rows(self.headings, height)
        self.east = self.bearing.sin()
        self.north = self.bearing.cos()
        xs, zs = x + self.velocity[0] * timestamps, z + self.velocity[1] * timestamps
        self.x, self.z, self.seconds = (
            repeat_rows(values, height) for values in (xs, zs, timestamps)
        )

        low = float(relative_bearing.min())
        high = float(relative_bearing.max())
        columns = width * 5 // 4
        self.column = ((relative_bearing - low) / (high - low) * (columns - 1)).round().long()
        self.column += columns * repeat_rows(torch.arange(len(timestamps)), height)
        column_bearings = (self.headings[:, None] + torch.linspace(low, high, columns)).view(-1, 1)
        distances = _get_sample_distances()
        coordinates = (
            repeat_rows(xs, columns) + distances * column_bearings.sin(),
            repeat_rows(zs, columns) + distances * column_bearings.cos(),
        )
        self.ground = sample_texture(world.height, *coordinates)[0].clamp(min=0)
        clearance = self.ground[:, distances < 2.2] - repeat_rows(motion.up * timestamps, columns)
        camera_heights = clearance.max() + random.uniform(0.4, 1.3) + motion.up * timestamps
        self.camera_height = repeat_rows(camera_heights, height)
        self.camera_height_by_column = repeat_rows(camera_heights, columns)

        sun_ahead = random.random() < 0.6
        self.sun_bearing = heading + (
            random.uniform(-0.5, 0.5) * width / focal
            if sun_ahead
            else random.choice([-1, 1]) * random.uniform(1, 2.2)
        )
        self.sun_elevation = random.uniform(*self.lighting.elevation)
        self.sun_radius = random.uniform(0.04, 0.06)
        self.visibility = random.uniform(12, 18) if weather == "fog" else random.uniform(42, 70)
        self.cloud_threshold = random.uniform(0, 0.6)
        self.has_stars = time == "night" and weather != "fog"

        # Downward rays reach the sky only by reflection in water.
        elevation = self.slope.abs().atan()
        self.sun_angle = torch.hypot(
            (self.bearing - self.sun_bearing) * elevation.cos(), elevation - self.sun_elevation
        )
        self.haze = blend_colors(
            self.lighting.horizon, self.lighting.disc, 0.3 * torch.exp(-5 * self.sun_angle)
        )
        if weather == "fog":
            self.haze = torch.lerp(self.haze, self.haze.mean(0), 0.55)

    def render_stars(self) -> Tensor:
        """Return each ray's star intensity in [0, 1]. Each sky grid cell has at most one star."""
        grid_position = torch.stack([self.bearing, self.slope.abs().atan()]) / STAR_SPACING
        column, row = grid_position.floor().long() % 64
        *center, brightness = torch.rand(3, 64, 64)[:, column, row]
        star_distance = (
            torch.hypot(*(grid_position % 1 - 0.15 - 0.7 * torch.stack(center))) * STAR_SPACING
        )
        return (
            smoothstep(-star_distance, -0.008, -0.003)
            * smoothstep(brightness, 0.4, 1)
            * smoothstep(grid_position[1], 0.3, 1.5)
        )

    def _get_ray_positions(self, distance: Tensor, wind_factor: float = 0) -> tuple[Tensor, Tensor]:
        """Return each ray's (x, z) at `distance`, on a texture moving at `wind_factor` × wind."""
        x, z = (wind_factor * speed * self.seconds for speed in self.wind)
        return self.x - x + distance * self.east, self.z - z + distance * self.north

    def sample_clouds(self) -> tuple[Tensor, Tensor]:
        """Return each ray's cloud density, which is negative in clear sky, and cloud distance."""
        distances = 5 / (self.slope.abs() + CLOUD_CURVATURE)
        return sample_texture(self.world.clouds, *self._get_ray_positions(distances, 1))[
            0
        ] - self.cloud_threshold, distances

    def render_sky(self) -> Tensor:
        absolute_slope = self.slope.abs()
        clearness = 1 - torch.exp(-absolute_slope * (1.3 if self.weather == "fog" else 3.4))
        rgb = blend_colors(self.haze, self.lighting.zenith, clearness)
        rgb = blend_colors(rgb, self.lighting.disc, 0.5 * torch.exp(-12 * self.sun_angle))
        if self.has_stars:
            rgb = blend_colors(rgb, self.lighting.disc, self.render_stars())
        if self.weather == "clouds":
            cloud_density = self.sample_clouds()[0]
            shaded = blend_colors(
                self.lighting.cloud,
                self.lighting.ambient,
                0.4 * smoothstep(cloud_density, 0.4, 1.9),
            )
            rgb = blend_colors(
                rgb,
                shaded,
                0.92 * smoothstep(cloud_density, 0, 0.5) * smoothstep(absolute_slope, 0, 0.1),
            )
        return blend_colors(
            rgb, self.lighting.disc, smoothstep(self.sun_radius - self.sun_angle, -0.003, 0.003)
        )

    def render_terrain(self, distance: Tensor) -> Tensor:
        surface = sample_texture(self.world.surface, *self._get_ray_positions(distance))
        # Raise the light slightly above the disc, so that flat ground is never black.
        light_elevation = 0.3 + 0.7 * self.sun_elevation
        slope_to_light = surface[3] * math.sin(self.sun_bearing) + surface[4] * math.cos(
            self.sun_bearing
        )
        lambert_term = math.sin(light_elevation) - slope_to_light * math.cos(light_elevation)
        lambert_term = lambert_term * torch.rsqrt(1 + surface[3] ** 2 + surface[4] ** 2)
        direct, ambient = torch.tensor([self.lighting.direct, self.lighting.ambient])[
            ..., None, None
        ]
        return self.apply_haze(
            surface[:3] * (ambient + direct * smoothstep(lambert_term, -0.15, 0.85)), distance
        )

    def apply_haze(self, rgb: Tensor, distance: Tensor) -> Tensor:
        return blend_colors(rgb, self.haze, 1 - torch.exp(-((distance / self.visibility) ** 1.3)))

    def render_water(
        self, sky: Tensor, distance: Tensor, roughness: float
    ) -> tuple[Tensor, Tensor]:
        """Return each ray's water color and the distance of the point that it reflects."""
        x, z = self._get_ray_positions(distance, WAVE_SPEED_RATIO)
        # Cross-fade two wave patterns over time as they drift.
        first_pattern, second_pattern = (
            sample_texture(self.world.waves, x + shift, z)[0] for shift in (0, EXTENT / 2)
        )
        wave = (
            first_pattern * (0.6 * self.seconds).cos() + second_pattern * (0.6 * self.seconds).sin()
        )
        wave = wave * roughness * torch.exp(-distance / 16)
        # Trace reflections from the camera position mirrored across the water plane.
        slopes = (self.ground + self.camera_height_by_column) / _get_sample_distances()
        profile = torch.where(self.ground > 0, slopes, -1)
        reflection_distance, hit = _find_first_hit(profile, self.column, -self.slope + 0.02 * wave)
        hit &= reflection_distance > distance
        reflection = torch.where(hit, self.render_terrain(reflection_distance), sky)
        water_color = torch.tensor(self.lighting.ambient) * torch.tensor([0.05, 0.5, 0.7])
        reflectance = (0.85 - 0.35 * roughness + 0.7 * self.slope + 0.2 * wave).clamp(0.1, 1)
        rgb = self.apply_haze(
            blend_colors(water_color[:, None, None], reflection, reflectance), 0.35 * distance
        )
        return rgb, reflection_distance.where(hit, math.inf)

    def trace_rays(self, terrain: str) -> RayHits:
        profile = (self.ground - self.camera_height_by_column) / _get_sample_distances()
        distance, hit = _find_first_hit(profile, self.column, self.slope)
        sky = self.render_sky()
        rgb = torch.where(hit, self.render_terrain(distance), sky)
        terrain_distance = distance.where(hit, math.inf)
        if terrain not in ("lake", "sea"):
            return RayHits(
                color=rgb,
                distance=terrain_distance,
                is_water=torch.zeros_like(hit),
                reflection_distance=terrain_distance,
            )
        is_water = (self.slope < 0) & (~hit | (self.camera_height + self.slope * distance < 0.004))
        surface = self.camera_height / self.slope.abs().clamp(min=1e-3)
        water, reflection_distance = self.render_water(
            sky, surface, 1 if terrain == "sea" else 0.15
        )
        return RayHits(
            color=water.where(is_water, rgb),
            distance=surface.where(is_water, terrain_distance),
            is_water=is_water,
            reflection_distance=reflection_distance.where(is_water, terrain_distance),
        )

    def split_frames(self, layers: Tensor) -> Tensor:
        """Split C×(F·H)×W `layers` into F×C×H×W frames, downsampled to the requested size."""
        frames = layers.unflatten(1, (len(self.headings), -1)).transpose(0, 1)
        return F.interpolate(frames, self.size[::-1], mode="bilinear", antialias=True)

    def get_labels(self, terrain: str, hits: RayHits) -> SceneLabels:
        """Return the labels of the first frame."""
        disc_mask = (self.sun_angle < self.sun_radius) & hits.distance.isinf() & (self.slope > 0)
        disc_mask = disc_mask[: len(disc_mask) // len(self.headings)]
        if len(disc := disc_mask.nonzero()) <= disc_mask.numel() / 2500:
            return SceneLabels(terrain, self.time, self.weather, disc="hidden")
        y, x = ((disc + 0.5).mean(0) / SUPERSAMPLING).tolist()
        position = ("left", "middle", "right")[int(3 * x / self.size[0])]
        return SceneLabels(terrain, self.time, self.weather, disc=position, disc_center=(x, y))


def render_landscape(
    world: World, terrain: str, width: int, height: int
) -> tuple[Tensor, Tensor, SceneLabels]:
    """Render a random view: 3×H×W RGB in [0, 1], H×W disparity (0 for sky), and its labels."""
    view = View(world, (width, height))
    hits = view.trace_rays(terrain)
    (layers,) = view.split_frames(
        torch.cat([hits.color, (view.horizontal_length / hits.distance)[None]])
    )
    return layers[:3].clamp(0, 1), layers[3], view.get_labels(terrain, hits)
