"""FLUX.2 klein baseline on stock diffusers, in bf16.

python benchmarks/baselines/diffusers_klein.py MODEL PROMPT RESOLUTION OUTPUT
"""

import sys
from pathlib import Path
from typing import Any

import torch
from diffusers import Flux2KleinPipeline


def load_pipeline(
    directory: Path, dtype: torch.dtype = torch.bfloat16, **omitted_components: None
) -> Any:
    pipeline = Flux2KleinPipeline.from_pretrained(directory, dtype=dtype, **omitted_components)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to("cuda" if torch.cuda.is_available() else "cpu")


def generate_image(
    pipeline: Any, seed: int, output: Path, resolution: int, steps: int, **prompt_kwargs: Any
) -> None:
    pipeline(
        **prompt_kwargs,
        width=resolution,
        height=resolution,
        num_inference_steps=steps,
        guidance_scale=1,
        generator=torch.Generator().manual_seed(seed),
    ).images[0].save(output)


if __name__ == "__main__":
    model_directory, prompt, resolution, output = sys.argv[1:]
    generate_image(
        load_pipeline(Path(model_directory)),
        seed=0,
        output=Path(output),
        resolution=int(resolution),
        steps=4,
        prompt=prompt,
    )
