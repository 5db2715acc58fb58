"""Sampler specs, keyed by the names that --sampler accepts."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class SamplerSpec(NamedTuple):
    scheduler_class: str  # The name of a diffusers class.
    description: str
    config_overrides: Mapping[str, Any] = {}


_DPM = "DPMSolverMultistepScheduler"
SAMPLERS = {
    "euler": SamplerSpec("EulerDiscreteScheduler", "first order; stock SDXL's sampler"),
    "euler-a": SamplerSpec(
        "EulerAncestralDiscreteScheduler", "Euler with fresh noise at each step"
    ),
    "dpmpp-2m": SamplerSpec(_DPM, "DPM++ 2M, second order"),
    "dpmpp-2m-karras": SamplerSpec(_DPM, "DPM++ 2M on Karras sigmas", {"use_karras_sigmas": True}),
    "dpmpp-2m-sde": SamplerSpec(
        _DPM,
        "DPM++ 2M on Karras sigmas, with fresh noise at each step",
        {"algorithm_type": "sde-dpmsolver++", "use_karras_sigmas": True},
    ),
    "unipc": SamplerSpec("UniPCMultistepScheduler", "predictor and corrector; best at few steps"),
    "ddim": SamplerSpec("DDIMScheduler", "first order"),
    "ddpm": SamplerSpec("DDPMScheduler", "fresh noise at each step; stock Kandinsky's sampler"),
    "lcm": SamplerSpec("LCMScheduler", "for models and LoRAs distilled by latent consistency"),
    "flash": SamplerSpec("LCMScheduler", "for kandinsky3-flash only"),
}
