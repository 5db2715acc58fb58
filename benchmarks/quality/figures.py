"""Regenerate the figures in docs/pictures with `mini`."""

import subprocess
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageDraw

import benchmarks
from benchmarks.cases import run_cases
from benchmarks.metrics import Pixels
from benchmarks.processes import KGEN_COMMAND, measure_command
from benchmarks.quality.consistency import generate_image
from benchmarks.quality.mini import refine_image
from benchmarks.quality.scene_classifier import render_held_out_views
from training.landscapes import rgb_to_pil

FIGURE_DIRECTORY = Path(benchmarks.__file__).parents[1] / "docs" / "images"
PROMPTS = (
    "desert dunes at sunset", "green hills at noon, with clouds", "snowy mountains at dawn",
    "a mountain lake at night, full moon", "a red canyon at noon", "a pine forest at sunset",
)  # fmt: skip
SEED = 3
_GIF_FILTER = "fps=8,scale=176:-1,split[a][b];[a]palettegen=128[p];[b][p]paletteuse=dither=bayer"


def _save_image_row(name: str, *images: Pixels) -> None:
    Image.fromarray(np.hstack(images)).save(FIGURE_DIRECTORY / f"{name}.jpg", quality=92)


def _save_gif(name: str, video: Path) -> None:
    options = "-v", "error", "-y", "-i", video, "-vf", _GIF_FILTER, FIGURE_DIRECTORY / f"{name}.gif"
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), *options], check=True)


def write_image_figures(directory: Path) -> None:
    generated = [generate_image(directory, prompt=prompt, seed=SEED) for prompt in PROMPTS]
    _save_image_row("txt2img", *generated)
    source = generated[4]
    mask = Image.new("L", (256, 256))
    Image.fromarray(source).save(directory / "source.png")
    ImageDraw.Draw(mask).ellipse((50, 50, 200, 190), 255)
    mask.save(directory / "mask.png")

    def edit_source(task: str, prompt: str = PROMPTS[4], seed: int = 9, **job: Any) -> Pixels:
        return generate_image(
            directory, task=task, image=directory / "source.png", prompt=prompt, seed=seed, **job
        )

    sunset_prompt = "a red canyon at sunset"
    _save_image_row(
        "img2img",
        source,
        *(edit_source("img2img", sunset_prompt, strength=s) for s in (0.4, 0.7, 0.9)),
    )
    inpainted = (edit_source("inpaint", seed=seed, mask=directory / "mask.png") for seed in (1, 2))
    _save_image_row("inpaint", source, np.asarray(mask.convert("RGB")), *inpainted)
    _save_image_row("outpaint", edit_source("outpaint", left=256, right=256))


def _add_label(pixels: Pixels, label: str) -> Pixels:
    image = Image.fromarray(pixels)
    ImageDraw.Draw(image).text((5, 238), label, font_size=13, stroke_width=1, stroke_fill="black")
    return np.asarray(image)


def write_model_card_figures(directory: Path) -> None:
    scenes = list(
        render_held_out_views("figure", world_count=8, views_per_world=12, resolution=256)
    )
    pairs = []
    for index, time in enumerate(["sunset", "dawn", "noon", "noon", "sunset", "night"]):
        rgb, _, scene = next(s for s in scenes[12 * index :] if s[2].time == time)
        disc_phrase = ""
        if scene.disc != "hidden":
            disc_phrase = ", with the moon" if time == "night" else ", with the sun"
        generated = generate_image(
            directory, prompt=f"{scene.terrain} at {time}{disc_phrase}", seed=SEED
        )
        pairs.append(np.vstack([np.asarray(rgb_to_pil(rgb)), generated]))
    _save_image_row("mini", *pairs)

    prompt = "snowy mountains at noon"
    baseline = generate_image(directory, prompt=prompt, seed=SEED)
    effects = {
        prompt: baseline,
        "--original-size 64x64": generate_image(
            directory, prompt=prompt, seed=SEED, original_size="64x64"
        ),
        "--crop 0,128": generate_image(directory, prompt=prompt, seed=SEED, crop="0,128"),
        "... at night": generate_image(
            directory, prompt=prompt.replace("noon", "night"), seed=SEED
        ),
        "refine -m mini-refiner": refine_image(directory, baseline, prompt),
    }
    _save_image_row(
        "conditioning", *(_add_label(generated, label) for label, generated in effects.items())
    )


def write_animation_figures(directory: Path) -> None:
    measure_command(*KGEN_COMMAND, "init", directory=directory)
    measure_command(
        *KGEN_COMMAND,
        "animate",
        "scenes.yaml",
        "-m",
        "mini",
        "--fast",
        "--sheet",
        "a.png",
        directory=directory,
    )
    Image.open(directory / "a.png").save(FIGURE_DIRECTORY / "sheet.jpg", quality=80)
    _save_gif("sample", directory / "scenes.mp4")


def write_txt2vid_figure(directory: Path) -> None:
    job = "snowy mountains at noon", "-m", "mini", "-s", 1
    measure_command(
        *KGEN_COMMAND, "txt2vid", *job, "--seconds", 2, "-o", "clip.mp4", directory=directory
    )
    _save_gif("clip", directory / "clip.mp4")


if __name__ == "__main__":
    run_cases(
        __doc__,
        {
            "image": write_image_figures,
            "model_card": write_model_card_figures,
            "animation": write_animation_figures,
            "txt2vid_figure": write_txt2vid_figure,
        },
    )
