"""Converts SIGINT, SIGTERM and SIGHUP to a KeyboardInterrupt that is reliably delivered.

Python's default handler raises once, at an arbitrary point. A library may suppress the exception,
wrap it in another, or abort in native code. This module is imported before any handler is
installed, so it keeps its imports minimal.
"""

import _thread
import os
import signal
import sys
import time
from opcode import opname
from types import FrameType

EXIT_CODE = 130
RETRY_SECONDS = 0.02
GRACE_SECONDS = 8  # Cleanup timeout. A container is killed 10 seconds after SIGTERM.

is_interrupted = False
final_exit_code: int | None = None  # Set when the command has finished.


def install_handlers() -> None:
    """Install the signal handlers, except for signals that `nohup` or `&` has set to SIG_IGN."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        signal_number = getattr(signal, name, None)
        if signal_number and signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _handle_signal)


def _handle_signal(signal_number: int, frame: FrameType | None) -> None:
    global is_interrupted
    if final_exit_code is not None:
        if not is_interrupted:
            os._exit(final_exit_code)
        return
    if not is_interrupted:
        is_interrupted = True
        sys.unraisablehook = lambda _: None  # A finalizer would print the KeyboardInterrupt.
        _thread.start_new_thread(
            _repeat_signal, (signal_number,)
        )  # `threading` takes locks that may be held
    if not _is_unwinding() and not _is_initializing_library(frame):
        raise KeyboardInterrupt


def _repeat_signal(signal_number: int) -> None:
    """Resend the signal for GRACE_SECONDS, then exit even if the main thread is blocked."""
    deadline = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(RETRY_SECONDS)
        _thread.interrupt_main(signal.Signals(signal_number))
    os._exit(EXIT_CODE)


def _is_unwinding() -> bool:
    """Return whether the main thread is handling a KeyboardInterrupt, so must not get another."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _is_initializing_library(frame: FrameType | None) -> bool:
    """Return whether an extension is loading, or a module body is running a non-import opcode.

    torch's native initialization calls back into Python, and aborts the process if that raises.
    """
    while frame and frame.f_globals.get("__name__") != "kgen.cli.main":
        code = frame.f_code
        if code.co_name == "<module>" and "IMPORT" not in opname[code.co_code[frame.f_lasti]]:
            return True
        if code.co_qualname.startswith("ExtensionFileLoader."):
            return True
        frame = frame.f_back
    return False
