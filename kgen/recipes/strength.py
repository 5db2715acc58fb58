"""Img2img strength: the fraction of the scheduler's steps that are run."""


def count_denoising_steps(steps: int, strength: float) -> int:
    """Return `steps * strength` rounded down as in diffusers, but at least 1 if `strength` > 0."""
    return max(int(steps * strength), 1 if strength > 0 else 0)
