"""The base of the families that generate video.

A video is one or more shots. A shot is one or more stages, each a run of the sampling loop,
followed by lazy decoding of its frames.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kgen.core.denoising import DenoiseFn
from kgen.core.types import PromptPair, Size
from kgen.models.families.base import ModelFamily
from kgen.models.schedulers import SchedulerAdapter


@dataclass(frozen=True)
class Shot:
    """The settings of one generation by the model."""

    prompts: PromptPair
    size: Size  # A multiple of the model's `size_multiple`.
    # At most the model's native length. Frames generated beyond it are discarded.
    frame_count: int
    fps: float
    first_frame: Tensor | None  # Pixels that frame 0 must show.
    sampler: str
    steps: int
    guidance_scale: float
    tile_pixels: int  # Maximum number of pixels decoded at once.
    shift: float | None = None  # Overrides the scheduler config.
    # The second expert's CFG scale, if it differs.
    low_noise_guidance: float | None = None
    # Pixels that the last of the `frame_count` decoded frames must show.
    last_frame: Tensor | None = None


class Stage(NamedTuple):
    denoiser: DenoiseFn
    scheduler: SchedulerAdapter
    latents: Tensor  # At the scheduler's first noise level.
    # Turns the sampled latents into the stage's result.
    postprocess: Callable[[Tensor], Tensor] = lambda latents: latents


class AudioWaveform(NamedTuple):
    """Samples in [-1, 1], with the shape T for mono or T×C."""

    samples: Tensor
    sample_rate: int


class VideoFamily(ModelFamily):
    # The first forward pass of a resumed shot is not the first of its schedule.
    initial_timestep = 1000.0

    def prepare_shot(self, shot: Shot, prefetch_prompts: list[PromptPair]) -> None:
        """Like `precompute_prompt_embeds`, for the video's longest shot."""
        self.precompute_prompt_embeds([shot.prompts], shot.size, prefetch_prompts)

    def get_default_shift(self) -> float | None:
        """Return the timestep shift that overrides the scheduler config's, if any."""
        return None

    def fit_vae_precision(self, size: Size, tile_pixels: int) -> str | None:
        """Lower the VAE's precision if decoding would not fit in memory, and return a note."""
        return None

    def get_tile_pixels(self, size: Size) -> int:
        """Return the decoder's tile area. It affects the output, so resuming restores it."""
        return size.pixels

    def get_stage_steps(self, shot: Shot) -> list[int]:
        return [shot.steps]

    @abstractmethod
    def prepare_stage(
        self,
        shot: Shot,
        stage_index: int,
        previous_result: Tensor | None,
        generator: torch.Generator,
    ) -> Stage:
        """Set up a stage from the previous one's result. It must be deterministic, for resuming."""

    @abstractmethod
    def decode_frames(self, shot: Shot, result: Tensor) -> Iterator[Tensor]:
        """Lazily decode the last stage's `result` to 1×3×H×W frames in [-1, 1]."""

    def decode_audio(self, shot: Shot, result: Tensor) -> AudioWaveform | None:
        return None
