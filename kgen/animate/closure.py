"""Closures: the last frames of a scene, which converge on a known image. Does not import torch.

The image is the next scene's anchor, the scene's `end_image`, or the first frame of a loop. The
camera runs in reverse from it, and the scene's frames are blended toward the frames of that path.
"""

from typing import Literal, NamedTuple

from kgen.errors import InputError, error_location
from kgen.recipes.animation import AnimationJob, Scene

LOOP_CLOSURE_SECONDS = 1.5
# Other closures last for the scene's `transition`, within these limits and a third of the scene,
# since each of their frames costs about twice a normal one. The maximum bounds their memory.
MIN_CLOSURE_SECONDS, MAX_CLOSURE_SECONDS = 0.6, 4
# Peak denoising strength during a closure, which merges the two blended images.
CLOSURE_STRENGTH = 0.6
# Fraction of a closure after which only fine detail still changes.
CLOSURE_BLEND_END = 0.8

type ClosureKind = Literal["loop", "anchor", "end_image"]

_SHORT_SCENE_MESSAGES: dict[ClosureKind, str] = {
    "loop": "a loop closes in its last scene, which needs four frames or more",
    "anchor": "the scene before an anchor needs four frames or more",
    "end_image": "a scene with an `end_image` needs four frames or more",
}


class Closure(NamedTuple):
    kind: ClosureKind
    frames: range
    target_index: int  # The frame that shows the image. It is in `frames` only for an end image.


def _get_closure_kind(job: AnimationJob, scene_index: int) -> ClosureKind | None:
    kind: ClosureKind | None
    if scene_index + 1 < len(job.scenes):
        kind = "anchor" if job.scenes[scene_index + 1].anchor else None
    else:
        kind = "loop" if job.loop else None
    if not job.scenes[scene_index].end_image:
        return kind
    if kind:
        destination = "the first frame" if kind == "loop" else "the next scene's anchor"
        with error_location("end_image"):
            raise InputError(
                f"it cannot end on both `end_image` and {destination}; remove `end_image` or "
                f"`{kind}`"
            )
    return "end_image"


def plan_closure(
    job: AnimationJob, scene: Scene, scene_index: int, *, scene_frames: range
) -> Closure | None:
    """Return the closure at the end of the resolved `scene`, if it has one."""
    if not (kind := _get_closure_kind(job, scene_index)):
        return None
    if len(scene_frames) < 4:
        with error_location("beats" if scene.beats else "seconds"):
            raise InputError(_SHORT_SCENE_MESSAGES[kind])
    if kind == "loop":
        frame_count = min(round(LOOP_CLOSURE_SECONDS * job.fps), len(scene_frames) // 2)
    else:
        seconds = min(max(scene.transition or 0, MIN_CLOSURE_SECONDS), MAX_CLOSURE_SECONDS)
        frame_count = max(min(round(seconds * job.fps), len(scene_frames) // 3), 2)
    target_index = {"loop": 0, "anchor": scene_frames.stop, "end_image": scene_frames[-1]}[kind]
    return Closure(kind, scene_frames[-frame_count:], target_index)
