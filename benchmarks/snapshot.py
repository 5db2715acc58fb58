"""Run every task on `mini` and on each tiny model family, and print a digest of each result.

A refactoring must not change the output. Run it with each revision on PYTHONPATH, and diff:

    python benchmarks/snapshot.py MODELS_DIRECTORY > revision.jsonl

The tiny checkpoints are written on the first run. Later runs use only the command line.
"""

import contextlib
import hashlib
import json
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image
from skimage import data

from kgen.cli.main import run_command

IMAGE_MODELS = "sdxl", "kandinsky", "klein", "z_image"
VIDEO_MODELS = "distilled", "guided", "TI2V", "T2V", "I2V"
RECIPE = {
    "size": "64x64",
    "fps": 8,
    "depth": "mini",
    "scenes": [
        {"prompt": "a lake", "camera": "orbit-left", "seconds": 0.5},
        {"prompt": "red hills", "camera": "zoom-in", "seconds": 0.5},
    ],
}


def write_models(directory: Path) -> None:
    from benchmarks.checkpoints import random_flow_models, random_models, random_video_models
    from tests.flow_models import write_z_image

    random_models.write_sdxl(directory / "sdxl")
    random_models.write_kandinsky(directory / "kandinsky")
    random_flow_models.write_klein(directory / "klein")
    write_z_image(directory / "z_image")
    for name in VIDEO_MODELS:
        if name.endswith("2V"):
            random_video_models.write_wan(directory / name, variant=name)
        else:
            random_video_models.write_kandinsky6(directory / name, distilled=name == "distilled")


def write_inputs() -> None:
    photo = Image.fromarray(data.coffee()).resize((96, 64))
    photo.save("photo.png")
    Image.linear_gradient("L").resize(photo.size).save("mask.png")
    for name in ("frames", "dataset"):
        Path(name).mkdir()
        for index in range(3):
            photo.crop((4 * index, 0, 64 + 4 * index, 64)).save(f"{name}/{index}.png")
    Path("scenes.yaml").write_text(json.dumps(RECIPE))
    Path("loop.yaml").write_text(json.dumps(RECIPE | {"loop": True, "image": "photo.png"}))
    Path("rows.txt").write_text("a {calm|frozen} lake\n(red:1.3) hills\n")


def iter_commands(models_directory: Path) -> Iterator[str]:
    for model in ("mini", *(str(models_directory / name) for name in IMAGE_MODELS)):
        for task in (
            "txt2img 'a lake' --size 64x48 --count 2",
            "txt2img 'a lake' --size 64x48 --fast --guidance 3",
            "img2img photo.png dunes",
            "inpaint photo.png 'a sun' --mask mask.png",
            "outpaint photo.png hills --left 16",
            "animate scenes.yaml",
            "animate scenes.yaml --fast",
            "vid2vid frames dunes",
            "batch rows.txt --size 32x32",
        ):
            yield f"{task} -m {model} -s 1 --steps 4"
        if model == "mini" or Path(model).name != "kandinsky":
            options = "--trigger ohwx --resolution 64 --rank 2 --steps 2 --previews 0 --seed 1"
            lora = f"{Path(model).name}.safetensors"
            yield f"train dataset -m {model} {options} -o {lora}"
            yield f"txt2img ohwx -m {model} -s 1 --steps 2 --size 32x32 --lora {lora}"
    for model in ("mini", *(str(models_directory / name) for name in VIDEO_MODELS)):
        options = f"-m {model} -s 1 --steps 3 --size 32x32 --frames 5"
        if Path(model).name != "I2V":
            yield f"txt2vid 'the sea' {options}"
        if Path(model).name != "T2V":
            yield f"img2vid photo.png 'the sea' {options}"
    yield f"edit photo.png winter -m {models_directory / 'klein'} -s 1"
    yield "refine photo.png dunes -m mini-refiner -s 1 --steps 10"
    yield "img2img photo.png dunes -m mini --control depth -s 2 --steps 4"
    for flags in ("", "--preview", "--dry-run", "--exact"):
        yield f"animate loop.yaml -m mini -s 1 --steps 12 {flags}"
    yield "upscale photo.png -m lanczos"
    yield "upscale frames -m lanczos --fps 48"
    yield "compare rows.txt -m mini --size 32x32 --vary steps=1,2 -o study/"
    yield "curate dataset --only size,duplicates,blur --min-size 32"
    yield from (f"list {kind}" for kind in ("styles", "cameras", "samplers", "examples"))


def add_file_digest(row: dict[str, Any]) -> dict[str, Any]:
    """Replace the timing by a digest of the image, video or LoRA that the row names."""
    row = {key: value for key, value in row.items() if key != "seconds"}
    path = Path(row.get("path", ""))
    if path.is_file() and path.suffix in (".png", ".mp4", ".safetensors"):
        content = path.read_bytes()
        if path.suffix == ".safetensors":  # The header holds the time of training.
            content = content[8 + int.from_bytes(content[:8], "little") :]
        elif row.get("lora"):  # The metadata has the LoRA's digest, which depends on that time.
            content = Image.open(path).tobytes()
        row["sha256"] = hashlib.sha256(content).hexdigest()
    return row


def main(models_directory: Path) -> None:
    if not models_directory.exists():
        write_models(models_directory)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ |= {"KGEN_CACHE": f"{directory}/cache", "KGEN_DEVICE": "cpu"}
        write_inputs()
        for command in iter_commands(models_directory):
            with Path("stdout").open("w") as stdout, contextlib.redirect_stdout(stdout):
                exit_code = run_command([*shlex.split(command), "--json"])
            print(json.dumps({"command": command, "exit_code": exit_code}), flush=True)
            for line in Path("stdout").read_text().replace(directory, ".").splitlines():
                print(json.dumps(add_file_digest(json.loads(line))), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
