"""Animation baseline: Deforum's 3D mode with its web UI defaults, on stock diffusers."""

import math
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import diffusers
import imageio_ffmpeg
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from skimage import exposure

from benchmarks.baselines.diffusers_sdxl import get_weight_variant
from benchmarks.baselines.precision import get_kgen_dtype
from benchmarks.metrics import Flow, Pixels

FOV_DEGREES = 70
NOISE_AMOUNT = 0.065
UNSHARP_AMOUNT = 0.1


@dataclass(frozen=True)
class AnimationSettings:
    prompt: str
    # Maps Deforum's motion keys to their increments per frame.
    motion: dict[str, float] = field(default_factory=dict)
    seed: int = 0
    frame_count: int = 48
    width: int = 256
    height: int = 256
    steps: int = 25
    strength: float = 0.35
    guidance_scale: float = 3
    cadence: int = 1


def _match_colors(image: Pixels, reference: Pixels) -> Pixels:
    image_lab, reference_lab = (
        cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB) for pixels in (image, reference)
    )
    matched = exposure.match_histograms(image_lab, reference_lab, channel_axis=-1)
    return cv2.cvtColor(matched.astype(np.uint8), cv2.COLOR_LAB2RGB)


def _sharpen_and_add_noise(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Apply an unsharp mask, then blend in gray noise modulated by four-octave value noise."""
    sharpened = np.clip(
        (1 + UNSHARP_AMOUNT) * image - UNSHARP_AMOUNT * cv2.GaussianBlur(image, (5, 5), 1), 0, 255
    )
    noise_amplitude = sum(
        0.5**octave * cv2.resize(rng.uniform(-0.5, 0.5, (8 << octave,) * 2), image.shape[1::-1])
        for octave in range(4)
    )
    gray_noise = (
        127.5
        + 127.5
        * rng.standard_normal(image.shape)
        * (np.asarray(noise_amplitude)[..., None] + 1)
        / 2
    )
    return np.clip((1 - NOISE_AMOUNT) * sharpened + NOISE_AMOUNT * gray_noise, 0, 255).astype(
        np.uint8
    )


def _warp_image(image: Pixels, flow: Flow) -> Pixels:
    height, width = image.shape[:2]
    coordinates = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1) + flow
    grid = torch.tensor((2 * coordinates + 1) / (width, height) - 1, dtype=torch.float32)
    source = torch.tensor(image).permute(2, 0, 1)[None].float()
    warped = F.grid_sample(source, grid[None], "bicubic", "border", align_corners=False)
    return warped[0].permute(1, 2, 0).clamp(0, 255).byte().numpy()


class DeforumLoop:
    def __init__(
        self, model: Path, depth: Path, device: str = "cpu", encodes_prompts: bool = True
    ) -> None:
        """Load the pipelines and the depth model.

        If `encodes_prompts` is false, the text encoders are omitted and only timings are
        meaningful.
        """
        dtype = get_kgen_dtype(model, device)
        self._encodes_prompts = encodes_prompts
        omitted_components = (
            {} if encodes_prompts else {"text_encoder": None, "text_encoder_2": None}
        )
        self._txt2img = diffusers.StableDiffusionXLPipeline.from_pretrained(
            model,
            dtype=dtype,
            variant=get_weight_variant(model),
            add_watermarker=False,
            **omitted_components,
        ).to(device)
        self._txt2img.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(
            self._txt2img.scheduler.config
        )
        self._img2img = diffusers.StableDiffusionXLImg2ImgPipeline(
            **self._txt2img.components, add_watermarker=False
        )
        for pipeline in (self._txt2img, self._img2img):
            pipeline.set_progress_bar_config(disable=True)
        self._depth_processor = transformers.DPTImageProcessorPil.from_pretrained(depth)
        self._depth_model = transformers.DPTForDepthEstimation.from_pretrained(depth).to(device)

    @torch.no_grad()
    def _compute_camera_flow(self, image: Pixels, motion: dict[str, float]) -> Flow:
        """Return the H×W×2 backward flow for one frame of camera `motion`.

        As in Deforum, points are placed at (x, y, depth) instead of being unprojected along their
        rays, and the flow is the negated forward displacement.
        """
        height, width = image.shape[:2]
        disparity = self._depth_model(
            **self._depth_processor(image, return_tensors="pt").to(self._depth_model.device)
        ).predicted_depth
        z = 2 - exposure.equalize_hist(cv2.resize(disparity[0].cpu().numpy(), (width, height)))
        x, y = np.meshgrid(np.linspace(-1, 1, width), np.linspace(1, -1, height))
        points = np.stack([x, y, z], -1)
        pitch, yaw, roll = (math.radians(motion.get(f"rotation_3d_{axis}", 0)) for axis in "xyz")
        rotation = cv2.Rodrigues(np.array([pitch, -yaw, roll]))[0]
        moved_points = points @ rotation.T - [
            motion.get(f"translation_{axis}", 0) / 200 for axis in "xyz"
        ]
        shift = moved_points[..., :2] / moved_points[..., 2:] - points[..., :2] / points[..., 2:]
        return (shift / math.tan(math.radians(FOV_DEGREES / 2)) * (-width / 2, height / 2)).astype(
            np.float32
        )

    def _get_prompt_kwargs(self, prompt: str) -> dict[str, Any]:
        if self._encodes_prompts:
            return {"prompt": prompt}
        unet = self._txt2img.unet
        time_embedding_dim = 6 * unet.config.addition_time_embed_dim
        shapes = {
            "prompt_embeds": (1, 77, unet.config.cross_attention_dim),
            "pooled_prompt_embeds": (
                1,
                unet.add_embedding.linear_1.in_features - time_embedding_dim,
            ),
        }
        return {
            key: torch.randn(shape).to(unet.device, unet.dtype) for key, shape in shapes.items()
        }

    def generate_frames(
        self, settings: AnimationSettings, first_frame: Pixels | None = None
    ) -> Iterator[tuple[Pixels, Flow | None]]:
        """Yield each H×W×3 uint8 frame with the camera's backward flow to it (None for frame 0)."""
        rng = np.random.default_rng(settings.seed)
        options = {
            **self._get_prompt_kwargs(settings.prompt),
            "num_inference_steps": settings.steps,
            "guidance_scale": settings.guidance_scale,
        }
        generator = torch.Generator().manual_seed(settings.seed)
        if first_frame is None:
            generated = self._txt2img(
                **options, width=settings.width, height=settings.height, generator=generator
            )
            first_frame = np.array(generated.images[0])
        yield first_frame, None
        previous_keyframe = current_keyframe = first_frame
        for count, index in enumerate(range(1, settings.frame_count, settings.cadence), 1):
            flow = self._compute_camera_flow(current_keyframe, settings.motion)
            init_image = _sharpen_and_add_noise(
                _match_colors(_warp_image(current_keyframe, flow), first_frame), rng
            )
            generated = self._img2img(
                **options,
                image=Image.fromarray(init_image),
                strength=(math.ceil(settings.strength * settings.steps) + 0.5) / settings.steps,
                generator=torch.Generator().manual_seed(settings.seed + count),
            ).images[0]
            previous_keyframe = current_keyframe
            current_keyframe = _match_colors(np.array(generated), first_frame)
            if settings.cadence == 1:
                yield current_keyframe, flow
                continue
            # Warp the last two keyframes and cross-fade between them.
            for offset in range(1, min(settings.cadence, settings.frame_count - index) + 1):
                flow = self._compute_camera_flow(current_keyframe, settings.motion)
                previous_keyframe = _warp_image(previous_keyframe, flow)
                current_keyframe = _warp_image(current_keyframe, flow)
                blend_weight = offset / settings.cadence
                yield (
                    (
                        (1 - blend_weight) * previous_keyframe + blend_weight * current_keyframe
                    ).astype(np.uint8),
                    flow,
                )

    def render_video(self, settings: AnimationSettings, directory: Path) -> None:
        for index, (frame, _) in enumerate(self.generate_frames(settings)):
            Image.fromarray(frame).save(directory / f"{index:06}.png")
        ffmpeg_arguments = (
            "-y -v error -r 24 -i %06d.png -pix_fmt yuv420p -crf 17 -preset slow film.mp4"
        )
        subprocess.run(
            [imageio_ffmpeg.get_ffmpeg_exe(), *ffmpeg_arguments.split()], cwd=directory, check=True
        )
