"""animate: move a 2.5D camera through a recipe's scenes. Its job is `AnimationJob`."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from kgen.animate.timeline import FrameParameters, Timeline
from kgen.recipes.animation import AnimationJob
from kgen.recipes.strength import count_denoising_steps
from kgen.tasks.animate_planning import build_timeline, get_scene_image, plan_animation
from kgen.tasks.animate_rendering import render_frames, render_parallax, render_preview
from kgen.tasks.base import (
    ExecutionPlan,
    LoadedModels,
    PlanOptions,
    Task,
    VideoSegment,
)
from kgen.tasks.events import EventCallback
from kgen.tasks.frame_stream import FrameStream


def _get_frame_cache_key(frame: FrameParameters, animation: AnimationJob) -> list[object]:
    """Return a frame's parameters as JSON values.

    Unfinished videos store a digest of this list, so its order is fixed, and a new entry must be
    omitted when it has its default value.
    """
    values = (
        frame.prompt_blend,
        frame.transition_weight,
        frame.strength,
        frame.guidance_scale,
        *frame.velocity,
    )
    rounded_values = [round(value, 8) + 0.0 for value in values]
    seed = [] if frame.seed == animation.seed else [frame.seed]
    return [
        frame.is_keyframe,
        frame.prompts,
        frame.next_prompts,
        frame.steps,
        rounded_values,
        *seed,
    ]


def _iter_frame_cache_keys(
    plan: ExecutionPlan[AnimationJob], timeline: Timeline
) -> Iterator[list[object]]:
    """Yield the key of each frame of the whole video."""

    def get_cache_key(frame: FrameParameters) -> list[object]:
        cache_key, image = _get_frame_cache_key(frame, plan.job), None
        if frame.index_in_shot == 0:
            image = plan.inputs["cuts"].get(frame.scene_index)
        elif frame.closure_progress == 1:
            image = plan.inputs["end_images"].get(frame.scene_index)
        if image:
            cache_key.append(hashlib.sha256(image.tobytes()).hexdigest())
        if frame.index > 0 and frame.index_in_shot == 0:
            cache_key.append("cut")
        return cache_key

    for frame in timeline:
        cache_key, closure = get_cache_key(frame), timeline.get_closure(frame.index)
        # A closure is rendered in reverse from its target, so its first frame depends on all of it.
        if closure and frame.index == closure.frames.start:
            indices = closure.target_index, *closure.frames
            cache_key += [get_cache_key(timeline[index]) for index in indices]
        yield cache_key


class AnimateTask(Task[AnimationJob]):
    job_class = AnimationJob

    def create_plan(
        self, job: AnimationJob, options: PlanOptions, on_event: EventCallback
    ) -> ExecutionPlan[AnimationJob]:
        return plan_animation(job, options, on_event)

    def execute_plan(
        self,
        plan: ExecutionPlan[AnimationJob],
        loaded_models: LoadedModels,
        on_event: EventCallback,
    ) -> None:
        segment_ends = {segment.frames.stop for segment in self.get_segments(plan)}
        if plan.options.parallax:
            rendered_frames = render_parallax(plan, loaded_models, on_event)
        elif plan.options.preview:
            rendered_frames = render_preview(plan, loaded_models)
        else:
            rendered_frames = render_frames(plan, loaded_models)
        with FrameStream(plan.video_spec, on_event) as stream:
            for index, pixels, keyframe in rendered_frames:
                stream.emit_frame(
                    index,
                    pixels,
                    keyframe.to_bytes if keyframe else None,
                    force_checkpoint=index + 1 in segment_ends,
                )

    def describe_frames(self, plan: ExecutionPlan[AnimationJob]) -> Iterator[dict[str, Any]]:
        from kgen.animate.camera import iter_camera_poses

        animation, timeline = plan.job, build_timeline(plan)
        path = iter_camera_poses((frame.velocity for frame in timeline), animation.fps)
        for frame, pose in zip(timeline, path, strict=True):
            if plan.options.scene not in (None, frame.scene_index + 1):
                continue
            scene = animation.scenes[frame.scene_index]
            if not frame.is_keyframe or (scene.end_image and frame.closure_progress == 1):
                steps = 0
            elif frame.index_in_shot:
                steps = count_denoising_steps(frame.steps, frame.effective_strength)
            else:
                steps = 0 if get_scene_image(plan, frame.scene_index) else frame.steps
            yield {
                "frame": frame.index,
                "time": round(frame.index / animation.fps, 6),
                "scene": frame.scene_index + 1,
                **(
                    {"anchor" if scene.anchor else "cut": True, "seed": frame.seed}
                    if frame.index and not frame.index_in_shot
                    else {}
                ),
                "prompt": frame.prompts.prompt,
                "negative": frame.prompts.negative,
                **timeline.get_audio_features(frame.index),
                "fade": round(frame.prompt_blend, 6),
                "strength": round(frame.strength, 6),
                "repaint": round(frame.effective_strength, 6),
                "guidance": round(frame.guidance_scale, 6),
                "steps": steps,
                "pose": pose,
                "velocity": {
                    axis: round(speed, 6) + 0.0 for axis, speed in frame.velocity._asdict().items()
                },
            }

    def get_frame_cache_keys(self, plan: ExecutionPlan[AnimationJob]) -> Iterator[object]:
        frame_keys = _iter_frame_cache_keys(plan, timeline := build_timeline(plan))
        if not plan.options.scene:
            yield from frame_keys
            return
        # The scene's first frame depends on the earlier frames of its shot.
        frames, digest = timeline.get_scene_frames(plan.options.scene - 1), hashlib.sha256()
        shot_start = timeline.get_shot(frames.start).start
        for frame_key in itertools.islice(frame_keys, shot_start, frames.start):
            digest.update(json.dumps(frame_key).encode())
        for frame_key in itertools.islice(frame_keys, len(frames)):
            yield [digest.hexdigest(), frame_key]

    def get_segments(self, plan: ExecutionPlan[AnimationJob]) -> list[VideoSegment]:
        if plan.options.scene:  # `SceneExecutor` caches the whole video's segments instead.
            return []
        timeline = build_timeline(plan)
        bounds = itertools.pairwise([0, *timeline.get_segment_boundaries()])
        return [VideoSegment(range(a, b), a == timeline.get_shot(a).start) for a, b in bounds]


TASK = AnimateTask()
