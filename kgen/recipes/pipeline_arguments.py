"""Parse `--pipeline-arg KEY=VALUE`. A value is a JSON or Python literal, or else plain text."""

import ast
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from kgen.errors import InputError
from kgen.recipes.fields import Text
from kgen.recipes.loras import ensure_sequence

MAX_PIPELINE_ARGUMENTS = 100


def _parse_value(raw_value: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(raw_value)
    return raw_value


def parse_pipeline_arguments(arguments: Iterable[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for argument in arguments:
        raw_key, separator, raw_value = argument.partition("=")
        key = raw_key.strip().replace("-", "_")
        if not (separator and key.isidentifier()):
            raise InputError(f"{argument[:80]!r} should be KEY=VALUE, as in guidance_scale=3.5")
        if key in values:
            raise InputError(f"{key} is given twice; keep one")
        values[key] = _parse_value(raw_value.strip())
    return values


def _format_mapping(value: Any) -> Any:
    """Accept a recipe's or a row's mapping in place of the list."""
    if isinstance(value, dict):
        return [f"{key}={json.dumps(item, default=str)}" for key, item in value.items()]
    return ensure_sequence(value)


def _check_syntax(arguments: tuple[str, ...]) -> tuple[str, ...]:
    parse_pipeline_arguments(arguments)
    return arguments


PipelineArguments = Annotated[
    tuple[Text, ...],
    Field(max_length=MAX_PIPELINE_ARGUMENTS),
    BeforeValidator(_format_mapping),
    AfterValidator(_check_syntax),
]
