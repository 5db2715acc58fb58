"""The options that select objects, for `mask`, `inpaint` and `vid2vid`."""

from dataclasses import dataclass
from typing import Annotated

from kgen.cli.options import OptionalBool, OptionalPath, OptionalStr, OptionGroup, task_option


@dataclass(frozen=True)
class SelectionModelOptions(OptionGroup):
    detector: Annotated[
        OptionalStr,
        task_option(
            "--detector MODEL", "grounding-dino (any words), detr, a repository or a directory."
        ),
    ] = None
    segmenter: Annotated[
        OptionalStr, task_option("--segmenter MODEL", "sam2, or a larger SAM 2 repository.")
    ] = None


@dataclass(frozen=True)
class SelectOptions(SelectionModelOptions):
    select: Annotated[
        OptionalStr, task_option("--select TEXT", "Change only the objects that TEXT describes.")
    ] = None


@dataclass(frozen=True)
class VideoMaskOptions(SelectOptions):
    mask: Annotated[
        OptionalPath, task_option("--mask FILE", "An image or a video, white where to restyle.")
    ] = None
    invert_mask: Annotated[
        OptionalBool, task_option("--invert-mask", "Restyle everything else instead.")
    ] = None
