"""vid2vid: warp the previous output by the source's optical flow, and denoise what changed.

A shot's first frame is an `img2img` result. Denoising every later frame at full strength would
flicker even with warped noise, because the denoiser is not translation-equivariant.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load, save
from torch import Tensor

from kgen.core.types import Size
from kgen.generate.image_ops import get_tensor_size
from kgen.generate.image_pipeline import ImagePipeline
from kgen.video import optical_flow
from kgen.video.color_matching import compute_color_statistics, match_color_statistics
from kgen.video.frame_denoiser import FrameDenoiser
from kgen.video.frame_noise import create_frame_generator, sample_frame_noise
from kgen.video.noise_warp import PooledNoiseWarper
from kgen.video.stages import upload_tensor
from kgen.video.warp import WarpField

MAX_FLOW_PIXELS = 640 * 360
# Accumulated source change, in 8-bit levels, over which a pixel goes from current to fully stale.
STALE_LEVEL_RANGE = 10, 40
# Strength for pixels that are not stale, which counteracts resampling blur.
MAINTENANCE_STRENGTH = 0.1
# Blend weight of that denoised result where resampling blur is largest.
MAINTENANCE_WEIGHT = 0.03
STRIDE_TIMESTEPS = 120  # Interval between forward passes in the steps that run at full strength.
# `--fast` denoises once this fraction of the frame is stale, or after this many frames.
FAST_STALE_FRACTION, FAST_MAX_INTERVAL = 0.04, 6
# Content that enters the frame is denoised until it has moved this far. Denoising it only once
# would leave stripes.
BORDER_DENOISE_PIXELS = 24
# Lighting changes of the source at this scale are applied to the output immediately.
LIGHTING_BLUR_PIXELS = 24
# Frames between the img2img samples that provide the target color statistics.
COLOR_TARGET_INTERVAL = 24
COLOR_MATCH_WEIGHT = 0.15
# Offsets that keep the ratios of detail and contrast finite for a flat source.
_STATISTICS_EPSILONS = 0.01, 0.05
# The resume format's keys for the fields of `Vid2VidState`, in order.
_STATE_KEYS = "fine", "noise", "drift", "due", "unsettled", "look", "goal", "age"


class Vid2VidState(NamedTuple):
    """An output frame and the state required for the next frame. It is restored on resume."""

    # The frame at twice the resolution, which minimizes blur from repeated resampling.
    supersampled: Tensor
    noise: Tensor
    # Source change that optical flow did not explain, accumulated since each pixel was denoised.
    drift: Tensor
    # Weight, from 0 to 1, with which each pixel is regenerated at the next denoising.
    stale_mask: Tensor
    # 1 where content has just entered the frame, decreasing as it moves.
    border_mask: Tensor
    relative_statistics: Tensor  # Color statistics relative to the source's.
    target_statistics: Tensor  # The relative statistics of the latest img2img sample.
    index_in_shot: Tensor  # On the CPU.

    @property
    def pixels(self) -> Tensor:
        return _subsample_image(self.supersampled)

    def to_bytes(self) -> bytes:
        tensors = zip(_STATE_KEYS, self, strict=True)
        return save({key: tensor.contiguous().clone() for key, tensor in tensors})

    @classmethod
    def from_bytes(cls, state: bytes, device: torch.device) -> Self:
        tensors = load(state)
        *device_tensors, index_in_shot = (tensors[key] for key in _STATE_KEYS)
        return cls._make([*(tensor.to(device) for tensor in device_tensors), index_in_shot])


class SourceFrame(NamedTuple):
    """An input frame. Optical flow uses the host's copy, while the device is still denoising."""

    array: optical_flow.Array  # H×W×3 uint8
    pixels: Tensor  # 1×3×H×W

    @classmethod
    def from_image(cls, image: Image.Image, size: Size, device: torch.device) -> Self:
        """Center the RGB `image` in `size`, replicating its edge pixels."""
        padding_x, padding_y = size.width - image.width, size.height - image.height
        pad_widths = [(total // 2, total - total // 2) for total in (padding_y, padding_x, 0)]
        array = np.pad(np.asarray(image), pad_widths, "edge")
        pixels = upload_tensor(torch.from_numpy(array), device).permute(2, 0, 1)[None]
        return cls(array, pixels / 127.5 - 1)


def _supersample_image(pixels: Tensor, mode: str = "bicubic") -> Tensor:
    size = [2 * side - 1 for side in pixels.shape[2:]]
    return F.interpolate(pixels, size, mode=mode, align_corners=True)


def _subsample_image(supersampled: Tensor) -> Tensor:
    return supersampled[..., ::2, ::2]


def _blur_image(pixels: Tensor, kernel_size: int) -> Tensor:
    coarse_pixels = F.avg_pool2d(
        F.avg_pool2d(pixels, kernel_size, ceil_mode=True), 3, 1, 1, False, False
    )
    return F.interpolate(coarse_pixels, pixels.shape[2:], mode="bilinear")


def _get_statistics_reference(source: Tensor) -> tuple[Tensor, Tensor]:
    """Return the offset and scale that express color statistics relative to those of `source`."""
    mean, contrast, detail = compute_color_statistics(source)
    offset = torch.stack([mean, 0 * mean, 0 * mean])
    return offset, torch.stack(
        [0 * mean + 1, contrast + _STATISTICS_EPSILONS[1], detail + _STATISTICS_EPSILONS[0]]
    )


def _flow_to_warp(
    flow_pair: optical_flow.BidirectionalFlow, reference: Tensor
) -> tuple[WarpField, Tensor]:
    """Return the warp, with flow inconsistencies as disocclusions, and the out-of-frame mask."""
    width, height = size = get_tensor_size(reference)
    occlusion = optical_flow.resize_array(flow_pair.get_occlusion_mask().astype(np.float32), size)
    layers = np.dstack(
        [
            optical_flow.get_pixel_grid(size)
            + optical_flow.resize_flow(flow_pair.regularize_flow(), size),
            occlusion,
        ]
    )
    planes = upload_tensor(torch.from_numpy(layers).float(), reference.device).permute(2, 0, 1)
    x, y, occlusion_mask = planes.contiguous()[:, None, None]
    border_distance = torch.maximum(
        torch.maximum(-x, x - width + 1), torch.maximum(-y, y - height + 1)
    )
    return WarpField(
        x, y, torch.ones_like(x), occlusion_mask.maximum(border_distance)
    ), border_distance.clamp(0, 1)


def _compute_displacement(warp: WarpField) -> Tensor:
    """Return each pixel's displacement since the previous frame, in pixels."""
    rows, columns = (torch.arange(side, device=warp.x.device) for side in warp.x.shape[2:])
    return torch.hypot(warp.x - columns, warp.y - rows[:, None])


@dataclass(frozen=True)
class Vid2VidProcessor:
    pipeline: ImagePipeline
    strength: float
    seed: int

    @property
    def _frame_denoiser(self) -> FrameDenoiser:
        maintenance_strength = min(MAINTENANCE_STRENGTH, self.strength)
        return FrameDenoiser(
            self.pipeline,
            self.strength,
            maintenance_strength=maintenance_strength,
            stride_timesteps=STRIDE_TIMESTEPS,
            noise_warper_class=PooledNoiseWarper,
        )

    def _run_img2img(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return the img2img result for `source`, and its relative color statistics."""
        pixels = self.pipeline.denoise_image(
            source, self.strength, create_frame_generator(self.seed, 0)
        )
        offset, scale = _get_statistics_reference(source)
        return pixels, (compute_color_statistics(pixels) - offset) / scale

    def start_shot(self, source: Tensor) -> Vid2VidState:
        pixels, relative_statistics = self._run_img2img(source)
        warped_noise = self._frame_denoiser.fit_initial_noise(pixels, self.seed)
        return Vid2VidState(
            supersampled=_supersample_image(pixels),
            noise=warped_noise,
            drift=0 * pixels,
            stale_mask=0 * pixels[:, :1],
            border_mask=0 * pixels[:, :1],
            relative_statistics=relative_statistics,
            target_statistics=relative_statistics,
            index_in_shot=torch.tensor(0),
        )

    def process_next_frame(
        self, previous_state: Vid2VidState, previous_frame: SourceFrame, frame: SourceFrame
    ) -> Vid2VidState:
        """Return the state for `frame`, given that for `previous_frame`."""
        if np.array_equal(previous_frame.array, frame.array):
            return previous_state
        previous_source, source = previous_frame.pixels, frame.pixels
        flow_pair = optical_flow.BidirectionalFlow(
            previous_frame.array, frame.array, MAX_FLOW_PIXELS
        )
        if flow_pair.is_cut():
            return self.start_shot(source)
        warp, outside_mask = _flow_to_warp(flow_pair, source)
        index_in_shot = int(previous_state.index_in_shot) + 1
        noise_warper = self._frame_denoiser.noise_warper
        fresh_noise, generator = sample_frame_noise(
            noise_warper, get_tensor_size(source), seed=self.seed, index=index_in_shot
        )
        warped_noise = noise_warper.warp_field(
            previous_state.noise, warp, fresh_noise, frame_index=index_in_shot
        )

        change = source - warp.resample_catmull_rom(previous_source)
        drift = warp.resample_catmull_rom(previous_state.drift) + change
        levels = 127.5 * _blur_image(_blur_image(drift, 1).abs().mean(1, keepdim=True), 4)
        low, high = STALE_LEVEL_RANGE
        stale = (levels * (1 + _blur_image(warp.disocclusion_mask, 4).clamp(0, 1)) - low) / (
            high - low
        )
        stale_mask = (
            (warp.resample_catmull_rom(previous_state.stale_mask).clamp(0, 1) + outside_mask)
            .maximum(stale)
            .clamp(0, 1)
        )
        displacement = _compute_displacement(warp)
        # The constant makes the mask decay without motion too.
        border_decay = (displacement + 0.5) / BORDER_DENOISE_PIXELS
        border_mask = (
            warp.resample_catmull_rom(previous_state.border_mask) - border_decay + outside_mask
        ).clamp(0, 1)
        x, y = (2 * _supersample_image(coordinate, "bilinear") for coordinate in (warp.x, warp.y))
        supersampled_pixels = replace(warp, x=x, y=y).resample_catmull_rom(
            previous_state.supersampled
        )
        pixels = warped_pixels = (
            _subsample_image(supersampled_pixels) + _blur_image(change, LIGHTING_BLUR_PIXELS)
        ).clamp(-1, 1)

        fast, denoise_weight = self.pipeline.model.checkpoint.fast, 0 * stale_mask
        if (
            not fast
            or index_in_shot % FAST_MAX_INTERVAL == 0
            or stale_mask.mean() >= FAST_STALE_FRACTION
        ):
            blur_x, blur_y = (
                coordinate % 1 * (1 - coordinate % 1) for coordinate in (warp.x, warp.y)
            )
            border_gain = 1 if fast else (displacement / 2).clamp(max=1)
            # The blur avoids a seam at the mask's edge.
            border_weight = border_mask.maximum(_blur_image(border_mask, 8))
            denoise_weight = (
                (2 * MAINTENANCE_WEIGHT * (blur_x + blur_y))
                .maximum(stale_mask)
                .maximum(border_gain * border_weight)
            )
            pixels, warped_noise = self._frame_denoiser.denoise_frame(
                torch.lerp(warped_pixels, source, stale_mask),
                warped_noise,
                stale_mask.maximum(border_weight).sqrt(),
                generator=generator,
                postprocess=lambda denoised: torch.lerp(warped_pixels, denoised, denoise_weight),
            )
            drift, stale_mask = drift * (1 - stale_mask), 0 * stale_mask
        offset, scale = _get_statistics_reference(source)
        target_statistics = (
            previous_state.target_statistics
            if index_in_shot % COLOR_TARGET_INTERVAL
            else self._run_img2img(source)[1]
        )
        relative_statistics = torch.lerp(
            previous_state.relative_statistics, target_statistics, 1 / COLOR_TARGET_INTERVAL
        )
        pixels = match_color_statistics(
            pixels, offset + relative_statistics * scale, COLOR_MATCH_WEIGHT
        )
        supersampled_pixels = _supersample_image(pixels) + (
            supersampled_pixels - _supersample_image(_subsample_image(supersampled_pixels))
        ) * _supersample_image(1 - denoise_weight, "bilinear")
        return Vid2VidState(
            supersampled=supersampled_pixels,
            noise=warped_noise,
            drift=drift,
            stale_mask=stale_mask,
            border_mask=border_mask,
            relative_statistics=relative_statistics,
            target_statistics=target_statistics,
            index_in_shot=previous_state.index_in_shot + 1,
        )
