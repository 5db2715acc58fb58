"""Command-line arguments and options. Related options are grouped in dataclasses."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer


def _create_completer(table_name: str) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        from kgen.cli.tables import TABLES

        return [row["name"] for row in TABLES[table_name]() if row["name"].startswith(incomplete)]

    return complete


def _create_option_factory(title: str) -> Callable[..., Any]:
    def option(usage: str, help_text: str, names: str | None = None, **kwargs: Any) -> Any:
        """Create an option from the flags and metavar in `usage`, completed from table `names`."""
        flags = [token for token in usage.split() if token.startswith("-")]
        return typer.Option(
            *flags,
            help=help_text,
            metavar=" ".join(usage.split()[len(flags) :]) or None,
            rich_help_panel=title,
            show_default=False,
            autocompletion=_create_completer(names) if names else None,
            **kwargs,
        )

    return option


image_option = _create_option_factory("Image")
model_option = _create_option_factory("Model")
prompt_option = _create_option_factory("Prompt")
control_option = _create_option_factory("Conditioning")
sampling_option = _create_option_factory("Sampling")
conditioning_option = _create_option_factory("SDXL conditioning")
output_option = _create_option_factory("Output")
runtime_option = _create_option_factory("Runtime")
task_option = _create_option_factory("Task")
limit_option = _create_option_factory("Limits")
OptionalStr = str | None
OptionalInt = int | None
OptionalFloat = float | None
OptionalPath = Path | None
OptionalBool = bool | None


def create_argument(name: str, help_text: str) -> Any:
    return typer.Argument(metavar=name, help=help_text)


Prompt = Annotated[
    str, create_argument("PROMPT", "The text prompt, or - to read it from standard input.")
]
ImageArgument = Annotated[Path, create_argument("IMAGE", "An image file, or - for standard input.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")]
DeviceName = Annotated[
    OptionalStr, runtime_option("--device NAME", "auto, cpu, mps, cuda or cuda:N.")
]
PrecisionName = Annotated[
    OptionalStr, runtime_option("--precision NAME", "auto, fp32, fp16 or bf16.")
]


class OptionGroup:
    """Options whose field names are job keys."""

    def get_set_values(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def merge_option_groups(groups: tuple[OptionGroup, ...]) -> dict[str, Any]:
    return {name: value for group in groups for name, value in group.get_set_values().items()}


@dataclass(frozen=True)
class CommonOptions(OptionGroup):
    model: Annotated[
        OptionalStr,
        model_option(
            "-m --model NAME",
            "A name from `kgen list models`, a Hub repository, a directory or a checkpoint file.",
            "models",
        ),
    ] = None
    lora: Annotated[
        list[str] | None, model_option("--lora FILE[:WEIGHT]", "A LoRA to apply; may be repeated.")
    ] = None
    embedding: Annotated[
        list[str] | None,
        model_option("--embedding FILE", "A textual inversion to use in prompts; may be repeated."),
    ] = None
    control: Annotated[
        list[str] | None,
        control_option(
            "--control KIND[:WEIGHT]",
            "Keep a composition: depth, edges, or a ControlNet; may be repeated.",
        ),
    ] = None
    control_image: Annotated[
        list[Path] | None,
        control_option(
            "--control-image FILE", "The source image, or a named ControlNet's control image."
        ),
    ] = None
    reference: Annotated[
        list[str] | None,
        control_option(
            "--reference FILE[:WEIGHT]", "Keep this image's subject or style; may be repeated."
        ),
    ] = None
    reference_mode: Annotated[
        OptionalStr, control_option("--reference-mode MODE", "subject (the default) or style.")
    ] = None
    ip_adapter: Annotated[
        OptionalStr,
        control_option("--ip-adapter NAME", "What reads --reference: plain, plus, or a file."),
    ] = None
    vae: Annotated[OptionalStr, model_option("--vae MODEL", "A VAE to replace the model's.")] = None
    style: Annotated[
        OptionalStr, prompt_option("--style NAME", "A name from `kgen list styles`.", "styles")
    ] = None
    negative: Annotated[
        OptionalStr, prompt_option("--negative --negative-prompt TEXT", "The negative prompt.")
    ] = None
    translate: Annotated[
        OptionalBool,
        prompt_option(
            "--translate/--no-translate",
            "Translate into English. By default, only non-Latin scripts are.",
        ),
    ] = None
    literal: Annotated[
        OptionalBool,
        prompt_option("--literal/--no-literal", "Read brackets, wildcards and tags as plain text."),
    ] = None
    seed: Annotated[OptionalInt, sampling_option("-s --seed N", "Random if not given, or -1.")] = (
        None
    )
    steps: Annotated[OptionalInt, sampling_option("--steps N", "Number of denoising steps.")] = None
    guidance: Annotated[
        OptionalStr,
        sampling_option(
            "--guidance --cfg --cfg-scale SCALE",
            "Classifier-free guidance (CFG) scale; 1 disables it.",
        ),
    ] = None
    sampler: Annotated[
        OptionalStr, sampling_option("--sampler NAME", "From `kgen list samplers`.", "samplers")
    ] = None
    spacing: Annotated[
        OptionalStr,
        sampling_option("--spacing NAME", "Timestep spacing: leading, or trailing if distilled."),
    ] = None
    shift: Annotated[
        OptionalFloat,
        sampling_option("--shift N", "Flow-matching timestep shift; by default the model's."),
    ] = None
    clip_skip: Annotated[
        OptionalInt,
        sampling_option("--clip-skip N", "Use CLIP's Nth layer from the end, as in A1111."),
    ] = None
    pipeline_arg: Annotated[
        list[str] | None,
        sampling_option(
            "--pipeline-arg KEY=VALUE", "An argument of a diffusers pipeline; may be repeated."
        ),
    ] = None
    fast: Annotated[
        OptionalBool,
        runtime_option("--fast/--no-fast", "Much faster, for a slightly different image."),
    ] = None
    exact: Annotated[
        OptionalBool,
        runtime_option("--exact/--no-exact", "No approximation: every step runs the whole model."),
    ] = None


@dataclass(frozen=True)
class SizeOptions(OptionGroup):
    size: Annotated[
        OptionalStr, image_option("--size WxH", "Exact output size, or 720p, 1080p or 4k.")
    ] = None
    width: Annotated[
        OptionalInt, image_option("-W --width PIXELS", "With -H, as --size; or a square.")
    ] = None
    height: Annotated[OptionalInt, image_option("-H --height PIXELS", "With -W, as --size.")] = None
    aspect: Annotated[
        OptionalStr, image_option("--aspect W:H", "Aspect ratio, at the model's resolution.")
    ] = None


@dataclass(frozen=True)
class StrengthOptions(OptionGroup):
    strength: Annotated[
        OptionalStr,
        sampling_option(
            "--strength --denoise FRACTION", "Denoising strength: 0 keeps the image, 1 replaces it."
        ),
    ] = None


@dataclass(frozen=True)
class ImageOptions(OptionGroup):
    count: Annotated[
        OptionalInt, image_option("-n --count N", "Number of images, with consecutive seeds.")
    ] = None
    refiner: Annotated[
        OptionalStr,
        sampling_option("--refiner MODEL", "Model for the last steps, such as sdxl-refiner."),
    ] = None
    refiner_from: Annotated[
        OptionalFloat,
        sampling_option(
            "--refiner-from FRACTION", "Fraction of the steps before the refiner (0.8)."
        ),
    ] = None
    original_size: Annotated[
        OptionalStr,
        conditioning_option(
            "--original-size WxH", "Source size to condition on; smaller is blurrier."
        ),
    ] = None
    crop: Annotated[
        OptionalStr, conditioning_option("--crop X,Y", "Top-left crop coordinates to condition on.")
    ] = None
    target_size: Annotated[
        OptionalStr, conditioning_option("--target-size WxH", "Target size to condition on.")
    ] = None
    aesthetic_score: Annotated[
        OptionalFloat,
        conditioning_option("--aesthetic-score SCORE", "The refiner's target aesthetic score (6)."),
    ] = None


@dataclass(frozen=True)
class ScaleOptions(OptionGroup):
    scale: Annotated[
        OptionalFloat, task_option("--scale FACTOR", "Upscale the input by this factor.")
    ] = None


@dataclass(frozen=True)
class MaskOptions(OptionGroup):
    mask: Annotated[
        OptionalPath,
        task_option("--mask FILE", "White where to inpaint; by default, transparent pixels."),
    ] = None
    invert_mask: Annotated[
        OptionalBool, task_option("--invert-mask", "Inpaint the unmasked area instead.")
    ] = None


@dataclass(frozen=True)
class OutpaintOptions(OptionGroup):
    left: Annotated[OptionalInt, task_option("--left PIXELS", "Pixels to add on the left.")] = None
    right: Annotated[OptionalInt, task_option("--right PIXELS", "Pixels to add on the right.")] = (
        None
    )
    up: Annotated[OptionalInt, task_option("--up PIXELS", "Pixels to add at the top.")] = None
    down: Annotated[OptionalInt, task_option("--down PIXELS", "Pixels to add at the bottom.")] = (
        None
    )
    size: Annotated[OptionalStr, task_option("--size WxH", "Extend evenly to this size.")] = None
    aspect: Annotated[
        OptionalStr, task_option("--aspect W:H", "Extend evenly to this aspect ratio.")
    ] = None
    zoom_out: Annotated[
        OptionalFloat, task_option("--zoom-out FACTOR", "Extend all sides by this factor.")
    ] = None


Fps = Annotated[OptionalStr, task_option("--fps N", "Frames per second, such as 24 or 30000/1001.")]
Codec = Annotated[OptionalStr, task_option("--codec prores", "ProRes 422 HQ, in a .mov.")]
Resume = Annotated[bool, task_option("--resume", "Resume an interrupted render.")]
Ray = Annotated[
    OptionalStr, runtime_option("--ray ADDRESS", "A Ray cluster, or local for every GPU.")
]
Sheet = Annotated[OptionalPath, task_option("--sheet FILE", "Also write a contact sheet.")]


@dataclass(frozen=True)
class DurationOptions(OptionGroup):
    seconds: Annotated[
        OptionalFloat, task_option("--seconds N", "Duration; by default, the model's.")
    ] = None
    frames: Annotated[OptionalInt, task_option("--frames N", "Number of frames.")] = None
    fps: Fps = None
    codec: Codec = None


@dataclass(frozen=True)
class AnimationOptions(OptionGroup):
    image: Annotated[OptionalPath, task_option("--image FILE", "The first frame.")] = None
    audio: Annotated[OptionalPath, task_option("--audio FILE", "The audio track.")] = None
    depth: Annotated[
        OptionalStr, task_option("--depth NAME", "A depth model, flat, or a grayscale image.")
    ] = None
    fps: Fps = None
    cadence: Annotated[
        OptionalInt, task_option("--cadence N", "Denoise every Nth frame; warp the rest.")
    ] = None
    codec: Codec = None


@dataclass(frozen=True)
class OutputOptions:
    output: Annotated[
        OptionalStr,
        output_option(
            "-o --output PATH",
            "A file, a directory/, a template such as {seed}.png, or - for standard output.",
        ),
    ] = None
    force: Annotated[bool, output_option("--force", "Replace existing files.")] = False
    json: Annotated[bool, output_option("--json", "Print a JSON object for each result.")] = False
    quiet: Annotated[bool, output_option("-q --quiet", "Show no progress.")] = False
    no_metadata: Annotated[bool, output_option("--no-metadata", "Omit the job's metadata.")] = False
    dry_run: Annotated[bool, output_option("--dry-run", "Check the job and print the plan.")] = (
        False
    )
    safe: Annotated[
        bool,
        output_option("--safe", "Reject sexual and gory prompts, and sexual images."),
    ] = False


@dataclass(frozen=True)
class RuntimeOptions(OptionGroup):
    device: DeviceName = None
    precision: PrecisionName = None
    max_memory: Annotated[
        OptionalStr, runtime_option("--max-memory BYTES", "VRAM or RAM limit, such as 10GB.")
    ] = None
    quantize: Annotated[
        OptionalStr,
        runtime_option("--quantize TYPE", "none, int8 or fp8, which halve the denoiser's memory."),
    ] = None
    offload: Annotated[
        OptionalStr,
        runtime_option("--offload WHERE", "auto, none, host or disk: where weights wait."),
    ] = None
    compile: Annotated[
        OptionalBool,
        runtime_option("--compile", "Compile the denoiser first; for long videos and batches."),
    ] = None
    cuda_graphs: Annotated[
        OptionalBool,
        runtime_option("--cuda-graphs/--no-cuda-graphs", "Replay repeated GPU work (on)."),
    ] = None
    batch_size: Annotated[
        OptionalInt,
        runtime_option(
            "--batch-size N", "Images that txt2img denoises at once (1).", min=1, max=256
        ),
    ] = None
    profile: Annotated[
        OptionalBool, runtime_option("--profile", "Report the time of each stage of each result.")
    ] = None
    keep_warm: Annotated[
        OptionalStr,
        runtime_option(
            "--keep-warm TIME",
            "Keep models loaded for later commands, such as 10m; 0 uses no worker.",
        ),
    ] = None
