"""Textual inversion: learned vectors that replace CLIP token embeddings (Gal et al. 2022)."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from kgen.errors import InputError
from kgen.models.checkpoints.embeddings import (
    TENSOR_KEYS_BY_ENCODER,
    TextualInversion,
    check_shapes,
)
from kgen.models.checkpoints.formats import is_pickle
from kgen.models.checkpoints.torch_pickle import load_tensors
from kgen.models.components import convert_load_errors
from kgen.recipes.prompts.embeddings import EMBEDDING_TAG, remove_embedding_suffix

# Each textual inversion's placeholder in a prompt is one private-use code point.
_FIRST_PLACEHOLDER = 0xF0000
_PLACEHOLDER_PATTERN = re.compile("([\U000f0000-\U000ffffd])")
_NON_TRIGGER_KEYS = {"emb_params", "*", "string_to_param.*", *TENSOR_KEYS_BY_ENCODER.values()}


def _load_tensors(textual_inversion: TextualInversion) -> dict[str, Tensor]:
    """Load a file in the format of the web UI, kohya's scripts or diffusers."""
    path, prefix = Path(textual_inversion.file), textual_inversion.key_prefix
    stored_value: Any
    with convert_load_errors(path):
        if is_pickle(path) and not prefix:
            stored_value = load_tensors(path)
            stored_value = (
                stored_value.get("string_to_param", stored_value)
                if isinstance(stored_value, dict)
                else {}
            )
        else:
            with safe_open(path, "pt") as file:
                keys = [key for key in file.keys() if key.startswith(prefix)]  # noqa: SIM118
                stored_value = {key.removeprefix(prefix): file.get_tensor(key) for key in keys}
        tensors = {
            str(key): tensor for key, tensor in stored_value.items() if isinstance(tensor, Tensor)
        }
    check_shapes({key: tuple(tensor.shape) for key, tensor in tensors.items()}, path)
    return {
        key: torch.atleast_2d(tensor.detach()).float().clone() for key, tensor in tensors.items()
    }


def _match_text_encoders(
    name: str, tensors: dict[str, Tensor], hidden_sizes: dict[str, int]
) -> dict[str, Tensor]:
    """Return the vectors by text encoder, or raise InputError if `hidden_sizes` do not match."""
    if len(tensors) == 1:
        vectors_by_encoder = dict(zip(["text_encoder"], tensors.values(), strict=True))
    else:
        vectors_by_encoder = {
            component: tensors[key] for component, key in TENSOR_KEYS_BY_ENCODER.items()
        }
    is_compatible = all(
        encoder_name in vectors_by_encoder
        and vectors_by_encoder[encoder_name].shape[1] == hidden_size
        for encoder_name, hidden_size in hidden_sizes.items()
    )
    if not is_compatible or max(vectors_by_encoder) != max(hidden_sizes):
        raise InputError(
            f"the embedding {name} was made for other text encoders; choose one for this family "
            "of models"
        )
    return vectors_by_encoder


class TextualInversionSet:
    def __init__(
        self, textual_inversions: Iterable[TextualInversion], hidden_sizes: dict[str, Any]
    ) -> None:
        """`hidden_sizes` maps each text encoder's component name to its embedding dimension."""
        self._textual_inversions, self._hidden_sizes = list(textual_inversions), hidden_sizes
        self._tensors = list(map(_load_tensors, self._textual_inversions))
        self._index_by_tag = {
            textual_inversion.name.lower(): index
            for index, textual_inversion in enumerate(self._textual_inversions)
        }
        self._index_by_trigger = {
            trigger.lower(): index
            for index, textual_inversion in enumerate(self._textual_inversions)
            for trigger in {
                textual_inversion.name,
                *self._tensors[index].keys() - _NON_TRIGGER_KEYS,
            }
            if trigger.strip() and not textual_inversion.requires_tag
        }
        trigger_pattern = (
            "|".join(map(re.escape, sorted(self._index_by_trigger, key=len, reverse=True)))
            or "(?!)"
        )
        self._pattern = re.compile(
            rf"{EMBEDDING_TAG.pattern}|(?<![\w-])(?<!\\:)(?i:{trigger_pattern})(?![\w-])"
        )

    def insert_placeholders(self, prompt: str) -> str:
        """Return `prompt` with each trigger or tag replaced by its placeholder character."""

        def get_placeholder(match: re.Match[str]) -> str:
            index_by_name = self._index_by_tag if match[1] else self._index_by_trigger
            index = index_by_name.get(
                (remove_embedding_suffix(match[1]) if match[1] else match[0]).lower()
            )
            return match[0] if index is None else chr(_FIRST_PLACEHOLDER + index)

        return (
            self._pattern.sub(get_placeholder, _PLACEHOLDER_PATTERN.sub("", prompt))
            if self._textual_inversions
            else prompt
        )

    def split_at_placeholders(self, placeholder_text: str, component: str) -> list[str | Tensor]:
        """Return text alternating with `component`'s (tokens, hidden_size) vectors."""
        segments: list[Any] = (
            _PLACEHOLDER_PATTERN.split(placeholder_text)
            if self._textual_inversions
            else [placeholder_text]
        )
        for position in range(1, len(segments), 2):
            index = ord(segments[position]) - _FIRST_PLACEHOLDER
            name, tensors = self._textual_inversions[index].name, self._tensors[index]
            segments[position] = _match_text_encoders(name, tensors, self._hidden_sizes)[component]
        return segments

    def remove_triggers(self, prompt: str) -> str:
        return _PLACEHOLDER_PATTERN.sub(" ", self.insert_placeholders(prompt))

    def get_unused_names(self, prompts: Iterable[str]) -> list[str]:
        """Return the explicitly requested textual inversions that none of `prompts` triggers."""
        placeholder_text = "".join(map(self.insert_placeholders, prompts))
        return [
            textual_inversion.name
            for index, textual_inversion in enumerate(self._textual_inversions)
            if not (
                textual_inversion.key_prefix
                or textual_inversion.requires_tag
                or chr(_FIRST_PLACEHOLDER + index) in placeholder_text
            )
        ]
