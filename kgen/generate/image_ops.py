"""Image tensor operations: conversion to and from Pillow, padding, dilation and hole filling.

An image tensor is 1×3×H×W in [-1, 1].
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from kgen.core.types import Size


def get_tensor_size(image_tensor: Tensor) -> Size:
    return Size(image_tensor.shape[-1], image_tensor.shape[-2])


def pil_to_tensor(image: Image.Image, device: torch.device) -> Tensor:
    pixels = torch.from_numpy(np.array(image.convert("RGB"))).to(device)
    return pixels.permute(2, 0, 1)[None] / 127.5 - 1


def grayscale_to_tensor(image: Image.Image, device: torch.device) -> Tensor:
    """Convert a grayscale image to 1×1×H×W in [0, 1]."""
    return torch.from_numpy(np.array(image, np.float32)).to(device)[None, None] / 255


def quantize_pixels(image_tensor: Tensor) -> Tensor:
    """Convert an image tensor to 3×H×W uint8, on its device."""
    return (image_tensor[0] * 127.5).add_(127.5).round_().clamp_(0, 255).byte()


def _merge_planes(planes: Tensor) -> Image.Image:
    """Pillow interleaves the channels several times as fast as torch does."""
    return Image.merge("RGB", [Image.fromarray(plane) for plane in planes.contiguous().numpy()])


def tensor_to_pil(image_tensor: Tensor) -> Image.Image:
    return _merge_planes(quantize_pixels(image_tensor).cpu())


def start_host_copy(image_tensor: Tensor) -> Callable[[], Image.Image] | None:
    """Start a non-blocking copy from a CUDA device, and return a function that waits for it.

    Return None if pinned memory cannot be allocated.
    """
    device_pixels = quantize_pixels(image_tensor)
    try:
        host_pixels = torch.empty(device_pixels.shape, dtype=torch.uint8, pin_memory=True)
    except RuntimeError:
        return None
    host_pixels.copy_(device_pixels, non_blocking=True)
    copy_event = torch.cuda.current_stream(image_tensor.device).record_event()

    def wait_for_image() -> Image.Image:
        copy_event.synchronize()
        return _merge_planes(host_pixels)

    return wait_for_image


def pad_to_size(image_tensor: Tensor, size: Size) -> Tensor:
    """Center the image in `size`, replicating its edge pixels."""
    padding_x, padding_y = size.width - image_tensor.shape[3], size.height - image_tensor.shape[2]
    return F.pad(
        image_tensor,
        (padding_x // 2, padding_x - padding_x // 2, padding_y // 2, padding_y - padding_y // 2),
        "replicate",
    )


def crop_to_size(image_tensor: Tensor, size: Size) -> Tensor:
    """Crop the center of the image, which reverses `pad_to_size`."""
    left, top = (
        (image_tensor.shape[-1] - size.width) // 2,
        (image_tensor.shape[-2] - size.height) // 2,
    )
    return image_tensor[..., top : top + size.height, left : left + size.width]


def dilate_mask(mask: Tensor, radius: int) -> Tensor:
    """Dilate a B×C×H×W mask by a square. On one channel this is much faster than max_pool2d."""
    dilated_mask = F.pad(mask, (radius,) * 4, "replicate")
    for axis in (2, 3):
        for _ in range(2 * radius):
            length = dilated_mask.shape[axis] - 1
            dilated_mask = torch.maximum(
                dilated_mask.narrow(axis, 0, length), dilated_mask.narrow(axis, 1, length)
            )
    return dilated_mask


def fill_push_pull(values: Tensor, weight: Tensor) -> Tensor:
    """Fill 1×C×H×W `values` smoothly where the 1×1×H×W `weight` is 0, from where it is 1.

    This is the pull-push pyramid of Gortler et al. 1996, "The Lumigraph".
    """
    if max(values.shape[2:]) == 1:
        return values
    halved_values = F.avg_pool2d(torch.cat([values * weight, weight], 1), 2, ceil_mode=True)
    support = halved_values[:, -1:]
    coarse_values = fill_push_pull(
        halved_values[:, :-1] / support.clamp(min=1e-8), (2 * support).clamp(max=1)
    )
    coarse_values = F.interpolate(coarse_values, scale_factor=2, mode="bilinear")
    return torch.lerp(coarse_values[..., : values.shape[2], : values.shape[3]], values, weight)
