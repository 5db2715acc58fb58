"""Tests for the disk cache: all entry kinds share one size limit, and foreign files are kept."""

import hashlib
import os
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from kgen.acceleration.fallbacks import write_cache_entry
from kgen.core.cache_formats import KINDS, append_checksum
from kgen.core.disk_cache import DiskCache
from kgen.curate.score_cache import ScoreCache
from kgen.models.checkpoints import digests
from kgen.models.text_encoders.prompt_cache import PromptEmbedsCache
from kgen.models.weights import LazyStateDict
from kgen.recipes.runtime import RuntimeConfig, get_cache, use_cache_settings

EMPTY_SHA256 = hashlib.sha256().hexdigest()
ENTRY_NAMES = [
    f"scenes/{EMPTY_SHA256}.zip",
    f"prompts/{EMPTY_SHA256}.entry",
    "scores/1.sqlite",
    "digests/1f-2e-3d-4c-0",
    f"converted/{EMPTY_SHA256[:32]}/config.json",
    f"converted/{EMPTY_SHA256[:32]}/pytorch_model.bin",
]


@pytest.fixture(autouse=True)
def use_working_directory_as_cache(home, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE", ".")


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def create_parent_directories(names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path


def count_cached_files(kgen):
    return {row["kind"]: row["files"] for row in kgen("cache info --json").records}


def write_legacy_pickle_model(directory):
    directory.mkdir()
    (directory / "config.json").write_text("{}")
    path = directory / "pytorch_model.bin"
    torch.save({"weight": torch.ones(4)}, path, _use_new_zipfile_serialization=False)
    return directory


def write_scores(**values):
    with closing(ScoreCache(Path.cwd(), pytest.fail)) as store:
        for key, value in values.items():
            store.put_value(key, value)


def test_foreign_files_and_directory_modes_are_unchanged(kgen, monkeypatch, tmp_path):
    for path in create_parent_directories(
        [*ENTRY_NAMES, "scenes/take1.mov", "scores/1-2.sqlite-wal"]
    ):
        path.write_bytes(b"user" * 100_000)
        path.parent.chmod(0o755)
    original_files = read_files()
    monkeypatch.setenv("KGEN_CACHE_SIZE", "300kB")
    monkeypatch.setattr(digests, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(digests, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    # A digest that an earlier test memoized would not be written to the disk cache.
    digests._get_cached_digest.cache_clear()
    recipe = tmp_path / "r.yaml"
    recipe.write_text("scenes: [{prompt: hills, seconds: 0.125}]")
    kgen(f"animate {recipe} -m mini --size 16x16 --steps 1 --depth flat -o {tmp_path}/frames/")
    write_scores(key=b"value")
    write_cache_entry(Path.cwd(), "kernels.compiled", b"kernels")
    LazyStateDict(write_legacy_pickle_model(tmp_path / "model"))
    assert all(count_cached_files(kgen)[kind] for kind in KINDS)
    assert kgen("cache clear --json").records[0]["bytes"] > 0
    assert read_files() == original_files
    assert {path.parent.stat().st_mode & 0o777 for path in original_files} == {0o755}


def test_entries_of_0_4_0_are_counted_and_cleared(kgen):
    scene, prompt, scores, digest, config, weights = create_parent_directories(ENTRY_NAMES)
    with zipfile.ZipFile(scene, "w") as archive:
        for name in ("0.png", "1.png", "state"):
            archive.writestr(name, b"content")
    prompt.write_bytes(append_checksum(save({"context": torch.ones(2)})))
    with closing(sqlite3.connect(scores)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS kept (key TEXT PRIMARY KEY, value BLOB)")
    digest.write_text(EMPTY_SHA256)
    config.write_text("{}")
    with weights.open("wb") as file:
        torch.save({"weight": torch.ones(4)}, file)
    total_bytes = sum(map(len, read_files().values()))
    assert sum(count_cached_files(kgen).values()) == len(ENTRY_NAMES)
    assert kgen("cache clear --json").records == [{"bytes": total_bytes}]
    assert read_files() == {}


def test_one_limit_evicts_the_least_recently_used_entry_of_any_kind(home):
    write_scores(key=b"value")
    cache = DiskCache(home, limit_bytes=40)
    paths = [home / name for name in ("scenes/a", "prompts/b", "digests/c", "scenes/d")]
    for age, path in enumerate(paths):
        with cache.create_entry(path.parent.name, path.name) as temporary_path:
            temporary_path.write_bytes(bytes(10))
        os.utime(path, (100 - age,) * 2)
    os.utime("scores/1.sqlite", (1, 1))
    assert not cache.reserve_space(35, keep=paths[-1:]) and len(cache.list_entries()) == 5
    assert cache.reserve_space(15, keep=paths[-1:])
    assert set(home.glob("*/*")) == {paths[0], paths[-1]}


def test_scores_that_exceed_the_limit_are_evicted(kgen, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE_SIZE", "50kB")
    write_scores(small=b"value")
    assert count_cached_files(kgen)["scores"] == 1
    write_scores(large=bytes(60_000))
    assert read_files() == {}


def test_clearing_preserves_and_reports_a_modified_entry(kgen):
    with get_cache().create_entry("scenes", "a.zip") as temporary_path:
        temporary_path.write_bytes(b"kgen")
    Path("scenes/a.zip").write_bytes(b"user")
    assert "a.zip, which was modified" in kgen("cache clear").err
    assert read_files() == {Path("scenes/a.zip"): b"user"}


def test_a_zero_limit_keeps_prefetched_prompt_embeds_in_memory_only(home, without_cache):
    write_scores(key=b"value")
    PromptEmbedsCache(home, [], "settings").put_embeds({"a lake": {"context": torch.ones(2)}})
    assert PromptEmbedsCache(home, [], "settings").get_embeds("a lake")["context"].tolist() == [
        1,
        1,
    ]
    assert read_files() == {}


def test_a_worker_uses_its_clients_cache_settings(tmp_path):
    with use_cache_settings(RuntimeConfig(cache=tmp_path / "client", cache_size=1000)):
        (converted,) = LazyStateDict(write_legacy_pickle_model(tmp_path / "model")).files
        assert get_cache().limit_bytes == 1000
        get_cache().reserve_space(0)
    assert converted.is_relative_to(tmp_path / "client") and converted.exists()
    assert read_files() == {}
