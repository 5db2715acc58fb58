"""Convert a command's result or exception to an exit code and a one-line message."""

import sys
from contextlib import suppress

import typer

from kgen.cli import signals
from kgen.cli.app import build_root_command
from kgen.cli.text import print_message
from kgen.errors import InputError, KgenError, ResultPipeClosedError


def _convert_usage_error(error: typer.TyperException) -> InputError:
    # Typer's usage error classes are private, so only their messages distinguish them.
    message = error.format_message().rstrip(".")
    if "extra argument" in message:
        message += "; put quotes around a prompt"
    context = getattr(error, "ctx", None)
    return InputError(f"{message} (see `{context.command_path if context else 'kgen'} --help`)")


def _get_closed_pipe_code(error: BrokenPipeError) -> int:
    """A reader such as `head` may stop reading text, but an undelivered image is a failure."""
    return KgenError.exit_code if isinstance(error, ResultPipeClosedError) else 0


def run_and_get_exit_code(arguments: list[str]) -> int:
    failure: KgenError
    try:
        try:
            root_command = build_root_command(*arguments[:1])
            code = (
                root_command(arguments or ["--help"], prog_name="kgen", standalone_mode=False) or 0
            )
        finally:
            # Override any exception that a library turned the interrupt into.
            if signals.is_interrupted:
                raise KeyboardInterrupt
        sys.stdout.flush()
        if code == signals.EXIT_CODE:
            print_message("interrupted")
        return code if arguments else InputError.exit_code
    # Raised after shell completion, or by Typer's handling of a closed pipe.
    except SystemExit as exit_request:
        if isinstance(exit_request.__context__, BrokenPipeError):
            return _get_closed_pipe_code(exit_request.__context__)
        return int(exit_request.code or 0)
    except BrokenPipeError as error:
        return _get_closed_pipe_code(error)
    except UnicodeEncodeError as error:
        text = ascii(error.object[error.start : error.end])
        failure = InputError(
            f"the {error.encoding} encoding cannot represent {text}; use a UTF-8 locale, or set "
            "PYTHONUTF8=1"
        )
    except typer.TyperException as error:
        failure = _convert_usage_error(error)
    except KgenError as error:
        failure = error
    except MemoryError:
        failure = KgenError("out of memory; free some, or give a smaller image or batch")
    except OSError as error:
        failure = KgenError(f"{error.filename or 'cannot write'}: {error.strerror or error}")
    with suppress(OSError):
        sys.stdout.flush()
    for line in (failure, *getattr(failure, "__notes__", ())):
        print_message(f"error: {line}")
    return failure.exit_code
