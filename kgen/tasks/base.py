"""The task interface, and the types that pass between a task and the runtime."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from kgen.core.types import PromptPair, Size
from kgen.models.catalog import ModelSource, ModelSpec
from kgen.models.checkpoints.embeddings import TextualInversion
from kgen.recipes.jobs import Job
from kgen.recipes.loras import Lora
from kgen.tasks.events import EventCallback, ResumeCheckpoint

if TYPE_CHECKING:
    from kgen.media.video_writer import Tracks
    from kgen.models.families.base import ModelFamily
    from kgen.models.loader import ModelManager
    from kgen.tasks.storyboard_shots import StoryboardShot


class PlanOptions(NamedTuple):
    safe: bool = False
    preview: bool = False  # Whether an animation moves its camera without denoising.
    parallax: bool = False  # Whether that preview is cropped to stay inside its image.
    scene: int | None = None  # The only scene to output, counted from 1.


class ModelRequirement(NamedTuple):
    """A diffusion model, which the runtime downloads and opens."""

    model: ModelSpec
    vae: str | None = None
    # From the job and its prompt tags, with absolute paths.
    loras: tuple[Lora, ...] = ()
    fast: bool = False
    textual_inversions: tuple[TextualInversion, ...] = ()
    exact: bool = False


class AuxiliaryModelRequirement(NamedTuple):
    """An auxiliary model, which the runtime downloads and the task opens."""

    source: ModelSource
    hint: str  # Appended to the error if the download fails.


class ImageOutputSpec(NamedTuple):
    seeds: Sequence[int] = (0,)  # One per image.
    batch_size: int = 1  # Maximum number of images denoised together.


class VideoOutputSpec(NamedTuple):
    size: Size
    fps: float
    frame_count: int  # 0 for a stream, whose length is unknown until it ends.
    audio: Path | None = None  # The user's audio track.
    tracks: "Tracks | None" = None
    has_alpha: bool = False


class VideoSegment(NamedTuple):
    """Frames that are cached together. A `ResumeCheckpoint` always follows the last of them."""

    frames: range
    is_independent: bool  # Whether the segment depends on no earlier frame.


@dataclass(frozen=True)
class ExecutionPlan[J: Job]:
    """A job with its defaults resolved and its inputs read. It may be sent to another machine."""

    job: J
    output_spec: ImageOutputSpec | VideoOutputSpec
    # One per image or scene, with styles applied.
    prompts: list[PromptPair] = field(default_factory=list)
    # Values are images, bytes, and kgen's named tuples and dataclasses, or lists of these.
    inputs: Mapping[str, Any] = field(default_factory=dict)
    # Keyed by role.
    requirements: Mapping[str, ModelRequirement | AuxiliaryModelRequirement] = field(
        default_factory=dict
    )
    options: PlanOptions = field(default_factory=PlanOptions)
    resume: ResumeCheckpoint | None = None
    # The frames from the last independent segment up to each of these checkpoints are cached, and
    # are not rendered.
    cached_checkpoints: list[ResumeCheckpoint] = field(default_factory=list)
    # For a task with segments: render only this (start, stop) range, and what it depends on.
    frame_range: tuple[int, int] | None = None
    # Prompts of later plans, encoded while the text encoders are loaded.
    prefetch_prompts: list[PromptPair] = field(default_factory=list)
    # Frames of the input video. They are not serialized with the plan, but sent on demand.
    input_frames: Iterable[Image.Image] = ()

    @property
    def models(self) -> dict[str, ModelRequirement]:
        return {
            role: requirement
            for role, requirement in self.requirements.items()
            if isinstance(requirement, ModelRequirement)
        }

    @property
    def shots(self) -> "Sequence[StoryboardShot]":
        """A storyboard's shots, which the runtime executes in place of this plan."""
        return self.inputs.get("shots", ())

    @property
    def image_spec(self) -> ImageOutputSpec:
        assert isinstance(self.output_spec, ImageOutputSpec)
        return self.output_spec

    @property
    def video_spec(self) -> VideoOutputSpec:
        assert isinstance(self.output_spec, VideoOutputSpec)
        return self.output_spec


class LoadedModels(NamedTuple):
    """A plan's requirements, keyed by role."""

    model_manager: "ModelManager"
    models: Mapping[str, "ModelFamily"]
    auxiliary_paths: Mapping[str, Path]


class Task[J: Job](ABC):
    job_class: type[J]
    # Whether it can denoise several images together, which may come from different batch rows.
    supports_batching = False

    @abstractmethod
    def create_plan(
        self, job: J, options: PlanOptions, on_event: EventCallback
    ) -> ExecutionPlan[J]:
        """Resolve the model's defaults, read the inputs, and reject a job that cannot run."""

    @abstractmethod
    def execute_plan(
        self, plan: ExecutionPlan[J], loaded_models: LoadedModels, on_event: EventCallback
    ) -> None:
        """Emit each image or frame as `ImageGenerated`. Prompts are already translated."""

    def resume_plan(self, plan: ExecutionPlan[J], checkpoint: ResumeCheckpoint) -> ExecutionPlan[J]:
        """Return the order that continues from `milestone`."""
        return replace(plan, resume=checkpoint)

    def describe_frames(self, plan: ExecutionPlan[J]) -> Iterable[dict[str, Any]] | None:
        """Return a video's per-frame `--dry-run` rows, or None to print only the job."""
        return None

    def get_frame_cache_keys(self, plan: ExecutionPlan[J]) -> Iterable[object] | None:
        """Return each frame's parameters as JSON values, so that unrendered frames may be edited.

        If this returns None, resuming requires all of the video's prompts to be unchanged.
        """
        return None

    def get_segments(self, plan: ExecutionPlan[J]) -> list[VideoSegment]:
        """Return cacheable segments that cover every frame. Requires `get_frame_cache_keys`."""
        return []
