"""The parameters of each frame of an animation, computed from its index. Does not import torch.

Frame 0 is the first image. A frame's velocity is the camera's between the previous frame and it. A
*shot* is the scenes from one cut or anchor to the next, and depends on no earlier frame.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kgen.animate.cadence import select_cadence
from kgen.animate.closure import CLOSURE_BLEND_END, CLOSURE_STRENGTH, Closure, plan_closure
from kgen.core.types import PromptPair, Size
from kgen.errors import InputError, error_location
from kgen.recipes.animation import AnimationJob, Scene
from kgen.recipes.cameras import DEFAULT_FOV_DEGREES, Velocity, compute_focal_length
from kgen.recipes.curves import EASING_CURVES, smoothstep
from kgen.recipes.fields import MAX_GUIDANCE_SCALE

# Minimum duration of a prompt transition, which extends into the next scene if necessary.
MIN_PROMPT_TRANSITION_SECONDS = 0.6
LOOP_CROSSFADE_SECONDS = 0.4  # Duration of the cross-fade to the first image at the end of a loop.
# For this long, the reverse path from an anchor or an end image shows that image itself. Denoising
# moves objects, so a later cross-fade to the image would show them twice.
WARPED_SOURCE_SECONDS = 1
MAX_SPEEDS = Velocity(x=50, y=50, z=50, yaw=3600, pitch=3600, roll=3600, orbit=3600)


@dataclass(frozen=True)
class FrameParameters:
    index: int
    index_in_shot: int
    scene_index: int
    seed: int
    # Keyframes are denoised. Other frames are warped from the adjacent keyframes.
    is_keyframe: bool
    prompts: PromptPair
    next_prompts: PromptPair
    prompt_blend: float  # Weight of `next_prompts`, from 0 to 1.
    transition_weight: float  # 0 within a scene, rising to 1 during a prompt transition.
    strength: float
    # Peak strength of a prompt transition, high enough to change the composition.
    transition_strength: float
    guidance_scale: float
    steps: int
    velocity: Velocity
    closure_progress: float  # 0, rising to 1 over a closure.

    @property
    def effective_strength(self) -> float:
        """The denoising strength, including the increase for a transition or a closure."""
        raised_strength = self.strength + self.transition_weight * (
            self.transition_strength - self.strength
        )
        base_strength = max(raised_strength, self.strength) if self.strength else 0
        closure_weight = smoothstep(5 * self.closure_progress) * smoothstep(
            (1 - self.closure_progress) / 0.4
        )
        return base_strength + closure_weight * max(CLOSURE_STRENGTH - base_strength, 0)


def _check_range(name: str, value: float, t: float, minimum: float, maximum: float) -> None:
    if not minimum - 1e-9 <= value <= maximum + 1e-9:
        raise InputError(
            f"{name} is {value:g} at t = {t:g}; keep it within {minimum:g} to {maximum:g}"
        )


class ScheduleContext(NamedTuple):
    t: float  # Seconds since the start of the scene.
    scene_start: float  # Seconds since the start of the video.
    audio_features: Mapping[str, float]


def _evaluate_in_range(
    scene: Scene,
    key: str,
    context: ScheduleContext,
    minimum: float = -math.inf,
    maximum: float = math.inf,
) -> float:
    with error_location(key):
        _check_range(key, value := getattr(scene, key)(*context), context.t, minimum, maximum)
    return min(max(value, minimum), maximum)


def _evaluate_velocity(scene: Scene, context: ScheduleContext, easing: float) -> list[float]:
    speed = easing * _evaluate_in_range(scene, "speed", context)
    with error_location("camera"):
        velocity = [
            speed * sum(move[axis](*context) for move in scene.camera if axis in move)
            for axis in Velocity._fields
        ]
        for axis, value, maximum in zip(Velocity._fields, velocity, MAX_SPEEDS, strict=True):
            _check_range(axis, value, context.t, -maximum, maximum)
    return velocity


def _check_keyframe_times(job: AnimationJob) -> None:
    """Reject top-level keyframes that outlast a scene, since they restart in each scene."""
    for key in ("strength", "guidance") if len(job.scenes) > 1 else ():
        schedule = getattr(job, key)
        lengths = [
            job.get_scene_seconds(scene) for scene in job.scenes if getattr(scene, key) is None
        ]
        if schedule and lengths and (end := schedule.last_change_time) > min(lengths):
            with error_location(key):
                raise InputError(
                    f"these keyframes run to {end:g} s, but would start again in each scene, and "
                    f"one lasts {min(lengths):g} s; put them under each scene, or write them on "
                    f"the video's clock as `{key}: {schedule.format_as_global_keyframes()}`"
                )


@contextmanager
def _locate_errors_in_scene(scene_index: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        # A transition evaluates the next scene, whose errors already have a location.
        if error.location[:1] != ("scenes",):
            error.args = (f"scene {scene_index + 1}: {error}",)
            error.location = "scenes", scene_index, *error.location
        raise


def _iter_scene_seeds(job: AnimationJob, starts_shot: Sequence[bool]) -> Iterator[int]:
    """Yield each scene's seed: its own, a derived one for a new shot, or the previous one."""
    assert job.seed is not None
    seed = job.seed
    for scene_index, (scene, is_first) in enumerate(zip(job.scenes, starts_shot, strict=True)):
        if scene.seed is not None:
            seed = scene.seed
        elif is_first and scene_index:
            seed = int(np.random.SeedSequence([job.seed, scene_index, 1]).generate_state(1)[0] >> 1)
        yield seed


def get_scene_starts(job: AnimationJob) -> list[int]:
    """Return the index of each scene's first frame, followed by the total frame count."""
    ends = itertools.accumulate(map(job.get_scene_seconds, job.scenes))
    return [0, *(int(end * job.fps + 0.5) for end in ends)]


class Timeline:
    def __init__(
        self, job: AnimationJob, prompts: Sequence[PromptPair], audio_features: Mapping[str, bytes]
    ) -> None:
        """`prompts` has one entry per scene, and `audio_features` one float32 per frame."""
        self.fps, self.is_loop, self.prompts = job.fps, job.loop, prompts
        self._job, self.fov_degrees = job, job.fov or DEFAULT_FOV_DEGREES
        self._cadence = job.cadence or (None if job.fast else 1)
        self.scenes, self.scene_starts = job.resolve_scenes(), get_scene_starts(job)
        self._transition_strength = job.arrival
        self._audio_features = {
            name: np.frombuffer(values, np.float32) for name, values in audio_features.items()
        }
        _check_keyframe_times(job)
        self._closures: list[Closure | None] = []
        for scene_index, scene in enumerate(self.scenes):
            with _locate_errors_in_scene(scene_index):
                if not (frames := self.get_scene_frames(scene_index)):
                    with error_location(key := "beats" if scene.beats else "seconds"):
                        raise InputError(f"it is shorter than a frame; give it more {key}")
                self._closures.append(plan_closure(job, scene, scene_index, scene_frames=frames))
        self._starts_shot = [True, *(scene.starts_shot for scene in self.scenes[1:])]
        self._seeds = list(_iter_scene_seeds(job, self._starts_shot))
        shot_starts = [*itertools.compress(self.scene_starts, self._starts_shot), len(self)]
        self.shots = list(itertools.starmap(range, itertools.pairwise(shot_starts)))

    def __len__(self) -> int:
        return self.scene_starts[-1]

    def __iter__(self) -> Iterator[FrameParameters]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> FrameParameters:
        scene_index = bisect.bisect(self.scene_starts, index) - 1
        with _locate_errors_in_scene(scene_index):
            return self._compute_frame(index, scene_index)

    def get_shot(self, index: int) -> range:
        return self.shots[bisect.bisect(self.shots, index, key=lambda shot: shot.start) - 1]

    def get_audio_features(self, index: int) -> dict[str, float]:
        return {
            name: round(float(values[index]), 4) for name, values in self._audio_features.items()
        }

    def get_scene_frames(self, scene_index: int) -> range:
        return range(*self.scene_starts[scene_index : scene_index + 2])

    def get_closure(self, index: int) -> Closure | None:
        """Return the closure that contains frame `index`."""
        closure = self._closures[bisect.bisect(self.scene_starts, index) - 1]
        return closure if closure and index in closure.frames else None

    def get_closure_target(self, closure: Closure) -> FrameParameters:
        """Return the parameters with which the closure's image and reverse path are denoised."""
        return replace(self[closure.target_index], closure_progress=0)

    def get_source_weight(self, closure: Closure, index: int) -> float:
        """Return the weight of the closure's image, warped but not denoised, in a reverse frame."""
        remaining_seconds = (closure.frames[-1] - index) / self.fps
        if closure.kind != "loop":
            return smoothstep(2 - remaining_seconds / WARPED_SOURCE_SECONDS)
        # A loop needs it if the model cannot reproduce the image (an input image), or if one
        # denoised frame among warped ones would be a visible jump.
        if self._job.image or self.scenes[0].image or self._cadence != 1:
            return smoothstep(1 - remaining_seconds / LOOP_CROSSFADE_SECONDS)
        return 0

    def get_reverse_cadence(self, closure: Closure, velocity: Velocity) -> int:
        """Return the minimum number of frames between the denoised frames of a reverse path."""
        if closure.kind == "loop" or self._job.exact:
            return 1
        return self._select_cadence(velocity, strength_change=0, is_transitioning=False)

    def _select_cadence(
        self, velocity: Velocity, strength_change: float, is_transitioning: bool
    ) -> int:
        # A longer focal length magnifies the image motion of every axis except `z` and `roll`.
        unit_size = Size(1, 1)
        zoom = compute_focal_length(unit_size, self.fov_degrees) / compute_focal_length(unit_size)
        magnified_velocity = Velocity(*(zoom * speed for speed in velocity))._replace(
            z=velocity.z, roll=velocity.roll
        )
        return select_cadence(self.fps, magnified_velocity, strength_change, is_transitioning)

    def _has_continuous_successor(self, scene_index: int) -> bool:
        """Return whether another scene of the same shot follows this one."""
        return 0 <= scene_index < len(self.scenes) - 1 and not self._starts_shot[scene_index + 1]

    def _get_transition_seconds(self, scene_index: int) -> float:
        """Return the duration of the transition at the scene's end, which is half of it at most."""
        scene = self.scenes[scene_index]
        if scene.end_image:
            return 0
        return min(scene.transition or 0, self._job.get_scene_seconds(scene) / 2)

    def _get_deferred_transition_seconds(self, scene_index: int) -> float:
        """Return the duration of the transition at the scene's start, after an end image."""
        if not self._has_continuous_successor(scene_index - 1):
            return 0
        previous_scene, scene = self.scenes[scene_index - 1 : scene_index + 1]
        seconds = min(previous_scene.transition or 0, self._job.get_scene_seconds(scene) / 2)
        return seconds if previous_scene.end_image else 0

    def _get_schedule_context(
        self, index: int, scene_index: int, audio_features: Mapping[str, float]
    ) -> ScheduleContext:
        start = self.scene_starts[scene_index]
        scene_start = self._job.start_seconds + start / self.fps
        return ScheduleContext((index - start) / self.fps, scene_start, audio_features)

    def _get_transition_weight(self, index: int, scene_index: int) -> float:
        """Return the weight, from 0 to 1, of the prompt transition into scene `scene_index`."""
        prompt_changes = (
            self._has_continuous_successor(scene_index - 1)
            and self.prompts[scene_index] != self.prompts[scene_index - 1]
        )
        if not (prompt_changes and self._transition_strength):
            return 0
        seconds = self._get_transition_seconds(scene_index - 1)
        fraction = ((index + 1 - self.scene_starts[scene_index]) / self.fps + seconds) / max(
            seconds,
            self._get_deferred_transition_seconds(scene_index),
            MIN_PROMPT_TRANSITION_SECONDS,
        )
        return smoothstep(3 * fraction) * smoothstep(4 * (1.25 - fraction))

    def _compute_velocity(
        self, index: int, scene_index: int, audio_features: Mapping[str, float]
    ) -> list[float]:
        """Return the scene's own velocity, before it is blended with the next scene's."""
        scene, frames = self.scenes[scene_index], self.get_scene_frames(scene_index)
        easing = EASING_CURVES[scene.ease or "none"]((index - frames.start + 0.5) / len(frames))
        context = self._get_schedule_context(index, scene_index, audio_features)
        return _evaluate_velocity(scene, context, easing)

    def _compute_blended_velocity(
        self, index: int, scene_index: int, blend_weight: float
    ) -> Velocity:
        """Return the velocity, with `blend_weight` of its discontinuity at the scene's end added.

        Continuous motion is thus unchanged. Both sides use this frame's audio features, or a beat
        on the boundary would count as a discontinuity.
        """
        audio_features = self.get_audio_features(index)
        velocity = self._compute_velocity(index, scene_index, audio_features)
        if not blend_weight or self.scenes[scene_index].ease in ("out", "in-out"):
            return Velocity(*velocity)
        last_index = self.scene_starts[scene_index + 1] - 1
        last_velocity = self._compute_velocity(last_index, scene_index, audio_features)
        next_scene_index = (scene_index + 1) % len(self.scenes)
        with _locate_errors_in_scene(next_scene_index):
            first_velocity = self._compute_velocity(
                self.scene_starts[next_scene_index], next_scene_index, audio_features
            )
        speeds = zip(velocity, last_velocity, first_velocity, strict=True)
        return Velocity(*(speed + blend_weight * (first - last) for speed, last, first in speeds))

    def _compute_frame(self, index: int, scene_index: int) -> FrameParameters:
        scene, (start, end) = (
            self.scenes[scene_index],
            self.scene_starts[scene_index : scene_index + 2],
        )
        assert scene.steps
        shot, closure = self.get_shot(index), self.get_closure(index)
        context = self._get_schedule_context(index, scene_index, self.get_audio_features(index))
        next_scene_index = (scene_index + 1) % len(self.scenes)
        is_continued = self._has_continuous_successor(scene_index)
        prompt_blend = closure_progress = 0.0
        if closure:
            closure_progress = (index + 1 - closure.frames.start) / len(closure.frames)
            if is_continued or not scene.end_image:
                prompt_blend = smoothstep(closure_progress / CLOSURE_BLEND_END)
        elif is_continued and (seconds := self._get_transition_seconds(scene_index)):
            prompt_blend = smoothstep(1 - (end - index) / self.fps / seconds)
        velocity = self._compute_blended_velocity(index, scene_index, prompt_blend)

        prompts, next_prompts = self.prompts[scene_index], self.prompts[next_scene_index]
        if context.t < (seconds := self._get_deferred_transition_seconds(scene_index)):
            prompts, next_prompts = self.prompts[scene_index - 1], prompts
            prompt_blend = smoothstep((context.t + 1 / self.fps) / seconds)
        elif scene.end_image:
            next_prompts = prompts
        is_blending = prompt_blend > 0 and prompts != next_prompts
        transition_weight = max(
            self._get_transition_weight(index, scene_index),
            self._get_transition_weight(index, scene_index + 1),
        )
        strength, cadence = _evaluate_in_range(scene, "strength", context, 0, 1), self._cadence
        if not cadence:
            previous_index = max(index - 1, start)
            previous_context = self._get_schedule_context(
                previous_index, scene_index, self.get_audio_features(previous_index)
            )
            strength_change = strength - _evaluate_in_range(
                scene, "strength", previous_context, 0, 1
            )
            is_transitioning = bool(is_blending or transition_weight or closure)
            cadence = self._select_cadence(velocity, strength_change, is_transitioning)
        return FrameParameters(
            index=index,
            index_in_shot=index - shot.start,
            scene_index=scene_index,
            seed=self._seeds[scene_index],
            is_keyframe=(index - start) % cadence == 0
            or (index == end - 1 and (end == shot.stop or bool(closure))),
            prompts=prompts,
            next_prompts=next_prompts if is_blending else prompts,
            prompt_blend=prompt_blend if is_blending else 0,
            transition_weight=transition_weight,
            strength=strength,
            transition_strength=self._transition_strength,
            guidance_scale=_evaluate_in_range(scene, "guidance", context, 0, MAX_GUIDANCE_SCALE),
            steps=scene.steps,
            velocity=velocity,
            closure_progress=closure_progress,
        )

    def get_segment_boundaries(self) -> Iterator[int]:
        """Yield the frame counts at which cacheable segments end.

        These follow each scene's last keyframe, and its last keyframe before the transition. The
        transition depends on the next scene, so an edit to that scene invalidates frames from
        there.
        """
        for scene_index, (start, end) in enumerate(itertools.pairwise(self.scene_starts)):
            last_before_transition = (
                end - 1 - math.ceil(self._get_transition_seconds(scene_index) * self.fps)
            )
            closure = self._closures[scene_index]
            candidate_indices = [end - 1, closure.frames.start - 1] if closure else [end - 1]
            if not closure or closure.kind == "loop":
                candidate_indices.append(last_before_transition)
            keyframe_indices = {
                next(index for index in range(last, start - 1, -1) if self[index].is_keyframe)
                for last in candidate_indices
                if last >= start
            }
            if end == self.get_shot(start).stop:
                keyframe_indices.add(end - 1)
            yield from (key + 1 for key in sorted(keyframe_indices))
