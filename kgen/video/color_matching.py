"""Color and detail matching, which prevents both from drifting over a video.

Color statistics are 3×3: the mean along each color axis, the standard deviation along each, and the
RMS of luminance in three octaves of detail, finest first. Pixels are 1×3×H×W in [-1, 1].
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.video.stages import EAGER_RUNNER, StageRunner

# Maximum gain of one octave in one frame. Its inverse is the minimum.
MAX_DETAIL_GAIN = 1.25
DETAIL_EPSILON = 0.001
# Fraction of a gain that stays in a soft frame's finest octave. The rest leaks into coarser ones.
FINEST_OCTAVE_RESPONSE = 0.6
# An orthonormal, nearly decorrelated basis: luminance, red-blue and green-magenta.
_COLOR_BASIS = np.array([[1, 1, 1], [1, 0, -1], [-1, 2, -1]]) / np.sqrt([[3], [2], [6]])


def _transform_colors(pixels: Tensor, matrix: Tensor) -> Tensor:
    """Apply a 3×3 `matrix` to each pixel. A matrix product this narrow is slower on a CPU."""
    (red, green, blue), columns = pixels.split(1, 1), matrix[..., None, None].unbind(1)
    return (red * columns[0]).addcmul_(green, columns[1]).addcmul_(blue, columns[2])


def _compute_color_moments(pixels: Tensor, basis: Tensor) -> Tensor:
    colors = _transform_colors(pixels[..., ::2, ::2].contiguous(), basis)[0].flatten(1)
    mean = colors.mean(1)
    # On a CPU, this is several times as fast as `torch.std_mean`.
    variance = colors.sub_(mean[:, None]).square_().sum(1) / (colors.shape[1] - 1)
    return torch.stack([mean, variance.sqrt()])


def _compute_octaves(pixels: Tensor) -> list[Tensor]:
    """Return three octaves of the undecimated wavelet transform of luminance, each 1×1×H×W."""
    red, green, blue = pixels.split(1, 1)
    level, octaves = (red + green).add_(blue).div_(3), []
    for dilation in (1, 2, 4):
        blurred_level = F.pad(level, (dilation,) * 4, "replicate")
        for axis in (2, 3):
            a, b, c = (
                blurred_level.narrow(axis, n * dilation, level.shape[axis]) for n in range(3)
            )
            blurred_level = (a + c).add_(b, alpha=2)
        octaves.append(level.sub_(blurred_level.div_(16)))
        level = blurred_level
    return octaves


def _compute_detail_rms(octaves: list[Tensor]) -> Tensor:
    return torch.stack([octave.square().mean() for octave in octaves]).sqrt() + DETAIL_EPSILON


def _compute_statistics(pixels: Tensor, basis: Tensor) -> Tensor:
    detail_rms = _compute_detail_rms(_compute_octaves(pixels))
    return torch.cat([_compute_color_moments(pixels, basis), detail_rms[None]])


def compute_color_statistics(pixels: Tensor, run_stage: StageRunner = EAGER_RUNNER) -> Tensor:
    return run_stage(_compute_statistics, pixels, _COLOR_BASIS)


def _match_statistics(
    pixels: Tensor, target_statistics: Tensor, basis: Tensor, weights: Tensor
) -> Tensor:
    color_weight, octave_weights = weights[0], weights[1:]
    moments = _compute_color_moments(pixels, basis)
    target_moments = torch.lerp(moments, target_statistics[:2], color_weight)
    # The offset bounds the gain for an image with almost no contrast.
    gain = (target_moments[1] + 0.02) / (moments[1] + 0.02)
    matrix, offset = basis.T * gain @ basis, basis.T @ (target_moments[0] - gain * moments[0])
    pixels = _transform_colors(pixels.contiguous(), matrix).add_(offset[:, None, None])

    octaves = _compute_octaves(pixels)
    gains = ((target_statistics[2] / _compute_detail_rms(octaves)) ** octave_weights).clamp(
        1 / MAX_DETAIL_GAIN, MAX_DETAIL_GAIN
    )
    fine, middle, coarse = map(Tensor.mul_, octaves, gains - 1)
    return pixels.add_(fine.add_(middle).add_(coarse)).clamp_(-1, 1)


def match_color_statistics(
    pixels: Tensor, target_statistics: Tensor, weight: float, run_stage: StageRunner = EAGER_RUNNER
) -> Tensor:
    """Move the statistics of `pixels` toward `target_statistics` by `weight`, from 0 to 1."""
    # The VAE discards the finest octave, so its correction does not accumulate over frames and
    # needs a larger weight.
    octave_weights = min(3 * weight, 1) / FINEST_OCTAVE_RESPONSE, weight, weight
    return run_stage(
        _match_statistics, pixels, target_statistics, _COLOR_BASIS, (weight, *octave_weights)
    )
