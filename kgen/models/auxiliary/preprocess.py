"""Apply a transformers `preprocessor_config.json` to an image tensor on its device."""

import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.errors import InputError
from kgen.models.checkpoints.configs import complete_config, read_json

_PILLOW_BILINEAR = 2


def read_preprocessor_config(directory: Path) -> dict[str, Any]:
    path = directory / "preprocessor_config.json"
    if not path.exists():
        raise InputError(f"{directory} has no {path.name}, so it is not an image model")
    config = read_json(path)
    # Older files name a feature extractor, and newer ones may name a backend after the class.
    class_name = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    prefix = re.sub(r"(ImageProcessor|FeatureExtractor).*", "", class_name)
    return complete_config(config, f"{prefix}ImageProcessor")


class Preprocessor:
    def __init__(self, config: dict[str, Any], device: torch.device) -> None:
        self._config = config
        self._mean, self._std = (
            torch.tensor(
                config.get(name, 0.5) if config.get("do_normalize", True) else identity_value,
                device=device,
            ).view(-1, 1, 1)
            for name, identity_value in (("image_mean", 0.0), ("image_std", 1.0))
        )

    def _get_output_shape(self, height: int, width: int) -> tuple[int, ...]:
        size = self._config.get("size", 384)
        target_shape = (size["height"], size["width"]) if isinstance(size, dict) else (size, size)
        if not self._config.get("keep_aspect_ratio"):
            return target_shape
        scale = min(
            target_shape[0] / height, target_shape[1] / width, key=lambda factor: abs(1 - factor)
        )
        multiple = self._config.get("ensure_multiple_of", 1)
        return tuple(
            max(1, round(length * scale / multiple)) * multiple for length in (height, width)
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        """Resize and normalize `pixels`, (B, 3, H, W) in [-1, 1]."""
        mode = "bilinear" if self._config.get("resample") == _PILLOW_BILINEAR else "bicubic"
        resized_pixels = F.interpolate(
            pixels, self._get_output_shape(*pixels.shape[2:]), mode=mode, antialias=True
        )
        return (resized_pixels.clamp(-1, 1) / 2 + 0.5 - self._mean) / self._std
