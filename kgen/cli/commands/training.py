"""The `kgen train` command."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from kgen.cli.option_groups import CommandGroup
from kgen.cli.options import (
    DeviceName,
    OptionalBool,
    OptionalFloat,
    OptionalInt,
    OptionalStr,
    OptionGroup,
    OutputOptions,
    PrecisionName,
    RuntimeOptions,
    create_argument,
    output_option,
    runtime_option,
    task_option,
)

commands = CommandGroup()


@dataclass(frozen=True)
class TrainingOptions(OptionGroup):
    model: Annotated[
        OptionalStr,
        task_option("-m --model NAME", "SDXL, SD 1.5, mini, klein or Z-Image (sdxl).", "models"),
    ] = None
    vae: Annotated[OptionalStr, task_option("--vae MODEL", "Replacement VAE for the model.")] = None
    trigger: Annotated[
        OptionalStr, task_option("--trigger WORD", "Trigger word added to every caption.")
    ] = None
    steps: Annotated[
        OptionalInt, task_option("--steps N", "Total training steps (1000; mini 400).")
    ] = None
    batch_size: Annotated[
        OptionalInt, task_option("--batch-size N", "Images per step (2; mini 4).")
    ] = None
    rank: Annotated[OptionalInt, task_option("--rank N", "LoRA rank (16).")] = None
    layers: Annotated[
        OptionalStr,
        task_option("--layers NAME", "attention, transformer, or all with the convolutions."),
    ] = None
    learning_rate: Annotated[
        OptionalFloat, task_option("--learning-rate RATE", "Peak learning rate (1e-4; mini 7e-3).")
    ] = None
    resolution: Annotated[
        OptionalStr,
        task_option("--resolution SIZE[,SIZE]", "Native, or increasing stages as 512,1024."),
    ] = None
    noise_offset: Annotated[
        OptionalFloat,
        task_option("--noise-offset SCALE", "For dark or bright styles (SDXL 0.05, else 0)."),
    ] = None
    caption_dropout: Annotated[
        OptionalFloat,
        task_option("--caption-dropout RATE", "Probability of dropping a caption (0.05)."),
    ] = None
    caption_lines: Annotated[
        OptionalStr,
        task_option("--caption-lines MODE", "Multi-line captions: random, first or join."),
    ] = None
    seed: Annotated[
        OptionalInt, task_option("-s --seed N", "Seeds shuffling, noise, previews (0).")
    ] = None
    preview: Annotated[
        list[str] | None, output_option("--preview PROMPT", "Preview prompt; may be repeated.")
    ] = None
    previews: Annotated[
        OptionalInt, output_option("--previews N", "Number of LoRA snapshots with previews (4).")
    ] = None
    keep_captions: Annotated[
        OptionalBool, output_option("--keep-captions", "Put the captions in the file's metadata.")
    ] = None


@commands.add
def train(
    dataset: Annotated[Path, create_argument("DATASET", "Image directory or kohya dataset.toml.")],
    training_options: TrainingOptions,
    output: Annotated[
        OptionalStr, output_option("-o --output FILE", "The LoRA, a .safetensors file.")
    ] = None,
    resume: Annotated[bool, output_option("--resume", "Resume an interrupted run.")] = False,
    force: Annotated[bool, output_option("--force", "Replace existing files.")] = False,
    json: Annotated[bool, output_option("--json", "Print the result as JSON.")] = False,
    quiet: Annotated[bool, output_option("-q --quiet", "Show no progress.")] = False,
    dry_run: Annotated[
        bool, output_option("--dry-run", "Read the dataset and print the plan.")
    ] = False,
    device: DeviceName = None,
    precision: PrecisionName = None,
    max_memory: Annotated[
        OptionalStr, runtime_option("--max-memory BYTES", "Memory limit, as 10GB.")
    ] = None,
) -> None:
    """Train a LoRA on your own images.

    Captions are read from a.txt beside a.jpg, from metadata.jsonl, or from directory names
    such as 10_cat.

    \b
    kgen train photos/ -o look.safetensors --trigger ohwx
    kgen txt2img "ohwx, a harbor at dawn" --lora look.safetensors
    """
    from kgen.cli.runner import prepare_run
    from kgen.recipes.merge import format_flag_location
    from kgen.recipes.yaml_loader import validate_as
    from kgen.train.plan import TrainingSettings
    from kgen.train.runner import run_training

    settings = validate_as(
        TrainingSettings, training_options.get_set_values(), format_flag_location
    )
    options, executor, display = prepare_run(
        OutputOptions(output, force, json, quiet, dry_run=dry_run),
        RuntimeOptions(device=device, precision=precision, max_memory=max_memory),
    )
    with display:
        run_training(
            dataset, settings, replace(options, resume=resume), executor.runtime_config, display
        )
