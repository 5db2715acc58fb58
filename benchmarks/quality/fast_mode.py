"""Measure the PSNR of each `--fast` optimization in isolation against `mini`'s default output."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from skimage import metrics

from benchmarks.cases import run_cases
from benchmarks.metrics import Pixels
from benchmarks.quality.consistency import PROMPTS
from kgen.core.types import PromptPair, Size
from kgen.generate.image_ops import tensor_to_pil
from kgen.generate.image_pipeline import ImagePipeline
from kgen.models.checkpoints.checkpoint import download_model, find_model
from kgen.models.families.factory import create_model_family
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig

NO_DEEP_CACHE = {"kgen.models.families.unet.FAST_DEEP_CACHE": None}
FULL_CFG = {"kgen.acceleration.config.FAST_UNGUIDED_FRACTION": 0}
NO_BF16 = {"kgen.models.module_loader.has_bf16": lambda _: False}
# `mini` is below the size thresholds for int8 quantization, so these patches lower them.
INT8 = {
    "kgen.models.components.LARGE_MODEL_BYTES": 0,
    "kgen.acceleration.cpu.layer_selection.MIN_PARAMETER_COUNT": 1024,
}
ABLATIONS: dict[str, Any] = {
    "DeepCache": FULL_CFG | NO_BF16,
    "no late guidance": NO_DEEP_CACHE | NO_BF16,
    "bf16": NO_DEEP_CACHE | FULL_CFG,
    "int8": NO_DEEP_CACHE | FULL_CFG | NO_BF16 | INT8,
    "all of --fast": {},
}


@torch.inference_mode()
def _generate_images(fast: bool, patches: dict[str, Any]) -> list[Pixels]:
    with ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(patch(name, value))
        model_spec = find_model("mini")
        model = create_model_family(
            replace(download_model(model_spec), fast=fast),
            ModelManager(RuntimeConfig(), is_persistent=True),
        )
        pipelines = (
            ImagePipeline(
                model,
                PromptPair(p),
                sampler=model_spec.sampler,
                steps=model_spec.steps,
                guidance_scale=model_spec.guidance,
            )
            for p in PROMPTS
        )
        return [
            np.asarray(
                tensor_to_pil(
                    pipeline.generate_image(Size(256, 256), torch.Generator().manual_seed(seed))
                )
            )
            for seed, pipeline in enumerate(pipelines, 500)
        ]


def benchmark_ablations(_directory: Path) -> None:
    reference_images = _generate_images(False, {})
    for name, patches in ABLATIONS.items():
        scores = list(
            map(metrics.peak_signal_noise_ratio, reference_images, _generate_images(True, patches))
        )
        print(f"{name}: mean {mean(scores):.1f} dB, min {min(scores):.1f}", flush=True)


if __name__ == "__main__":
    run_cases(__doc__, {"ablations": benchmark_ablations})
