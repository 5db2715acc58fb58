"""Encode a prompt of any length with CLIP, in 75-token chunks with emphasis weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kgen.recipes.prompts.emphasis import parse_emphasis

# A function that splits text into strings and textual inversion embeddings.
type PromptSplitter = Callable[[str], list[str | Tensor]]

CHUNK_TOKENS = 75  # Prompt tokens per CLIP forward pass, excluding BOS and EOS.
COMMA_BACKTRACK_TOKENS = 20  # A chunk boundary moves back at most this far to follow a comma.


def split_tokens(token_ids: list[int], comma_id: int) -> list[list[int]]:
    """Split `token_ids` into chunks of at most 75 tokens, preferably after a comma."""
    chunks = []
    while len(token_ids) > CHUNK_TOKENS:
        split_indices = (
            i + 1
            for i in range(CHUNK_TOKENS - COMMA_BACKTRACK_TOKENS, CHUNK_TOKENS)
            if token_ids[i] == comma_id
        )
        split_index = max(split_indices, default=CHUNK_TOKENS)
        # The tokens of one textual inversion stay in the same chunk.
        while split_index > 1 and token_ids[split_index] < token_ids[split_index - 1] < 0:
            split_index -= 1
        chunks.append(token_ids[:split_index])
        token_ids = token_ids[split_index:]
    return [*chunks, token_ids]


def tokenize_in_chunks(
    prompt: str, tokenizer: Any, split_prompt: PromptSplitter
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return token ids, token weights and textual inversion embeddings.

    The ids and weights have shape (chunks, 77). A negative id is a placeholder for one vector of
    the embeddings.
    """
    comma_id = tokenizer.convert_tokens_to_ids(",</w>")
    chunk_ids, chunk_weights, learned_embeds = [], [], []
    for spans in parse_emphasis(prompt):
        tokens = []
        for segment, weight in (
            (segment, span.weight) for span in spans for segment in split_prompt(span.text)
        ):
            if isinstance(segment, str):
                token_ids = tokenizer(segment, add_special_tokens=False).input_ids
            else:
                token_ids = range(-1, -1 - len(segment), -1)
                learned_embeds.append(segment)
            tokens += [(token, weight) for token in token_ids]
        weights = (weight for _, weight in tokens)
        for chunk in split_tokens([token for token, _ in tokens], comma_id):
            padding = [tokenizer.pad_token_id] * (CHUNK_TOKENS - len(chunk))
            chunk_ids.append([tokenizer.bos_token_id, *chunk, tokenizer.eos_token_id, *padding])
            chunk_weights.append(
                [1.0, *(next(weights) for _ in chunk), *[1.0] * (1 + len(padding))]
            )
    return torch.tensor(chunk_ids), torch.tensor(chunk_weights), learned_embeds


@contextmanager
def inject_token_embeds(
    text_encoder: Any, token_mask: Tensor, learned_embeds: list[Tensor]
) -> Iterator[None]:
    """Replace the token embeddings selected by `token_mask` with `learned_embeds`.

    A forward hook does this, because the embedding table is shared and must not be modified.
    """

    def replace_embeds(_layer: Any, _ids: Any, token_embeds: Tensor) -> Tensor:
        return (
            token_embeds.index_put((token_mask,), torch.cat(learned_embeds).to(token_embeds))
            if learned_embeds
            else token_embeds
        )

    with text_encoder.get_input_embeddings().register_forward_hook(replace_embeds):
        yield


def apply_token_weights(hidden_states: Tensor, weights: Tensor, keep_mean: bool) -> Tensor:
    """Scale `hidden_states` (chunks, 77, dim) by `weights`, and return (chunks * 77, dim).

    `keep_mean` restores the mean of each chunk after scaling.
    """
    if (weights != 1).any():
        scaled_states = hidden_states.float() * weights[..., None].to(hidden_states.device)
        if keep_mean:
            scaled_states *= hidden_states.float().mean((1, 2), True) / scaled_states.mean(
                (1, 2), True
            )
        hidden_states = scaled_states.to(hidden_states.dtype)
    return hidden_states.flatten(0, 1)
