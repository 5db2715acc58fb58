"""Tests of signals and closed standard streams, from process startup to exit."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.speed.signals import EXPECTED_EXIT, interrupt_job
from tests.support import KGEN_COMMAND

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

TXT2IMG_COMMAND = "txt2img lake -m mini --steps 1 --size 32x32"
# This script runs kgen's entry point with `{}` replaced by the body of the command.
MAIN_SCRIPT_TEMPLATE = """
import atexit, os, signal, sys, time
from kgen.cli import exit_codes, main, signals
from kgen.cli.display import Display
from kgen.errors import InputError
from kgen.tasks.events import Note

def stop(number=signal.SIGTERM):
    os.kill(os.getpid(), number)
    time.sleep(0.01)

def app(*_, **__):
{}

exit_codes.build_root_command = lambda _: app
main.main()
"""


def run_main_with_body(body, **options):
    command = [
        sys.executable,
        "-c",
        MAIN_SCRIPT_TEMPLATE.format(textwrap.indent(body, "    ")),
        "job",
    ]
    completed_process = subprocess.run(
        command, capture_output=True, text=True, timeout=60, **options
    )
    return completed_process.returncode, completed_process.stderr, completed_process.stdout


@pytest.mark.parametrize(
    ("signal_number", "delay_seconds"),
    [(signal.SIGINT, 0), (signal.SIGINT, 0.1), (signal.SIGHUP, 0.3), (signal.SIGTERM, 1.2)],
)
def test_signal_during_startup_exits_cleanly(home, signal_number, delay_seconds):
    assert interrupt_job(signal_number, delay_seconds, home)[:2] == EXPECTED_EXIT


@pytest.mark.parametrize(
    "body",
    [
        "try: stop()\nexcept BaseException: pass\nfor _ in range(3000): time.sleep(0.01)\nprint(1)",
        "try: stop()\nexcept BaseException: raise InputError('damaged') from None",
        "try: stop()\nexcept BaseException: raise ImportError",
        "class Held:\n  def __del__(self): stop()\nHeld()\nfor _ in range(3000): time.sleep(0.01)",
        "try:\n  try: stop()\n  except BaseException: raise InputError('damaged')\n"
        "except InputError: Display()(Note('line 1: damaged'))",
    ],
    ids=["suppressed", "as InputError", "as ImportError", "in finalizer", "as row error"],
)
def test_caught_or_converted_interrupt_exits_130(body):
    assert run_main_with_body(body) == (*EXPECTED_EXIT, "")


def test_signal_does_not_interrupt_import_or_cleanup():
    Path("native.py").write_text(
        "import __main__\n__main__.stop()\nprint('set up', flush=True)\nimport time"
    )
    body = (
        "try:\n  import native\n  for _ in range(3000): time.sleep(0.01)\n"
        "finally:\n  stop()\n  time.sleep(0.1)\n  print('cleaned', flush=True)"
    )
    assert run_main_with_body(body) == (*EXPECTED_EXIT, "set up\ncleaned\n")


def test_blocked_cleanup_times_out():
    body = "signals.GRACE_SECONDS = 0.1\ntry: stop()\nfinally: time.sleep(999)"
    assert run_main_with_body(body)[0] == 130


def test_signal_in_atexit_handler_preserves_exit_code():
    body = "atexit.register(lambda: (print('ran', flush=True), stop()))\nraise InputError('no')"
    assert run_main_with_body(body) == (2, "kgen: error: no\n", "ran\n")


def test_ignored_sighup_stays_ignored():
    def ignore_sighup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    assert run_main_with_body("stop(signal.SIGHUP)\nprint('done')", preexec_fn=ignore_sighup) == (
        0,
        "",
        "done\n",
    )


def run_in_shell(command_line):
    return subprocess.run(
        f"{shlex.join(KGEN_COMMAND)} {command_line}", shell=True, capture_output=True
    )


@pytest.mark.parametrize(
    ("command_line", "exit_code"),
    [
        ("txt2img a -o - >&-", 2),
        ("list styles >&-", 1),
        ("--help >&-", 1),
        ("txt2img - <&-", 2),
        ("img2img - a <&-", 2),
    ],
)
def test_closed_required_stream_prints_single_line_error(command_line, exit_code):
    completed_process = run_in_shell(command_line)
    assert (
        completed_process.returncode,
        completed_process.stderr.count(b"\n"),
        completed_process.stderr[:12],
    ) == (
        exit_code,
        1,
        b"kgen: error:",
    )


def test_closed_unused_streams_do_not_affect_output(in_process_worker):
    assert run_in_shell(f"{TXT2IMG_COMMAND} -o a.png <&- >&- 2>&-").returncode == 0
    assert Image.open("a.png").size == (32, 32)
    command_with_warning = "img2img a.png 'lake 🌲' -m mini --steps 2 -s 1 -o -"
    baseline = run_in_shell(command_with_warning)
    assert (
        baseline.stderr and run_in_shell(f"{command_with_warning} 2>&-").stdout == baseline.stdout
    )


def run_with_closed_pipe(command_line):
    """Run a command whose standard output is a pipe that has no reader."""
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with os.fdopen(write_fd, "wb") as stdout:
        completed_process = subprocess.run(
            [*KGEN_COMMAND, *command_line.split()], stdout=stdout, stderr=subprocess.PIPE
        )
    return completed_process.returncode, completed_process.stderr


def test_closed_pipe_fails_only_when_output_is_stdout(in_process_worker):
    assert run_with_closed_pipe("list styles") == (0, b"")
    assert run_with_closed_pipe(f"{TXT2IMG_COMMAND} -q --count 2 -o a.png") == (0, b"")
    assert Path("a-2.png").exists()
    assert run_with_closed_pipe(f"{TXT2IMG_COMMAND} -q -o -") == (1, b"")


def test_unencodable_file_name_prints_single_line_error(monkeypatch):
    Path("prompts.txt").write_text("café", "utf-8")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    completed_process = run_in_shell("batch prompts.txt -m mini")
    assert (completed_process.returncode, completed_process.stderr.count(b"\n")) == (2, 1)
    assert b"use a UTF-8 locale" in completed_process.stderr
