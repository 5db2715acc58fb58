"""Wan 2.1 and 2.2: UMT5, one transformer or two experts, and a causal VAE."""

import html
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import diffusers
import ftfy
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad

from kgen.core.retiming import get_nearest_indices
from kgen.core.types import PromptPair, Size
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.components import ComponentSpec, convert_load_errors, load_tokenizer
from kgen.models.families.base import Conditioning
from kgen.models.families.flow_video import FlowVideoFamily
from kgen.models.families.video import Shot, Stage
from kgen.models.loader import ModelManager
from kgen.models.lora.experts import EXPERTS, choose_experts
from kgen.models.schedulers import FlowMatchingScheduler
from kgen.models.text_encoders.prompt_cache import PromptEmbeds
from kgen.models.text_encoders.qwen import get_language_model_warnings, strip_explicit_emphasis
from kgen.models.weights import LazyStateDict
from kgen.recipes.loras import Lora

MAX_TOKENS = 512
# The tied token embedding table. A file has either key, or both.
T5_EMBEDDING_KEYS = "shared.weight", "encoder.embed_tokens.weight"
# The shift that diffusers' conversion script writes for the two-expert models.
PLACEHOLDER_SHIFT = 3


class Wan(FlowVideoFamily):
    default_negative_prompt = (  # With ASCII commas, as after the authors' prompt cleaning.
        "色调艳丽,过曝,静态,细节模糊不清,字幕,风格,作品,画作,画面,静止,整体发灰,最差质量,低质量,"
        "JPEG压缩残留,丑陋的,残缺的,多余的手指,画得不好的手部,画得不好的脸部,畸形的,毁容的,"
        "形态畸形的肢体,手指融合,静止不动的画面,杂乱的背景,三条腿,背景人很多,倒着走"
    )

    def __init__(self, checkpoint: Checkpoint, model_manager: ModelManager) -> None:
        super().__init__(checkpoint, model_manager)
        self._experts = [
            self._create_transformer_component("WanTransformer3DModel", component)
            for component in self.model.family.denoisers
            if component in checkpoint.paths
        ]
        self.denoiser_component = self._experts[0]
        self._half_vae = self._create_vae_component("AutoencoderKLWan")
        # Wan's authors run the VAE in fp32.
        self.vae_component = replace(self._half_vae, role="exact")
        self._t5_component = ComponentSpec(
            checkpoint.paths["text_encoder"], "text", lambda: transformers.UMT5EncoderModel,
            self._build_empty_t5, self._load_t5_weights, "text_encoder",
            self._get_component_loras("text_encoder"),
            half_dtype="bf16",
        )  # fmt: skip
        self.text_encoder_components = [self._t5_component]

    def _get_component_loras(self, component: str) -> tuple[Lora, ...]:
        loras = super()._get_component_loras(component)
        if "transformer_2" not in self.checkpoint.paths or component not in EXPERTS:
            return loras
        return tuple(lora for lora in loras if component in choose_experts(lora))

    def _build_empty_t5(self) -> nn.Module:
        config = transformers.UMT5Config(**self.checkpoint.read_config("text_encoder"))
        module: Any = transformers.UMT5EncoderModel(config)
        # The embedding table has a billion values, so token embeddings are read from the file.
        module.shared = module.encoder.embed_tokens = nn.Identity()
        return module

    def _load_t5_weights(self) -> LazyStateDict:
        return LazyStateDict(self._t5_component.path).rename_keys(
            lambda name: None if name in T5_EMBEDDING_KEYS else name
        )

    def _tokenize_prompt(self, prompt: str, **options: Any) -> list[int]:
        tokenizer = load_tokenizer(transformers.T5Tokenizer, self.checkpoint.paths["tokenizer"])
        text = " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
        return tokenizer(text, **options).input_ids

    def get_prompt_warnings(self, prompts: PromptPair) -> list[str]:
        return get_language_model_warnings(
            self.model.family.title,
            prompts,
            MAX_TOKENS,
            lambda text: len(self._tokenize_prompt(text)),
        )

    def _encode_prompt(self, prompt: str) -> Tensor:
        token_ids = self._tokenize_prompt(
            strip_explicit_emphasis(prompt), max_length=MAX_TOKENS, truncation=True
        )
        with convert_load_errors(self._t5_component.path):
            weights = LazyStateDict(self._t5_component.path)
            name = next(
                (name for name in T5_EMBEDDING_KEYS if name in weights.element_counts),
                T5_EMBEDDING_KEYS[0],
            )
            token_embeds = weights[name][token_ids]
        module = self.model_manager.get_module(self._t5_component, token_embeds.numel() * 4 * 50)
        token_embeds = token_embeds[None].to(
            self.model_manager.device, next(module.parameters()).dtype
        )
        return module(inputs_embeds=token_embeds)[0][0]

    def encode_prompts(self, prompts: list[str]) -> list[PromptEmbeds]:
        return [{"context": self._encode_prompt(prompt)} for prompt in prompts]

    @cached_property
    def _latent_statistics(self) -> tuple[Tensor, ...]:
        """The mean and standard deviation of each latent channel."""
        values = (self.vae_config[key] for key in ("latents_mean", "latents_std"))
        return tuple(
            torch.tensor(channel_values, device=self.model_manager.device).view(-1, 1, 1, 1)
            for channel_values in values
        )

    def _encode_tile(self, vae: Any, pixels: Tensor, generator: torch.Generator | None) -> Tensor:
        mean, std = self._latent_statistics
        return (vae.encode(pixels).latent_dist.mode() - mean) / std

    def _decode_chunks(self, vae: Any, latents: Tensor) -> Iterator[Tensor]:
        """Run the loop of diffusers' `decode`, which cannot yield frames incrementally."""
        from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

        mean, std = self._latent_statistics
        latents = vae.post_quant_conv((latents * std + mean).to(vae.dtype))
        feature_cache = [None for layer in vae.decoder.modules() if isinstance(layer, nn.Conv3d)]
        for index, latent_frame in enumerate(latents.split(1, 2)):
            frames = vae.decoder(
                latent_frame, feat_cache=feature_cache, feat_idx=[0], first_chunk=index == 0
            )
            yield unpatchify(frames, self.vae_config.get("patch_size") or 1)

    def fit_vae_precision(self, size: Size, tile_pixels: int) -> str | None:
        required_bytes = self.model_manager.get_resident_bytes(self.vae_component)
        required_bytes += torch.float32.itemsize * self._memory_estimate.estimate_decoding(
            size, tile_pixels
        )
        half_dtype = self.model_manager.get_dtype(self._half_vae)
        if required_bytes <= self.model_manager.budget_bytes or half_dtype == torch.float32:
            return None
        self.vae_component = self._half_vae
        return (
            f"the VAE runs in bf16, since fp32 needs {required_bytes / 1e9:.1f} GB at {size} and "
            f"{self.model_manager.budget_bytes / 1e9:.1f} GB are available"
        )

    def get_default_shift(self) -> float | None:
        """Replace only the placeholder. Any other value is from `--shift` or from a fine-tune."""
        assert self.model.video_spec
        is_placeholder = self._get_config_shift() == PLACEHOLDER_SHIFT
        is_overridden = "shift" in self.model.scheduler_overrides
        return self.model.video_spec.shift if is_placeholder and not is_overridden else None

    def _get_config_shift(self) -> float:
        return self.scheduler_config.get("flow_shift") or self.scheduler_config["shift"]

    def _create_shot_schedule(self, shot: Shot, shape: tuple[int, ...]) -> FlowMatchingScheduler:
        return self.create_scheduler(shot.sampler, shot.steps, 1, shape, shift=shot.shift)

    def create_scheduler(
        self,
        sampler: str,
        steps: int,
        strength: float,
        shape: tuple[int, ...],
        shift: float | None = None,
    ) -> FlowMatchingScheduler:
        config, shift = self.scheduler_config, shift or self._get_config_shift()
        if sampler == "euler":
            scheduler: Any = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
            scheduler.set_timesteps(sigmas=[1 - step / steps for step in range(steps)])
        else:
            scheduler = diffusers.UniPCMultistepScheduler.from_config(
                config, flow_shift=shift, use_flow_sigmas=True, prediction_type="flow_prediction"
            )
            scheduler.set_timesteps(steps)
        return FlowMatchingScheduler(scheduler, strength)

    @property
    def _has_image_channels(self) -> bool:
        """Whether the first frame is extra input channels, or replaces the first latent frame."""
        return self.denoiser_config["in_channels"] > self.latent_space.channels

    def _encode_given_frames(self, shot: Shot, latent_frame_count: int) -> Tensor:
        assert shot.first_frame is not None
        if not self._has_image_channels:
            return self.encode_pixels(shot.first_frame[:, :, None])
        pixels = pad(shot.first_frame[:, :, None], (0, 0, 0, 0, 0, 4 * (latent_frame_count - 1)))
        if shot.last_frame is not None:
            pixels[:, :, -1] = shot.last_frame
        padded_latents = self.encode_pixels(pixels)
        # The mask has a channel for each of a latent frame's four frames. Frame 0 fills all four.
        frame_mask = torch.zeros_like(padded_latents[:, :4])
        frame_mask[:, :, 0] = 1
        if shot.last_frame is not None:
            frame_mask[:, -1, -1] = 1
        return torch.cat([frame_mask, padded_latents], 1)

    def _insert_first_frame(self, latents: Tensor, conditioning: Conditioning) -> Tensor:
        if self._has_image_channels or conditioning.frame_latents is None:
            return latents
        return torch.cat([conditioning.frame_latents, latents[:, :, 1:]], 2)

    def prepare_stage(
        self,
        shot: Shot,
        stage_index: int,
        previous_result: Tensor | None,
        generator: torch.Generator,
    ) -> Stage:
        shape = self.latent_space.get_shape(shot.size, shot.frame_count)
        frame_latents = (
            None if shot.first_frame is None else self._encode_given_frames(shot, shape[2])
        )
        conditioning = Conditioning(
            shot.size, frame_count=shot.frame_count, frame_latents=frame_latents
        )
        stage = self._create_stage(shot, conditioning, self.sample_noise(shape, generator))
        return stage._replace(
            postprocess=lambda latents: self._insert_first_frame(latents, conditioning)
        )

    def run_denoiser(
        self,
        latents: Tensor,
        timestep: Tensor,
        batch_embeds: list[PromptEmbeds],
        conditioning: Conditioning,
    ) -> Tensor:
        (embeds,) = batch_embeds
        timesteps = timestep[None].to(latents.device, non_blocking=self._is_on_cuda)
        latents = self._insert_first_frame(latents, conditioning)
        if conditioning.frame_latents is not None and self._has_image_channels:
            latents = torch.cat([latents, conditioning.frame_latents], 1)
        # The first frame's tokens are free of noise, so their timestep is 0.
        elif conditioning.frame_latents is not None:
            tokens = latents[0, 0, :, ::2, ::2]
            timesteps = timesteps.repeat(1, tokens.numel())
            timesteps[:, : tokens[0].numel()] = 0
        is_low_noise = timestep < self.expert_boundary
        # The transformer was trained to attend to the zero padding too.
        prompt_embeds = pad(embeds["context"], (0, 0, 0, MAX_TOKENS - len(embeds["context"])))
        module = self._get_captured_denoiser(conditioning, 1, self._experts[bool(is_low_noise)])
        return module(
            self._to_denoiser_dtype(latents), timesteps, prompt_embeds[None], return_dict=False
        )[0]

    def decode_frames(self, shot: Shot, result: Tensor) -> Iterator[Tensor]:
        frames = self._decode_tiled_frames(shot, result)
        if shot.last_frame is None:
            return frames
        # Wan generates 4k+1 frames. The surplus is dropped at even intervals, to keep the last.
        indices = set(get_nearest_indices(4 * result.shape[2] - 3, shot.frame_count))
        return (frame for index, frame in enumerate(frames) if index in indices)
