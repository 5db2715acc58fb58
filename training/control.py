"""Train `mini`'s depth ControlNet on rendered views, with `mini` frozen. Run again to resume.

Zhang et al. 2023, "Adding Conditional Control to Text-to-Image Diffusion Models".
"""

import argparse
import math
import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers import ControlNetModel, UNet2DConditionModel
from torch import Tensor, nn

from kgen.models.auxiliary.control_preprocessors import create_depth_control_image
from kgen.models.auxiliary.depth import DepthModel
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig
from training.captions import generate_caption
from training.data import SIZES
from training.denoising import CAPTION_DROPOUT, NOISE_OFFSET
from training.fit import DEVICE, fit, save_atomically, seed_everything
from training.render import render_landscape
from training.terrain import TERRAINS, build_world
from training.vae import VAE_SCALE_FACTOR
from training.video import FrozenMini

VIEWS_PER_WORLD = 50
LEARNING_RATE = 1.5e-3
HIGH_NOISE_BIAS = 0.5  # Favors high timesteps, which determine the composition.
# This fraction of the control images comes from mini's depth model, as at inference.
ESTIMATED_DEPTH_PROBABILITY = 0.5
SKYLINE_WEIGHT = 4  # Additional loss weight at the skyline.
# Night views are sampled more often, because their low contrast gives a weak training signal.
NIGHT_WEIGHT = 2.5
MODEL_GUIDANCE_WEIGHT = 0.5
CONDITIONING_CHANNELS = 8, 8, 16, 32
_MIRRORED_POSITIONS = {"left": "right", "right": "left"}


class ControlDataset(NamedTuple):
    """Training samples of one resolution."""

    latents: Tensor
    # N×2×H×W uint8: the ground-truth depth map, then the estimated one.
    control_images: Tensor
    prompt_embeds: Tensor
    pooled_prompt_embeds: Tensor
    weights: Tensor  # Sampling weights.


def build_controlnet(unet: UNet2DConditionModel) -> ControlNetModel:
    """Create a ControlNet from the encoder of `unet`.

    The conditioning embedding is initialized to pass the control image through, which shortens
    training.
    """
    controlnet = ControlNetModel.from_unet(
        unet, conditioning_embedding_out_channels=CONDITIONING_CHANNELS
    )
    cond_embedding = controlnet.controlnet_cond_embedding
    with torch.no_grad():
        # Landscape depth maps are mostly near 0, so log-spaced gains give each channel its own
        # range.
        gains = torch.logspace(0.3, 1.7, CONDITIONING_CHANNELS[0]).view(-1, 1, 1, 1)
        cond_embedding.conv_in.weight.copy_(-gains / 27)
        cond_embedding.conv_in.bias.fill_(2)
        for layer in cond_embedding.blocks:
            layer.weight += nn.init.dirac_(torch.empty_like(layer.weight))
        nn.init.normal_(cond_embedding.conv_out.weight, std=0.02)
    return controlnet


@torch.no_grad()
def render_world_dataset(
    mini: FrozenMini, world_index: int, seed: int, scale: float, count: int
) -> ControlDataset:
    """Render and encode `count` views of one world, each with its horizontal flip."""
    seed_everything(f"{seed} control {scale} {world_index}")
    terrain = list(TERRAINS)[world_index % len(TERRAINS)]
    (size,) = random.choices(SIZES, (6, 3, 1))
    depth_model = DepthModel(BUILT_IN_DIRECTORY / "depth", ModelManager(RuntimeConfig()))
    latents = []
    control_images = []
    captions = []
    weights = []
    with DEVICE:
        world = build_world(terrain)
        views = [
            render_landscape(world, terrain, *(int(s * scale) for s in size)) for _ in range(count)
        ]
    for rgb, disparity, scene in views:
        image = 2 * rgb[None] - 1
        depth_maps = [
            create_depth_control_image(depth)[0, 0]
            for depth in (disparity[None, None], depth_model(image))
        ]
        quantized_maps = (255 * torch.stack(depth_maps)).round().byte()
        latents.append(mini.encode(torch.cat([image, image.flip(3)])))
        control_images += [quantized_maps, quantized_maps.flip(2)]
        mirrored = replace(scene, disc=_MIRRORED_POSITIONS.get(scene.disc, scene.disc))
        captions += [generate_caption(scene)[0], generate_caption(mirrored)[0]]
        weights += [NIGHT_WEIGHT if scene.time == "night" else 1.0] * 2
    prompt_embeds, pooled_prompt_embeds = mini.encode_captions(captions)
    sampling_weights = torch.tensor(weights, device=DEVICE)
    return ControlDataset(
        latents=torch.cat(latents),
        control_images=torch.stack(control_images),
        prompt_embeds=prompt_embeds.half(),
        pooled_prompt_embeds=pooled_prompt_embeds,
        weights=sampling_weights,
    )


def _compute_skyline_mask(control_images: Tensor) -> Tensor:
    """Return a latent-resolution mask that is 1 where ground meets sky in the depth maps."""
    ground = F.avg_pool2d(
        (control_images > 0).float(),
        3 * VAE_SCALE_FACTOR,
        VAE_SCALE_FACTOR,
        VAE_SCALE_FACTOR,
        count_include_pad=False,
    )
    return 4 * ground * (1 - ground)


def build_controlnet_loss(
    controlnet: ControlNetModel, mini: FrozenMini, worlds: list[ControlDataset], batch_size: int
) -> Callable[[float], Tensor]:
    alphas_cumprod = mini.pipeline.scheduler.alphas_cumprod.to(DEVICE)
    buckets = [
        ControlDataset(
            *map(
                torch.cat, zip(*(w for w in worlds if w.control_images.shape == shape), strict=True)
            )
        )
        for shape in sorted({world.control_images.shape for world in worlds})
    ]

    def compute_loss(_progress: float) -> Tensor:
        (bucket,) = random.choices(buckets, [len(item.control_images) for item in buckets])
        indices = torch.multinomial(bucket.weights, batch_size, replacement=True)
        target_latents, control_images, prompt_embeds, pooled_prompt_embeds, _ = (
            tensor[indices] for tensor in bucket
        )
        loss_weights = 1 + SKYLINE_WEIGHT * _compute_skyline_mask(control_images[:, :1])
        estimate_draw, dropout_draw, jitter = torch.rand(3, batch_size, 1, 1, 1, device=DEVICE)
        control_images = (
            torch.where(
                estimate_draw < ESTIMATED_DEPTH_PROBABILITY,
                control_images[:, 1:],
                control_images[:, :1],
            )
            / 255
        )
        caption_mask = (dropout_draw > CAPTION_DROPOUT).float()
        quantiles = (torch.arange(batch_size, device=DEVICE) + jitter.flatten()) / batch_size
        t = (quantiles**HIGH_NOISE_BIAS * 999.9).long()
        alpha_cumprod = alphas_cumprod[t, None, None, None]
        alpha, sigma = alpha_cumprod.sqrt(), (1 - alpha_cumprod).sqrt()
        noise = torch.randn_like(target_latents) + NOISE_OFFSET * torch.randn_like(
            target_latents[..., :1, :1]
        )
        noisy_latents, control_images = (
            item.contiguous(memory_format=torch.channels_last)
            for item in (
                alpha * target_latents + sigma * noise,
                control_images.expand(-1, 3, -1, -1),
            )
        )
        time_ids = torch.tensor(
            [[*control_images.shape[2:], 0.0, 0, *control_images.shape[2:]]] * batch_size,
            device=DEVICE,
        )
        model_kwargs = {
            "encoder_hidden_states": prompt_embeds * caption_mask[:, 0],
            "added_cond_kwargs": {
                "text_embeds": pooled_prompt_embeds * caption_mask[:, 0, 0],
                "time_ids": time_ids,
            },
        }
        down_residuals, mid_residual = controlnet(
            noisy_latents, t, controlnet_cond=control_images, return_dict=False, **model_kwargs
        )
        velocity = mini.pipeline.unet(
            noisy_latents,
            t,
            down_block_additional_residuals=down_residuals,
            mid_block_additional_residual=mid_residual,
            **model_kwargs,
        ).sample
        # CFG would overpower such a small ControlNet, so its target is shifted away from the UNet's
        # uncontrolled prediction (Tang et al. 2025, "model-guidance").
        with torch.no_grad():
            guidance_delta = MODEL_GUIDANCE_WEIGHT * (
                velocity - mini.pipeline.unet(noisy_latents, t, **model_kwargs).sample
            )
        return (
            loss_weights
            * (velocity.float() - alpha * noise + sigma * target_latents - guidance_delta) ** 2
        ).mean()

    return compute_loss


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m training.control", description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/control"), help="for checkpoints")
    parser.add_argument("--output", type=Path, default=BUILT_IN_DIRECTORY / "control")
    parser.add_argument("--start", type=Path, help="a ControlNet to initialize from")
    parser.add_argument("--scale", type=float, default=1, help="image resolution multiplier")
    parser.add_argument("--views", type=int, default=8_000)
    parser.add_argument("--steps", type=int, default=4_000)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=math.inf, help="training time limit")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)

    options.work.mkdir(parents=True, exist_ok=True)
    mini = FrozenMini()
    seed = options.seed
    worlds = []
    for world_index in range(math.ceil(options.views / VIEWS_PER_WORLD)):
        if not (path := options.work / f"world-{world_index}.pt").exists():
            count = min(options.views, VIEWS_PER_WORLD)
            save_atomically(
                tuple(
                    render_world_dataset(mini, world_index, seed, scale=options.scale, count=count)
                ),
                path,
            )
        worlds.append(ControlDataset(*torch.load(path, map_location=DEVICE, weights_only=True)))
    seed_everything(f"{seed} controlnet")
    controlnet = (
        ControlNetModel.from_pretrained(options.start)
        if options.start
        else build_controlnet(mini.pipeline.unet)
    )
    fit(
        controlnet,
        build_controlnet_loss(controlnet, mini, worlds, options.batch),
        steps=options.steps,
        learning_rate=LEARNING_RATE,
        checkpoint=options.work / "control.pt",
        seed=seed,
        max_seconds=options.seconds,
    )
    controlnet.to("cpu", memory_format=torch.contiguous_format).half()
    controlnet.register_to_config(_name_or_path="")
    controlnet.save_pretrained(options.output)


if __name__ == "__main__":
    main()
