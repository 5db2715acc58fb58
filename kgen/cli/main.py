"""The process around a command: signals, the standard streams and the exit.

All other modules are imported after the signal handlers are installed.
"""

import atexit
import io
import os
import sys

from kgen.cli import signals


def run_command(arguments: list[str]) -> int:
    """Run a command line, and return its exit code."""
    from kgen.cli.exit_codes import run_and_get_exit_code

    return run_and_get_exit_code(arguments)


def _open_closed_streams() -> None:
    """Open /dev/null on closed streams, so that no other file gets their descriptors.

    stdin and stdout are opened with the opposite access mode, so that using them still fails.
    """
    streams = (
        ("stdin", "r", os.O_WRONLY),
        ("stdout", "w", os.O_RDONLY),
        ("stderr", "w", os.O_WRONLY),
    )
    for name, mode, access in streams:
        if getattr(sys, name) is None:
            # open returns the lowest free descriptor, which is this stream's.
            descriptor = os.open(os.devnull, access)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="backslashreplace"))


def _prepare_process() -> None:
    from kgen.core.environment import configure_own_process

    configure_own_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Print file names with their original bytes.
        sys.stdout.reconfigure(errors="surrogateescape")
    # Interpreter shutdown would free the libraries' objects, which takes a tenth of a job. This
    # handler is registered first, so it runs after the libraries' own.
    atexit.register(
        lambda: os._exit(1 if signals.final_exit_code is None else signals.final_exit_code)
    )


def main() -> None:
    _open_closed_streams()
    try:
        signals.install_handlers()
        _prepare_process()
        signals.final_exit_code = run_command(sys.argv[1:])
    except BaseException:
        if not signals.is_interrupted:
            raise
        signals.final_exit_code = signals.EXIT_CODE
        from kgen.cli.text import print_message

        print_message("interrupted")
        # Exit without joining threads, such as a download's.
        os._exit(signals.EXIT_CODE)
    sys.exit(signals.final_exit_code)
