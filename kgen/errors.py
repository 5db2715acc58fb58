"""Errors that a user can act on. Each message is one sentence that includes the fix."""

from collections.abc import Iterator
from contextlib import contextmanager

# The keys and indices from a job down to one of its values.
type Location = tuple[str | int, ...]


class KgenError(Exception):
    """The job is valid, but failed while running."""

    exit_code = 1


class InputError(KgenError, ValueError):
    """The job, or a file that it names, is invalid."""

    exit_code = 2
    location: Location = ()


class WorkerDiedError(KgenError):
    """The process that was running the job died, so a retry may succeed."""


class ResultPipeClosedError(BrokenPipeError):
    """The reader of `-o -` exited, so an image or video was not delivered."""


@contextmanager
def error_location(*location: str | int) -> Iterator[None]:
    """Prepend `location` to any InputError's, so that the recipe's line can be reported."""
    try:
        yield
    except InputError as error:
        error.location = (*location, *error.location)
        raise


def create_error(exit_code: int, message: str) -> KgenError:
    """Rebuild an error that another process reported."""
    return (InputError if exit_code == InputError.exit_code else KgenError)(message)


def is_out_of_memory(error: Exception) -> bool:
    """Check the message too, since torch has a dedicated exception class only on CUDA."""
    messages = "out of memory", "can't allocate memory", "cannot allocate memory"
    return isinstance(error, MemoryError) or any(
        message in str(error).lower() for message in messages
    )
