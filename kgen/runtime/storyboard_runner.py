"""Render a storyboard's shots through an executor, and join them into one stream of events.

Joining is cheap, so a resumed storyboard joins from frame 0 again, and only its shots have state.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from PIL import Image

from kgen.core.retiming import get_nearest_indices
from kgen.core.stage_timer import measure_stage
from kgen.errors import KgenError
from kgen.media.clip_audio import ClipAudio, iter_wav_chunks
from kgen.media.images import flatten_alpha, resize_and_center_crop
from kgen.media.placeholders import create_text_card
from kgen.media.video_source import VideoSource
from kgen.media.video_writer import convert_temporary_file_errors, create_temporary_directory
from kgen.runtime.downloads import download_requirements
from kgen.runtime.executor import Executor
from kgen.runtime.memory_check import check_video_memory
from kgen.runtime.parallel_executor import ParallelExecutor
from kgen.runtime.parallel_shots import render_in_parallel
from kgen.runtime.shot_renderer import ShotFrames, open_file_frames, render_shot
from kgen.storage.shot_directories import open_shot_store
from kgen.tasks.base import ExecutionPlan
from kgen.tasks.events import (
    AudioChunk,
    Event,
    EventCallback,
    ImageFiltered,
    ImageGenerated,
    Note,
    Progress,
    PromptsResolved,
    ResumeCheckpoint,
)
from kgen.tasks.storyboard_planning import with_end_image
from kgen.tasks.storyboard_shots import (
    StoryboardShot,
    get_dependencies,
    get_render_order,
    get_required_shots,
)

AUDIO_CHUNK_SECONDS = 10


@dataclass
class StoryboardRunner:
    plan: ExecutionPlan[Any]
    executor: Executor
    on_event: EventCallback
    resume_directory: Path | None  # If None, the shots are saved in a temporary directory.
    get_environment_fingerprint: Callable[[ExecutionPlan[Any]], str | None]
    _rendered_shots: dict[int, ShotFrames] = field(default_factory=dict)
    _has_checkpoint: bool = False
    # For shots that are rendered in parallel.
    _cancelled: threading.Event = field(default_factory=threading.Event)
    _event_lock: threading.Lock = field(default_factory=threading.Lock)
    _directory_locks: dict[Path, threading.Lock] = field(default_factory=dict)

    @property
    def _shots(self) -> list[StoryboardShot]:
        shots: list[StoryboardShot] = self.plan.inputs["shots"]
        return shots

    def run_shots(self) -> None:
        """Emit the video's events. A shot is output as soon as those before it are."""
        output_indices = deque(
            index for index, shot in enumerate(self._shots) if self._get_output_frames(shot)
        )
        order = deque(get_render_order(self._shots, output_indices))
        if type(self.executor) is Executor:  # A Ray actor downloads to its own node.
            self._download_models(order)
        self.on_event(PromptsResolved(self.plan.prompts))
        with create_temporary_directory() as temporary_name:
            temporary_directory = Path(temporary_name)
            while order:
                self._render_next_shots(order, temporary_directory)
                while output_indices and self._rendered_shots.keys() >= get_required_shots(
                    self._shots, output_indices[0]
                ):
                    self._emit_shot(output_indices.popleft())

    def _is_ready_clip(self, index: int) -> bool:
        dependencies = get_dependencies(self._shots, index)
        return self._shots[index].is_generated and dependencies <= self._rendered_shots.keys()

    def _render_next_shots(self, order: deque[int], temporary_directory: Path) -> None:
        """Remove the first shot from `order` and render it, or several clips on several GPUs."""

        def render_on(index: int, executor: Executor) -> None:
            self._rendered_shots[index] = self._render_shot(
                index, executor, later_indices=order, temporary_directory=temporary_directory
            )

        if isinstance(self.executor, ParallelExecutor) and not self.plan.options.preview:
            indices = list(takewhile(self._is_ready_clip, order))
            if len(indices) > 1:
                for _ in indices:
                    order.popleft()
                executors = self.executor.get_executors()
                render_in_parallel(indices, executors, render_on, self._cancelled)
                return
        render_on(order.popleft(), self.executor)

    def _download_models(self, indices: Iterable[int]) -> None:
        """Fail before the first shot if the model of a later one is unavailable or too large."""
        for shot in map(self._shots.__getitem__, indices):
            if plan := shot.executed_plan:
                check_video_memory(plan, self.executor.runtime_config)
                with measure_stage("download"):
                    download_requirements(plan, self.on_event)

    def _get_output_frames(self, shot: StoryboardShot) -> range:
        """Return the frames of `shot` that are output, as indices in the whole video."""
        selected_frames = self.plan.inputs["frames"]
        return range(
            max(shot.frames.start, selected_frames.start),
            min(shot.frames.stop, selected_frames.stop),
        )

    def _save_checkpoint(self) -> None:
        """Record the job's seed and settings, once there is work to resume."""
        with self._event_lock:
            if not self._has_checkpoint:
                self._has_checkpoint = True
                self.on_event(ResumeCheckpoint(0, b""))

    def _read_frames(self, index: int, frames: range) -> Iterator[Image.Image]:
        for frame in self._rendered_shots[index].read_frames(frames):
            yield resize_and_center_crop(flatten_alpha(frame), self.plan.video_spec.size)

    def _read_frame(self, index: int, frame_index: int) -> Image.Image:
        (frame,) = self._read_frames(index, range(frame_index, frame_index + 1))
        return frame

    def _bind_neighbors(self, index: int, temporary_directory: Path) -> ExecutionPlan[Any]:
        """Return the shot's plan, with the frames that it continues from and arrives at."""
        shot, images = self._shots[index], {}
        assert shot.plan
        if shot.continues:
            images["image"] = self._read_frame(index - 1, len(self._shots[index - 1].frames) - 1)
        if shot.arrives:
            images["end_image"] = self._read_frame(index + 1, 0)
        if shot.is_generated:
            size = shot.plan.video_spec.size
            images = {key: resize_and_center_crop(image, size) for key, image in images.items()}
            return replace(shot.plan, inputs={**shot.plan.inputs, **images})
        if not shot.arrives:
            return shot.plan
        with convert_temporary_file_errors():
            images["end_image"].save(path := temporary_directory / f"anchor-{index}.png")
        return with_end_image(shot.plan, path)

    def _render_shot(
        self,
        index: int,
        executor: Executor,
        *,
        later_indices: Iterable[int],
        temporary_directory: Path,
    ) -> ShotFrames:
        shot = self._shots[index]
        if isinstance(shot.source, VideoSource):
            return self._open_file(shot, shot.source)
        plan = self._bind_neighbors(index, temporary_directory)
        if not shot.executed_plan:
            return _create_preview_frames(shot, plan)
        prefetch_prompts = [
            prompts
            for later_shot in map(self._shots.__getitem__, later_indices)
            if later_shot.plan and later_shot.model_key == shot.model_key
            for prompts in later_shot.plan.prompts
        ]
        store = open_shot_store(
            self.resume_directory or temporary_directory,
            plan,
            self.get_environment_fingerprint(plan),
        )
        # Identical shots share a directory.
        with self._directory_locks.setdefault(store.directory, threading.Lock()):
            audio_path = render_shot(
                replace(plan, prefetch_prompts=prefetch_prompts),
                store,
                executor,
                on_event=lambda event: self._report_event(shot, event),
                before_saving=self._save_checkpoint,
            )
        indices = get_nearest_indices(plan.video_spec.frame_count, shot.rendered_frame_count)
        return ShotFrames(
            lambda frames: (store.read_frame(indices[shot.continues + i]) for i in frames),
            ClipAudio(audio_path, shot.continues / self.plan.video_spec.fps)
            if audio_path
            else None,
        )

    def _report_event(self, shot: StoryboardShot, event: Event) -> None:
        if self._cancelled.is_set():
            raise KgenError("cancelled")
        match event:
            case Note(text):
                event = Note(f"{shot.title}: {text}")
            case Progress(label):
                event = event._replace(label=f"{label} {shot.title}")
        with self._event_lock:
            self.on_event(event)

    def _open_file(self, shot: StoryboardShot, clip: VideoSource) -> ShotFrames:
        """With `--safe`, the file's frames first pass through the engine's content filter."""

        def check_event(event: Event) -> None:
            if isinstance(event, ImageFiltered):
                raise KgenError(f"--safe refused frame {event.image_index} of {shot.title}")

        shot_frames = open_file_frames(clip)
        if self.plan.options.safe:
            frames = map(flatten_alpha, shot_frames.read_frames(range(len(shot.frames))))
            filter_plan = replace(
                self.plan, inputs={"shots": []}, requirements={}, input_frames=frames
            )
            self.executor.run_plan(filter_plan, check_event)
        return shot_frames

    def _emit_audio(self, index: int, frames: range) -> None:
        fps, audio = self.plan.video_spec.fps, self._rendered_shots[index].audio
        if audio:
            skipped_seconds = (frames.start - self._shots[index].frames.start) / fps
            audio = audio._replace(start_seconds=audio.start_seconds + skipped_seconds)
        boundaries = [*frames[:: round(AUDIO_CHUNK_SECONDS * fps)], frames.stop]
        for start, wav in zip(boundaries, iter_wav_chunks(audio, boundaries, fps), strict=False):
            self.on_event(AudioChunk(wav, start - self.plan.inputs["frames"].start))

    def _emit_shot(self, index: int) -> None:
        self._save_checkpoint()
        shot = self._shots[index]
        frames = self._get_output_frames(shot)
        if self.plan.inputs["has_clip_audio"]:
            self._emit_audio(index, frames)
        next_frame = None
        if shot.dissolve_count:
            next_frame = self._read_frame((index + 1) % len(self._shots), 0)
        images = self._read_frames(
            index, range(frames.start - shot.frames.start, frames.stop - shot.frames.start)
        )
        for frame_index, image in zip(frames, images, strict=True):
            weight = shot.get_dissolve_weight(frame_index)
            output_index = frame_index - self.plan.inputs["frames"].start
            output_image = Image.blend(image, next_frame, weight) if next_frame else image
            self.on_event(ImageGenerated(output_index, output_image))
            self.on_event(
                Progress("Joining", output_index + 1, self.plan.video_spec.frame_count, "frames")
            )


def _create_preview_frames(shot: StoryboardShot, plan: ExecutionPlan[Any]) -> ShotFrames:
    """Show a generated scene's first image, or else its prompt, fading into its end image."""
    size = plan.video_spec.size
    first_image = plan.inputs.get("image") or create_text_card(plan.job.title, size)
    last_image = plan.inputs.get("end_image", first_image)
    last_index = max(shot.rendered_frame_count - 1, 1)
    return ShotFrames(
        lambda frames: (
            Image.blend(first_image, last_image, (shot.continues + index) / last_index)
            for index in frames
        )
    )
