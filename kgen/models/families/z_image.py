"""Z-Image. Its time runs from noise at 0 to the image at 1, so its velocity is negated."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kgen.core.types import PromptPair, Size
from kgen.errors import InputError
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.families.base import Conditioning, sample_posterior
from kgen.models.families.flow_matching import FlowMatchingFamily
from kgen.models.loader import ModelManager
from kgen.models.text_encoders.prompt_cache import PromptEmbeds
from kgen.models.text_encoders.qwen import MAX_TOKENS, QwenEncoder

TOKEN_PIXELS = 16  # Pixels per side of one token.


class ZImage(FlowMatchingFamily):
    def __init__(self, checkpoint: Checkpoint, model_manager: ModelManager) -> None:
        super().__init__(checkpoint, model_manager)
        self.denoiser_component = self._create_transformer_component("ZImageTransformer2DModel")
        self.vae_component = self._create_vae_component("AutoencoderKL")
        loras = self._get_component_loras("text_encoder")
        self._qwen = QwenEncoder(
            checkpoint, model_manager, loras, layer_count=-1, enable_thinking=True
        )
        self.text_encoder_components = [self._qwen.component]

    def get_prompt_warnings(self, prompts: PromptPair) -> list[str]:
        return self._qwen.get_prompt_warnings(prompts)

    def encode_prompts(self, prompts: list[str]) -> list[PromptEmbeds]:
        return [
            {"context": self._qwen.compute_hidden_states(prompt, padded=False)[-1]}
            for prompt in prompts
        ]

    def precompute_prompt_embeds(
        self,
        all_prompts: Iterable[PromptPair],
        size: Size,
        prefetch_prompts: Iterable[PromptPair] = (),
    ) -> None:
        # The size of the RoPE table limits the resolution.
        max_side = TOKEN_PIXELS * min(self.denoiser_config["axes_lens"][1:])
        if max(size) > max_side:
            raise InputError(
                f"{self.model.name} generates up to {max_side} pixels per side; lower --size"
            )
        super().precompute_prompt_embeds(all_prompts, size, prefetch_prompts)

    def _encode_tile(self, vae: Any, pixels: Tensor, generator: torch.Generator | None) -> Tensor:
        latents = sample_posterior(vae.encode(pixels).latent_dist, generator)
        return (latents - vae.config.shift_factor) * vae.config.scaling_factor

    def _decode_tile(self, vae: Any, latents: Tensor) -> Tensor:
        latents = latents / vae.config.scaling_factor + vae.config.shift_factor
        return vae.decode(latents.to(vae.dtype)).sample

    def _compute_mu(self, steps: int, shape: tuple[int, ...]) -> float:
        """Return mu for a fine-tune with dynamic shifting. The published shift is fixed."""
        config = self.scheduler_config
        token_count = math.prod(shape[2:]) // 4
        base_seq_len, max_seq_len = (
            config.get("base_image_seq_len", 256),
            config.get("max_image_seq_len", 4096),
        )
        base_shift, max_shift = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        return base_shift + (max_shift - base_shift) * (token_count - base_seq_len) / (
            max_seq_len - base_seq_len
        )

    def _count_hidden_values(self, conditioning: Conditioning) -> int:
        return (conditioning.size.pixels // TOKEN_PIXELS**2 + MAX_TOKENS) * self.denoiser_config[
            "dim"
        ]

    def run_denoiser(
        self,
        latents: Tensor,
        timestep: Tensor,
        batch_embeds: list[PromptEmbeds],
        conditioning: Conditioning,
    ) -> Tensor:
        # The transformer takes a list of (C, 1, H, W) latents.
        single_frame_latents = list(self._to_denoiser_dtype(latents)[:, :, None])
        timestep = timestep.to(latents.device, non_blocking=self._is_on_cuda)
        (output,) = self._get_captured_denoiser(conditioning, len(batch_embeds))(
            single_frame_latents,
            (1000 - timestep.expand(len(batch_embeds))) / 1000,
            [embeds["context"] for embeds in batch_embeds],
            return_dict=False,
        )
        return -torch.stack(output)[:, :, 0]
