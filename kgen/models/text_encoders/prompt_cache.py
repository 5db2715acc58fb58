"""Prompt embeddings in the disk cache, so that a repeated prompt loads no text encoder."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from kgen import __version__
from kgen.core.cache_formats import PROMPTS, append_checksum, strip_checksum
from kgen.errors import KgenError
from kgen.models.checkpoints.digests import hash_path
from kgen.recipes.runtime import get_cache

_HEADER_BYTES_PER_TENSOR = 150  # an upper bound, including the checksum

type PromptEmbeds = dict[str, Tensor]

# The embeddings of the last `put_embeds` that are not on disk. Without them, a batch whose
# prefetched prompts exceed the cache would encode all of them again for every row.
_unsaved: dict[Path, PromptEmbeds] = {}


class PromptEmbedsCache:
    """Entries are keyed on the prompt, the encoders' settings and their files' content.

    A cache that cannot be read or written only makes the job slower.
    """

    def __init__(self, cache_directory: Path, sources: Iterable[Path], settings: object) -> None:
        self._cache = get_cache(cache_directory)
        self._identity = repr((__version__, settings, list(map(hash_path, sources))))

    def _get_name(self, prompt: str) -> str:
        return f"{hashlib.sha256(repr((self._identity, prompt)).encode()).hexdigest()}.entry"

    def _find_entry(self, prompt: str) -> Path:
        return self._cache.find_entry(PROMPTS, self._get_name(prompt))

    def has_embeds(self, prompt: str) -> bool:
        path = self._find_entry(prompt)
        return path in _unsaved or os.path.lexists(path)

    def get_embeds(self, prompt: str) -> PromptEmbeds | None:
        path = self._find_entry(prompt)
        with suppress(OSError):
            # safetensors has no checksum of its own.
            if tensors := strip_checksum(path.read_bytes()):
                with suppress(OSError):
                    os.utime(path)
                return load(tensors)
        return _unsaved.get(path)

    def put_embeds(self, embeddings: dict[str, PromptEmbeds]) -> None:
        _unsaved.clear()
        _unsaved.update({self._find_entry(prompt): embeds for prompt, embeds in embeddings.items()})
        selected_prompts, total_bytes = [], 0
        for prompt, embedding in embeddings.items():
            size = sum(tensor.nbytes + _HEADER_BYTES_PER_TENSOR for tensor in embedding.values())
            if total_bytes + size <= self._cache.limit_bytes:
                selected_prompts.append(prompt)
                total_bytes += size
        with suppress(KgenError):
            if selected_prompts and self._cache.reserve_space(total_bytes):
                for prompt in selected_prompts:
                    path = self._find_entry(prompt)
                    with self._cache.create_entry(PROMPTS, self._get_name(prompt)) as partial_path:
                        partial_path.write_bytes(append_checksum(save(embeddings[prompt])))
                    _unsaved.pop(path, None)
