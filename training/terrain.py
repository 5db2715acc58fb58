"""Generate tileable height fields and their ground colors. The water level is height 0."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

GRID_SIZE = 2048
EXTENT = 64.0  # Side length of a tile in world units.

type Color = tuple[float, float, float]


def generate_noise(wavelength: float, grid_size: int = GRID_SIZE) -> Tensor:
    """Return periodic unit-variance Gaussian noise with features about `wavelength` units long."""
    spacing = EXTENT / grid_size
    frequency = torch.hypot(
        torch.fft.fftfreq(grid_size, spacing)[:, None], torch.fft.rfftfreq(grid_size, spacing)[None]
    )
    band = frequency * torch.exp(-((frequency * wavelength) ** 2).clamp(max=40))
    field = torch.fft.irfft2(band * torch.randn(band.shape, dtype=torch.cfloat))
    return field / field.std()


def smoothstep(value: Tensor, low: float, high: float) -> Tensor:
    """Return the smoothstep of `value`, from 0 at `low` to 1 at `high`."""
    x = ((value - low) / (high - low)).clamp(0, 1)
    return x * x * (3 - 2 * x)


def blend_colors(background: Tensor | Color, foreground: Tensor | Color, weight: Tensor) -> Tensor:
    """Linearly interpolate two colors or 3×H×W images by an H×W `weight`."""
    a, b = (
        c if isinstance(c, Tensor) else torch.tensor(c)[:, None, None]
        for c in (background, foreground)
    )
    return a + (b - a) * weight


def sample_texture(texture: Tensor, x: Tensor, z: Tensor) -> Tensor:
    """Bilinearly sample a periodic C×N×N `texture` at the H×W world positions (`x`, `z`)."""
    grid = torch.stack([x, z], -1).div(EXTENT).remainder(1) * 2 - 1
    return F.grid_sample(texture[None], grid[None], padding_mode="border", align_corners=False)[0]


def _compute_gradient(height: Tensor) -> Tensor:
    differences = [height.roll(-1, axis) - height.roll(1, axis) for axis in (1, 0)]
    return torch.stack(differences) * GRID_SIZE / (2 * EXTENT)


def _generate_ridges() -> Tensor:
    height = torch.zeros(GRID_SIZE, GRID_SIZE)
    weight = torch.ones(GRID_SIZE, GRID_SIZE)
    for wavelength, amplitude in ((26, 1.0), (11, 0.42), (4.5, 0.15), (1.8, 0.04)):
        crest = torch.exp(-1.3 * generate_noise(wavelength).abs())
        height += amplitude * crest * weight
        weight = weight * (0.45 + 0.75 * crest)
    return height


def _scatter_cones(cell_size: int, density: Tensor) -> Tensor:
    """Return a height field of cones up to height 1, with at most one per `cell_size` square."""
    count = GRID_SIZE // cell_size

    def upsample_cells(values: Tensor) -> Tensor:
        return values.repeat_interleave(cell_size, 0).repeat_interleave(cell_size, 1)

    size = 0.6 + 0.4 * torch.rand(count, count)
    center = 0.5 + (torch.rand(2, count, count) - 0.5) * (1 - size)
    present = torch.rand(count, count) < density[::cell_size, ::cell_size]
    cell_offset = (torch.arange(GRID_SIZE) % cell_size + 0.5) / cell_size
    radius = torch.hypot(
        cell_offset[:, None] - upsample_cells(center[0]), cell_offset - upsample_cells(center[1])
    )
    return (upsample_cells(size * present) - 2 * radius).clamp(min=0)


def _generate_desert() -> tuple[Tensor, Tensor]:
    phase = (
        torch.arange(GRID_SIZE) * (18 * math.pi / GRID_SIZE)
        + 1.1 * generate_noise(13)
        + 0.15 * generate_noise(5)
    )
    dunes = (1 - phase.sin().abs()) * (0.85 + 0.22 * generate_noise(11))
    height = 2 + 0.8 * dunes + 0.2 * generate_noise(26)
    return height, blend_colors((0.88, 0.58, 0.28), (0.98, 0.78, 0.47), smoothstep(dunes, 0, 0.9))


def _generate_mountains() -> tuple[Tensor, Tensor]:
    height = 0.1 + 3.6 * _generate_ridges() * (0.35 + smoothstep(generate_noise(34), -1, 1))
    noisy_height = height + 0.15 * generate_noise(2)
    rgb = blend_colors((0.27, 0.42, 0.2), (0.5, 0.44, 0.41), smoothstep(noisy_height, 0.9, 1.7))
    return height, blend_colors(rgb, (0.95, 0.95, 0.98), smoothstep(noisy_height, 4.6, 4.9))


def _generate_snow() -> tuple[Tensor, Tensor]:
    height, _ = _generate_mountains()
    cliff = smoothstep(_compute_gradient(height).norm(dim=0), 1.25, 1.7)
    rgb = blend_colors((0.94, 0.96, 1.0), (0.36, 0.38, 0.46), cliff)
    trees = _scatter_cones(32, 0.3 * (height < 0.9))
    return height + 0.9 * trees, blend_colors(rgb, (0.13, 0.25, 0.24), smoothstep(trees, 0, 0.06))


def _generate_hills() -> tuple[Tensor, Tensor]:
    height = 4 + 0.65 * generate_noise(20) + 0.2 * generate_noise(8)
    rgb = blend_colors(
        (0.25, 0.53, 0.17), (0.62, 0.72, 0.24), smoothstep(generate_noise(7), -0.5, 0.9)
    )
    bushes = _scatter_cones(32, 0.35 * smoothstep(generate_noise(9), 0.6, 1.2))
    return height + 0.5 * bushes.sqrt(), blend_colors(
        rgb, (0.12, 0.33, 0.13), smoothstep(bushes, 0, 0.04)
    )


def _generate_forest() -> tuple[Tensor, Tensor]:
    ground = 4 + 0.7 * generate_noise(24) + 0.12 * generate_noise(8)
    trees = _scatter_cones(32, 0.95 * smoothstep(generate_noise(10), -1.6, -0.7))
    tree_color = blend_colors(
        (0.05, 0.22, 0.12), (0.2, 0.47, 0.2), smoothstep(trees + 0.1 * generate_noise(3), 0, 0.8)
    )
    return ground + 1.6 * trees, blend_colors(
        (0.26, 0.38, 0.16), tree_color, smoothstep(trees, 0, 0.05)
    )


def _generate_lake() -> tuple[Tensor, Tensor]:
    land = smoothstep(generate_noise(34), -0.3, 1.3)
    height = land * (0.7 + 3.4 * _generate_ridges()) - 0.3
    rgb = blend_colors(
        (0.2, 0.42, 0.18),
        (0.48, 0.45, 0.43),
        smoothstep(height + 0.2 * generate_noise(2), 1.3, 2.4),
    )
    trees = _scatter_cones(32, 0.6 * ((height > 0.05) & (height < 0.9)))
    return height + trees, blend_colors(rgb, (0.08, 0.27, 0.14), smoothstep(trees, 0, 0.06))


def _generate_sea() -> tuple[Tensor, Tensor]:
    stacks = _scatter_cones(64, 0.1 * smoothstep(generate_noise(12), 0.3, 1))
    height = 1.1 * stacks.sqrt() * (1 + 0.15 * generate_noise(1.2)) - 0.1
    return height, blend_colors((0.25, 0.22, 0.22), (0.52, 0.45, 0.38), smoothstep(height, 0, 0.7))


def _generate_canyon() -> tuple[Tensor, Tensor]:
    edge = generate_noise(14) + 0.2 * generate_noise(4.5) + 0.04 * generate_noise(1.5)
    height = (
        0.2
        + 0.7 * smoothstep(edge, -0.7, 0.4)
        + smoothstep(edge, 0.2, 0.4)
        + 1.3 * smoothstep(edge, 0.6, 0.8)
    )
    height += 0.06 * generate_noise(4) + 0.3 * _scatter_cones(32, 0.25 * (edge < -0.3)).sqrt()
    strata = smoothstep(torch.sin(height * 7), -0.7, 0.7)
    return height, blend_colors((0.66, 0.26, 0.15), (0.86, 0.47, 0.28), strata)


TERRAINS: dict[str, Callable[[], tuple[Tensor, Tensor]]] = {
    "desert": _generate_desert,
    "mountains": _generate_mountains,
    "snow": _generate_snow,
    "hills": _generate_hills,
    "forest": _generate_forest,
    "lake": _generate_lake,
    "sea": _generate_sea,
    "canyon": _generate_canyon,
}


@dataclass(frozen=True)
class World:
    height: Tensor  # 1×N×N
    surface: Tensor  # 5×N×N: ground color, then the height gradient along x and z
    clouds: Tensor
    waves: Tensor


def build_world(terrain: str) -> World:
    """Generate a world of the given `terrain`, using torch's global random generator."""
    height, rgb = TERRAINS[terrain]()
    clouds = generate_noise(14, 512) + 0.45 * generate_noise(5, 512) + 0.18 * generate_noise(2, 512)
    surface = torch.cat([rgb, _compute_gradient(height)])
    return World(
        height=height[None],
        surface=surface,
        clouds=clouds[None],
        waves=generate_noise(1.6, 1024)[None],
    )
