"""The shots of a storyboard, and the order in which they are rendered. Does not import torch.

A shot is a generated scene, a video file, or a run of consecutive camera scenes. It depends on a
neighbor only if it *continues* from the previous shot's last frame, or *arrives* at the next shot's
first frame. It is then rendered with that frame included, and the duplicate is dropped.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kgen.media.video_source import VideoSource
from kgen.tasks.base import ExecutionPlan
from kgen.tasks.txt2vid import VideoJob


@dataclass(frozen=True)
class StoryboardShot:
    scene_indices: range
    frames: range  # in the whole video
    source: ExecutionPlan[Any] | VideoSource
    continues: bool = False
    arrives: bool = False
    dissolve_count: int = 0  # Its last frames that fade into the next shot's first frame.

    @property
    def plan(self) -> ExecutionPlan[Any] | None:
        return self.source if isinstance(self.source, ExecutionPlan) else None

    @property
    def is_generated(self) -> bool:
        return bool(self.plan and isinstance(self.plan.job, VideoJob))

    @property
    def rendered_frame_count(self) -> int:
        return len(self.frames) + self.continues + self.arrives

    def get_dissolve_weight(self, frame_index: int) -> float:
        """Return the weight of the next shot's first frame in this frame of the whole video."""
        return max(1 - (self.frames.stop - frame_index) / (self.dissolve_count + 1), 0)

    @property
    def executed_plan(self) -> ExecutionPlan[Any] | None:
        """The plan that goes to the engine. A preview shows a still for a generated scene."""
        is_still = self.plan and self.is_generated and self.plan.options.preview
        return None if is_still else self.plan

    @property
    def title(self) -> str:
        first, last = self.scene_indices.start + 1, self.scene_indices.stop
        return f"scene {first}" if first == last else f"scenes {first}-{last}"

    @property
    def model_key(self) -> str | None:
        """Equal for shots that use the same weights, and None if the shot uses none."""
        requirements = self.plan.models.values() if self.plan else ()
        return "".join(repr((model.name, *options)) for model, *options in requirements) or None

    @property
    def has_audio(self) -> bool:
        if isinstance(self.source, VideoSource):
            return self.source.audio is not None
        video_specs = (requirement.model.video_spec for requirement in self.source.models.values())
        return not self.source.options.preview and any(
            spec and spec.has_audio for spec in video_specs
        )


def get_dependencies(shots: Sequence[StoryboardShot], index: int) -> set[int]:
    neighbors = {index - 1: shots[index].continues, index + 1: shots[index].arrives}
    return {neighbor for neighbor, is_required in neighbors.items() if is_required}


def get_required_shots(shots: Sequence[StoryboardShot], index: int) -> set[int]:
    """Return the shots that must be rendered before shot `index` can be output."""
    return {index, (index + 1) % len(shots)} if shots[index].dissolve_count else {index}


def get_render_order(shots: Sequence[StoryboardShot], output_indices: Sequence[int]) -> list[int]:
    """Order the shots that `output_indices` need, so that a model's shots are consecutive.

    A model is loaded twice only if every model has a shot that waits for another model.
    """
    pending: set[int] = set()
    stack = [required for index in output_indices for required in get_required_shots(shots, index)]
    while stack:
        pending.add(index := stack.pop())
        stack += get_dependencies(shots, index) - pending
    model_keys = {index: shots[index].model_key for index in pending}

    def list_ready_shots(model_key: str | None) -> list[int]:
        """Dependencies form chains in one direction, so a pass each way finds every ready shot."""
        ready_indices, waiting = [], set(pending)
        for index in [*sorted(pending), *sorted(pending, reverse=True)]:
            is_ready = index in waiting and not get_dependencies(shots, index) & waiting
            if is_ready and model_keys[index] in (model_key, None):
                waiting.remove(index)
                ready_indices.append(index)
        return ready_indices

    order: list[int] = []
    while pending:
        candidates = {
            model_key: list_ready_shots(model_key)
            for model_key in dict.fromkeys(model_keys[index] for index in sorted(pending))
        }
        finishing_groups = (
            group
            for model_key, group in candidates.items()
            if model_key and all(model_keys[index] != model_key for index in pending - set(group))
        )
        order += (group := next(finishing_groups, None) or max(candidates.values(), key=len))
        pending -= set(group)
    return order
