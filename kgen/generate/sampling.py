"""The sampling loop that every task uses, and wrappers that combine denoisers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kgen.core.denoising import DenoiseFn
from kgen.core.stage_timer import measure_stage
from kgen.models.families.base import switch_at_timestep
from kgen.models.schedulers import SchedulerAdapter

# Receives the completed and total step counts. An exception from it cancels sampling.
type StepCallback = Callable[[int, int], None]


class LatentMask(NamedTuple):
    """Resets each latent pixel to the noised `init_latents` until its last `step_counts` steps."""

    init_latents: Tensor
    noise: Tensor
    step_counts: Tensor


def sample_noise(
    shape: tuple[int, ...], generator: torch.Generator, device: torch.device
) -> Tensor:
    return torch.randn(shape, generator=generator).to(device)


@measure_stage("denoising")
def sample_latents(
    denoiser: DenoiseFn,
    scheduler: SchedulerAdapter,
    latents: Tensor,
    generator: torch.Generator | list[torch.Generator],
    latent_mask: LatentMask | None = None,
    on_step: StepCallback | None = None,
    callback_on_step_end: Callable[[int, Tensor], None] | None = None,
) -> Tensor:
    """Denoise B×C×[T×]H×W `latents`, which are at the scheduler's first noise level.

    `callback_on_step_end` receives the completed step count and the latents after each step.
    """
    step_count = len(scheduler.timesteps)
    for completed_steps, timestep in enumerate(scheduler.timesteps, 1):
        prediction = denoiser(scheduler.scale_model_input(latents, timestep), timestep)
        latents = scheduler.step(prediction, timestep, latents, generator)
        if latent_mask:
            noised_init_latents = (
                scheduler.add_noise(latent_mask.init_latents, latent_mask.noise, completed_steps)
                if completed_steps < step_count
                else latent_mask.init_latents
            )
            latents = torch.where(
                latent_mask.step_counts <= step_count - completed_steps,
                noised_init_latents,
                latents,
            )
        if callback_on_step_end:
            callback_on_step_end(completed_steps, latents)
        if on_step:
            on_step(completed_steps, step_count)
    return latents


def switch_to_refiner(base: DenoiseFn, refiner: DenoiseFn, refiner_start: float) -> DenoiseFn:
    """Use `refiner` for the timesteps after the fraction `refiner_start` of the schedule."""
    return switch_at_timestep(round(1000 - 1000 * refiner_start), base, refiner)


def blend_denoisers(first: DenoiseFn, second: DenoiseFn, weight: float) -> DenoiseFn:
    return lambda latents, t: torch.lerp(first(latents, t), second(latents, t), weight)
