"""Compare kgen with stock diffusers on tiny random checkpoints of pipelines that are not native."""

import json
import shlex
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from skimage import data

from benchmarks.cases import run_cases
from benchmarks.checkpoints.random_stock_models import write_stock_model
from kgen.cli.main import run_command
from kgen.core.environment import configure_libraries
from kgen.generate.image_ops import (
    fill_push_pull,
    grayscale_to_tensor,
    pil_to_tensor,
    tensor_to_pil,
)

PROMPT, NEGATIVE = "snowy mountains at dawn", "blurry fog"
WIDTH, HEIGHT, FRAME_COUNT, OUTPAINT_PIXELS = 64, 32, 9, 16
SHORT_PROMPT = {"max_sequence_length": 32}
UNBINNED = {"use_resolution_binning": False}


class ParityCase(NamedTuple):
    checkpoint: str
    task: str
    reference: str  # The class that stock diffusers runs.
    # The stock call's arguments that mean a CFG scale of 3. Empty if it has no CFG.
    guidance: dict[str, float]
    arguments: dict[str, Any] = SHORT_PROMPT  # Given to kgen as `--pipeline-arg`.

    def __str__(self) -> str:
        return f"{self.checkpoint}-{self.task}"


_CFG, _TRUE_CFG = {"guidance_scale": 3.0}, {"true_cfg_scale": 3.0}
_LTX2_ARGUMENTS = SHORT_PROMPT | {"spatio_temporal_guidance_blocks": [0]}
CASES = [
    ParityCase("Flux", "txt2img", "Flux", _TRUE_CFG),
    ParityCase("Flux", "img2img", "FluxImg2Img", _TRUE_CFG),
    ParityCase("Flux", "inpaint", "FluxInpaint", _TRUE_CFG),
    ParityCase(
        "FluxKontext", "edit", "FluxKontext", _TRUE_CFG,
        SHORT_PROMPT | {"max_area": WIDTH * HEIGHT, "_auto_resize": False},
    ),
    ParityCase("QwenImage", "txt2img", "QwenImage", _TRUE_CFG, {}),
    ParityCase("Krea2", "txt2img", "Krea2", {"guidance_scale": 2.0}, {"max_sequence_length": 192}),
    ParityCase("Chroma", "inpaint", "ChromaInpaint", _CFG),
    ParityCase("StableDiffusion3", "txt2img", "StableDiffusion3", _CFG),
    ParityCase("StableDiffusion3", "img2img", "StableDiffusion3Img2Img", _CFG),
    ParityCase("StableDiffusion3", "outpaint", "StableDiffusion3Inpaint", _CFG),
    ParityCase("PixArtSigma", "txt2img", "PixArtSigma", _CFG, SHORT_PROMPT | UNBINNED),
    ParityCase("HunyuanImage", "txt2img", "HunyuanImage", _CFG, {}),
    ParityCase("FluxFill", "inpaint", "FluxFill", {}),
    ParityCase(
        "StableDiffusionInstructPix2Pix", "edit", "StableDiffusionInstructPix2Pix", _CFG, {}
    ),
    ParityCase("CogVideoX", "txt2vid", "CogVideoX", _CFG),
    ParityCase("LTX", "txt2vid", "LTX", _CFG),
    ParityCase("LTX", "img2vid", "LTXImageToVideo", _CFG),
    ParityCase("LTX2", "txt2vid", "LTX2", _CFG, _LTX2_ARGUMENTS),
]  # fmt: skip
# The tests leave these out, to save time.
EXTRA_CASES = [
    ParityCase("Flux", "outpaint", "FluxInpaint", _TRUE_CFG),
    ParityCase("QwenImage", "img2img", "QwenImageImg2Img", _TRUE_CFG, {}),
    ParityCase("QwenImage", "inpaint", "QwenImageInpaint", _TRUE_CFG, {}),
    ParityCase("LTX2", "img2vid", "LTX2ImageToVideo", _CFG, _LTX2_ARGUMENTS),
    ParityCase("QwenImageEditPlus", "edit", "QwenImageEditPlus", _TRUE_CFG, {}),
]


def create_source_image() -> Image.Image:
    return Image.fromarray(data.coffee()).resize((WIDTH, HEIGHT))


def create_mask(task: str) -> Image.Image:
    """Return a mask that is white where `task` generates."""
    mask = Image.new("L", (WIDTH, HEIGHT), 0 if task in ("inpaint", "outpaint") else 255)
    mask.paste(
        255, (WIDTH - OUTPAINT_PIXELS, 0, WIDTH, HEIGHT) if task == "outpaint" else (8, 8, 40, 24)
    )
    return mask


def run_kgen(case: ParityCase, directory: Path) -> np.ndarray:
    """Run the command in the working directory, and return its T×H×W×3 result."""
    width = WIDTH - OUTPAINT_PIXELS * (case.task == "outpaint")
    create_source_image().crop((0, 0, width, HEIGHT)).save("input.png")
    create_mask(case.task).save("mask.png")
    size, video = f"--size {WIDTH}x{HEIGHT}", f"--frames {FRAME_COUNT} -o out/"
    flags = {
        "txt2img": f"{size} -o out/image.png",
        "inpaint": "--mask mask.png -o out/image.png",
        "outpaint": f"--right {OUTPAINT_PIXELS} -o out/image.png",
        "txt2vid": f"{size} {video}",
        "img2vid": f"{size} {video}",
    }.get(case.task, "-o out/image.png")
    command = [case.task, *([] if case.task.startswith("txt") else ["input.png"]), PROMPT]
    command += ["-m", str(directory), *shlex.split(f"{flags} -s 3 --steps 3 --device cpu -q")]
    if case.guidance:
        command += ["--guidance", "3", "--negative", NEGATIVE]
    for key, value in case.arguments.items():
        command += ["--pipeline-arg", f"{key}={json.dumps(value)}"]
    with redirect_stdout(StringIO()):
        if exit_code := run_command(command):
            raise RuntimeError(f"kgen exited with code {exit_code}")
    return np.stack([Image.open(path) for path in sorted(Path("out").glob("*.png"))])


@cache
def load_stock_pipeline(name: str, directory: Path) -> Any:
    pipeline_class = getattr(diffusers, f"{name}Pipeline")
    model_index = json.loads((directory / "model_index.json").read_bytes())
    absent_components = {key: None for key, value in model_index.items() if value == [None, None]}
    options = {"dtype": torch.float32} | absent_components
    for key, value in model_index.items():  # Only kgen finds fp16 files without being told.
        if any((directory / key).glob("*.fp16.*")):
            module_class = getattr(transformers, value[1])
            options[key] = module_class.from_pretrained(
                directory / key, variant="fp16", dtype=torch.float32
            )
    pipeline = pipeline_class.from_pretrained(directory, **options)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def run_stock(case: ParityCase, directory: Path, **overrides: Any) -> Any:
    """Return the stock pipeline's output for the settings of `run_kgen`."""
    pipeline = load_stock_pipeline(case.reference, directory)
    image, mask = create_source_image(), create_mask(case.task)
    arguments: dict[str, Any] = {"prompt": PROMPT, "num_inference_steps": 3, "output_type": "pil"}
    if case.task == "outpaint":  # kgen first extends the image's colors over the new area.
        known_mask = 1 - grayscale_to_tensor(mask, torch.device("cpu"))
        image = tensor_to_pil(fill_push_pull(pil_to_tensor(image, known_mask.device), known_mask))
        arguments["strength"] = 1
    if not case.task.startswith("txt"):
        arguments["image"] = image
    if case.task.endswith("paint"):
        arguments["mask_image"] = mask
    if case.task.endswith("vid"):
        arguments["num_frames"] = FRAME_COUNT
    if "unet" not in pipeline.components:
        arguments |= {"width": WIDTH, "height": HEIGHT}
    if case.guidance:
        arguments |= case.guidance | {"negative_prompt": NEGATIVE}
    arguments |= case.arguments | overrides
    if "guider" in pipeline.components:
        pipeline.guider = pipeline.guider.new(guidance_scale=arguments.pop("guidance_scale"))
    return pipeline(**arguments, generator=torch.Generator().manual_seed(3))


def measure_differences(case: ParityCase, directory: Path) -> Iterator[int]:
    """Yield the largest difference in levels from the stock result.

    With CFG, then yield those for a wrong guidance scale and for a wrong negative prompt.
    """
    result, mask = run_kgen(case, directory).astype(int), np.asarray(create_mask(case.task)) > 0
    wrong_guidance = {key: scale + 1 for key, scale in case.guidance.items()}
    variants: list[dict[str, Any]] = [{}, wrong_guidance, {"negative_prompt": ""}]
    for overrides in variants if case.guidance else variants[:1]:
        output = run_stock(case, directory, **overrides)[0][0]
        expected = np.stack(output if case.task.endswith("vid") else [output])
        assert result.shape == expected.shape
        yield int(np.abs(result - expected)[:, mask].max())


def compare_pipelines(directory: Path) -> None:
    configure_libraries()
    get_checkpoint: Callable[[str], Path] = cache(
        lambda name: write_stock_model(directory / name, name)
    )
    print("largest difference in levels: same settings, wrong guidance, wrong negative prompt")
    for case in (*CASES, *EXTRA_CASES):
        (directory / str(case)).mkdir()
        with chdir(directory / str(case)):
            print(f"{case!s:40}", *measure_differences(case, get_checkpoint(case.checkpoint)))


if __name__ == "__main__":
    run_cases(__doc__, {"parity": compare_pipelines})
