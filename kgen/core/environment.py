"""Process-wide settings for the libraries and the garbage collector."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

is_own_process = False  # False when kgen is a library in another program.


def configure_libraries() -> None:
    """Disable telemetry, progress bars, warnings and hub kernels.

    The libraries read these variables at import. A value that the user has set takes precedence.
    """
    for name, value in {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_VERBOSITY": "error",
        "TRANSFORMERS_VERBOSITY": "error",
        "DIFFUSERS_VERBOSITY": "error",
        "USE_HUB_KERNELS": "NO",
    }.items():
        os.environ.setdefault(name, value)
    # Importing torchao logs deprecation warnings here, and transformers imports it if installed.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    if os.environ["USE_HUB_KERNELS"] == "NO":
        # A model's config can still name a hub kernel for attention or quantization. All such code
        # is loaded through the `kernels` package, so block its import.
        sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]


def configure_own_process() -> None:
    """Apply the settings that only the command line and the worker may, as they own the process."""
    global is_own_process
    is_own_process = True
    configure_libraries()
    # transformers and diffusers import these but kgen never uses them. They have no setting for
    # this, and None in `sys.modules` is the documented way to block an import.
    for name in ("scipy", "sklearn"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # torch and diffusers create millions of long-lived objects, which the garbage collector would
    # keep scanning.
    gc.set_threshold(200_000, 20, 20)


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """Pause garbage collection during imports, and exclude their objects from later collections."""
    if not is_own_process:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
