"""Depth-based image warping to a new viewpoint.

Disparity is inverse depth along the camera axis, 1×1×H×W, with 1 at the nearest visible point. It
is splatted forward through a z-buffer. Color is then warped backward and resampled once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from kgen.core.types import Size
from kgen.generate.image_ops import get_tensor_size
from kgen.recipes.cameras import compute_focal_length
from kgen.video.stages import EAGER_RUNNER, StageRunner

# A pixel whose reprojection error exceeds this is occluded in the source image.
OCCLUSION_THRESHOLD_PIXELS = 1.0
MAX_DEPTH = 1000  # The inverse disparity of a view that shows nothing of the source image.


def get_projection_matrix(
    transform: NDArray[np.floating], size: Size, focal: float
) -> NDArray[np.floating]:
    """Return the 3×4 matrix from (x, y, 1, disparity) to the new homogeneous pixel coordinates."""
    width, height = size
    intrinsics = np.array([[focal, 0, (width - 1) / 2], [0, -focal, (height - 1) / 2], [0, 0, 1]])
    return np.column_stack(
        [intrinsics @ transform[:3, :3] @ np.linalg.inv(intrinsics), intrinsics @ transform[:3, 3]]
    )


def _project_pixel_grid(matrix: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
    """Return the 3×H×W homogeneous projection of each pixel at zero disparity."""
    x_terms, y_terms, offsets, _ = matrix[..., None, None].unbind(1)
    return x_terms * columns + torch.addcmul(offsets, y_terms, rows)


def _project_points(matrix: Tensor, projected_grid: Tensor, disparity: Tensor) -> Sequence[Tensor]:
    """Return the x, y and disparity, each H×W, of the points with this H×W `disparity`."""
    points = torch.addcmul(projected_grid, matrix[:, 3, None, None], disparity)
    # The clamp projects points behind the camera far outside the image.
    inverse_z = points[2].clamp_(min=1e-3).reciprocal_()
    points[:2].mul_(inverse_z)
    inverse_z.mul_(disparity)
    return points.unbind()


def _filter_3x3(values: Tensor, select: Callable[..., Tensor]) -> Tensor:
    """Dilate H×W `values` with `torch.maximum`, or erode them with `torch.minimum`."""
    for axis in (0, 1):
        if (length := values.shape[axis]) > 1:
            pairs = select(values.narrow(axis, 0, length - 1), values.narrow(axis, 1, length - 1))
            inner_values = (pairs.narrow(axis, start, length - 2) for start in (0, 1))
            borders = pairs.narrow(axis, 0, 1), pairs.narrow(axis, length - 2, 1)
            values = torch.cat([borders[0], select(*inner_values), borders[1]], axis)
    return values


def _fill_gaps(values: Tensor, fill_values: Tensor) -> Tensor:
    """Replace each 0 of the nonnegative `values`. On a CPU this is faster than `torch.where`."""
    return torch.addcmul(values, 1 - values.sign(), fill_values)


def _find_background_depth(depth: Tensor) -> Tensor:
    """Return the largest value near each pixel of the H×W `depth`, whose gaps are 0."""
    height, width = depth.shape
    if max(height, width) == 1:
        return torch.full_like(depth, MAX_DEPTH)
    if height % 2 or width % 2:
        depth = F.pad(depth, (0, width % 2, 0, height % 2))
    coarse_depth = torch.maximum(depth[::2], depth[1::2])
    coarse_depth = torch.maximum(coarse_depth[:, ::2], coarse_depth[:, 1::2])
    coarse_depth = _filter_3x3(
        _fill_gaps(coarse_depth, _find_background_depth(coarse_depth)), torch.maximum
    )
    return F.interpolate(coarse_depth[None, None], scale_factor=2)[0, 0, :height, :width]


def _splat_z_buffer(x: Tensor, y: Tensor, disparity: Tensor) -> Tensor:
    height, width = disparity.shape
    # A one-pixel border collects the points that leave the image.
    column, row = x.round().clamp_(-1, width).long(), y.round().clamp_(-1, height).long()
    indices = column.add_(row, alpha=width + 2).add_(width + 3).flatten()
    buffer = disparity.new_zeros((height + 2) * (width + 2))
    buffer.scatter_reduce_(0, indices, disparity.flatten(), "amax")
    buffer = buffer.view(height + 2, width + 2)[1:-1, 1:-1]
    # The morphological closing fills one-pixel cracks. Larger gaps are disoccluded background.
    buffer = _filter_3x3(_filter_3x3(buffer, torch.maximum), torch.minimum)
    background_depth = _find_background_depth(buffer.reciprocal().nan_to_num_(posinf=0))
    return _fill_gaps(buffer, background_depth.reciprocal())


def _sample_at(source: Tensor, x: Tensor, y: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample the C×H×W `source` at the H'×W' pixel coordinates `x` and `y`."""
    if source.is_cpu:  # OpenCV has the same kernels, and is up to three times as fast.
        interpolation = cv2.INTER_CUBIC if mode == "bicubic" else cv2.INTER_LINEAR
        result = source.new_empty(len(source), *x.shape)
        for plane, output in zip(source.numpy(), result.numpy(), strict=True):
            cv2.remap(plane, x.numpy(), y.numpy(), interpolation, output, cv2.BORDER_REPLICATE)
        return result
    height, width = source.shape[1:]
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    return F.grid_sample(source[None], grid[None], mode, "border", align_corners=False)[0]


def _apply_smoothstep(position: Tensor) -> Tensor:
    integer_part = position.floor()
    fraction = position - integer_part
    return integer_part.addcmul_(fraction.square(), fraction.sub_(1.5), value=-2)


def _resample_catmull_rom(pixels: Tensor, x: Tensor, y: Tensor) -> Tensor:
    source, x, y = pixels[0], x[0, 0], y[0, 0]
    bilinear = _sample_at(source, _apply_smoothstep(x), _apply_smoothstep(y))
    return bilinear.lerp_(_sample_at(source, x, y, "bicubic"), 2 / 3)[None]


def _compute_denoise_weight(x: Tensor, y: Tensor, disocclusion_mask: Tensor) -> Tensor:
    # Twice the central differences. The border pixels take their neighbors' area.
    (dx_dx, dx_dy), (dy_dx, dy_dy) = (
        (
            field[..., 1:-1, 2:] - field[..., 1:-1, :-2],
            field[..., 2:, 1:-1] - field[..., :-2, 1:-1],
        )
        for field in (x, y)
    )
    source_area = dx_dx.mul_(dy_dy).addcmul_(dx_dy, dy_dx, value=-1).abs_()
    new_fraction = F.pad(torch.rsub(source_area, 1, alpha=1 / 4), (1, 1, 1, 1), "replicate")
    return torch.maximum(disocclusion_mask, new_fraction)


@dataclass(frozen=True)
class WarpField:
    x: Tensor  # Source coordinates of each output pixel, 1×1×H×W like the other fields.
    y: Tensor
    disparity: Tensor  # In the new view.
    disocclusion_mask: Tensor  # 1 where the point is not visible in the source image.
    run_stage: StageRunner = EAGER_RUNNER

    def resample_catmull_rom(self, pixels: Tensor) -> Tensor:
        """Warp 1×C×H×W `pixels` with the Catmull-Rom kernel, which does not ring or drift.

        It has a = -1/2, while torch's bicubic kernel has a = -3/4 and does both. The kernel is
        linear in a, and at a = 0 it equals bilinear sampling at smoothstepped positions, so it is
        a blend of those two.
        """
        return self.run_stage(_resample_catmull_rom, pixels, self.x, self.y)

    @cached_property
    def _denoise_weight(self) -> Tensor:
        return self.run_stage(_compute_denoise_weight, self.x, self.y, self.disocclusion_mask)

    def compute_denoise_weight(self) -> Tensor:
        """Return each pixel's fraction of new content: 1 if disoccluded, above 0 if magnified."""
        return self._denoise_weight


def _compute_warp_tensors(disparity: Tensor, matrices: Tensor) -> Tensor:
    """Return the four tensors of a `WarpField`, stacked."""
    disparity, (matrix, inverse_matrix) = disparity[0, 0], matrices
    height, width = disparity.shape
    columns = torch.arange(width, dtype=disparity.dtype, device=disparity.device)
    rows = torch.arange(height, dtype=disparity.dtype, device=disparity.device)[:, None]
    visible_disparity = _splat_z_buffer(
        *_project_points(matrix, _project_pixel_grid(matrix, columns, rows), disparity)
    )
    inverse_grid = _project_pixel_grid(inverse_matrix, columns, rows)
    x, y, expected_disparity = _project_points(inverse_matrix, inverse_grid, visible_disparity)

    # If the source has a nearer object at (x, y), this point was occluded by it.
    sampled_disparity = _sample_at(disparity[None], x, y)[0]
    x_terms, y_terms, offsets, _ = matrix[..., None, None].unbind(1)
    reprojected_x, reprojected_y, reprojected_disparity = _project_points(
        matrix, (x_terms * x).addcmul_(y_terms, y).add_(offsets), sampled_disparity
    )
    error_x, error_y = reprojected_x.sub_(columns), reprojected_y.sub_(rows)
    # These masks are 0 or 1 in floating point, for which the CPU's kernels are faster.
    is_occluded = error_x.square_().addcmul_(error_y, error_y).gt_(OCCLUSION_THRESHOLD_PIXELS**2)
    is_occluded *= sampled_disparity.gt_(expected_disparity)
    # Back-projecting with the occluder's disparity reaches the background just past its edge.
    x, y, _ = _project_points(
        inverse_matrix, inverse_grid, visible_disparity.lerp(reprojected_disparity, is_occluded)
    )

    border_distance = torch.maximum(
        x.clamp(0, width - 1).sub_(x).abs_(), y.clamp(0, height - 1).sub_(y).abs_()
    )
    disocclusion_mask = torch.maximum(is_occluded, border_distance.clamp_(max=1))
    return torch.stack([x, y, visible_disparity, disocclusion_mask])[:, None, None]


def compute_warp_field(
    disparity: Tensor,
    transform: NDArray[np.floating],
    focal: float | None = None,
    run_stage: StageRunner = EAGER_RUNNER,
) -> WarpField:
    """Compute the backward warp for a camera `transform`. `focal` is in pixels."""
    size = get_tensor_size(disparity)
    matrices = [
        get_projection_matrix(motion, size, focal or compute_focal_length(size))
        for motion in (transform, np.linalg.inv(transform))
    ]
    x, y, visible_disparity, disocclusion_mask = run_stage(
        _compute_warp_tensors, disparity, matrices
    )
    return WarpField(x, y, visible_disparity, disocclusion_mask, run_stage=run_stage)
