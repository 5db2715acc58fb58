"""The specification of one model component: its files, and how the model manager loads it."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from torch import nn

from kgen.errors import InputError, KgenError, is_out_of_memory
from kgen.models.checkpoints.formats import check_weight_files
from kgen.models.memory_plan import LARGE_MODEL_BYTES, HalfDtype, Role
from kgen.models.weights import LazyStateDict, StatSignature, get_stat_signature
from kgen.recipes.loras import Lora


@dataclass(frozen=True)
class ComponentSpec:
    """One component. Equal specifications share one loaded module."""

    path: Path
    role: Role
    # Returns the module's class. It is a function so that the library is imported lazily.
    get_class: Callable[[], Any] = field(compare=False)
    # Builds the module without weights, for offloading or if `from_pretrained` cannot load it.
    build_empty_module: Callable[[], nn.Module] | None = field(default=None, compare=False)
    load_converted_weights: Callable[[], LazyStateDict] | None = field(default=None, compare=False)
    name: str = ""  # Its name in the checkpoint, such as "unet".
    loras: tuple[Lora, ...] = ()
    fast: bool = False
    half_dtype: HalfDtype = "fp16"  # bf16 if fp16 would overflow.
    # A small component of a large model also uses half precision.
    in_large_model: bool = False
    # Included in equality, so that a changed file is loaded again.
    signatures: tuple[StatSignature, ...] = field(init=False)

    def __post_init__(self) -> None:
        with convert_load_errors(self.path):
            object.__setattr__(self, "signatures", tuple(map(get_stat_signature, self._sources)))

    @property
    def _sources(self) -> tuple[Path, ...]:
        return self.path, *(Path(lora.file) for lora in self.loras)

    def check_files(self) -> None:
        for path, signature in zip(self._sources, self.signatures, strict=True):
            with suppress(OSError):
                if set(signature) <= set(get_stat_signature(path)):
                    continue
            raise KgenError(
                f"{path} changed while this job was using it; put it back, or start the job again"
            )

    @contextmanager
    def guard_files(self) -> Iterator[None]:
        """Raise if the files change around a read, so that no job mixes two versions of them."""
        self.check_files()
        try:
            yield
        except Exception:
            self.check_files()
            raise
        self.check_files()

    def without_loras(self) -> Self:
        return replace(self, loras=())

    def has_same_weights(self, other: Self) -> bool:
        """Return whether the two differ at most in their LoRAs."""
        return self.signatures[0] == other.signatures[0] and (
            self.without_loras() == other.without_loras()
        )

    @property
    def location(self) -> tuple[Path, str]:
        return self.path, self.name

    @property
    def is_large(self) -> bool:
        return sum(signature.size for _, signature in self.signatures[0]) > LARGE_MODEL_BYTES

    @cached_property
    def weights(self) -> LazyStateDict:
        with self.guard_files(), convert_load_errors(self.path):
            return (
                self.load_converted_weights()
                if self.load_converted_weights
                else LazyStateDict(self.path)
            )


@contextmanager
def convert_load_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except KgenError:
        raise
    # The libraries have no common exception class for an unusable file.
    except Exception as error:
        if is_out_of_memory(error):
            raise
        # transformers has no exception class for these, and its messages suggest running remote
        # code.
        if "trust_remote_code" in str(error) or "pip install kernels" in str(error):
            raise InputError(
                f"{path} requires custom code (trust_remote_code), which kgen does not run"
            ) from None
        reason = str(error).strip().partition("\n")[0]
        # In these cases the file may be intact, so do not advise a download that can take hours.
        if isinstance(error, ImportError):
            raise KgenError(f"{path} needs a package that is not installed ({reason})") from error
        if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
            raise KgenError(f"cannot read {path}: {error.strerror}") from error
        check_weight_files(path)
        raise InputError(
            f"{path} is damaged ({reason}); delete it and download it again"
        ) from error


@lru_cache(maxsize=8)
def _load_cached_tokenizer(tokenizer_class: Any, directory: Path, _signature: object) -> Any:
    with convert_load_errors(directory):
        return tokenizer_class.from_pretrained(directory, trust_remote_code=False)


def load_tokenizer(tokenizer_class: Any, directory: Path) -> Any:
    return _load_cached_tokenizer(tokenizer_class, directory, get_stat_signature(directory))
