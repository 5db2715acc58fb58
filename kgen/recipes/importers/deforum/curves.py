"""Deforum's schedule strings, such as `0:(1), 30:(sin(t/10))`, where `t` is the frame number."""

import ast
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgen.errors import InputError
from kgen.recipes.animation import MAX_TERMS
from kgen.recipes.schedule import MAX_EXPRESSION_CHARACTERS, Expression

# Maximum error of the keyframe approximation, relative to a curve's largest absolute value.
TOLERANCE = 0.001
_VARIABLES = "t", "max_f", "s"
# Deforum interpolates only plain decimals to the next keyframe. Any other value, including `0*1`
# and `1e-5`, is held until that keyframe.
_PLAIN_DECIMAL = re.compile(r"[+-]?(\d+|\d*\.\d+)")


def _split_entries(text: str) -> list[str]:
    """Split `text` at the commas outside parentheses."""
    entries = []
    depth = start = 0
    for position, character in enumerate(text + ","):
        if character == "(":
            depth += 1
        elif character == ")":
            depth -= 1
        elif character == "," and (depth <= 0 or position == len(text)):
            entries.append(text[start:position].strip())
            start = position + 1
    return list(filter(None, entries))


def parse_frame_number(key: str, frame_count: int, seed: int = 0) -> int:
    number = Expression(key.strip("\"' ").lstrip("0") or "0", _VARIABLES[1:])(
        max_f=frame_count - 1, s=seed
    )
    if not math.isfinite(number):
        raise InputError(f"{key!r} is no frame number")
    return int(number)


def round_significant(number: float) -> float:
    number = float(f"{number:.5g}") + 0.0
    return int(number) if number.is_integer() else number


@dataclass(frozen=True)
class Curve:
    values: NDArray[np.float64]  # shape (frame_count,)
    # An expression of the frame number `t`, if a single one gives every value.
    formula: str | None = None
    was_malformed: bool = False

    def apply_expression(self, template: str) -> "Curve":
        """Return the curve transformed by `template`, an expression of the value `v`."""
        expression = Expression(template, ("v",))
        values = np.array([expression(v=value) for value in self.values.tolist()])
        if not np.isfinite(values).all():
            raise InputError("it reaches a value that has no meaning")
        formula = re.sub(r"\bv\b", f"({self.formula})", template) if self.formula else None
        return Curve(values, formula)

    def to_scene_schedule(self, start: int, end: int, fps: float) -> Any:
        """Return frames `start:end` as a constant, an expression of seconds, or keyframes."""
        values = self.values[start:end]
        if np.ptp(values) < 1e-12:
            return round_significant(values[0])
        if self.formula:
            frame = f"({fps:g}*t + {start})" if start else f"({fps:g}*t)"
            # The AST round trip removes redundant parentheses.
            text = ast.unparse(ast.parse(re.sub(r"\bt\b", frame, self.formula)))
            if len(text) <= MAX_EXPRESSION_CHARACTERS:
                return text
        return {
            round(index / fps, 6): round_significant(values[index])
            for index in _simplify_polyline(values)
        }


def _simplify_polyline(values: NDArray[np.float64]) -> list[int]:
    """Return the indices of a piecewise-linear fit to `values` (Douglas-Peucker)."""
    vertices = {0, len(values) - 1}
    spans = [(0, len(values) - 1)]
    max_error = TOLERANCE * np.abs(values).max()
    while spans:
        first, last = spans.pop()
        error = np.abs(
            values[first : last + 1] - np.linspace(values[first], values[last], last - first + 1)
        )
        if error.max() > max_error:
            split_index = first + int(error.argmax())
            vertices.add(split_index)
            spans += [(first, split_index), (split_index, last)]
    return sorted(vertices)


def parse_curve(text: str, frame_count: int, seed: int = 0) -> Curve:
    """Evaluate a Deforum schedule string for each of `frame_count` frames.

    The values match Deforum's web UI, except that malformed entries are read as intended.
    """
    keys: dict[int, str] = {}
    was_malformed = False
    for entry in _split_entries(text):
        *frame_keys, value = entry.split(":")
        # An entry is malformed if it has no frame key or more than one.
        was_malformed |= len(frame_keys) != 1
        keys[max(parse_frame_number(frame_keys[-1], frame_count, seed), 0) if frame_keys else 0] = (
            value.strip()
        )
    starts = sorted(frame for frame in keys if frame < frame_count)

    values = np.full(frame_count, np.nan)
    formula = None
    for start, end in zip(starts, [*starts[1:], frame_count], strict=False):
        if _PLAIN_DECIMAL.fullmatch(bare_value := re.sub(r"[()\"']", "", keys[start])):
            values[start] = float(bare_value)
            continue
        expression = Expression(keys[start], _VARIABLES)
        if expression.term_count * frame_count > MAX_TERMS:
            raise InputError(f"it is past the limit of {MAX_TERMS} terms over all frames")
        values[start:end] = [
            expression(t=t, max_f=frame_count - 1, s=seed) for t in range(start, end)
        ]
        formula = re.sub(
            r"\bs\b", str(seed), expression.text.replace("max_f", str(frame_count - 1))
        )
    is_finite = np.isfinite(values)  # undefined values are interpolated too
    if not is_finite.any():
        raise InputError(f"{text!r} gives no value")
    interpolated_values = np.interp(
        np.arange(frame_count), np.flatnonzero(is_finite), values[is_finite]
    )
    return Curve(
        interpolated_values,
        formula if len(starts) == 1 and is_finite.all() else None,
        was_malformed or 0 not in keys,
    )
