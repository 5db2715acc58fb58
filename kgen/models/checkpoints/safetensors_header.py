"""Read tensor shapes from a safetensors header, without importing torch."""

from functools import lru_cache
from pathlib import Path

from kgen.core.signatures import FileSignature, get_file_signature
from kgen.errors import InputError
from kgen.models.checkpoints.formats import check_format, check_not_gguf, is_pickle

type TensorShapes = dict[str, tuple[int, ...]]


@lru_cache(maxsize=64)
def _read_header(path: Path, _signature: FileSignature) -> TensorShapes:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        check_format(path)
        check_not_gguf(path)
        if is_pickle(path):
            raise InputError(
                f"{path} is a pickle, which can run code as it loads; get the .safetensors version"
            ) from None
        raise InputError(
            f"{path} is no whole safetensors file ({error}); download it again"
        ) from None


def read_tensor_shapes(path: Path) -> TensorShapes:
    """Return each tensor's shape by key. The format is detected by content, not by suffix."""
    try:
        return _read_header(path, get_file_signature(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
