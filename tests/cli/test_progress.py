"""Tests of progress: JSON lines for programs, and the bar on a terminal."""

import io
import json
import re
import sys

import pytest

from kgen.cli.display import Display
from kgen.cli.text import set_json_messages
from kgen.tasks.events import Progress
from tests.support import write_rows


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def parse_events(result):
    return [json.loads(line) for line in result.err.splitlines()]


def test_json_progress_has_steps_and_notes_and_leaves_stdout_to_results(kgen):
    result = kgen("txt2img zebra -m mini --steps 3 --size 32x32 -o a.png --progress json")
    events = parse_events(result)
    assert result.out == "a.png\n"
    assert any(event["event"] == "note" and "zebra" in event["text"] for event in events)
    last_event = [event for event in events if event["event"] == "progress"][-1]
    assert (last_event["done"], last_event["total"], last_event["unit"]) == (3, 3, "steps")


def test_json_progress_counts_a_batch_and_reports_errors(kgen):
    write_rows({"prompt": "a lake", "model": "mini"}, {"prompt": "a lake", "model": "sdxl"})
    events = parse_events(kgen("batch rows.jsonl --steps 1 --size 32x32 --progress json", code=1))
    assert [event["done"] for event in events if event.get("label") == "Batch"] == [1, 2]
    row_error, batch_error = (event["text"] for event in events if event["event"] == "error")
    assert row_error.startswith("rows.jsonl, line 2") and batch_error.startswith("1 of 2 failed")
    assert kgen("list nonesuch", code=2).err.startswith("kgen: error: ")


@pytest.mark.parametrize("width", [24, 40, 120])
@pytest.mark.parametrize("no_color", ["", "1"])
def test_the_bar_fits_on_one_line_and_follows_no_color(monkeypatch, width, no_color):
    set_json_messages(False)
    monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())
    for name, value in {"COLUMNS": str(width), "NO_COLOR": no_color, "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    with Display() as display:
        display(Progress("Downloading stabilityai/stable-diffusion-xl", 10**9, 7 * 10**9, "bytes"))
    text = terminal.getvalue()
    lines = re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", text).replace("\r", "\n").split("\n")
    lines = [line for line in lines if line]
    assert lines and all(len(line) <= width and line.endswith("1000/7000 MB") for line in lines)
    assert bool(re.search(r"\x1b\[[\d;]+m", text)) == (width == 120 and not no_color)
