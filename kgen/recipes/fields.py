"""Pydantic field types shared by jobs and recipes, with parsers for user input."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from kgen.core.types import MAX_IMAGE_PIXELS, Size, normalize_name
from kgen.errors import InputError

MAX_PROMPT_CHARACTERS = 10_000
MAX_FPS = 240
NAMED_SIZES = {
    "480p": Size(854, 480),
    "720p": Size(1280, 720),
    "1080p": Size(1920, 1080),
    "1440p": Size(2560, 1440),
    "2160p": Size(3840, 2160),
    "4k": Size(3840, 2160),
}

_AMBIGUOUS_RATIO = re.compile(r"1,1|2,1|1,2|3,2|2,3|4,3|3,4|5,4|4,5|16,9|9,16|16,10|21,9")


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def _parse_integer_pair(value: Any, example: str) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d{1,9})\s*[xX×хХ*,]\s*(\d{1,9})\s*", value)
    if not match:
        raise InputError(f"{value!r} should be two whole numbers, such as {example}")
    return int(match[1]), int(match[2])


def _parse_size(value: Any) -> Any:
    if isinstance(value, str) and (size := NAMED_SIZES.get(value.strip().casefold())):
        return size
    return _parse_integer_pair(value, "854x480, or 720p, 1080p or 4k")


def _check_size(size: Size) -> Size:
    if min(size) < 16:
        raise InputError(f"{size} is too small; each side needs 16 pixels or more")
    return size.check_limits(MAX_IMAGE_PIXELS)


def _parse_quotient(raw_value: str, example: str) -> float:
    parts = re.split(r"[:/xX×]", raw_value.replace(",", "."), maxsplit=1)
    try:
        return float(parts[0]) / (float(parts[1]) if parts[1:] else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{raw_value!r} should be {example}") from None


def _parse_frame_rate(value: Any) -> Any:
    return (
        _parse_quotient(value, "a number, or such as 30000/1001")
        if isinstance(value, str)
        else value
    )


def _parse_aspect_ratio(value: Any) -> float:
    # Spreadsheets reformat 16:9 as the time 16:09:00.
    raw_value = re.sub(r"^(\d+:\d\d):00$", r"\1", str(value).strip())
    if _AMBIGUOUS_RATIO.fullmatch(raw_value):
        aspect, decimal = raw_value.replace(",", ":"), raw_value.replace(",", ".")
        raise InputError(f"{raw_value} could be {aspect} or {decimal}; write one of those")
    ratio = _parse_quotient(raw_value, "a ratio such as 16:9")
    if not 1 / 32 <= ratio <= 32:
        raise InputError(f"{value!r} should lie between 1:32 and 32:1")
    return ratio


def _parse_duration(value: Any) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|sec|m|min|h|)", str(value).strip().casefold())
    if not match or (float(match[1]) and not match[2]):
        raise InputError(f"{value!r} should be a time with its unit, such as 90s, 10m or 2h")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2][:1], 1)


Duration = Annotated[float, BeforeValidator(_parse_duration)]
SizeField = Annotated[
    Size,
    BeforeValidator(_parse_size),
    AfterValidator(_check_size),
    PlainSerializer(str, when_used="json"),
]
Offset = Annotated[
    tuple[int, int], BeforeValidator(lambda value: _parse_integer_pair(value, "0,128"))
]
Aspect = Annotated[float, BeforeValidator(_parse_aspect_ratio)]
Text = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]
Fps = Annotated[float, Field(ge=1, le=MAX_FPS), BeforeValidator(_parse_frame_rate)]
Codec = Annotated[
    Literal["prores"], BeforeValidator(lambda raw_value: normalize_name(str(raw_value)))
]
# -1 requests a random seed and is converted to None, so the field must be optional.
Seed = Annotated[int, Field(ge=-1, lt=2**63), AfterValidator(lambda n: None if n < 0 else n)]
Count = Annotated[int, Field(ge=1, le=100_000)]
BatchSize = Annotated[int, Field(ge=1, le=256)]
Steps = Annotated[int, Field(ge=1, le=500)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
MAX_GUIDANCE_SCALE = 50
