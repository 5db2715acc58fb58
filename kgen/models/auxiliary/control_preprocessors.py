"""Preprocessors that create ControlNet control images, (1, 3, H, W) in [0, 1]."""

import torch
from torch import Tensor

CANNY_THRESHOLDS = 100, 200  # The conventional values for ControlNet.


def create_depth_control_image(disparity: Tensor) -> Tensor:
    """Normalize `disparity` (1, 1, H, W), of any scale and shift, so that 1 is nearest.

    The 2nd and 98th percentiles set the range, so outliers do not affect it.
    """
    values = disparity[..., ::4, ::4].flatten().sort().values
    far_disparity, near_disparity = values[len(values) // 50], values[-1 - len(values) // 50]
    distance = (near_disparity - disparity) / (near_disparity - far_disparity).clamp(
        min=1e-4 * near_disparity.abs() + 1e-9
    )
    return (1 - distance.clamp(0, 1)).expand(-1, 3, -1, -1)


def create_canny_control_image(pixels: Tensor) -> Tensor:
    """Return the Canny edges of `pixels`, (1, 3, H, W) in [-1, 1], as white on black."""
    import cv2  # OpenCV is slow to import, and most jobs do not need it.

    uint8_pixels = (127.5 * pixels[0] + 127.5).round().clamp(0, 255).byte()
    edges = cv2.Canny(uint8_pixels.permute(1, 2, 0).contiguous().cpu().numpy(), *CANNY_THRESHOLDS)
    return (torch.from_numpy(edges).to(pixels) / 255).expand(1, 3, -1, -1)
