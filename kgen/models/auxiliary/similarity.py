"""SigLIP, which embeds images and English text in one space for cosine similarity."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from kgen.errors import InputError
from kgen.models.auxiliary.preprocess import Preprocessor, read_preprocessor_config
from kgen.models.checkpoints.configs import read_json
from kgen.models.components import ComponentSpec, load_tokenizer
from kgen.models.loader import ModelManager


class SiglipEncoder:
    """Returns L2-normalized CPU embeddings (N, dim). Each image is (1, 3, H, W) in [-1, 1]."""

    def __init__(self, directory: Path, model_manager: ModelManager) -> None:
        if read_json(directory / "config.json").get("model_type") != "siglip":
            raise InputError(f"{directory} is no SigLIP model; name another")
        self._model_manager = model_manager
        self._component = ComponentSpec(directory, "exact", lambda: transformers.SiglipModel)
        self._preprocess = Preprocessor(read_preprocessor_config(directory), model_manager.device)
        self._tokenizer = load_tokenizer(transformers.AutoTokenizer, directory)

    @torch.inference_mode()
    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        module = self._model_manager.get_module(self._component)
        # SigLIP pools the last position, so the text must be padded to the full length.
        tokens = self._tokenizer(
            list(texts),
            padding="max_length",
            truncation=True,
            max_length=module.config.text_config.max_position_embeddings,
            return_tensors="pt",
        ).input_ids.to(self._model_manager.device)
        return F.normalize(module.get_text_features(tokens).pooler_output).cpu()

    @torch.inference_mode()
    def _get_image_features(self, images: Sequence[Tensor], **model_kwargs: bool) -> Any:
        pixels = torch.cat([self._preprocess(image) for image in images])
        return self._model_manager.get_module(self._component).get_image_features(
            pixels, **model_kwargs
        )

    def encode_images(self, images: Sequence[Tensor]) -> Tensor:
        return F.normalize(self._get_image_features(images).pooler_output).cpu()

    def encode_images_with_patches(
        self, images: Sequence[Tensor], layers: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Return the embeddings, and the hidden states of `layers` as (N, patches, layers, dim)."""
        features = self._get_image_features(images, output_hidden_states=True)
        patches = torch.stack([features.hidden_states[layer] for layer in layers], 2)
        return F.normalize(features.pooler_output).cpu(), patches.cpu()
