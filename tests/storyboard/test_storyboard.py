"""Tests storyboards: fitting, joins, audio, caching, resuming and invalid recipes."""

import itertools
import json
import threading
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from benchmarks.quality.storyboard import find_click_times, write_click_clip
from kgen.recipes.merge import load_animation_job
from kgen.recipes.runtime import RuntimeConfig
from kgen.recipes.yaml_loader import YamlDocument
from kgen.runtime.executor import Executor
from kgen.runtime.parallel_executor import ParallelExecutor
from kgen.runtime.runner import RunOptions, run_job
from kgen.storage.paths import OutputTarget
from kgen.storage.resume import ResumeStore
from kgen.tasks import frame_stream
from kgen.tasks.base import PlanOptions
from kgen.tasks.registry import TASKS
from tests.recipes.prompts.test_prompts import install_content_filter  # noqa: F401
from tests.support import get_max_pixel_difference, probe_video, read_video_frames, write_rows
from tests.video_helpers import create_pan_frames, write_frame_directory
from tests.video_models import read_audio_samples, read_frame_directory

DEFAULTS = {"model": "mini", "size": "64x32", "fps": 8, "seed": 1, "steps": 2, "depth": "flat"}
CAMERA = {"prompt": "a lake", "camera": "right", "seconds": 0.5}
GENERATED = {"task": "txt2vid", "prompt": "a desert", "seconds": 0.5}
CONTINUED = {"task": "img2vid", "prompt": "a forest", "seconds": 0.5}
FILE = {"video": "frames"}


def write_recipe(*scenes, **keys):
    Path("a.yaml").write_text(yaml.safe_dump(DEFAULTS | keys | {"scenes": list(map(dict, scenes))}))


def render_frames(kgen, flags=""):
    kgen(f"animate a.yaml -o out/ --force {flags}")
    return read_frame_directory("out")


@pytest.fixture
def file_frames():
    """Write six frames to `frames`, which takes the recipe's frame rate."""
    write_frame_directory(frames := create_pan_frames(6, size=(64, 32)))
    return np.stack(frames)


@pytest.fixture
def executed_plans(monkeypatch):
    plans, run_plan = [], Executor.run_plan
    monkeypatch.setattr(
        Executor,
        "run_plan",
        lambda self, plan, on_event: plans.append(plan) or run_plan(self, plan, on_event),
    )
    return plans


def test_three_kinds_are_joined_cached_and_resumed(kgen, monkeypatch, file_frames, executed_plans):
    scenes = [CAMERA, FILE, CONTINUED, GENERATED | {"cut": True}]
    write_recipe(*scenes)
    frames = render_frames(kgen)
    assert len(frames) == 18 and np.array_equal(frames[4:10], file_frames)
    assert np.array_equal(executed_plans[1].inputs["image"], file_frames[-1])
    assert not Path("out/.resume").exists()

    executed_plans.clear()
    assert np.array_equal(render_frames(kgen, "--scene 3"), frames[10:14])
    write_recipe(*scenes, transition=0)
    cut_frames = render_frames(kgen)
    assert not executed_plans
    for index, weight in {1: 0, 2: 1 / 3, 3: 2 / 3}.items():
        expected = (1 - weight) * cut_frames[index] + weight * file_frames[0]
        assert get_max_pixel_difference(frames[index], expected) <= 1

    write_recipe(*scenes[:3], scenes[3] | {"seed": 7})
    new_take = render_frames(kgen)
    assert [plan.job.seed for plan in executed_plans] == [7]
    assert np.array_equal(new_take[:14], frames[:14]) and np.any(new_take[14:] != frames[14:])

    monkeypatch.setenv("KGEN_CACHE_SIZE", "0")
    monkeypatch.setattr(frame_stream, "CHECKPOINT_INTERVAL_SECONDS", 0)
    write_recipe(*scenes)
    add_checkpoint, counter = ResumeStore.add_checkpoint, itertools.count(1)

    def add_checkpoint_and_interrupt(store, checkpoint):
        add_checkpoint(store, checkpoint)
        if next(counter) % 4 == 0 and store.directory.name.startswith("shot-"):
            raise KeyboardInterrupt

    monkeypatch.setattr(ResumeStore, "add_checkpoint", add_checkpoint_and_interrupt)
    kgen("animate a.yaml -o resumed/", code=130)
    notes = "".join(kgen("animate a.yaml -o resumed/ --resume", code=130).err for _ in range(2))
    assert "resuming after step" in notes and "resuming after frame" in notes
    monkeypatch.setattr(ResumeStore, "add_checkpoint", add_checkpoint)
    kgen("animate a.yaml -o resumed/ --resume")
    assert np.array_equal(read_frame_directory("resumed"), frames)
    assert not Path("resumed/.resume").exists()


def test_scene_before_an_anchor_ends_on_its_first_frame(kgen, file_frames, executed_plans):
    write_recipe(
        CAMERA | {"seconds": 1}, FILE | {"anchor": True}, GENERATED, CAMERA | {"anchor": True}
    )
    frames = render_frames(kgen).astype(int)
    clip_plan = next(plan for plan in executed_plans if plan.job.task == "txt2vid")
    assert len(frames) == 22 and np.array_equal(clip_plan.inputs["end_image"], frames[18])
    for anchor_index, far_index in ((8, 0), (18, 14)):
        near, far = (
            np.abs(frames[index] - frames[anchor_index]).mean()
            for index in (anchor_index - 1, far_index)
        )
        assert 0 < near < far / 2


def test_scene_flag_renders_one_scene_of_a_camera_shot(
    kgen, file_frames, executed_plans, without_cache
):
    write_recipe(FILE, CAMERA, CAMERA | {"prompt": "snow", "cut": True}, FILE, steps=1)
    frames = render_frames(kgen)
    assert np.array_equal(render_frames(kgen, "--scene 3"), frames[10:14])
    assert np.array_equal(render_frames(kgen, "--scene 1"), frames[:6])
    assert [plan.frame_range for plan in executed_plans] == [None, (4, 8), (0, 4)]


def test_each_model_loads_once_and_generated_audio_is_cached(
    kgen, video_model_factory, loaded_components
):
    clip = GENERATED | {"model": str(video_model_factory("distilled")), "steps": 1, "cut": True}
    write_recipe(
        clip, CAMERA | {"cut": True}, clip | {"prompt": "rain"}, CAMERA | {"prompt": "sea"}
    )
    kgen("animate a.yaml -o a.mov --codec prores")
    assert [loaded_components.count(name) for name in ("transformer", "unet")] == [1, 1]
    assert loaded_components.count("text_encoder") == 2
    samples = read_audio_samples("a.mov")
    levels = np.abs(samples).reshape(4, -1)[:, 1000:-1000].mean(1)
    assert len(samples) == 2 * 2 * 44100 and (levels > 0).tolist() == [True, False, True, False]
    kgen("animate a.yaml -o b.mov --codec prores")
    assert np.array_equal(read_audio_samples("b.mov"), samples)


def test_clip_audio_stays_in_step_over_thirty_shots(kgen):
    write_click_clip(Path("a.mp4"), fps=25, sample_rate=44100)
    write_click_clip(Path("b.mkv"), fps=30, sample_rate=22050, audio_delay_seconds=0.05)
    scenes = [{"video": name, "seconds": 0.37} for name in ("a.mp4", "b.mkv") * 15]
    write_recipe(*scenes, fps="30000/1001", transition=0, size="32x16")
    kgen("animate a.yaml -o out.mp4")
    is_flash = read_video_frames("out.mp4").mean((1, 2, 3)) > 128
    flash_indices = np.flatnonzero(np.diff(is_flash.astype(int)) > 0) + 1
    assert len(is_flash) == 333 and len(flash_indices) == 30
    assert np.abs(find_click_times(Path("out.mp4")) * 30000 / 1001 - flash_indices).max() < 1


def test_recipe_audio_replaces_clip_audio_and_follows_the_selected_scene(kgen):
    write_click_clip(Path("a.mp4"), fps=25, sample_rate=44100)
    write_click_clip(Path("b.mp4"), fps=25, sample_rate=44100, click_seconds=0.6)
    scenes = [{"video": "a.mp4", "beats": 1}] * 2
    write_recipe(*scenes, audio="b.mp4", audio_start=0.05, bpm=120)
    kgen("animate a.yaml -o out.mp4")
    assert find_click_times(Path("out.mp4")) == pytest.approx([0.55], abs=0.01)
    kgen("animate a.yaml -o second.mp4 --scene 2")
    assert find_click_times(Path("second.mp4")) == pytest.approx([0.05], abs=0.01)


def test_file_is_fitted_and_holds_its_last_frame(kgen, file_frames):
    write_recipe(FILE | {"seconds": 1.5}, size="32x32", loop=True)
    notes = kgen("animate a.yaml -o out/").err
    assert "cropped to fit 32x32" in notes and "holds its last frame after 0.75 s" in notes
    frames, cropped = read_frame_directory("out"), file_frames[:, :, 16:48]
    assert len(frames) == 12 and np.array_equal(frames[:6], cropped)
    assert get_max_pixel_difference(frames[-1], cropped[-1] / 7 + cropped[0] / 7 * 6) <= 1


def test_preview_runs_no_video_model(kgen, photo, executed_plans):
    write_click_clip(Path("a.mp4"), fps=25, sample_rate=44100)
    scenes = GENERATED | {"model": "wan"}, {"video": "a.mp4"}, CONTINUED | {"model": "wan"}
    write_recipe(*scenes, CAMERA | {"image": "photo.png"})
    kgen("animate a.yaml --preview -o out.mp4")
    assert [list(plan.models) for plan in executed_plans] == [[]]
    assert len(read_video_frames("out.mp4")) == 20 and "Audio" in probe_video("out.mp4")
    assert not Path("out.mp4.resume").exists()


def test_dry_run_keeps_the_video_clock_and_beat_grid(kgen, file_frames):
    camera = CAMERA | {"camera": {"x": "time / 10"}, "strength": "beat / 2"}
    write_recipe(CAMERA | {"seconds": 1.25}, camera | {"cut": True}, bpm=100)
    expected = kgen("animate a.yaml --dry-run --json").records[10:]
    write_recipe(FILE, GENERATED, camera, bpm=100)
    rows = kgen("animate a.yaml --dry-run --json").records
    assert [row["scene"] for row in rows] == [1] * 6 + [2] * 4 + [3] * 4
    for key in ("frame", "time", "velocity", "strength"):
        assert [row[key] for row in rows[10:]] == [row[key] for row in expected]


def test_recipe_keys_reach_only_its_own_model_but_flags_reach_all(kgen, file_frames):
    def plan_steps(**flags):
        job = load_animation_job(YamlDocument(Path("a.yaml")), flags)
        plan = TASKS["animate"].create_plan(job, PlanOptions(), lambda _: None)
        return [shot.plan.job.steps for shot in plan.inputs["shots"]]

    wan = GENERATED | {"model": "wan", "prompt": "rain"}
    write_recipe(CAMERA, GENERATED, wan, wan | {"steps": 9})
    assert plan_steps() == [2, 2, 50, 9] and plan_steps(steps=3) == [3] * 4
    write_recipe(FILE, wan, strength=0.5)
    notes = kgen("animate a.yaml --dry-run").err
    assert "no scene uses the recipe's steps, depth, strength" in notes


def test_clips_are_rendered_on_two_executors_at_once(kgen, without_cache):
    write_recipe(GENERATED, GENERATED | {"prompt": "snow"}, steps=1)
    expected = render_frames(kgen)
    config, barrier, lock = RuntimeConfig(), threading.Barrier(2), threading.Lock()

    class MeetingExecutor(Executor):
        def run_plan(self, plan, on_event):
            barrier.wait(timeout=60)
            with lock:  # Loading a model is not thread-safe.
                super().run_plan(plan, on_event)

    executor = ParallelExecutor(config, lambda: [MeetingExecutor(config) for _ in range(2)])
    job = load_animation_job(YamlDocument(Path("a.yaml")), {})
    run_job(job, RunOptions(OutputTarget("parallel/")), executor, lambda _: None)
    assert np.array_equal(read_frame_directory("parallel"), expected)


def test_content_filter_checks_video_files(kgen, file_frames, install_content_filter):  # noqa: F811
    write_recipe(FILE)
    install_content_filter(9.0)
    assert "refused frame 0 of scene 1" in kgen("animate a.yaml --safe -o a/", code=1).err
    install_content_filter(-9.0)
    assert np.array_equal(render_frames(kgen, "--safe"), file_frames)


def test_batch_row_and_replay(kgen, file_frames):
    write_recipe(FILE, CONTINUED | {"prompt": "a {lake|desert}"}, FILE)
    write_rows({"recipe": "a.yaml", "output": "a.mp4"})
    kgen("batch rows.jsonl -o out/")
    row = json.loads(kgen("info out/a.mp4 --json").out)
    assert [scene["seconds"] for scene in row["scenes"]] == [0.75, 0.5, 0.75]
    write_rows(row | {"output": "b.mp4"})
    kgen("batch rows.jsonl -o out/")
    assert np.array_equal(read_video_frames("out/a.mp4"), read_video_frames("out/b.mp4"))


@pytest.mark.parametrize(
    ("scenes", "message"),
    [
        ([CONTINUED], "scene 1: there is no frame for img2vid to continue from"),
        ([CAMERA, CONTINUED | {"cut": True}], "scene 2: there is no frame"),
        ([CAMERA, GENERATED | {"camera": "left"}], "a txt2vid scene cannot use `camera`"),
        ([GENERATED | {"image": "a.png"}], "cannot use `image`"),
        ([FILE | {"task": "txt2vid"}], "a `video` scene cannot use `task`"),
        ([CAMERA | {"model": "wan"}], "`model` needs `task"),
        ([GENERATED | {"task": "txt2img"}], "did you mean txt2vid"),
        ([GENERATED | {"model": "sdxl"}], "sdxl makes no video"),
        ([GENERATED | {"guidance": "1 + t"}], "one number for `guidance`"),
        ([FILE, {"task": "txt2vid"}], "scene 2: it needs a prompt"),
        ([{"video": "missing.mp4"}], "cannot read"),
        ([FILE, CAMERA | {"anchor": True}], "cannot arrive at this one"),
        ([GENERATED | {"model": "wan"}, CAMERA | {"anchor": True}], "wan cannot arrive"),
        ([FILE, CONTINUED | {"model": "wan", "end_image": "a.png"}], "wan cannot end on"),
        ([FILE, CAMERA | {"strength": "1 + t"}], "scene 2: strength is"),
    ],
)
def test_invalid_storyboard_is_refused_with_its_line(kgen, file_frames, scenes, message):
    Image.new("RGB", (64, 32)).save("a.png")
    write_recipe(*scenes)
    error = kgen("animate a.yaml --dry-run", code=2).err
    assert message in error and "a.yaml" in error
