"""Display events: results on stdout, and everything else on stderr."""

import json
import sys
import time
from dataclasses import dataclass
from typing import Any, Self

from kgen.cli import signals
from kgen.cli.text import (
    escape_control_characters,
    print_json_event,
    print_message,
    uses_json_messages,
)
from kgen.tasks.events import Event, Note, Progress, Result

LOG_INTERVAL_SECONDS = 5  # Between progress lines when stderr is not a terminal.
JSON_INTERVAL_SECONDS = 0.1  # Between `--progress json` lines, except a label's first and last.
MAX_BAR_WIDTH = 40
MIN_BAR_WIDTH = 8

_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False)


def _format_amount(event: Progress) -> str:
    if event.unit == "bytes":
        return f"{event.done / 1e6:.0f}/{event.total / 1e6:.0f} MB"
    return f"{event.done}{f'/{event.total}' if event.total else ''} {event.unit}"


def _format_value(value: Any) -> str:
    if type(value) in (int, float):
        return repr(value)
    if isinstance(value, dict) and all(isinstance(v, int | float) for v in value.values()):
        return ",".join(f"{v:g}" for v in value.values())
    return _JSON_ENCODER.encode(value)


def _format_record(record: dict[str, Any]) -> str:
    return " ".join(
        [f"{key}={_format_value(value)}" for key, value in record.items() if value is not None]
    )


@dataclass
class _ProgressTimer:
    start_time: float
    initial_done: int
    last_done: int

    def estimate_remaining_seconds(self, event: Progress, now: float) -> float | None:
        if not event.total >= event.done > self.initial_done:
            return None
        seconds_per_unit = (now - self.start_time) / (event.done - self.initial_done)
        return seconds_per_unit * (event.total - event.done)


class Display:
    def __init__(
        self,
        quiet: bool = False,
        as_json: bool = False,
        is_dry_run: bool = False,
        prints_results: bool = True,
    ) -> None:
        self._quiet, self._as_json, self._is_dry_run = quiet, as_json, is_dry_run
        # Files are still written if stdout is closed.
        self._prints_results = prints_results and sys.__stdout__ is not None
        # Capture stdout before any library's output is redirected away from it.
        self._stdout = sys.stdout
        self._bar: Any = None
        self._timers: dict[str, _ProgressTimer] = {}  # Keyed by label.
        self._last_log_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hide_bar()

    def __call__(self, event: Event) -> None:
        match event:
            case Note() if signals.is_interrupted and isinstance(sys.exception(), Exception):
                # A library has converted the interrupt into an error of this row.
                raise KeyboardInterrupt
            case Note(text):
                self._hide_bar()
                print_message(text)
            case Result(record) if self._prints_results:
                self._hide_bar()
                self._print_result(self._format_result(record))
            case Progress() if not self._quiet:
                self._show_progress(event)

    def _format_result(self, record: dict[str, Any]) -> str:
        if self._as_json:
            return json.dumps(record)
        if self._is_dry_run:
            return escape_control_characters(_format_record(record))
        return (
            escape_control_characters(record["path"]) if self._stdout.isatty() else record["path"]
        )

    def _print_result(self, line: str) -> None:
        """A closed pipe ends a dry run. A real job continues, since its results are files."""
        try:
            # One write, so that the lines of parallel processes do not interleave.
            self._stdout.write(f"{line}\n")
            self._stdout.flush()
        except BrokenPipeError:
            if self._is_dry_run:
                raise
            self._prints_results = False

    def _show_progress(self, event: Progress) -> None:
        now = time.monotonic()
        timer = self._timers.get(event.label)
        is_first = timer is None or event.done < timer.last_done
        if timer is None or is_first:
            timer = self._timers[event.label] = _ProgressTimer(
                start_time=now, initial_done=event.done, last_done=event.done
            )
        timer.last_done = event.done
        is_last = event.done == event.total
        if is_last:
            del self._timers[event.label]
        remaining_seconds = timer.estimate_remaining_seconds(event, now)
        if uses_json_messages():
            if is_first or is_last or now - self._last_log_time >= JSON_INTERVAL_SECONDS:
                self._last_log_time = now
                fields = {
                    "label": event.label,
                    "done": event.done,
                    "total": event.total or None,
                    "unit": event.unit,
                    "remaining_seconds": remaining_seconds and round(remaining_seconds, 1),
                }
                print_json_event("progress", fields)
            return
        status = _format_amount(event)
        if remaining_seconds is not None:
            minutes, seconds = divmod(round(remaining_seconds), 60)
            status += f", {minutes}:{seconds:02} left"
        if sys.stderr.isatty():
            self._draw_bar(event, status)
        elif now - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            print_message(f"{event.label}: {status}")

    def _draw_bar(self, event: Progress, status: str) -> None:
        """Draw one line. On a narrow terminal the bar shrinks first, and then the label."""
        from rich import console, live, progress_bar, table, text

        if is_new := self._bar is None:
            self._bar = live.Live(
                console=console.Console(stderr=True), transient=True, redirect_stdout=False
            )
            self._bar.start()
        available_width = self._bar.console.width - len(status) - 1
        label = text.Text(escape_control_characters(event.label), no_wrap=True)
        label.truncate(max(available_width, 1), overflow="ellipsis")
        cells: list[Any] = [label, text.Text(status, no_wrap=True)]
        if (bar_width := min(available_width - label.cell_len - 1, MAX_BAR_WIDTH)) >= MIN_BAR_WIDTH:
            cells.insert(1, progress_bar.ProgressBar(event.total or None, event.done, bar_width))
        line = table.Table.grid(padding=(0, 1))
        line.add_row(*cells)
        self._bar.update(line, refresh=is_new)

    def _hide_bar(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
