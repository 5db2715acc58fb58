"""`mini-video`: `mini` generates the first frame, and two motion adapters generate the rest."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from kgen.core.denoising import DenoiseFn
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.components import ComponentSpec
from kgen.models.families.base import Conditioning
from kgen.models.families.end_frame import decode_to_last_frame, get_orbit_flow
from kgen.models.families.keyframes import INTERPOLATION_ROUNDS, KeyframeFamily
from kgen.models.families.mini_motion import (
    MOTION_CODE_DIM,
    VERTICAL_CODE_INDICES,
    MiniInterpolator,
    MiniKeyframes,
    MotionConditioning,
    ReferenceFrames,
)
from kgen.models.families.sdxl import SDXL
from kgen.models.families.video import Shot, Stage
from kgen.models.loader import ModelManager
from kgen.models.schedulers import SchedulerAdapter
from kgen.models.text_encoders.prompt_cache import PromptEmbeds
from kgen.recipes.strength import count_denoising_steps

# At a higher strength, the details would be inconsistent between keyframes.
KEYFRAME_STRENGTH = 0.3
# Keyframes between two given frames must stay close to both.
INTERPOLATED_KEYFRAME_STRENGTH = 0.1


def _get_keyframe_strength(shot: Shot) -> float:
    return KEYFRAME_STRENGTH if shot.last_frame is None else INTERPOLATED_KEYFRAME_STRENGTH


def _sample_motion_code(generator: torch.Generator) -> Tensor:
    """Sample a motion code whose vertical entries vary per shot. The rest is fixed per video."""
    video_generator = torch.Generator().manual_seed(generator.initial_seed())
    code = torch.rand(1, MOTION_CODE_DIM, generator=video_generator)
    code[:, VERTICAL_CODE_INDICES] = torch.rand(MOTION_CODE_DIM, generator=generator)[
        VERTICAL_CODE_INDICES
    ]
    code = 2 * code - 1
    # The square root avoids values near zero, which would give an almost static video.
    return code.sign() * code.abs().sqrt()


class MiniVideo(KeyframeFamily, SDXL):
    def __init__(self, checkpoint: Checkpoint, model_manager: ModelManager) -> None:
        super().__init__(checkpoint, model_manager)
        self.keyframes = self._create_component("keyframes", "exact", lambda: MiniKeyframes)
        self.interpolator = self._create_component(
            "interpolator", "exact", lambda: MiniInterpolator
        )

    def get_stage_steps(self, shot: Shot) -> list[int]:
        first_frame_steps = [shot.steps] if shot.first_frame is None else []
        return [
            *first_frame_steps,
            count_denoising_steps(shot.steps, _get_keyframe_strength(shot)),
            *[1] * INTERPOLATION_ROUNDS,
        ]

    def prepare_stage(
        self,
        shot: Shot,
        stage_index: int,
        previous_result: Tensor | None,
        generator: torch.Generator,
    ) -> Stage:
        if shot.first_frame is not None:
            return super().prepare_stage(shot, stage_index, previous_result, generator)
        if stage_index:
            return super().prepare_stage(shot, stage_index - 1, previous_result, generator)
        shape = self.latent_space.get_shape(shot.size)
        scheduler = self.create_scheduler(shot.sampler, shot.steps, 1, shape)
        denoiser = self.build_denoiser([shot.prompts], shot.guidance_scale, Conditioning(shot.size))
        return Stage(
            denoiser, scheduler, scheduler.scale_initial_noise(self.sample_noise(shape, generator))
        )

    def _build_motion_predictor(
        self,
        component: ComponentSpec,
        shot: Shot,
        scheduler: SchedulerAdapter,
        motion_conditionings: list[MotionConditioning],
    ) -> Callable[[PromptEmbeds], DenoiseFn]:
        """Return a factory of denoisers that run the U-Net and `component` on each segment."""
        conditioning = Conditioning(shot.size)
        frame_count = motion_conditionings[0].frame_count
        alphas_cumprod = (1 / (1 + scheduler.get_sigmas() ** 2)).to(self.model_manager.device)
        alpha_by_timestep = dict(zip(scheduler.timesteps.tolist(), alphas_cumprod, strict=True))

        def bind_prompt_embeds(embeds: PromptEmbeds) -> DenoiseFn:
            text_conditioning = (
                embeds["context"].expand(frame_count, -1, -1),
                self._get_added_cond_kwargs([embeds] * frame_count, conditioning),
            )

            def predict_velocity(latents: Tensor, timestep: Tensor) -> Tensor:
                motion_adapter = self.model_manager.get_module(component)
                unet = self._get_denoiser_module(conditioning, frame_count)
                noise_level = (
                    timestep.to(latents.device, non_blocking=self._is_on_cuda),
                    alpha_by_timestep[timestep.item()],
                )
                segments = zip(latents.split(frame_count), motion_conditionings, strict=True)
                return torch.cat(
                    [
                        motion_adapter(
                            unet, x, *noise_level, motion_conditioning, *text_conditioning
                        )
                        for x, motion_conditioning in segments
                    ]
                )

            return predict_velocity

        return bind_prompt_embeds

    def _iter_reference_frames(self, shot: Shot, latents: Tensor) -> Iterator[ReferenceFrames]:
        return map(ReferenceFrames, super().decode_frames(shot, latents), latents.split(1))

    def decode_frames(self, shot: Shot, result: Tensor) -> Iterator[Tensor]:
        if shot.last_frame is None:
            return super().decode_frames(shot, result)
        return decode_to_last_frame(shot, result, self.decode_latents)

    def _draft_keyframes(
        self, first_frame: ReferenceFrames, generator: torch.Generator
    ) -> MotionConditioning:
        motion_adapter = self.model_manager.get_module(self.keyframes)
        flow_and_disparity = motion_adapter.predict_flow(
            first_frame.latents, _sample_motion_code(generator).to(first_frame.latents.device)
        )
        return motion_adapter.build_conditioning(
            first_frame, *flow_and_disparity, self.encode_pixels
        )

    def _draft_keyframes_between(
        self, first_frame: ReferenceFrames, last_frame: ReferenceFrames, generator: torch.Generator
    ) -> MotionConditioning:
        """Interpolate between the two frames, and add a camera move that returns to its start."""
        interpolator = self.model_manager.get_module(self.interpolator)
        draft, _ = interpolator.build_conditioning(first_frame, last_frame, self.encode_pixels)
        latents = draft.draft_latents
        pixels = torch.cat([self.decode_latents(keyframe) for keyframe in latents.split(1)])
        motion_adapter = self.model_manager.get_module(self.keyframes)
        motion_codes = 2 * torch.rand(2, 1, MOTION_CODE_DIM, generator=generator) - 1
        (first_flow, disparity), (second_flow, _) = (
            motion_adapter.predict_flow(latents[1:2], code.sign().to(latents.device))
            for code in motion_codes
        )
        flow = get_orbit_flow(
            first_flow[:1], second_flow[:1], first_frame.pixels, last_frame.pixels
        )
        return motion_adapter.build_conditioning(
            ReferenceFrames(pixels, latents), flow, disparity, self.encode_pixels
        )

    def _create_keyframe_stage(
        self, shot: Shot, previous_result: Tensor | None, generator: torch.Generator
    ) -> Stage:
        first_latents = (
            previous_result if shot.first_frame is None else self.encode_pixels(shot.first_frame)
        )
        assert first_latents is not None
        first_frame = next(self._iter_reference_frames(shot, first_latents))
        if shot.last_frame is None:
            last_latents = first_latents[:0]
            motion_conditioning = self._draft_keyframes(first_frame, generator)
        else:
            last_latents = self.encode_pixels(shot.last_frame)
            motion_conditioning = self._draft_keyframes_between(
                first_frame, ReferenceFrames(shot.last_frame, last_latents), generator
            )
        scheduler = self.create_scheduler(
            shot.sampler,
            shot.steps,
            _get_keyframe_strength(shot),
            motion_conditioning.draft_latents.shape,
        )
        return Stage(
            self._build_cfg_denoiser(
                shot,
                self._build_motion_predictor(
                    self.keyframes, shot, scheduler, [motion_conditioning]
                ),
            ),
            scheduler,
            scheduler.add_noise(
                motion_conditioning.draft_latents,
                self.sample_noise(motion_conditioning.draft_latents.shape, generator),
                0,
            ),
            lambda keyframes: torch.cat([first_latents, keyframes, last_latents]),
        )

    def _create_interpolation_stage(
        self, shot: Shot, keyframe_latents: Tensor, round_index: int, generator: torch.Generator
    ) -> Stage:
        """Denoise the draft in one step, as in training. Added noise would remain as flicker."""
        motion_adapter = self.model_manager.get_module(self.interpolator)
        frame_pairs = pairwise(self._iter_reference_frames(shot, keyframe_latents))
        motion_conditionings = [
            motion_adapter.build_conditioning(*frame_pair, self.encode_pixels)[0]
            for frame_pair in frame_pairs
        ]
        draft_latents = torch.cat(
            [motion_conditioning.draft_latents for motion_conditioning in motion_conditionings]
        )
        # This scheduler's only timestep is INTERPOLATION_TIMESTEP.
        scheduler = self.create_scheduler("ddim", 1, 1, draft_latents.shape)
        zero_embeds = {
            name: 0 * tensor for name, tensor in self._get_positive_embeds(shot.prompts).items()
        }
        return Stage(
            self._build_motion_predictor(self.interpolator, shot, scheduler, motion_conditionings)(
                zero_embeds
            ),
            scheduler,
            scheduler.add_noise(draft_latents, torch.zeros_like(draft_latents), 0),
        )
