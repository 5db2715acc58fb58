"""Qwen3 as a text encoder, which returns the hidden states of one chat message."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import transformers
from torch import Tensor, nn

from kgen.core.types import PromptPair
from kgen.errors import InputError
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.components import ComponentSpec, convert_load_errors, load_tokenizer
from kgen.models.loader import ModelManager
from kgen.models.weights import LazyStateDict
from kgen.recipes.loras import Lora
from kgen.recipes.prompts.emphasis import has_emphasis, strip_emphasis

MAX_TOKENS = 512  # This includes the chat template's tokens.
# Peak memory in hidden states: one per layer, plus one layer's activations.
HIDDEN_STATE_COPIES = 100

_EMPHASIS_SYNTAX = re.compile(r"\\|\bBREAK\b|:\s*[+-]?[\d.]+\s*\)")


def strip_explicit_emphasis(prompt: str) -> str:
    """Remove emphasis syntax if `prompt` has weights, escapes or BREAK.

    Otherwise its brackets are kept, because a language model reads them as punctuation.
    """
    return strip_emphasis(prompt) if _EMPHASIS_SYNTAX.search(prompt) else prompt


def get_language_model_warnings(
    title: str, prompts: PromptPair, max_tokens: int, count_tokens: Callable[[str], int]
) -> list[str]:
    """Return warnings about ignored emphasis syntax and truncation at `max_tokens`."""
    warnings = []
    for raw_text in filter(None, prompts):
        text = strip_explicit_emphasis(raw_text)
        if text != raw_text and has_emphasis(raw_text):
            warnings.append(f"{title} takes no weights or BREAKs, so it reads only the words")
        if (excess := count_tokens(text) - max_tokens) > 0:
            warnings.append(f"{title} reads {max_tokens} tokens of a prompt; cut {excess}")
    return warnings


class QwenEncoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model_manager: ModelManager,
        loras: tuple[Lora, ...],
        layer_count: int,
        enable_thinking: bool,
    ) -> None:
        """Use the first `layer_count` layers; a negative value omits that many final layers."""
        self._checkpoint = checkpoint
        self._model_manager = model_manager
        self._enable_thinking = enable_thinking
        self._config = checkpoint.read_config("text_encoder")
        self._layer_count = (
            layer_count if layer_count > 0 else self._config["num_hidden_layers"] + layer_count
        )
        self.component = ComponentSpec(
            checkpoint.paths["text_encoder"],
            "text",
            lambda: transformers.Qwen3Model,
            build_empty_module=self._build_empty_module,
            load_converted_weights=self._load_layer_weights,
            name="text_encoder",
            loras=loras,
            half_dtype="bf16",
        )

    def _build_empty_module(self) -> nn.Module:
        config_overrides: dict[str, Any] = {
            "num_hidden_layers": self._layer_count,
            "layer_types": None,
        }
        module: Any = transformers.Qwen3Model(
            transformers.Qwen3Config(**self._config | config_overrides)
        )
        # The norm applies only after the model's final layer, and `compute_hidden_states` reads the
        # token embeddings directly from the weights file.
        module.embed_tokens = module.norm = nn.Identity()
        return module

    def _load_all_weights(self) -> LazyStateDict:
        return LazyStateDict(self.component.path).rename_keys(
            lambda name: name.removeprefix("model.")
        )

    def _load_layer_weights(self) -> LazyStateDict:
        prefixes = tuple(f"layers.{index}." for index in range(self._layer_count))
        return self._load_all_weights().rename_keys(
            lambda name: name if name.startswith(prefixes) else None
        )

    @cached_property
    def _tokenizer(self) -> Any:
        directory = self._checkpoint.paths["tokenizer"]
        tokenizer = load_tokenizer(transformers.Qwen2Tokenizer, directory)
        if not tokenizer.chat_template:
            raise InputError(f"{directory} lacks its chat_template.jinja; download it again")
        return tokenizer

    def _apply_chat_template(self, text: str) -> str:
        return self._tokenizer.apply_chat_template(
            [{"role": "user", "content": text}],
            tokenize=False, add_generation_prompt=True, enable_thinking=self._enable_thinking,
        )  # fmt: skip

    def get_prompt_warnings(self, prompts: PromptPair) -> list[str]:
        return get_language_model_warnings(
            self._checkpoint.model.family.title,
            prompts,
            max_tokens=MAX_TOKENS,
            count_tokens=lambda text: len(
                self._tokenizer(self._apply_chat_template(text)).input_ids
            ),
        )

    def compute_hidden_states(self, prompt: str, padded: bool) -> tuple[Tensor, ...]:
        """Return the input embeddings and each layer's output, each (tokens, hidden_size)."""
        tokens = self._tokenizer(
            self._apply_chat_template(strip_explicit_emphasis(prompt)),
            padding="max_length" if padded else False,
            max_length=MAX_TOKENS, truncation=True, return_tensors="pt",
        )  # fmt: skip
        activation_bytes = MAX_TOKENS * self._config["hidden_size"] * 4 * HIDDEN_STATE_COPIES
        module = self._model_manager.get_module(
            self.component, min(activation_bytes, self._model_manager.budget_bytes // 8)
        )
        with convert_load_errors(self.component.path):
            token_embeds = self._load_all_weights()["embed_tokens.weight"][tokens.input_ids]
        device, dtype = self._model_manager.device, next(module.parameters()).dtype
        output = module(
            inputs_embeds=token_embeds.to(device, dtype),
            attention_mask=tokens.attention_mask.to(device),
            output_hidden_states=True,
            use_cache=False,
        )
        return tuple(state[0] for state in output.hidden_states)
