"""Adapters around diffusers' schedulers. Each instance serves one sampling run."""

import copy
import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, Self

import diffusers
import numpy as np
import torch
from torch import Tensor

from kgen.models.catalog import SAMPLERS
from kgen.recipes.strength import count_denoising_steps

# These keys are removed from a checkpoint's config, so that only --sampler selects the solver.
_SAMPLER_KEYS = (
    "algorithm_type", "solver_type", "solver_order", "use_karras_sigmas", "use_lu_lambdas",
    "use_exponential_sigmas", "use_beta_sigmas", "final_sigmas_type", "euler_at_final",
)  # fmt: skip
# Each step of these is a linear function of the latents and the prediction.
_LINEAR_SAMPLERS = "euler", "ddim"
_STATE_ATTRIBUTES = (
    "_step_index", "model_outputs", "timestep_list", "last_sample", "lower_order_nums",
    "this_order",
)  # fmt: skip


class SchedulerAdapter(ABC):
    def __init__(self, scheduler: Any, strength: float = 1) -> None:
        """Use the last `strength` fraction of `scheduler`, whose timesteps are already set."""
        steps = len(scheduler.timesteps)
        self._scheduler, self._begin_index = (
            scheduler,
            steps - count_denoising_steps(steps, strength),
        )
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(self._begin_index)
        self.timesteps: Tensor = scheduler.timesteps[self._begin_index :]
        self._step_kwargs: dict[str, Any] = {}
        self._accepts_generator = "generator" in inspect.signature(scheduler.step).parameters

    @property
    def last_timestep(self) -> float:
        return float(self.timesteps[-1])

    @abstractmethod
    def get_sigmas(self) -> Tensor:
        """Return the noise-to-signal ratio at each step."""

    @abstractmethod
    def add_noise(self, init_latents: Tensor, noise: Tensor, index: int) -> Tensor:
        """Return `init_latents` at the noise level of step `index`."""

    @abstractmethod
    def get_x0_coefficients(self, timestep: Tensor) -> tuple[float, float]:
        """Return the coefficients of the model input and output in the x0 prediction."""

    def scale_initial_noise(self, noise: Tensor) -> Tensor:
        return noise

    def scale_model_input(self, latents: Tensor, timestep: Tensor) -> Tensor:
        return latents

    def step(
        self,
        prediction: Tensor,
        timestep: Tensor,
        latents: Tensor,
        generator: torch.Generator | list[torch.Generator],
    ) -> Tensor:
        step_kwargs = self._step_kwargs | (
            {"generator": generator} if self._accepts_generator else {}
        )
        return self._scheduler.step(
            prediction, timestep, latents, **step_kwargs, return_dict=False
        )[0]

    # diffusers has no public API for a solver's state, so these two methods access its attributes.

    def state_dict(self) -> dict[str, Tensor]:
        """Return the multistep solver's state. Its keys are part of the resume format."""
        state: dict[str, Tensor] = {}
        for name in _STATE_ATTRIBUTES:
            value = getattr(self._scheduler, name, None)
            entries = enumerate(value) if isinstance(value, list) else [("", value)]
            state |= {f"{name}/{i}": torch.as_tensor(v) for i, v in entries if v is not None}
        return state

    def load_state_dict(self, completed_steps: int, state: Mapping[str, Tensor]) -> None:
        """Skip `completed_steps`, and restore the solver `state` that was saved after them."""
        self.timesteps = self.timesteps[completed_steps:]
        for key in state:
            name, _, index = key.partition("/")
            if name in _STATE_ATTRIBUTES:
                value = state[key] if state[key].ndim else state[key].item()
                if index:
                    getattr(self._scheduler, name)[int(index)] = value
                else:
                    setattr(self._scheduler, name, value)


def _create_diffusers_scheduler(config: dict[str, Any], sampler: str, steps: int) -> Any:
    scheduler_class = getattr(diffusers, SAMPLERS[sampler].scheduler_class)
    parameters = inspect.signature(scheduler_class).parameters
    if config["clip_sample"] and "clip_sample" not in parameters and not config.get("thresholding"):
        # Multistep solvers ignore `clip_sample`, and this threshold applies the same clamp.
        config = config | {"thresholding": True, "sample_max_value": 1.0}
    if sampler == "lcm":  # LCM selects its timesteps from this many.
        config = config | {
            "original_inference_steps": max(config.get("original_inference_steps", 50), steps)
        }
    scheduler = scheduler_class(**{key: config[key] for key in config.keys() & parameters})
    if sampler == "flash":
        # With four steps this gives its authors' timesteps: 979, 729, 479 and 229.
        offset = min(20, 1000 // steps - 1)
        scheduler.set_timesteps(timesteps=[999 - offset - i * 1000 // steps for i in range(steps)])
    else:
        scheduler.set_timesteps(steps)
    return scheduler


class _LinearStep(NamedTuple):
    input_scale: float
    latents_coefficient: float
    prediction_coefficient: float


class _NoiseSchedule:
    """A diffusers scheduler that has taken no step, and the coefficients of its linear maps.

    They are measured by applying the scheduler to unit vectors. A video then needs neither a new
    scheduler for each frame, nor scalars that diffusers would keep on the device and read back.
    """

    def __init__(self, config_json: str, sampler: str, steps: int) -> None:
        config = {
            key: value for key, value in json.loads(config_json).items() if key not in _SAMPLER_KEYS
        }
        config = {"clip_sample": False} | config | dict(SAMPLERS[sampler].config_overrides)
        self._scheduler = _create_diffusers_scheduler(config, sampler, steps)
        self.clips_sample = bool(config["clip_sample"])
        self.has_linear_steps = sampler in _LINEAR_SAMPLERS and not (
            self.clips_sample or config.get("thresholding")
        )
        self.alphas_cumprod: list[float] = self._scheduler.alphas_cumprod.tolist()
        self.get_noise_coefficients = cache(self._measure_noise_coefficients)
        self.get_linear_step = cache(self._measure_step)

    def copy_scheduler(self, begin_index: int | None = None) -> Any:
        scheduler = copy.copy(self._scheduler)
        vars(scheduler).update(
            {name: list(value) for name, value in vars(scheduler).items() if type(value) is list}
        )
        if begin_index is not None and hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(begin_index)
        return scheduler

    def _measure_noise_coefficients(self, index: int) -> list[float]:
        first, second = torch.eye(2)[:, None]
        scheduler = self.copy_scheduler(index)
        return scheduler.add_noise(first, second, scheduler.timesteps[index, None])[0].tolist()

    def _measure_step(self, index: int) -> _LinearStep:
        latents, prediction = torch.eye(2)[:, None]
        scheduler = self.copy_scheduler(index)
        timestep = scheduler.timesteps[index]
        input_scale = float(scheduler.scale_model_input(latents, timestep)[0, 0])
        # An explicit generator keeps an unused noise sample from advancing the global one.
        (next_latents, *_) = scheduler.step(
            prediction, timestep, latents, generator=torch.Generator(), return_dict=False
        )
        return _LinearStep(input_scale, *next_latents[0].tolist())


_get_noise_schedule = lru_cache(maxsize=16)(_NoiseSchedule)


def _combine_linearly(left: Tensor, right: Tensor, coefficients: Sequence[float]) -> Tensor:
    left_coefficient, right_coefficient = coefficients
    scaled_left = left if left_coefficient == 1 else left * left_coefficient
    return scaled_left.add(right, alpha=right_coefficient)


class DiffusionScheduler(SchedulerAdapter):
    """For models trained on 1,000 discrete timesteps with a beta schedule."""

    def __init__(
        self, config: Mapping[str, Any], sampler: str, steps: int, strength: float = 1
    ) -> None:
        self._schedule = _get_noise_schedule(json.dumps(dict(config)), sampler, steps)
        super().__init__(self._schedule.copy_scheduler(), strength)
        self._next_index = self._begin_index
        if self._schedule.clips_sample and sampler == "ddim":
            self._step_kwargs = {"use_clipped_model_output": True}

    def load_state_dict(self, completed_steps: int, state: Mapping[str, Tensor]) -> None:
        super().load_state_dict(completed_steps, state)
        self._next_index += completed_steps

    def step(
        self,
        prediction: Tensor,
        timestep: Tensor,
        latents: Tensor,
        generator: torch.Generator | list[torch.Generator],
    ) -> Tensor:
        if not self._schedule.has_linear_steps:
            return super().step(prediction, timestep, latents, generator)
        _, *coefficients = self._schedule.get_linear_step(self._next_index)
        self._next_index += 1
        return _combine_linearly(latents, prediction, coefficients)

    def get_sigmas(self) -> Tensor:
        signal = self._scheduler.alphas_cumprod[self.timesteps.round().long()]
        return ((1 - signal) / signal).sqrt()

    def add_noise(self, init_latents: Tensor, noise: Tensor, index: int) -> Tensor:
        coefficients = self._schedule.get_noise_coefficients(self._begin_index + index)
        return _combine_linearly(init_latents, noise, coefficients)

    def get_x0_coefficients(self, timestep: Tensor) -> tuple[float, float]:
        alpha_cumprod = max(self._schedule.alphas_cumprod[round(float(timestep))], 1e-8)
        signal, noise = alpha_cumprod**0.5, (1 - alpha_cumprod) ** 0.5
        return {
            "epsilon": (1 / signal, -noise / signal),
            "v_prediction": (signal, -noise),
            "sample": (0, 1),
        }[self._scheduler.config.prediction_type]

    def scale_initial_noise(self, noise: Tensor) -> Tensor:
        return noise * self._scheduler.init_noise_sigma

    def scale_model_input(self, latents: Tensor, timestep: Tensor) -> Tensor:
        if not self._schedule.has_linear_steps:
            return self._scheduler.scale_model_input(latents, timestep)
        input_scale = self._schedule.get_linear_step(self._next_index).input_scale
        return latents if input_scale == 1 else latents * input_scale


class FlowMatchingScheduler(SchedulerAdapter):
    """For flow matching, where latents are (1 - σ)·x0 + σ·noise, and a timestep is 1000σ."""

    @classmethod
    def from_sdxl_noise_levels(cls, steps: int, strength: float, step_count: int) -> Self:
        """Create `step_count` Euler steps, where `strength` starts at SDXL's noise level for it.

        A flow model's own steps are dense at high noise, where even the last would replace a frame.
        """
        # The timestep in SDXL's default 25-step schedule.
        start_timestep = (count_denoising_steps(25, strength) - 1) * 40 + 1
        remaining_steps, anchor_counts = (
            np.arange(step_count, 0, -1),
            [0, count_denoising_steps(steps, strength), steps + 1],
        )
        betas = np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2
        signal = np.cumprod(1 - betas)
        timesteps = np.interp(remaining_steps, anchor_counts, [0, start_timestep, 999])
        ratios = np.interp(timesteps, range(1000), np.sqrt((1 - signal) / signal))
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        scheduler.set_timesteps(sigmas=ratios / (1 + ratios))
        return cls(scheduler)

    def _get_flow_sigmas(self) -> Tensor:
        return self._scheduler.sigmas[self._begin_index : -1]

    def get_sigmas(self) -> Tensor:
        return self._get_flow_sigmas() / (1 - self._get_flow_sigmas())

    def add_noise(self, init_latents: Tensor, noise: Tensor, index: int) -> Tensor:
        return torch.lerp(init_latents, noise, float(self._get_flow_sigmas()[index]))

    def get_x0_coefficients(self, timestep: Tensor) -> tuple[float, float]:
        return 1, -float(timestep) / 1000
