"""Print users' text without letting it control the terminal."""

import json
import re
import sys
from contextlib import suppress
from typing import Any

MAX_MESSAGE_LENGTH = 1_500
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_uses_json = False


def set_json_messages(is_enabled: bool) -> None:
    """Choose whether standard error gets JSON lines, for `--progress json`."""
    global _uses_json
    _uses_json = is_enabled


def uses_json_messages() -> bool:
    return _uses_json


def escape_control_characters(text: str) -> str:
    """Escape characters that could move the cursor, change colors or forge a line."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def _write_error_line(line: str) -> None:
    with suppress(OSError):  # A closed stderr must not end a job.
        # One write, so that parallel processes' lines do not interleave.
        print(f"{line}\n", end="", file=sys.stderr, flush=True)


def print_json_event(event: str, fields: dict[str, Any]) -> None:
    _write_error_line(json.dumps({"event": event, **fields}))


def print_message(text: str) -> None:
    """Print one line on standard error."""
    if len(text) > MAX_MESSAGE_LENGTH:
        text = f"{text[: MAX_MESSAGE_LENGTH // 2]} ... {text[-MAX_MESSAGE_LENGTH // 2 :]}"
    if _uses_json:
        event = "error" if text.startswith("error: ") else "note"
        print_json_event(event, {"text": text.removeprefix("error: ")})
    else:
        _write_error_line(f"kgen: {escape_control_characters(text)}")
