"""Sampler aliases used by AUTOMATIC1111's web UI, ComfyUI and InvokeAI."""

from typing import Annotated

from pydantic import AfterValidator

from kgen.core.types import normalize_name

# The web UI's "Sampler" and "Schedule type". Before 1.9 it wrote the two as one name.
WEBUI_SAMPLERS = {
    "euler": ("Euler", None),
    "euler-a": ("Euler a", None),
    "dpmpp-2m": ("DPM++ 2M", "Uniform"),
    "dpmpp-2m-karras": ("DPM++ 2M", "Karras"),
    "dpmpp-2m-sde": ("DPM++ 2M SDE", "Karras"),
    "unipc": ("UniPC", None),
    "ddim": ("DDIM", None),
    "ddpm": ("DDPM", None),
    "lcm": ("LCM", None),
    "flash": ("LCM", None),
}


def _get_lookup_key(name: str) -> str:
    """Normalize a sampler name, such as ComfyUI's `uni_pc` or InvokeAI's `k_euler`."""
    normalized_name = (
        normalize_name(name).removeprefix("k-").replace("++", "pp").replace("ancestral", "a")
    )
    return normalized_name.replace("-", "")


# Reversed, so that the first sampler with a given alias takes precedence.
_SAMPLERS_BY_LOOKUP_KEY = {
    _get_lookup_key(spelling): sampler
    for sampler, (name, schedule) in reversed(WEBUI_SAMPLERS.items())
    for spelling in (name, f"{name} {schedule or ''}")
}


def resolve_sampler_alias(raw_name: str) -> str:
    """Return kgen's name for a sampler alias.

    kgen's names and unknown names are returned unchanged; planning rejects the unknown ones.
    """
    return (
        raw_name
        if normalize_name(raw_name) in WEBUI_SAMPLERS
        else _SAMPLERS_BY_LOOKUP_KEY.get(_get_lookup_key(raw_name), raw_name)
    )


SamplerName = Annotated[str, AfterValidator(resolve_sampler_alias)]
