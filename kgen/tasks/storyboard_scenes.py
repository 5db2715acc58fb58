"""Check the scenes of a storyboard, and resolve the values that they leave unset."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kgen.errors import InputError, error_location
from kgen.media.video_source import VideoSource, to_rational_fps
from kgen.models.catalog import ModelSpec
from kgen.models.checkpoints.checkpoint import find_model
from kgen.recipes.animation import DEFAULT_SCENE_SECONDS, AnimationJob, Scene
from kgen.recipes.schedule import Schedule
from kgen.tasks.events import EventCallback
from kgen.tasks.txt2vid import ClipJob
from kgen.tasks.video_input import open_input_video

_TIMING_KEYS = {"seconds", "beats", "transition", "cut", "anchor"}
_FILE_KEYS = _TIMING_KEYS | {"video"}
_GENERATION_KEYS = _TIMING_KEYS | {"task", "model", "image", "end_image", "seed"}
_GENERATION_KEYS |= {"prompt", "style", "negative", "steps", "guidance"}


def list_changed_keys(value: AnimationJob | Scene) -> list[str]:
    """Compare JSON values, since a replayed job spells out defaults such as `speed: 1`."""
    defaults = type(value).model_construct().model_dump(mode="json")
    values = value.model_dump(mode="json", exclude_none=True)
    return [key for key in values if values[key] != defaults.get(key)]


@contextmanager
def locate_in_scene(scene_index: int, *keys: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (f"scene {scene_index + 1}: {error}",)
        error.location = "scenes", scene_index, *keys, *error.location
        raise


def check_scene_keys(scene: Scene, scene_index: int) -> None:
    kind, keys = ("`video`", _FILE_KEYS) if scene.video else (scene.task, _GENERATION_KEYS)
    with locate_in_scene(scene_index):
        if not kind:
            with error_location("model"):
                raise InputError("`model` needs `task: txt2vid` or `task: img2vid`")
        for key in list_changed_keys(scene):
            if key not in keys or (key, kind) == ("image", "txt2vid"):
                with error_location(key):
                    raise InputError(f"a {kind} scene cannot use `{key}`; remove it")


def open_clip(path: Path, fps: float, on_event: EventCallback) -> VideoSource:
    if path.is_fifo():
        raise InputError(f"{path} is a pipe, and a scene's video is read more than once; save it")
    return open_input_video(path, on_event).resample_fps(to_rational_fps(fps))


def set_file_lengths(job: AnimationJob, clips: dict[int, VideoSource]) -> AnimationJob:
    scenes = list(job.scenes)
    for index, clip in clips.items():
        if not (scenes[index].seconds or scenes[index].beats):
            seconds = DEFAULT_SCENE_SECONDS if clip.is_single_image else clip.frame_count / job.fps
            scenes[index] = scenes[index].model_copy(update={"seconds": seconds})
    return job.model_copy(update={"scenes": tuple(scenes)})


def convert_to_camera_moves(job: AnimationJob) -> AnimationJob:
    """Replace each other scene by a static one between cuts, for the timing and the seeds."""
    scenes = []
    for index, scene in enumerate(job.scenes):
        if not scene.is_camera_move:
            timing = {key: getattr(scene, key) for key in ("seconds", "beats", "seed")}
            scene = Scene.model_construct(
                **timing, strength=Schedule(0), guidance=Schedule(1), cut=True
            )
        elif index and not job.scenes[index - 1].is_camera_move:
            scene = scene.model_copy(update={"cut": True, "anchor": None})
        scenes.append(scene)
    defaults = {"steps": job.steps or 1, "guidance": job.guidance or Schedule(1), "loop": False}
    return job.model_copy(update={"scenes": tuple(scenes)} | defaults)


def get_video_model(name: str) -> ModelSpec | None:
    model = find_model(name)
    return model.video_model or (model if model.video_spec else None)


def resolve_model_names(job: AnimationJob) -> AnimationJob:
    """Name the model of the recipe and of each generated scene, since defaults are configurable."""
    if all(scene.video for scene in job.scenes):
        return job
    default_name = ClipJob(prompt="").model_name
    has_camera_moves = any(scene.is_camera_move for scene in job.scenes)
    recipe_name = job.model or (job.model_name if has_camera_moves else default_name)
    with error_location("model"):
        scene_default = recipe_name if get_video_model(recipe_name) else default_name
    scenes = tuple(
        scene.model_copy(update={"model": scene.model or scene_default}) if scene.task else scene
        for scene in job.scenes
    )
    return job.model_copy(update={"model": recipe_name, "scenes": scenes})
