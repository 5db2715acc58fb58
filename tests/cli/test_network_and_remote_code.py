"""Tests that kgen sends no telemetry, runs no remote code and suppresses library logging."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kgen.models.catalog import BUILT_IN_DIRECTORY

# The audit hook blocks each network call and logs it to standard error.
NETWORK_AUDIT_SCRIPT = """
import shlex, socket, sys
from kgen.cli import main

def watch(event, details):
    remote = event == "socket.connect" and details[0].family != socket.AF_UNIX
    if remote or event in ("socket.getaddrinfo", "socket.sendto"):
        print(event, details, file=sys.stderr)
        raise PermissionError

sys.addaudithook(watch)
lines, run = sys.argv[1:], main.run_command
main.run_command = lambda _: max(run(shlex.split(line)) for line in lines)
main.main()
"""


def test_normal_runs_are_silent_and_use_no_network(photo, sdxl, kandinsky):
    Path("r.yaml").write_text("scenes: [{prompt: hills, camera: up, seconds: 0.1}]")
    jobs = [
        "txt2img hills -m mini --size 32x32 --fast --refiner mini-refiner",
        "outpaint photo.png hills -m mini --up 8",
        "animate r.yaml -m mini --size 32x32",
        f"img2img photo.png hills -m {sdxl}",
        f"txt2img hills -m {kandinsky} --size 64x64",
    ]
    library_prefixes = "HF_HUB_", "TRANSFORMERS_", "DIFFUSERS_"
    completed_process = subprocess.run(
        [sys.executable, "-c", NETWORK_AUDIT_SCRIPT, *(f"{job} --steps 2 -s 1 -q" for job in jobs)],
        env={
            name: value
            for name, value in os.environ.items()
            if not name.startswith(library_prefixes)
        },
        capture_output=True,
        text=True,
    )
    assert (
        completed_process.returncode,
        completed_process.stderr,
        len(completed_process.stdout.splitlines()),
    ) == (0, "", len(jobs))


def test_remote_code_is_rejected_without_prompting(kgen, photo, monkeypatch):
    monkeypatch.setattr(
        "builtins.input", lambda *_: pytest.fail("input() was called to confirm trust_remote_code")
    )
    model_directory = shutil.copytree(BUILT_IN_DIRECTORY / "depth", Path("depth"))
    (model_directory / "own.py").write_text("open('ran', 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForDepthEstimation": "own.Model"}
    config = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": auto_map})
    )
    Path("r.yaml").write_text("scenes: [{seconds: 0.1}]")
    result = kgen("animate r.yaml --preview --image photo.png --depth ./depth", code=2)
    assert "which kgen does not run" in result.err and not Path("ran").exists()


def test_hub_kernel_in_config_is_not_downloaded(kgen, photo):
    config = shutil.copytree(BUILT_IN_DIRECTORY / "depth", Path("depth")) / "config.json"
    kernel_config = {"attn_implementation": "kernels-community/flash-attn3"}
    config.write_text(json.dumps(json.loads(config.read_text()) | kernel_config))
    Path("r.yaml").write_text("scenes: [{seconds: 0.1}]")
    result = kgen("animate r.yaml --preview --image photo.png --depth ./depth", code=2)
    assert "which kgen does not run" in result.err
    assert os.environ["USE_HUB_KERNELS"] == "NO"
