"""Lower bound on SDXL's generation time on this device, from its FLOP count."""

from pathlib import Path

import torch
from diffusers import AutoencoderKL
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.checkpoints.random_models import build_sdxl_unet
from benchmarks.processes import read_clock


def _count_flops(model: Path, resolution: int, steps: int) -> int:
    """Count the FLOPs of `steps` CFG steps and one VAE decode.

    The cross-attention key and value projections can be cached, so they are counted once.
    """
    with torch.device("meta"):
        unet = build_sdxl_unet(full_size=True)
        vae = AutoencoderKL.from_config(AutoencoderKL.load_config(model / "vae"))
        latents = torch.zeros(2, 4, resolution // 8, resolution // 8)
        added_cond_kwargs = {"text_embeds": torch.zeros(2, 1280), "time_ids": torch.zeros(2, 6)}
        with FlopCounterMode(display=False) as step_counter:
            unet(
                latents,
                torch.tensor(1),
                torch.zeros(2, 77, 2048),
                added_cond_kwargs=added_cond_kwargs,
            )
        with FlopCounterMode(display=False) as decode_counter:
            vae.decode(latents[:1])
    counts = step_counter.get_flop_counts()
    cacheable_flops = sum(
        sum(counts[n].values()) for n in counts if n.endswith(("attn2.to_k", "attn2.to_v"))
    )
    return (
        steps * (step_counter.get_total_flops() - cacheable_flops)
        + cacheable_flops
        + decode_counter.get_total_flops()
    )


def estimate_min_seconds(model: Path, resolution: int, steps: int, dtype: torch.dtype) -> float:
    """Return the seconds that those FLOPs take at the peak throughput of a large matmul."""
    device, width = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 3072)
    matrix = torch.randn(width, width, device=device, dtype=dtype)
    seconds = []
    for _ in range(5):
        start_time = read_clock()
        float((matrix @ matrix)[0, 0])
        seconds.append(read_clock() - start_time)
    return _count_flops(model, resolution, steps) * min(seconds) / (2 * width**3)
