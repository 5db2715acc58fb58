"""Tests for the segment cache, which reuses unchanged frames after a recipe is edited."""

import os
import re
from pathlib import Path

import pytest
import yaml

from tests.animate.test_animate_command import read_png_frames
from tests.support import get_max_pixel_difference, interrupt_at_frame, run_kgen_process

SCENES = [
    {"prompt": prompt, "camera": "right", "seconds": 1} for prompt in ("hills", "sea", "dunes")
]


@pytest.fixture(autouse=True)
def cache_directory(home):
    return Path(os.environ["KGEN_CACHE"], "scenes")


def write_recipe(scene_overrides=None, **job_overrides):
    """Write r.yaml. `scene_overrides` maps a scene index to the keys that it replaces."""
    scenes = [
        scene | (scene_overrides or {}).get(scene_index, {})
        for scene_index, scene in enumerate(SCENES)
    ]
    job = {"model": "mini", "size": "32x32", "fps": 4, "steps": 3, "seed": 1, "depth": "flat"}
    Path("r.yaml").write_text(yaml.safe_dump(job | {"scenes": scenes} | job_overrides))


@pytest.fixture
def render_and_count_reused(kgen):
    """Return a function that renders r.yaml and returns the number of reused frames."""

    def render_video(flags="-o f/ --force"):
        reuse_match = re.search(r"reusing (\d+) of", kgen(f"animate r.yaml {flags}").err)
        return int(reuse_match[1]) if reuse_match else 0

    return render_video


@pytest.fixture
def render_uncached(kgen, monkeypatch):
    """Return a function that renders r.yaml with the cache disabled and returns the frames."""

    def render_video():
        with monkeypatch.context() as patched:
            patched.setenv("KGEN_CACHE_SIZE", "0")
            assert "reusing" not in kgen("animate r.yaml -o fresh/ --force").err
        return read_png_frames("fresh")

    return render_video


@pytest.mark.parametrize(
    ("initial_scenes", "edited_scenes", "job_keys", "expected_count"),
    [
        ({}, {2: {"seed": 5}}, {"cadence": 2}, 7),
        ({2: {"cut": True}}, {0: {"seconds": 1.5}}, {}, 4),
        ({2: {"cut": True}}, {0: {"prompt": "snow"}}, {"loop": True}, 2),
    ],
)
def test_segments_unaffected_by_an_edit_are_reused(
    render_and_count_reused,
    render_uncached,
    initial_scenes,
    edited_scenes,
    job_keys,
    expected_count,
):
    write_recipe(initial_scenes, **job_keys)
    assert render_and_count_reused() == 0
    write_recipe(initial_scenes | edited_scenes, **job_keys)
    assert render_and_count_reused() == expected_count
    assert get_max_pixel_difference(read_png_frames("f"), render_uncached()) == 0


def test_the_cache_key_covers_file_content_and_settings(render_and_count_reused, photo):
    write_recipe({2: {"image": "photo.png"}})
    assert (render_and_count_reused("-o a.mp4"), render_and_count_reused()) == (0, 12)
    photo.rotate(180).save("photo.png")
    assert (
        render_and_count_reused(),
        render_and_count_reused("-o g/ --precision fp32 --size 32x48"),
    ) == (8, 0)


def test_resuming_after_an_edit_to_finished_frames(
    kgen, render_and_count_reused, render_uncached, monkeypatch
):
    write_recipe(seed=-1)
    for frame_count in (5, 6):
        with monkeypatch.context() as patched:
            interrupt_at_frame(patched, frame_count)
            kgen("animate r.yaml -o f/ --resume", code=130)
    write_recipe({2: {"prompt": "snow"}}, seed=-1)
    stderr = kgen("animate r.yaml -o f/ --resume").err
    assert "reusing 6 of 12" in stderr
    write_recipe({2: {"prompt": "snow"}}, seed=int(re.search(r"`seed: (\d+)`", stderr)[1]))
    assert get_max_pixel_difference(read_png_frames("f"), render_uncached()) == 0


def test_a_piped_video_is_cached_when_a_worker_renders_it(in_process_worker):
    write_recipe({2: {"cut": True}})
    first_run, second_run = (run_kgen_process("animate", "r.yaml", "-o", "-") for _ in range(2))
    assert b"reusing 12 of 12" in second_run.stderr
    assert first_run.stdout
    assert first_run.stdout == second_run.stdout


def test_corrupt_entries_are_regenerated(render_and_count_reused, cache_directory):
    write_recipe()
    render_and_count_reused("-o whole/")
    entries = sorted(cache_directory.iterdir(), key=lambda path: -path.stat().st_mtime_ns)
    content = entries[-1].read_bytes()
    entries[-1].write_bytes(content[:99] + bytes([content[99] ^ 1]) + content[100:])
    assert render_and_count_reused() == 10
    entries[-2].write_bytes(content[:200])
    assert (render_and_count_reused(), render_and_count_reused()) == (8, 12)
    assert get_max_pixel_difference(read_png_frames("f"), read_png_frames("whole")) == 0


def test_the_cache_is_private_size_limited_and_clearable(
    kgen, render_and_count_reused, cache_directory, monkeypatch
):
    write_recipe()
    monkeypatch.setenv("KGEN_CACHE_SIZE", "60kB")
    assert (render_and_count_reused(), render_and_count_reused()) == (
        0,
        4,
    )  # Only the first 4 frames fit in the limit.
    assert not any(
        path.stat().st_mode & 0o077 for path in (cache_directory, *cache_directory.iterdir())
    )
    scenes = kgen("cache info --json").records[0]
    assert 0 < scenes["bytes"] <= scenes["limit"] == 60_000
    assert "freed" in kgen("cache clear").out and not any(cache_directory.iterdir())
    monkeypatch.setenv("KGEN_CACHE_SIZE", "5")
    assert "KGEN_CACHE_SIZE: '5' needs a unit" in kgen("animate r.yaml", code=2).err
