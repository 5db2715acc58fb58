"""Monocular depth estimation with MiDaS, mini's depth model or any transformers depth model."""

from pathlib import Path

import torch.nn.functional as F
import transformers
from torch import Tensor

from kgen.core.stage_timer import measure_stage
from kgen.errors import InputError
from kgen.models.auxiliary.preprocess import Preprocessor, read_preprocessor_config
from kgen.models.checkpoints.configs import read_json
from kgen.models.components import ComponentSpec
from kgen.models.families.base import check_finite
from kgen.models.loader import ModelManager

_METRIC_MODEL_TYPES = ("zoedepth", "glpn", "depth_pro")


class DepthModel:
    def __init__(self, path: Path, model_manager: ModelManager) -> None:
        """`path` is a transformers model directory, or the MiDaS small checkpoint file."""
        self._model_manager = model_manager
        self._is_metric = False
        if path.is_file():
            from kgen.models.auxiliary import midas_small

            self._component = midas_small.create_component(path)
            preprocessor_config = midas_small.PREPROCESSOR_CONFIG
        else:
            config = read_json(path / "config.json")
            if not any("DepthEstimation" in name for name in config.get("architectures", ())):
                raise InputError(f"{path} is no depth model; use `depth: midas` or `depth: flat`")
            self._is_metric = (
                config.get("model_type") in _METRIC_MODEL_TYPES
                or config.get("depth_estimation_type") == "metric"
            )
            self._component = ComponentSpec(
                path, "exact", lambda: transformers.AutoModelForDepthEstimation
            )
            preprocessor_config = read_preprocessor_config(path)
        self._preprocess = Preprocessor(preprocessor_config, model_manager.device)
        model_manager.check_memory(self._component)

    @measure_stage("depth")
    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the disparity (1, 1, H, W) of `pixels`, (1, 3, H, W) in [-1, 1].

        Larger values are nearer. The scale and shift are arbitrary.
        """
        module = self._model_manager.get_module(self._component)

        def estimate_disparity(pixels: Tensor) -> Tensor:
            depth = module(self._preprocess(pixels))[0][:, None]
            return 1 / depth.clamp(min=1e-2) if self._is_metric else depth

        disparity = self._model_manager.run_module_captured(
            self._component, "depth", estimate_disparity, pixels
        )
        return F.interpolate(
            check_finite(disparity, "depth model"), pixels.shape[2:], mode="bilinear"
        )
