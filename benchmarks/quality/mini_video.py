"""Evaluate `mini-video` against rendered videos from held-out worlds."""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from benchmarks.cases import run_cases
from benchmarks.metrics import Pixels, estimate_optical_flow, measure_flicker, measure_sharpness
from benchmarks.processes import KGEN_COMMAND, measure_command
from benchmarks.quality.mini import HELD_OUT_TEMPLATES
from benchmarks.quality.scene_classifier import CLASSIFIER_DIRECTORY, load_or_train_classifier
from kgen.api import make
from kgen.core.types import PromptPair, Size
from kgen.generate.image_ops import tensor_to_pil
from kgen.generate.sampling import sample_latents
from kgen.models.checkpoints.checkpoint import download_model, find_model
from kgen.models.families.mini_video import MiniVideo
from kgen.models.families.video import Shot
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig
from training.captions import TERRAIN_PHRASES, TIME_PHRASES
from training.fit import DEVICE, seed_everything
from training.rendered_video import RenderedVideo
from training.terrain import TERRAINS, build_world
from training.video import FPS, GAP_LENGTH

VIDEO_COUNT = 30
SIZE = Size(256, 256)
FRAME_COUNT = 2 * FPS
# The measured frame pairs cover every offset within a gap, including the keyframes.
FRAME_PAIRS = [(first, first + 1) for first in range(0, FRAME_COUNT - 1, 3)]
METRIC_NAMES = (
    "motion in pixels a frame",
    "the same at corners",
    "change in levels after following the flow",
    "sharpness",
)


def render_videos(frames: Sequence[int]) -> Iterator[torch.Tensor]:
    """Yield the given `frames` of each rendered video as an F×3×H×W tensor in [-1, 1]."""
    for index, terrain in enumerate(TERRAINS):
        seed_everything(f"unseen clips {index}")
        with DEVICE:
            world = build_world(terrain)
            seconds = [frame / FPS for frame in frames]
            videos = [
                RenderedVideo(world, terrain, size=SIZE, seconds=seconds)
                for _ in range(index, VIDEO_COUNT, 8)
            ]
        yield from (2 * video.frames - 1 for video in videos)


def _to_pixel_arrays(images: torch.Tensor) -> list[Pixels]:
    return [np.asarray(tensor_to_pil(image)) for image in images.split(1)]


def generate_video(directory: Path, prompt: str, seed: int) -> list[Pixels]:
    job: dict[str, Any] = {"model": "mini", "prompt": prompt, "seed": seed, "frames": FRAME_COUNT}
    make(task="txt2vid", output=f"{directory}/frames/", force=True, **job)
    return [np.asarray(Image.open(path)) for path in sorted(directory.glob("frames/*.png"))]


def _measure_temporal_metrics(pairs: Sequence[Sequence[Pixels]]) -> list[float]:
    """Return the metrics in METRIC_NAMES for the frame `pairs`.

    Optical flow mistakes flicker for motion in smooth sky, so motion is also measured at corners.
    """
    flows = [estimate_optical_flow(*pair) for pair in pairs]
    speeds = np.linalg.norm(flows, axis=-1)
    corners = [
        cv2.cornerMinEigenVal(current_frame[..., 1], 7).clip(0) for _, current_frame in pairs
    ]
    return [
        float(speeds.mean()),
        float(np.average(speeds, weights=corners)),
        mean(measure_flicker(pair, [flow]) for pair, flow in zip(pairs, flows, strict=True)),
        mean(measure_sharpness(current_frame) for _, current_frame in pairs),
    ]


def score_generated_videos(directory: Path, seeds: range) -> Iterator[tuple[bool, list[float]]]:
    """Yield, per seed, whether the middle frame is classified as prompted, and the metrics."""
    classifier = load_or_train_classifier(CLASSIFIER_DIRECTORY)
    rng = random.Random(0)
    for seed, (terrain, time_of_day) in enumerate(itertools.product(TERRAIN_PHRASES, TIME_PHRASES)):
        template_fields = {
            "place": rng.choice(TERRAIN_PHRASES[terrain]),
            "time": rng.choice(TIME_PHRASES[time_of_day][1]),
        }
        prompt = rng.choice(HELD_OUT_TEMPLATES).format(**template_fields)
        if seed in seeds:
            frames = generate_video(directory, prompt, seed)
            predicted_labels = classifier.predict_labels(
                torch.tensor(frames[FRAME_COUNT // 2]).permute(2, 0, 1) / 255
            )
            scores = _measure_temporal_metrics(
                [
                    (frames[previous_frame], frames[current_frame])
                    for previous_frame, current_frame in FRAME_PAIRS
                ]
            )
            description = " at ".join(predicted_labels)
            print(f"  {prompt!r} looks like {description}; {np.round(scores, 2)}", flush=True)
            yield predicted_labels == (terrain, time_of_day), scores


def benchmark_prompt_adherence(directory: Path) -> None:
    matches, scores = zip(*score_generated_videos(directory, range(VIDEO_COUNT)), strict=True)
    print(f"terrain and time are correct in {sum(matches)} in {len(matches)} middle frames")
    videos = render_videos([frame for pair in FRAME_PAIRS for frame in pair])
    rendered_scores = [
        _measure_temporal_metrics(list(itertools.batched(_to_pixel_arrays(video), 2)))
        for video in videos
    ]
    for name, generated_mean, rendered_mean in zip(
        METRIC_NAMES, np.mean(scores, 0), np.mean(rendered_scores, 0), strict=True
    ):
        print(
            f"{name}: {generated_mean:.2f} generated, {rendered_mean:.2f} rendered, "
            f"{generated_mean / rendered_mean:.2f} times"
        )


@torch.inference_mode()
def benchmark_interpolation(_directory: Path) -> None:
    """Print the PSNR of frames interpolated between two rendered keyframes.

    The cross-fade baseline blends the keyframes' ground-truth pixels.
    """
    model = MiniVideo(download_model(find_model("mini-video")), ModelManager(RuntimeConfig()))
    shot = Shot(
        prompts=PromptPair(""),
        size=SIZE,
        frame_count=GAP_LENGTH**2 + 1,
        fps=FPS,
        first_frame=None,
        sampler="ddim",
        steps=1,
        guidance_scale=1,
        tile_pixels=256**2,
    )
    scores = []
    blend_weights = torch.arange(1, GAP_LENGTH).view(-1, 1, 1, 1) / GAP_LENGTH
    for video in render_videos(range(0, GAP_LENGTH**2 + 1, GAP_LENGTH)):
        video = video.to(model.model_manager.device)
        generator = torch.Generator().manual_seed(0)
        stage = model.prepare_stage(shot, 2, model.encode_pixels(video[::GAP_LENGTH]), generator)
        interpolated = model.decode_latents(
            sample_latents(stage.denoiser, stage.scheduler, stage.latents, generator)
        )
        cross_faded = video[0].lerp(video[-1], blend_weights.to(video))
        round_trip = model.decode_latents(model.encode_pixels(video[1:-1]))
        ground_truth, *predictions = (
            np.stack(_to_pixel_arrays(frames))
            for frames in (video[1:-1], interpolated, cross_faded, round_trip)
        )
        scores.append(
            [peak_signal_noise_ratio(ground_truth, prediction) for prediction in predictions]
        )
    template = "interpolator {:.1f} dB, cross-fade {:.1f}, VAE round trip {:.1f}"
    print(template.format(*np.mean(scores, 0)))


def benchmark_speed(directory: Path) -> None:
    run = measure_command(
        *KGEN_COMMAND, "txt2vid", "the sea at sunset", "-m", "mini", directory=directory
    )
    print(f"a two-second video: {run.seconds:.1f} s, {run.peak_gb:.2f} GB")


if __name__ == "__main__":
    run_cases(
        __doc__,
        {
            "prompts": benchmark_prompt_adherence,
            "interpolation": benchmark_interpolation,
            "speed": benchmark_speed,
        },
    )
