"""Look up the dtype that kgen selects for a model, so that baselines can use the same one."""

from pathlib import Path

import torch

from kgen.models.checkpoints.checkpoint import download_model, find_model
from kgen.models.families.factory import create_model_family
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig


def get_kgen_dtype(model: Path, device: str = "auto") -> torch.dtype:
    model_manager = ModelManager(RuntimeConfig(device=device))
    return model_manager.get_dtype(
        create_model_family(
            download_model(find_model(str(model))), model_manager
        ).denoiser_component
    )
