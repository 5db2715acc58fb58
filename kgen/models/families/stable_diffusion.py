"""Stable Diffusion 1.5, which is also the base class of SDXL."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
import torch
import transformers
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from kgen.core.denoising import DenoiseFn
from kgen.core.types import PromptPair
from kgen.errors import InputError
from kgen.models.checkpoints import single_file
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.checkpoints.configs import read_json
from kgen.models.checkpoints.loras import count_target_layers
from kgen.models.components import ComponentSpec, load_tokenizer
from kgen.models.families.base import Conditioning, sample_posterior
from kgen.models.families.image_prompt import ImagePrompt, install_image_prompt_processors
from kgen.models.families.unet import UNetFamily
from kgen.models.loader import ModelManager
from kgen.models.memory_plan import HalfDtype, Role
from kgen.models.text_encoders.clip import (
    apply_token_weights,
    inject_token_embeds,
    tokenize_in_chunks,
)
from kgen.models.text_encoders.prompt_cache import PromptEmbeds
from kgen.models.text_encoders.textual_inversion import TextualInversionSet
from kgen.models.weights import LazyStateDict
from kgen.recipes.prompts.emphasis import get_emphasis_warnings, strip_emphasis

_VAE_CLASSES = "AutoencoderKL", "AutoencoderTiny"
_CLIP_CLASSES = {"text_encoder": "CLIPTextModel", "text_encoder_2": "CLIPTextModelWithProjection"}


class StableDiffusion(UNetFamily):
    # The default for a single-file checkpoint, which has no config.
    scaling_factor = 0.18215
    image_prompt: ImagePrompt | None = None  # The job's `--reference` images, encoded.

    def __init__(self, checkpoint: Checkpoint, model_manager: ModelManager) -> None:
        super().__init__(checkpoint, model_manager)
        # diffusers' pipelines also disable clipping, because these latents far exceed [-1, 1].
        self.scheduler_config |= {"clip_sample": False, "thresholding": False}
        config = self.vae_config
        if config.get("_class_name") not in _VAE_CLASSES or config["latent_channels"] != 4:
            raise InputError(f"{checkpoint.paths['vae']} is not a Stable Diffusion VAE")
        self._is_tiny_vae = config["_class_name"] == "AutoencoderTiny"
        self.denoiser_component = self._create_component(
            "unet", "denoiser", lambda: diffusers.UNet2DConditionModel
        )
        vae = self._create_component(
            "vae",
            "autoencoder",
            lambda: diffusers.AutoencoderTiny if self._is_tiny_vae else diffusers.AutoencoderKL,
        )
        self.vae_component = replace(
            vae,
            half_dtype=self._get_vae_half_dtype(),
            in_large_model=self.denoiser_component.is_large,
        )
        self.text_encoder_components = [
            self._create_component(component, "text", partial(getattr, transformers, name))
            for component, name in _CLIP_CLASSES.items()
            if component in checkpoint.paths
        ]
        hidden_sizes = {
            encoder.name: checkpoint.read_config(encoder.name)["hidden_size"]
            for encoder in self.text_encoder_components
            if checkpoint.textual_inversions
        }
        self._textual_inversions = TextualInversionSet(checkpoint.textual_inversions, hidden_sizes)
        self.has_inpaint_channels = self.denoiser_config["in_channels"] == 9

        mean, std = (
            torch.tensor(config.get(name) or [default], device=model_manager.device).view(
                1, -1, 1, 1
            )
            for name, default in (("latents_mean", 0.0), ("latents_std", 1.0))
        )
        self._latent_mean = mean
        has_config = checkpoint.paths["vae"].is_dir()
        scaling_factor = config["scaling_factor"] if has_config else self.scaling_factor
        self._latent_scale = std / scaling_factor

    def _get_vae_half_dtype(self) -> HalfDtype:
        return "fp16"

    def _create_component(
        self, component: str, role: Role, get_class: Callable[[], Any]
    ) -> ComponentSpec:
        paths = self.checkpoint.paths
        standalone_weights = paths.get("weights") if component == "unet" else None
        path = standalone_weights or paths[component]

        def build_empty_module() -> nn.Module:
            config, module_class = self.checkpoint.read_config(component), get_class()
            if role == "text":
                return module_class(transformers.CLIPTextConfig(**config))
            return module_class.from_config(config)

        def load_weights() -> LazyStateDict:
            from kgen.models.families.single_file_tensors import load_component_tensors

            return (
                LazyStateDict(path)
                if standalone_weights
                else LazyStateDict.from_tensors(load_component_tensors(path, component))
            )

        return ComponentSpec(
            path,
            role,
            get_class,
            build_empty_module=build_empty_module
            if path.is_file() or component == "unet"
            else None,
            load_converted_weights=load_weights if path.is_file() else None,
            name=component,
            loras=tuple(
                lora for lora in self.checkpoint.loras if component in count_target_layers(lora)
            ),
            fast=self.checkpoint.fast and role == "denoiser",
        )

    def get_prompt_warnings(self, prompts: PromptPair) -> list[str]:
        texts = list(filter(None, prompts))
        paths = self.checkpoint.paths
        warnings = [warning for text in texts for warning in get_emphasis_warnings(text)]
        if paths["unet"].is_file() and (unused_keys := single_file.get_unused_keys(paths["unet"])):
            warnings.append(
                f"{paths['unet'].name} holds {len(unused_keys)} tensors that belong to none of its "
                f"components and are not used, such as {unused_keys[0]}"
            )
        warnings += [
            f"the embedding {name} does nothing where no prompt names it; write embedding:{name}"
            for name in self._textual_inversions.get_unused_names(texts)
        ]
        vocabulary_path = paths["scheduler"].with_name("words.json")
        if paths["scheduler"].is_dir() and vocabulary_path.exists():
            vocabulary = set(read_json(vocabulary_path, list))
            plain_texts = (
                strip_emphasis(self._textual_inversions.remove_triggers(text)) for text in texts
            )
            prompt_words = re.findall(r"[^\W_]+", " ".join(plain_texts).casefold())
            if unknown := ", ".join(
                dict.fromkeys(word for word in prompt_words if word not in vocabulary)
            ):
                warnings.append(
                    f"{self.model.name} only generates simple landscapes, such as 'a mountain lake "
                    f"at dawn', and does not know these words: {unknown}"
                )
        return warnings

    def _run_clip(self, encoder: ComponentSpec, prompt: str) -> tuple[Any, Tensor]:
        """Return the encoder's output for all chunks, and the token weights (chunks, 77)."""
        directory = self.checkpoint.paths[encoder.name.replace("text_encoder", "tokenizer")]
        token_ids, weights, learned_embeds = tokenize_in_chunks(
            self._textual_inversions.insert_placeholders(prompt),
            load_tokenizer(transformers.CLIPTokenizer, directory),
            partial(self._textual_inversions.split_at_placeholders, component=encoder.name),
        )
        text_encoder = self.model_manager.get_module(encoder)
        token_ids = token_ids.to(self.model_manager.device)
        with inject_token_embeds(text_encoder, token_ids < 0, learned_embeds):
            return text_encoder(token_ids.clamp(min=0), output_hidden_states=True), weights

    def _select_hidden_states(self, output: Any, default_skip: int) -> Tensor:
        """Return CLIP's hidden states `max(clip_skip, default_skip)` layers from the end."""
        hidden_states = output.hidden_states
        clip_skip = max(self.model.clip_skip, default_skip)
        if clip_skip >= len(hidden_states):
            raise InputError(
                f"the text encoder has {len(hidden_states) - 1} layers; lower --clip-skip"
            )
        return hidden_states[-clip_skip]

    def encode_prompts(self, prompts: list[str]) -> list[PromptEmbeds]:
        (encoder,) = self.text_encoder_components
        prompt_embeds = []
        for prompt in prompts:
            output, weights = self._run_clip(encoder, prompt)
            states = self.model_manager.get_module(encoder).final_layer_norm(
                self._select_hidden_states(output, 1)
            )
            prompt_embeds.append({"context": apply_token_weights(states, weights, keep_mean=True)})
        return prompt_embeds

    def _encode_tile(self, vae: Any, pixels: Tensor, generator: torch.Generator | None) -> Tensor:
        with self._get_vae_autocast():
            output = vae.encode(pixels)[0]
        if not self._is_tiny_vae:
            output = sample_posterior(output, generator)
        return (output.float() - self._latent_mean) / self._latent_scale

    def _decode_tile(self, vae: Any, latents: Tensor) -> Tensor:
        latents = latents * self._latent_scale + self._latent_mean
        with self._get_vae_autocast():
            return vae.decode(latents.to(self.model_manager.get_dtype(self.vae_component))).sample

    def _get_vae_autocast(self) -> AbstractContextManager:
        """Return a context in which `fast` runs even a small model's fp32 VAE in bf16."""
        is_fp32 = self.model_manager.get_dtype(self.vae_component) == torch.float32
        uses_autocast = is_fp32 and self.checkpoint.fast and self.model_manager.may_use_bf16
        return (
            torch.autocast(self.model_manager.device.type, torch.bfloat16)
            if uses_autocast
            else nullcontext()
        )

    def _get_added_cond_kwargs(
        self, batch_embeds: list[PromptEmbeds], conditioning: Conditioning
    ) -> dict[str, Tensor] | None:
        """Return the UNet's `added_cond_kwargs`, which Stable Diffusion 1.5 does not use."""
        return None

    def _get_positive_embeds(self, prompts: PromptPair) -> PromptEmbeds:
        embeds = super()._get_positive_embeds(prompts)
        return embeds | {"image": self.image_prompt.positive} if self.image_prompt else embeds

    def _get_negative_embeds(
        self, prompts: PromptPair, positive_embeds: PromptEmbeds
    ) -> PromptEmbeds:
        embeds = super()._get_negative_embeds(prompts, positive_embeds)
        return embeds | {"image": self.image_prompt.negative} if self.image_prompt else embeds

    def _get_denoiser_module(
        self, conditioning: Conditioning, batch_size: int, component: ComponentSpec | None = None
    ) -> Any:
        unet = super()._get_denoiser_module(conditioning, batch_size, component)
        if self.image_prompt:
            install_image_prompt_processors(unet, self.image_prompt)
        return unet

    def _build_model_kwargs(
        self, batch_embeds: list[PromptEmbeds], conditioning: Conditioning
    ) -> dict[str, Any]:
        sequences = [embeds["context"] for embeds in batch_embeds]
        prompt_embeds = pad_sequence(sequences, batch_first=True)
        mask = None
        if len(set(map(len, sequences))) > 1:
            mask = pad_sequence(
                [torch.ones_like(embeds[:, 0]) for embeds in sequences], batch_first=True
            )
        model_kwargs: dict[str, Any] = {
            "encoder_hidden_states": prompt_embeds,
            "encoder_attention_mask": mask,
            "added_cond_kwargs": self._get_added_cond_kwargs(batch_embeds, conditioning),
        }
        if self.image_prompt:
            model_kwargs["cross_attention_kwargs"] = self.image_prompt.build_attention_kwargs(
                [embeds["image"] for embeds in batch_embeds]
            )
        if embedding_dim := self.denoiser_config["time_cond_proj_dim"]:
            scales = torch.full([len(batch_embeds)], 1000 * (conditioning.guidance_scale - 1))
            model_kwargs["timestep_cond"] = self._to_denoiser_dtype(
                get_timestep_embedding(scales, embedding_dim)
            )
        return model_kwargs

    def build_denoiser(
        self, batch_prompts: list[PromptPair], guidance_scale: float, conditioning: Conditioning
    ) -> DenoiseFn:
        # An LCM is guidance-distilled: it takes the scale as an input and needs no CFG.
        if self.denoiser_config["time_cond_proj_dim"]:
            conditioning = replace(conditioning, guidance_scale=guidance_scale)
            guidance_scale = 1
        return super().build_denoiser(batch_prompts, guidance_scale, conditioning)
