"""The scene keys that make a recipe a storyboard."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from kgen.core.types import resolve_choice
from kgen.recipes.annotations import InputFile, MayChangeOnResume, ModelName
from kgen.recipes.fields import FrozenModel

GENERATION_TASKS = "txt2vid", "img2vid"
DESCRIPTIONS = {
    "task": "Generate the scene with a video model. `img2vid` starts from the scene's `image`, or "
    "else from the frame before it",
    "model": "The video model of a scene with a `task`; by default the recipe's, or kandinsky6",
    "video": "A video file or a directory of frames, cropped and resampled to fit. By default the "
    "scene has its length",
}

GenerationTask = Annotated[
    Literal["txt2vid", "img2vid"],
    BeforeValidator(lambda raw_value: resolve_choice(str(raw_value), GENERATION_TASKS, "task")),
]


class SceneSource(FrozenModel):
    """Where a scene's frames come from. With none of these keys, it is a camera move."""

    task: Annotated[GenerationTask | None, MayChangeOnResume] = None
    model: Annotated[str | None, ModelName, MayChangeOnResume] = None
    video: Annotated[Path | None, InputFile, MayChangeOnResume] = None

    @model_validator(mode="before")
    @classmethod
    def _default_to_file_length(cls, values: Any) -> Any:
        is_file = isinstance(values, dict) and values.get("video")
        return {"seconds": None} | values if is_file else values

    @property
    def is_camera_move(self) -> bool:
        return not (self.task or self.model or self.video)
