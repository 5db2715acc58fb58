"""Arguments and options that only txt2img, img2img and refine have."""

from dataclasses import dataclass
from typing import Annotated

from kgen.cli.options import OptionalFloat, OptionalStr, OptionGroup, create_argument, task_option

OptionalPrompt = Annotated[
    OptionalStr,
    create_argument(
        "[PROMPT]", "The text prompt, or - for standard input; by default the one IMAGE records."
    ),
]


@dataclass(frozen=True)
class Txt2ImgOptions(OptionGroup):
    hires: Annotated[
        OptionalFloat,
        task_option("--hires FACTOR", "Upscale the seed's image by this factor, and add detail."),
    ] = None
    hires_strength: Annotated[
        OptionalStr,
        task_option("--hires-strength FRACTION", "Denoising strength of --hires (0.3)."),
    ] = None
    seamless: Annotated[
        OptionalStr, task_option("--seamless x|y|xy", "Make the image wrap around on these axes.")
    ] = None
