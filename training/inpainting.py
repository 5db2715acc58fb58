"""Extra input channels of the inpainting UNet: the mask and the masked image's latents."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderTiny
from PIL import Image, ImageDraw
from torch import Tensor

from training.data import normalize_pixels
from training.fit import DEVICE
from training.vae import VAE_SCALE_FACTOR


def _sample_mask(width: int, height: int) -> Tensor:
    """Return a 1×H×W mask of up to three shapes, or of border strips as in outpainting."""
    mask = Image.new("L", (width, height))
    draw = ImageDraw.Draw(mask)
    if random.random() < 0.5:
        unmasked_box = [0.0, 0.0, float(width), float(height)]
        for edge in random.choices((0, 0, 2, 2, 1, 3), k=random.choice((1, 1, 2))):
            fraction = random.uniform(0.1, 0.6) if edge < 2 else random.uniform(0.4, 0.9)
            unmasked_box[edge] = fraction * (width, height)[edge % 2]
        draw.rectangle((0, 0, width, height), 1)
        draw.rectangle(
            (
                *unmasked_box[:2],
                max(unmasked_box[0], unmasked_box[2]),
                max(unmasked_box[1], unmasked_box[3]),
            ),
            0,
        )
    else:
        for _ in range(random.randint(1, 3)):
            points = [(random.uniform(0, width), random.uniform(0, height)) for _ in range(4)]
            (x, y) = points[0]
            radius_x = random.uniform(2, 10)
            radius_y = random.uniform(2, 10)
            shape = random.choice(("rectangle", "ellipse", "line", "polygon"))
            if shape == "line":
                draw.line(points, 1, random.randint(1, 4))
            else:
                box = x - radius_x, y - radius_y, x + radius_x, y + radius_y
                getattr(draw, shape)(points if shape == "polygon" else box, 1)
    return torch.from_numpy(np.array(mask, np.float32))[None]


@torch.no_grad()
def build_inpaint_channels(vae: AutoencoderTiny, pixels: Tensor) -> Tensor:
    """Return N×5×H/8×W/8 conditioning channels for N×3×H×W uint8 `pixels`.

    Channel 0 is a random mask (1 = inpaint). The others are the scaled latents of the image with
    its masked region set to gray.
    """
    height, width = pixels.shape[2:]
    masks = torch.stack(
        [_sample_mask(width // VAE_SCALE_FACTOR, height // VAE_SCALE_FACTOR) for _ in pixels]
    ).to(DEVICE)
    masked_images = normalize_pixels(pixels.to(DEVICE)) * (
        1 - F.interpolate(masks, scale_factor=VAE_SCALE_FACTOR)
    )
    return torch.cat([masks, vae.encoder(masked_images).float() * vae.config.scaling_factor], 1)
