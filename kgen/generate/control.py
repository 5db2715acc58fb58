"""A job's ControlNet inputs, and the computation of their control images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from kgen.core.types import Size
from kgen.generate.crop_regions import Box
from kgen.generate.image_ops import pad_to_size, pil_to_tensor
from kgen.models.auxiliary.control_preprocessors import (
    create_canny_control_image,
    create_depth_control_image,
)
from kgen.models.families.base import ControlConditioning
from kgen.models.families.controlnet import ControlNet


@dataclass(frozen=True)
class ControlInput:
    controlnet: ControlNet
    kind: str
    weight: float
    image: Image.Image | None  # Covers the whole output.
    # Whether `image` is already a control image, and not a photograph to compute it from.
    is_preprocessed: bool
    updates_per_frame: bool  # Whether the control image is recomputed from each video frame.
    estimate_depth: Callable[[Tensor], Tensor] | None
    # 1×3×H×W in [0, 1]. The ControlNet is disabled while it is None.
    control_image: Tensor | None = None

    def _preprocess_image(self, pixels: Tensor, disparity: Tensor | None = None) -> Tensor:
        if self.kind == "edges":
            return create_canny_control_image(pixels)
        assert self.estimate_depth
        return create_depth_control_image(
            self.estimate_depth(pixels) if disparity is None else disparity
        )

    def with_image_region(self, size: Size, window: Box | None, device: torch.device) -> Self:
        """Return a copy whose control image is cropped to `window` and resized to `size`."""
        if self.image is None:
            return self
        region = self.image.crop(window) if window else self.image
        pixels = pil_to_tensor(region.resize(size, Image.Resampling.LANCZOS), device)
        return replace(
            self,
            control_image=(pixels + 1) / 2
            if self.is_preprocessed
            else self._preprocess_image(pixels),
        )

    def with_frame(self, frame: Tensor, disparity: Tensor | None) -> Self:
        return (
            replace(self, control_image=self._preprocess_image(frame, disparity))
            if self.updates_per_frame
            else self
        )

    def to_conditioning(self, padded_size: Size) -> ControlConditioning:
        assert self.control_image is not None
        return ControlConditioning(
            self.controlnet, pad_to_size(self.control_image, padded_size), self.weight
        )
