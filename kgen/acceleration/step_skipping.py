"""Which of a frame's steps run the whole denoiser, and what the other steps do.

A step is a full forward pass, a shallow pass on cached deep features (DeepCache), or skipped.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from kgen.acceleration.deep_cache import FAST_DEEP_CACHE, DeepCacheConfig
from kgen.core.denoising import DenoiseFn

MAX_REUSE_TIMESTEPS = 200
# Below this timestep too little noise remains for a forward pass to change the result.
MIN_EVALUATED_TIMESTEP = 10
# Consecutive reused steps. DeepCache's published interval on SDXL is 3 (Ma et al. 2023).
MAX_REUSED_STEPS = 2
# Skipping steps makes one longer step. This is the longest in the ten-step schedule published for
# SDXL (Sabour et al. 2024, "Align Your Steps").
MAX_STEP_TIMESTEPS = 154
# T-GATE (Zhang et al. 2024) runs SDXL without CFG below timestep 600.
MIN_GUIDED_TIMESTEP = 250


class StepPlan(NamedTuple):
    evaluated_timesteps: set[float]  # Steps at other timesteps are skipped.
    deep_cache: (
        DeepCacheConfig | None
    )  # None: every evaluated step is a full pass, with both CFG predictions


def plan_aggressive_steps(
    timesteps: Sequence[float], base_step_count: int, stride_timesteps: float
) -> StepPlan:
    """Plan with the settings tuned on `mini`, the only model on which they were evaluated.

    Evaluates the last `base_step_count` steps, the first step, and one step every
    `stride_timesteps` between them. Full passes are evenly spaced, and as few as
    `MAX_REUSE_TIMESTEPS` allows.
    """
    extra_step_count = max(len(timesteps) - base_step_count, 0)
    strided_timesteps = [timesteps[0]]
    for timestep in timesteps[1:extra_step_count]:
        if (
            strided_timesteps[-1] - timestep >= stride_timesteps
            and timestep - timesteps[extra_step_count] >= stride_timesteps / 2
        ):
            strided_timesteps.append(timestep)
    evaluated_timesteps = {
        *strided_timesteps,
        *(
            timestep
            for timestep in timesteps[extra_step_count:]
            if timestep >= MIN_EVALUATED_TIMESTEP
        ),
    }
    span = max(evaluated_timesteps) - min(evaluated_timesteps)
    gap = span / math.ceil(span / MAX_REUSE_TIMESTEPS) if span else 0
    return StepPlan(evaluated_timesteps, DeepCacheConfig(len(evaluated_timesteps), gap))


def plan_published_steps(
    timesteps: Sequence[float], base_step_count: int, deep_cache: bool
) -> StepPlan:
    """Plan so that at most `MAX_REUSED_STEPS` shallow or skipped steps follow each full pass."""
    first_base_index = len(timesteps) - base_step_count
    full_timesteps, shallow_timesteps, reused_count = [timesteps[0]], [], 0
    for index, timestep in enumerate(timesteps[1:], 1):
        next_timestep = timesteps[index + 1] if index + 1 < len(timesteps) else 0
        may_skip = timestep < MIN_EVALUATED_TIMESTEP or (
            index < first_base_index and full_timesteps[-1] - next_timestep <= MAX_STEP_TIMESTEPS
        )
        may_cache = deep_cache and FAST_DEEP_CACHE.allows_reuse(
            full_timesteps[-1], reused_count, timestep
        )
        if reused_count < MAX_REUSED_STEPS and (may_skip or may_cache):
            reused_count += 1
            if not may_skip:
                shallow_timesteps.append(timestep)
        else:
            full_timesteps.append(timestep)
            reused_count = 0
    cache_config = DeepCacheConfig(
        MAX_REUSED_STEPS,
        FAST_DEEP_CACHE.max_timestep_gap,
        full_timesteps=frozenset(full_timesteps),
        min_guided_timestep=MIN_GUIDED_TIMESTEP,
    )
    return StepPlan({*full_timesteps, *shallow_timesteps}, cache_config if deep_cache else None)


def skip_steps(
    denoiser: DenoiseFn,
    get_x0_coefficients: Callable[[Tensor], tuple[float, float]],
    evaluated_timesteps: set[float],
) -> DenoiseFn:
    """Run `denoiser` only at `evaluated_timesteps`.

    The other steps reuse the last predicted original sample, which equals one longer DDIM step.
    """
    pred_original_sample: Tensor

    def denoise(latents: Tensor, timestep: Tensor) -> Tensor:
        nonlocal pred_original_sample
        sample_coefficient, prediction_coefficient = get_x0_coefficients(timestep)
        if float(timestep) not in evaluated_timesteps:
            return (pred_original_sample - sample_coefficient * latents) / prediction_coefficient
        prediction = denoiser(latents, timestep)
        pred_original_sample = sample_coefficient * latents + prediction_coefficient * prediction
        return prediction

    return denoise
