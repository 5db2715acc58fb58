"""Read the prompt that an input image records, in kgen's metadata or a web UI's `parameters`."""

import json
from contextlib import suppress
from typing import Any

from PIL import Image

from kgen.core.types import PromptPair
from kgen.errors import InputError
from kgen.media.embedded_text import get_embedded_text
from kgen.recipes.importers.webui import parse_parameters
from kgen.recipes.loras import extract_lora_tags
from kgen.recipes.prompts.emphasis import escape_trailing_weights
from kgen.recipes.prompts.wildcards import escape_wildcards

# The metadata key under which a task without a prompt, such as `upscale`, keeps its source's.
ORIGIN = "origin"


def get_generation_metadata(image: Image.Image) -> dict[str, Any] | None:
    """Return the metadata of the last job with a prompt that `image` went through."""
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        metadata = json.loads(get_embedded_text(image).metadata)
        metadata = metadata.get(ORIGIN, metadata)
        if metadata["read"] and all(
            isinstance(prompts["prompt"], str) and isinstance(prompts["negative"], str | None)
            for prompts in metadata["read"]
        ):
            return metadata
    return None


def get_parameters_text(image: Image.Image) -> str | None:
    texts = get_embedded_text(image).parameter_texts
    return next((text for text in texts if isinstance(text, str) and parse_parameters(text)), None)


def read_recorded_prompts(image: Image.Image) -> PromptPair:
    """Return the prompts as the text encoder read them: styled, expanded, and with no LoRA tags."""
    if metadata := get_generation_metadata(image):
        prompts = metadata["read"][0]
        prompt, negative = prompts["prompt"], prompts["negative"]
    elif values := parse_parameters(get_parameters_text(image) or ""):
        prompt, negative = (
            text and escape_trailing_weights(extract_lora_tags(text)[0])
            for text in (values["prompt"], values.get("negative"))
        )
    else:
        raise InputError("the image has no recorded prompt in its metadata; give a prompt")
    return PromptPair(escape_wildcards(prompt), negative and escape_wildcards(negative))
