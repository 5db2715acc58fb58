"""The commands that generate video, and the command that manages the cache."""

import json
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from kgen.cli.option_groups import CommandGroup
from kgen.cli.options import (
    AnimationOptions,
    AsJson,
    CommonOptions,
    DurationOptions,
    ImageArgument,
    OptionalInt,
    OptionalPath,
    OptionGroup,
    OutputOptions,
    Prompt,
    Ray,
    Resume,
    RuntimeOptions,
    Sheet,
    SizeOptions,
    StrengthOptions,
    create_argument,
    merge_option_groups,
    task_option,
)
from kgen.cli.text import escape_control_characters, print_message

commands = CommandGroup()


@dataclass(frozen=True)
class EndImageOptions(OptionGroup):
    end_image: Annotated[
        OptionalPath, task_option("--end-image FILE", "The last frame; IMAGE again makes a loop.")
    ] = None


@commands.add
def animate(
    recipe: Annotated[Path, create_argument("RECIPE", "A YAML file; `kgen init` writes one.")],
    animation_options: AnimationOptions,
    common_options: CommonOptions,
    size_options: SizeOptions,
    strength_options: StrengthOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
    preview: Annotated[
        bool, task_option("--preview", "Follow the camera's path with no denoising.")
    ] = False,
    parallax: Annotated[
        bool, task_option("--parallax", "Move within a photograph, with no diffusion model.")
    ] = False,
    scene: Annotated[OptionalInt, task_option("--scene N", "Render only this scene.")] = None,
    ray: Ray = None,
    resume: Resume = False,
    sheet: Sheet = None,
) -> None:
    """Animate a 2.5D camera through a recipe's scenes.

    Writes .mp4, .mov, .webm, .gif, .webp, .y4m or a directory/ of PNGs. Flags override the recipe.

    \b
    kgen animate scenes.yaml -m mini --sheet sheet.png
    kgen animate scenes.yaml --size 854x480 -o - | ffmpeg -i - video.mkv
    """
    from kgen.cli.runner import prepare_run
    from kgen.recipes.merge import load_animation_job, locate_errors_in_document
    from kgen.recipes.yaml_loader import YamlDocument
    from kgen.runtime.ray_executor import create_video_executor
    from kgen.runtime.runner import run_job

    groups = animation_options, common_options, size_options, strength_options
    options, executor, display = prepare_run(output_options, runtime_options)
    document, flags = YamlDocument(recipe), merge_option_groups(groups)
    job = load_animation_job(document, flags)
    options = replace(
        options,
        stem=recipe.stem,
        preview=preview,
        parallax=parallax,
        scene=scene,
        resume=resume,
        sheet=sheet,
    )
    with display, locate_errors_in_document(document, flags), ExitStack() as stack:
        if ray:
            executor = stack.enter_context(create_video_executor(ray, executor.runtime_config))
        run_job(job, options, executor, display)


@commands.add
def txt2vid(
    prompt: Prompt,
    duration_options: DurationOptions,
    common_options: CommonOptions,
    size_options: SizeOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
    resume: Resume = False,
    sheet: Sheet = None,
) -> None:
    """Generate a video from a prompt (text-to-video).

    The default model is kandinsky6, which also generates audio. Writes the same formats as animate.

    \b
    kgen txt2vid "waves break on black rocks" --seconds 8 --aspect 9:16 -o waves.mp4
    """
    from kgen.cli.runner import run_prompt_task

    groups = output_options, runtime_options, duration_options, common_options, size_options
    run_prompt_task("txt2vid", None, prompt, *groups, resume=resume, sheet=sheet)


@commands.add
def img2vid(
    image: ImageArgument,
    prompt: Prompt,
    duration_options: DurationOptions,
    common_options: CommonOptions,
    size_options: SizeOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
    end_image_options: EndImageOptions,
    resume: Resume = False,
    sheet: Sheet = None,
) -> None:
    """Generate a video from an image (image-to-video).

    \b
    kgen img2vid harbor.jpg "the boats rock, and gulls fly past" -m wan
    kgen img2vid lake.png "a lake at sunset" --end-image lake.png -m mini -o loop.mp4
    """
    from kgen.cli.runner import run_prompt_task

    groups = output_options, runtime_options, duration_options, common_options, size_options
    run_prompt_task(
        "img2vid", image, prompt, *groups, end_image_options, resume=resume, sheet=sheet
    )


@commands.add
def cache(
    action: Annotated[Literal["info", "clear"], create_argument("info|clear", "What to do.")],
    as_json: AsJson = False,
) -> None:
    """Show or remove the scenes, prompts and scores kept for later runs.

    Downloaded models stay. KGEN_CACHE_SIZE limits the rest, and 0 keeps nothing.

    kgen cache info
    """
    from kgen.recipes.runtime import get_cache
    from kgen.runtime.cache_report import describe_cache

    if action == "clear":
        freed_bytes, modified_paths = get_cache().clear_entries()
        for path in modified_paths:
            print_message(f"kept {path}, which was modified after kgen wrote it")
        print(
            json.dumps({"bytes": freed_bytes}) if as_json else f"freed {freed_bytes / 1e6:,.1f} MB"
        )
        return
    rows = list(describe_cache())
    for row in rows:
        line = f"{row['kind']:10} {row['bytes'] / 1e6:,.1f} MB in {row['path']}"
        print(json.dumps(row) if as_json else escape_control_characters(line))
    if not as_json:
        total = sum(row["bytes"] for row in rows if "limit" in row)
        usage = f"{total / 1e6:,.1f} MB of {rows[0]['limit'] / 1e6:,.0f} MB"
        print(f"{'total':10} {usage}, excluding releases")
