"""Parse `embedding:name`, ComfyUI's prompt syntax for a textual inversion."""

import re
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field

from kgen.errors import InputError
from kgen.recipes.loras import ensure_sequence

MAX_EMBEDDINGS = 32
SUFFIXES = ".safetensors", ".pt", ".bin"
EMBEDDING_TAG = re.compile(r"\bembedding:(?![\d.]+\s*\))([^\s,:()\[\]]*[^\s,:()\[\].!?;])")

Embeddings = Annotated[
    tuple[str, ...], Field(max_length=MAX_EMBEDDINGS), BeforeValidator(ensure_sequence)
]


class EmbeddingTag(NamedTuple):
    name: str  # Excludes the file suffix.


def remove_embedding_suffix(name: str) -> str:
    return next(
        (name[: -len(suffix)] for suffix in SUFFIXES if name.lower().endswith(suffix)), name
    )


def escape_embedding_tags(text: str) -> str:
    return EMBEDDING_TAG.sub(r"embedding\\:\1", text)


def find_embedding_tags(*texts: str) -> tuple[EmbeddingTag, ...]:
    names = sorted(
        {remove_embedding_suffix(name) for text in texts for name in EMBEDDING_TAG.findall(text)}
    )
    if len(names) > MAX_EMBEDDINGS:
        raise InputError(f"the prompts are past the limit of {MAX_EMBEDDINGS} embeddings")
    return tuple(map(EmbeddingTag, names))
