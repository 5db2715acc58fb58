"""Inpaint each selected object in its own crop, which is enlarged to the model's resolution."""

from dataclasses import replace

import torch
from PIL import Image

from kgen.core.types import Size
from kgen.generate.crop_regions import Box, get_inpaint_window
from kgen.generate.end_to_end import EndToEndPipeline
from kgen.generate.image_pipeline import ImagePipeline
from kgen.generate.inpaint import inpaint_image

# Enlarging a small face or hand gives the model enough pixels to draw it. Beyond this factor the
# crop would be too blurred, and would show too little of its surroundings.
MAX_ENLARGEMENT = 4


def inpaint_object(
    pipeline: ImagePipeline,
    image: Image.Image,
    mask: Image.Image,
    *,
    missing_mask: Image.Image,
    strength: float,
    generator: torch.Generator,
) -> Image.Image:
    """Like `inpaint_image`, but with a crop that may be smaller than the model's resolution."""
    result = image.copy()
    if not (bounds := mask.getbbox()):
        return result
    min_side = pipeline.model.model.base_resolution // MAX_ENLARGEMENT
    window = get_inpaint_window(Box(*bounds), Size(*image.size), min_side)
    controls = tuple(
        replace(control, image=control.image and control.image.crop(window))
        for control in pipeline.controls
    )
    if isinstance(pipeline, EndToEndPipeline):
        pipeline = replace(pipeline, enlarges_windows=True)
    generated_crop = inpaint_image(
        replace(pipeline, controls=controls),
        image.crop(window),
        mask.crop(window),
        missing_mask=missing_mask.crop(window),
        strength=strength,
        generator=generator,
    )
    result.paste(generated_crop, window)
    return result
