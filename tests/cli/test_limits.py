"""Tests that oversized input is rejected within limits on memory and CPU time."""

import json
import resource
import struct
import sys
import zlib
from pathlib import Path

import pytest

from tests.support import run_kgen_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these rlimits")

LONG_SUM_EXPRESSION = "+".join(["t"] * 200)


def build_png_header(side_pixels):
    chunks = b"IHDR" + struct.pack(">IIBBBBB", side_pixels, side_pixels, 8, 2, 0, 0, 0), b"IDAT"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


def write_sparse_file(name):
    with Path(name).open("wb") as file:
        file.truncate(50_000_000_000)


def build_nested_yaml_aliases(depth):
    alias_lines = (
        f"a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 9}]\n" for level in range(depth)
    )
    return "a0: &a0 [x]\n" + "".join(alias_lines)


OVERSIZED_INPUT_CASES = {
    "requested size": ("txt2img a --size 5000x5000", None),
    "img2img size": ("img2img photo.png a --size 16000x8000", None),
    "large image": ("img2img in a", lambda: build_png_header(12_000)),
    "huge image": ("img2img in a", lambda: build_png_header(2_000_000_000)),
    "prompt": ("batch in", lambda: "lake " * 2001),
    "frames": ("animate in", lambda: "scenes: [{seconds: 86400}]"),
    "recipe file": ("animate in", write_sparse_file),
    "batch file": ("batch in", write_sparse_file),
    "Deforum file": ("init --from-deforum in", write_sparse_file),
    "Deforum schedule": (
        "init --from-deforum in",
        lambda: json.dumps({"max_frames": 400_000, "angle": f"0:({LONG_SUM_EXPRESSION})"}),
    ),
    "results": ("batch in", lambda: json.dumps({"prompt": "a", "count": 100_000}) * 11),
    "results as text": ("batch in", lambda: json.dumps({"prompt": "a", "count": "100_000"}) * 11),
    "results by flag": ("batch in --count 100000", lambda: "a\n" * 11),
    "aliases": ("animate in", lambda: build_nested_yaml_aliases(12)),
    "aliased text": (
        "animate in",
        lambda: f"scenes: [&a {{prompt: {'(a) ' * 2000}}}{', *a' * 9000}]",
    ),
    "nesting": ("animate in", lambda: "a: " + "[" * 5000),
    "expression": ("animate in", lambda: f"scenes: [{{speed: {'1+' * 2000}1}}]"),
    "expression cost": (
        "animate in",
        lambda: f"scenes: [{{seconds: 20000, speed: {LONG_SUM_EXPRESSION}}}]",
    ),
    "many moves": ("animate in", lambda: f"scenes: [{{seconds: 999, camera: [{'up,' * 9000}]}}]"),
}


def set_resource_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (700_000_000,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


@pytest.mark.parametrize("case", OVERSIZED_INPUT_CASES)
def test_oversized_input_is_rejected_within_resource_limits(photo, case):
    command_line, build_input = OVERSIZED_INPUT_CASES[case]
    if build_input is write_sparse_file:
        write_sparse_file("in")
    elif build_input:
        input_data = build_input()
        Path("in").write_bytes(input_data if isinstance(input_data, bytes) else input_data.encode())
    completed_process = run_kgen_process(
        *command_line.split(), text=True, preexec_fn=set_resource_limits
    )
    Path("in").unlink(missing_ok=True)
    assert (completed_process.returncode, completed_process.stderr.count("\n")) == (2, 1), (
        completed_process.stderr
    )
    assert "past the limit" in completed_process.stderr
