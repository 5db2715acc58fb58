import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kgen.animate.camera import compute_camera_transform
from kgen.recipes.cameras import Velocity
from kgen.recipes.importers.deforum.curves import TOLERANCE, Curve, parse_curve
from kgen.recipes.schedule import Schedule
from kgen.video.warp import compute_warp_field
from tests.animate.test_geometry import create_flat_disparity, get_displacement
from tests.support import SHARED_DIRECTORY, needs_reference_files, read_video_frames


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0:(0), 4:(4)", [0, 1, 2, 3, 4]),
        ("4: 4,\n0:0,", [0, 1, 2, 3, 4]),
        ("0:(0*1), 4:(4)", [0, 0, 0, 0, 4]),
        ("0:(0), 2:(t*5)", [0, 5, 10, 15, 20]),
        ("0:(0), 20:(20)", [0] * 5),
        ('0:(s), "max_f-1":(where(t>3,1,7))', [7, 7, 7, 7, 1]),
        ("0:(1), 0:(2)", [2] * 5),
        ("0:((t-2)**0.5)", [0, 0, 0, 1, 2**0.5]),
        ("0: 0: (t)", [0, 1, 2, 3, 4]),
        ("2:(3)", [3] * 5),
        ("1.5", [1.5] * 5),
    ],
)
def test_schedule_grammar(text, values):
    assert parse_curve(text, 5, seed=7).values == pytest.approx(values)


@given(st.lists(st.floats(-9, 9).map(lambda x: round(x, 3)), min_size=2, max_size=40))
def test_keyframes_reproduce_every_value(values):
    schedule = Schedule(Curve(np.array(values)).to_scene_schedule(0, len(values), 12))
    tolerance = 1.1 * TOLERANCE * max(map(abs, values)) + 1e-4
    assert [schedule(i / 12) for i in range(len(values))] == pytest.approx(values, abs=tolerance)


@needs_reference_files
def test_real_schedules_match_deforum():
    cases = json.loads((SHARED_DIRECTORY / "deforum/schedules.json").read_text())
    curves = [parse_curve(case["string"], case["max_frames"], case["seed"]) for case in cases]
    # each has a duplicated frame key
    assert sum(curve.was_malformed for curve in curves) == 4
    for case, curve in zip(cases, curves, strict=True):
        if not curve.was_malformed:
            assert {frame: curve.values[int(frame)] for frame in case["values"]} == pytest.approx(
                case["values"], abs=1e-9
            )


def import_settings(kgen, **settings):
    defaults = {
        "W": 640,
        "H": 640,
        "fps": 12,
        "max_frames": 30,
        "animation_mode": "3D",
        "prompts": {"0": "a"},
    }
    Path("settings.txt").write_text(json.dumps(defaults | settings))
    warnings = kgen("init --from-deforum settings.txt").err
    return kgen("animate scenes.yaml --dry-run --json").records, warnings


@pytest.mark.parametrize(
    ("mode", "key", "step", "shift"),
    [
        ("3D", "translation_x", 1, (-2.29, 0)),
        ("3D", "translation_y", 1, (0, 2.29)),
        ("3D", "translation_z", 1, (0.0072 * 20, 0)),
        ("3D", "rotation_3d_x", 1, (0, 7.98)),
        ("3D", "rotation_3d_y", 1, (-7.98, 0)),
        ("3D", "rotation_3d_z", 1, (0, -0.35)),
        ("3D", "zoom", 1.5, (0, 0)),
        ("2D", "translation_x", 3, (3, 0)),
        ("2D", "translation_y", 3, (0, 3)),
        ("2D", "zoom", 1.04, (20.5 - 20.5 / 1.04, 0)),
        ("2D", "angle", 1, (0, -0.35)),
        ("2D", "translation_z", 9, (0, 0)),
    ],
)
def test_pixel_displacement_matches_deforum(kgen, mode, key, step, shift):
    frames, _ = import_settings(kgen, animation_mode=mode, **{key: f"0:({step})"})
    warp = compute_warp_field(
        create_flat_disparity(640, 640),
        compute_camera_transform(Velocity(**frames[5]["velocity"]), 1 / 12),
    )
    assert get_displacement(warp, 340, 320) == pytest.approx(shift, abs=0.03)


def test_prompts_timing_strength_and_guidance(kgen):
    frames, warnings = import_settings(
        kgen,
        prompts={"2": "a <lora:ink:1> cat --neg dog", "max_f-9": "an (owl:`t*0+1.5`)"},
        animation_prompts_positive="photo", animation_prompts_negative="blur",
        strength_schedule="0:(0.8 - t/100)", cfg_scale_schedule="0:(4), 20:(9)",
        cn_1_enabled=True, cn_2_enabled=False, hybrid_motion="None",
    )  # fmt: skip
    assert len(frames) == 30
    assert [(frames[i]["prompt"], frames[i]["negative"]) for i in (0, 19, 20)] == [
        ("photo, a cat", "dog, blur"), ("photo, a cat", "dog, blur"),
        ("photo, an (owl:1.50)", "blur"),
    ]  # fmt: skip
    assert [frame["strength"] for frame in frames] == pytest.approx(
        [0.2 + t / 100 for t in range(30)]
    )
    assert [frames[i]["guidance"] for i in (0, 10, 29)] == pytest.approx([4, 6.5, 9])
    assert all(name in warnings for name in ("<lora:ink:1>", "cn_1_enabled", "maths"))
    assert "cn_2" not in warnings and "hybrid" not in warnings


def test_strength_does_not_rise_at_a_new_prompt(kgen):
    frames, _ = import_settings(kgen, prompts={"0": "a", "9": "{b|c}"}, strength_schedule="0:(0.7)")
    assert {frame["repaint"] for frame in frames[1:]} == {0.3}
    assert frames[9]["prompt"] == "{b|c}"


def test_notebook_prompt_format(kgen):
    frames, _ = import_settings(
        kgen,
        prompts=None,
        cond_prompts={"0": ["a", "b"], "10": "c"},
        uncond_prompts='{"0": "x", "20": "y"}',
    )
    prompts = [(frames[i]["prompt"], frames[i]["negative"]) for i in (9, 10, 20)]
    assert prompts == [("a, b", "x"), ("c", "x"), ("c", "y")]


def test_init_video_audio_is_converted_or_reported(kgen):
    settings = {"add_soundtrack": "Init Video", "video_init_path": "D:\\films\\in.mp4"}
    warnings = import_settings(kgen, **settings)[1]
    assert "video_init_path (the video with the soundtrack is missing: in.mp4" in warnings
    Path("in.mp4").touch()
    assert "\naudio: in.mp4\n" in kgen("init --from-deforum settings.txt -o -").out


def convert_units(kgen, *units, **settings):
    """Convert and plan the settings, and return the recipe and the unsupported keys."""
    for unit_number, unit in enumerate(units, 1):
        settings |= {
            f"cn_{unit_number}_{key}": value for key, value in ({"enabled": True} | unit).items()
        }
    warnings = import_settings(kgen, **settings)[1]
    recipe = yaml.safe_load(Path("scenes.yaml").read_text())
    return recipe, set(re.findall(r"not carried over: (\w+)", warnings))


@pytest.mark.parametrize(
    ("unit", "control", "omitted_keys"),
    [
        ({"module": "depth_midas", "loopback_mode": True, "vid_path": "a.mp4"}, ["depth:1"], ""),
        ({"module": "canny", "weight": "0:(0.6)", "guidance_end": "0:(1.0)"}, ["edges:0.6"], ""),
        ({"module": "none", "model": "control_canny [d14c]"}, ["edges:1"], "model"),
        ({"module": "canny", "weight": "0:(0), 29:(1)"}, ["edges:0.5"], "weight"),
        ({"module": "canny", "weight": 3, "threshold_a": 50}, ["edges:2"], "weight threshold_a"),
        ({"module": "canny", "vid_path": "C:\\a.mov"}, ["edges:1"], "vid_path"),
        ({"module": "canny", "vid_path": "absent.png"}, ["edges:1"], "vid_path"),
        (
            {"module": "depth_zoe", "guidance_end": 0.5, "control_mode": "My prompt"},
            ["depth:1"],
            "guidance_end control_mode",
        ),
        ({"module": "openpose_full"}, None, "enabled"),
        ({"module": "canny", "weight": 0}, None, "enabled"),
        ({"module": "canny", "enabled": "False"}, None, ""),
    ],
)
def test_controlnet_unit_is_converted_or_reported(kgen, unit, control, omitted_keys):
    recipe, omitted = convert_units(kgen, unit)
    assert recipe.get("control") == control
    assert omitted == {f"cn_1_{key}" for key in omitted_keys.split()}


@pytest.mark.parametrize("has_second_unit", [False, True])
def test_control_image_is_kept_only_if_every_control_has_one(kgen, has_second_unit):
    Image.new("RGB", (16, 16)).save("shape.png")
    first_unit = {"module": "canny", "vid_path": "D:\\in\\shape.png"}
    recipe, omitted = convert_units(
        kgen, first_unit, {"enabled": has_second_unit, "module": "depth"}
    )
    expected = (None, {"cn_1_vid_path"}) if has_second_unit else (["shape.png"], set())
    assert (recipe.get("control_image"), omitted) == expected


@pytest.mark.parametrize(("module", "depth"), [("depth", None), ("canny", "flat")])
def test_2d_animation_is_flat_unless_a_control_needs_depth(kgen, module, depth):
    settings = {"animation_mode": "2D", "controlnet_enabled": True, "controlnet_module": module}
    assert convert_units(kgen, **settings)[0].get("depth") == depth
    assert ("parallax" in Path("scenes.yaml").read_text()) == (depth is None)


@pytest.mark.parametrize("within_settings", [False, True])
def test_parseq_matches_equivalent_schedules(kgen, within_settings):
    def create_rendered_frame(n):
        return {
            "frame": n, "translation_z": n * n, "translation_z_delta": 2 * n,
            "rotation_3d_y": 5 + n / 2, "strength": 0.5 + n / 100, "scale": 5, "seed": 4 + n,
            "deforum_prompt": f"(a:{1 + n % 2}):{1 - n / 11} AND b:{n / 11} --neg x",
        }  # fmt: skip

    defaults = {"W": 512, "H": 512, "fps": 10, "max_frames": 12, "seed": 4}
    expected, _ = import_settings(
        kgen, **defaults, translation_z="0:(2*t)", rotation_3d_y="0:(0), 1:(0.5)", scale=5,
        strength_schedule="0:(0.5 + t/100)", prompts={"0": "(a:1.5) --neg x", "6": "b --neg x"},
    )  # fmt: skip
    manifest = {
        "options": {"output_fps": 10},
        "rendered_frames": list(map(create_rendered_frame, range(12))),
    }
    settings = defaults | {"animation_mode": "3D", "parseq_manifest": json.dumps(manifest)}
    Path("p.json").write_text(json.dumps(settings if within_settings else manifest))
    warnings = kgen("init --from-deforum p.json --force").err
    frames = kgen("animate scenes.yaml --dry-run --json").records
    for frame, expected_frame in zip(frames, expected, strict=True):
        for key in ("prompt", "negative", "strength", "guidance", "velocity"):
            assert frame[key] == pytest.approx(expected_frame[key], abs=1e-3)
    assert "changes of seed" in warnings and "changing weights" in warnings


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        '{"keyframes": []}',
        '{"rendered_frames": [{"frame": 0, "zoom": null}]}',
        '{"max_frames": "x"}',
        '{"max_frames": 9, "W": 0}',
        '{"max_frames": 9, "zoom": "0:(0)"}',
    ],
)
def test_invalid_settings_are_rejected(kgen, content):
    Path("settings.txt").write_text(content)
    assert "settings.txt" in kgen("init --from-deforum settings.txt", code=2).err
    assert not Path("scenes.yaml").exists()


@needs_reference_files
@pytest.mark.parametrize(
    "path", sorted(SHARED_DIRECTORY.glob("deforum/settings/*.txt")), ids=lambda path: path.stem
)
def test_real_settings_convert_and_preview(kgen, path):
    kgen("init --from-deforum", path)
    kgen("animate scenes.yaml --preview -m mini --control none --size 64x64 --steps 2 -o p.mp4")
    assert len(read_video_frames("p.mp4")) == json.loads(path.read_bytes())["max_frames"]
