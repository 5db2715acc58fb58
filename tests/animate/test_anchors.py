"""Tests `anchor`, `end_image` and `--scene`."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.simulated_gpu import simulate_gpu
from kgen.animate.renderer import AnimationRenderer
from kgen.runtime.executor import Executor
from tests.animate.test_animate_command import read_png_frames
from tests.animate.test_timeline import create_timeline
from tests.animate.test_timing import write_recipe
from tests.support import (
    get_max_pixel_difference,
    get_mean_pixel_difference,
    interrupt_at_frame,
    read_video_frames,
)

SMALL_VIDEO = {"size": "32x32", "fps": 6, "steps": 2, "sampler": "euler"}
# Each has six frames, of which the last two are a closure if an anchor follows.
ANCHORED_SCENES = [
    {"prompt": prompt, "camera": camera, "seconds": 1, "anchor": True}
    for prompt, camera in [("hills", "up"), ("dunes", "right"), ("the sea", "left"), ("snow", "up")]
]


def render_frames(kgen, scenes, flags="", **keys):
    write_recipe(*scenes, **SMALL_VIDEO | keys)
    shutil.rmtree("f", ignore_errors=True)
    result = kgen(f"animate r.yaml -o f/ {flags}")
    return read_png_frames("f"), result.err


def test_new_take_changes_only_its_scene_and_the_transition_into_it(kgen, monkeypatch):
    frames, _ = render_frames(kgen, ANCHORED_SCENES)
    scenes = [*ANCHORED_SCENES]
    scenes[2] = scenes[2] | {"seed": 9, "camera": "zoom-in"}
    edited_frames, messages = render_frames(kgen, scenes)
    # Frame 17 is the next anchor's image, one frame of its own motion earlier.
    assert np.flatnonzero((frames != edited_frames).any((1, 2, 3))).tolist() == [*range(10, 17)]
    assert "reusing 16 of 24 frames" in messages
    monkeypatch.setenv("KGEN_CACHE_SIZE", "0")
    assert np.array_equal(render_frames(kgen, scenes)[0], edited_frames)
    txt2img_image = kgen(
        "txt2img 'the sea' -m mini -s 9 --size 32x32 --steps 2 --sampler euler"
    ).image
    assert get_max_pixel_difference(edited_frames[12], txt2img_image) <= 1


@pytest.mark.parametrize("fast", [False, True])
def test_anchor_is_reached_without_a_cut(kgen, fast):
    scenes = [
        {"prompt": "dunes at night", "camera": "right", "seconds": 1},
        {"prompt": "hills at noon", "camera": "right", "seconds": 0.25, "anchor": True},
    ]
    frames, _ = render_frames(kgen, scenes, size="64x64", fps=16, steps=6, fast=fast)
    steps = [get_mean_pixel_difference(*frames[index : index + 2]) for index in range(15, 19)]
    assert get_mean_pixel_difference(frames[9], frames[16]) > 10 * steps[0]
    assert steps[0] <= 1.5 * np.median(steps[1:])


def test_end_image_is_the_last_frame_and_part_of_the_cache_key(kgen):
    scenes = [
        {"prompt": "hills", "camera": "up", "seconds": 1, "end_image": "end.png"},
        {"prompt": "dunes", "seconds": 1},
    ]
    for color in ("navy", "orange"):
        (image := Image.new("RGB", (30, 22), color)).save("end.png")
        frames, messages = render_frames(kgen, scenes, size="30x22", fps=12, cadence=2)
        assert np.array_equal(frames[11], image)
        distances = [get_mean_pixel_difference(frames[index], image) for index in (6, 10, 12)]
        assert max(distances[1:]) < distances[0] / 2
    assert "reusing 7 of 24 frames" in messages


def test_prompt_transition_follows_an_end_image(photo):
    timeline = create_timeline({"prompt": "a", "end_image": "photo.png"}, {"prompt": "b"})
    assert not any(timeline[index].prompt_blend for index in range(96))
    assert [timeline[index].prompt_blend for index in (107, 119, 120)] == pytest.approx([0.5, 1, 0])
    assert [timeline[index].prompts.prompt for index in (119, 120)] == ["a", "b"]
    assert timeline[96].effective_strength < 0.4 < 0.7 < timeline[110].effective_strength


@pytest.mark.parametrize("frame_index", [5, 12])
def test_resume_at_a_closure_gives_the_same_frames(
    kgen, photo, monkeypatch, without_cache, frame_index
):
    scenes = [ANCHORED_SCENES[0], ANCHORED_SCENES[1] | {"end_image": "photo.png"}]
    scenes.append({"prompt": "snow", "seconds": 0.5})
    expected_frames, _ = render_frames(kgen, scenes)
    interrupt_at_frame(monkeypatch, frame_index)
    kgen("animate r.yaml -o g/", code=130)
    assert "resuming after" in kgen("animate r.yaml -o g/ --resume").err
    assert np.array_equal(read_png_frames("g"), expected_frames)


def test_one_scene_has_its_frames_of_the_whole_video(kgen, monkeypatch):
    cadence = 4  # The last frame of scene 2 is then interpolated from the first of scene 3.
    scenes = [*ANCHORED_SCENES[:2], {"camera": "left", "seconds": 1}, ANCHORED_SCENES[3]]
    with monkeypatch.context() as patched:
        patched.setenv("KGEN_CACHE_SIZE", "0")
        expected_frames, _ = render_frames(kgen, scenes, cadence=cadence)
        frames, _ = render_frames(kgen, scenes, "--scene 2", cadence=cadence)
    assert np.array_equal(frames, expected_frames[6:12])
    frames, _ = render_frames(kgen, scenes, "--scene 3", cadence=cadence)
    assert np.array_equal(frames, expected_frames[12:18])
    frames, messages = render_frames(kgen, scenes, cadence=cadence)
    assert np.array_equal(frames, expected_frames) and "reusing 12 of 24 frames" in messages
    monkeypatch.delattr(AnimationRenderer, "_render_keyframe")
    frames, messages = render_frames(kgen, scenes, "--scene 2", cadence=cadence)
    assert np.array_equal(frames, expected_frames[6:12]) and "reusing 6 of 6 frames" in messages


def test_one_scene_resumes_under_its_own_name(kgen, monkeypatch, without_cache):
    scenes = [ANCHORED_SCENES[0], {"camera": "left", "seconds": 1}]
    write_recipe(*scenes, **SMALL_VIDEO)
    kgen("animate r.yaml --scene 2 -o expected.mp4")
    interrupt_at_frame(monkeypatch, 9)
    kgen("animate r.yaml --scene 2", code=130)
    write_recipe(scenes[0] | {"camera": "down", "transition": 0}, scenes[1], **SMALL_VIDEO)
    assert "scenes changed" in kgen("animate r.yaml --scene 2 --resume", code=2).err
    write_recipe(*scenes, **SMALL_VIDEO)
    assert "after 3 of 6 frames" in kgen("animate r.yaml --scene 2 --resume").err
    assert Path("r-scene-2.mp4").read_bytes() == Path("expected.mp4").read_bytes()


def test_new_keys_replay_from_metadata(kgen, photo):
    scenes = [{"prompt": "hills", "beats": 2, "camera": "handheld", "ease": True}]
    scenes.append(ANCHORED_SCENES[1] | {"end_image": "photo.png"})
    write_recipe(*scenes, bpm=120, fov=40, **SMALL_VIDEO)
    kgen("animate r.yaml -o a.mp4")
    Path("row.json").write_text(kgen("info a.mp4 --json").out)
    replayed_path = kgen("batch row.json -o replayed/").out.strip()
    assert np.array_equal(read_video_frames(replayed_path), read_video_frames("a.mp4"))


def test_two_executors_render_the_frames_of_one(kgen, monkeypatch, without_cache):
    def create_executors(address, runtime_config):
        return nullcontext([Executor(runtime_config, keep_warm=0) for _ in range(2)])

    monkeypatch.setattr("kgen.runtime.ray_executor.create_ray_executors", create_executors)
    expected_frames, _ = render_frames(kgen, ANCHORED_SCENES[:2])
    frames, _ = render_frames(kgen, ANCHORED_SCENES[:2], "--ray local")
    assert np.array_equal(frames, expected_frames)


@pytest.mark.parametrize("flag", ["", "--preview", "--parallax"])
def test_tensors_stay_on_the_device(kgen, photo, flag):
    scenes = [ANCHORED_SCENES[0], ANCHORED_SCENES[1] | {"end_image": "photo.png"}]
    with simulate_gpu():
        flags = f"--device cuda --precision fp32 --image photo.png {flag}"
        assert len(render_frames(kgen, scenes, flags, fps=9)[0]) == 18


@pytest.mark.parametrize(
    ("scenes", "keys", "expected_message"),
    [
        ([{}, {"anchor": True, "cut": True}], {}, "remove `anchor` or `cut`"),
        ([{"seconds": 0.1}, {"anchor": True}], {}, "scene 1: the scene before an anchor"),
        ([{"end_image": "photo.png"}, {"anchor": True}], {}, "remove `end_image` or `anchor`"),
        ([{"end_image": "photo.png"}], {"loop": True}, "remove `end_image` or `loop`"),
        ([{"end_image": "missing.png"}], {}, "missing.png"),
    ],
)
def test_contradictory_keys_are_rejected(kgen, photo, scenes, keys, expected_message):
    write_recipe(*({"prompt": "a"} | scene for scene in scenes), **keys)
    assert expected_message in kgen("animate r.yaml --dry-run", code=2).err


@pytest.mark.parametrize("number", [0, -1, 5])
def test_scene_number_must_exist(kgen, number):
    write_recipe(*ANCHORED_SCENES)
    assert "from 1 to 4" in kgen(f"animate r.yaml --scene {number}", code=2).err
