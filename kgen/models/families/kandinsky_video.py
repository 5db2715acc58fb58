"""Kandinsky Video 1.0: two temporal UNets, with Kandinsky 3's text encoder and MoVQ."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from kgen.core.denoising import DenoiseFn
from kgen.core.types import PromptPair
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.families.base import Conditioning
from kgen.models.families.kandinsky3 import Kandinsky
from kgen.models.families.kandinsky3_original_format import OriginalUNetCheckpoint
from kgen.models.families.kandinsky_motion import (
    add_interpolation_layers,
    add_keyframe_layers,
    condition_on_frame_skip,
)
from kgen.models.families.keyframes import (
    FRAMES_PER_GAP,
    INTERPOLATION_ROUNDS,
    KeyframeFamily,
    count_gaps,
)
from kgen.models.families.video import Shot, Stage
from kgen.models.loader import ModelManager
from kgen.models.schedulers import DiffusionScheduler
from kgen.models.weights import LazyStateDict

KEYFRAME_COUNT = 15
ROUND_FRAME_SKIPS = 3, 1
# The interpolator's CFG scale. Its unconditional prediction uses zeros as keyframes.
KEYFRAME_GUIDANCE_SCALE = 1.25


def _create_cosine_stage(
    denoiser: DenoiseFn, shot: Shot, prediction_type: str, noise: Tensor
) -> Stage:
    """Return a stage whose cosine schedule has `shot.steps` timesteps, as in the original code."""
    config = {
        "num_train_timesteps": shot.steps,
        "beta_schedule": "squaredcos_cap_v2",
        "prediction_type": prediction_type,
        "thresholding": True,
        "dynamic_thresholding_ratio": 0.98,
        "sample_max_value": math.inf,
    }
    scheduler = DiffusionScheduler(config, shot.sampler, shot.steps)
    return Stage(lambda x, timestep: denoiser(x, timestep * 1000 // shot.steps), scheduler, noise)


class KandinskyVideo(KeyframeFamily, Kandinsky):
    def __init__(self, checkpoint: Checkpoint, model_manager: ModelManager) -> None:
        super().__init__(checkpoint, model_manager)
        paths = checkpoint.paths
        config = self.denoiser_config
        build_base_unet = self.denoiser_component.build_empty_module
        assert build_base_unet
        self._interpolator_checkpoint = interpolator_checkpoint = OriginalUNetCheckpoint(
            paths["interpolator"], paths["projection"]
        )
        self.denoiser_component = replace(
            self.denoiser_component,
            build_empty_module=lambda: add_keyframe_layers(build_base_unet()),
        )
        self.interpolator = replace(
            self.denoiser_component,
            path=paths["interpolator"],
            build_empty_module=lambda: add_interpolation_layers(
                interpolator_checkpoint.build_empty_module(config)
            ),
            load_converted_weights=lambda: LazyStateDict.from_tensors(
                interpolator_checkpoint.state_dict
            ),
        )

    def prepare_shot(self, shot: Shot, prefetch_prompts: list[PromptPair]) -> None:
        frame_bytes = self._estimate_activation_bytes(Conditioning(shot.size))
        self.model_manager.check_memory(self.denoiser_component, KEYFRAME_COUNT * frame_bytes)
        self.model_manager.check_memory(
            self.interpolator, count_gaps(shot, INTERPOLATION_ROUNDS - 1) * frame_bytes
        )
        super().prepare_shot(shot, prefetch_prompts)

    def _create_keyframe_stage(
        self, shot: Shot, previous_result: Tensor | None, generator: torch.Generator
    ) -> Stage:
        conditioning = Conditioning(shot.size)
        denoiser = self._build_cfg_denoiser(
            shot, lambda embeds: self._build_predictor([embeds] * KEYFRAME_COUNT, conditioning)
        )
        noise = self.sample_noise(
            (KEYFRAME_COUNT, *self.latent_space.get_shape(shot.size)[1:]), generator
        )
        return _create_cosine_stage(denoiser, shot, prediction_type="epsilon", noise=noise)

    def _create_interpolation_stage(
        self, shot: Shot, keyframe_latents: Tensor, round_index: int, generator: torch.Generator
    ) -> Stage:
        gap_count = len(keyframe_latents) - 1
        channels = self.latent_space.channels
        null_embeds = self._to_denoiser_dtype(self._interpolator_checkpoint.null_token).expand(
            gap_count, 1, -1
        )

        def predict_velocity(latents: Tensor, timestep: Tensor, boundary_latents: Tensor) -> Tensor:
            unet = self._get_denoiser_module(Conditioning(shot.size), gap_count, self.interpolator)
            batch = self._to_denoiser_dtype(
                torch.cat([boundary_latents[:-1], latents, boundary_latents[1:]], 1)
            )
            with condition_on_frame_skip(unet, ROUND_FRAME_SKIPS[round_index]):
                return unet(
                    batch, timestep, null_embeds, torch.ones_like(null_embeds[..., 0])
                ).sample.float()

        def denoise(x: Tensor, t: Tensor) -> Tensor:
            return torch.lerp(
                predict_velocity(x, t, 0 * keyframe_latents),
                predict_velocity(x, t, keyframe_latents),
                KEYFRAME_GUIDANCE_SCALE,
            )

        noise = self.sample_noise(
            (gap_count, FRAMES_PER_GAP * channels, *keyframe_latents.shape[2:]), generator
        )
        return _create_cosine_stage(denoise, shot, prediction_type="v_prediction", noise=noise)
