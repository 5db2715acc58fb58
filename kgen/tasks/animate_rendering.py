"""Connect an `animate` plan to its renderer. Each function imports torch in its body."""

import itertools
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from kgen.animate.timeline import FrameParameters, Timeline
from kgen.core.types import Size
from kgen.media.depth_maps import get_depth_levels
from kgen.recipes.animation import AnimationJob
from kgen.tasks.animate_planning import (
    MAX_PARALLAX_ZOOM,
    build_timeline,
    get_scene_image,
)
from kgen.tasks.base import (
    ExecutionPlan,
    LoadedModels,
)
from kgen.tasks.controls import build_control_inputs
from kgen.tasks.events import EventCallback, Note

if TYPE_CHECKING:
    from torch import Tensor

    from kgen.animate.disparity import DepthEstimator
    from kgen.animate.renderer import AnimationRenderer, KeyframeState
    from kgen.generate.image_pipeline import ImagePipeline

# A frame's index, its pixels, and its state if it is a keyframe.
type RenderedFrame = tuple[int, "Tensor", "KeyframeState | None"]


def _build_depth_estimator(loaded_models: LoadedModels) -> "DepthEstimator":
    from kgen.animate.disparity import estimate_flat_depth
    from kgen.models.auxiliary.depth import DepthModel

    depth = loaded_models.auxiliary_paths.get("depth")
    return DepthModel(depth, loaded_models.model_manager) if depth else estimate_flat_depth


def _build_pipeline(
    plan: ExecutionPlan[AnimationJob], loaded_models: LoadedModels, frame: FrameParameters
) -> "ImagePipeline":
    from kgen.generate.end_to_end import create_image_pipeline

    assert plan.job.sampler
    model, controls = (
        loaded_models.models["model"],
        build_control_inputs(plan, loaded_models, has_camera_motion=True),
    )
    pipeline = create_image_pipeline(
        model=model,
        prompts=frame.prompts,
        sampler=plan.job.sampler,
        steps=frame.steps,
        guidance_scale=frame.guidance_scale,
        controls=controls,
    )
    return pipeline.with_control_images(plan.video_spec.size)


def _generate_frame(
    plan: ExecutionPlan[AnimationJob],
    loaded_models: LoadedModels,
    frame: FrameParameters,
    *,
    size: Size,
) -> tuple["Tensor", "Tensor"]:
    """Return the pixels and disparity of the image that txt2img generates for `frame`."""
    from kgen.video.frame_noise import create_frame_generator

    pipeline = _build_pipeline(plan, loaded_models, frame)
    pixels = pipeline.generate_image(size, create_frame_generator(frame.seed, 0))
    return pixels, _compute_disparity(plan, loaded_models, frame, pixels=pixels)


def _compute_disparity(
    plan: ExecutionPlan[AnimationJob],
    loaded_models: LoadedModels,
    frame: FrameParameters,
    *,
    pixels: "Tensor",
) -> "Tensor":
    """Return the disparity of `pixels`. The user's depth map is that of frame 0."""
    from kgen.animate.disparity import normalize_disparity
    from kgen.generate.image_ops import get_tensor_size, grayscale_to_tensor, pad_to_size

    if not frame.index and (depth_image := get_depth_levels(plan.inputs)):
        depth_map = grayscale_to_tensor(depth_image, pixels.device)
        return normalize_disparity(pad_to_size(depth_map, get_tensor_size(pixels)))
    return normalize_disparity(_build_depth_estimator(loaded_models)(pixels))


def _create_source_frame(
    plan: ExecutionPlan[AnimationJob],
    loaded_models: LoadedModels,
    frame: FrameParameters,
    *,
    size: Size,
) -> tuple["Tensor", "Tensor"]:
    """Return the pixels and disparity of a shot's first frame or an end image, padded to `size`."""
    from kgen.generate.image_ops import pad_to_size, pil_to_tensor

    image = (
        plan.inputs["end_images"][frame.scene_index]
        if frame.index_in_shot
        else get_scene_image(plan, frame.scene_index)
    )
    if not image:
        return _generate_frame(plan, loaded_models, frame, size=size)
    pixels = pad_to_size(pil_to_tensor(image, loaded_models.model_manager.device), size)
    return pixels, _compute_disparity(plan, loaded_models, frame, pixels=pixels)


def build_renderer(
    plan: ExecutionPlan[AnimationJob], loaded_models: LoadedModels
) -> "AnimationRenderer":
    from kgen.animate.renderer import AnimationRenderer

    timeline = build_timeline(plan)
    size = _prepare_model(plan, loaded_models, timeline)
    return AnimationRenderer(
        timeline=timeline,
        pipeline=_build_pipeline(plan, loaded_models, timeline[0]),
        estimate_depth=_build_depth_estimator(loaded_models),
        create_source_frame=partial(_create_source_frame, plan, loaded_models, size=size),
        color_match_weight=plan.job.colour_hold,
    )


def _list_shots(plan: ExecutionPlan[AnimationJob], timeline: Timeline) -> list[range]:
    """Return the shots that overlap the plan's `frame_range`, without the frames after it."""
    start, stop = plan.frame_range or (0, len(timeline))
    return [
        shot[: stop - shot.start]
        for shot in timeline.shots
        if shot.start < stop and start < shot.stop
    ]


def render_frames(
    plan: ExecutionPlan[AnimationJob], loaded_models: LoadedModels
) -> Iterator[RenderedFrame]:
    from kgen.animate.renderer import KeyframeState

    renderer = build_renderer(plan, loaded_models)
    resumed_frame_count = plan.resume.frame_count if plan.resume else 0
    latest_checkpoints = {
        renderer.timeline.get_shot(candidate.frame_count - 1).start: candidate
        for candidate in sorted(filter(None, [plan.resume, *plan.cached_checkpoints]))
    }
    for shot in _list_shots(plan, renderer.timeline):
        checkpoint = latest_checkpoints.get(shot.start)
        if shot.stop <= max(resumed_frame_count, checkpoint.frame_count if checkpoint else 0):
            continue
        if checkpoint:
            keyframe = KeyframeState.from_bytes(
                checkpoint.frame_count - 1,
                checkpoint.state,
                device=loaded_models.model_manager.device,
                noise_warper=renderer.noise_warper,
            )
        else:
            keyframe = renderer.start_shot(shot.start)
            yield keyframe.index, keyframe.pixels, keyframe
        indices, frames = (
            range(keyframe.index + 1, shot.stop),
            renderer.render_frames_after(keyframe),
        )
        for index, (pixels, next_keyframe) in zip(indices, frames, strict=False):
            yield index, pixels, next_keyframe


def _prepare_model(
    plan: ExecutionPlan[AnimationJob], loaded_models: LoadedModels, timeline: Timeline
) -> Size:
    """Encode the prompts if a diffusion model is loaded, and return the size that it generates."""
    if "model" not in loaded_models.models:
        return plan.video_spec.size
    pipeline = _build_pipeline(plan, loaded_models, timeline[0])
    size = pipeline.get_padded_size(plan.video_spec.size)
    pipeline.model.precompute_prompt_embeds(timeline.prompts, size, plan.prefetch_prompts)
    return size


def render_preview(
    plan: ExecutionPlan[AnimationJob], loaded_models: LoadedModels
) -> Iterator[RenderedFrame]:
    from kgen.animate.preview import PathPreviewer

    timeline = build_timeline(plan)
    size = _prepare_model(plan, loaded_models, timeline)
    previewer = PathPreviewer(
        timeline=timeline,
        # A closure needs its image again when the camera reaches it.
        create_source_frame=lru_cache(maxsize=1)(
            partial(_create_source_frame, plan, loaded_models, size=size)
        ),
        generate_frame=partial(_generate_frame, plan, loaded_models, size=size)
        if loaded_models.models
        else None,
    )
    for shot in _list_shots(plan, timeline):
        yield from zip(shot, previewer.render_shot(shot), itertools.repeat(None))


def render_parallax(
    plan: ExecutionPlan[AnimationJob], loaded_models: LoadedModels, on_event: EventCallback
) -> Iterator[RenderedFrame]:
    from kgen.animate.parallax import (
        compute_shot_transforms,
        fit_crop_window,
        render_parallax_frames,
    )
    from kgen.generate.image_ops import crop_to_size

    timeline, size = build_timeline(plan), plan.video_spec.size
    generated_size = _prepare_model(plan, loaded_models, timeline)
    for frames in _list_shots(plan, timeline):
        shot, first_frame = timeline.get_shot(frames.start), timeline[frames.start]
        if image := get_scene_image(plan, first_frame.scene_index):
            source = _create_source_frame(plan, loaded_models, first_frame, size=Size(*image.size))
            pixels, disparity = source
        else:
            source = _generate_frame(plan, loaded_models, first_frame, size=generated_size)
            pixels, disparity = (crop_to_size(tensor, size) for tensor in source)
        compute_path = partial(compute_shot_transforms, timeline, shot, disparity)
        window, speed = fit_crop_window(
            disparity, compute_path, max_zoom=MAX_PARALLAX_ZOOM, fov_degrees=timeline.fov_degrees
        )
        if speed < 1:
            location = f"scene {first_frame.scene_index + 1}"
            on_event(
                Note(f"{location} moves {speed:.0%} as far as asked, to stay inside its image")
            )
        rendered_frames = render_parallax_frames(
            pixels,
            disparity,
            compute_path(speed),
            window=window,
            size=size,
            fov_degrees=timeline.fov_degrees,
        )
        yield from zip(frames, rendered_frames, itertools.repeat(None))
