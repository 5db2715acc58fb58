"""Helpers that create and read small test videos."""

import io
import shlex
import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
from PIL import Image
from skimage import data

from kgen.media.video_source import open_video_source


def run_ffmpeg(arguments, stdin_bytes=None):
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y", *shlex.split(arguments)]
    return subprocess.run(
        command, input=stdin_bytes or b"", stdout=subprocess.PIPE, check=True
    ).stdout


def create_pan_frames(frame_count, step=2, size=(64, 48), photo=data.coffee):
    """Return frames of a photograph that moves left by `step` pixels per frame."""
    pixels = np.asarray(Image.fromarray(photo()).reduce(3))
    return [pixels[30 : 30 + size[1], n * step : n * step + size[0]] for n in range(frame_count)]


def encode_frames(frames, output, fps=12):
    height, width, channels = frames[0].shape
    raw = f"-f rawvideo -pix_fmt {'rgb24' if channels == 3 else 'rgba'} -s {width}x{height}"
    return run_ffmpeg(f"{raw} -r {fps} -i - {output}", np.stack(frames).tobytes())


def write_frame_directory(frames, directory="frames"):
    Path(directory).mkdir(exist_ok=True)
    for number, frame in enumerate(frames, 1):
        Image.fromarray(frame).save(f"{directory}/shot {number}.png")


def read_frame_directory(directory):
    return np.stack([Image.open(path) for path in sorted(Path(directory).glob("*.png"))])


def set_stdin(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream := io.BytesIO(content)))
    return stream


def get_mean_difference(first, second):
    assert np.shape(first) == np.shape(second)
    return np.abs(np.asarray(first, float) - second).mean()


def read_frames(name):
    return np.stack(list(open_video_source(Path(name)).read_frames()))
