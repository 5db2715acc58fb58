"""Tests of `pull --dry-run` and `list loras`."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from kgen.models.checkpoints.loras import find_lora
from kgen.recipes.loras import Lora
from tests.models.checkpoints.test_hub import hub  # noqa: F401
from tests.support import run_kgen_process


def test_pull_dry_run_lists_exactly_what_pull_downloads(hub, home):  # noqa: F811
    def list_missing_files():
        result = run_kgen_process("pull", "sdxl", "--dry-run", "--json", text=True, check=True)
        rows = map(json.loads, result.stdout.splitlines())
        return {(row["source"], row["file"], row["bytes"]) for row in rows}

    listed_files = list_missing_files()
    assert not hub.downloads
    run_kgen_process("pull", "sdxl", check=True)
    downloaded_files = {
        (snapshot.parents[1].name.removeprefix("models--").replace("--", "/"), name, size)
        for snapshot in home.parent.glob("hub/hub/models--*/snapshots/*")
        for path in snapshot.rglob("*")
        if path.is_file()
        for name, size in [(path.relative_to(snapshot).as_posix(), path.stat().st_size)]
    }
    assert listed_files == downloaded_files != set() and list_missing_files() == set()


def test_pull_dry_run_gives_the_catalog_size_when_offline(kgen):
    assert kgen("pull z-image --dry-run --json").records == [
        {"model": "z-image", "download": "33 GB"}
    ]
    assert "downloaded already" in kgen("pull mini --dry-run").err


def test_list_loras_gives_names_that_resolve(kgen, monkeypatch):
    assert "KGEN_LORA_DIR" in kgen("list loras", code=2).err
    Path("loras/styles").mkdir(parents=True)
    monkeypatch.setenv("KGEN_LORA_DIR", "loras")
    assert kgen("list loras").out == ""
    metadata = {"ss_base_model_version": "sdxl_base_v1-0", "modelspec.trigger_phrase": "ink\x1b[2J"}
    save_file({"a": np.zeros(1)}, "loras/styles/ink v1.2.safetensors", metadata)
    for name in ("broken.safetensors", "._broken.safetensors", "notes.txt"):
        Path("loras", name).write_text("text")
    broken, ink = kgen("list loras --json").records
    assert (broken["name"], broken["size"]) == ("broken", "unreadable")
    assert (ink["base_model"], ink["trigger"]) == tuple(metadata.values())
    assert Path(find_lora(Lora(ink["name"])).file).name == "ink v1.2.safetensors"
    assert "\x1b" not in kgen("list loras").out
