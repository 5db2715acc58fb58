"""Measure seams, color drift and scene transitions on `mini`, and warp PSNR on a stereo pair."""

import itertools
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from skimage import color

from benchmarks.cases import run_cases
from benchmarks.metrics import (
    Pixels,
    measure_color_distance,
    measure_seam_ratio,
    measure_sharpness,
    measure_stereo_psnr,
)
from benchmarks.quality.scene_classifier import CLASSIFIER_DIRECTORY, load_or_train_classifier
from kgen.api import make
from kgen.recipes.cameras import PRESETS
from training.render import LIGHTING_BY_TIME
from training.terrain import TERRAINS

LOCATIONS = (
    "snowy mountains", "desert dunes", "green hills", "a pine forest", "a mountain lake",
    "the sea", "a red canyon", "rocky mountains", "foggy hills", "dunes with clouds",
)  # fmt: skip
TIMES_OF_DAY = "at dawn", "at noon", "at sunset", "at night", "under the full moon"
PROMPTS = [f"{location} {time}" for time, location in itertools.product(TIMES_OF_DAY, LOCATIONS)]


def generate_image(directory: Path, model: str = "mini", **job: Any) -> Pixels:
    (result,) = make(output=f"{directory}/", model=model, **job)
    return np.asarray(Image.open(result["path"]))


def render_animation(directory: Path, *scenes: dict[str, Any], **job: Any) -> list[Pixels]:
    make(model="mini", scenes=scenes, output=f"{directory}/frames/", force=True, **job)
    return [np.asarray(Image.open(path)) for path in sorted(directory.glob("frames/*.png"))]


def measure_seams(directory: Path, prompt: str, seed: int) -> tuple[float, float]:
    """Return the seam ratios after inpainting an ellipse and after outpainting to triple width."""
    source = directory / "source.png"
    mask = Image.new("L", (256, 256))
    Image.fromarray(generate_image(directory, prompt=prompt, seed=seed)).save(source)
    ImageDraw.Draw(mask).ellipse((60, 70, 190, 200), 255)
    mask.save(directory / "mask.png")
    job: dict[str, Any] = {"prompt": prompt, "seed": seed + 1, "image": str(source)}
    inpainted = generate_image(directory, task="inpaint", mask=str(directory / "mask.png"), **job)
    outpainted = generate_image(directory, task="outpaint", left=256, right=256, **job)
    outpaint_mask = np.pad(np.zeros((256, 256), bool), ((0, 0), (256, 256)), constant_values=True)
    return measure_seam_ratio(inpainted, np.asarray(mask) > 0), measure_seam_ratio(
        outpainted, outpaint_mask
    )


def measure_color_drift(
    directory: Path, prompt: str, camera: str, seconds: float, **job: Any
) -> float:
    """Return the maximum ΔE between the mean colors of the first frame and every fourth frame."""
    frames = render_animation(
        directory, {"prompt": prompt, "camera": camera, "seconds": seconds}, **job
    )
    return max(measure_color_distance(frames[0], frame) for frame in frames[::4])


def measure_night_transition(
    directory: Path, location: str, seed: int, fps: int = 24, **job: Any
) -> list[float]:
    """Return the mean L* at noon, one second into the night scene, and in a night image."""
    noon, night = (
        {"prompt": f"{location} at {time}", "camera": "zoom-in"} for time in ("noon", "night")
    )
    frames = render_animation(
        directory, noon | {"seconds": 2}, night | {"seconds": 1.2}, seed=seed, fps=fps, **job
    )
    generated = generate_image(directory, prompt=night["prompt"], seed=seed + 1, **job)
    return [
        color.rgb2lab(pixels)[..., 0].mean() for pixels in (frames[0], frames[3 * fps], generated)
    ]


def benchmark_stereo_warp(_directory: Path) -> None:
    print(f"stereo pair: {measure_stereo_psnr():.1f} dB")


def benchmark_seams(directory: Path) -> None:
    ratios = [
        measure_seams(directory, prompt, 10 * seed) for seed, prompt in enumerate(PROMPTS[:36:3])
    ]
    for task, task_ratios in zip(("inpaint", "outpaint"), zip(*ratios, strict=True), strict=True):
        print(f"{task} seam: mean {statistics.mean(task_ratios):.2f}, max {max(task_ratios):.2f}")


def measure_panorama_drift(
    directory: Path, prompt: str, seed: int, aspect: int = 7, **job: Any
) -> float:
    """Return the larger a*b* distance from the source's mean color to an end of its panorama."""
    source = generate_image(directory, prompt=prompt, seed=seed, **job)
    Image.fromarray(source).save(path := directory / "source.png")
    panorama = generate_image(
        directory, task="outpaint", image=path, prompt=prompt, seed=seed, aspect=aspect, **job
    )
    source_chroma, *end_chromas = (
        color.rgb2lab(region).mean((0, 1))[1:]
        for region in (source, panorama[:, :256], panorama[:, -256:])
    )
    return float(np.linalg.norm(np.subtract(end_chromas, source_chroma), axis=1).max())


def benchmark_panoramas(directory: Path) -> None:
    prompts = ["a red canyon at noon", *PROMPTS[2:38:4]]
    distances = [
        measure_panorama_drift(directory, prompt, seed) for seed, prompt in enumerate(prompts)
    ]
    print(f"7:1, a*b* at the ends: mean {statistics.mean(distances):.1f}, max {max(distances):.1f}")


def render_camera_preset(
    directory: Path, camera: str, fast: bool
) -> tuple[tuple[str, str], list[Pixels]]:
    """Return the prompted (terrain, time of day) and four seconds of frames for `camera`."""
    index = list(PRESETS).index(camera)
    expected_labels = (
        list(TERRAINS)[index % len(TERRAINS)],
        list(LIGHTING_BY_TIME)[index // 3 % len(LIGHTING_BY_TIME)],
    )
    scene = {"prompt": " at ".join(expected_labels), "camera": camera}
    return expected_labels, render_animation(directory, scene, seed=400 + index, fast=fast)


def benchmark_camera_presets(directory: Path) -> None:
    classifier = load_or_train_classifier(CLASSIFIER_DIRECTORY)
    for fast, camera in itertools.product((False, True), PRESETS):
        expected_labels, frames = render_camera_preset(directory, camera, fast)
        sharpness_ratio = measure_sharpness(frames[-1]) / measure_sharpness(frames[0])
        predicted_labels = [
            classifier.predict_labels(torch.tensor(frames[n]).permute(2, 0, 1) / 255)
            for n in (0, -1)
        ]
        fast_flag = " --fast" if fast else ""
        print(
            f"{camera}{fast_flag}: sharpness {sharpness_ratio:.0%} after four seconds;",
            f"the first and last frames show the prompt: {predicted_labels[0] == expected_labels}, "
            f"{predicted_labels[1] == expected_labels}",
            flush=True,
        )


def benchmark_color_drift(directory: Path) -> None:
    for prompt, camera in (("green hills at noon", "right"), ("dunes at sunset", "zoom-in")):
        print(
            f"384 frames, {camera}: "
            f"ΔE {measure_color_drift(directory, prompt, camera, 16, seed=5):.1f}"
        )


def benchmark_night_transition(directory: Path) -> None:
    for seed, location in enumerate(LOCATIONS[:3]):
        lightness = measure_night_transition(directory, location, seed)
        print("{}: L* {:.0f} at noon, {:.0f} after, {:.0f} as night".format(location, *lightness))


if __name__ == "__main__":
    run_cases(
        __doc__,
        {
            "stereo": benchmark_stereo_warp,
            "seams": benchmark_seams,
            "panoramas": benchmark_panoramas,
            "presets": benchmark_camera_presets,
            "color_drift": benchmark_color_drift,
            "night_transition": benchmark_night_transition,
        },
    )
