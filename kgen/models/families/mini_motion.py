"""`mini-video`'s two motion adapters, which add temporal layers to `mini`'s frozen U-Net.

Each adapter predicts optical flow and warps the reference frames along it, which gives draft
latents for every frame to generate (after Shi et al. 2024, "Motion-I2V"). At each denoising step,
layers between the U-Net's blocks condition a frame on its draft and its two neighbors.

The batch axis holds the frames of each video consecutively. Optical flow is (N, 2, H, W): x (right)
and y (down), in latent pixels. Submodule attribute names are keys of the shipped weights.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from kgen.models.families.keyframes import FRAMES_PER_GAP

KEYFRAME_COUNT = 3  # The count excludes the first frame.
INTERPOLATION_TIMESTEP = 1  # The interpolator is trained only at this timestep.
# The motion code's values, in [-1, 1], select the camera motion and the wind.
MOTION_CODE_DIM = 6
VERTICAL_CODE_INDICES = [2, 4]  # These entries control vertical translation and pitch.
# Flow stops scaling above this latent size, because the matcher could miss larger displacements.
TRAINING_LATENT_SIZE = 32
SAMPLES_PER_LATENT = 4  # The adapters sample images at this multiple of the latent resolution.
PATCH_CHANNELS = 3 * SAMPLES_PER_LATENT**2
# The cost volume's vertical and horizontal search radii, in latent pixels.
SEARCH_RADII = 3, 8
LEVEL_CHANNELS = 48, 64, 80
# The U-Net's channel count and resolution level after conv_in, two down blocks, the mid block and
# each up block.
TEMPORAL_LAYER_SPECS = (48, 0), (48, 1), (96, 2), (128, 2), (128, 1), (96, 0), (48, 0)
TIME_EMBED_DIM = 192

type EncodeFn = Callable[[Tensor], Tensor]  # Maps pixels to latents.


class ReferenceFrames(NamedTuple):
    """Existing frames, as pixels and as latents."""

    pixels: Tensor
    latents: Tensor


class MotionConditioning(NamedTuple):
    """The conditioning of the frames to generate, which is independent of the noise."""

    draft_latents: Tensor
    features: list[Tensor]  # One feature map per resolution level.
    velocity: Tensor  # The optical flow from each frame to the next.
    frame_count: int  # Frames per video in the batch.


def _get_centered_grid(reference: Tensor) -> Tensor:
    """Return (2, H, W) pixel-center coordinates relative to the image center."""
    y, x = (torch.arange(n, device=reference.device) + 0.5 - n / 2 for n in reference.shape[2:])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))


def warp_backward(feature_maps: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample (N, C, H, W) `feature_maps` at the end of `flow`, which may have any resolution."""
    height, width = feature_maps.shape[2:]
    flow = F.interpolate(flow.float() * (width / flow.shape[3]), (height, width), mode="bilinear")
    x, y = (_get_centered_grid(feature_maps) + flow).unbind(1)
    grid = torch.stack([x * (2 / width), y * (2 / height)], -1)
    return F.grid_sample(feature_maps.float(), grid, mode, "border", align_corners=False).to(
        feature_maps.dtype
    )


def splat_forward(values: Tensor, flow: Tensor, disparity: Tensor) -> tuple[Tensor, Tensor]:
    """Forward-warp (N, C, H, W) `values` along `flow`, weighting them by `disparity`.

    Return the warped values and the (N, 1, H, W) splat density. Holes are filled from their
    neighborhood. See Niklaus and Liu 2020, "Softmax Splatting".
    """
    height, width = flow.shape[2:]
    weight = (disparity.clamp(min=0) + 0.02) ** 3
    upsampled_channels = F.interpolate(
        torch.cat([flow, weight, values], 1), scale_factor=3, mode="bilinear"
    )
    flow, weight, values = (
        upsampled_channels[:, :2],
        upsampled_channels[:, 2:3],
        upsampled_channels[:, 3:],
    )
    weighted_values = torch.cat(
        [values * weight, weight, torch.full_like(weight, 1 / 9)], 1
    ).flatten(2)
    x, y = (_get_centered_grid(upsampled_channels) / 3 + flow).flatten(2).split(1, 1)
    x, y = x + (width - 1) / 2, y + (height - 1) / 2
    sums = weighted_values.new_zeros(*weighted_values.shape[:2], height * width)
    for column in (x.floor(), x.floor() + 1):
        for row in (y.floor(), y.floor() + 1):
            is_in_bounds = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            bilinear_weight = (1 - (x - column).abs()) * (1 - (y - row).abs()) * is_in_bounds
            index = ((row * width + column) * is_in_bounds).long()
            sums.scatter_add_(
                2, index.expand_as(weighted_values), weighted_values * bilinear_weight
            )
    sums = sums.unflatten(2, (height, width))
    density = sums[:, -1:]
    splatted_channels = torch.cat(
        [sums[:, :-2] / (sums[:, -2:-1] + 1e-12), torch.ones_like(density)], 1
    )
    splatted_channels = splatted_channels * density.clamp(max=1)
    neighborhood_fill = 1e-2 * F.avg_pool2d(splatted_channels, 3, 1, 1) + 1e-4 * F.avg_pool2d(
        splatted_channels, 9, 1, 4
    )
    splatted_channels = (
        splatted_channels + neighborhood_fill + 1e-7 * splatted_channels.mean((2, 3), keepdim=True)
    )
    return splatted_channels[:, :-1] / (splatted_channels[:, -1:] + 1e-12), density


def _warp_and_encode(reference_frames: ReferenceFrames, flow: Tensor, encode: EncodeFn) -> Tensor:
    """Return latents warped along `flow`, plus a channel with the distance outside the image.

    Latents cannot be shifted by a fraction of a latent pixel, so this warps the pixels and encodes
    them. It adds back the VAE round-trip error, or the reference frames would differ visibly from
    their neighbors.
    """
    pixels_and_residual = (
        reference_frames.pixels,
        reference_frames.latents - encode(reference_frames.pixels),
    )
    flow = flow.detach()
    pixels, vae_residual = (
        tensor.repeat_interleave(len(flow) // len(tensor), 0) for tensor in pixels_and_residual
    )
    x, y = (_get_centered_grid(flow) + flow).abs().split(1, 1)
    border_distance = torch.maximum(x - flow.shape[3] / 2, y - flow.shape[2] / 2).add(1).clamp(0, 2)
    return torch.cat(
        [
            encode(warp_backward(pixels, flow, "bicubic")) + warp_backward(vae_residual, flow),
            border_distance,
        ],
        1,
    )


def _standardize_pixels(pixels: Tensor, reference: Tensor) -> Tensor:
    """Downscale 2× and normalize by `reference`'s color and contrast, for exposure invariance."""
    mean = reference.mean((2, 3), keepdim=True)
    mean_deviation = (reference - mean).abs().mean((1, 2, 3), keepdim=True)
    return (F.avg_pool2d(pixels, 2) - mean) / (mean_deviation + 0.02)


def _compute_cost_volume(left: Tensor, right: Tensor) -> Tensor:
    """Return the matching cost, with one channel per integer displacement within `SEARCH_RADII`."""
    left, right = (
        F.pixel_unshuffle(F.avg_pool2d(tensor.mean(1, keepdim=True), SAMPLES_PER_LATENT // 2), 2)
        for tensor in (left, right)
    )
    offsets_y, offsets_x = (torch.arange(-n, n + 1, device=left.device) for n in SEARCH_RADII)
    padding_y, padding_x = ((n + 1) // 2 for n in SEARCH_RADII)
    height, width = left.shape[2:]

    def gather_shifted(feature_maps: Tensor, y: Tensor, x: Tensor) -> Tensor:
        padded = F.pad(feature_maps, (padding_x, padding_x, padding_y, padding_y), "replicate")
        return padded.unfold(2, height, 1).unfold(3, width, 1)[
            :, :, padding_y + y[:, None], padding_x + x
        ]

    shifted_left = gather_shifted(left, -(offsets_y // 2), -(offsets_x // 2))
    shifted_right = gather_shifted(right, offsets_y - offsets_y // 2, offsets_x - offsets_x // 2)
    cost = ((shifted_right - shifted_left).abs().mean(1).flatten(1, 2) + 0.02).log()
    return cost - cost.mean(1, keepdim=True)


def _create_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, gain: float = 1
) -> nn.Conv2d:
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size=kernel_size, stride=stride, padding=kernel_size // 2
    )
    for weight in conv.parameters():
        weight.detach().mul_(gain)
    return conv


class _ResidualBlock(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(
            nn.SiLU(),
            _create_conv(channels, channels),
            nn.SiLU(),
            _create_conv(channels, channels, gain=0.3),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _Hourglass(nn.Module):
    """A small U-Net that returns its output and its features at each level."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(
                _create_conv(previous_channels, channels, stride=stride), _ResidualBlock(channels)
            )
            for previous_channels, channels, stride in zip(
                (in_channels, *LEVEL_CHANNELS), LEVEL_CHANNELS, (1, 2, 2), strict=False
            )
        )
        self.whole = _create_conv(LEVEL_CHANNELS[2], LEVEL_CHANNELS[2], 1)
        self.narrow = nn.ModuleList(
            _create_conv(LEVEL_CHANNELS[n + 1], LEVEL_CHANNELS[n], 1) for n in range(2)
        )
        self.up = nn.ModuleList(map(_ResidualBlock, LEVEL_CHANNELS))
        self.out = _create_conv(LEVEL_CHANNELS[0], out_channels, gain=0.1)

    def forward(self, *feature_maps: Tensor) -> tuple[Tensor, list[Tensor]]:
        x = torch.cat(feature_maps, 1)
        level_features = []
        for block in self.down:
            x = block(x)
            level_features.append(x)
        level_features[2] = self.up[2](x + self.whole(F.silu(x).mean((2, 3), keepdim=True)))
        for n in (1, 0):
            upsampled_channels = F.interpolate(
                self.narrow[n](level_features[n + 1]), scale_factor=2, mode="bilinear"
            )
            level_features[n] = self.up[n](level_features[n] + upsampled_channels)
        return self.out(level_features[0]).float(), level_features


class _TemporalConvLayer(nn.Module):
    """A convolution over a frame and its two neighbors, after aligning them by optical flow."""

    def __init__(self, channels: int, level: int, hidden: int) -> None:
        super().__init__()
        self.level = level
        self.norm = nn.GroupNorm(8, channels)
        self.given = _create_conv(channels + LEVEL_CHANNELS[level], hidden, 1)
        self.noise_level = nn.Linear(TIME_EMBED_DIM, 2 * hidden)
        self.across = _create_conv(3 * hidden, hidden)
        self.out = _create_conv(hidden, channels, 1, gain=0)

    def forward(
        self, x: Tensor, time_embedding: Tensor, conditioning: MotionConditioning
    ) -> Tensor:
        features = conditioning.features[self.level]
        scale, shift = self.noise_level(time_embedding.float())[..., None, None].chunk(2, 1)
        hidden_states = self.given(
            torch.cat([self.norm(x.float()).to(features.dtype), features], 1)
        )
        hidden_states = F.silu(torch.addcmul(shift, hidden_states, 1 + scale))
        padded_videos = F.pad(
            hidden_states.unflatten(0, (-1, conditioning.frame_count)), (0, 0, 0, 0, 0, 0, 1, 1)
        )
        neighbors = torch.cat([padded_videos[:, :-2], padded_videos[:, 2:]]).flatten(0, 1)
        previous_features, next_features = warp_backward(
            neighbors, torch.cat([-conditioning.velocity, conditioning.velocity])
        ).chunk(2)
        residual = self.out(
            F.silu(
                hidden_states
                + self.across(torch.cat([previous_features, hidden_states, next_features], 1))
            )
        )
        return x + residual.to(x.dtype)


class _MotionAdapter(ModelMixin, ConfigMixin):
    def __init__(self, in_channels: int, out_channels: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.drafter = _Hourglass(in_channels, out_channels)
        self.layers = nn.ModuleList(
            _TemporalConvLayer(channels, level, hidden[level])
            for channels, level in TEMPORAL_LAYER_SPECS
        )
        self.trust = _create_conv(TEMPORAL_LAYER_SPECS[-1][0] + LEVEL_CHANNELS[0], 1, gain=0.1)

    def forward(
        self,
        unet: Any,
        noisy_latents: Tensor,
        timesteps: Tensor,
        alpha_cumprod: Tensor,
        conditioning: MotionConditioning,
        prompt_embeds: Tensor,
        added_cond_kwargs: dict[str, Tensor],
    ) -> Tensor:
        """Return the v-prediction for `noisy_latents`, whose signal variance is `alpha_cumprod`."""
        x = noisy_latents.to(prompt_embeds.dtype)
        layers = iter(self.layers)
        time_embedding = unet.time_embedding(unet.get_time_embed(x, timesteps))
        noise_level_embedding = F.silu(time_embedding)
        time_embedding = time_embedding + unet.get_aug_embed(
            time_embedding, prompt_embeds, added_cond_kwargs
        )

        def run_block(block: Any, *feature_maps: Any) -> Any:
            has_cross_attention = getattr(block, "has_cross_attention", False)
            return block(
                *feature_maps,
                time_embedding,
                **({"encoder_hidden_states": prompt_embeds} if has_cross_attention else {}),
            )

        x = next(layers)(unet.conv_in(x), noise_level_embedding, conditioning)
        skip_connections = [x]
        for block in unet.down_blocks:
            x, block_outputs = run_block(block, x)
            x = next(layers)(x, noise_level_embedding, conditioning) if block.downsamplers else x
            skip_connections += [*block_outputs[:-1], x]
        x = next(layers)(run_block(unet.mid_block, x), noise_level_embedding, conditioning)
        for block in unet.up_blocks:
            skip_connections, block_skips = (
                skip_connections[: -len(block.resnets)],
                skip_connections[-len(block.resnets) :],
            )
            x = next(layers)(run_block(block, x, block_skips), noise_level_embedding, conditioning)
        x = unet.conv_act(unet.conv_norm_out(x)).to(x.dtype)

        # The draft's weight rises with the noise level, as in a Wiener filter.
        draft_weight = self.trust(torch.cat([x, conditioning.features[0]], 1)).float()
        draft_weight = torch.sigmoid(
            draft_weight + torch.log((1 - alpha_cumprod) / alpha_cumprod / 0.2**2)
        )
        draft_prediction = (alpha_cumprod.sqrt() * noisy_latents - conditioning.draft_latents) / (
            1 - alpha_cumprod
        ).sqrt()
        return torch.lerp(unet.conv_out(x).float(), draft_prediction, draft_weight)


class MiniKeyframes(_MotionAdapter):
    """The motion adapter that generates the keyframes after a first frame."""

    config_name = "config.json"

    @register_to_config
    def __init__(self, hidden: tuple[int, ...] = (48, 72, 96)) -> None:
        super().__init__(9, 4, hidden)
        self.pathfinder = _Hourglass(6, 5 * (MOTION_CODE_DIM + 1) + 1)

    def predict_flow(self, first_frame: Tensor, motion_code: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flow from the first frame's latents to each keyframe, and their disparity."""
        latent_size = math.sqrt(first_frame.shape[2] * first_frame.shape[3])
        coordinates = (4 * _get_centered_grid(first_frame) / latent_size).expand(
            len(first_frame), -1, -1, -1
        )
        output, _ = self.pathfinder(first_frame, coordinates)
        code_with_bias = F.pad(motion_code, (0, 1), value=1)[:, None, :, None, None]
        flow_coefficients = (output[:, 1:].unflatten(1, (5, -1)) * code_with_bias).sum(2)[:, None]
        keyframe_times = (
            torch.arange(1, KEYFRAME_COUNT + 1, device=first_frame.device).view(-1, 1, 1, 1)
            / KEYFRAME_COUNT
        )
        # Under perspective projection, an approaching point accelerates.
        perspective_flow = flow_coefficients[:, :, 2:4] / (
            1 - 0.9 * flow_coefficients[:, :, 4:].tanh() * keyframe_times
        )
        flow = (
            min(latent_size, TRAINING_LATENT_SIZE)
            / 4
            * keyframe_times
            * (flow_coefficients[:, :, :2] + perspective_flow)
        )
        return flow.flatten(0, 1), output[:, :1] / 4

    def build_conditioning(
        self, first_frame: ReferenceFrames, flow: Tensor, disparity: Tensor, encode: EncodeFn
    ) -> MotionConditioning:
        """Build the conditioning from `first_frame` and the outputs of `predict_flow`."""
        keyframe_flows = flow.unflatten(0, (-1, KEYFRAME_COUNT))
        flow_increments = keyframe_flows.diff(
            dim=1, prepend=torch.zeros_like(keyframe_flows[:, :1])
        ).flatten(0, 1)
        disparity = disparity.repeat_interleave(KEYFRAME_COUNT, 0)
        splatted_channels, density = splat_forward(
            torch.cat([flow, flow_increments], 1), flow, disparity
        )
        flow, velocity = splatted_channels.chunk(2, 1)
        warped_latents = _warp_and_encode(first_frame, -flow, encode)
        time = torch.linspace(0, 1, KEYFRAME_COUNT, device=flow.device).repeat(len(keyframe_flows))
        extra_inputs = density.clamp(max=2), time.view(-1, 1, 1, 1).expand_as(density), velocity / 4
        residual, features = self.drafter(warped_latents, *extra_inputs)
        return MotionConditioning(
            draft_latents=warped_latents[:, :4] + residual,
            features=features,
            velocity=velocity,
            frame_count=KEYFRAME_COUNT,
        )


class MiniInterpolator(_MotionAdapter):
    """The motion adapter that generates three frames between two keyframes."""

    config_name = "config.json"

    @register_to_config
    def __init__(self, hidden: tuple[int, ...] = (48, 64, 72)) -> None:
        super().__init__(14 + 2 * PATCH_CHANNELS, 5, hidden)
        self.matcher = _Hourglass(
            2 * PATCH_CHANNELS + math.prod(2 * n + 1 for n in SEARCH_RADII) + 5, 4
        )

    def build_conditioning(
        self, start: ReferenceFrames, stop: ReferenceFrames, encode: EncodeFn
    ) -> tuple[MotionConditioning, list[Tensor]]:
        """Build the conditioning for the frames between `start` and `stop`.

        Also return the successive estimates of the flow to both endpoints: three from the middle
        frame, then one from every frame.
        """
        left = start.pixels
        standardized_pixels = [
            _standardize_pixels(endpoint.pixels, left) for endpoint in (start, stop)
        ]

        def warp_endpoints(flows: Tensor) -> list[Tensor]:
            endpoints = (
                endpoint.repeat_interleave(len(flows) // len(left), 0)
                for endpoint in standardized_pixels
            )
            return list(map(warp_backward, endpoints, flows.detach().chunk(2, 1)))

        def refine_flows(flows: Tensor, time_fraction: Tensor) -> Tensor:
            endpoints = warp_endpoints(flows)
            extra_inputs = (
                *(F.pixel_unshuffle(endpoint, SAMPLES_PER_LATENT) for endpoint in endpoints),
                flows / 4,
                4 * time_fraction - 2,
            )
            return flows + 2 * self.matcher(_compute_cost_volume(*endpoints), *extra_inputs)[0]

        flow_estimates = [
            left.new_zeros(
                len(left), 4, *(n // SAMPLES_PER_LATENT for n in standardized_pixels[0].shape[2:])
            )
        ]
        for _ in range(3):
            flows = flow_estimates[-1].detach()
            flow_estimates.append(refine_flows(flows, torch.full_like(flows[:, :1], 0.5)))
        backward_flow, forward_flow = (
            flow_estimates[-1].detach().repeat_interleave(FRAMES_PER_GAP, 0).chunk(2, 1)
        )
        time_fraction = torch.arange(1, FRAMES_PER_GAP + 1, device=left.device).repeat(
            len(left)
        ) / (FRAMES_PER_GAP + 1)
        time_fraction = time_fraction.view(-1, 1, 1, 1).expand_as(backward_flow[:, :1])
        flows = refine_flows(
            2 * torch.cat([time_fraction * backward_flow, (1 - time_fraction) * forward_flow], 1),
            time_fraction,
        )

        warped_start, warped_stop = map(
            _warp_and_encode, (start, stop), flows.chunk(2, 1), [encode] * 2
        )
        details = (
            F.pixel_unshuffle(endpoint, SAMPLES_PER_LATENT) for endpoint in warp_endpoints(flows)
        )
        velocity = (flows[:, 2:] - flows[:, :2]).detach() / (FRAMES_PER_GAP + 1)
        extra_inputs = velocity, velocity.norm(dim=1, keepdim=True), 4 * time_fraction - 2
        output, features = self.drafter(warped_start, warped_stop, *details, *extra_inputs)
        blend = torch.sigmoid(
            time_fraction.logit() + 4 * output[:, 4:] + 2 * (warped_start - warped_stop)[:, -1:]
        )
        draft = torch.lerp(warped_start[:, :4], warped_stop[:, :4], blend) + output[:, :4]
        return MotionConditioning(draft, features, velocity, frame_count=FRAMES_PER_GAP), [
            *flow_estimates[1:],
            flows,
        ]
