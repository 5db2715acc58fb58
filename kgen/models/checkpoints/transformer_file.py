"""Identifies a single-file transformer's family from its header, without importing torch."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from kgen.core.signatures import FileSignature, get_file_signature
from kgen.errors import InputError
from kgen.models.catalog import MODELS, ModelSpec
from kgen.models.checkpoints.safetensors_header import TensorShapes, read_tensor_shapes

TRANSFORMER_PREFIX = "model.diffusion_model."


def is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@lru_cache(maxsize=4)
def _read_gguf_tensors_cached(path: Path, _signature: FileSignature) -> dict[str, Any]:
    from gguf import GGUFReader

    try:
        return {tensor.name: tensor for tensor in GGUFReader(path).tensors}
    except (ValueError, LookupError) as error:
        raise InputError(f"{path} is no whole GGUF file ({error}); download it again") from None


def read_gguf_tensors(path: Path) -> dict[str, Any]:
    return _read_gguf_tensors_cached(path, get_file_signature(path))


def read_transformer_shapes(path: Path) -> TensorShapes:
    if not is_gguf(path):
        return read_tensor_shapes(path)
    return {
        name: tuple(map(int, tensor.shape[::-1]))
        for name, tensor in read_gguf_tensors(path).items()
    }


def get_transformer_keys(shapes: TensorShapes) -> dict[str, str]:
    """Map the transformer's parameter names to file keys, ignoring any other components."""
    prefix = TRANSFORMER_PREFIX if any(key.startswith(TRANSFORMER_PREFIX) for key in shapes) else ""
    return {key.removeprefix(prefix): key for key in shapes if key.startswith(prefix)}


def identify_transformer(path: Path) -> tuple[ModelSpec, bool] | None:
    """Return the catalog spec of the same family and whether its signature shape matches."""
    shapes = read_transformer_shapes(path)
    keys = get_transformer_keys(shapes)
    for spec in MODELS.values():
        for name, shape in spec.signature_tensors.items():
            if name in keys:
                return spec, shapes[keys[name]] == shape
    if is_gguf(path):
        titles = dict.fromkeys(
            spec.family.title for spec in MODELS.values() if spec.signature_tensors
        )
        raise InputError(
            f"a GGUF file should be a transformer of {' or '.join(titles)}, unlike {path}"
        )
    return None
