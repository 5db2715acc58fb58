"""Sample a video shot stage by stage, resuming exactly from any step.

The string keys of a `SamplingState` are part of the resume format.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kgen.acceleration.easy_cache import EasyCacheDenoiser
from kgen.generate.end_to_end import generate_whole_shot
from kgen.generate.sampling import sample_latents
from kgen.models.families.end_to_end import EndToEndFamily
from kgen.models.families.video import Shot, VideoFamily

type SamplingState = dict[str, Tensor]
# Receives the shot's completed step count and the state to resume from.
type StateCallback = Callable[[int, SamplingState], None]


def _sample_stage(
    model: VideoFamily,
    shot: Shot,
    generator: torch.Generator,
    initial_state: SamplingState,
    on_state: StateCallback,
) -> Tensor:
    stage_index, completed_steps = int(initial_state["stage"]), int(initial_state.get("step", 0))
    generator.set_state(initial_state["generator before"].cpu())
    denoiser, scheduler, latents, postprocess = model.prepare_stage(
        shot, stage_index, previous_result=initial_state.get("before"), generator=generator
    )
    if completed_steps:
        scheduler.load_state_dict(completed_steps, initial_state)
        generator.set_state(initial_state["generator"].cpu())
        latents = initial_state["latents"]
        if isinstance(denoiser, EasyCacheDenoiser):
            denoiser.load_state_dict(initial_state)
    previous_stage_steps = sum(model.get_stage_steps(shot)[:stage_index])

    def report_state(step_count: int, latents: Tensor) -> None:
        step = completed_steps + step_count
        step_state = {
            "step": torch.tensor(step),
            "latents": latents,
            "generator": generator.get_state(),
        }
        if isinstance(denoiser, EasyCacheDenoiser):
            step_state |= denoiser.state_dict()
        on_state(previous_stage_steps + step, initial_state | step_state | scheduler.state_dict())

    return postprocess(
        sample_latents(
            denoiser, scheduler, latents, generator=generator, callback_on_step_end=report_state
        )
    )


def sample_shot(
    model: VideoFamily,
    shot: Shot,
    generator: torch.Generator,
    saved_state: SamplingState,
    on_state: StateCallback,
) -> Tensor:
    """Return the last stage's latents. `saved_state` is empty, or one that `on_state` received."""
    if isinstance(model, EndToEndFamily):
        return generate_whole_shot(
            model, shot, generator, saved_state=saved_state, on_state=on_state
        )
    previous_result: SamplingState = {}
    for stage_index in range(int(saved_state.get("stage", 0)), len(model.get_stage_steps(shot))):
        new_state = {
            "stage": torch.tensor(stage_index),
            "generator before": generator.get_state(),
        } | previous_result
        latents = _sample_stage(
            model, shot, generator, initial_state=saved_state or new_state, on_state=on_state
        )
        previous_result = {"before": latents}
        saved_state = {}
    return previous_result["before"]
