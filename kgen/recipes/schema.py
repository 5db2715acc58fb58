"""Descriptions of the recipe keys, and the JSON Schema that editors use to validate recipes."""

from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter

from kgen.recipes import shots
from kgen.recipes.animation import AnimationJob, Scene
from kgen.recipes.cameras import PRESETS, Velocity
from kgen.recipes.curves import EASING_CURVES
from kgen.recipes.fields import MAX_GUIDANCE_SCALE, FrozenModel
from kgen.recipes.importers.key_aliases import REPEATABLE_KEYS
from kgen.recipes.prompts.styles import load_styles
from kgen.recipes.schedule import Schedule

type Schema = dict[str, Any]

DESCRIPTIONS = {
    "model": "A name from `kgen list models`, a Hub repository, a directory or a checkpoint file",
    "vae": "A VAE to replace the model's",
    "lora": "A LoRA as `FILE` or `FILE:0.8`, or a list of these",
    "embedding": "A textual inversion's file, or a list of these. A prompt refers to it by name",
    "control": "`depth`, `edges` or a ControlNet, with `:0.8` for a weight, or a list of these",
    "control_image": "The control image for a shot's first frame, or a list of these",
    "reference": "An image whose subject or style to keep, with `:0.8` for a weight, or a list",
    "reference_mode": "What to take from `reference`: `subject`, the default, or `style`",
    "ip_adapter": "The IP-Adapter that reads `reference`: `plain`, `plus` or a file",
    "pipeline_arg": "`KEY=VALUE` for a stock diffusers pipeline's call, or a list of these",
    "size": "Such as `854x480`. By default 640x640, or the model's own size if that is smaller",
    "aspect": "An aspect ratio such as `16:9`, instead of `size`",
    "seed": "Random if not given, or -1",
    "sampler": "A name from `kgen list samplers`",
    "spacing": "Timestep spacing: leading, or trailing for Lightning and other distilled models",
    "shift": "Flow-matching timestep shift, by default the model's. It applies to a shot's first "
    "frame",
    "clip_skip": "Which of CLIP's layers to read, counting from the last, as model sites do",
    "translate": "Whether to translate prompts into English. By default, only non-Latin scripts",
    "literal": "Read brackets, wildcards, BREAK and tags as plain text",
    "fast": "Much faster, for a slightly different image",
    "exact": "No approximation: every step runs the whole denoiser",
    "fps": "Frames per second, also as `30000/1001`",
    "fov": "The field of view across the longer side, in degrees. By default 55",
    "image": "The first frame, cropped to fit",
    "depth": "A depth model, `flat`, or a grayscale depth map (white is near) of the first frame. "
    "By default `midas`, or `mini` with that model",
    "audio": "An audio file, trimmed or padded to the video's duration",
    "audio_start": "The time in `audio`, in seconds, at which the video starts",
    "bpm": "Beats per minute. `beat` then follows this grid, from the first frame, with or without "
    "`audio`",
    "loop": "Blend the end into the first frame, so that the video loops seamlessly",
    "codec": "`prores` for ProRes 422 HQ, in a .mov",
    "cadence": "Denoise every Nth frame and warp the rest. Unset: 1, or with `fast`, by the motion",
    "arrival": "How much strength rises during a prompt transition, from 0, which is not at all, "
    "to 1, which regenerates the whole frame",
    "colour_hold": "From 0, where color and sharpness drift freely, to 1, where they match the "
    "scene's reference",
    "scenes": "The scenes, in order",
    "style": "A name from `kgen list styles`",
    "negative": "The negative prompt",
    "steps": "Number of denoising steps, of which a frame runs the fraction `strength`",
    "strength": "Denoising strength of each frame, from 0 to 1; a schedule",
    "guidance": "Classifier-free guidance (CFG) scale, by default the model's; a schedule",
    "transition": "Seconds at a scene's end in which prompt and speed ease into the next; half the "
    "scene at most",
    "prompt": "The text prompt; by default the previous scene's",
    "camera": "A name from `kgen list cameras`, axes such as `{x: 0.1}`, or a list of these, which "
    "add up. By default `static`",
    "speed": "Multiplier of the camera's velocity; a schedule",
    "ease": "`in`, `out` or `in-out`: the camera starts or ends at rest, and moves as far",
    "seconds": "The scene's length, its transition included",
    "beats": "The scene's length in beats of `bpm`, instead of `seconds`",
    "cut": "Start from a newly generated image, with no transition",
    "anchor": "Start from the scene's own image, which the previous scene arrives at without a cut",
    "end_image": "The scene's last frame, cropped to fit",
}
_SCENE_DESCRIPTIONS = DESCRIPTIONS | {
    **shots.DESCRIPTIONS,
    "image": "Cut to this image, cropped to fit, or with `anchor` arrive at it",
    "seed": "For this scene, and those after it until the next cut or anchor",
}
_TEXT = {"type": ["string", "number", "boolean"]}  # Editors parse `no` and `1984` as non-strings.


def _build_suggestion_schema(names: Iterable[str]) -> Schema:
    """Return a schema that suggests `names` but accepts other spellings, such as `Zoom In`."""
    return {"anyOf": [{"enum": list(names)}, {"type": "string"}]}


def _build_schedule_schema(**bounds: float) -> Schema:
    number = {"type": "number", **bounds}
    keyframes = {"type": "object", "additionalProperties": number}
    return {"anyOf": [number, {"type": "string"}, keyframes | {"properties": {"time": keyframes}}]}


def _build_input_schemas() -> dict[str, Schema]:
    """Return schemas for the keys whose input form differs from their pydantic field type."""
    axes = {
        "type": "object",
        "properties": dict.fromkeys(Velocity._fields, _build_schedule_schema()),
        "additionalProperties": False,
    }
    camera_schemas = [_build_suggestion_schema(PRESETS), axes]
    return {
        "camera": {
            "anyOf": [*camera_schemas, {"type": "array", "items": {"anyOf": camera_schemas}}]
        },
        "speed": _build_schedule_schema(),
        "strength": _build_schedule_schema(minimum=0, maximum=1),
        "guidance": _build_schedule_schema(minimum=0, maximum=MAX_GUIDANCE_SCALE),
        "fps": {"type": ["number", "string"], "minimum": 1, "maximum": 240},
        "size": {"type": "string"},
        "aspect": {"type": ["string", "number"]},
        **{
            key: {"type": ["string", "array"], "items": {"type": "string"}}
            for key in REPEATABLE_KEYS
        },
        "reference_mode": _build_suggestion_schema(("subject", "style")),
        "ease": {"anyOf": [_build_suggestion_schema(EASING_CURVES), {"type": "boolean"}]},
        "style": _build_suggestion_schema(load_styles()),
        "prompt": _TEXT,
        "negative": _TEXT,
    }


def _build_object_schema(
    model: type[FrozenModel], overrides: dict[str, Schema], descriptions: dict[str, str]
) -> Schema:
    properties = {}
    for key in filter(model.model_fields.__contains__, descriptions):
        field = model.model_fields[key]
        field_schema = overrides.get(key) or TypeAdapter(field.rebuild_annotation()).json_schema()
        default = field.default.source if isinstance(field.default, Schedule) else field.default
        properties[key] = field_schema | {"description": descriptions[key]}
        if type(default) in (int, float):
            properties[key]["default"] = default
    return {"type": "object", "properties": properties, "additionalProperties": False}


def build_recipe_schema() -> Schema:
    overrides = _build_input_schemas()
    scenes = {
        "type": "array",
        "minItems": 1,
        "items": _build_object_schema(Scene, overrides, _SCENE_DESCRIPTIONS),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "kgen recipe",
        **_build_object_schema(AnimationJob, overrides | {"scenes": scenes}, DESCRIPTIONS),
        "required": ["scenes"],
    }
