"""Run `mini`'s training stages in order, and save the result in diffusers' directory layout."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from diffusers import StableDiffusionXLPipeline
from torch import Tensor, nn
from transformers import DPTImageProcessorPil

from training.data import Bucket, Example, build_buckets
from training.decoder import build_decoder_loss, build_discriminator
from training.denoising import DenoisingLosses
from training.depth import RESOLUTION, build_depth_loss, build_depth_model
from training.fit import fit, save_atomically, seed_everything
from training.text import TextEncoders, build_tokenizer, build_vocabulary
from training.unet import build_inpainting_unet, build_refiner_unet, build_scheduler, build_unet
from training.vae import build_vae, build_vae_loss, encode_images

STAGES = {  # Maps each stage name to (steps, learning rate).
    "autoencoder": (13_000, 2e-3),
    "text": (1_000, 3e-3),
    # As in Kandinsky 3, training starts at a low resolution, which is cheaper.
    "base-128": (3_000, 2e-3),
    "base-256": (20_000, 2e-3),
    "sharpening": (420, 3e-4),
    "decoder": (15_000, 8e-4),
    "inpainting": (1_200, 8e-4),
    "refiner": (800, 8e-4),
    "depth": (3_000, 2e-3),
}


def _load_or_build_buckets(examples: Iterable[Example], path: Path, seed: int) -> list[Bucket]:
    if not path.exists():
        seed_everything(f"{seed} buckets")
        save_atomically([tuple(bucket) for bucket in build_buckets(examples)], path)
    return [Bucket(*fields) for fields in torch.load(path, mmap=True, weights_only=True)]


def train_mini(
    examples: Iterable[Example],
    work_directory: Path,
    output_directory: Path,
    scale: float,
    seed: int,
) -> None:
    """Train and save every component, resuming from the checkpoints in `work_directory`."""

    def run_stage(name: str, module: nn.Module, compute_loss: Callable[[float], Tensor]) -> None:
        steps, learning_rate = STAGES[name]
        steps = max(2, round(steps * scale))
        fit(
            module,
            compute_loss,
            steps=steps,
            learning_rate=learning_rate,
            checkpoint=work_directory / f"{name}.pt",
            seed=seed,
        )

    work_directory.mkdir(parents=True, exist_ok=True)
    buckets = _load_or_build_buckets(examples, work_directory / "buckets.pt", seed)
    seed_everything(f"{seed} weights")
    vocabulary = build_vocabulary()
    tokenizer = build_tokenizer(vocabulary)
    vae = build_vae()
    discriminator = build_discriminator()
    encoders = TextEncoders(tokenizer)
    base = build_unet()
    depth = build_depth_model()

    run_stage("autoencoder", vae, build_vae_loss(vae, buckets))
    latent_std = encode_images(vae, buckets[0].pixels[::20], 1).std()
    vae.register_to_config(scaling_factor=round(1 / float(latent_std), 4))
    run_stage("text", encoders, encoders.compute_loss)
    losses = DenoisingLosses(vae, encoders, buckets)
    run_stage("base-128", base, losses.build_base_loss(base, downscale_factor=2))
    run_stage("base-256", base, losses.build_base_loss(base))
    run_stage("sharpening", base, losses.build_base_loss(base, sharpen=True))
    denoise_latents = partial(losses.denoise_latents, base)
    compute_decoder_loss = build_decoder_loss(
        vae, discriminator, buckets + losses.close_up_buckets, denoise_latents
    )
    run_stage("decoder", nn.ModuleList([vae.decoder, discriminator]), compute_decoder_loss)
    inpainting = build_inpainting_unet(base)
    refiner = build_refiner_unet(base)
    run_stage("inpainting", inpainting, losses.build_inpainting_loss(inpainting))
    run_stage("refiner", refiner, losses.build_refiner_loss(refiner))
    run_stage("depth", depth, build_depth_loss(depth, buckets))

    for module in (vae, encoders, base, inpainting, refiner, depth):
        module.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    # Rebuild the tokenizer, because the used one retains its last call's padding settings.
    tokenizer = build_tokenizer(vocabulary)
    StableDiffusionXLPipeline(
        vae, encoders.first, encoders.second, tokenizer, tokenizer, base.half(), build_scheduler()
    ).save_pretrained(output_directory)
    # diffusers saves `block_out_channels` and then warns about it on every load.
    settings = json.loads((config_path := output_directory / "vae" / "config.json").read_text())
    settings.pop("block_out_channels", None)
    config_path.write_text(json.dumps(settings, indent=2) + "\n")
    inpainting.half().save_pretrained(output_directory / "inpainting" / "unet")
    refiner.half().save_pretrained(output_directory / "refiner" / "unet")
    depth.save_pretrained(output_directory / "depth")
    DPTImageProcessorPil(
        size={"height": RESOLUTION, "width": RESOLUTION}, resample=2
    ).save_pretrained(output_directory / "depth")
    (output_directory / "words.json").write_text(json.dumps(vocabulary) + "\n")
