"""The recipe of an animation."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from kgen.errors import InputError
from kgen.recipes.annotations import AuxiliaryModelName, InputFile, MayChangeOnResume
from kgen.recipes.cameras import Camera
from kgen.recipes.curves import EasingName
from kgen.recipes.fields import Codec, Fps, Seed, Steps, Text, UnitInterval
from kgen.recipes.jobs import DiffusionJob
from kgen.recipes.prompts.styles import StyleName
from kgen.recipes.schedule import Schedule, ScheduleField
from kgen.recipes.shots import SceneSource

DEFAULT_SCENE_SECONDS = 4
MAX_FRAMES = 500_000
MAX_TERMS = 100_000_000  # Expression terms, summed over all schedules and frames.
# A scene inherits these keys from the recipe unless it sets them.
SCENE_KEYS = ("style", "negative", "strength", "guidance", "steps", "transition")

Seconds = Annotated[float, Field(ge=0, le=86_400)]


class Scene(SceneSource):
    # None continues the previous scene's prompt.
    prompt: Annotated[Text | None, MayChangeOnResume] = None
    camera: Annotated[Camera, MayChangeOnResume] = ()
    speed: Annotated[ScheduleField, MayChangeOnResume] = Schedule(1)
    ease: Annotated[EasingName | None, MayChangeOnResume] = None
    # None if `beats` gives the length. Read it through `AnimationJob.get_scene_seconds`.
    seconds: Annotated[Annotated[Seconds, Field(gt=0)] | None, MayChangeOnResume] = (
        DEFAULT_SCENE_SECONDS
    )
    beats: Annotated[float | None, Field(gt=0, le=1_000_000), MayChangeOnResume] = None
    style: Annotated[StyleName | None, MayChangeOnResume] = None
    negative: Annotated[Text | None, MayChangeOnResume] = None
    strength: Annotated[ScheduleField | None, MayChangeOnResume] = None
    guidance: Annotated[ScheduleField | None, MayChangeOnResume] = None
    steps: Annotated[Steps | None, MayChangeOnResume] = None
    transition: Annotated[Seconds | None, MayChangeOnResume] = None
    cut: Annotated[bool, MayChangeOnResume] = False
    image: Annotated[Path | None, InputFile, MayChangeOnResume] = None
    seed: Annotated[Seed | None, MayChangeOnResume] = None
    anchor: Annotated[bool | None, MayChangeOnResume] = None
    end_image: Annotated[Path | None, InputFile, MayChangeOnResume] = None

    @model_validator(mode="before")
    @classmethod
    def _unset_default_seconds(cls, values: Any) -> Any:
        has_beats = isinstance(values, dict) and values.get("beats") is not None
        return {"seconds": None} | values if has_beats else values

    @model_validator(mode="after")
    def _check_exclusive_keys(self) -> Self:
        if self.beats and self.seconds:
            raise InputError("`beats` and `seconds` both set the scene's length; remove one")
        if self.anchor and self.cut:
            raise InputError("`anchor` starts the scene without a cut; remove `anchor` or `cut`")
        return self

    @property
    def starts_shot(self) -> bool:
        """Whether the scene starts from its own image instead of from the previous frame."""
        return bool(self.cut or self.anchor or self.image)

    @property
    def schedules(self) -> list[tuple[str, Schedule]]:
        """The scene's schedules, each with its key."""
        scene_schedules = [(key, getattr(self, key)) for key in ("speed", "strength", "guidance")]
        speeds = [("camera", speed) for move in self.camera for speed in move.values()]
        return [(key, schedule) for key, schedule in scene_schedules + speeds if schedule]


def _count_schedule_terms(scene: Scene) -> int:
    return sum(schedule.term_count for _, schedule in scene.schedules) + len(scene.camera)


class AnimationJob(DiffusionJob):
    task: Literal["animate"] = "animate"
    fps: Fps = 24
    fov: Annotated[float | None, Field(ge=5, le=120)] = None
    image: Annotated[Path | None, InputFile] = None
    depth: Annotated[str | None, AuxiliaryModelName] = None
    audio: Annotated[Path | None, InputFile, MayChangeOnResume] = None
    audio_start: Annotated[Seconds | None, MayChangeOnResume] = None
    bpm: Annotated[float | None, Field(ge=1, le=1000), MayChangeOnResume] = None
    codec: Annotated[Codec | None, MayChangeOnResume] = None
    loop: Annotated[bool, MayChangeOnResume] = False
    style: Annotated[StyleName | None, MayChangeOnResume] = None
    negative: Annotated[Text | None, MayChangeOnResume] = None
    literal: Annotated[bool | None, MayChangeOnResume] = None
    steps: Annotated[Steps | None, MayChangeOnResume] = None
    strength: Annotated[ScheduleField, MayChangeOnResume] = Schedule(0.35)
    guidance: Annotated[ScheduleField | None, MayChangeOnResume] = None
    cadence: Annotated[int | None, Field(ge=1, le=60), MayChangeOnResume] = None
    transition: Annotated[Seconds, MayChangeOnResume] = 1
    arrival: UnitInterval = 0.75
    colour_hold: UnitInterval = 0.5
    scenes: Annotated[tuple[Scene, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if sum(map(self.get_scene_seconds, self.scenes)) * self.fps > MAX_FRAMES:
            raise InputError(f"the video is past the limit of {MAX_FRAMES} frames; split it")
        term_seconds = sum(
            _count_schedule_terms(scene) * self.get_scene_seconds(scene)
            for scene in self.resolve_scenes()
        )
        if term_seconds * self.fps > MAX_TERMS:
            raise InputError(
                f"the schedules are past the limit of {MAX_TERMS} terms over all frames; shorten "
                "them or split the video"
            )
        return self

    @property
    def produces_video(self) -> bool:
        return True

    @property
    def title(self) -> str:
        return self.scenes[0].prompt or "film"

    @property
    def is_storyboard(self) -> bool:
        return not all(scene.is_camera_move for scene in self.scenes)

    @property
    def start_seconds(self) -> float:
        """The value of `time` at frame 0, which is later in a storyboard's shots."""
        return 0

    def get_scene_seconds(self, scene: Scene) -> float:
        if not scene.beats:
            return scene.seconds or DEFAULT_SCENE_SECONDS
        if not self.bpm:
            raise InputError("a scene's `beats` needs a tempo; set `bpm` in the recipe")
        return scene.beats * 60 / self.bpm

    def resolve_scenes(self) -> list[Scene]:
        """Return the scenes with their inherited prompts and recipe-level values filled in."""
        resolved_scenes, prompt = [], None
        for scene in self.scenes:
            prompt = prompt if scene.prompt is None else scene.prompt
            inherited_values = {
                key: getattr(self, key) for key in SCENE_KEYS if getattr(scene, key) is None
            }
            resolved_scenes.append(scene.model_copy(update=inherited_values | {"prompt": prompt}))
        return resolved_scenes
