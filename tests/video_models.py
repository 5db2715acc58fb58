"""Reference diffusers video pipelines, and readers for kgen's video output."""

import itertools
import subprocess
from pathlib import Path

import imageio_ffmpeg
import numpy as np
from PIL import Image

from kgen.generate import video_sampling
from kgen.tasks import frame_stream
from tests.support import create_generator

PROMPT = "a red fox (in snow)"
FLAGS = f"'{PROMPT}' -s 3 --steps 4 --device cpu"


def run_reference_video_pipeline(pipeline, size, frame_count, **options):
    width, height = size
    defaults = {"prompt": PROMPT, "generator": create_generator(3), "num_inference_steps": 4}
    return pipeline(width=width, height=height, num_frames=frame_count, **defaults | options)


def read_frame_directory(directory):
    return np.stack([Image.open(path) for path in sorted(Path(directory).glob("*.png"))])


def read_audio_samples(path):
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", path, "-f", "f32le", "-ar", "44100", "-"]
    return np.frombuffer(subprocess.run(command, capture_output=True).stdout, np.float32)


def interrupt_at_step(monkeypatch, step_number):
    """Raise KeyboardInterrupt once, at `step_number`, and return the step counter."""
    monkeypatch.setattr(frame_stream, "CHECKPOINT_INTERVAL_SECONDS", 0)
    sample_latents, calls = video_sampling.sample_latents, itertools.count(1)

    def sample_and_interrupt(*arguments, callback_on_step_end, **options):
        def end_step(*step_arguments):
            if next(calls) == step_number:
                raise KeyboardInterrupt
            callback_on_step_end(*step_arguments)

        return sample_latents(*arguments, callback_on_step_end=end_step, **options)

    monkeypatch.setattr(video_sampling, "sample_latents", sample_and_interrupt)
    return calls
