"""Assembly of a recipe from Deforum settings."""

from pathlib import Path
from typing import Any

import yaml

from kgen.core.types import Size, normalize_name
from kgen.errors import InputError, Location
from kgen.recipes.animation import AnimationJob
from kgen.recipes.importers.deforum.controlnets import read_controls
from kgen.recipes.importers.deforum.curves import Curve
from kgen.recipes.importers.deforum.motion import convert_2d_motion, convert_3d_motion
from kgen.recipes.importers.deforum.prompts import read_prompts
from kgen.recipes.importers.deforum.settings import DeforumSettings
from kgen.recipes.importers.sampler_aliases import resolve_sampler_alias
from kgen.recipes.yaml_loader import MAX_DOCUMENT_BYTES, MAX_VALUES, validate_as

# Deterministic samplers only: fresh noise at each step would override the warped noise.
_SAMPLERS = "euler", "ddim", "unipc", "dpmpp-2m", "dpmpp-2m-karras"
# The key with the audio path, for each value of `add_soundtrack`.
_AUDIO_PATH_KEYS = {"file": "soundtrack_path", "init-video": "video_init_path"}


def _convert_job_keys(
    settings: DeforumSettings, size: Size, fps: int, directory: Path
) -> dict[str, Any]:
    raw_sampler = str(settings.get_value("sampler", default="euler"))
    if (sampler := normalize_name(resolve_sampler_alias(raw_sampler))) not in _SAMPLERS:
        settings.report_unsupported(
            "sampler", f"{raw_sampler} is replaced by the model's most stable sampler"
        )
    has_depth = settings.get_value("animation_mode") == "3D" and settings.is_enabled(
        "use_depth_warping", default=True
    )
    controls = read_controls(settings, directory)
    if not has_depth and any(
        control.startswith("depth") for control in controls.get("control", ())
    ):
        has_depth = True
        settings.warnings.append(
            "the depth `control` needs estimated depth, so pans and zooms get parallax; for "
            "Deforum's flat motion, delete that control and set `depth: flat`"
        )
    image = audio = None
    if settings.is_enabled("use_init"):
        settings.report_unsupported("strength", "the first frame is the unmodified image")
        image = settings.find_file(
            "init_image", directory, role="the first frame's image", recipe_key="image"
        )
    audio_key = _AUDIO_PATH_KEYS.get(normalize_name(str(settings.get_value("add_soundtrack"))))
    if audio_key:
        role = (
            "the soundtrack" if audio_key == "soundtrack_path" else "the video with the soundtrack"
        )
        audio = settings.find_file(audio_key, directory, role=role, recipe_key="audio")
    elif settings.is_enabled("add_soundtrack"):
        settings.report_unsupported("add_soundtrack", "name the audio file under `audio`")
    cadence = settings.get_integer("diffusion_cadence", default=1)
    return {
        "size": str(size),
        "fps": fps,
        "seed": settings.seed if settings.seed >= 0 else None,
        "image": image,
        "audio": audio,
        **controls,
        "depth": None if has_depth else "flat",
        "sampler": sampler if sampler in _SAMPLERS else None,
        "steps": settings.get_integer("steps", default=25),
        "cadence": None if cadence == 1 else cadence,
        "transition": 0,  # Deforum switches prompts at the keyframe, without blending.
        "arrival": 0,  # Deforum does not raise the strength at a prompt change.
    }


def _convert_scenes(settings: DeforumSettings, size: Size, fps: int) -> list[dict[str, Any]]:
    mode = settings.get_value("animation_mode", default="2D")
    axes: dict[str, Curve] = {}
    if mode in ("2D", "3D"):
        axes = (convert_2d_motion if mode == "2D" else convert_3d_motion)(settings, size, fps)
    else:
        settings.report_unsupported(
            "animation_mode", f"kgen has no {mode} mode, so the camera stands still"
        )
    # Deforum's strength is the fraction of the image that is preserved, so it is inverted.
    strength = settings.get_curve("strength_schedule", default=0.65, transform="1 - v")
    if strength.values.min() < 0 or strength.values.max() > 1:
        strength = strength.apply_expression("min(max(v, 0), 1)")
    guidance_scale = settings.get_curve("cfg_scale_schedule", "scale", default=7)

    prompts = read_prompts(settings)
    scenes = []
    for (start, prompt_pair), end in zip(
        prompts.items(), [*list(prompts)[1:], settings.frame_count], strict=True
    ):
        camera = {
            axis: speed
            for axis, curve in axes.items()
            if (speed := curve.to_scene_schedule(start, end, fps))
        }
        scenes.append(
            prompt_pair._asdict()
            | {
                "seconds": round((end - start) / fps, 6),
                "camera": camera or "static",
                "strength": strength.to_scene_schedule(start, end, fps),
                "guidance": guidance_scale.to_scene_schedule(start, end, fps),
            }
        )
    return scenes


def _drop_none_values(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def convert_settings(path: Path, directory: Path) -> tuple[str, list[str]]:
    """Return the YAML text of a recipe to be saved in `directory`, and conversion warnings."""
    settings = DeforumSettings(path)
    size = Size(
        settings.get_integer("W", "width", default=512),
        settings.get_integer("H", "height", default=512),
    )
    if not settings.get_value("fps"):
        settings.warnings.append("the file gives no fps, so the recipe has Deforum's default of 15")
    fps = settings.get_integer("fps", default=15)

    def format_location(location: Location) -> str:
        return f"{path}: {location[-1] if location else 'settings'}"

    recipe = _drop_none_values(_convert_job_keys(settings, size, fps=fps, directory=directory))
    # Validate size and fps before the scene conversion divides by them.
    validate_as(AnimationJob, recipe | {"scenes": [{}]}, format_location)
    scenes = _convert_scenes(settings, size, fps)
    for key in ("negative", "strength", "guidance"):
        if all(scene[key] == scenes[0][key] for scene in scenes):
            recipe[key] = scenes[0][key]
            scenes = [scene | {key: None} for scene in scenes]
    recipe = _drop_none_values(recipe) | {"scenes": list(map(_drop_none_values, scenes))}
    validate_as(AnimationJob, recipe, format_location)

    settings.report_remaining_settings()
    warnings = [
        " ".join(filter(str.isprintable, warning.split()))
        for warning in dict.fromkeys(settings.warnings)
    ]
    header = "".join(f"# {line}\n" for line in ["Converted from Deforum's settings.", *warnings])
    body = yaml.safe_dump(
        recipe, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100
    )
    if len(body.encode()) > MAX_DOCUMENT_BYTES or body.count(":") > MAX_VALUES:
        raise InputError(
            f"{path} gives a recipe past the limit of a recipe's size; split the animation"
        )
    return f"{header}\n{body}", warnings
