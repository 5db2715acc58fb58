"""The second pass of `--hires`: upscale an image, and add detail with tiled diffusion."""

from dataclasses import dataclass

import torch
from PIL import Image

from kgen.core.types import Size
from kgen.generate.image_ops import pil_to_tensor, tensor_to_pil
from kgen.generate.image_pipeline import ImagePipeline
from kgen.generate.seamless import resize_wrapped
from kgen.generate.tile_layout import get_tile_overlap, needs_tiles
from kgen.generate.tiled_diffusion import TiledPipeline, remove_color_drift
from kgen.models.schedulers import SchedulerAdapter
from kgen.recipes.strength import count_denoising_steps


@dataclass(frozen=True)
class _HiresPipeline(TiledPipeline):
    def create_scheduler(self, size: Size, strength: float = 1) -> SchedulerAdapter:
        """Use SDXL's noise levels: even a flow model's last step would change the composition."""
        return self.model.create_frame_scheduler(
            self.sampler,
            self.steps,
            strength,
            step_count=count_denoising_steps(self.steps, strength),
            shape=self.model.latent_space.get_shape(self._plan_tiles(size)[0].size),
        )


def run_hires_pass(
    pipeline: ImagePipeline,
    image: Image.Image,
    size: Size,
    *,
    strength: float,
    wrap_axes: str,
    generator: torch.Generator,
) -> Image.Image:
    """Return `image` at `size`, denoised at `strength`."""
    model = pipeline.model.model
    # Karras sigmas are dense at low noise, so a fraction of their steps would add little detail.
    sampler = model.img2img_sampler if pipeline.sampler == model.sampler else pipeline.sampler
    pipeline = _HiresPipeline.from_pipeline(
        pipeline, sampler=sampler, is_tiled=needs_tiles(size, model), wrap_axes=wrap_axes
    )
    working_size = pipeline.get_padded_size(size) if wrap_axes else size
    source = pil_to_tensor(resize_wrapped(image, working_size, wrap_axes), torch.device("cpu"))
    pixels = pipeline.with_control_images(working_size).denoise_image(source, strength, generator)
    pixels = remove_color_drift(
        pixels.cpu(), source, cell_size=get_tile_overlap(model) // 4, wrap_axes=wrap_axes
    )
    return resize_wrapped(tensor_to_pil(pixels), size, wrap_axes)
