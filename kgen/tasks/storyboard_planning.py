"""Plan a storyboard: each of its shots gets a plan of its own, or an opened video file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from kgen.animate.closure import LOOP_CLOSURE_SECONDS
from kgen.animate.timeline import Timeline
from kgen.core.types import MAX_GENERATED_PIXELS, Size
from kgen.errors import InputError, error_location
from kgen.media.clip_audio import MAX_AUDIO_SECONDS
from kgen.media.video_source import VideoSource
from kgen.models.catalog import ModelSpec
from kgen.models.checkpoints.checkpoint import find_model
from kgen.recipes.animation import MAX_FRAMES, AnimationJob, Scene
from kgen.recipes.annotations import MayChangeOnResume
from kgen.recipes.prompts.resolution import resolve_prompts
from kgen.recipes.prompts.wildcard_expansion import expand_job_wildcards
from kgen.tasks.animate_planning import (
    build_output_spec,
    compute_audio_features,
    get_video_size,
    plan_animation,
)
from kgen.tasks.base import ExecutionPlan, PlanOptions
from kgen.tasks.events import EventCallback, Note
from kgen.tasks.planning import generate_random_seed
from kgen.tasks.storyboard_scenes import (
    check_scene_keys,
    convert_to_camera_moves,
    get_video_model,
    list_changed_keys,
    locate_in_scene,
    open_clip,
    resolve_model_names,
    set_file_lengths,
)
from kgen.tasks.storyboard_shots import StoryboardShot
from kgen.tasks.txt2vid import END_IMAGE_MODELS, TASK, ClipJob

# These recipe keys suit only the recipe's model, so a scene with another does not inherit them.
_MODEL_KEYS = (
    "steps", "guidance", "sampler", "spacing", "shift", "clip_skip", "vae", "lora", "embedding",
)  # fmt: skip
_COMMON_KEYS = "translate", "literal", "fast", "exact"


class CameraShotJob(AnimationJob):
    """Consecutive camera scenes of a storyboard."""

    first_frame: Annotated[int, MayChangeOnResume] = 0  # in the whole video

    @property
    def start_seconds(self) -> float:
        return self.first_frame / self.fps


def _get_generation_size(size: Size, model: ModelSpec) -> Size:
    """Return `size`, reduced to the model's native pixel count if it is larger."""
    assert model.video_spec
    factor = min(
        math.sqrt(model.video_spec.size.pixels / size.pixels), model.video_spec.max_side / max(size)
    )
    return size.scale_by(min(factor, 1))


@dataclass
class _ShotPlanner:
    job: AnimationJob  # with its size, seed and file lengths resolved, and wildcards expanded
    clips: dict[int, VideoSource]  # by scene index
    options: PlanOptions
    on_event: EventCallback

    def __post_init__(self) -> None:
        self.scenes, self._used_keys = self.job.resolve_scenes(), set[str]()
        self._get_video_model = cache(get_video_model)
        camera_job = convert_to_camera_moves(self.job)
        self.prompts, _ = resolve_prompts(self.job, self.options.safe)
        if sum(map(self.job.get_scene_seconds, self.scenes)) * self.job.fps > MAX_FRAMES:
            raise InputError(f"the video is past the limit of {MAX_FRAMES} frames; split it")
        self._audio_features = compute_audio_features(camera_job)
        self.timeline = Timeline(camera_job, self.prompts, self._audio_features)
        for _ in self.timeline:  # Here, a schedule's error has the recipe's scene number.
            pass

    def _get_frames(self, scene_indices: range) -> range:
        return range(
            self.timeline.scene_starts[scene_indices.start],
            self.timeline.scene_starts[scene_indices.stop],
        )

    def _get_image(self, scene_index: int) -> Path | None:
        return (None if scene_index else self.job.image) or self.scenes[scene_index].image

    def _continues(self, scene_index: int) -> bool:
        return self.scenes[scene_index].task == "img2vid" and not self._get_image(scene_index)

    def _count_dissolve_frames(self, scene_index: int) -> int:
        """Count the frames at the end of a shot's last scene that fade into the next shot."""
        seconds = self.scenes[scene_index].transition or 0
        if scene_index + 1 == len(self.scenes):
            seconds = LOOP_CLOSURE_SECONDS if self.job.loop else 0
        else:
            next_scene = self.scenes[scene_index + 1]
            if next_scene.cut or next_scene.anchor or self._continues(scene_index + 1):
                return 0
        scene_frames = self.timeline.get_scene_frames(scene_index)
        return min(round(seconds * self.job.fps), len(scene_frames) // 2)

    def _check_arrival(self, scene_index: int) -> None:
        """Check that scene `scene_index` can end on the first frame of the next one."""
        scene = self.scenes[scene_index]
        with locate_in_scene(scene_index + 1, "anchor"):
            if self._continues(scene_index + 1):
                raise InputError("an img2vid scene with `anchor` needs an `image`")
            scene_frames = self.timeline.get_scene_frames(scene_index)
            if scene.is_camera_move and len(scene_frames) < 4:
                raise InputError("the scene before an anchor needs four frames or more")
            if scene.video or scene.end_image:
                raise InputError(
                    f"the scene before it ends on its `{'video' if scene.video else 'end_image'}`, "
                    "so it cannot arrive at this one; remove `anchor`"
                )

    def plan_shot(self, scene_indices: range) -> StoryboardShot:
        first, following = scene_indices.start, self.scenes[scene_indices.stop :][:1]
        frames = self._get_frames(scene_indices)
        arrives = any(scene.anchor for scene in following)
        if arrives:
            self._check_arrival(scene_indices[-1])
        dissolve_count = self._count_dissolve_frames(scene_indices[-1])
        source: ExecutionPlan[Any] | VideoSource
        if self.scenes[first].is_camera_move:
            selected_index = self._select_scene(scene_indices)
            source = self._plan_camera_scenes(scene_indices, arrives, selected_index)
            if selected_index is not None:
                frames = self.timeline.get_scene_frames(selected_index)
                if selected_index != scene_indices[-1]:
                    arrives, dissolve_count = False, 0
        else:
            with locate_in_scene(first):
                takes_image = self.scenes[0].task == "img2vid" and not self.scenes[0].image
                if self.job.image and not first and not takes_image:
                    raise InputError("it cannot start on the recipe's `image`; remove that")
                source = (
                    self._fit_clip(first, len(frames))
                    if first in self.clips
                    else self._plan_generated_scene(first, len(frames), arrives)
                )
        return StoryboardShot(
            scene_indices,
            frames,
            source,
            continues=self._continues(first),
            arrives=arrives,
            dissolve_count=dissolve_count,
        )

    def _fit_clip(self, scene_index: int, frame_count: int) -> VideoSource:
        clip, path, size = self.clips[scene_index], self.scenes[scene_index].video, self.job.size
        assert path and size
        notes = []
        if abs(math.log(clip.size.width * size.height / clip.size.height / size.width)) > 0.02:
            notes.append(f"is cropped to fit {size}")
        if frame_count > clip.frame_count + 1 and not clip.is_single_image:
            notes.append(f"holds its last frame after {clip.frame_count / self.job.fps:.3g} s")
        if clip.has_alpha:
            notes.append("has transparent parts, which become white")
        if clip.tracks and clip.tracks.subtitles:
            notes.append("has subtitles, which are left out")
        if clip.tracks and len(clip.tracks.languages) > 1 and not self.job.audio:
            notes.append("has several audio tracks, of which the first is used")
        for note in notes:
            self.on_event(Note(f"scene {scene_index + 1}: {path.name} {note}"))
        return clip

    def _plan_generated_scene(
        self, scene_index: int, frame_count: int, arrives: bool
    ) -> ExecutionPlan[Any]:
        scene, own_scene = self.scenes[scene_index], self.job.scenes[scene_index]
        continues = self._continues(scene_index)
        if scene.prompt is None:
            raise InputError("it needs a prompt")
        if continues and (scene.cut or not scene_index):
            raise InputError("there is no frame for img2vid to continue from; give it an `image`")
        with error_location("model"):
            model, recipe_model = map(self._get_video_model, (scene.model, self.job.model))
        is_recipe_model = model and recipe_model and model.name == recipe_model.name
        inherited_keys = (*_COMMON_KEYS, *(_MODEL_KEYS if is_recipe_model else ()))
        self._used_keys.update(inherited_keys)
        self._used_keys.update(
            key
            for key in ("steps", "guidance")
            if getattr(own_scene, key) is getattr(self.job, key)
        )
        values = {key: getattr(self.job, key) for key in inherited_keys}
        values["steps"] = own_scene.steps or values.get("steps")
        if guidance := own_scene.guidance or values.get("guidance"):
            if not isinstance(guidance.source, float):
                with error_location("guidance"):
                    raise InputError(f"{scene.task} needs one number for `guidance`; set its own")
            values["guidance"] = guidance.source
        values |= {key: getattr(scene, key) for key in ("task", "prompt", "style", "negative")}
        if model:  # Otherwise its plan reports the error.
            assert model.video_spec and self.job.size
            # Generated at the model's frame rate, so that its motion has the natural speed.
            intervals = (
                (frame_count + continues + arrives - 1) * model.video_spec.fps / self.job.fps
            )
            values["frames"] = max(round(intervals) + 1, 2)
            values["size"] = _get_generation_size(self.job.size, model)
            if arrives and not model.video_spec.supports_end_image:
                raise InputError(
                    f"{model.name} cannot arrive at the next scene's anchor; remove `anchor`, or "
                    f"use {END_IMAGE_MODELS}"
                )
        job = ClipJob.model_construct(
            **values,
            model=scene.model,
            image=self._get_image(scene_index),
            end_image=scene.end_image,
            seed=self.timeline[self.timeline.scene_starts[scene_index]].seed,
        )
        return TASK.create_plan(job, self.options._replace(scene=None), self.on_event)

    def _select_scene(self, scene_indices: range) -> int | None:
        """Return the only scene of a camera shot that `--scene` can need, or None for all."""
        if not self.options.scene or len(scene_indices) == 1:
            return None
        # An earlier shot gives its last frame, and a later one its first. A loop needs frame 0.
        index = min(max(self.options.scene - 1, scene_indices.start), scene_indices[-1])
        needs_frame_zero = self.job.loop and self.options.scene == len(self.scenes)
        return None if needs_frame_zero and not scene_indices.start else index

    def _plan_camera_scenes(
        self, scene_indices: range, arrives: bool, selected_index: int | None
    ) -> ExecutionPlan[Any]:
        self._used_keys.update(AnimationJob.model_fields)
        first, frames = scene_indices.start, self._get_frames(scene_indices)
        scenes = []
        for index in scene_indices:
            frame_count = len(self.timeline.get_scene_frames(index))
            frame_count += arrives and index == scene_indices[-1]
            values: dict[str, Any] = {
                "prompt": self.scenes[index].prompt,
                "seconds": frame_count / self.job.fps,
                "beats": None,
                "seed": self.timeline[self.timeline.scene_starts[index]].seed,
            }
            if index == scene_indices[-1] and not (arrives or self.scenes[index].end_image):
                # The dissolve is added later, and must not change the cached segments.
                values["transition"] = 0
            scenes.append(self.job.scenes[index].model_copy(update=values))
        values = vars(self.job) | {"scenes": tuple(scenes), "first_frame": frames.start}
        values |= {"loop": False, "audio": None, "audio_start": None, "bpm": None}
        values |= {"image": None} if first else {}
        job = CameraShotJob.model_construct(**values)
        # Each value is a float32. The frame that a shot arrives at is the next shot's first.
        features = {
            name: feature[4 * frames.start : 4 * (frames.stop + arrives)]
            for name, feature in self._audio_features.items()
        }
        options = self.options._replace(
            scene=None if selected_index is None else selected_index - first + 1
        )
        try:
            plan = plan_animation(job, options, self.on_event, audio_features=features)
            if first and "depth" in plan.inputs:  # A depth map shows the video's first frame.
                job = job.model_copy(update={"depth": None})
                plan = plan_animation(job, options, lambda _: None, audio_features=features)
        except InputError as error:
            match error.location:
                case "scenes", int(index), *keys:
                    error.location = "scenes", first + index, *keys
            raise
        return plan

    def report_unused_keys(self) -> None:
        general_keys = {"model", "seed", "size", "aspect", "fps", "image", "audio", "audio_start"}
        general_keys |= {"bpm", "codec", "loop", "transition", "scenes", "style", "negative"}
        if keys := [
            key for key in list_changed_keys(self.job) if key not in general_keys | self._used_keys
        ]:
            self.on_event(Note(f"no scene uses the recipe's {', '.join(keys)}"))


def with_end_image(plan: ExecutionPlan[AnimationJob], path: Path) -> ExecutionPlan[AnimationJob]:
    """Plan a camera shot again, so that its last scene ends on the image at `path`."""
    *scenes, last_scene = plan.job.scenes
    last_scene = last_scene.model_copy(update={"end_image": path})
    job = plan.job.model_copy(update={"scenes": (*scenes, last_scene)})
    return plan_animation(job, plan.options, lambda _: None, audio_features=plan.inputs["music"])


def _split_into_shots(scenes: tuple[Scene, ...]) -> Iterator[range]:
    for is_camera_move, group in groupby(range(len(scenes)), lambda i: scenes[i].is_camera_move):
        indices = list(group)
        if is_camera_move:
            yield range(indices[0], indices[-1] + 1)
        else:
            yield from (range(index, index + 1) for index in indices)


def plan_storyboard(
    job: AnimationJob, options: PlanOptions, on_event: EventCallback
) -> ExecutionPlan[AnimationJob]:
    """Return a plan whose inputs are its `shots`, and the range of their `frames` to output."""
    if options.parallax:
        raise InputError("--parallax moves over photographs only; use --preview for a storyboard")
    clips = {}
    for index, scene in enumerate(job.scenes):
        if not scene.is_camera_move:
            check_scene_keys(scene, index)
        if scene.video:
            with locate_in_scene(index, "video"):
                clips[index] = open_clip(scene.video, job.fps, on_event)
    with error_location("model"):
        model = find_model(job.model_name)
    with error_location("size"):
        size = get_video_size(job, model).check_limits(MAX_GENERATED_PIXELS)
    seed = generate_random_seed() if job.seed is None else job.seed
    job = resolve_model_names(set_file_lengths(job, clips)).model_copy(
        update={"size": size, "aspect": None, "seed": seed}
    )
    notes: dict[Any, None] = {}  # Shots with the same model give the same notes.
    planner = _ShotPlanner(expand_job_wildcards(job), clips, options, notes.setdefault)
    timeline = planner.timeline
    output_spec = build_output_spec(job, timeline, size, scene=options.scene)
    shots = list(map(planner.plan_shot, _split_into_shots(job.scenes)))
    planner.report_unused_keys()
    for note in notes:
        on_event(note)
    frames = timeline.get_scene_frames(options.scene - 1) if options.scene else range(len(timeline))
    has_clip_audio = not job.audio and any(shot.has_audio for shot in shots)
    if has_clip_audio and len(frames) / job.fps > MAX_AUDIO_SECONDS:
        raise InputError(f"the clips' audio is past the limit of {MAX_AUDIO_SECONDS} s; split it")
    return ExecutionPlan(
        job,
        output_spec,
        planner.prompts,
        inputs={"shots": shots, "frames": frames, "has_clip_audio": has_clip_audio},
        requirements={
            f"{role} {shot.model_key}": requirement
            for shot in shots
            if shot.executed_plan
            for role, requirement in shot.executed_plan.requirements.items()
        },
        options=options,
    )
