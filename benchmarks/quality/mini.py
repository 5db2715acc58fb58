"""Evaluate `mini`'s VAE, depth model, edge sharpness, prompt adherence and micro-conditioning."""

import itertools
import random
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.stats import spearmanr
from skimage import color, data, metrics

from benchmarks.cases import run_cases
from benchmarks.metrics import Pixels, measure_discs, measure_edge_steepness, measure_sharpness
from benchmarks.quality.consistency import LOCATIONS as NAMED_PLACES
from benchmarks.quality.consistency import PROMPTS, generate_image
from benchmarks.quality.scene_classifier import (
    CLASSIFIER_DIRECTORY,
    load_or_train_classifier,
    render_held_out_views,
)
from kgen.generate.image_ops import pil_to_tensor, tensor_to_pil
from kgen.models.auxiliary.depth import DepthModel
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.checkpoints.checkpoint import download_model, find_model
from kgen.models.families.factory import create_model_family
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig
from training.captions import TERRAIN_PHRASES, TIME_PHRASES
from training.landscapes import rgb_to_pil

# No training caption uses these templates, and some of their words are out of vocabulary.
HELD_OUT_TEMPLATES = (
    "{time}, there is {place}",
    "paint me {place} as it looks {time}",
    "{place} seen from a plane {time}",
    "it was {place}, and we came {time}",
)


def measure_round_trip_psnr(images: list[Image.Image]) -> list[float]:
    model = create_model_family(download_model(find_model("mini")), ModelManager(RuntimeConfig()))
    reconstructions = (
        model.decode_latents(model.encode_pixels(pil_to_tensor(p, model.model_manager.device)))
        for p in images
    )
    return [
        metrics.peak_signal_noise_ratio(
            np.asarray(original), np.asarray(tensor_to_pil(reconstruction))
        )
        for original, reconstruction in zip(images, reconstructions, strict=True)
    ]


def measure_depth_correlations(scenes: list[Any]) -> list[tuple[float, float]]:
    """Return each scene's Spearman correlation over all pixels and over ground pixels only."""
    model_manager = ModelManager(RuntimeConfig())
    correlations = []
    depth_model = DepthModel(BUILT_IN_DIRECTORY / "depth", model_manager)
    for rgb, ground_truth, _ in scenes:
        prediction = depth_model(2 * rgb[None].to(model_manager.device) - 1)[0, 0].cpu()
        # Sky has constant disparity, so its ranks are undefined.
        if (ground := ground_truth > 0).float().mean() > 0.02:
            correlations.append(
                tuple(
                    spearmanr(prediction[mask], ground_truth[mask])[0]
                    for mask in (ground_truth >= 0, ground)
                )
            )
    return correlations


def measure_sky_fraction(generated: Pixels) -> float:
    """Return the sky fraction for green hills at noon, where only sky has blue ≥ green."""
    return float((generated[..., 2] >= generated[..., 1]).mean())


def refine_image(directory: Path, generated: Pixels, prompt: str) -> Pixels:
    Image.fromarray(generated).save(source := directory / "source.png")
    return generate_image(
        directory, task="refine", image=source, prompt=prompt, seed=1, model="mini-refiner"
    )


def benchmark_vae_and_depth(_directory: Path) -> None:
    scenes = list(render_held_out_views("test", world_count=16, views_per_world=12, resolution=256))
    scores = measure_round_trip_psnr([rgb_to_pil(rgb) for rgb, _, _ in scenes])
    print(f"round trip of {len(scores)} scenes: mean {mean(scores):.1f} dB, min {min(scores):.1f}")
    photos = (data.astronaut(), data.coffee()[:, :592], data.chelsea()[:296, :448])
    print(
        "and of three photographs:",
        np.round(measure_round_trip_psnr(list(map(Image.fromarray, photos))), 1),
    )
    overall, ground = np.mean(measure_depth_correlations(scenes), 0)
    print(f"depth's rank correlation: {overall:.3f}, and {ground:.3f} without the sky")


def measure_mean_steepness(directory: Path, scenes: Iterable[Any]) -> list[float]:
    """Return the mean edge steepness of `scenes` and of images generated from their labels."""
    steepness = [
        [
            measure_edge_steepness(np.asarray(rgb_to_pil(rgb))),
            measure_edge_steepness(
                generate_image(directory, prompt=f"{scene.terrain} at {scene.time}", seed=seed)
            ),
        ]
        for seed, (rgb, _, scene) in enumerate(scenes)
        if scene.weather != "fog"
    ]
    return list(np.mean(steepness, 0))


def benchmark_edges(directory: Path) -> None:
    rendered, generated = measure_mean_steepness(
        directory, render_held_out_views("edges", world_count=8, views_per_world=8, resolution=256)
    )
    print(f"steepness of edges: {rendered:.2f} rendered, {generated:.2f} generated")


def benchmark_discs(directory: Path) -> None:
    """Measure suns and moons at sunset and at night. Skip water, which reflects them."""
    scenes = [
        (np.asarray(rgb_to_pil(rgb)), scene)
        for rgb, _, scene in render_held_out_views(
            "discs", world_count=16, views_per_world=40, resolution=256
        )
        if scene.disc != "hidden"
        and scene.time in ("sunset", "night")
        and scene.terrain not in ("lake", "sea")
    ]
    names = {"sunset": "sun", "night": "moon"}
    generated = [
        generate_image(
            directory, prompt=f"{s.terrain} at {s.time}, with the {names[s.time]}", seed=seed
        )
        for seed, (_, s) in enumerate(scenes)
    ]
    for name, images in (
        ("rendered", [original for original, _ in scenes]),
        ("generated", generated),
    ):
        measurements = list(map(measure_discs, images))
        steepness, roundness = np.median(list(itertools.chain(*measurements)), 0)
        counts = np.bincount(list(map(len, measurements)))
        print(
            f"{name}: rims {steepness:.2f}, roundness {roundness:.2f}; with 0, 1... discs: {counts}"
        )


def benchmark_prompt_adherence(directory: Path) -> None:
    classifier = load_or_train_classifier(CLASSIFIER_DIRECTORY)
    rng = random.Random(0)
    rendered = [
        classifier.predict_labels(c) == (s.terrain, s.time)
        for c, _, s in render_held_out_views(
            "test", world_count=8, views_per_world=25, resolution=256
        )
    ]
    print(f"both labels are correct in {mean(rendered):.1%} of {len(rendered)} rendered scenes")
    label_pairs = itertools.cycle(itertools.product(TIME_PHRASES, TERRAIN_PHRASES))
    matches: dict[str, list[bool]] = {"standard": [], "unseen": []}
    for seed, (time, terrain) in zip(range(200), label_pairs, strict=False):
        template_group = "standard" if seed < 100 else "unseen"
        template = (
            "{place} {time}" if template_group == "standard" else rng.choice(HELD_OUT_TEMPLATES)
        )
        prompt = template.format(
            place=rng.choice(TERRAIN_PHRASES[terrain]), time=rng.choice(TIME_PHRASES[time][1])
        )
        generated = (
            torch.tensor(generate_image(directory, prompt=prompt, seed=seed)).permute(2, 0, 1) / 255
        )
        matches[template_group].append(
            (predicted_labels := classifier.predict_labels(generated)) == (terrain, time)
        )
        if not matches[template_group][-1]:
            print(f"  {prompt!r} looks like {' at '.join(predicted_labels)}")
    print(
        ", ".join(
            f"{sum(hits)} of {len(hits)} {template_group} phrasings"
            for template_group, hits in matches.items()
        )
    )


def benchmark_conditioning(directory: Path) -> None:
    small_size_ratios = []
    refiner_ratios = []
    for seed, prompt in enumerate(PROMPTS[:32:2]):
        baseline = generate_image(directory, prompt=prompt, seed=seed)
        small = generate_image(directory, prompt=prompt, seed=seed, original_size="64x64")
        small_size_ratios.append(measure_sharpness(small) / measure_sharpness(baseline))
        refiner_ratios.append(
            measure_sharpness(refine_image(directory, baseline, prompt))
            / measure_sharpness(baseline)
        )
    print(f"sharpness with --original-size 64x64: {geometric_mean(small_size_ratios):.0%}")
    print(f"sharpness after the refiner: {geometric_mean(refiner_ratios):.0%}")
    for crop in ("0,0", "0,128"):
        hills = (
            generate_image(directory, prompt="hills at noon", seed=s, crop=crop) for s in range(12)
        )
        print(f"sky fraction with --crop {crop}: {mean(map(measure_sky_fraction, hills)):.0%}")
    for time in ("noon", "night"):
        generated = (
            generate_image(directory, prompt=f"{location} at {time}", seed=1)
            for location in NAMED_PLACES
        )
        print(
            f"L* at {time}: "
            f"{mean(color.rgb2lab(pixels)[..., 0].mean() for pixels in generated):.0f}"
        )


if __name__ == "__main__":
    run_cases(
        __doc__,
        {
            "vae_and_depth": benchmark_vae_and_depth,
            "edges": benchmark_edges,
            "discs": benchmark_discs,
            "prompts": benchmark_prompt_adherence,
            "conditioning": benchmark_conditioning,
        },
    )
