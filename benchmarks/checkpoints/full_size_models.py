"""Full-size checkpoints with random weights, cached in runs/models."""

import shutil
from collections.abc import Callable
from pathlib import Path

from benchmarks.checkpoints.random_flow_models import write_klein
from benchmarks.checkpoints.random_models import write_kandinsky, write_sdxl
from benchmarks.checkpoints.random_video_models import write_kandinsky6

MODEL_DIRECTORY = Path("runs/models").absolute()
CHECKPOINT_WRITERS: dict[str, Callable[..., Path]] = {
    "sdxl": write_sdxl,
    "kandinsky": write_kandinsky,
    "klein": write_klein,
    "kandinsky6": write_kandinsky6,
}


def get_full_size_model(name: str) -> Path:
    """Return the directory of checkpoint `name`, writing it if it is missing or incomplete."""
    directory = MODEL_DIRECTORY / name
    if not (directory / "model_index.json").exists():
        shutil.rmtree(directory, ignore_errors=True)
        CHECKPOINT_WRITERS[name](directory, full_size=True)
    return directory
