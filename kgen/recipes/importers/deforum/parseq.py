"""Conversion of a Parseq manifest, which has per-frame values, to Deforum settings."""

import itertools
import json
import re
from typing import Any

import numpy as np

from kgen.errors import InputError
from kgen.recipes.animation import MAX_FRAMES
from kgen.recipes.importers.deforum.curves import Curve

_3D_MOTION_KEYS = "translation_z", "rotation_3d_x", "rotation_3d_y", "rotation_3d_z"
# Parseq stores these as absolute values, with the per-frame difference under `_delta`.
_MOTION_KEYS = "angle", "zoom", "translation_x", "translation_y", *_3D_MOTION_KEYS
_SCHEDULES = {
    "strength": "strength_schedule",
    "scale": "cfg_scale_schedule",
    "fov": "fov_schedule",
    "noise": "noise_schedule",
    "contrast": "contrast_schedule",
    "antiblur_amount": "amount_schedule",
}
_WEIGHT = re.compile(r"(?<=:) *(-?\d{1,3}(?:\.\d+)?(?:e-\d+)?)(?= *\))")
_BLEND_WEIGHT = re.compile(r": *(-?\d{1,3}(?:\.\d+)?(?:e-\d+)?)\s*$")
_OUTPUT_HINT = "paste Parseq's Output, which has rendered_frames"


def _parse_blend_weight(part: str) -> float:
    return float(match[1]) if (match := _BLEND_WEIGHT.search(part)) else 1


def _select_dominant_prompt(prompt: str) -> str:
    """Keep the highest-weighted term of a Parseq blend, such as `a lake:0.7 AND a hill:0.3`."""
    return " --neg ".join(
        _BLEND_WEIGHT.sub("", max(re.split(r"\bAND\b", side), key=_parse_blend_weight)).strip()
        for side in prompt.split("--neg")
    )


def _group_prompts(texts: list[str], warnings: list[str]) -> dict[str, str]:
    """Return the prompts by start frame, with a new entry wherever the text changes.

    Weights that vary within an entry are replaced by their means.
    """
    prompts = {}
    start = 0
    for _, group in itertools.groupby(
        map(_select_dominant_prompt, texts), lambda text: _WEIGHT.sub("0", text)
    ):
        group_texts = list(group)
        means = iter(np.array([_WEIGHT.findall(text) for text in group_texts], float).mean(0))
        prompts[str(start)] = _WEIGHT.sub(lambda _: f"{next(means):.3g}", group_texts[0])  # noqa: B023
        start += len(group_texts)
    if len(set(texts)) > len(set(prompts.values())) or any(" AND " in text for text in texts):
        warnings.append(
            "not carried over: Parseq's changing weights (a scene has the strongest prompt, with "
            "each word's mean weight)"
        )
    return prompts


def _convert_manifest(
    manifest: dict[str, Any], base_settings: dict[str, Any], warnings: list[str]
) -> dict[str, Any]:
    rendered_frames = sorted(manifest["rendered_frames"], key=lambda frame: frame["frame"])
    frame_numbers = [frame["frame"] for frame in rendered_frames]
    first_frame = rendered_frames[0]
    options = manifest.get("options", {})
    overrides: dict[str, Any] = {}
    if not base_settings or base_settings.get("parseq_non_schedule_overrides"):
        timing = {"fps": options.get("output_fps"), "diffusion_cadence": options.get("cadence")}
        overrides = {"max_frames": frame_numbers[-1] + 1} | {
            key: n for key, n in timing.items() if n
        }
    frame_count = int((base_settings | overrides)["max_frames"])
    if not 1 <= frame_count <= MAX_FRAMES:
        return overrides  # DeforumSettings rejects this frame count

    def interpolate_series(name: str) -> Any:
        values = np.interp(
            np.arange(frame_count), frame_numbers, [float(frame[name]) for frame in rendered_frames]
        )
        return np.asarray_chkfinite(values)

    uses_deltas = base_settings.get("parseq_use_deltas", True)
    for name in first_frame.keys() & set(_MOTION_KEYS):
        if f"{name}_delta" in first_frame or not uses_deltas:
            overrides[name] = Curve(interpolate_series(f"{name}_delta" if uses_deltas else name))
        else:
            values = interpolate_series(name)
            steps = np.diff(values, prepend=values[0])
            overrides[name] = Curve(steps + (1 if name == "zoom" else 0))
    overrides |= {
        key: Curve(interpolate_series(name))
        for name, key in _SCHEDULES.items()
        if name in first_frame
    }
    if "seed" in first_frame:
        overrides["seed"] = first_frame["seed"]
    if "deforum_prompt" in first_frame:
        source_indices = (np.searchsorted(frame_numbers, np.arange(frame_count), "right") - 1).clip(
            0
        )
        overrides["animation_prompts"] = _group_prompts(
            [rendered_frames[n]["deforum_prompt"] for n in source_indices], warnings
        )
    if not base_settings:
        has_3d_motion = any(
            overrides[name].values.any() for name in overrides.keys() & set(_3D_MOTION_KEYS)
        )
        overrides["animation_mode"] = mode = "3D" if has_3d_motion else "2D"
        warnings.append(f"Parseq gives no size or mode, so the recipe has 512x512 and {mode} moves")
    mode = (base_settings | overrides).get("animation_mode", "2D")
    inactive_keys = {"2D": _3D_MOTION_KEYS, "3D": ("angle", "zoom")}.get(mode, ())
    for name in sorted(
        first_frame.keys() - {*_MOTION_KEYS, *_SCHEDULES, "frame", "deforum_prompt"}
        | {*inactive_keys}
    ):
        is_derived = name.endswith(("_delta", "_pc")) or name.startswith(
            ("prompt_weight", "subseed")
        )
        if not is_derived and any(
            frame.get(name) != first_frame.get(name) for frame in rendered_frames
        ):
            warnings.append(f"not carried over: Parseq's changes of {name}")
    return overrides


def apply_parseq_manifest(values: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
    """Return Deforum settings with a Parseq manifest's values overriding their schedules.

    `values` is either a standalone manifest or settings with an optional `parseq_manifest`.
    """
    is_standalone = "max_frames" not in values and values.keys() & {"rendered_frames", "keyframes"}
    manifest, base_settings = (
        (values, {}) if is_standalone else (values.get("parseq_manifest") or "", values)
    )
    if isinstance(manifest, str) and not manifest.lstrip().startswith("{"):
        if manifest.strip():
            warnings.append(f"not carried over: parseq_manifest (it is an address; {_OUTPUT_HINT})")
        return values
    try:
        manifest = json.loads(manifest, strict=False) if isinstance(manifest, str) else manifest
        return base_settings | _convert_manifest(manifest, base_settings, warnings)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise InputError(f"the Parseq manifest is not whole; {_OUTPUT_HINT}") from None
