"""The animation loop: move the camera, warp the previous keyframe, and denoise it again."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from kgen.animate.blending import blend_noise, blend_warped_keyframes
from kgen.animate.camera import DEFAULT_PIVOT_DISTANCE, CameraTransform, compute_camera_transform
from kgen.animate.closure import CLOSURE_BLEND_END, Closure
from kgen.animate.disparity import (
    MIN_DISPARITY,
    DepthEstimator,
    estimate_subject_distance,
    smooth_disparity,
)
from kgen.animate.reverse_path import ClosureTarget, iter_reverse_intervals, restore_detail
from kgen.animate.timeline import FrameParameters, Timeline
from kgen.core.types import PromptPair
from kgen.generate.image_ops import get_tensor_size
from kgen.generate.image_pipeline import ImagePipeline
from kgen.recipes.cameras import compute_focal_length
from kgen.recipes.curves import smoothstep
from kgen.video.band_limited_noise import BandLimitedNoiseWarper
from kgen.video.color_matching import compute_color_statistics, match_color_statistics
from kgen.video.frame_denoiser import FrameDenoiser
from kgen.video.frame_noise import FrameNoisePrefetcher, create_frame_generator
from kgen.video.stages import StageRunner
from kgen.video.warp import WarpField, compute_warp_field

# Time constant with which the warped noise is replaced by fresh noise.
NOISE_RENEWAL_SECONDS = 1.5
TRANSITION_NOISE_RENEWAL_SECONDS = 0.5
# Interval between depth estimates. Between them the disparity is warped with the camera.
DEPTH_INTERVAL_SECONDS = 0.125
COLOR_MATCH_RATE = 12  # Color matching iterations per second, each of weight `colour_hold`.

# Returns the pixels and disparity of a source frame: a shot's first frame or an end image.
type SourceFrameFactory = Callable[[FrameParameters], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class KeyframeState:
    """A denoised frame and the state required for the next frame. It is restored on resume."""

    index: int
    pixels: Tensor
    disparity: Tensor
    noise: Tensor
    color_statistics: Tensor  # The target statistics of its scene.

    def to_bytes(self) -> bytes:
        """Serialize as safetensors. The keys are part of the resume format."""
        tensors = {
            "picture": self.pixels,
            "nearness": self.disparity,
            "noise_field": self.noise,
            "palette": self.color_statistics,
        }
        return save({name: value.contiguous() for name, value in tensors.items()})

    @classmethod
    def from_bytes(
        cls, index: int, state: bytes, device: torch.device, noise_warper: BandLimitedNoiseWarper
    ) -> Self:
        tensors = load(state)
        if "noise" in tensors:  # Formats 1 and 2
            tensors["noise_field"] = noise_warper.convert_pooled_field(tensors.pop("noise"))
        tensors = {name: value.to(device) for name, value in tensors.items()}
        # Format 1 has no detail row, so it is computed from the frame.
        stored_statistics = tensors["palette"]
        color_statistics = torch.cat(
            [
                stored_statistics,
                compute_color_statistics(tensors["picture"])[len(stored_statistics) :],
            ]
        )
        return cls(
            index=index,
            pixels=tensors["picture"],
            disparity=tensors["nearness"],
            noise=tensors["noise_field"],
            color_statistics=color_statistics,
        )


def accumulate_transforms(
    frames: list[FrameParameters], fps: float, disparity: Tensor
) -> list[CameraTransform]:
    """Return the camera transform from the frame before `frames` to each of them."""
    pivot_distance = (
        estimate_subject_distance(disparity)
        if any(parameters.velocity.orbit for parameters in frames)
        else DEFAULT_PIVOT_DISTANCE
    )
    transforms: list[CameraTransform] = [np.eye(4)]
    for frame in frames:
        distance = (transforms[-1] @ [0, 0, pivot_distance, 1])[2]
        transforms.append(
            compute_camera_transform(frame.velocity, 1 / fps, distance) @ transforms[-1]
        )
    return transforms[1:]


@dataclass(frozen=True)
class AnimationRenderer:
    timeline: Timeline
    pipeline: ImagePipeline
    estimate_depth: DepthEstimator
    create_source_frame: SourceFrameFactory
    color_match_weight: float
    # Both are by frame index. The latest source keyframe is kept, since a closure needs it first.
    _source_keyframes: dict[int, KeyframeState] = field(default_factory=dict)
    _closure_targets: dict[int, ClosureTarget] = field(default_factory=dict)
    _noise_prefetcher: FrameNoisePrefetcher = field(default_factory=FrameNoisePrefetcher)

    @property
    def noise_warper(self) -> BandLimitedNoiseWarper:
        channels, vae_scale_factor, _ = self.pipeline.model.latent_space
        return BandLimitedNoiseWarper(channels, vae_scale_factor)

    def start_shot(self, index: int) -> KeyframeState:
        """Create the state of the shot's first frame, which has this `index`."""
        return self._get_source_keyframe(self.timeline[index])

    def _get_source_keyframe(self, frame: FrameParameters) -> KeyframeState:
        if frame.index not in self._source_keyframes:
            self._source_keyframes.clear()
            self._source_keyframes[frame.index] = self._create_source_keyframe(frame)
        return self._source_keyframes[frame.index]

    def _create_source_keyframe(self, frame: FrameParameters) -> KeyframeState:
        pixels, disparity = self.create_source_frame(frame)
        warped_noise = self._build_frame_denoiser(frame, pixels, disparity).fit_initial_noise(
            pixels, frame.seed
        )
        # Measure detail after a VAE round trip, since a photograph has more than the model can
        # preserve.
        reconstruction = self.pipeline.model.decode_latents(
            self.pipeline.model.encode_pixels(pixels)
        )
        color_statistics = torch.cat(
            [compute_color_statistics(pixels)[:2], compute_color_statistics(reconstruction)[2:]]
        )
        return KeyframeState(frame.index, pixels, disparity, warped_noise, color_statistics)

    def render_frames_after(
        self, keyframe: KeyframeState
    ) -> Iterator[tuple[Tensor, KeyframeState | None]]:
        """Yield the remaining frames of the shot as 1×3×H×W pixels, with the state of each
        keyframe.
        """
        frames: list[FrameParameters] = []
        shot, fps = self.timeline.get_shot(keyframe.index), self.timeline.fps
        scene_statistics = {self.timeline[keyframe.index].prompts: keyframe.color_statistics}
        for frame in map(self.timeline.__getitem__, range(keyframe.index + 1, shot.stop)):
            frames.append(frame)
            if not frame.is_keyframe:
                continue
            # A closure takes the next scene's statistics from its targets.
            next_prompts = frame.prompts if frame.closure_progress else frame.next_prompts
            scene_statistics = {
                prompts: scene_statistics[prompts]
                if prompts in scene_statistics
                else self._compute_scene_statistics(prompts, keyframe, shot)
                for prompts in dict.fromkeys([frame.prompts, next_prompts])
            }
            transforms = accumulate_transforms(frames, fps, keyframe.disparity)
            warp = self._compute_warp(keyframe.disparity, transforms[-1])
            closure = self.timeline.get_closure(frame.index)
            if closure and closure.target_index == frame.index:
                next_keyframe = self._get_source_keyframe(self.timeline.get_closure_target(closure))
                scene_statistics = {frame.prompts: next_keyframe.color_statistics}
            else:
                next_keyframe = self._render_keyframe(
                    keyframe,
                    frame,
                    warp,
                    seconds=len(frames) / fps,
                    scene_statistics=scene_statistics,
                )
            for count in range(1, len(frames)):
                _, pixels = self._interpolate_keyframes(
                    keyframe, next_keyframe, warp, transforms=transforms, count=count
                )
                yield pixels, None
            yield next_keyframe.pixels, next_keyframe
            keyframe, frames = next_keyframe, []

    def _compute_warp(self, disparity: Tensor, transform: CameraTransform) -> WarpField:
        focal = compute_focal_length(get_tensor_size(disparity), self.timeline.fov_degrees)
        run_stage = StageRunner(self.pipeline.model.model_manager.run_captured)
        return compute_warp_field(disparity, transform, focal=focal, run_stage=run_stage)

    def _interpolate_keyframes(
        self,
        keyframe: KeyframeState,
        next_keyframe: KeyframeState,
        warp: WarpField,
        *,
        transforms: list[CameraTransform],
        count: int,
    ) -> tuple[WarpField, Tensor]:
        """Return the warp from `keyframe` to the frame `count` after it, and that frame's pixels.

        `transforms` lead to each frame up to `next_keyframe`, and `warp` is that of the last.
        """
        transform = transforms[count - 1]
        previous_warp = self._compute_warp(keyframe.disparity, transform)
        next_warp = self._compute_warp(warp.disparity, transform @ np.linalg.inv(transforms[-1]))
        return previous_warp, blend_warped_keyframes(
            previous_pixels=keyframe.pixels,
            previous_warp=previous_warp,
            next_pixels=next_keyframe.pixels,
            next_warp=next_warp,
            weight=count / len(transforms),
        )

    def _compute_scene_statistics(
        self, prompts: PromptPair, keyframe: KeyframeState, shot: range
    ) -> Tensor:
        """Return the color statistics of a txt2img sample of the scene's prompt."""
        if not self.color_match_weight:
            return keyframe.color_statistics
        first_frame = self.timeline[shot.start]
        pipeline = replace(
            self.pipeline,
            prompts=prompts,
            steps=first_frame.steps,
            guidance_scale=first_frame.guidance_scale,
        )
        return compute_color_statistics(
            pipeline.generate_image(
                get_tensor_size(keyframe.pixels), create_frame_generator(first_frame.seed, 0)
            )
        )

    def _build_frame_denoiser(
        self, frame: FrameParameters, pixels: Tensor, disparity: Tensor
    ) -> FrameDenoiser:
        pipeline = self.pipeline.with_frame_controls(pixels, disparity)
        pipeline = replace(
            pipeline, prompts=frame.prompts, steps=frame.steps, guidance_scale=frame.guidance_scale
        )
        transition = (frame.next_prompts, frame.prompt_blend) if frame.prompt_blend else None
        return FrameDenoiser(pipeline, frame.effective_strength, transition)

    def _render_keyframe(
        self,
        keyframe: KeyframeState,
        frame: FrameParameters,
        warp: WarpField,
        seconds: float,
        scene_statistics: dict[PromptPair, Tensor],
    ) -> KeyframeState:
        rate = (
            1 / NOISE_RENEWAL_SECONDS + frame.transition_weight / TRANSITION_NOISE_RENEWAL_SECONDS
        )
        fresh_noise, generator = self._noise_prefetcher.get_noise(
            self.noise_warper,
            get_tensor_size(keyframe.pixels),
            seed=frame.seed,
            index=frame.index_in_shot,
        )
        warped_noise = self.noise_warper.warp_field(
            keyframe.noise,
            warp,
            fresh_noise,
            renewal_fraction=-math.expm1(-rate * seconds),
            frame_index=frame.index_in_shot,
        )
        pixels = warp.resample_catmull_rom(keyframe.pixels).clamp_(-1, 1)

        if frame.closure_progress:
            target = ClosureTarget(
                *(tensor.to(pixels) for tensor in self._get_closure_target(frame.index))
            )
            previous_progress, progress = (
                smoothstep(parameters.closure_progress / CLOSURE_BLEND_END)
                for parameters in (self.timeline[keyframe.index], frame)
            )
            weight = (
                (progress - previous_progress) / (1 - previous_progress)
                if previous_progress < 1
                else 1
            )
            pixels = torch.lerp(pixels, target.pixels, weight)
            warped_noise = blend_noise(
                warped_noise, target.latent_noise, weight, noise_warper=self.noise_warper
            )
            color_statistics = torch.lerp(
                scene_statistics[frame.prompts], compute_color_statistics(target.pixels), progress
            )
        else:
            color_statistics = torch.lerp(
                scene_statistics[frame.prompts],
                scene_statistics[frame.next_prompts],
                frame.prompt_blend,
            )
        if frame.effective_strength:
            frame_denoiser = self._build_frame_denoiser(frame, pixels, warp.disparity)
            pixels, warped_noise = frame_denoiser(
                pixels,
                warped_noise,
                warp.compute_denoise_weight(),
                seconds=seconds,
                generator=generator,
            )
        if frame.closure_progress > CLOSURE_BLEND_END:
            target_weight = smoothstep(
                (frame.closure_progress - CLOSURE_BLEND_END) / (1 - CLOSURE_BLEND_END)
            )
            pixels = torch.lerp(pixels, target.pixels, target_weight)
        if frame.effective_strength:
            pixels = match_color_statistics(
                pixels,
                color_statistics,
                1 - (1 - self.color_match_weight) ** (COLOR_MATCH_RATE * seconds),
                run_stage=warp.run_stage,
            )
        disparity = warp.disparity.clamp(MIN_DISPARITY, 1)
        warped_first_image = self.pipeline.model.checkpoint.exact
        depth_interval = (
            1 if warped_first_image else max(int(DEPTH_INTERVAL_SECONDS * self.timeline.fps), 1)
        )
        if frame.index_in_shot % depth_interval < round(seconds * self.timeline.fps):
            elapsed_seconds = max(seconds, depth_interval / self.timeline.fps)
            disparity = smooth_disparity(
                disparity, self.estimate_depth(pixels), elapsed_seconds, run_stage=warp.run_stage
            )
        return KeyframeState(
            frame.index, pixels, disparity, warped_noise, scene_statistics[frame.prompts]
        )

    def _get_closure_target(self, index: int) -> ClosureTarget:
        """Return the frame that keyframe `index` blends toward. Only one closure's are kept."""
        if index not in self._closure_targets:
            closure = self.timeline.get_closure(index)
            assert closure
            self._closure_targets.clear()
            self._closure_targets.update(self._render_closure_targets(closure))
        return self._closure_targets[index]

    def _render_closure_targets(self, closure: Closure) -> Iterator[tuple[int, ClosureTarget]]:
        """Yield the target of each keyframe of `closure`, rendered in reverse from its image."""
        timeline, source_frame = self.timeline, self.timeline.get_closure_target(closure)
        keyframe = self._get_source_keyframe(source_frame)
        warped_source = keyframe.pixels  # This copy is warped but never denoised.
        source_detail = compute_color_statistics(warped_source)[2:]
        for interval in iter_reverse_intervals(timeline, closure):
            reversed_frames = [reversed_frame for _, reversed_frame in interval]
            transforms = accumulate_transforms(reversed_frames, timeline.fps, keyframe.disparity)
            warp = self._compute_warp(keyframe.disparity, transforms[-1])
            next_keyframe = self._render_keyframe(
                keyframe,
                reversed_frames[-1],
                warp,
                seconds=len(interval) / timeline.fps,
                scene_statistics=dict.fromkeys(
                    [source_frame.prompts, source_frame.next_prompts], keyframe.color_statistics
                ),
            )
            for count, (frame, _) in enumerate(interval, 1):
                if not frame.is_keyframe:
                    continue
                frame_warp, pixels, noise = warp, next_keyframe.pixels, next_keyframe.noise
                if count < len(interval):
                    frame_warp, pixels = self._interpolate_keyframes(
                        keyframe, next_keyframe, warp, transforms=transforms, count=count
                    )
                    noise = self.noise_warper.warp_field(
                        keyframe.noise, frame_warp, noise, frame_index=count
                    )
                source_pixels = torch.lerp(
                    frame_warp.resample_catmull_rom(warped_source),
                    pixels,
                    frame_warp.disocclusion_mask,
                )
                source_weight = timeline.get_source_weight(closure, frame.index)
                pixels = torch.lerp(pixels, source_pixels, source_weight)
                if closure.kind != "loop":
                    pixels = restore_detail(pixels, source_detail)
                latent_noise = self.noise_warper.downsample_field(noise)
                yield frame.index, ClosureTarget(pixels.half().cpu(), latent_noise.cpu())
            keyframe, warped_source = next_keyframe, source_pixels
