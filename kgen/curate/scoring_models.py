"""SigLIP scoring and SmolVLM captioning. torch is imported only on a cache miss."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kgen.core.hashing import compute_fingerprint
from kgen.curate.checks import CurationRules
from kgen.curate.feature_extraction import BATCH_SIZE, FeatureExtractor, read_downscaled
from kgen.curate.results import CurationResult
from kgen.models.catalog.auxiliary_models import CAPTIONER, SIMILARITY, WATERMARK_PROBE
from kgen.models.checkpoints.checkpoint import add_error_hint
from kgen.models.checkpoints.digests import hash_path
from kgen.models.checkpoints.hub import fetch_component
from kgen.recipes.runtime import RuntimeConfig
from kgen.runtime.downloads import create_download_callback
from kgen.tasks.events import Progress

if TYPE_CHECKING:
    from kgen.models.auxiliary.similarity import SiglipEncoder
    from kgen.models.loader import ModelManager

SIGLIP_CHECKS = "watermark", "aesthetic", "similarity"
MODEL_INPUT_SIZE = 512
# As in CLIP-IQA, the aesthetic score compares an image's similarity to the two prompts of each
# pair.
ANTONYM_PROMPT_PAIRS = (
    ("good photo", "bad photo"),
    ("a beautiful picture", "an ugly picture"),
    ("a high quality image", "a low quality image"),
    ("a sharp, detailed image", "a blurry, pixelated image"),
    ("a professional, award-winning picture", "a bad amateur snapshot"),
)
# These sigmoid parameters give a typical photograph a score of about 5.
AESTHETIC_MIDPOINT = -0.005
AESTHETIC_TEMPERATURE = 0.015
# Cosine similarity drops by about 0.01 per word below eight, whether or not the caption matches.
SHORT_CAPTION_WORDS = 8
BONUS_PER_MISSING_WORD = 0.01
MAX_SHORT_CAPTION_BONUS = 0.04

type Vector = NDArray[np.float32]


def compute_aesthetic_score(
    image_embedding: Vector, text_embeddings: Mapping[str, Vector]
) -> float:
    """Return a score from 0 to 10, given unit-norm SigLIP embeddings of shape (dim,)."""
    margin = np.mean(
        [
            image_embedding @ (text_embeddings[positive] - text_embeddings[negative])
            for positive, negative in ANTONYM_PROMPT_PAIRS
        ]
    )
    return float(10 / (1 + np.exp((AESTHETIC_MIDPOINT - margin) / AESTHETIC_TEMPERATURE)))


def compute_similarity_score(
    image_embedding: Vector, text_embedding: Vector, description: str
) -> float:
    """Return the cosine similarity of two unit-norm (dim,) embeddings, plus a length bonus."""
    bonus = np.clip(
        BONUS_PER_MISSING_WORD * (SHORT_CAPTION_WORDS - len(description.split())),
        0,
        MAX_SHORT_CAPTION_BONUS,
    )
    return float(image_embedding @ text_embedding + bonus)


class ScoringModels:
    def __init__(self, extractor: FeatureExtractor, runtime_config: RuntimeConfig) -> None:
        self._extractor = extractor
        self._runtime_config = runtime_config

    def download_models(
        self, rules: CurationRules, results: Sequence[CurationResult]
    ) -> list[Path]:
        """Download the models that `rules` may need, so that a failure occurs before any work."""
        has_descriptions = any(result.caption_source not in (None, "folder") for result in results)
        needs_siglip = rules.is_any_enabled("watermark", "aesthetic") or (
            rules.is_any_enabled("similarity") and has_descriptions
        )
        needs_captioner = rules.writes_captions and not all(result.caption for result in results)
        directories = []
        if needs_siglip:
            directories.append(self._siglip_directory)
        if needs_captioner:
            directories.append(self._captioner_directory)
        return directories

    @cached_property
    def _siglip_directory(self) -> Path:
        with add_error_hint(f"or do without it, by --skip {','.join(SIGLIP_CHECKS)}"):
            return fetch_component(
                SIMILARITY, "", create_download_callback(self._extractor.on_event)
            )

    @cached_property
    def _captioner_directory(self) -> Path:
        with add_error_hint("or do without it, by --skip captions"):
            return fetch_component(
                CAPTIONER, "", create_download_callback(self._extractor.on_event)
            )

    @cached_property
    def _model_manager(self) -> "ModelManager":
        from kgen.models.loader import ModelManager

        return ModelManager(self._runtime_config)

    @cached_property
    def _siglip(self) -> "SiglipEncoder":
        from kgen.models.auxiliary.similarity import SiglipEncoder

        return SiglipEncoder(self._siglip_directory, self._model_manager)

    @cached_property
    def _siglip_fingerprint(self) -> str:
        return compute_fingerprint([hash_path(self._siglip_directory), hash_path(WATERMARK_PROBE)])

    def _embed_images(self, images: list[Image.Image]) -> list[bytes]:
        from kgen.generate.image_ops import pil_to_tensor
        from kgen.models.auxiliary.watermarks import SIGLIP_LAYERS, compute_watermark_scores

        pixels = [pil_to_tensor(image, self._model_manager.device) for image in images]
        embeddings, patches = self._siglip.encode_images_with_patches(pixels, SIGLIP_LAYERS)
        return [
            features.tobytes()
            for features in np.column_stack([embeddings, compute_watermark_scores(patches)])
        ]

    def _get_image_features(
        self, results: Sequence[CurationResult]
    ) -> Iterator[tuple[CurationResult, Vector, float]]:
        """Yield each result with its embedding and watermark score, from one forward pass."""
        for result, payload in self._extractor.extract_features(
            "Scoring",
            self._siglip_fingerprint,
            results,
            read=partial(read_downscaled, max_short_side=MODEL_INPUT_SIZE),
            process_batch=self._embed_images,
        ):
            values = np.frombuffer(payload, np.float32)
            yield result, values[:-1], float(values[-1])

    def _get_text_embeddings(self, texts: Collection[str]) -> dict[str, Vector]:
        score_cache = self._extractor.score_cache
        keys = {
            text: f"text {self._siglip_fingerprint} {compute_fingerprint(text)}" for text in texts
        }
        payloads = {
            text: payload for text, key in keys.items() if (payload := score_cache.get_value(key))
        }
        if missing_texts := [text for text in keys if text not in payloads]:
            for text, embedding in zip(
                missing_texts, self._siglip.encode_texts(missing_texts).numpy(), strict=True
            ):
                payloads[text] = embedding.tobytes()
                score_cache.put_value(keys[text], payloads[text])
        return {text: np.frombuffer(payload, np.float32) for text, payload in payloads.items()}

    def score_images(
        self, results: Sequence[CurationResult]
    ) -> Iterator[tuple[CurationResult, dict[str, float]]]:
        text_embeddings = self._get_text_embeddings(
            [text for pair in ANTONYM_PROMPT_PAIRS for text in pair] if results else []
        )
        for result, embedding, watermark in self._get_image_features(results):
            yield (
                result,
                {
                    "watermark": watermark,
                    "aesthetic": compute_aesthetic_score(embedding, text_embeddings),
                },
            )

    def score_captions(
        self, descriptions: Mapping[CurationResult, str]
    ) -> Iterator[tuple[CurationResult, float]]:
        """Yield each result with the similarity between its image and its description."""
        image_features = self._get_image_features(list(descriptions)) if descriptions else ()
        for batch_index, batch in enumerate(batched(image_features, BATCH_SIZE)):
            text_embeddings = self._get_text_embeddings(
                [descriptions[result] for result, *_ in batch]
            )
            for result, embedding, _ in batch:
                description = descriptions[result]
                yield (
                    result,
                    compute_similarity_score(embedding, text_embeddings[description], description),
                )
            completed_count = batch_index * BATCH_SIZE + len(batch)
            self._extractor.on_event(
                Progress("Scoring captions", completed_count, len(descriptions), unit="images")
            )

    def _generate_captions(self, images: list[Image.Image]) -> list[bytes]:
        from kgen.models.auxiliary.captioner import generate_captions

        return [
            text.encode()
            for text in generate_captions(images, self._captioner_directory, self._model_manager)
        ]

    def caption_images(
        self, results: Sequence[CurationResult]
    ) -> Iterator[tuple[CurationResult, str]]:
        if not results:
            return
        key_prefix = f"caption {compute_fingerprint(hash_path(self._captioner_directory))}"
        for result, text in self._extractor.extract_features(
            "Writing captions",
            key_prefix,
            results,
            read=partial(read_downscaled, max_short_side=MODEL_INPUT_SIZE),
            process_batch=self._generate_captions,
        ):
            yield result, text.decode()
