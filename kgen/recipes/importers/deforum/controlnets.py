"""Converts Deforum's ControlNet units to a recipe's `control` and `control_image`."""

import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from kgen.recipes.controls import MAX_CONTROLS, MAX_WEIGHT, Control
from kgen.recipes.importers.deforum.settings import DeforumSettings

# Early versions had one unit, with the prefix `controlnet`.
_UNIT_SWITCH = re.compile(r"(cn_\d+|controlnet)_enabled")
# The control images that kgen computes, with a regex for the preprocessor or model name.
_KINDS = {"depth": r"depth(?!_hand)|midas|zoe|leres", "edges": r"canny"}
_IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg", ".webp", ".bmp"
# Settings with no counterpart: the value that kgen behaves like, and the explanation.
_FIXED_SCHEDULES = {
    "guidance_start": (0, "a control applies from the first denoising step"),
    "guidance_end": (1, "a control applies up to the last denoising step"),
}
_CANNY_THRESHOLDS = {"threshold_a": 100, "threshold_b": 200}


class _Unit(NamedTuple):
    prefix: str
    control: Control
    image: str | None


def _get_name(settings: DeforumSettings, key: str) -> str:
    """Return a preprocessor or model name without its hash, or "" for None."""
    return (
        re.sub(r" \[\w+\]$", "", str(settings.get_value(key))) if settings.is_enabled(key) else ""
    )


def _find_kind(name: str) -> str | None:
    return next((kind for kind in _KINDS if re.search(_KINDS[kind], name.casefold())), None)


def _read_weight(settings: DeforumSettings, key: str) -> float:
    values = settings.get_curve(key, default=1).values
    weight = round(float(np.clip(values.mean(), 0, MAX_WEIGHT)), 3)
    if np.ptp(values):
        settings.report_unsupported(
            key, f"a control has one weight, so the schedule's mean {weight:g} is used"
        )
    elif not 0 <= values[0] <= MAX_WEIGHT:
        settings.report_unsupported(
            key, f"a control's weight is from 0 to {MAX_WEIGHT}, so {weight:g} is used"
        )
    return weight


def _report_fixed_settings(settings: DeforumSettings, prefix: str, kind: str) -> None:
    for name, (value, reason) in _FIXED_SCHEDULES.items():
        if (settings.get_curve(f"{prefix}_{name}", default=value).values != value).any():
            settings.report_unsupported(f"{prefix}_{name}", reason)
    if kind == "edges" and settings.is_enabled(f"{prefix}_module"):
        for name, value in _CANNY_THRESHOLDS.items():
            if settings.get_integer(f"{prefix}_{name}", default=value) != value:
                settings.report_unsupported(
                    f"{prefix}_{name}", f"kgen's Canny threshold is {value}"
                )
    if settings.get_value(f"{prefix}_control_mode", default="Balanced") != "Balanced":
        settings.report_unsupported(
            f"{prefix}_control_mode", "kgen's controls are balanced; adjust the weight"
        )
    if settings.is_enabled(f"{prefix}_guess_mode"):
        settings.report_unsupported(f"{prefix}_guess_mode", "kgen has no guess mode")
    if settings.get_value(f"{prefix}_mask_vid_path"):
        settings.report_unsupported(
            f"{prefix}_mask_vid_path", "a control applies to the whole frame"
        )
    if model_name := _get_name(settings, f"{prefix}_model"):
        settings.report_unsupported(
            f"{prefix}_model",
            f"the model's default {kind} ControlNet is used; for {model_name}, write {kind}=FILE",
        )


def _read_input(settings: DeforumSettings, prefix: str, kind: str, directory: Path) -> str | None:
    """Return the unit's input image, or None to compute the control image from each frame."""
    key = f"{prefix}_vid_path"
    if settings.is_enabled(f"{prefix}_loopback_mode") or not settings.get_value(key):
        return None
    if PureWindowsPath(str(settings.get_value(key))).suffix.lower() not in _IMAGE_SUFFIXES:
        settings.report_unsupported(
            key,
            f"the {kind} control follows the animation's own frames; to follow a video, use "
            f"`kgen vid2vid --control {kind}`",
        )
    elif not settings.is_enabled(f"{prefix}_module"):
        settings.report_unsupported(
            key, f"for a precomputed map, set `control_image` and write {kind}=NETWORK"
        )
    elif image := settings.find_file(
        key, directory, role="the control image", recipe_key="control_image"
    ):
        settings.warnings.append(
            f"{key} guides the first frame only; later frames follow their own {kind}"
        )
        if not str(settings.get_value(f"{prefix}_resize_mode", default="Inner")).startswith(
            "Inner"
        ):
            settings.report_unsupported(
                f"{prefix}_resize_mode", "a control image is cropped to cover the frame"
            )
        return image
    return None


def _read_unit(settings: DeforumSettings, prefix: str, directory: Path) -> _Unit | None:
    preprocessor, model_name = (
        _get_name(settings, f"{prefix}_{key}") for key in ("module", "model")
    )
    if not (kind := _find_kind(preprocessor or model_name)):
        reason = (
            f"it uses {preprocessor or model_name}"
            if preprocessor or model_name
            else "it names no ControlNet"
        )
        settings.report_unsupported(
            f"{prefix}_enabled",
            f"{reason}, and `control` computes only depth and edges; give any other map with "
            "`control: KIND=NETWORK` and `control_image`",
        )
        return None
    control = Control(kind, "", _read_weight(settings, f"{prefix}_weight"))
    if not control.weight:
        settings.report_unsupported(f"{prefix}_enabled", "its weight is 0")
        return None
    _report_fixed_settings(settings, prefix, kind)
    return _Unit(prefix, control, _read_input(settings, prefix, kind=kind, directory=directory))


def read_controls(settings: DeforumSettings, directory: Path) -> dict[str, Any]:
    """Return the control keys for a recipe in `directory`, and report unsupported settings."""
    units: list[_Unit] = []
    for enabled_match in filter(None, map(_UNIT_SWITCH.fullmatch, settings.get_keys())):
        if settings.is_enabled(enabled_match[0]) and len(units) == MAX_CONTROLS:
            settings.report_unsupported(
                enabled_match[0], f"a recipe has at most {MAX_CONTROLS} controls"
            )
        elif settings.is_enabled(enabled_match[0]) and (
            unit := _read_unit(settings, enabled_match[1], directory)
        ):
            units.append(unit)
    if not units:
        return {}
    keys: dict[str, Any] = {"control": [str(unit.control) for unit in units]}
    if all(unit.image for unit in units):
        return keys | {"control_image": [unit.image for unit in units]}
    for unit in units:
        if unit.image:
            settings.report_unsupported(
                f"{unit.prefix}_vid_path", "`control_image` needs one for every control"
            )
    return keys
