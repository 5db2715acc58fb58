"""Outpainting far past the source along one axis, such as to a panorama.

A window that does not show the source adds the prompt's subject again, such as a second sun. So
does denoising the windows together from pure noise, and CFG at high noise makes it more likely.
Instead, one pass extends the whole source by a short margin. That layout is stretched to the
canvas, and tiled diffusion adds its detail.

Margins are (left, right, top, bottom), as in `F.pad`.
"""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from kgen.core.types import Size
from kgen.generate.crop_regions import Box, get_outpaint_window_length
from kgen.generate.image_ops import (
    crop_to_size,
    fill_push_pull,
    get_tensor_size,
    pad_to_size,
    pil_to_tensor,
    tensor_to_pil,
)
from kgen.generate.image_pipeline import ImagePipeline
from kgen.generate.inpaint import (
    FEATHER_PIXELS,
    OUTLIER_COLOR_DISTANCE,
    compute_row_colors,
    extrapolate_source_colors,
    match_source_colors,
)
from kgen.generate.tile_layout import MAX_TILED_PIXELS, get_tile_overlap
from kgen.generate.tiled_diffusion import TiledPipeline, remove_color_drift
from kgen.models.catalog import ModelSpec

# CFG applies only below this timestep, where it sharpens detail but places no objects.
MAX_GUIDED_TIMESTEP = 250
# The limit on the layout pass's area, as a multiple of the model's native area.
MAX_LAYOUT_AREA_RATIO = 2


def _get_margins(source_box: Box, canvas: Size) -> list[int]:
    left, top, right, bottom = source_box
    return [left, canvas.width - right, top, canvas.height - bottom]


def _get_working_scale(source_box: Box, model: ModelSpec) -> float:
    return model.base_resolution / get_outpaint_window_length(source_box, model.base_resolution)


def is_wide_extension(source_box: Box, canvas: Size, model: ModelSpec) -> bool:
    margins, scale = _get_margins(source_box, canvas), _get_working_scale(source_box, model)
    smaller_margin, larger_margin = sorted([max(margins[:2]), max(margins[2:])])
    window_length = get_outpaint_window_length(source_box, model.base_resolution)
    return (
        smaller_margin <= window_length // 2
        and larger_margin > window_length
        and canvas.scale_by(scale).pixels <= MAX_TILED_PIXELS
    )


def get_detail_strength(model: ModelSpec, strength: float) -> float:
    """Return the second pass's strength. At a higher resolution, the same noise hides less."""
    return strength * min(max(0.5 + 0.1 * math.log2(model.base_resolution / 256), 0.5), 0.7)


def _generate_layout(
    pipeline: ImagePipeline,
    source: Tensor,
    margins: list[int],
    *,
    strength: float,
    generator: torch.Generator,
) -> Tensor:
    """Return `source` extended by `margins` in one pass."""
    model, device = pipeline.model.model, pipeline.model.model_manager.device
    known_mask = F.pad(torch.ones_like(source[:, :1]), margins)
    pixels = fill_push_pull(F.pad(source, margins), known_mask)
    size = get_tensor_size(pixels)
    scale = min(1, model.base_resolution * math.sqrt(MAX_LAYOUT_AREA_RATIO / size.pixels))
    small_pixels, small_mask = (
        F.interpolate(values, size.scale_by(scale)[::-1], mode="area").to(device)
        for values in (pixels, 1 - known_mask)
    )
    generated = pipeline.inpaint_masked(
        small_pixels, (small_mask > 0).float(), strength, generator=generator, is_complete=False
    )
    generated = F.interpolate(generated.cpu(), size[::-1], mode="bicubic")
    # The model's color drift is known on the source, and is extended from there.
    generated = generated + fill_push_pull(pixels - generated, known_mask)
    left, right, top, bottom = margins
    source_colors = extrapolate_source_colors(
        compute_row_colors(tensor_to_pil(source), source.device),
        Box(left, top, size.width - right, size.height - bottom),
        Box(0, 0, *size),
    )
    return match_source_colors(generated, 1 - known_mask, source_colors, OUTLIER_COLOR_DISTANCE)


def _get_stretch_offsets(margin: int, layout_margin: int) -> Tensor:
    """Return the offset into `layout_margin` of each pixel of `margin`, from the source outward.

    The scale is 1 beside the source, so that objects on its edge keep their shape.
    """
    offsets = torch.arange(layout_margin, dtype=torch.float64)
    positions = offsets + (margin - layout_margin) * (offsets / layout_margin) ** 2
    return torch.searchsorted(positions, torch.arange(margin), right=True) - 1


def stretch_margins(layout: Tensor, layout_margins: list[int], margins: list[int]) -> Tensor:
    offsets = list(map(_get_stretch_offsets, margins, layout_margins))
    for axis, side in ((-1, 0), (-2, 2)):
        start, end = layout_margins[side], layout.shape[axis] - layout_margins[side + 1]
        indices = (
            start - 1 - offsets[side].flip(0),
            torch.arange(start, end),
            end + offsets[side + 1],
        )
        layout = layout.index_select(axis, torch.cat(indices))
    return layout


def _get_edge_distances(source_size: Size, margins: list[int], padding: list[int]) -> Tensor:
    """Return the distance to the nearest edge that has a margin, over the source and `padding`.

    The result is 1×1×H×W, and negative outside the source.
    """
    distances = []
    for length, side in zip(source_size, (0, 2), strict=True):
        positions = torch.arange(-padding[side], length + padding[side + 1]) + 0.5
        start = 0 if margins[side] else -math.inf
        end = length if margins[side + 1] else math.inf
        distances.append(torch.minimum(positions - start, end - positions))
    return torch.minimum(distances[0], distances[1][:, None])[None, None]


def outpaint_wide_image(
    pipeline: ImagePipeline,
    image: Image.Image,
    source_box: Box,
    *,
    size: Size,
    strength: float,
    generator: torch.Generator,
) -> Image.Image:
    """Paste an RGB `image` at `source_box` on a canvas of `size`, and generate the rest."""
    pipeline = replace(pipeline, max_guided_timestep=MAX_GUIDED_TIMESTEP)
    model, output_margins = pipeline.model.model, _get_margins(source_box, size)
    source_size = source_box.size.scale_by(_get_working_scale(source_box, model))
    source = pil_to_tensor(image.resize(source_size, Image.Resampling.LANCZOS), torch.device("cpu"))
    scales = np.divide(source_size, image.size).repeat(2)
    exact_margins = (scales * output_margins).tolist()
    margins = list(map(math.ceil, exact_margins))
    layout_margins = [min(margin, model.base_resolution // 2) for margin in margins]
    layout = _generate_layout(
        pipeline, source, layout_margins, strength=strength, generator=generator
    )
    layout = stretch_margins(layout, layout_margins, margins)

    working_size = get_tensor_size(layout)
    padded_size = pipeline.get_padded_size(working_size)
    distances = pad_to_size(_get_edge_distances(source_size, margins, margins), padded_size)
    strength_map = F.avg_pool2d(
        (1 - distances / FEATHER_PIXELS).clamp(0, 2) / 2, model.family.latent_space.vae_scale_factor
    )
    pixels = TiledPipeline.from_pipeline(pipeline).denoise_differential(
        pad_to_size(layout, padded_size),
        strength_map.to(pipeline.model.model_manager.device),
        get_detail_strength(model, strength),
        generator=generator,
    )
    pixels = remove_color_drift(crop_to_size(pixels, working_size), layout, get_tile_overlap(model))

    left, right, top, bottom = np.subtract(margins, exact_margins)
    box = left, top, working_size.width - right, working_size.height - bottom
    canvas = tensor_to_pil(pixels).resize(size, Image.Resampling.LANCZOS, box)
    distances = _get_edge_distances(source_box.size, output_margins, [0] * 4)
    alpha = (distances[0, 0] * float(scales.max()) / FEATHER_PIXELS).clamp(0, 1)
    canvas.paste(image, source_box, Image.fromarray((255 * alpha).byte().numpy()))
    return canvas
