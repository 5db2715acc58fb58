"""FLUX.2 klein, which generates from a prompt and optional reference images.

Its tokens are 2×2 latent patches. Only this module patchifies, so masks and warped noise use the
ordinary latent layout.
"""

import math
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from kgen.core.types import PromptPair
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.components import convert_load_errors
from kgen.models.families.base import Conditioning
from kgen.models.families.flow_matching import FlowMatchingFamily
from kgen.models.loader import ModelManager
from kgen.models.text_encoders.prompt_cache import PromptEmbeds
from kgen.models.text_encoders.qwen import MAX_TOKENS, QwenEncoder

TEXT_ENCODER_LAYERS = 9, 18, 27
# Consecutive reference images are this far apart on the RoPE time axis.
REFERENCE_TIME_OFFSET = 10


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # Training shares the cached tensors.
def _create_position_ids(
    device: torch.device, time: int, height: int, width: int, text_length: int = 1
) -> Tensor:
    axes = map(torch.arange, (height, width, text_length))
    return torch.cartesian_prod(torch.tensor([time]), *axes).to(device)


class Klein(FlowMatchingFamily):
    def __init__(self, checkpoint: Checkpoint, model_manager: ModelManager) -> None:
        super().__init__(checkpoint, model_manager)
        self.denoiser_component = self._create_transformer_component("Flux2Transformer2DModel")
        self.vae_component = self._create_vae_component("AutoencoderKLFlux2")
        self._qwen = QwenEncoder(
            checkpoint,
            model_manager,
            self._get_component_loras("text_encoder"),
            max(TEXT_ENCODER_LAYERS),
            enable_thinking=False,
        )
        self.text_encoder_components = [self._qwen.component]

    def get_prompt_warnings(self, prompts: PromptPair) -> list[str]:
        return self._qwen.get_prompt_warnings(prompts)

    def encode_prompts(self, prompts: list[str]) -> list[PromptEmbeds]:
        """Encode `prompts` with their padding tokens, which the transformer was trained on."""
        batch_hidden_states = (
            self._qwen.compute_hidden_states(prompt, padded=True) for prompt in prompts
        )
        return [
            {"context": torch.cat([hidden_states[index] for index in TEXT_ENCODER_LAYERS], -1)}
            for hidden_states in batch_hidden_states
        ]

    @cached_property
    def _latent_statistics(self) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of each patchified latent channel."""
        with convert_load_errors(self.vae_component.path):
            mean, variance = (
                self.vae_component.weights[f"bn.running_{name}"].float().view(-1, 1, 1)
                for name in ("mean", "var")
            )
        std = (variance + self.vae_config["batch_norm_eps"]).sqrt()
        return mean.to(self.model_manager.device), std.to(self.model_manager.device)

    def encode_pixels(self, pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Encode, then normalize the whole latents, because a VAE tile may start inside a patch."""
        mean, std = self._latent_statistics
        return pixel_shuffle((pixel_unshuffle(super().encode_pixels(pixels), 2) - mean) / std, 2)

    def decode_latents(self, latents: Tensor) -> Tensor:
        mean, std = self._latent_statistics
        return super().decode_latents(pixel_shuffle(pixel_unshuffle(latents, 2) * std + mean, 2))

    def _encode_tile(self, vae: Any, pixels: Tensor, generator: torch.Generator | None) -> Tensor:
        return vae.encode(pixels).latent_dist.mode()

    def _decode_tile(self, vae: Any, latents: Tensor) -> Tensor:
        return vae.decode(latents.to(vae.dtype)).sample

    def sample_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        batch_size, channels, height, width = shape
        patchified_noise = super().sample_noise(
            (batch_size, 4 * channels, height // 2, width // 2), generator
        )
        return pixel_shuffle(patchified_noise, 2)

    def _compute_mu(self, steps: int, shape: tuple[int, ...]) -> float:
        """Return mu from the authors' linear fits at 10 and 200 steps."""
        token_count = math.prod(shape[2:]) // 4
        mu_10_steps, mu_200_steps = (
            8.73809524e-05 * token_count + 1.89833333,
            0.00016927 * token_count + 0.45666666,
        )
        return (
            mu_200_steps
            if token_count > 4300
            else mu_200_steps + (mu_10_steps - mu_200_steps) * (200 - steps) / 190
        )

    def _count_hidden_values(self, conditioning: Conditioning) -> int:
        latent_pixel_count = conditioning.size.pixels // self.latent_space.vae_scale_factor**2
        latent_pixel_count += sum(
            math.prod(image_latents.shape[2:]) for image_latents in conditioning.reference_latents
        )
        config = self.denoiser_config
        hidden_size = config["num_attention_heads"] * config["attention_head_dim"]
        return (latent_pixel_count // 4 + MAX_TOKENS) * hidden_size

    def run_denoiser(
        self,
        latents: Tensor,
        timestep: Tensor,
        batch_embeds: list[PromptEmbeds],
        conditioning: Conditioning,
    ) -> Tensor:
        patchified_latents = [
            pixel_unshuffle(image_latents, 2).expand(len(batch_embeds), -1, -1, -1)
            for image_latents in (latents, *conditioning.reference_latents)
        ]
        tokens = torch.cat([image_latents.flatten(2).mT for image_latents in patchified_latents], 1)
        position_ids = [
            _create_position_ids(
                latents.device, index * REFERENCE_TIME_OFFSET, *image_latents.shape[2:]
            )
            for index, image_latents in enumerate(patchified_latents)
        ]
        (output,) = self._get_captured_denoiser(conditioning, len(batch_embeds))(
            hidden_states=self._to_denoiser_dtype(tokens),
            encoder_hidden_states=torch.stack([embeds["context"] for embeds in batch_embeds]),
            timestep=self._to_denoiser_dtype(timestep.expand(len(batch_embeds))) / 1000,
            img_ids=torch.cat(position_ids),
            txt_ids=_create_position_ids(latents.device, 0, 1, 1, MAX_TOKENS),
            return_dict=False,
        )
        return pixel_shuffle(
            output[:, : len(position_ids[0])].mT.reshape(patchified_latents[0].shape), 2
        )
