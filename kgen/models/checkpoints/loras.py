"""Locates LoRA files and parses their safetensors headers without importing torch."""

from collections import Counter
from pathlib import Path

from kgen.core.types import parse_path
from kgen.models.checkpoints.lora_keys import BUNDLED_EMBEDDING_PREFIX, ParsedKeys, parse_keys
from kgen.models.checkpoints.safetensors_header import read_tensor_shapes
from kgen.models.checkpoints.search_paths import SearchPath
from kgen.recipes.loras import Lora

_LORAS = SearchPath("LoRA", "lora_dir", (".safetensors",))


def find_lora(lora: Lora, is_from_tag: bool = False) -> Lora:
    """Return `lora` with an absolute path.

    Prompts are untrusted, so with `is_from_tag` the name resolves only inside `lora_dir`.
    """
    path = parse_path(lora.file)
    path = path if not is_from_tag and path.is_file() else _LORAS.find_file(lora.file)
    return lora._replace(file=str(path.absolute()))


def read_keys(lora: Lora) -> ParsedKeys:
    return parse_keys(read_tensor_shapes(Path(lora.file)), lora.file)


def count_target_layers(lora: Lora, denoiser: str = "unet") -> dict[str, int]:
    """Return the number of layers that `lora` targets in each component."""
    return Counter(layer.component or denoiser for layer in read_keys(lora).layers)


def get_bundled_embedding_names(lora: Lora) -> set[str]:
    """Return the names of the textual inversions stored in the file of `lora`."""
    keys = read_tensor_shapes(Path(lora.file))
    return {
        key.removeprefix(BUNDLED_EMBEDDING_PREFIX).partition(".")[0]
        for key in keys
        if key.startswith(BUNDLED_EMBEDDING_PREFIX)
    }
