"""Train `mini-video`'s two modules on rendered videos, with `mini` frozen. Run again to resume."""

import argparse
import math
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers import StableDiffusionXLPipeline
from torch import Tensor

from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.families.keyframes import FRAMES_PER_GAP
from kgen.models.families.mini_motion import (
    INTERPOLATION_TIMESTEP,
    KEYFRAME_COUNT,
    MiniInterpolator,
    MiniKeyframes,
    MotionConditioning,
    ReferenceFrames,
)
from training.captions import generate_caption
from training.data import SIZES
from training.denoising import CAPTION_DROPOUT
from training.fit import DEVICE, fit, save_atomically, seed_everything
from training.rendered_video import RenderedVideo
from training.terrain import TERRAINS, World, build_world
from training.vae import VAE_SCALE_FACTOR, apply_high_pass

FPS = 24
# Number of frame intervals in a gap, in each of the two interpolation rounds.
GAP_LENGTH = FRAMES_PER_GAP + 1
WORLD_COUNT = 240
VIDEOS_PER_WORLD = 25
STEPS = 5_000
LEARNING_RATE = 1.5e-3
BATCH_SIZE = 48
# Favors low timesteps, because the draft already determines the coarse structure.
LOW_NOISE_BIAS = 2.5
FLOW_WEIGHT = 0.03
STATIC_GAP_PROBABILITY = 1 / 8  # Fraction of the interpolator's gaps that have no motion.

type LossFunction = Callable[[float], Tensor]


class VideoDataset(NamedTuple):
    """Latents of videos of one resolution. Each video has three gaps per interpolation round."""

    keyframes: Tensor  # N×4×4×H×W, the first frame included
    keyframe_flows: Tensor  # N×3×2×H×W: the flow from the first frame to each keyframe
    disparity: Tensor  # N×1×H×W, of the first frame
    motion_codes: Tensor
    prompt_embeds: Tensor
    pooled_prompt_embeds: Tensor
    gaps: Tensor  # N×6×5×4×H×W
    # N×6×3×4×H×W: the flow from each intermediate frame to its gap's first and last frames
    flows: Tensor


class FrozenMini:
    """The `mini` image model with frozen weights."""

    def __init__(self) -> None:
        self.pipeline = components = StableDiffusionXLPipeline.from_pretrained(BUILT_IN_DIRECTORY)
        for module in (
            components.unet,
            components.vae,
            components.text_encoder,
            components.text_encoder_2,
        ):
            module.requires_grad_(False).to(DEVICE, memory_format=torch.channels_last)
        self.scaling_factor = components.vae.config.scaling_factor

    # Autocast is off, because the VAE's bf16 rounding error is as large as the flicker to remove.
    @torch.autocast(DEVICE.type, enabled=False)
    def encode(self, images: Tensor) -> Tensor:
        images = images.float().contiguous(memory_format=torch.channels_last)
        return self.pipeline.vae.encoder(images) * self.scaling_factor

    @torch.autocast(DEVICE.type, enabled=False)
    def decode(self, latents: Tensor) -> Tensor:
        latents = latents.float().contiguous(memory_format=torch.channels_last)
        return self.pipeline.vae.decoder(latents / self.scaling_factor).clamp(-1, 1)

    def build_reference_frame(self, latents: Tensor) -> ReferenceFrames:
        return ReferenceFrames(self.decode(latents), latents)

    def encode_captions(self, captions: list[str]) -> tuple[Tensor, Tensor]:
        """Return the prompt embeddings and the pooled prompt embeddings."""
        return self.pipeline.encode_prompt(captions, do_classifier_free_guidance=False)[::2]


def _render_example(
    mini: FrozenMini, world: World, terrain: str, size: tuple[int, int]
) -> tuple[Any, ...]:
    keyframe_indices = list(range(0, KEYFRAME_COUNT * GAP_LENGTH**2 + 1, GAP_LENGTH**2))
    starts = [(keyframe_index, GAP_LENGTH) for keyframe_index in keyframe_indices[:-1]]
    starts += [
        (keyframe_index + GAP_LENGTH * random.randrange(GAP_LENGTH), 1)
        for keyframe_index in keyframe_indices[:-1]
    ]
    gaps = [[start + stride * n for n in range(GAP_LENGTH + 1)] for start, stride in starts]
    frames = sorted({frame for gap in gaps for frame in gap})
    keyframe_indices, *gaps = (
        [frames.index(frame) for frame in indices] for indices in (keyframe_indices, *gaps)
    )

    video = RenderedVideo(world, terrain, size=size, seconds=[frame / FPS for frame in frames])
    latents = mini.encode(2 * video.frames - 1)
    pairs = [(0, keyframe_index) for keyframe_index in keyframe_indices[1:]]
    pairs += [(frame, end) for gap in gaps for frame in gap[1:-1] for end in gap[::GAP_LENGTH]]
    flows, disparity = video.compute_flow(*map(list, zip(*pairs, strict=True)))
    gap_flows = flows[KEYFRAME_COUNT:].reshape(len(gaps), FRAMES_PER_GAP, 4, *flows.shape[2:])
    keyframe_tensors = (
        latents[keyframe_indices],
        flows[:KEYFRAME_COUNT],
        disparity[0],
        torch.tensor(video.motion_code),
    )
    return (
        generate_caption(video.labels)[0],
        *keyframe_tensors,
        latents[torch.tensor(gaps)],
        gap_flows,
    )


@torch.no_grad()
def render_world_dataset(mini: FrozenMini, world_index: int, seed: int, count: int) -> VideoDataset:
    seed_everything(f"{seed} clips {world_index}")
    terrain = list(TERRAINS)[world_index % len(TERRAINS)]
    (size,) = random.choices(SIZES, (6, 3, 1))
    with DEVICE:
        world = build_world(terrain)
        captions, *columns = zip(
            *(_render_example(mini, world, terrain, size) for _ in range(count)), strict=True
        )
    text_embeds = mini.encode_captions(list(captions))
    *keyframe_tensors, gaps, flows = map(torch.stack, columns)
    return VideoDataset(
        *(tensor.half().cpu() for tensor in (*keyframe_tensors, *text_embeds, gaps, flows))
    )


def group_by_size(worlds: Iterable[VideoDataset]) -> list[VideoDataset]:
    groups: dict[torch.Size, list[VideoDataset]] = {}
    for dataset in worlds:
        groups.setdefault(dataset.disparity.shape[1:], []).append(dataset)
    joined = (map(torch.cat, zip(*group, strict=True)) for group in groups.values())
    return [VideoDataset(*(tensor.to(DEVICE) for tensor in tensors)) for tensors in joined]


def _sample_batch(buckets: list[VideoDataset]) -> tuple[VideoDataset, Tensor]:
    (dataset,) = random.choices(buckets, [len(bucket.motion_codes) for bucket in buckets])
    return dataset, torch.randint(len(dataset.motion_codes), (BATCH_SIZE,), device=DEVICE)


def _compute_flow_loss(predicted_flow: Tensor, flow: Tensor, latents: Tensor) -> Tensor:
    """Return an L1 flow loss, weighted up where `latents` have detail and down for large flow."""
    detail = apply_high_pass(latents, 3).abs().mean(1, keepdim=True) + 0.01
    detail = (detail / detail.mean((2, 3), keepdim=True)).repeat_interleave(
        len(flow) // len(detail), 0
    )
    return (
        detail * (predicted_flow - flow).abs() / (1 + flow.abs().amax(1, keepdim=True) / 12)
    ).mean()


def _compute_frame_loss(prediction: Tensor, target_latents: Tensor) -> Tensor:
    """Return L1 + L2 loss plus a low-frequency term, since faint broad errors cause flicker."""
    error = prediction - target_latents
    return error.abs().mean() + 2 * error.square().mean() + 2 * F.avg_pool2d(error, 4).abs().mean()


def _add_latent_noise(latents: Tensor) -> Tensor:
    """Add noise to `latents`, because generated frames are noisier than rendered ones."""
    return latents + 0.1 * torch.rand_like(latents[:, :1, :1, :1]) * torch.randn_like(latents)


class VideoLosses:
    def __init__(self, mini: FrozenMini, buckets: list[VideoDataset]) -> None:
        self.mini = mini
        self.buckets = buckets
        self.alphas_cumprod = mini.pipeline.scheduler.alphas_cumprod.to(DEVICE)

    def _predict_original_sample(
        self,
        module: Any,
        conditioning: MotionConditioning,
        frames: Tensor,
        noise: Tensor | int,
        *per_video_inputs: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the conditioned UNet's prediction of the original latents, and sigma.

        `per_video_inputs` are the timesteps, the prompt embeddings and the pooled prompt
        embeddings.
        """
        t, prompt_embeds, pooled_prompt_embeds = (
            tensor.repeat_interleave(conditioning.frame_count, 0) for tensor in per_video_inputs
        )
        alpha_cumprod = self.alphas_cumprod[t, None, None, None]
        alpha, sigma = alpha_cumprod.sqrt(), (1 - alpha_cumprod).sqrt()
        noisy_latents = (alpha * frames + sigma * noise).contiguous(
            memory_format=torch.channels_last
        )
        height, width = (VAE_SCALE_FACTOR * length for length in frames.shape[2:])
        time_ids = torch.tensor([height, width, 0.0, 0, height, width]).to(
            DEVICE, non_blocking=True
        )
        added_cond_kwargs = {
            "text_embeds": pooled_prompt_embeds,
            "time_ids": time_ids.expand(len(t), -1),
        }
        velocity = module(
            self.mini.pipeline.unet,
            noisy_latents,
            t,
            alpha_cumprod,
            conditioning,
            prompt_embeds,
            added_cond_kwargs,
        )
        return alpha * noisy_latents - sigma * velocity, sigma

    def build_keyframe_loss(self, module: MiniKeyframes) -> LossFunction:
        """Return the keyframe module's loss function.

        Denoising is conditioned on ground-truth flow, so the module learns to rely on the flow
        input.
        """

        def compute_loss(_progress: float) -> Tensor:
            dataset, indices = _sample_batch(self.buckets)
            frames, keyframe_flows, disparity, motion_codes, prompt_embeds, pooled_prompt_embeds = (
                tensor[indices].float() for tensor in dataset[:6]
            )
            first_frame = frames[:, 0]
            keyframe_flows = keyframe_flows.flatten(0, 1)
            predicted_flow, predicted_disparity = module.predict_flow(
                _add_latent_noise(first_frame), motion_codes
            )
            flow_loss = _compute_flow_loss(
                predicted_flow, keyframe_flows, first_frame
            ) + 10 * F.l1_loss(predicted_disparity, disparity)
            conditioning = module.build_conditioning(
                self.mini.build_reference_frame(first_frame),
                keyframe_flows,
                disparity,
                self.mini.encode,
            )
            captioned = torch.rand_like(pooled_prompt_embeds[:, :1]) > CAPTION_DROPOUT
            text_embeds = prompt_embeds * captioned[..., None], pooled_prompt_embeds * captioned
            target_latents = frames[:, 1:].flatten(0, 1)
            quantiles = (
                torch.arange(BATCH_SIZE, device=DEVICE) + torch.rand(BATCH_SIZE, device=DEVICE)
            ) / BATCH_SIZE
            t = (quantiles**LOW_NOISE_BIAS * 999.9).long()
            prediction, sigma = self._predict_original_sample(
                module,
                conditioning,
                target_latents,
                torch.randn_like(target_latents),
                t,
                *text_embeds,
            )
            # Dividing by sigma gives the v-prediction error.
            denoising_loss = ((prediction - target_latents) / sigma).square().mean()
            return (
                denoising_loss
                + _compute_frame_loss(conditioning.draft_latents, target_latents)
                + FLOW_WEIGHT * flow_loss
            )

        return compute_loss

    def build_interpolator_loss(self, module: MiniInterpolator) -> LossFunction:
        """Return the interpolator's loss function. It denoises its own draft in one step."""

        def compute_loss(_progress: float) -> Tensor:
            dataset, indices = _sample_batch(self.buckets)
            # Long gaps are harder, so they are sampled twice as often.
            gap = torch.randint_like(indices, 3 * KEYFRAME_COUNT) % (2 * KEYFRAME_COUNT)
            frames = dataset.gaps[indices, gap].float()
            flows = dataset.flows[indices, gap].float()
            if random.random() < 0.3:  # Reverse time.
                frames = frames.flip(1)
                flows = flows.flip(1).roll(2, 2)
            # Static gaps teach the interpolator to preserve the appearance of generated frames.
            is_static = torch.rand_like(flows[:, :1, :1, :1, :1]) < STATIC_GAP_PROBABILITY
            frames = _add_latent_noise(frames[:, 0])[:, None].where(is_static, frames)
            flows = flows * ~is_static
            start, stop = map(self.mini.build_reference_frame, (frames[:, 0], frames[:, -1]))
            conditioning, (*middle_flows, final_flow) = module.build_conditioning(
                start, stop, self.mini.encode
            )
            target_latents = frames[:, 1:-1].flatten(0, 1)
            middle_target = (flows[:, 1], frames[:, 2])
            flow_loss = (
                sum(_compute_flow_loss(prediction, *middle_target) for prediction in middle_flows)
                / 2
            )
            flow_loss = flow_loss + _compute_flow_loss(
                final_flow, flows.flatten(0, 1), target_latents
            )
            empty_embeds = (
                0 * dataset.prompt_embeds[indices, :1].float(),
                0 * dataset.pooled_prompt_embeds[indices].float(),
            )
            t = torch.full_like(indices, INTERPOLATION_TIMESTEP)
            prediction, _ = self._predict_original_sample(
                module, conditioning, conditioning.draft_latents.detach(), 0, t, *empty_embeds
            )
            denoising_loss = _compute_frame_loss(prediction, target_latents) + _compute_frame_loss(
                conditioning.draft_latents, target_latents
            )
            return denoising_loss + FLOW_WEIGHT * flow_loss

        return compute_loss


MODULE_CLASSES: dict[str, Any] = {"keyframes": MiniKeyframes, "interpolator": MiniInterpolator}


def train_module(name: str, losses: VideoLosses, options: argparse.Namespace) -> None:
    seed_everything(f"{options.seed} {name}")
    module_class = MODULE_CLASSES[name]
    module = (
        module_class.from_pretrained(options.start / name).float()
        if options.start
        else module_class()
    )
    build_loss = (
        losses.build_keyframe_loss if name == "keyframes" else losses.build_interpolator_loss
    )
    fit(
        module,
        build_loss(module),
        steps=max(2, round(STEPS * options.scale)),
        learning_rate=LEARNING_RATE,
        checkpoint=options.work / f"{name}.pt",
        seed=options.seed,
        max_seconds=options.seconds,
    )
    module.to("cpu", memory_format=torch.contiguous_format).half()
    module.save_pretrained(options.output / name)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m training.video", description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/video"), help="data, checkpoints")
    parser.add_argument("--output", type=Path, default=Path("kgen/models/mini/video"))
    parser.add_argument("--start", type=Path, help="an earlier output, to train further")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the steps")
    parser.add_argument("--seconds", type=float, default=math.inf, help="time limit per module")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    options.work.mkdir(parents=True, exist_ok=True)
    mini = FrozenMini()
    worlds = []
    count = max(1, round(WORLD_COUNT * VIDEOS_PER_WORLD * min(options.scale, 1)))
    for world_index, start_index in enumerate(range(0, count, VIDEOS_PER_WORLD)):
        if not (path := options.work / f"world-{world_index}.pt").exists():
            dataset = render_world_dataset(
                mini, world_index, options.seed, min(VIDEOS_PER_WORLD, count - start_index)
            )
            save_atomically(tuple(dataset), path)
        worlds.append(VideoDataset(*torch.load(path, weights_only=True)))
    losses = VideoLosses(mini, group_by_size(worlds))
    for name in MODULE_CLASSES:
        train_module(name, losses, options)


if __name__ == "__main__":
    main()
