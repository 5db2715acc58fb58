"""Reader for Deforum settings of any version, with warnings for unsupported features."""

import json
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from kgen.errors import InputError
from kgen.recipes.animation import MAX_FRAMES
from kgen.recipes.importers.comfyui import WORKFLOW_ERROR_MESSAGE, is_workflow
from kgen.recipes.importers.deforum.curves import Curve, parse_curve
from kgen.recipes.importers.deforum.parseq import apply_parseq_manifest
from kgen.recipes.yaml_loader import read_bytes

MAX_SETTINGS_BYTES = 50_000_000  # Parseq writes out every frame

# Regexes for the keys that enable unsupported features, and each feature's description.
_UNSUPPORTED = {
    r"use_looper": "guided images",
    r"hybrid_(motion|composite)": "hybrid video",
    r"use_(noise_)?mask(_video)?": "masks",
    r"optical_flow_(cadence|redo_generation)": "optical flow",
    r"enable_\w+_scheduling": "schedule of this kind",
    r"enable_perspective_flip|flip_2d_perspective": "perspective flip",
    r"diffusion_redo": "repeated denoising",
    r"color_force_grayscale": "forced grayscale",
    r"tiling|restore_faces|r_upscale_video|frame_interpolation_engine": "such post-processing",
    r"shake_name": "shake presets; add the move `live`",
    r"keyframe_distribution": "uneven cadence",
    r"(clip|aesthetics|colormatch|exposure|mean|var|init_mse|blue)_scale": "extra guidance",
}
# Unsupported schedules, and the value at which each has no effect.
_NEUTRAL_SCHEDULE_VALUES = {"noise_schedule": 0, "contrast_schedule": 1, "amount_schedule": 0}


class DeforumSettings:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.warnings: list[str] = []
        try:
            self._values = json.loads(read_bytes(path, MAX_SETTINGS_BYTES), strict=False)
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path} is no Deforum settings file, which is JSON: {error}"
            ) from None
        if isinstance(self._values, dict):
            try:
                self._values = apply_parseq_manifest(self._values, self.warnings)
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
        if not isinstance(self._values, dict) or "max_frames" not in self._values:
            if is_workflow(self._values):
                raise InputError(f"{path} is {WORKFLOW_ERROR_MESSAGE}")
            raise InputError(f"{path} has no max_frames, so it is no Deforum settings file")
        self.frame_count = self.get_integer("max_frames", default=0)
        if not 1 <= self.frame_count <= MAX_FRAMES:
            raise InputError(f"{path}: max_frames should be from 1 to {MAX_FRAMES}")
        self.seed = self.get_integer("seed", default=-1)

    def get_value(self, *names: str, default: Any = None) -> Any:
        """Return the first nonempty value among `names`, which vary between Deforum versions."""
        values = (self._values.get(name) for name in names)
        return next((value for value in values if value not in (None, "", [], {})), default)

    def get_keys(self) -> list[str]:
        return list(self._values)

    def find_file(self, key: str, directory: Path, role: str, recipe_key: str) -> str | None:
        """Return the file that `key` names, relative to `directory`, or report `role` as missing.

        The path may come from another machine, so the settings' directory is also searched.
        """
        raw_path = str(self.get_value(key, default="")).strip(' "')
        name = PureWindowsPath(raw_path).name
        for path in (self.path.parent / raw_path, self.path.parent / name):
            if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a very long URL)
                return os.path.relpath(path, directory)
        if not raw_path:
            cause = "no file is named"
        elif "://" in raw_path:
            cause = f"{name[:80]} is a URL, which kgen does not download"
        else:
            cause = f"{name[:80]} is neither at its path nor beside the settings"
        self.report_unsupported(
            key, f"{role} is missing: {cause}; name the file under `{recipe_key}`"
        )
        return None

    def get_integer(self, *names: str, default: int) -> int:
        try:
            return int(self.get_value(*names, default=default))
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"{self.path}: {names[0]} should be a whole number") from None

    def is_enabled(self, name: str, default: bool = False) -> bool:
        disabled_values = "false", "none", "off", "0", "0.0"
        return str(self.get_value(name, default=default)).strip().casefold() not in disabled_values

    def get_curve(self, *names: str, default: float, transform: str | None = None) -> Curve:
        text = self.get_value(*names, default=default)
        try:
            if isinstance(text, Curve):
                curve = text
            else:
                schedule_text = text if isinstance(text, str) else f"0:({text})"
                curve = parse_curve(schedule_text, self.frame_count, max(self.seed, 0))
            if curve.was_malformed:
                self.warnings.append(
                    f"{names[0]} is malformed; it was read as its author seems to have meant"
                )
            return curve.apply_expression(transform) if transform else curve
        except InputError as error:
            raise InputError(f"{self.path}: {names[0]}: {error}") from None

    def report_unsupported(self, name: str, reason: str) -> None:
        self.warnings.append(f"not carried over: {name} ({reason})")

    def report_remaining_settings(self) -> None:
        for name in self._values:
            for pattern, feature in _UNSUPPORTED.items():
                if re.fullmatch(pattern, name) and self.is_enabled(name):
                    self.report_unsupported(name, f"kgen has no {feature}")
        for name, neutral_value in _NEUTRAL_SCHEDULE_VALUES.items():
            if (self.get_curve(name, default=neutral_value).values != neutral_value).any():
                self.report_unsupported(
                    name, "kgen's frames need no added noise, contrast or sharpening"
                )
        if self.get_value("seed_behavior", default="iter") != "iter":
            self.report_unsupported("seed_behavior", "kgen warps its noise with the camera")
        if self.is_enabled("color_coherence"):
            self.report_unsupported(
                "color_coherence", "kgen matches colors within each scene; see colour_hold"
            )
        if self.get_value("sd_model_name"):
            self.report_unsupported("sd_model_name", "set `model`")
