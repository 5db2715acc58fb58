"""Commands that process an input video."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from kgen.cli.commands.analysis import run_file_task
from kgen.cli.option_groups import CommandGroup
from kgen.cli.options import (
    Codec,
    CommonOptions,
    Fps,
    OptionalFloat,
    OptionalInt,
    OptionalStr,
    OptionGroup,
    OutputOptions,
    Prompt,
    Resume,
    RuntimeOptions,
    Sheet,
    SizeOptions,
    StrengthOptions,
    create_argument,
    runtime_option,
    task_option,
)
from kgen.cli.selection_options import VideoMaskOptions

commands = CommandGroup()


@dataclass(frozen=True)
class Vid2VidOptions(OptionGroup):
    video: Annotated[
        Path, create_argument("VIDEO", "A video file, a directory of frames, or - for a pipe.")
    ]
    scale: Annotated[
        OptionalFloat, task_option("--scale FACTOR", "Resize the input by this factor.")
    ] = None
    fps: Fps = None
    codec: Codec = None


@dataclass(frozen=True)
class UpscaleOptions(OptionGroup):
    model: Annotated[
        OptionalStr,
        task_option("-m --model NAME", "real-esrgan, real-esrgan-small, lanczos, or a file."),
    ] = None
    scale: Annotated[
        OptionalFloat, task_option("--scale FACTOR", "2 by default, or 1 with --fps.")
    ] = None
    size: Annotated[OptionalStr, task_option("--size WxH", "Exact output size.")] = None
    fps: Fps = None
    codec: Codec = None
    source_fps: Annotated[
        OptionalStr,
        task_option("--source-fps N", "Frame rate of a directory or stream of images (24)."),
    ] = None
    tile: Annotated[
        OptionalInt, runtime_option("--tile PIXELS", "Tile size; by default, what fits in memory.")
    ] = None


@commands.add
def vid2vid(
    vid2vid_options: Vid2VidOptions,
    prompt: Prompt,
    mask_options: VideoMaskOptions,
    common_options: CommonOptions,
    size_options: SizeOptions,
    strength_options: StrengthOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
    resume: Resume = False,
    sheet: Sheet = None,
) -> None:
    """Restyle a video, preserving its motion and audio.

    Writes the same formats as animate.

    \b
    kgen vid2vid walk.mov "an oil painting" --size 1280x720 -o walk-painted.mp4
    ffmpeg -i a.mkv -f yuv4mpegpipe - | kgen vid2vid - "in snow" -o - | ffmpeg -i - b.mkv
    """
    from kgen.cli.runner import run_prompt_task

    groups = vid2vid_options, mask_options, common_options, size_options, strength_options
    run_prompt_task(
        "vid2vid",
        None,
        prompt,
        output_options,
        runtime_options,
        *groups,
        resume=resume,
        sheet=sheet,
    )


@commands.add
def upscale(
    file: Annotated[
        Path, create_argument("FILE", "An image, a video, a directory of frames, or -.")
    ],
    upscale_options: UpscaleOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
    resume: Resume = False,
    sheet: Sheet = None,
) -> None:
    """Upscale an image or a video, or interpolate video frames.

    \b
    kgen upscale fox.png --scale 4 -o fox-large.png
    kgen upscale draft.mp4 --size 1920x1080 --fps 60 -o video.mp4
    """
    run_file_task(
        file,
        {},
        upscale_options.get_set_values() | {"task": "upscale"},
        output_options=output_options,
        runtime_options=runtime_options,
        resume=resume,
        sheet=sheet,
    )
