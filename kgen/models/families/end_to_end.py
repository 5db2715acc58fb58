"""The base of the families that run their own sampling loop, from a prompt to pixels.

kgen's loop, and whatever wraps its denoiser, does not apply to them.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from kgen.core.stage_timer import measure_stage
from kgen.core.types import PromptPair, Size
from kgen.errors import InputError, KgenError, is_out_of_memory
from kgen.media.images import flatten_alpha, resize_and_center_crop
from kgen.models.families.video import AudioWaveform, Shot, VideoFamily

# Receives the encoded image, the sampled noise, and the ratio of signal to noise at which the two
# are mixed. Returns the noise to use, in the same shape.
type NoiseHook = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class GenerationRequest:
    task: Literal["txt2img", "img2img", "edit", "inpaint", "txt2vid", "img2vid"]
    prompts: PromptPair
    size: Size  # A multiple of the model's `size_multiple`.
    steps: int
    guidance_scale: float
    generator: torch.Generator
    on_step: Callable[[int, int], None] | None = None
    images: tuple[Image.Image, ...] = ()  # The input image, and then any references.
    mask: Image.Image | None = None  # White where to generate.
    last_image: Image.Image | None = None
    strength: float = 1
    frame_count: int = 1
    fps: float | None = None
    noise_hook: NoiseHook | None = None  # Not every model calls it.


def install_noise_hook(scheduler: Any, hook: NoiseHook) -> None:
    """Call `hook` whenever this diffusers `scheduler` adds noise to latents."""
    name, noise_index = (
        ("scale_noise", 1) if hasattr(scheduler, "scale_noise") else ("add_noise", 0)
    )
    original: Any = getattr(scheduler, name, None)

    def add_noise(latents: Tensor, *arguments: Tensor) -> Tensor:
        def mix_noise(signal: Tensor, noise: Tensor) -> Tensor:
            return original(signal, *arguments[:noise_index], noise, *arguments[noise_index + 1 :])

        ones = torch.ones_like(latents, dtype=torch.float32)
        signal_to_noise = (mix_noise(ones, 0 * ones) / mix_noise(0 * ones, ones)).mean()
        return mix_noise(latents, hook(latents, arguments[noise_index], signal_to_noise))

    if original:
        setattr(scheduler, name, add_noise)


@dataclass
class _StepReporter:
    """Calls `on_step` at most `step_count` times, since a model may round its steps otherwise."""

    on_step: Callable[[int, int], None] | None
    step_count: int
    completed_steps: int = 0
    error: Exception | None = None  # With which `on_step` cancelled the job.

    def __call__(self) -> None:
        if self.on_step and self.completed_steps < self.step_count:
            self.completed_steps += 1
            try:
                self.on_step(self.completed_steps, self.step_count)
            except Exception as error:
                self.error = error
                raise


class EndToEndFamily(VideoFamily):
    """Its latents are private, so `encode_pixels` and `decode_latents` return their input."""

    _audio: AudioWaveform | None = None  # Of the latest shot.

    @abstractmethod
    def _run_model(
        self, request: GenerationRequest, report_step: Callable[[], Any]
    ) -> tuple[list[Image.Image], AudioWaveform | None]:
        """Return the frames and any audio, in whatever size and length the model gives."""

    def count_steps(self, steps: int, strength: float) -> int:
        return math.ceil(steps * strength)

    def generate_frames(
        self, request: GenerationRequest
    ) -> tuple[list[Image.Image], AudioWaveform | None]:
        """Return `request.frame_count` RGB images of `request.size`, and any audio."""
        reporter = _StepReporter(request.on_step, self.count_steps(request.steps, request.strength))
        try:
            with measure_stage("denoising"):
                frames, audio = self._run_model(request, reporter)
        # The model's code has no common exception class.
        except Exception as error:
            if error is reporter.error or isinstance(error, KgenError) or is_out_of_memory(error):
                raise
            error_class = InputError if isinstance(error, ValueError) else KgenError
            reason = " ".join(str(error).split())[:300] or type(error).__name__
            raise error_class(f"{self.model.name} cannot run this job: {reason}") from error
        for _ in range(reporter.step_count):
            reporter()
        if len(frames) < request.frame_count:
            raise KgenError(
                f"{self.model.name} made {len(frames)} of {request.frame_count} frames; "
                "try another --frames"
            )
        # Some models choose their own size. A stretch keeps the result aligned with its input.
        resize: Any = Image.Image.resize if request.images else resize_and_center_crop
        frames = frames[: request.frame_count]
        return [resize(flatten_alpha(frame), request.size) for frame in frames], audio

    def generate_shot(self, request: GenerationRequest) -> Tensor:
        """Return the T×H×W×3 uint8 result that `decode_frames` takes."""
        frames, self._audio = self.generate_frames(request)
        if self._audio and request.fps:
            # Audio that ended early would shift that of the next shot.
            samples, sample_rate = self._audio
            silence_length = math.ceil(len(frames) * sample_rate / request.fps) + 1 - len(samples)
            silence = samples.new_zeros(max(silence_length, 0), *samples.shape[1:])
            self._audio = AudioWaveform(torch.cat([samples, silence]), sample_rate)
        return torch.from_numpy(np.stack([np.asarray(frame) for frame in frames]))

    def decode_frames(self, shot: Shot, result: Tensor) -> Iterator[Tensor]:
        for frame in result:
            yield frame.to(self.model_manager.device).permute(2, 0, 1)[None] / 127.5 - 1

    def decode_audio(self, shot: Shot, result: Tensor) -> AudioWaveform | None:
        return self._audio

    def precompute_prompt_embeds(
        self,
        all_prompts: Iterable[PromptPair],
        size: Size,
        prefetch_prompts: Iterable[PromptPair] = (),
    ) -> None:
        """Only check memory, since `generate_frames` encodes its own prompts."""
        for component in (self.denoiser_component, *self.text_encoder_components):
            self.model_manager.check_memory(component)

    def encode_pixels(self, pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return pixels

    def decode_latents(self, latents: Tensor) -> Tensor:
        return latents

    def _reject_step_access(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"{self.model.name} runs its own sampling loop, but this job needs kgen's; "
            "choose a model that `kgen list models` marks as native"
        )

    encode_prompts = create_scheduler = run_denoiser = prepare_stage = _reject_step_access
    _encode_tile = _decode_tile = _estimate_activation_bytes = _reject_step_access
