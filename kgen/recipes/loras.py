"""Parses LoRA syntax: `FILE:0.8` in a flag or recipe, and `<lora:name:0.8>` in a prompt."""

import re
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator

from kgen.core.types import parse_path
from kgen.errors import InputError

MAX_LORAS = 32
MAX_WEIGHT = 100

NUMBER_PATTERN = r"[+-]?(?:\d+\.?\d*|\.\d+)"
_TAG = re.compile(r"<(lora|lyco|hypernet):([^<>]*)>", re.IGNORECASE)


def format_weight(weight: float) -> str:
    return f":{weight:.10f}".rstrip("0").rstrip(".")


class Lora(NamedTuple):
    file: str  # A path, or a name in the LoRA directory.
    text_weight: float = 1  # The scale for the text encoders.
    weight: float = 1  # The scale for the denoiser.

    def __str__(self) -> str:
        text_weight, denoiser_weight = format_weight(self.text_weight), format_weight(self.weight)
        return self.file + (
            text_weight if text_weight == denoiser_weight else text_weight + denoiser_weight
        )


def _create_lora(file: str, text_weight: str | None, denoiser_weight: str | None) -> Lora:
    lora = Lora(file.strip(), float(text_weight or 1), float(denoiser_weight or text_weight or 1))
    if not lora.file or max(abs(lora.text_weight), abs(lora.weight)) > MAX_WEIGHT:
        raise InputError(f"a LoRA needs a name, and weights within {MAX_WEIGHT}, as in ink:0.8")
    return lora


def parse_lora(raw_value: Any) -> Lora:
    """Parse `FILE[:WEIGHT]` or `FILE:TEXT_ENCODER_WEIGHT:DENOISER_WEIGHT`."""
    if isinstance(raw_value, Lora):
        return raw_value
    if not isinstance(raw_value, str):
        raise InputError("should be a file and its weight with no space, as in ink.safetensors:0.8")
    # This rejects a long value, on which the regex below would be slow.
    parse_path(raw_value)
    match = re.fullmatch(
        rf"(.*?)(?::\s*({NUMBER_PATTERN}))?(?::\s*({NUMBER_PATTERN}))?\s*", raw_value, re.DOTALL
    )
    assert match
    return _create_lora(*match.groups())


def _parse_tag(tag: re.Match[str]) -> Lora:
    weights = rf"(?::\s*({NUMBER_PATTERN})\s*)?" * 2 + rf"(?::(te|unet)=({NUMBER_PATTERN}))?" * 2
    match = re.fullmatch(rf"([^:]*){weights}", tag[2])
    if not match or tag[1].lower() == "hypernet":
        raise InputError(
            f"kgen cannot read {tag[0]}; it takes <lora:name:0.8>, with te= and unet= if you like"
        )
    name, first, second, *pairs = match.groups()
    named_weights = dict(zip(pairs[::2], pairs[1::2], strict=True))
    return _create_lora(name, named_weights.get("te", first), named_weights.get("unet", second))


def extract_lora_tags(prompt: str) -> tuple[str, tuple[Lora, ...]]:
    """Return `prompt` without its LoRA tags, and the LoRAs that they name."""
    loras = tuple(map(_parse_tag, _TAG.finditer(prompt)))
    if len(loras) > MAX_LORAS:
        raise InputError(f"the prompt is past the limit of {MAX_LORAS} LoRAs")
    return (_TAG.sub("", prompt).strip() if loras else prompt), loras


def ensure_sequence(value: Any) -> Any:
    """Wrap `value` in a list unless it is a plain list or tuple. A named tuple is wrapped."""
    return value if type(value) in (list, tuple) else [value]


Loras = Annotated[
    tuple[Annotated[Lora, PlainValidator(parse_lora), PlainSerializer(str)], ...],
    Field(max_length=MAX_LORAS),
    BeforeValidator(ensure_sequence),
]
