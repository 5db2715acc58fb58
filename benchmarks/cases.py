"""Command-line interface shared by the benchmarks."""

import argparse
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from kgen.core.allocator import reuse_freed_memory


def run_cases(
    description: str | None,
    cases: Mapping[str, Callable[[Path], None]],
    quick_cases: Sequence[str] = (),
) -> None:
    """Run the `cases` named on the command line, or all, each in an empty temporary directory."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"of {', '.join(cases)}")
    if quick_cases:
        parser.add_argument(
            "--quick", action="store_true", help=f"only {' and '.join(quick_cases)}"
        )
    arguments = parser.parse_args()
    if unknown_names := set(arguments.names) - set(cases):
        parser.error(f"there is no case {min(unknown_names)}")
    # kgen tunes the allocator this way, so in-process baselines get the same setting.
    reuse_freed_memory()
    default_names = quick_cases if quick_cases and arguments.quick else list(cases)
    for name in arguments.names or default_names:
        with tempfile.TemporaryDirectory() as directory:
            # Disable the prompt and scene caches, and ignore the user's worker and config file.
            for variable in ("KGEN_CACHE", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"):
                os.environ[variable] = directory
            os.environ["KGEN_CACHE_SIZE"] = "0"
            cases[name](Path(directory))
