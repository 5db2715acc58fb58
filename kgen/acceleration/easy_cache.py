"""A step cache that skips a flow model's forward passes while its prediction barely changes.

The ratio of output change to input change between the last two passes estimates the error of the
cached output (Zhou et al. 2025, "EasyCache"). This needs no per-model calibration. The keys of the
state are part of the resume format.
"""

import torch
from torch import Tensor

from kgen.core.denoising import DenoiseFn

WARMUP_STEPS = 10  # These first steps determine the composition, and always run.
TOLERANCE = 0.05  # Accumulated error, relative to the prediction's magnitude.
STATE_KEY_PREFIX = "coasting "  # Stored in unfinished videos.


def _compute_mean_magnitude(values: Tensor) -> Tensor:
    """Return the mean absolute value per batch element, so that no result depends on its batch."""
    return values.abs().mean(tuple(range(1, values.ndim)), keepdim=True)


class EasyCacheDenoiser:
    def __init__(
        self, denoiser: DenoiseFn, last_timestep: float, expert_boundary: float = 0
    ) -> None:
        """The step at `last_timestep` always runs, since no later step corrects its error.

        Timesteps below `expert_boundary` use another transformer, which gets an empty cache.
        """
        self._denoiser, self._state = denoiser, dict[str, Tensor]()
        self._last_timestep, self._expert_boundary = last_timestep, expert_boundary

    def state_dict(self) -> dict[str, Tensor]:
        return {STATE_KEY_PREFIX + name: value for name, value in self._state.items()}

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        self._state = {
            name.removeprefix(STATE_KEY_PREFIX): value
            for name, value in state_dict.items()
            if name.startswith(STATE_KEY_PREFIX)
        }

    def _create_cache(
        self, latents: Tensor, timestep: Tensor, step_count: Tensor
    ) -> dict[str, Tensor]:
        """The rate is infinite until a second forward pass measures it, so that pass runs too."""
        zeros = torch.zeros_like(_compute_mean_magnitude(latents))
        return {
            "input": latents,
            "output": self._denoiser(latents, timestep),
            "steps": step_count,
            "rate": zeros + torch.inf,
            "error": zeros,
        }

    def __call__(self, latents: Tensor, timestep: Tensor) -> Tensor:
        state, current_timestep = self._state, float(timestep)
        if not state or current_timestep >= float(state["timestep"]):  # A new sampling run begins.
            state = self._create_cache(latents, timestep, step_count=torch.tensor(0))
            prediction = state["output"]
        elif (
            current_timestep <= self._last_timestep
            or current_timestep < self._expert_boundary <= float(state["timestep"])
        ):
            state = self._create_cache(latents, timestep, step_count=state["steps"])
            prediction = state["output"]
        else:
            latent_change = _compute_mean_magnitude(latents - state["latents"])
            error = state["error"] + state["rate"] * latent_change / _compute_mean_magnitude(
                state["output"]
            )
            reuses_output = (error < TOLERANCE) & (int(state["steps"]) >= WARMUP_STEPS)
            prediction = state["output"] + latents - state["input"]
            state = state | {"error": error}
            if not reuses_output.all():
                output = self._denoiser(latents, timestep)
                rate = _compute_mean_magnitude(output - state["output"]) / _compute_mean_magnitude(
                    latents - state["input"]
                )
                updates = {"input": latents, "output": output, "rate": rate}
                updates["error"] = torch.zeros_like(error)
                state |= {
                    name: state[name].where(reuses_output, value) for name, value in updates.items()
                }
                prediction = prediction.where(reuses_output, output)
        self._state = state | {
            "latents": latents,
            "timestep": timestep,
            "steps": state["steps"] + 1,
        }
        return prediction
