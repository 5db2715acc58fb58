"""SDXL: base, refiner and inpainting checkpoints, and `mini`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgen.core.types import PromptPair
from kgen.models.families.base import Conditioning
from kgen.models.families.stable_diffusion import StableDiffusion
from kgen.models.memory_plan import HalfDtype
from kgen.models.text_encoders.clip import apply_token_weights
from kgen.models.text_encoders.prompt_cache import PromptEmbeds

NEGATIVE_AESTHETIC_SCORE = 2.5
DEFAULT_AESTHETIC_SCORE = 6.0


def _concatenate_encoder_outputs(hidden_states: list[Tensor]) -> Tensor:
    """Pad the encoders' outputs to one length and concatenate their features.

    The two tokenizers split "!" differently, so one encoder can have an extra chunk.
    """
    length = max(map(len, hidden_states))
    return torch.cat([pad(states, (0, 0, 0, length - len(states))) for states in hidden_states], 1)


class SDXL(StableDiffusion):
    scaling_factor = 0.13025

    def _get_vae_half_dtype(self) -> HalfDtype:
        """Return bf16 for SDXL's VAE, which overflows in fp16, unless `force_upcast` is off."""
        return "bf16" if self.vae_config["force_upcast"] else "fp16"

    def encode_prompts(self, prompts: list[str]) -> list[PromptEmbeds]:
        hidden_states: list[list[Tensor]] = [[] for _ in prompts]
        for encoder in self.text_encoder_components:
            pooled = []
            for states, prompt in zip(hidden_states, prompts, strict=True):
                output, weights = self._run_clip(encoder, prompt)
                # bigG's mean is near zero, so restoring it would be numerically unstable.
                states.append(
                    apply_token_weights(
                        self._select_hidden_states(output, 2), weights, keep_mean=False
                    )
                )
                # The pooled embedding is the last encoder's output for the first chunk.
                pooled.append(output[0][0])
        return [
            {"context": _concatenate_encoder_outputs(states), "pooled": pooled_embeds}
            for states, pooled_embeds in zip(hidden_states, pooled, strict=True)
        ]

    def _get_negative_embeds(
        self, prompts: PromptPair, positive_embeds: PromptEmbeds
    ) -> PromptEmbeds:
        return super()._get_negative_embeds(prompts, positive_embeds) | {
            "score": torch.tensor(NEGATIVE_AESTHETIC_SCORE)
        }

    def _get_add_time_ids(self, embeds: PromptEmbeds, conditioning: Conditioning) -> list[float]:
        """Return the micro-conditioning values, with each size in (height, width) order."""
        if "framing" in embeds:  # Training supplies micro-conditioning per image.
            return embeds["framing"].tolist()
        micro_conditioning, size = conditioning.micro_conditioning, conditioning.size
        size_and_crop = [
            *(micro_conditioning.original_size or size)[::-1],
            *(micro_conditioning.crop or (0, 0))[::-1],
        ]
        if "text_encoder" in self.checkpoint.paths:
            return [*size_and_crop, *(micro_conditioning.target_size or size)[::-1]]
        score = (
            DEFAULT_AESTHETIC_SCORE
            if micro_conditioning.aesthetic_score is None
            else micro_conditioning.aesthetic_score
        )
        # The refiner takes an aesthetic score instead of the target size.
        return [*size_and_crop, float(embeds.get("score", score))]

    def _get_added_cond_kwargs(
        self, batch_embeds: list[PromptEmbeds], conditioning: Conditioning
    ) -> dict[str, Tensor]:
        time_ids = [self._get_add_time_ids(embeds, conditioning) for embeds in batch_embeds]
        return {
            "text_embeds": torch.stack([embeds["pooled"] for embeds in batch_embeds]),
            # These are always fp32, because bf16 would round the sizes.
            "time_ids": torch.tensor(time_ids, dtype=torch.float32).to(
                self.model_manager.device, non_blocking=self._is_on_cuda
            ),
        }
