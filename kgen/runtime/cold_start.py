"""Shortens the time from a process's first plan to its first loaded model."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kgen.core import environment
from kgen.core.stage_timer import measure_stage
from kgen.models.checkpoints.hub import select_weight_files
from kgen.models.checkpoints.optional_packages import list_unused_packages
from kgen.runtime.downloads import DownloadedModels

PREFETCH_CHUNK_BYTES = 16 << 20
# Reading more would evict the first files from the page cache before they are loaded.
PREFETCH_MEMORY_FRACTION = 0.5


def list_weight_files(downloads: DownloadedModels) -> list[Path]:
    """Return the job's weight files. Text encoders are last, as a cached prompt skips them."""
    components = [
        component
        for checkpoint in downloads.checkpoints.values()
        for component in checkpoint.paths.items()
    ]
    components += downloads.auxiliary_paths.items()
    components.sort(key=lambda component: component[0].startswith("text_encoder"))
    files = []
    for _, path in components:
        if path.is_dir():
            names = select_weight_files([file.name for file in path.iterdir()])
            files += [path / name for name in names]
        elif path.is_file():
            files.append(path)
    return list(dict.fromkeys(files))


def prefetch_weights(downloads: DownloadedModels, max_bytes: float, stop: threading.Event) -> int:
    """Read weight files into the page cache until `stop` is set, and return the bytes read."""
    buffer, total_bytes = bytearray(PREFETCH_CHUNK_BYTES), 0
    # The loader reports a file that cannot be read.
    with suppress(OSError):
        for path in list_weight_files(downloads):
            with path.open("rb", buffering=0) as file:
                while total_bytes < max_bytes and not stop.is_set():
                    if not (byte_count := file.readinto(buffer)):
                        break
                    total_bytes += byte_count
    return total_bytes


def _hide_optional_packages(*names: str) -> None:
    """Make diffusers and transformers treat `names` as not installed. kgen can still import them.

    Both libraries import every optional package that they find, and look for each only once.
    """
    hidden_names = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden_names))  # type: ignore[arg-type]
    try:
        import diffusers.utils  # noqa: F401
        import transformers.utils

        for name in hidden_names:
            getattr(transformers.utils, f"is_{name}_available", bool)()
    finally:
        for name in hidden_names:
            del sys.modules[name]


@contextmanager
def prepare_cold_start(downloads: DownloadedModels, is_single_job: bool) -> Iterator[None]:
    """Wrap the engine's import, during which the disk would otherwise be idle."""
    if "kgen.runtime.engine" in sys.modules:
        yield
        return
    import psutil

    stop = threading.Event()
    max_bytes = PREFETCH_MEMORY_FRACTION * psutil.virtual_memory().available
    threading.Thread(
        target=prefetch_weights, args=(downloads, max_bytes, stop), daemon=True
    ).start()
    try:
        with measure_stage("import"), environment.freeze_imported_objects():
            if environment.is_own_process and is_single_job:
                _hide_optional_packages(
                    *list_unused_packages(
                        downloads.checkpoints.values(), bool(downloads.auxiliary_paths)
                    )
                )
            yield
    finally:
        stop.set()
