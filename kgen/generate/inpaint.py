"""Inpainting and outpainting of images of any size, one window at a time.

Masks are Pillow "L" images: white is regenerated, and gray is blended.
"""

import math

import torch
import torch.nn.functional as F
from PIL import Image, ImageChops
from torch import Tensor

from kgen.core.types import Size
from kgen.generate.crop_regions import Box, get_inpaint_window, iter_outpaint_windows
from kgen.generate.end_to_end import EndToEndPipeline
from kgen.generate.image_ops import (
    dilate_mask,
    fill_push_pull,
    get_tensor_size,
    grayscale_to_tensor,
    pil_to_tensor,
    tensor_to_pil,
)
from kgen.generate.image_pipeline import ImagePipeline
from kgen.generate.tile_layout import needs_tiles
from kgen.models.catalog import ModelSpec

BLOCK_PIXELS = 8  # Side length of the blocks in which masks and color drift are computed.
FEATHER_PIXELS = 16  # Feather width outside the mask, at the model's resolution.
SEAM_STRENGTH = 0.6  # Strength at the mask's edge, as a fraction of the job's strength.
# Resolution of the grid on which a window's colors are compared with the source's.
COLOR_GRID_SIZE = 32
# A larger color difference from the source is more likely new content than drift.
OUTLIER_COLOR_DISTANCE = 0.4
# Models generate border artifacts in this fraction of a window, so the next window regenerates it.
WINDOW_BORDER_FRACTION = 1 / 12
# At this strength and above, the masked content is erased before denoising.
ERASE_STRENGTH_THRESHOLD = 0.95


def _runs_whole_image(size: Size, model: ModelSpec) -> bool:
    """A family with its own sampling loop gets the whole image, as its authors run it."""
    return model.family.is_end_to_end and not needs_tiles(size, model)


def list_outpaint_windows(source_box: Box, size: Size, model: ModelSpec) -> list[Box]:
    if _runs_whole_image(size, model):
        return [Box(0, 0, *size)]
    return list(iter_outpaint_windows(source_box, size, model.base_resolution))


def get_working_size(window: Size, pipeline: ImagePipeline) -> Size:
    """Scale `window` to the model's native area, rounding each side to the model's multiple."""
    model = pipeline.model.model
    keeps_size = isinstance(pipeline, EndToEndPipeline) and not pipeline.enlarges_windows
    if keeps_size and not needs_tiles(window, model):
        return window
    scale = model.base_resolution / math.sqrt(window.pixels) / model.size_multiple
    return Size(*(max(1, round(length * scale)) * model.size_multiple for length in window))


def _resize_mask(mask: Image.Image, size: Size, device: torch.device) -> Tensor:
    """Resize `mask` to a binary tensor that is 1 wherever any source pixel is nonzero."""
    binary_mask = mask.point(lambda level: 255 * (level > 0)).convert("F")
    return (
        grayscale_to_tensor(binary_mask.resize(size, Image.Resampling.BILINEAR), device) > 0
    ).float()


def _feather_mask(inpaint_mask: Tensor) -> Tensor:
    """Return 1 inside the mask, falling smoothly to 0 within `FEATHER_PIXELS` of it."""
    radius = FEATHER_PIXELS // 2
    ramp = F.avg_pool2d(
        dilate_mask(inpaint_mask, radius), 2 * radius + 1, 1, radius, count_include_pad=False
    )
    return ramp * ramp * (3 - 2 * ramp)


def _correct_color_drift(generated: Tensor, pixels: Tensor, block_mask: Tensor) -> Tensor:
    """Measure the model's color drift in a ring around the mask, and extend the correction inward.

    The correction has a low resolution. A fine one would restore the original pixels up to the
    mask, which leaves a hard edge.
    """
    ring = dilate_mask(block_mask, BLOCK_PIXELS) - block_mask
    drift = F.avg_pool2d(torch.cat([(pixels - generated) * ring, ring], 1), BLOCK_PIXELS)
    drift = F.avg_pool2d(drift, 3, 1, 1, count_include_pad=False)
    drift = fill_push_pull(drift[:, :3] / drift[:, 3:].clamp(min=1e-6), (drift[:, 3:] > 0).float())
    return generated + F.interpolate(drift, scale_factor=BLOCK_PIXELS, mode="bilinear")


def compute_row_colors(image: Image.Image, device: torch.device) -> Tensor:
    """Average each half of each row, so that sky extends as sky and ground as ground."""
    return pil_to_tensor(image.resize((2, COLOR_GRID_SIZE), Image.Resampling.BOX), device)


def extrapolate_source_colors(row_colors: Tensor, source_box: Box, window: Box) -> Tensor:
    """Return the source's row colors, extended outward from `source_box`, on the window's grid."""
    steps = (torch.arange(COLOR_GRID_SIZE, device=row_colors.device) + 0.5) / COLOR_GRID_SIZE
    x, y = (
        2 * (window[axis] + steps * window.size[axis] - source_box[axis]) / source_box.size[axis]
        - 1
        for axis in (0, 1)
    )
    grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
    return F.grid_sample(row_colors, grid[None], padding_mode="border", align_corners=False)


def _blur_grid(grid: Tensor, radius: int) -> Tensor:
    for _ in range(2):
        grid = F.avg_pool2d(grid, 2 * radius + 1, 1, radius, count_include_pad=False)
    return grid


def _estimate_color_cast(difference: Tensor, weight: Tensor, radius: int) -> Tensor:
    """Return the low-frequency part of `difference`, down-weighting large values as new content."""
    weight = weight / (1 + difference.square().sum(1, keepdim=True) / OUTLIER_COLOR_DISTANCE**2)
    return _blur_grid(difference * weight, radius) / _blur_grid(weight, radius).clamp(min=1e-6)


def _extend_known_values(grid: Tensor, known: Tensor) -> Tensor:
    """Extend the nearest known values outward, without the averaging of `fill_push_pull`."""
    for _ in range(COLOR_GRID_SIZE):
        sums = F.avg_pool2d(torch.cat([grid * known, known], 1), 3, 1, 1)
        reached_mask = (sums[:, 3:] > 0).float()
        grid = torch.lerp(grid, sums[:, :3] / sums[:, 3:].clamp(min=1e-6), reached_mask - known)
        known = reached_mask
    return grid


def _suppress_large_changes(change: Tensor, threshold: float) -> Tensor:
    """Return `change` with a Gaussian falloff to zero where its norm exceeds `threshold`."""
    return change * torch.exp(-change.square().sum(1, keepdim=True) / threshold**2)


def match_source_colors(
    generated: Tensor, inpaint_mask: Tensor, source_colors: Tensor, threshold: float
) -> Tensor:
    """Remove the color cast that accumulates over windows, and the band at the mask's edge."""
    color_grid, mask_coverage = (
        F.adaptive_avg_pool2d(tensor, COLOR_GRID_SIZE) for tensor in (generated, inpaint_mask)
    )
    interior_weight = (2 * _blur_grid(mask_coverage, 5) - 1).clamp(min=0)
    target_grid = color_grid - interior_weight * _suppress_large_changes(
        _estimate_color_cast(color_grid - source_colors, mask_coverage, 4), threshold
    )
    edge_difference = target_grid - _extend_known_values(target_grid, (mask_coverage == 0).float())
    target_grid = target_grid - (1 - interior_weight) * _suppress_large_changes(
        edge_difference, OUTLIER_COLOR_DISTANCE
    )
    return generated + inpaint_mask * F.interpolate(
        target_grid - color_grid, inpaint_mask.shape[2:], mode="bilinear"
    )


def _composite_window(
    generated_pixels: Tensor, image: Image.Image, mask: Image.Image
) -> Image.Image:
    device, size = generated_pixels.device, get_tensor_size(generated_pixels)
    # Gray mask values blend as given. Solid regions get a feather outside them.
    solid_mask = _resize_mask(mask.point(lambda level: 255 * (level > 240)), size, device)
    feather = tensor_to_pil(_feather_mask(solid_mask).expand(-1, 3, -1, -1) * 2 - 1).getchannel(0)
    alpha = ImageChops.lighter(feather.resize(image.size, Image.Resampling.BILINEAR), mask)
    return Image.composite(
        tensor_to_pil(generated_pixels).resize(image.size, Image.Resampling.LANCZOS), image, alpha
    )


def _inpaint_window(
    pipeline: ImagePipeline,
    window: Box,
    image: Image.Image,
    mask: Image.Image,
    missing_mask: Image.Image,
    strength: float,
    generator: torch.Generator,
    source_colors: Tensor | None = None,
) -> Image.Image:
    """Inpaint one window. `source_colors` is the color target for regions far from the source."""
    device, size = (
        pipeline.model.model_manager.device,
        get_working_size(Size(*image.size), pipeline),
    )
    pipeline, inpaint_mask = (
        pipeline.with_control_images(size, window),
        _resize_mask(mask, size, device),
    )
    is_end_to_end = isinstance(pipeline, EndToEndPipeline)
    erases_mask = strength >= ERASE_STRENGTH_THRESHOLD and not is_end_to_end
    erased_mask = mask if erases_mask else missing_mask
    known_mask = image.copy()
    # The alpha channel keeps erased colors out of the resampling.
    known_mask.putalpha(erased_mask.point(lambda level: 255 * (level == 0)))
    pixels = pil_to_tensor(known_mask.resize(size, Image.Resampling.LANCZOS), device)
    pixels = fill_push_pull(pixels, 1 - _resize_mask(erased_mask, size, device))
    if is_end_to_end:  # The seam pass needs kgen's sampling loop.
        return _composite_window(
            pipeline.inpaint_masked(pixels, inpaint_mask, strength, generator), image, mask
        )
    # Align the mask to blocks and dilate it, so that the feather has generated pixels to blend
    # with.
    block_mask = F.interpolate(
        F.max_pool2d(dilate_mask(inpaint_mask, 3), BLOCK_PIXELS), scale_factor=BLOCK_PIXELS
    )
    generated_pixels = pipeline.inpaint_masked(
        pixels, block_mask, strength, generator=generator, is_complete=not erased_mask.getbbox()
    )
    generated_pixels = _correct_color_drift(generated_pixels, pixels, block_mask)

    # The generated region rarely matches its surroundings exactly, so the seam is denoised again.
    mask_coverage = F.avg_pool2d(
        F.avg_pool2d(dilate_mask(inpaint_mask, BLOCK_PIXELS), BLOCK_PIXELS),
        7,
        1,
        3,
        count_include_pad=False,
    )
    seam_strength = (4 * mask_coverage * (1 - mask_coverage)).clamp(0, 1).sqrt()
    # Also denoise regions that color matching would discolor, such as rock where the source has
    # sky.
    if source_colors is not None:
        color_matched = match_source_colors(
            generated_pixels,
            dilate_mask(block_mask, FEATHER_PIXELS),
            source_colors,
            threshold=math.inf,
        )
        correction_magnitude = (
            F.avg_pool2d((color_matched - generated_pixels).norm(dim=1, keepdim=True), BLOCK_PIXELS)
            / OUTLIER_COLOR_DISTANCE
        )
        generated_pixels, seam_strength = (
            color_matched,
            seam_strength.maximum(correction_magnitude.clamp(max=1)),
        )
    composite = torch.lerp(pixels, generated_pixels, _feather_mask(inpaint_mask))
    generated_pixels = pipeline.denoise_differential(
        composite, seam_strength, SEAM_STRENGTH * strength, generator=generator
    )
    generated_pixels = _correct_color_drift(
        generated_pixels, pixels, dilate_mask(block_mask, BLOCK_PIXELS)
    )
    if source_colors is not None:
        generated_pixels = match_source_colors(
            generated_pixels,
            dilate_mask(block_mask, FEATHER_PIXELS),
            source_colors,
            threshold=OUTLIER_COLOR_DISTANCE,
        )
    return _composite_window(generated_pixels, image, mask)


def inpaint_image(
    pipeline: ImagePipeline,
    image: Image.Image,
    mask: Image.Image,
    missing_mask: Image.Image,
    strength: float,
    generator: torch.Generator,
) -> Image.Image:
    """Inpaint an RGB `image` under `mask`. `missing_mask` marks pixels without a valid color."""
    result, bounds = image.copy(), mask.getbbox()
    if strength > 0 and bounds:
        window = get_inpaint_window(
            Box(*bounds), Size(*image.size), pipeline.model.model.base_resolution
        )
        if _runs_whole_image(Size(*image.size), pipeline.model.model):
            window = Box(0, 0, *image.size)
        generated_pixels = _inpaint_window(
            pipeline,
            window,
            image=image.crop(window),
            mask=mask.crop(window),
            missing_mask=ImageChops.darker(missing_mask.crop(window), mask.crop(window)),
            strength=strength,
            generator=generator,
        )
        result.paste(generated_pixels, window)
    return result


def outpaint_image(
    pipeline: ImagePipeline,
    image: Image.Image,
    source_box: Box,
    size: Size,
    strength: float,
    generator: torch.Generator,
) -> Image.Image:
    """Paste an RGB `image` at `source_box` on a canvas of `size`, and generate the rest."""
    canvas, missing_mask = Image.new("RGB", size), Image.new("L", size, 255)
    canvas.paste(image, source_box)
    missing_mask.paste(0, source_box)
    row_colors = compute_row_colors(image, pipeline.model.model_manager.device)
    for window in list_outpaint_windows(source_box, size, pipeline.model.model):
        mask, source_colors = (
            missing_mask.crop(window),
            extrapolate_source_colors(row_colors, source_box, window),
        )
        generated_pixels = _inpaint_window(
            pipeline,
            window,
            image=canvas.crop(window),
            mask=mask,
            missing_mask=mask,
            strength=strength,
            generator=generator,
            source_colors=source_colors,
        )
        canvas.paste(generated_pixels, window)
        border = round(WINDOW_BORDER_FRACTION * min(window.size))
        start = (coordinate + border if coordinate > 0 else coordinate for coordinate in window[:2])
        end = (
            coordinate - border if coordinate < limit else coordinate
            for coordinate, limit in zip(window[2:], size, strict=True)
        )
        missing_mask.paste(0, Box(*start, *end))
    return canvas
