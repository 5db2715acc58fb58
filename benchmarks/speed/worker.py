"""Run one tool's warm benchmark in a separate process, which isolates its peak memory."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.baselines.precision import get_kgen_dtype
from benchmarks.interleaving import serve_timed_runs
from kgen.api import make

PROMPTS = "snowy mountains at dawn", "a forest lake at night", "desert dunes at noon", "the sea"

# Takes the run index and the number of denoising steps.
type RunFunction = Callable[[int, int], object]


def _build_kgen_runner(
    tool: str, model: Path, output: Path, prompt_count: int = 1, **job: Any
) -> RunFunction:
    return lambda run_index, steps: make(
        prompt=PROMPTS[run_index % prompt_count], model=str(model), steps=steps, seed=run_index,
        output=output, force=True, fast="fast" in tool, compile="compile" in tool, **job,
    )  # fmt: skip


def _build_sdxl_runner(tool: str, model: Path, resolution: int, output: Path) -> RunFunction:
    if tool.startswith("kgen"):
        job = {"size": f"{resolution}x{resolution}", "guidance": 3, "sampler": "dpmpp-2m"}
        return _build_kgen_runner(tool, model, output, prompt_count=len(PROMPTS), **job)
    from benchmarks.baselines import diffusers_sdxl

    pipeline = diffusers_sdxl.load_pipeline(model, get_kgen_dtype(model))
    return lambda run_index, steps: diffusers_sdxl.generate_image(
        pipeline,
        PROMPTS[run_index % len(PROMPTS)],
        seed=run_index,
        output=output,
        resolution=resolution,
        steps=steps,
    )


def _create_random_embeds(pipeline: Any, token_count: int, config_key: str) -> torch.Tensor:
    """Return random prompt embeddings, 1×token_count×D. Their values do not affect the timing."""
    transformer = pipeline.transformer
    return torch.randn(1, token_count, transformer.config[config_key]).to(
        transformer.device, transformer.dtype
    )


def _build_klein_runner(tool: str, model: Path, resolution: int, output: Path) -> RunFunction:
    """Build a FLUX.2 klein runner with a precomputed prompt, so no text encoder is loaded."""
    if tool.startswith("kgen"):
        return _build_kgen_runner(tool, model, output, size=f"{resolution}x{resolution}")
    from benchmarks.baselines import diffusers_klein

    pipeline = diffusers_klein.load_pipeline(model, get_kgen_dtype(model), text_encoder=None)
    prompt_kwargs = {"prompt_embeds": _create_random_embeds(pipeline, 512, "joint_attention_dim")}
    return lambda run_index, steps: diffusers_klein.generate_image(
        pipeline, seed=run_index, output=output, resolution=resolution, steps=steps, **prompt_kwargs
    )


def _build_kandinsky6_runner(tool: str, model: Path, resolution: int, output: Path) -> RunFunction:
    """Build a Kandinsky 6 runner with a precomputed prompt.

    It generates the default video if `resolution` is 0, and otherwise 5 frames of that width.
    """
    size, frames = (f"{resolution}x{resolution * 5 // 8}", 5) if resolution else ("864x480", 121)
    output = output.with_suffix(".mp4")
    if tool.startswith("kgen"):
        return _build_kgen_runner(tool, model, output, task="txt2vid", size=size, frames=frames)
    from benchmarks.baselines import diffusers_kandinsky6

    pipeline = diffusers_kandinsky6.load_pipeline(
        model, get_kgen_dtype(model), text_encoder=None, text_encoder_2=None
    )
    prompt_kwargs = {
        "prompt_embeds": _create_random_embeds(pipeline, 6, "in_text_dim"),
        "pooled_prompt_embeds": _create_random_embeds(pipeline, 1, "in_text_dim2")[0],
    }
    return lambda _, steps: diffusers_kandinsky6.generate_video(
        pipeline, size=size, frame_count=frames, steps=steps, output=output, **prompt_kwargs
    )


def _build_kandinsky_step_runner(
    tool: str, model: Path, resolution: int, output: Path
) -> RunFunction:
    """Build a runner for one Kandinsky 3 UNet forward pass with CFG and no feature caching."""
    from diffusers import Kandinsky3UNet

    from benchmarks.baselines.diffusers_sdxl import DEVICE
    from kgen.models.checkpoints.checkpoint import Checkpoint, download_model, find_model
    from kgen.models.families.kandinsky3 import Kandinsky
    from kgen.models.loader import ModelManager
    from kgen.recipes.runtime import RuntimeConfig

    if tool.startswith("kgen"):
        checkpoint = download_model(find_model(str(model)))
        model_manager = ModelManager(RuntimeConfig())
        component = Kandinsky(
            Checkpoint(checkpoint.model, checkpoint.paths, fast="fast" in tool), model_manager
        ).denoiser_component
        unet = model_manager.get_module(component)
        dtype = model_manager.get_dtype(component)
    else:
        dtype = get_kgen_dtype(model)
        unet = Kandinsky3UNet.from_pretrained(model / "unet", variant="fp16", dtype=dtype).to(
            DEVICE
        )
    latents, prompt_embeds = (
        torch.randn(shape).to(DEVICE, dtype)
        for shape in ((2, 4, resolution // 8, resolution // 8), (2, 20, 4096))
    )
    mask = torch.ones(2, 20, dtype=torch.bool, device=DEVICE)
    timestep = torch.tensor(500).to(DEVICE)
    return torch.inference_mode()(
        lambda *_: unet(latents, timestep, prompt_embeds, mask).sample.cpu()
    )


def main(workload: str, tool: str, model: str, resolution: str, steps: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        build_runner = {
            "image": _build_sdxl_runner,
            "klein": _build_klein_runner,
            "video": _build_kandinsky6_runner,
            "step": _build_kandinsky_step_runner,
        }[workload]
        run = build_runner(tool, Path(model), int(resolution), Path(directory, "a.png"))
        needs_full_warmup = "compile" in tool or (torch.cuda.is_available() and workload != "video")
        serve_timed_runs(
            lambda run_index: run(run_index, int(steps) if run_index or needs_full_warmup else 1)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
