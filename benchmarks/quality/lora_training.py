"""Benchmark `kgen train`: style LoRAs, speed against diffusers, SDXL memory, and resuming.

The `training_speed` case needs the package `datasets`, and DIFFUSERS_SCRIPT set to a copy of
diffusers' examples/text_to_image/train_text_to_image_lora_sdxl.py. The datasets and style LoRAs are
cached in runs/training; delete it to retrain them.
"""

import json
import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

import benchmarks
from benchmarks.cases import run_cases
from benchmarks.checkpoints.full_size_models import get_full_size_model
from benchmarks.processes import KGEN_COMMAND, ProcessMeasurement, measure_command
from benchmarks.quality.consistency import generate_image
from benchmarks.quality.style_filters import (
    RESOLUTION,
    STYLE_FILTERS,
    apply_style,
    render_scenes,
    write_style_dataset,
)
from kgen.compare.prompt_alignment import download_alignment_model
from kgen.core.ownership import OwnedDirectory
from kgen.generate.image_ops import pil_to_tensor
from kgen.models.auxiliary.similarity import SiglipEncoder
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.checkpoints.checkpoint import download_model
from kgen.models.families.factory import create_model_family
from kgen.models.loader import ModelManager
from kgen.recipes.loras import Lora
from kgen.recipes.runtime import RuntimeConfig
from kgen.train.distributed import ProcessGroup
from kgen.train.latent_cache import LatentCache
from kgen.train.loss import BatchElement, DenoisingLoss
from kgen.train.plan import TrainingSettings, plan_training

CACHE_DIRECTORY = Path("runs/training").absolute()
TRAIN_COMMAND = [*KGEN_COMMAND, "train", "-q"]
SPLIT_SIZES = {"look": 12, "validation": 8}
# None of these location and time pairs appears in the twelve training captions.
PROMPTS = (
    "a mountain lake at sunset", "a pine forest at noon", "the sea at sunset",
    "snowy mountains at dawn", "a red canyon at noon", "green hills at sunset",
    "desert dunes at dawn", "rocky mountains at noon", "a mountain lake at night",
    "a pine forest at sunset", "the sea at night", "snowy mountains at sunset",
    "a red canyon at night", "green hills at dawn", "desert dunes at sunset",
    "rocky mountains at dawn",
)  # fmt: skip
NOISE_LEVEL_COUNT = 8  # Number of noise levels per validation image.
SCRIPT_STEPS = 200
SHORT_RUN_STEPS = 5
LONG_RUN_STEPS = 130
_render_cached_scenes = cache(render_scenes)


def get_style_dataset(style: str, split: str = "look") -> Path:
    directory = CACHE_DIRECTORY / f"{style}-{split}"
    return (
        directory
        if directory.exists()
        else write_style_dataset(directory, style, _render_cached_scenes(split, SPLIT_SIZES[split]))
    )


def get_style_lora(style: str) -> Path:
    """Return the path of the `style` LoRA, training it with the defaults if it is absent."""
    if not (lora := CACHE_DIRECTORY / f"{style}.safetensors").exists():
        run = measure_command(
            *TRAIN_COMMAND, get_style_dataset(style), "-m", "mini", "-o", lora, "--force"
        )
        print(f"{style}: trained in {run.cpu_seconds:.0f} CPU s, {run.peak_gb:.1f} GB", flush=True)
    return lora


def generate_images(
    directory: Path, style: str | None, count: int = len(PROMPTS)
) -> list[Image.Image]:
    lora = [str(get_style_lora(style))] if style else None
    return [
        Image.fromarray(generate_image(directory, prompt=prompt, seed=seed, lora=lora))
        for seed, prompt in enumerate(PROMPTS[:count])
    ]


def _build_contact_sheet(rows: list[list[Image.Image]]) -> Image.Image:
    return Image.fromarray(np.vstack([np.hstack(list(map(np.asarray, row))) for row in rows]))


def _generate_with_diffusers(lora: Path) -> Image.Image:
    pipeline = diffusers.StableDiffusionXLPipeline.from_pretrained(
        BUILT_IN_DIRECTORY, dtype=torch.float32, add_watermarker=False
    )
    pipeline.set_progress_bar_config(disable=True)
    pipeline.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(
        pipeline.scheduler.config
    )
    pipeline.load_lora_weights(lora.parent, weight_name=lora.name)
    generator = torch.Generator().manual_seed(0)
    return pipeline(PROMPTS[0], num_inference_steps=20, guidance_scale=3, generator=generator)[0][0]


def benchmark_styles(directory: Path) -> None:
    """Evaluate each style LoRA against its filter applied to `mini`'s output without a LoRA."""
    lora_images = {style: generate_images(directory, style) for style in STYLE_FILTERS}
    base_images = generate_images(directory, None)
    _build_contact_sheet([base_images, *lora_images.values()]).save(CACHE_DIRECTORY / "looks.png")
    siglip = SiglipEncoder(
        download_alignment_model(lambda _: None), model_manager := ModelManager(RuntimeConfig())
    )
    texts = siglip.encode_texts(PROMPTS)

    def embed_images(images: list[Image.Image]) -> Tensor:
        return torch.cat(
            [siglip.encode_images([pil_to_tensor(each, model_manager.device)]) for each in images]
        )

    def measure_prompt_adherence(image_embeds: Tensor) -> float:
        """Return how often a prompt scores higher with its image than with another one."""
        scores = texts @ image_embeds.T
        return float((scores.diag()[:, None] > scores).sum()) / (len(texts) * (len(texts) - 1))

    filtered = [
        embed_images([apply_style(image, style) for image in base_images])
        for style in STYLE_FILTERS
    ]
    filtered.append(embed_images(base_images))
    centroids = torch.nn.functional.normalize(torch.stack(filtered).mean(1))
    print(f"without a LoRA: prompts followed {measure_prompt_adherence(filtered[-1]):.0%}")
    for index, style in enumerate(STYLE_FILTERS):
        image_embeds = embed_images(lora_images[style])
        lora_matches, base_matches = (
            ((v @ centroids.T).argmax(1) == index).sum() for v in (image_embeds, filtered[-1])
        )
        difference = np.asarray(_generate_with_diffusers(get_style_lora(style)), int) - np.asarray(
            lora_images[style][0]
        )
        print(
            f"{style}: {lora_matches} of {len(PROMPTS)} show it ({base_matches} without the LoRA); "
            "prompts "
            f"followed {measure_prompt_adherence(image_embeds):.0%} "
            f"({measure_prompt_adherence(filtered[index]):.0%} through the "
            f"filter); {abs(difference).max()} levels from stock diffusers",
            flush=True,
        )


def write_figure(directory: Path, style: str = "mosaic") -> None:
    """Regenerate the style figure in the manual."""
    files = (get_style_dataset(style) / f"{n}.png" for n in (0, 2, 5, 7, 10, 11))
    training_images = [Image.open(file).convert("RGB") for file in files]
    rows = [
        training_images,
        *(
            generate_images(directory, lora_style, len(training_images))
            for lora_style in (None, style)
        ),
    ]
    _build_contact_sheet(rows).save(
        Path(benchmarks.__file__).parents[1] / "docs" / "images" / "look.jpg", quality=80
    )


@torch.no_grad()
def compute_validation_loss(directory: Path, style: str, lora: Path | None) -> float:
    """Return the loss on held-out images of `style`, with fixed noise and no noise offset."""
    settings = TrainingSettings(model="mini", noise_offset=0)
    plan = plan_training(get_style_dataset(style, "validation"), settings, ProcessGroup())
    checkpoint = replace(download_model(plan.model), loras=(Lora(str(lora), 1, 1),) if lora else ())
    model = create_model_family(checkpoint, ModelManager(RuntimeConfig()))
    latent_cache = LatentCache(
        plan,
        model,
        OwnedDirectory(directory),
        directory / "encoded",
        process_group=ProcessGroup(),
        on_event=lambda _: None,
    )
    objective = DenoisingLoss(
        plan, latent_cache, model, process_group=ProcessGroup(), microbatch_size=NOISE_LEVEL_COUNT
    )
    errors = []
    for n, sample in enumerate(latent_cache.samples):
        quantiles = [
            (level + (n + 0.5) / len(latent_cache.samples)) / NOISE_LEVEL_COUNT
            for level in range(NOISE_LEVEL_COUNT)
        ]
        rows = [
            BatchElement(sample, sample.example.caption, quantile=s, noise_seed=round(1000 * s))
            for s in quantiles
        ]
        errors.append(objective.compute_losses(rows, 0))
    return float(torch.cat(errors).mean())


def _train_with_diffusers(
    directory: Path, style: str, steps: int, learning_rate: float
) -> tuple[ProcessMeasurement, Path]:
    """Train with diffusers' script, patched only to load `mini`'s AutoencoderTiny."""
    source = Path(os.environ["DIFFUSERS_SCRIPT"]).read_text()
    source = source.replace("AutoencoderKL", "AutoencoderTiny")
    (script := directory / "script.py").write_text(
        source.replace(".latent_dist.sample()", ".latents")
    )
    run = measure_command(
        sys.executable, script, "--pretrained_model_name_or_path", BUILT_IN_DIRECTORY,
        "--train_data_dir", get_style_dataset(style), "--output_dir", directory, "--cache_dir",
        directory,
        "--resolution", RESOLUTION, "--rank", 16, "--train_batch_size", 4, "--seed", 0,
        "--max_train_steps", steps, "--learning_rate", learning_rate,
    )  # fmt: skip
    return run, directory / "pytorch_lora_weights.safetensors"


def _train_with_kgen(
    directory: Path, style: str, steps: int, *flags: object
) -> tuple[ProcessMeasurement, Path]:
    lora = directory / "ours.safetensors"
    default_flags = "-m", "mini", "-o", lora, "--force", "--previews", 0, "--steps", steps
    return measure_command(*TRAIN_COMMAND, get_style_dataset(style), *default_flags, *flags), lora


def benchmark_training_speed(directory: Path, style: str = "ink") -> None:
    """Time whole training processes, running diffusers' script at two learning rates.

    One is the script's default, and the other is tuned.
    """

    def report_run(name: str, run: ProcessMeasurement, lora: Path) -> float:
        loss = compute_validation_loss(directory, style, lora)
        print(f"{name}: {run.cpu_seconds:.1f} CPU s, validation loss {loss:.4f}", flush=True)
        return loss

    print(f"without a LoRA: validation loss {compute_validation_loss(directory, style, None):.4f}")
    best_loss = float("inf")
    baseline_seconds = []
    for learning_rate in (1e-4, 2e-3):
        run, lora = _train_with_diffusers(directory, style, SCRIPT_STEPS, learning_rate)
        best_loss = min(
            best_loss,
            report_run(f"the script, {SCRIPT_STEPS} steps at {learning_rate:g}", run, lora),
        )
        baseline_seconds.append(run.cpu_seconds)
    for steps in (25, 50, 100, 200):
        if (
            report_run(f"kgen, {steps} steps", *_train_with_kgen(directory, style, steps))
            <= best_loss
        ):
            break
    startup_seconds = _train_with_diffusers(directory, style, SHORT_RUN_STEPS, 1e-4)[0].cpu_seconds
    short_run, long_run = (
        _train_with_kgen(directory, style, n, "--layers", "attention")[0]
        for n in (SHORT_RUN_STEPS, LONG_RUN_STEPS)
    )
    script_seconds = (min(baseline_seconds) - startup_seconds) / (SCRIPT_STEPS - SHORT_RUN_STEPS)
    extra_seconds = long_run.cpu_seconds - short_run.cpu_seconds
    kgen_seconds = extra_seconds / (LONG_RUN_STEPS - SHORT_RUN_STEPS)
    print(
        f"CPU s a step, attention only: {script_seconds:.3f} in the script, "
        f"{kgen_seconds:.3f} in kgen"
    )


def benchmark_sdxl_memory(directory: Path) -> None:
    """Measure peak memory over two steps, so that it includes the optimizer state."""
    (image_directory := directory / "pictures").mkdir()
    with Image.open(get_style_dataset("ink") / "0.png") as image:
        image.resize((512, 512)).save(image_directory / "0.png")
    flags = "--resolution", 512, "--steps", 2, "--batch-size", 1, "--previews", 0, "--json"
    run = measure_command(
        *TRAIN_COMMAND,
        image_directory,
        "-m",
        get_full_size_model("sdxl"),
        "-o",
        directory / "a.safetensors",
        *flags,
    )
    print(
        f"SDXL at 512x512, two steps: {run.peak_gb:.1f} GB at the peak, {run.cpu_seconds:.0f} "
        f"CPU s in all, loss {json.loads(run.stdout)['loss']:.3f}"
    )


def benchmark_resume(directory: Path) -> None:
    """Send SIGKILL shortly after three new checkpoints, and compare with an uninterrupted run."""
    steps = 40
    rng = random.Random(0)
    resume_steps = [0]
    command = [
        *TRAIN_COMMAND,
        get_style_dataset("ink"),
        "-m",
        "mini",
        "--steps",
        steps,
        "--resolution",
        "64,128",
    ]
    uninterrupted_path = directory / "whole.safetensors"
    resumed_path = directory / "broken.safetensors"
    measure_command(*command, "-o", uninterrupted_path, "--previews", 0)
    command += ["-o", resumed_path, "--resume", "--previews", 5]
    state_path = Path(f"{resumed_path}.resume/state.pt")

    def read_saved_step() -> int:
        return torch.load(state_path, weights_only=True)[0] if state_path.exists() else 0

    for _ in range(3):
        with subprocess.Popen(list(map(str, command))) as process:
            while process.poll() is None and read_saved_step() <= resume_steps[-1]:
                time.sleep(1)
            time.sleep(rng.uniform(0, 3))
            process.kill()
        if process.returncode >= 0:
            raise SystemExit("the run ended before it could be killed")
        resume_steps.append(read_saved_step())
    measure_command(*command)
    expected = load_file(uninterrupted_path)
    actual = load_file(resumed_path)
    equal_count = sum(torch.equal(expected[name], actual[name]) for name in expected)
    print(
        f"resumed after steps {resume_steps[1:]} of {steps}: "
        f"{equal_count} of {len(expected)} tensors are equal"
    )


if __name__ == "__main__":
    run_cases(
        __doc__,
        {
            "styles": benchmark_styles,
            "figure": write_figure,
            "training_speed": benchmark_training_speed,
            "sdxl": benchmark_sdxl_memory,
            "resume": benchmark_resume,
        },
    )
