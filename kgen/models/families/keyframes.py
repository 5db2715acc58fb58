"""Keyframe generation followed by two rounds of interpolation, as in Kandinsky 3's report.

Arkhipkin et al. 2023, "FusionFrames". Every stage's latents have shape (T, C, H, W), with frames
along the batch axis.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kgen.core.denoising import DenoiseFn
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.families.video import Shot, Stage, VideoFamily
from kgen.models.loader import ModelManager
from kgen.models.text_encoders.prompt_cache import PromptEmbeds

FRAMES_PER_GAP = 3  # Frames that one round generates between two keyframes.
INTERPOLATION_ROUNDS = 2


def interleave_frames(keyframe_latents: Tensor, interpolated_latents: Tensor) -> Tensor:
    """Insert three interpolated frames between consecutive `keyframe_latents` (T, C, H, W).

    `interpolated_latents` holds each gap's frames in order, along the batch or the channel axis.
    """
    gap_latents = interpolated_latents.reshape(
        len(keyframe_latents) - 1, FRAMES_PER_GAP, *keyframe_latents.shape[1:]
    )
    return torch.cat(
        [
            torch.cat([keyframe_latents[:-1, None], gap_latents], 1).flatten(0, 1),
            keyframe_latents[-1:],
        ]
    )


def count_gaps(shot: Shot, round_index: int) -> int:
    """Return how many keyframe gaps this round must interpolate to cover the shot's frames."""
    if shot.last_frame is not None:  # All keyframes are needed to reach it.
        return (FRAMES_PER_GAP + 1) ** (round_index + 1)
    return max(
        1,
        math.ceil(
            (shot.frame_count - 1) / (FRAMES_PER_GAP + 1) ** (INTERPOLATION_ROUNDS - round_index)
        ),
    )


class KeyframeFamily(VideoFamily):
    def __init__(self, checkpoint: Checkpoint, model_manager: ModelManager) -> None:
        # `fast` caches features from earlier steps, which a resumed job could not restore.
        super().__init__(replace(checkpoint, fast=False), model_manager)

    @abstractmethod
    def _create_keyframe_stage(
        self, shot: Shot, previous_result: Tensor | None, generator: torch.Generator
    ) -> Stage:
        """Return the stage that generates all keyframes."""

    @abstractmethod
    def _create_interpolation_stage(
        self, shot: Shot, keyframe_latents: Tensor, round_index: int, generator: torch.Generator
    ) -> Stage:
        """Return the stage that generates the frames between `keyframe_latents`."""

    def get_stage_steps(self, shot: Shot) -> list[int]:
        return [shot.steps] * (1 + INTERPOLATION_ROUNDS)

    def prepare_stage(
        self,
        shot: Shot,
        stage_index: int,
        previous_result: Tensor | None,
        generator: torch.Generator,
    ) -> Stage:
        if stage_index == 0:
            return self._create_keyframe_stage(shot, previous_result, generator)
        assert previous_result is not None
        keyframe_latents = previous_result[: count_gaps(shot, stage_index - 1) + 1]
        stage = self._create_interpolation_stage(
            shot, keyframe_latents, round_index=stage_index - 1, generator=generator
        )
        return stage._replace(
            postprocess=lambda interpolated_latents: interleave_frames(
                keyframe_latents, interpolated_latents
            )
        )

    def decode_frames(self, shot: Shot, result: Tensor) -> Iterator[Tensor]:
        for frame_index, latents in enumerate(result.split(1)):
            yield (
                self.decode_latents(latents)
                if frame_index > 0 or shot.first_frame is None
                else shot.first_frame
            )

    def _build_cfg_denoiser(
        self, shot: Shot, build_predictor: Callable[[PromptEmbeds], DenoiseFn]
    ) -> DenoiseFn:
        """Return a CFG denoiser that runs two forward passes, since the batch axis is time."""
        positive_embeds = self._get_positive_embeds(shot.prompts)
        predict_cond = build_predictor(positive_embeds)
        if shot.guidance_scale <= 1:
            return lambda latents, t: predict_cond(latents, t).float()
        predict_uncond = build_predictor(self._get_negative_embeds(shot.prompts, positive_embeds))
        return lambda x, t: torch.lerp(
            predict_uncond(x, t).float(), predict_cond(x, t).float(), shot.guidance_scale
        )
