"""Kandinsky 3: the Flan-UL2 text encoder, the UNets, and the MoVQ autoencoder."""

from functools import cached_property
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

from kgen.core.types import PromptPair
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.components import ComponentSpec, load_tokenizer
from kgen.models.families.base import Conditioning, InpaintConditioning
from kgen.models.families.kandinsky3_original_format import OriginalUNetCheckpoint
from kgen.models.families.unet import UNetFamily
from kgen.models.loader import ModelManager
from kgen.models.text_encoders.prompt_cache import PromptEmbeds
from kgen.models.weights import LazyStateDict
from kgen.recipes.prompts.emphasis import has_emphasis, strip_emphasis

MAX_TOKENS = 128  # This includes the EOS token.
PROMPT_BATCH_SIZE = 16  # An offloaded encoder is read from disk once per batch.
T5_ACTIVATION_BYTES = 600_000_000


def _get_sequence_length(token_count: int) -> int:
    """Return `token_count` plus the one padding position that the UNet was trained with.

    The length affects the output, because the UNet averages over masked positions too.
    """
    return min(token_count + 1, MAX_TOKENS)


class Kandinsky(UNetFamily):
    def __init__(self, checkpoint: Checkpoint, model_manager: ModelManager) -> None:
        super().__init__(checkpoint, model_manager, "movq")
        paths = checkpoint.paths
        self._original_unet = original_unet = (
            OriginalUNetCheckpoint(paths["weights"], paths["projection"])
            if self.model.original_checkpoint
            else None
        )
        self.denoiser_component = ComponentSpec(
            paths.get("weights", paths["unet"]),
            "denoiser",
            lambda: diffusers.Kandinsky3UNet,
            build_empty_module=lambda: (
                original_unet.build_empty_module
                if original_unet
                else diffusers.Kandinsky3UNet.from_config
            )(self.denoiser_config),
            load_converted_weights=(lambda: LazyStateDict.from_tensors(original_unet.state_dict))
            if original_unet
            else None,
            fast=checkpoint.fast,
        )
        # MoVQ runs in fp32, because its authors report failures in half precision.
        self.vae_component = ComponentSpec(paths["movq"], "exact", lambda: diffusers.VQModel)
        self.text_encoder_components = [
            ComponentSpec(
                paths["text_encoder"],
                "text",
                lambda: transformers.T5EncoderModel,
                build_empty_module=self._build_empty_t5,
            )
        ]
        self.has_inpaint_channels = bool(original_unet and original_unet.in_channels == 9)

    def _build_empty_t5(self) -> nn.Module:
        encoder: Any = transformers.T5EncoderModel(
            transformers.T5Config(**self.checkpoint.read_config("text_encoder"))
        )
        # The tied embedding table is loaded once, under the key that the checkpoint uses.
        if "shared.weight" in self.text_encoder_components[0].weights.element_counts:
            encoder.encoder.embed_tokens = nn.Identity()
        else:
            encoder.shared = nn.Identity()
        return encoder

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(transformers.T5Tokenizer, self.checkpoint.paths["tokenizer"])

    def get_prompt_warnings(self, prompts: PromptPair) -> list[str]:
        warnings = []
        max_tokens = MAX_TOKENS - 1
        limit_message = f"reads {max_tokens} tokens of a prompt"
        if any(map(has_emphasis, filter(None, prompts))):
            warnings.append("Kandinsky takes no weights or BREAKs, so it reads only the words")
        for text in map(strip_emphasis, filter(None, prompts)):
            tokens = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            token_ids, spans = tokens.input_ids, tokens.offset_mapping
            if len(token_ids) > max_tokens:
                warnings.append(
                    f"Kandinsky {limit_message}; this did not fit: "
                    f"{text[spans[max_tokens][0] :].strip()}"
                )
            unknown_characters = [
                text[start:end]
                for token, (start, end) in zip(token_ids[:max_tokens], spans, strict=False)
                if token == self._tokenizer.unk_token_id
            ]
            if unknown_characters:
                warnings.append(
                    "Kandinsky cannot read these characters: "
                    f"{' '.join(dict.fromkeys(unknown_characters))}"
                )
            max_tokens = min(max_tokens, _get_sequence_length(len(token_ids) + 1))
            limit_message = "reads a negative prompt only as far as the prompt is long"
        return warnings

    def encode_prompts(self, prompts: list[str]) -> list[PromptEmbeds]:
        encoder = self.model_manager.get_module(
            self.text_encoder_components[0],
            min(T5_ACTIVATION_BYTES, self.model_manager.budget_bytes // 8),
        )
        prompt_embeds = []
        embed_tokens = encoder.shared
        if isinstance(embed_tokens, nn.Identity):
            embed_tokens = encoder.encoder.embed_tokens
        for start in range(0, len(prompts), PROMPT_BATCH_SIZE):
            # Padding to a fixed length makes each embedding independent of the rest of the batch.
            batch = self._tokenizer(
                list(map(strip_emphasis, prompts[start : start + PROMPT_BATCH_SIZE])),
                padding="max_length", max_length=MAX_TOKENS, truncation=True, return_tensors="pt",
            )  # fmt: skip
            token_ids = batch.input_ids.to(self.model_manager.device)
            mask = batch.attention_mask.to(self.model_manager.device)
            hidden_states = encoder(inputs_embeds=embed_tokens(token_ids), attention_mask=mask)[0]
            lengths = batch.attention_mask.sum(1).tolist()
            prompt_embeds += [
                {"context": embeds[:length]}
                for embeds, length in zip(hidden_states, lengths, strict=True)
            ]
        return prompt_embeds

    def _encode_tile(self, vae: Any, pixels: Tensor, generator: torch.Generator | None) -> Tensor:
        # MoVQ latents are not scaled, regardless of the config's `scaling_factor`.
        return vae.encode(pixels).latents

    def _decode_tile(self, vae: Any, latents: Tensor) -> Tensor:
        return vae.decode(latents, force_not_quantize=True).sample

    def _build_padded_embeds(self, text: str | None, sequence_length: int) -> PromptEmbeds:
        """Return prompt embeddings padded to `sequence_length`, and their attention mask."""
        if text is not None:
            token_embeds = self.get_prompt_embeds(text)["context"][:sequence_length]
            token_embeds = (
                self._original_unet.project_prompt_embeds(token_embeds)
                if self._original_unet
                else token_embeds
            )
        elif self._original_unet:
            # Zero padding would change the UNet's average, so the null token is repeated instead.
            token_embeds = self._original_unet.null_token.expand(sequence_length, -1)
        else:
            token_embeds = torch.zeros(0, self.denoiser_config["encoder_hid_dim"])
        prompt_embeds = nn.functional.pad(
            self._to_denoiser_dtype(token_embeds), (0, 0, 0, sequence_length - len(token_embeds))
        )
        mask = torch.arange(sequence_length, device=prompt_embeds.device) < len(token_embeds)
        return {"context": prompt_embeds, "mask": mask}

    def _get_positive_embeds(self, prompts: PromptPair) -> PromptEmbeds:
        return self._build_padded_embeds(
            prompts.prompt,
            _get_sequence_length(len(self.get_prompt_embeds(prompts.prompt)["context"])),
        )

    def _get_negative_embeds(
        self, prompts: PromptPair, positive_embeds: PromptEmbeds
    ) -> PromptEmbeds:
        return self._build_padded_embeds(prompts.negative, len(positive_embeds["context"]))

    def _get_microbatch_size(
        self, batch_embeds: list[PromptEmbeds], conditioning: Conditioning
    ) -> int:
        # Prompts of different lengths run separately, because padding would change the images.
        has_equal_lengths = len({len(embeds["context"]) for embeds in batch_embeds}) == 1
        return super()._get_microbatch_size(batch_embeds, conditioning) if has_equal_lengths else 1

    def _get_inpaint_channels(self, inpaint: InpaintConditioning) -> list[Tensor]:
        # Kandinsky's mask is 1 where the image is preserved.
        return [1 - inpaint.mask, inpaint.masked_image_latents]

    def _build_model_kwargs(
        self, batch_embeds: list[PromptEmbeds], conditioning: Conditioning
    ) -> dict[str, Any]:
        return {
            "encoder_hidden_states": torch.stack([embeds["context"] for embeds in batch_embeds]),
            "encoder_attention_mask": torch.stack([embeds["mask"] for embeds in batch_embeds]),
        }
