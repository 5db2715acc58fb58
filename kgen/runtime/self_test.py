"""Run `mini` with each GPU optimization, and compare it with the plain path."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.acceleration.config import OptimizationConfig
from kgen.core.types import PromptPair, Size
from kgen.generate.image_pipeline import ImagePipeline
from kgen.models.catalog import MODELS
from kgen.models.checkpoints.checkpoint import download_model
from kgen.models.components import ComponentSpec
from kgen.models.families.factory import create_model_family
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig

SIZE, STEP_COUNT, TIMED_RUN_COUNT = Size(256, 256), 20, 3
# An optimization that changes bits moves pixels by a few levels on average, and a fault by dozens.
MAX_MEAN_DIFFERENCE = 8


class Trial(NamedTuple):
    runtime_settings: dict[str, Any]
    # Optimizations that only `--fast` selects, here without its approximations.
    optimizations: dict[str, Any]
    is_bit_exact: bool = False


TRIALS = {
    "CUDA graphs": Trial({"cuda_graphs": True}, {}, is_bit_exact=True),
    "host offload": Trial({"offload": "host"}, {}, is_bit_exact=True),
    "cuDNN attention": Trial({}, {"attention_backend": "cudnn"}),
    "channels-last": Trial({}, {"channels_last": True}),
    "int8": Trial({"quantize": "int8"}, {}),
    "fp8": Trial({"quantize": "fp8"}, {}),
    "compilation": Trial({"compile": True}, {}),
}


class _Measurement(NamedTuple):
    pixels: Tensor  # In levels of 0 to 255.
    seconds: float
    notes: list[str]


@torch.inference_mode()
def _measure_trial(plain_config: RuntimeConfig, trial: Trial) -> _Measurement:
    class TrialModelManager(ModelManager):
        def get_optimizations(self, component: ComponentSpec) -> OptimizationConfig:
            return replace(super().get_optimizations(component), **trial.optimizations)

    manager = TrialModelManager(plain_config.model_copy(update=trial.runtime_settings))
    manager.begin_job(on_note=(notes := list[str]()).append)
    model = create_model_family(download_model(MODELS["mini"]), manager)
    pipeline = ImagePipeline(
        model=model,
        prompts=PromptPair("a mountain lake at dawn"),
        sampler="euler",
        steps=STEP_COUNT,
        guidance_scale=model.model.guidance,
    )
    durations = []
    for _ in range(1 + TIMED_RUN_COUNT):  # The first run loads, compiles and captures.
        start_time = time.perf_counter()
        pixels = pipeline.generate_image(SIZE, torch.Generator().manual_seed(1)).cpu()
        durations.append(time.perf_counter() - start_time)
    manager.unload_all()
    return _Measurement(127.5 * (pixels + 1), statistics.median(durations[1:]), notes)


def _describe_trial(trial: Trial, plain: _Measurement, measurement: _Measurement) -> str:
    if measurement.notes:
        return f"FAILED: {measurement.notes[0]}"
    difference = float((measurement.pixels - plain.pixels).abs().mean())
    if not difference <= (0 if trial.is_bit_exact else MAX_MEAN_DIFFERENCE):
        return f"FAILED: its image differs by {difference:.2g} levels on average"
    similarity = f"{difference:.2g} levels apart" if difference else "the same image"
    return f"works, at {plain.seconds / measurement.seconds:.2f}x the speed, {similarity}"


def run_self_test(
    runtime_config: RuntimeConfig, cache_directory: Path
) -> Iterator[tuple[str, str]]:
    """Yield each test's name and outcome. An empty `cache_directory` retries earlier failures."""
    plain_config = RuntimeConfig(
        device=runtime_config.device,
        precision=runtime_config.precision,
        cuda_graphs=False,
        cache=cache_directory,
    )
    device = ModelManager(plain_config).device
    plain = _measure_trial(plain_config, Trial({}, {}))
    yield "plain", f"works, {plain.seconds:.2f} s for {STEP_COUNT} steps at {SIZE} on {device}"
    for name, trial in TRIALS.items() if device.type == "cuda" else ():
        try:
            yield name, _describe_trial(trial, plain, _measure_trial(plain_config, trial))
        except Exception as error:  # Reporting any failure is this command's purpose.
            yield name, f"FAILED: {type(error).__name__}: {error}"
