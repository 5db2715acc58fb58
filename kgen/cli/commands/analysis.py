"""Commands that derive a mask or a depth map from an image or a video."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from kgen.cli.option_groups import CommandGroup
from kgen.cli.options import (
    Codec,
    Fps,
    OptionalBool,
    OptionalStr,
    OptionGroup,
    OutputOptions,
    Resume,
    RuntimeOptions,
    Sheet,
    create_argument,
    merge_option_groups,
    task_option,
)
from kgen.cli.selection_options import SelectionModelOptions

commands = CommandGroup()

InputArgument = Annotated[
    Path, create_argument("FILE", "An image, a video, a directory of frames, or -.")
]


@dataclass(frozen=True)
class ObjectOptions(OptionGroup):
    box: Annotated[
        list[str] | None,
        task_option("--box X,Y,W,H", "Select the object in this box; may be repeated."),
    ] = None
    point: Annotated[
        list[str] | None,
        task_option("--point X,Y", "Select the object at this pixel; may be repeated."),
    ] = None
    cutout: Annotated[
        OptionalBool, task_option("--cutout", "Write the objects on a transparent background.")
    ] = None
    invert_mask: Annotated[
        OptionalBool, task_option("--invert-mask", "Select everything else instead.")
    ] = None


@dataclass(frozen=True)
class DepthOptions(OptionGroup):
    model: Annotated[
        OptionalStr,
        task_option("-m --model NAME", "midas, depth-anything, mini, a repository or a directory."),
    ] = None


@dataclass(frozen=True)
class FrameOptions(OptionGroup):
    fps: Fps = None
    codec: Codec = None


def run_file_task(
    file: Path,
    values: dict[str, Any],
    flags: dict[str, Any],
    *,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
    resume: bool,
    sheet: Path | None,
) -> None:
    """Run a task whose input is an image or a video. `values` holds its TEXT argument."""
    from kgen.cli.runner import prepare_run
    from kgen.errors import InputError
    from kgen.media.video_source import is_video
    from kgen.runtime.runner import run_job
    from kgen.tasks.registry import parse_job

    options, executor, display = prepare_run(output_options, runtime_options)
    flags = flags | {"video" if is_video(file) else "image": file}
    if "image" in flags and (resume or sheet):
        raise InputError(f"--resume and --sheet are for videos, and {file} is an image")
    job = parse_job(values, Path(), flags, lambda location: "TEXT" if location else "FILE")
    with display:
        run_job(job, replace(options, resume=resume, sheet=sheet), executor, display)


@commands.add
def mask(
    file: InputArgument,
    object_options: ObjectOptions,
    model_options: SelectionModelOptions,
    frame_options: FrameOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
    text: Annotated[
        OptionalStr, create_argument("[TEXT]", "The objects to select, separated by commas.")
    ] = None,
    resume: Resume = False,
    sheet: Sheet = None,
) -> None:
    """Select objects in an image, or track them through a video.

    \b
    kgen mask street.jpg "the car" -o car.png
    kgen mask walk.mp4 --point 640,360 --cutout -o walker.webm
    """
    run_file_task(
        file,
        {} if text is None else {"select": text},
        merge_option_groups((object_options, model_options, frame_options)) | {"task": "mask"},
        output_options=output_options,
        runtime_options=runtime_options,
        resume=resume,
        sheet=sheet,
    )


@commands.add
def depth(
    file: InputArgument,
    depth_options: DepthOptions,
    frame_options: FrameOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
    resume: Resume = False,
    sheet: Sheet = None,
) -> None:
    """Estimate the depth of an image or a video; white is near.

    \b
    kgen depth room.jpg -m depth-anything -o room-depth.png
    kgen txt2img "a library" --control depth --control-image room-depth.png
    """
    run_file_task(
        file,
        {},
        merge_option_groups((depth_options, frame_options)) | {"task": "depth"},
        output_options=output_options,
        runtime_options=runtime_options,
        resume=resume,
        sheet=sheet,
    )
