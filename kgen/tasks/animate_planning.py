"""Plan an `animate` job: resolve its defaults and read its inputs. Does not import torch."""

import math
from collections import deque
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image

from kgen.animate.timeline import Timeline, get_scene_starts
from kgen.core.types import MAX_GENERATED_PIXELS, Size, normalize_name, parse_path
from kgen.errors import InputError, error_location
from kgen.media.audio_features import create_beat_grid, extract_audio_features
from kgen.media.audio_start import check_audio_start, select_audio_track
from kgen.media.depth_maps import read_depth_inputs
from kgen.media.images import flatten_alpha, read_image, resize_and_center_crop
from kgen.models.catalog import DEPTH_MODELS, ModelSpec
from kgen.models.checkpoints.checkpoint import find_source
from kgen.recipes.animation import AnimationJob
from kgen.recipes.prompts.resolution import resolve_prompts
from kgen.recipes.schedule import AUDIO_FEATURE_NAMES, Schedule
from kgen.tasks.base import (
    AuxiliaryModelRequirement,
    ExecutionPlan,
    ModelRequirement,
    PlanOptions,
    VideoOutputSpec,
)
from kgen.tasks.controls import add_controls_to_plan
from kgen.tasks.events import EventCallback, Note
from kgen.tasks.planning import (
    build_model_requirement,
    resolve_model,
    resolve_sampler,
    resolve_size,
)
from kgen.tasks.references import add_references_to_plan

FLAT_DEPTH = "flat"
DEFAULT_RESOLUTION = 640
MAX_PARALLAX_ZOOM = 1.5  # Maximum zoom into an image to keep its border out of view.
_OFFLINE_HINT = "to work offline, use --depth flat, or --depth mini for landscapes"


def get_video_size(animation: AnimationJob, model: ModelSpec) -> Size:
    resolution = min(DEFAULT_RESOLUTION, model.base_resolution)
    if animation.size or not animation.aspect:
        return animation.size or Size(resolution, resolution)
    stretch = math.sqrt(animation.aspect)
    return Size(*(2 * round(resolution * factor / 2) for factor in (stretch, 1 / stretch)))


def _get_parallax_size(photograph: Image.Image, aspect: float | None) -> Size:
    """Return the photograph's size, or that of its largest crop with the ratio `aspect`."""
    width, height = photograph.size
    if not aspect:
        return Size(width, height)
    sides = min(width, height * aspect), min(height, width / aspect)
    return Size(*(max(round(side) // 2 * 2, 2) for side in sides))


def _read_source_image(path: Path) -> Image.Image:
    return flatten_alpha(read_image(path))


def _read_source_images(
    animation: AnimationJob, model: ModelSpec, options: PlanOptions, on_event: EventCallback
) -> tuple[Size, dict[str, Any]]:
    """Return the video's size, and the plan's inputs that are cropped to it.

    These are the recipe's `image`, and by scene index each `image` under `cuts` and each
    `end_image` under `end_images`.
    """
    # The first image is used twice, and may be standard input.
    read_source = lru_cache(maxsize=1)(_read_source_image)
    first_path, size = (
        animation.image or animation.scenes[0].image,
        get_video_size(animation, model),
    )
    if options.parallax and first_path and not animation.size:
        with error_location(*(() if animation.image else ("scenes", 0)), "image"):
            size = _get_parallax_size(read_source(first_path), animation.aspect)
    with error_location("size"):
        size.check_limits(MAX_GENERATED_PIXELS)

    def fit_image(path: Path, *location: str | int) -> Image.Image:
        with error_location(*location):
            image = read_source(path)
        if abs(math.log(image.width * size.height / image.height / size.width)) > 0.02:
            hint = "set `size` or `aspect` to keep more"
            on_event(Note(f"{path.name} is cropped to fit {size}; {hint}"))
        zoom = min(image.width / size.width, image.height / size.height, MAX_PARALLAX_ZOOM)
        return resize_and_center_crop(
            image, size.scale_by(max(zoom, 1)) if options.parallax else size
        )

    inputs: dict[str, Any] = {"cuts": {}, "end_images": {}}
    if animation.image:
        inputs["image"] = fit_image(animation.image, "image")
    for index, scene in enumerate(animation.scenes):
        if scene.image and animation.image and not index:
            on_event(
                Note(f"the video starts on {animation.image.name}, not on scene 1's own image")
            )
        elif scene.image:
            inputs["cuts"][index] = fit_image(scene.image, "scenes", index, "image")
        if scene.end_image and options.parallax:
            on_event(Note(f"--parallax moves over one image, so {scene.end_image.name} is unused"))
        elif scene.end_image:
            inputs["end_images"][index] = fit_image(scene.end_image, "scenes", index, "end_image")
    return size, inputs


def compute_audio_features(animation: AnimationJob) -> dict[str, bytes]:
    """Return the audio features as float32 bytes, computed only if a schedule uses them."""
    frames, required_features = get_scene_starts(animation)[-1], set()
    values = (
        {"beat": create_beat_grid(animation.bpm, animation.fps, frames)} if animation.bpm else {}
    )
    for scene_index, scene in enumerate(animation.resolve_scenes()):
        for key, schedule in scene.schedules:
            required_features |= schedule.audio_feature_names - values.keys()
            if required_features and not animation.audio:
                hint = "set `audio` or --audio"
                if required_features == {"beat"}:
                    hint += ", or `bpm`"
                with error_location("scenes", scene_index, key):
                    raise InputError(
                        f"`{min(required_features)}` is read from the audio track; {hint}"
                    )
    with error_location("audio"):
        if animation.audio and not animation.audio.is_file():
            raise InputError(f"cannot read {animation.audio}: there is no such file")
        if animation.audio and required_features:
            track_values = extract_audio_features(
                animation.audio, animation.fps, frames, start_seconds=animation.audio_start or 0
            )
            values = track_values | values
    return {
        name: values[name].astype("float32").tobytes()
        for name in AUDIO_FEATURE_NAMES
        if name in values
    }


@error_location("depth")
def _resolve_depth(raw_value: str, size: Size) -> tuple[str, dict[str, Any]]:
    """Return the depth source's name or absolute path, and its plan inputs if it is a depth map."""
    if normalize_name(raw_value) in (FLAT_DEPTH, *DEPTH_MODELS):
        return normalize_name(raw_value), {}
    if (path := parse_path(raw_value)).is_file() and path.suffix != ".pt":
        return str(path.absolute()), read_depth_inputs(path, size)
    return str(find_source(raw_value, DEPTH_MODELS, "depth model").location), {}


def build_timeline(plan: ExecutionPlan[AnimationJob]) -> Timeline:
    return Timeline(plan.job, plan.prompts, plan.inputs["music"])


def get_scene_image(plan: ExecutionPlan[AnimationJob], scene_index: int) -> Image.Image | None:
    image: Image.Image | None = plan.inputs["cuts"].get(scene_index)
    return image or (None if scene_index else plan.inputs.get("image"))


def build_output_spec(
    animation: AnimationJob, timeline: Timeline, size: Size, *, scene: int | None
) -> VideoOutputSpec:
    """`scene` is the only scene to output, counted from 1, or None for all."""
    if scene is not None and not 1 <= scene <= len(animation.scenes):
        raise InputError(
            f"there is no scene {scene}; give --scene a number from 1 to {len(animation.scenes)}"
        )
    frames = timeline.get_scene_frames(scene - 1) if scene else range(len(timeline))
    tracks, audio_start = None, animation.audio_start or 0
    if audio_start:
        with error_location("audio_start"):
            if not animation.audio:
                raise InputError("there is no audio track to start; set `audio` or --audio")
            check_audio_start(animation.audio, audio_start)
    if animation.audio:
        with error_location("audio"):
            tracks = select_audio_track(animation.audio, audio_start + frames.start / animation.fps)
    return VideoOutputSpec(size, animation.fps, len(frames), audio=animation.audio, tracks=tracks)


def plan_animation(
    job: AnimationJob,
    options: PlanOptions,
    on_event: EventCallback,
    *,
    audio_features: dict[str, bytes] | None = None,
) -> ExecutionPlan[AnimationJob]:
    """A storyboard's shot is given its part of the whole video's `audio_features`."""
    animation, model = resolve_model(job)
    first, *later_scenes = animation.scenes
    if options.parallax and not (animation.image or first.image):
        raise InputError("--parallax needs a photograph; set `image` or --image")
    cuts = [scene.image for scene in later_scenes if scene.starts_shot]
    needs_model = not (options.preview and (animation.image or first.image) and all(cuts))
    size, inputs = _read_source_images(animation, model, options, on_event)
    inputs["music"] = audio_features or compute_audio_features(animation)
    image = inputs.get("image") or inputs["cuts"].get(0)
    depth, depth_inputs = _resolve_depth(
        animation.depth or model.depth, Size(*image.size) if image else size
    )
    inputs |= depth_inputs
    with error_location("scenes", 0, "prompt"):
        if needs_model and animation.scenes[0].prompt is None:
            raise InputError("the first scene needs a prompt")

    animation = resolve_sampler(animation, model, model.video_sampler)
    animation = resolve_size(animation, size, model, on_event if needs_model else lambda _: None)
    guidance = animation.guidance or Schedule(model.guidance)
    animation = animation.model_copy(update={"depth": depth, "guidance": guidance})
    prompts, tags = resolve_prompts(animation, options.safe)
    # Evaluate every frame now, so that a schedule that fails late is rejected before any work.
    timeline = Timeline(animation, prompts, inputs["music"])
    deque(timeline, maxlen=0)
    requirement = build_model_requirement(animation, model, tags)
    requirements: dict[str, ModelRequirement | AuxiliaryModelRequirement] = (
        {"model": requirement} if needs_model else {}
    )
    has_later_sources = cuts or inputs["end_images"] or needs_model
    if depth != FLAT_DEPTH and not (options.preview and depth_inputs and not has_later_sources):
        source = find_source(model.depth if depth_inputs else depth, DEPTH_MODELS, "depth model")
        requirements["depth"] = AuxiliaryModelRequirement(source, _OFFLINE_HINT)
    output_spec = build_output_spec(animation, timeline, size, scene=options.scene)
    frame_range = None
    if options.scene:
        frame_range = timeline.scene_starts[options.scene - 1], timeline.scene_starts[options.scene]
    with error_location("control"):
        if depth == FLAT_DEPTH and any(
            control.kind == "depth" for control in animation.control or ()
        ):
            raise InputError("--depth flat gives no depth to control with; choose another --depth")
    plan = ExecutionPlan(
        animation,
        output_spec,
        prompts,
        inputs=inputs,
        requirements=requirements,
        options=options,
        frame_range=frame_range,
    )
    return add_controls_to_plan(add_references_to_plan(plan), size)
