"""Measure end frames and storyboards on `mini`, with new seeds on each run."""

import random
import subprocess
import time
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray
from PIL import Image

from benchmarks.cases import run_cases
from benchmarks.processes import KGEN_COMMAND
from kgen.api import make
from kgen.media.video_source import open_video_source
from kgen.media.video_writer import build_ffmpeg_command, read_stereo_samples

PROMPTS = "a lake at sunset", "snowy mountains at night", "desert dunes at noon", "a misty forest"


def read_frames(path: Path) -> NDArray[np.float64]:
    return np.stack(list(map(np.asarray, open_video_source(path).read_frames()))).astype(float)


def write_click_clip(
    path: Path,
    fps: int,
    sample_rate: int,
    *,
    click_seconds: float = 0.2,
    audio_delay_seconds: float = 0,
) -> None:
    """Write a black, silent second with a simultaneous flash and click.

    The audio stream starts `audio_delay_seconds` after the video stream.
    """
    flash = (
        f"drawbox=c=white:t=fill:enable='between(t,{click_seconds - 1e-3},{click_seconds + 0.05})'"
    )
    start = click_seconds - audio_delay_seconds
    click = f"aevalsrc='0.8*between(t,{start},{start + 0.02})*sin(6000*t)':s={sample_rate}:d=1"
    arguments = f"-f lavfi -i color=black:64x32:r={fps}:d=1,{flash} -f lavfi"
    arguments += f" -itsoffset {audio_delay_seconds} -i {click} -c:a alac"
    subprocess.run([*build_ffmpeg_command(), *arguments.split(), path], check=True)


def find_click_times(path: Path) -> NDArray[np.float64]:
    samples = np.concatenate(list(read_stereo_samples(path, 48_000, 3600)))
    times = np.flatnonzero(np.abs(samples[:, 0]) > 0.2) / 48_000
    return times[np.diff(times, prepend=-1) > 0.1]


def benchmark_end_frames(directory: Path) -> None:
    """Every third clip is a loop."""
    for index, frame_count in enumerate((49, 24, 37, 60, 49, 16)):
        seed, prompts = random.randrange(10**6), random.sample(PROMPTS, 2)
        paths = [directory / f"{index}-{name}.png" for name in ("first", "last")]
        for path, prompt in zip(paths, prompts, strict=True):
            make(model="mini", prompt=prompt, seed=seed, size="128x128", output=path)
        end_path, output = paths[bool(index % 3)], directory / f"clip-{index}"
        make(
            task="img2vid", model="mini", prompt=prompts[0], seed=seed, size="128x128",
            image=paths[0], end_image=end_path, frames=frame_count, output=f"{output}/",
        )  # fmt: skip
        frames = read_frames(output)
        steps = np.abs(np.diff(frames, axis=0)).mean((1, 2, 3))
        print(
            f"seed {seed}, {frame_count} frames: the last is "
            f"{np.abs(frames[-1] - np.asarray(Image.open(end_path))).mean():.2f} levels from its "
            f"image, and its step is {steps[-1] / np.median(steps):.2f} times the median"
        )


def _write_recipe(directory: Path, scene_count: int) -> Path:
    write_click_clip(directory / "click.mp4", fps=25, sample_rate=44_100)
    kinds = [{"camera": "right"}, {"video": "click.mp4"}, {"task": "img2vid"}]
    scenes = [
        kinds[index % 3]
        | {"seconds": 0.43, "transition": 0.1}
        | ({} if index % 3 == 1 else {"prompt": random.choice(PROMPTS)})
        for index in range(scene_count)
    ]
    recipe = {"model": "mini", "size": "64x32", "steps": 4, "seed": random.randrange(10**6)}
    (path := directory / "storyboard.yaml").write_text(yaml.safe_dump(recipe | {"scenes": scenes}))
    return path


def benchmark_audio_sync(directory: Path) -> None:
    """Thirty shots of all three kinds, with the clips' own audio and then with the recipe's."""
    recipe, output = _write_recipe(directory, 30), directory / "a.mp4"
    make(recipe=recipe, output=output)
    frames = read_frames(output)
    flash_indices = np.flatnonzero(np.diff((frames.min((1, 2, 3)) > 240).astype(int)) > 0) + 1
    offsets = find_click_times(output) * 24 - flash_indices
    print(f"{len(frames)} frames of {round(30 * 0.43 * 24)}")
    print(f"clip audio: {len(offsets)} clicks within {np.abs(offsets).max():.2f} frames")
    make(recipe=recipe, audio=output, output=directory / "b.mp4")
    offsets = find_click_times(directory / "b.mp4") * 24 - flash_indices
    print(f"recipe audio: {len(offsets)} clicks within {np.abs(offsets).max():.2f} frames")


def benchmark_random_kills(directory: Path) -> None:
    """SIGKILL a storyboard at a random time after each new frame, until it finishes."""
    recipe = _write_recipe(directory, 9)
    make(recipe=recipe, output=directory / "expected.mp4")
    command = [*KGEN_COMMAND, "animate", str(recipe), "-q", "--resume", "-o", "resumed.mp4"]
    kill_count = 0

    def count_frames() -> int:
        return len(list(directory.glob("resumed.mp4.resume/shot-*/frame_*.png")))

    while not (directory / "resumed.mp4").exists():
        threshold = count_frames() + random.randint(1, 20)
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and count_frames() < threshold:
                time.sleep(0.02)
            time.sleep(random.uniform(0, 0.5))
            kill_count += process.poll() is None
            process.kill()
        assert process.returncode <= 0
    frames, expected = (read_frames(directory / name) for name in ("resumed.mp4", "expected.mp4"))
    print(
        f"after {kill_count} kills, the largest difference is {np.abs(frames - expected).max():g}"
    )


if __name__ == "__main__":
    run_cases(
        __doc__,
        {
            "end_frames": benchmark_end_frames,
            "audio_sync": benchmark_audio_sync,
            "random_kills": benchmark_random_kills,
        },
    )
