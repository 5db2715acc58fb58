"""Kandinsky 6 baseline on stock diffusers.

    python -m benchmarks.baselines.diffusers_kandinsky6 MODEL WxH FRAMES STEPS PROMPT OUTPUT

The script unloads the text encoders before it loads the other components.
"""

import sys
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import torch
from diffusers import Kandinsky6TI2VAPipeline

from benchmarks.baselines.diffusers_sdxl import DEVICE


def load_pipeline(
    directory: Path, dtype: torch.dtype = torch.bfloat16, **omitted_components: None
) -> Any:
    pipeline = Kandinsky6TI2VAPipeline.from_pretrained(
        directory, dtype=dtype, variant="fp16", **omitted_components
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(DEVICE)


def generate_video(
    pipeline: Any, size: str, frame_count: int, steps: int, output: Path, **prompt_kwargs: Any
) -> None:
    """Generate a video and write it to `output`. The audio is generated but not saved."""
    width, height = map(int, size.split("x"))
    result = pipeline(
        **prompt_kwargs, width=width, height=height, num_frames=frame_count,
        num_inference_steps=steps,
        guidance_scale=1, generator=torch.Generator().manual_seed(0),
    )  # fmt: skip
    writer = imageio_ffmpeg.write_frames(str(output), (width, height), fps=24)
    writer.send(None)
    for frame in result.frames[0]:
        writer.send(frame.tobytes())
    writer.close()


def _encode_prompt(directory: Path, prompt: str) -> dict[str, torch.Tensor]:
    """Encode `prompt` and strip the padding, since the pipeline accepts no mask with embeddings."""
    text_pipeline = load_pipeline(
        directory, transformer=None, vae=None, audio_vae=None, vocoder=None
    )
    with torch.no_grad():
        prompt_embeds, pooled_prompt_embeds, mask, *_ = text_pipeline.encode_prompt(
            prompt, do_classifier_free_guidance=False
        )
    return {
        "prompt_embeds": prompt_embeds[:, mask[0]],
        "pooled_prompt_embeds": pooled_prompt_embeds,
    }


if __name__ == "__main__":
    model_directory, size, frames, steps, prompt, output = sys.argv[1:]
    prompt_kwargs = _encode_prompt(Path(model_directory), prompt)
    pipeline = load_pipeline(Path(model_directory), text_encoder=None, text_encoder_2=None)
    generate_video(
        pipeline,
        size=size,
        frame_count=int(frames),
        steps=int(steps),
        output=Path(output),
        **prompt_kwargs,
    )
