"""SDXL baseline on stock diffusers.

python benchmarks/baselines/diffusers_sdxl.py MODEL DTYPE PROMPT SEED OUTPUT
"""

import sys
from pathlib import Path
from typing import Any

import torch
from diffusers import DPMSolverMultistepScheduler, StableDiffusionXLPipeline

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def get_weight_variant(directory: Path) -> str | None:
    return "fp16" if any(directory.glob("unet/*.fp16.*")) else None


def load_pipeline(directory: Path, dtype: torch.dtype) -> Any:
    pipeline = StableDiffusionXLPipeline.from_pretrained(
        directory, dtype=dtype, variant=get_weight_variant(directory), add_watermarker=False
    ).to(DEVICE)
    pipeline.scheduler = DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate_image(
    pipeline: Any, prompt: str, seed: int, output: Path, resolution: int, steps: int
) -> None:
    pipeline(
        prompt,
        width=resolution,
        height=resolution,
        num_inference_steps=steps,
        guidance_scale=3,
        generator=torch.Generator().manual_seed(seed),
    ).images[0].save(output)


if __name__ == "__main__":
    model_directory, dtype, prompt, seed, output = sys.argv[1:]
    generate_image(
        load_pipeline(Path(model_directory), getattr(torch, dtype)),
        prompt,
        seed=int(seed),
        output=Path(output),
        resolution=256,
        steps=20,
    )
