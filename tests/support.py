import json
import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kgen.generate import image_ops
from kgen.models.checkpoints.checkpoint import download_model, find_model
from kgen.models.families.factory import create_model_family
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig
from kgen.tasks import frame_stream

ROOT = Path(__file__).parent.parent
SHARED_DIRECTORY = ROOT.parent / "shared"
KGEN_COMMAND = [sys.executable, "-m", "kgen"]
CPU = torch.device("cpu")

needs_reference_files = pytest.mark.skipif(
    not SHARED_DIRECTORY.exists(),
    reason="third-party reference files, which are not shipped, are absent",
)


def get_mean_pixel_difference(first, second):
    return np.abs(np.subtract(first, second, dtype=int)).mean()


def get_max_pixel_difference(first, second):
    assert np.shape(first) == np.shape(second)
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()


def create_generator(seed):
    return torch.Generator().manual_seed(seed)


def load_model_family(name, **runtime_options):
    return create_model_family(
        download_model(find_model(str(name))),
        ModelManager(RuntimeConfig(device="cpu", **runtime_options)),
    )


def run_kgen_process(*arguments, timeout=200, **options):
    return subprocess.run(
        [*KGEN_COMMAND, *map(str, arguments)], capture_output=True, timeout=timeout, **options
    )


def probe_video(path):
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-hide_banner", "-i", f"file:{path}"]
    return subprocess.run(command, capture_output=True, text=True).stderr


def read_video_frames(path):
    reader = imageio_ffmpeg.read_frames(
        str(path), output_params=["-sws_flags", "accurate_rnd+full_chroma_int"]
    )
    width, height = next(reader)["size"]
    return np.stack([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader])


def modify_weights(path, modify):
    weights = load_file(path)
    modify(weights)
    save_file(weights, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def write_rows(*rows, path="rows.jsonl"):
    Path(path).write_text("\n".join(map(json.dumps, rows)))


def interrupt_at_frame(monkeypatch, frame_index):
    """Raise KeyboardInterrupt once, when frame `frame_index` is converted to a PIL image."""
    monkeypatch.setattr(frame_stream, "CHECKPOINT_INTERVAL_SECONDS", 0)
    original_tensor_to_pil = image_ops.tensor_to_pil
    call_counter = iter(range(10**6))

    def convert_or_interrupt(image_tensor):
        if next(call_counter) == frame_index:
            raise KeyboardInterrupt
        return original_tensor_to_pil(image_tensor)

    monkeypatch.setattr(image_ops, "tensor_to_pil", convert_or_interrupt)
