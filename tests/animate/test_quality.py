"""Quality checks on a few cases with trained weights. The consistency benchmark runs more."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from skimage import color, metrics

from benchmarks.baselines.deforum_loop import AnimationSettings, DeforumLoop
from benchmarks.metrics import (
    measure_discs,
    measure_flicker,
    measure_motion_ratio,
    measure_sharpness,
)
from benchmarks.quality import consistency, mini
from benchmarks.quality.scene_classifier import render_held_out_views
from benchmarks.quality.temporal_stability import MOVES, generate_kgen_frames
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig
from training.landscapes import rgb_to_pil


def test_mini_follows_its_prompt(home):
    def get_mean_lab(prompt):
        return color.rgb2lab(consistency.generate_image(home, prompt=prompt, seed=1)).mean((0, 1))

    hills, canyon, night = map(
        get_mean_lab, ("green hills at noon", "a red canyon at noon", "hills at night")
    )
    assert hills[1] < -5 < 5 < canyon[1]
    assert night[0] < 25 < 45 < hills[0]


def test_vae_and_depth_generalize_to_held_out_scenes():
    scenes = list(render_held_out_views("a test", 1, 8, 256))
    assert np.mean(mini.measure_round_trip_psnr([rgb_to_pil(rgb) for rgb, _, _ in scenes])) >= 33
    assert np.mean(mini.measure_depth_correlations(scenes), 0).min() >= 0.95


def test_edges_are_nearly_as_steep_as_the_renderers(home):
    rendered, generated = mini.measure_mean_steepness(
        home, render_held_out_views("a test", 4, 3, 256)
    )
    assert generated >= 0.9 * rendered


def test_discs_are_counted_and_measured():
    sky = Image.new("RGB", (128, 64))
    ImageDraw.Draw(sky).circle((30, 32), 20, "white")
    ImageDraw.Draw(sky).ellipse((70, 22, 110, 42), "white")
    # A star, which is too small to count.
    ImageDraw.Draw(sky).circle((60, 8), 2, "white")
    oval, disc = sorted(measure_discs(np.asarray(sky)))
    assert [*oval, *disc] == pytest.approx([1, 0.5, 1, 1], abs=0.06)
    assert max(measure_discs(np.asarray(sky.filter(ImageFilter.GaussianBlur(2)))))[0] < 0.5


def test_micro_conditioning_and_refiner_match_sdxl_paper(home):
    def generate_hills(**job):
        return [
            consistency.generate_image(home, prompt="hills at noon", seed=s, **job) for s in (1, 2)
        ]

    baselines = generate_hills()
    for baseline, low_resolution, cropped in zip(
        baselines, generate_hills(original_size="64x64"), generate_hills(crop="0,128"), strict=True
    ):
        assert measure_sharpness(low_resolution) < 0.8 * measure_sharpness(baseline)
        assert mini.measure_sky_fraction(cropped) < mini.measure_sky_fraction(baseline)
        assert measure_sharpness(
            mini.refine_image(home, baseline, "hills at noon")
        ) > 1.05 * measure_sharpness(baseline)


def test_no_seams(home):
    assert max(consistency.measure_seams(home, "rocky mountains at sunset", 3)) <= 1.5


def test_sky_color_does_not_bleed_into_outpainted_rock(home):
    job = {"prompt": "a red canyon at noon"}
    Image.fromarray(consistency.generate_image(home, **job, seed=3)).save("a.png")
    outpainted = consistency.generate_image(
        home, **job, task="outpaint", image="a.png", seed=9, left=256
    )
    lightness, _, yellow = color.rgb2lab(outpainted[:, :256]).transpose(2, 0, 1)
    # These pixels are blue but much darker than any noon sky.
    assert ((lightness < 42) & (yellow < -20)).mean() < 0.04


def test_fast_psnr_against_default(home):
    pairs = (
        [
            consistency.generate_image(home, prompt=prompt, seed=seed, fast=fast)
            for fast in (False, True)
        ]
        for seed, prompt in enumerate(consistency.PROMPTS[::17], 500)
    )
    assert np.mean([metrics.peak_signal_noise_ratio(*pair) for pair in pairs]) >= 28


def test_prompt_transition_reaches_night(home):
    noon, after, night = consistency.measure_night_transition(
        home, "green hills", 1, fps=6, size="128x128"
    )
    assert abs(after - night) < 0.2 * (noon - night)


def test_static_camera_has_no_color_drift(home):
    job = {"fps": 8, "seed": 2, "size": "128x128"}
    assert consistency.measure_color_drift(home, "dunes at sunset", "static", 6, **job) <= 5


def test_fast_loop_closes_without_discontinuity(home):
    scene = {"prompt": "hills at noon", "camera": "up", "seconds": 1}
    frames = consistency.render_animation(
        home, scene, loop=True, fast=True, size="96x96", steps=8, seed=1
    )
    frame_differences = np.abs(np.array(frames, int) - np.roll(frames, -1, 0)).mean((1, 2, 3))
    assert frame_differences[-1] <= np.median(frame_differences)


def test_animation_flickers_less_than_deforum_and_keeps_motion():
    video_case = AnimationSettings(
        "a red canyon at noon", MOVES["right"], seed=4, frame_count=19, width=128, height=128
    )
    baseline = DeforumLoop(BUILT_IN_DIRECTORY, BUILT_IN_DIRECTORY / "depth").generate_frames(
        video_case
    )
    (kgen_video, flows), (deforum_video, deforum_flows) = (
        zip(*frames, strict=True)
        for frames in (generate_kgen_frames(video_case, ModelManager(RuntimeConfig())), baseline)
    )
    assert (
        measure_flicker(kgen_video, flows[1:])
        <= measure_flicker(deforum_video, deforum_flows[1:]) / 3
    )
    assert measure_motion_ratio(kgen_video, flows[1:]) >= 0.85
