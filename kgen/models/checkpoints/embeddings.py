"""Locate and validate the files of a job's textual inversions, without importing torch."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kgen.core.types import parse_path
from kgen.errors import InputError
from kgen.models.checkpoints.formats import check_format, is_pickle
from kgen.models.checkpoints.lora_keys import BUNDLED_EMBEDDING_PREFIX
from kgen.models.checkpoints.loras import get_bundled_embedding_names
from kgen.models.checkpoints.safetensors_header import TensorShapes, read_tensor_shapes
from kgen.models.checkpoints.search_paths import SearchPath
from kgen.recipes.config import get_setting
from kgen.recipes.loras import Lora
from kgen.recipes.prompts.embeddings import SUFFIXES, EmbeddingTag

MAX_VECTORS = 75  # The number of tokens in one CLIP chunk.
MAX_BYTES = 50_000_000
# The tensor keys of an SDXL textual inversion.
TENSOR_KEYS_BY_ENCODER = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}

_EMBEDDINGS = SearchPath("embedding", "embedding_dir", SUFFIXES)


class TextualInversion(NamedTuple):
    name: str
    file: str
    key_prefix: str = ""  # The prefix of its tensor keys when it is bundled in a LoRA file.
    # If false, the name alone also triggers it, without `embedding:`.
    requires_tag: bool = False


def check_shapes(shapes: TensorShapes, name: object) -> None:
    """Require one tensor with any key, or one tensor for each SDXL text encoder."""
    has_valid_keys = len(shapes) == 1 or shapes.keys() == set(TENSOR_KEYS_BY_ENCODER.values())
    if not has_valid_keys or any(
        len(shape) not in (1, 2) or 0 in shape for shape in shapes.values()
    ):
        raise InputError(f"{name} is no textual inversion; a LoRA goes after --lora")
    if any(len(shape) == 2 and shape[0] > MAX_VECTORS for shape in shapes.values()):
        raise InputError(f"{name} is past the limit of {MAX_VECTORS} vectors")


def _validate_file(path: Path) -> str:
    check_format(path)
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is too large for a textual inversion; is it a LoRA or a model?")
    if not is_pickle(path):
        check_shapes(read_tensor_shapes(path), path)
    return str(path.absolute())


def find_embedding(path_or_name: str) -> str:
    """Return the absolute path for a file path or for a name in the embedding directory."""
    return _validate_file(
        path
        if (path := parse_path(path_or_name)).is_file()
        else _EMBEDDINGS.find_file(path_or_name)
    )


def find_in_embedding_directory(tag: EmbeddingTag) -> str | None:
    """Return the valid file for `tag` in the embedding directory, or None."""
    with suppress(InputError):
        return _validate_file(_EMBEDDINGS.find_file(tag.name))
    return None


def resolve_textual_inversions(
    files: Iterable[str], loras: Iterable[Lora], tags: Iterable[EmbeddingTag]
) -> tuple[TextualInversion, ...]:
    """Resolve each name to one of `files`, a LoRA's bundle or the directory, in that order."""
    inversions: dict[str, TextualInversion] = {}
    for file in dict.fromkeys(files):
        if (name := Path(file).stem).lower() in inversions:
            raise InputError(f"two embeddings are called {name}; rename one")
        inversions[name.lower()] = TextualInversion(name, file)
    for lora in loras:
        for name in sorted(get_bundled_embedding_names(lora)):
            inversions.setdefault(
                name.lower(),
                TextualInversion(name, lora.file, f"{BUNDLED_EMBEDDING_PREFIX}{name}."),
            )
    for name in (tag.name for tag in tags if tag.name.lower() not in inversions):
        if not get_setting(_EMBEDDINGS.setting_key):
            raise InputError(
                f"there is no embedding {name}; give its file with --embedding, set "
                "KGEN_EMBEDDING_DIR to its directory, or pass --literal to treat the tag as text"
            )
        inversions[name.lower()] = TextualInversion(
            name, _validate_file(_EMBEDDINGS.find_file(name)), requires_tag=True
        )
    return tuple(inversions.values())
