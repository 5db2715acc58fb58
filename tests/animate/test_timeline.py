from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgen.recipes.animation import AnimationJob
from kgen.tasks.animate import TASK
from kgen.tasks.animate_planning import build_timeline
from kgen.tasks.base import PlanOptions


def create_timeline(*scenes, **job_options):
    plan = TASK.create_plan(
        AnimationJob(model="mini", scenes=scenes, **job_options), PlanOptions(), print
    )
    return build_timeline(plan)


@given(
    st.lists(st.floats(0.1, 3), min_size=1, max_size=6),
    st.sampled_from([12, 24, 29.97]),
    st.integers(1, 5),
)
def test_frame_count_and_keyframes(lengths, fps, cadence):
    frames = list(
        create_timeline(
            *({"prompt": f"{s}", "seconds": s} for s in lengths), fps=fps, cadence=cadence
        )
    )
    assert abs(len(frames) - sum(lengths) * fps) <= 0.5 + 1e-9
    keyframe_indices = [frame.index for frame in frames if frame.is_keyframe]
    assert (keyframe_indices[0], keyframe_indices[-1]) == (0, len(frames) - 1)
    assert all(b - a <= cadence for a, b in pairwise(keyframe_indices))
    assert all(
        current.is_keyframe
        for previous, current in pairwise(frames)
        if previous.scene_index != current.scene_index
    )


def test_prompt_and_speed_ease_across_a_transition():
    frames = list(
        create_timeline({"prompt": "a", "camera": "left"}, {"prompt": "b", "camera": "right"})
    )
    assert [frames[i].prompt_blend for i in (0, 72, 84, 96)] == [0, 0, 0.5, 0]
    speeds = [frame.velocity.x for frame in frames]
    assert speeds == sorted(speeds) and (speeds[72], speeds[84], speeds[96]) == (-0.25, 0, 0.25)
    assert [frames[i].effective_strength for i in (60, 90, 110)] == pytest.approx(
        [0.35, 0.75, 0.35]
    )


def test_camera_change_does_not_raise_strength():
    frames = create_timeline({"prompt": "a", "camera": "left"}, {"camera": "right"})
    assert {
        (frame.effective_strength, frame.prompt_blend, frame.prompts.prompt) for frame in frames
    } == {(0.35, 0, "a")}


def test_prompt_change_raises_strength_with_zero_transition():
    frames = create_timeline({"prompt": "a"}, {"prompt": "b"}, transition=0)
    assert frames[95].effective_strength == 0.35 and frames[
        104
    ].effective_strength == pytest.approx(0.75)


def test_camera_velocities_add_and_scale_with_speed():
    frame = create_timeline(
        {"prompt": "a", "camera": ["right", {"x": 0.05, "roll": "t"}], "speed": 2}
    )[48]
    assert (frame.velocity.x, frame.velocity.roll) == pytest.approx((0.6, 4))


def test_dry_run_prints_one_line_per_frame(kgen):
    Path("r.yaml").write_text(
        "scenes:\n- {prompt: a, camera: {x: 0.5, roll: 0}, seconds: 2,"
        " strength: {0: 0.3, 1: 0.6}}\n"
    )
    frames = kgen("animate r.yaml --dry-run --json").records
    assert [frame["frame"] for frame in frames] == list(range(48))
    assert (
        frames[12]["prompt"],
        frames[12]["strength"],
        frames[12]["guidance"],
        frames[12]["steps"],
    ) == ("a", 0.45, 5, 11)
    assert frames[24]["pose"] == {"x": 0.5, "y": 0, "z": 0, "yaw": 0, "pitch": 0, "roll": 0}


def test_out_of_range_schedule_is_rejected_before_rendering(kgen):
    Path("r.yaml").write_text("scenes:\n- prompt: a\n- strength: t/3\n")
    assert "scene 2: strength is 1.01389 at t = 3.04167" in kgen("animate r.yaml", code=2).err


def test_global_time_keyframes_span_scenes():
    frames = create_timeline(
        {"prompt": "a"}, {"camera": {"x": {"time": {4: 0, 8: 1}}}}, transition=0
    )
    assert [frames[i].velocity.x for i in (96, 144)] == [0, 0.5]


def test_cut_has_no_easing_or_transition():
    scenes = {"prompt": "a", "camera": "left"}, {"prompt": "b", "camera": "right", "cut": True}
    frames = create_timeline(*scenes, cadence=5)
    assert {(f.prompt_blend, f.effective_strength, abs(f.velocity.x)) for f in frames} == {
        (0, 0.35, 0.25)
    }
    assert (
        frames.shots == [range(96), range(96, 192)]
        and frames[95].is_keyframe
        and not frames[96].index_in_shot
    )


def test_seed_persists_until_next_cut():
    frames = create_timeline({"prompt": "a"}, {"seed": 0}, {}, {"cut": True}, {"cut": True}, seed=7)
    seeds = [frames[start].seed for start in frames.scene_starts[:-1]]
    assert seeds[:3] == [7, 0, 0] and len(set(seeds)) == 4


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "prompt": st.sampled_from("ab"),
                "seconds": st.floats(0.1, 2),
                "transition": st.floats(0, 1),
                "cut": st.booleans(),
            }
        ),
        min_size=1,
        max_size=4,
    ),
    st.none() | st.integers(1, 5),
    st.booleans(),
)
def test_segment_boundaries_follow_keyframes_and_include_cuts(scenes, cadence, loop):
    loop = loop and scenes[-1]["seconds"] > 0.5
    frames = create_timeline(*scenes, cadence=cadence, fast=True, loop=loop, fps=12)
    boundaries = list(frames.get_segment_boundaries())
    assert boundaries == sorted(set(boundaries)) and all(
        frames[count - 1].is_keyframe for count in boundaries
    )
    assert {shot.stop for shot in frames.shots} <= set(boundaries)


def get_keyframe_intervals(*scenes, **job_options):
    frames = create_timeline(
        *({"prompt": "a", "seconds": 2} | scene for scene in scenes), **job_options
    )
    return [b - a for a, b in pairwise(frame.index for frame in frames if frame.is_keyframe)][:-1]


def test_fast_cadence_shortens_with_motion_and_transitions():
    assert [set(get_keyframe_intervals({"camera": {"x": x}}, fast=True)) for x in (0, 0.5, 2)] == [
        {6},
        {3},
        {1},
    ]
    assert set(get_keyframe_intervals({}, fast=True, fps=60)) == {12}
    assert get_keyframe_intervals({}, {"prompt": "b"}, fast=True)[:12] == [6] * 4 + [3] * 8
    assert (
        set(get_keyframe_intervals({}))
        == set(get_keyframe_intervals({}, fast=True, cadence=1))
        == {1}
    )


def test_fast_denoises_every_beat():
    frames = create_timeline({"prompt": "a"}, strength="0.3 + 0.3*beat", bpm=131, fast=True)
    beats = [
        current for previous, current in pairwise(frames) if current.strength > previous.strength
    ]
    assert len(beats) == 8 and all(frame.is_keyframe for frame in beats)
