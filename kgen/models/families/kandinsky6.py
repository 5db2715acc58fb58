"""Kandinsky 6, in which one transformer jointly denoises a shot's video and audio.

The sampling loop receives one flat tensor of shape (1, N, 1): the channels-last video latents,
followed by the audio latents. A distilled model predicts several outputs per latent value, with
shape (1, N, grid_size).
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

from kgen.core.types import PromptPair, Size
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.components import ComponentSpec, convert_load_errors, load_tokenizer
from kgen.models.families.base import Conditioning, sample_posterior
from kgen.models.families.flow_video import FlowVideoFamily
from kgen.models.families.video import AudioWaveform, Shot, Stage
from kgen.models.finite_checks import check_finite
from kgen.models.loader import ModelManager
from kgen.models.schedulers import FlowMatchingScheduler
from kgen.models.text_encoders.prompt_cache import PromptEmbeds
from kgen.models.text_encoders.qwen import get_language_model_warnings, strip_explicit_emphasis
from kgen.models.weights import LazyStateDict

# The exact training template. The misspellings are in the original.
PROMPT_TEMPLATE = (
    "<|im_start|>system\nYou are a promt engineer. Describe the video in detail.\n"
    "Describe how the camera moves or shakes, describe the zoom and view angle, whether it follows "
    "the objects.\nDescribe the location of the video, main characters or objects and their "
    "action.\nDescribe the dynamism of the video and presented actions.\nName the visual style of "
    "the video: whether it is a professional footage, user generated content, some kind of "
    "animation, video game or scren content.\nDescribe the visual effects, postprocessing and "
    "transitions if they are presented in the video.\nPay attention to the order of key actions "
    "shown in the scene.<|im_end|>\n<|im_start|>user\n{}<|im_end|>"
)
TEMPLATE_TOKENS = 129  # Template tokens that precede the prompt.
MAX_TOKENS = 1024  # This excludes TEMPLATE_TOKENS.
CLIP_TOKENS = 77
# The length and stride of the VAE's temporal decoding window, in latent frames.
DECODE_WINDOW = 5
DECODE_STRIDE = 3
VOCODER_BYTES_PER_SAMPLE = 1_500  # Peak activation memory per audio sample.


class Kandinsky6(FlowVideoFamily):
    default_negative_prompt = (
        "Static, 2D cartoon, cartoon, 2d animation, paintings, images, "
        "worst quality, low quality, ugly, deformed, walking backwards"
    )

    def __init__(self, checkpoint: Checkpoint, model_manager: ModelManager) -> None:
        super().__init__(checkpoint, model_manager)
        paths = checkpoint.paths
        self.denoiser_component = self._create_transformer_component("Kandinsky6Transformer3DModel")
        self.vae_component = self._create_vae_component("AutoencoderKLHunyuanVideo")
        self._qwen_component = ComponentSpec(
            paths["text_encoder"],
            "text",
            lambda: transformers.Qwen2_5_VLTextModel,
            build_empty_module=self._build_empty_qwen,
            load_converted_weights=self._load_qwen_layer_weights,
            name="text_encoder",
            half_dtype="bf16",
        )
        self._clip_component = ComponentSpec(
            paths["text_encoder_2"], "text", lambda: transformers.CLIPTextModel
        )
        self.text_encoder_components = [self._qwen_component, self._clip_component]

    def _build_empty_qwen(self) -> nn.Module:
        config: Any = transformers.Qwen2_5_VLConfig(**self.checkpoint.read_config("text_encoder"))
        module: Any = transformers.Qwen2_5_VLTextModel(config.text_config)
        # `_encode_prompt` reads the token embeddings directly from the weights file.
        module.embed_tokens = nn.Identity()
        return module

    def _load_qwen_weights(self) -> LazyStateDict:
        """Return the weights without their key prefix, which varies by transformers version."""
        return LazyStateDict(self._qwen_component.path).rename_keys(
            lambda name: name.removeprefix("model.").removeprefix("language_model.")
        )

    def _load_qwen_layer_weights(self) -> LazyStateDict:
        prefixes = "layers.", "norm."
        return self._load_qwen_weights().rename_keys(
            lambda name: name if name.startswith(prefixes) else None
        )

    def _tokenize_prompt(self, prompt: str, **tokenizer_kwargs: Any) -> Any:
        """Return the token ids of `prompt` inside the template.

        Only the tokenizer is loaded, because the rest of the processor requires torchvision.
        """
        tokenizer = load_tokenizer(transformers.Qwen2Tokenizer, self.checkpoint.paths["tokenizer"])
        return tokenizer(PROMPT_TEMPLATE.format(prompt), **tokenizer_kwargs).input_ids

    def get_prompt_warnings(self, prompts: PromptPair) -> list[str]:
        return get_language_model_warnings(
            self.model.family.title,
            prompts,
            max_tokens=MAX_TOKENS,
            count_tokens=lambda text: len(self._tokenize_prompt(text)) - TEMPLATE_TOKENS,
        )

    def _encode_prompt(self, prompt: str) -> Tensor:
        """Return unpadded prompt embeddings; diffusers pads them and masks every layer instead."""
        token_ids = self._tokenize_prompt(
            strip_explicit_emphasis(prompt),
            max_length=TEMPLATE_TOKENS + MAX_TOKENS,
            truncation=True,
        )
        with convert_load_errors(self._qwen_component.path):
            token_embeds = self._load_qwen_weights()["embed_tokens.weight"][token_ids]
        module = self.model_manager.get_module(self._qwen_component, token_embeds.numel() * 4 * 30)
        token_embeds = token_embeds[None].to(
            self.model_manager.device, next(module.parameters()).dtype
        )
        return module(inputs_embeds=token_embeds, use_cache=False)[0][0, TEMPLATE_TOKENS:]

    def _encode_pooled_prompt(self, prompt: str) -> Tensor:
        tokenizer = load_tokenizer(transformers.CLIPTokenizer, self.checkpoint.paths["tokenizer_2"])
        tokens = tokenizer(
            strip_explicit_emphasis(prompt),
            max_length=CLIP_TOKENS,
            truncation=True,
            return_tensors="pt",
        )
        return self.model_manager.get_module(self._clip_component)(
            **tokens.to(self.model_manager.device)
        ).pooler_output[0]

    def encode_prompts(self, prompts: list[str]) -> list[PromptEmbeds]:
        batch_embeds = list(map(self._encode_prompt, prompts))
        return [
            {"context": prompt_embeds, "pooled": self._encode_pooled_prompt(prompt)}
            for prompt_embeds, prompt in zip(batch_embeds, prompts, strict=True)
        ]

    def _encode_tile(self, vae: Any, pixels: Tensor, generator: torch.Generator | None) -> Tensor:
        distribution = vae.encode(pixels).latent_dist
        return sample_posterior(distribution, generator) * self.vae_config["scaling_factor"]

    def _decode_chunks(self, vae: Any, latents: Tensor) -> Iterator[Tensor]:
        """Decode the same overlapping windows as diffusers, without retaining every frame."""
        latents = (latents / self.vae_config["scaling_factor"]).to(vae.dtype)
        latent_frame_count = latents.shape[2]
        overlap = 4 * (DECODE_WINDOW - DECODE_STRIDE - 1)
        tail = None
        for start in range(0, max(latent_frame_count - 1, 1), DECODE_STRIDE):
            frames = vae.decoder(vae.post_quant_conv(latents[:, :, start : start + DECODE_WINDOW]))
            if tail is not None:
                frames = frames[:, :, 1:]
                blend_weights = torch.arange(overlap).view(-1, 1, 1).to(frames) / overlap
                frames[:, :, :overlap] = torch.lerp(tail, frames[:, :, :overlap], blend_weights)
            output_frame_count = 4 * DECODE_STRIDE + (1 if start == 0 else 0)
            tail = frames[:, :, output_frame_count:]
            yield frames[:, :, :output_frame_count]

    def create_scheduler(
        self, sampler: str, steps: int, strength: float, shape: tuple[int, ...]
    ) -> FlowMatchingScheduler:
        is_distilled = self.scheduler_config.get("_class_name") == "PiflowScheduler"
        scheduler_class = (
            diffusers.PiflowScheduler if is_distilled else diffusers.FlowMatchEulerDiscreteScheduler
        )
        scheduler = scheduler_class.from_config(self.scheduler_config)
        scheduler.set_timesteps(steps)
        return FlowMatchingScheduler(scheduler, strength)

    @cached_property
    def _audio_vae_config(self) -> dict[str, Any] | None:
        assert self.model.video_spec
        return self.checkpoint.read_config("audio_vae") if self.model.video_spec.has_audio else None

    def _split_latents(
        self, flat_latents: Tensor, size: Size, frame_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return video latents (1, T, H, W, C) and audio latents (1, length, C)."""
        _, channels, *grid = self.latent_space.get_shape(size, frame_count)
        video, audio = flat_latents.flatten().tensor_split([channels * math.prod(grid)])
        return video.view(1, *grid, channels), audio.view(
            1, -1, self.denoiser_config["in_audio_dim"]
        )

    def prepare_stage(
        self,
        shot: Shot,
        stage_index: int,
        previous_result: Tensor | None,
        generator: torch.Generator,
    ) -> Stage:
        frame_latents = (
            None
            if shot.first_frame is None
            else self.encode_pixels(shot.first_frame[:, :, None], generator)
        )
        shape = self.latent_space.get_shape(shot.size, shot.frame_count)
        noise = [self.sample_noise((math.prod(shape),), generator)]
        if config := self._audio_vae_config:
            seconds = ((shape[2] - 1) * 4 + 1) / shot.fps
            audio_length = math.ceil(seconds * config["sample_rate"] / (2 * config["hop_length"]))
            noise.append(
                self.sample_noise((audio_length * self.denoiser_config["in_audio_dim"],), generator)
            )
        conditioning = Conditioning(
            shot.size, frame_count=shot.frame_count, frame_latents=frame_latents
        )
        return self._create_stage(shot, conditioning, torch.cat(noise).view(1, -1, 1))

    def run_denoiser(
        self,
        latents: Tensor,
        timestep: Tensor,
        batch_embeds: list[PromptEmbeds],
        conditioning: Conditioning,
    ) -> Tensor:
        (embeds,) = batch_embeds
        video, audio = self._split_latents(latents, conditioning.size, conditioning.frame_count)
        latent_frame_count, channels = video.shape[1], video.shape[-1]
        image_kwargs = {}
        # The reference image is an extra frame with its own token type and frame 0's RoPE position.
        if conditioning.frame_latents is not None:
            video = torch.cat([video, conditioning.frame_latents.movedim(1, -1)], 1)
            frame_indices = torch.arange(latent_frame_count + 1, device=video.device)
            spatial_positions = (
                torch.arange(n // 2, device=video.device) for n in video.shape[2:4]
            )
            image_kwargs = {
                "visual_token_type_ids": frame_indices[None] // latent_frame_count,
                "visual_rope_pos": (frame_indices % latent_frame_count, *spatial_positions),
            }
        # The input has unused conditioning channels, followed by the reference frame's mask.
        if self.denoiser_config["visual_cond"]:
            video = nn.functional.pad(video, (0, channels + 1))
            video[:, latent_frame_count:, ..., -1] = 1
        video_output, *audio_outputs = self._get_captured_denoiser(conditioning, 1)(
            hidden_states=self._to_denoiser_dtype(video),
            audio_hidden_states=self._to_denoiser_dtype(audio) if self._audio_vae_config else None,
            encoder_hidden_states=embeds["context"][None],
            pooled_projections=embeds["pooled"][None],
            timestep=timestep[None].to(video.device, non_blocking=self._is_on_cuda),
            return_dict=False,
            **image_kwargs,
        )
        grid_size = video_output.shape[-1] // channels
        outputs = video_output[:, :latent_frame_count], *audio_outputs
        return torch.cat(
            [
                output.unflatten(-1, (grid_size, -1)).mT.reshape(1, -1, grid_size)
                for output in outputs
            ],
            1,
        )

    def decode_frames(self, shot: Shot, result: Tensor) -> Iterator[Tensor]:
        return self._decode_tiled_frames(
            shot, self._split_latents(result, shot.size, shot.frame_count)[0].movedim(-1, 1)
        )

    def decode_audio(self, shot: Shot, result: Tensor) -> AudioWaveform | None:
        if not (config := self._audio_vae_config):
            return None
        paths = self.checkpoint.paths
        latents = self._split_latents(result, shot.size, shot.frame_count)[1].mT
        decoder = ComponentSpec(paths["audio_vae"], "exact", lambda: diffusers.MMAudioVAE)
        vocoder = ComponentSpec(paths["vocoder"], "exact", lambda: diffusers.MMAudioVocoder)
        latents = check_finite(latents, "denoiser")
        mel = (
            self.model_manager.get_module(decoder).decode(latents / config["scaling_factor"]).sample
        )
        self.model_manager.release_unless_persistent(decoder)
        activation_bytes = VOCODER_BYTES_PER_SAMPLE * mel.shape[-1] * config["hop_length"]
        waveform = self.model_manager.get_module(vocoder, activation_bytes)(mel).sample[0, 0]
        self.model_manager.release_unless_persistent(vocoder)
        return AudioWaveform(check_finite(waveform, "vocoder"), config["sample_rate"])
