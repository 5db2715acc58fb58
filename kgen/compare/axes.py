"""Parser for `--vary KEY=A,B`: lists, and the ranges `1-5`, `1-9 (+2)` and `0-1 [5]`."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import product
from typing import Any, get_args

from kgen.core.types import format_suggestion
from kgen.errors import InputError
from kgen.recipes.importers.key_aliases import normalize_key
from kgen.tasks.registry import ROW_KEYS, TASKS

MAX_AXES = 3
MAX_VARIANTS = 1_000
NONE = "none"  # This axis value unsets its key.

type Axes = dict[str, list[str]]  # Maps each job key to its raw values.
type Variant = dict[str, str]

_AXIS_KEYS = sorted(ROW_KEYS - {"output", "count", "scenes"})
_NUMBER_PATTERN = r"-?(?:\d{1,19}(?:\.\d{1,9})?|\.\d{1,9})"
_RANGE_PATTERN = re.compile(
    rf"(?P<name>.*:)?(?P<first>{_NUMBER_PATTERN}) ?(?:-|–|\.\.) ?(?P<last>{_NUMBER_PATTERN}) ?"
    rf"(?:\( ?\+?(?P<step>{_NUMBER_PATTERN}) ?\)|\[ ?(?P<count>\d{{1,9}}) ?\])?"
)


def list_variants(axes: Axes) -> list[Variant]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def format_variant_label(variant: Variant) -> str:
    return ", ".join(f"{key}={value}" for key, value in variant.items())


def _contains_type(annotation: Any, value_type: type) -> bool:
    return annotation is value_type or any(
        _contains_type(inner_type, value_type) for inner_type in get_args(annotation)
    )


def _accepts_type(key: str, value_type: type) -> bool:
    """Return whether any job class has a field `key` whose annotation includes `value_type`."""
    fields = (task.job_class.model_fields.get(key) for task in TASKS.values())
    return any(_contains_type(field.annotation, value_type) for field in fields if field)


def _expand_range(match: re.Match[str], is_integer: bool) -> Iterator[str]:
    first, last = Decimal(match["first"]), Decimal(match["last"])
    if match["count"]:
        value_count = int(match["count"])
        step = (last - first) / max(value_count - 1, 1)
    else:
        step = Decimal(match["step"] or 1).copy_sign(last - first)
        value_count = int((last - first) / step) + 1 if step else 0
    if value_count < 2 or not (match["count"] or match["step"] or (last - first) % 1 == 0):
        span = f"{match['first']}-{match['last']}"
        raise InputError(f"say how {span} is divided, as in {span} [5] or {span} (+0.1)")
    if value_count > MAX_VARIANTS:
        raise InputError(f"{match[0]} is past the limit of {MAX_VARIANTS} values")
    for index in range(value_count):
        value = round(first + index * step, 0 if is_integer else 6)
        yield f"{match['name'] or ''}{value.normalize():f}"


def _parse_axis_values(key: str, raw_values: str) -> Iterator[str]:
    try:
        (entries,) = csv.reader(
            [raw_values.strip().removesuffix(",")], skipinitialspace=True, strict=True
        )
    except csv.Error:
        raise InputError('put double quotes around a whole value, as in "dark, blurry"') from None
    is_integer = key in ("width", "height") or _accepts_type(key, int)
    for entry in map(str.strip, entries):
        match = _RANGE_PATTERN.fullmatch(entry)
        if match and match["name"]:  # A range of weights, as in `ink:0.5-1 [2]`.
            accepts_range = key in ("lora", "control")
        else:
            accepts_range = is_integer or _accepts_type(key, float)
        if match and accepts_range:
            yield from _expand_range(match, is_integer)
        else:
            yield NONE if entry.casefold() in ("", NONE) else entry


def parse_axes(arguments: Sequence[str]) -> Axes:
    """Parse `--vary` arguments. The values of a repeated key are concatenated."""
    axes: Axes = {}
    for argument in arguments:
        name, _, values = argument.partition("=")
        key = normalize_key(name)
        try:
            if not values.strip():
                raise InputError("give a key and its values, such as steps=10,30")
            if key not in _AXIS_KEYS:
                raise InputError(
                    f"{name} is no key that can vary; {format_suggestion(key, _AXIS_KEYS)}"
                )
            axes[key] = list(dict.fromkeys([*axes.get(key, ()), *_parse_axis_values(key, values)]))
        except InputError as error:
            raise InputError(f"--vary {argument}: {error}") from None
    if len(axes) > MAX_AXES:
        raise InputError(f"--vary takes up to {MAX_AXES} keys at once")
    variant_count = math.prod(map(len, axes.values()))
    if variant_count > MAX_VARIANTS:
        raise InputError(f"--vary is past the limit of {MAX_VARIANTS} variants; give fewer values")
    if variant_count < 2:
        raise InputError("give two values or more to compare, as in --vary steps=10,30")
    return axes
