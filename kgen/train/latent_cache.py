"""Caches VAE latents and prompt embeddings on disk, so memory use is independent of image count."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from kgen.core.ownership import OwnedDirectory
from kgen.core.types import PromptPair, Size
from kgen.errors import InputError, KgenError
from kgen.generate.image_ops import pil_to_tensor
from kgen.media.datasets.dataset import Example, format_count, format_skipped_entries
from kgen.media.images import flatten_alpha, read_image
from kgen.models.checkpoints.digests import hash_file
from kgen.models.families.base import ModelFamily
from kgen.models.text_encoders.prompt_cache import PromptEmbeds
from kgen.recipes.prompts.emphasis import escape_emphasis
from kgen.tasks.events import EventCallback, Note, Progress
from kgen.train.buckets import BucketCrop
from kgen.train.distributed import ProcessGroup
from kgen.train.plan import TrainingPlan, create_unreadable_entry

CAPTION_BATCH_SIZE = 16
MAX_CAPTION_WARNINGS = 3
UPSCALE_WARNING_FACTOR = 1.5
CROP_WARNING_FRACTION = 0.25  # fraction of the image area


class CachedSample(NamedTuple):
    example: Example
    latents_path: Path
    crops: tuple[BucketCrop, ...]  # one per resolution stage


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load(path.read_bytes())
    except SafetensorError:
        raise InputError(f"{path} is damaged; delete it, and add --resume") from None


class LatentCache:
    def __init__(
        self,
        plan: TrainingPlan,
        model: ModelFamily,
        run_directory: OwnedDirectory,
        directory: Path,
        process_group: ProcessGroup,
        on_event: EventCallback,
    ) -> None:
        """Encode the images and captions missing from `directory`, then unload the encoders.

        `directory` is inside `run_directory`.
        """
        self._plan = plan
        self._model = model
        self._directory = directory
        self._run_directory = run_directory
        self._process_group = process_group
        self._on_event = on_event
        with torch.no_grad():
            self.samples = self._encode_images()
            model.model_manager.release_modules(model.vae_component)
            self._encode_captions()
            model.model_manager.release_modules(*model.text_encoder_components)

    def read_latents(self, sample: CachedSample, stage: int) -> Tensor:
        """Return the (channels, height, width) CPU latents of `sample` for resolution `stage`."""
        return _read_tensors(sample.latents_path)[f"latents-{stage}"]

    def read_prompt_embeds(self, caption: str | None) -> PromptEmbeds:
        """Return the prompt embeddings of `caption` on the CPU.

        None denotes a dropped caption, and gives the model's unconditional embeddings.
        """
        tensors = _read_tensors(self._get_caption_path(caption or ""))
        if caption is None and self._plan.model.force_zeros_for_empty_prompt:
            return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
        return tensors

    def _write_tensors(self, path: Path, tensors: dict[str, Tensor], source: str) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise KgenError(f"{source} gave values that are not finite; check the model's files")
        file_bytes = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        self._run_directory.write_file(path, file_bytes)

    def _get_caption_path(self, caption: str) -> Path:
        return self._directory / f"caption-{hashlib.sha256(ascii(caption).encode()).hexdigest()}"

    def _iterate_shard_first[T](self, items: Sequence[T]) -> Iterator[T]:
        """Yield this rank's shard of `items`, then the other shards after a barrier.

        On a shared file system, the other ranks have cached those by then.
        """
        yield from items[self._process_group.rank :: self._process_group.world_size]
        self._process_group.barrier()
        yield from (
            item
            for index, item in enumerate(items)
            if index % self._process_group.world_size != self._process_group.rank
        )

    def _compute_crops(self, original_size: Size) -> tuple[BucketCrop, ...]:
        stage_specs = (
            replace(self._plan.model, base_resolution=resolution)
            for resolution in self._plan.resolution
        )
        return tuple(
            BucketCrop.from_sizes(
                original_size, spec.get_bucket_size(original_size.width / original_size.height)
            )
            for spec in stage_specs
        )

    def _create_sample(
        self, example: Example, image: Image.Image | None, path: Path
    ) -> CachedSample:
        if image is None:
            return CachedSample(
                example, path, self._compute_crops(Size(*_read_tensors(path)["size"].tolist()))
            )
        crops = self._compute_crops(Size(*image.size))
        tensors = {"size": torch.tensor(image.size)}
        for stage, crop in enumerate(crops):
            cropped_image = crop.resize_and_crop(image, Image.Resampling.LANCZOS)
            pixels = pil_to_tensor(cropped_image, self._model.model_manager.device)
            tensors[f"latents-{stage}"] = self._model.encode_pixels(pixels)[0]
        self._write_tensors(path, tensors, f"the VAE, for {example.name},")
        return CachedSample(example, path, crops)

    def _encode_images(self) -> list[CachedSample]:
        examples = self._plan.examples
        samples_by_example = {}
        skipped_examples = []
        for index, example in enumerate(self._iterate_shard_first(examples)):
            self._on_event(Progress("Encoding images", index, len(examples), unit="images"))
            try:
                path = self._directory / f"picture-{hash_file(example.path)}"
                image = None if path.exists() else flatten_alpha(read_image(example.path))
            except InputError as error:
                skipped_examples.append(create_unreadable_entry(example, error))
                continue
            samples_by_example[example] = self._create_sample(example, image, path)
        lines = format_skipped_entries(tuple(skipped_examples))
        if not samples_by_example:
            raise InputError(f"none of the images can be read; {lines[0]}")
        samples = [
            samples_by_example[example] for example in examples if example in samples_by_example
        ]
        for line in (*lines, *_describe_buckets(samples)):
            self._on_event(Note(line))
        return samples

    def _get_prompt_warnings(self, caption: str) -> list[str]:
        return self._model.get_prompt_warnings(PromptPair(escape_emphasis(caption)))

    def _encode_captions(self) -> None:
        """Encode the uncached captions, escaping brackets so they are not parsed as weights."""
        image_names_by_caption = {
            line: sample.example.name
            for sample in self.samples
            for line in sample.example.caption_lines
        }
        baseline_warnings = self._get_prompt_warnings("")
        # A trigger word is meant to be unknown to the model.
        trigger = self._plan.apply_trigger(None)
        has_unknown_trigger = self._get_prompt_warnings(trigger) != baseline_warnings
        trigger_pattern = rf"(?<!\w){re.escape(trigger)}(?!\w)" if has_unknown_trigger else ""
        warnings = [
            f"the caption of {name}: {warning}"
            for caption, name in image_names_by_caption.items()
            for warning in self._get_prompt_warnings(re.sub(trigger_pattern, "", caption))
            if warning not in baseline_warnings
        ]
        for warning in warnings[:MAX_CAPTION_WARNINGS]:
            self._on_event(Note(warning))
        if omitted_warnings := warnings[MAX_CAPTION_WARNINGS:]:
            self._on_event(Note(f"and {format_count(len(omitted_warnings), 'similar warning')}"))
        batches = list(batched(dict.fromkeys(["", *image_names_by_caption]), CAPTION_BATCH_SIZE))
        for index, batch in enumerate(self._iterate_shard_first(batches)):
            self._on_event(Progress("Encoding captions", index, len(batches), "batches"))
            if uncached_captions := [
                caption for caption in batch if not self._get_caption_path(caption).exists()
            ]:
                prompt_embeds = self._model.encode_prompts(
                    list(map(escape_emphasis, uncached_captions))
                )
                for caption, tensors in zip(uncached_captions, prompt_embeds, strict=True):
                    self._write_tensors(
                        self._get_caption_path(caption), tensors, "the text encoder"
                    )


def _describe_buckets(samples: list[CachedSample]) -> Iterator[str]:
    crops = {sample.example.name: sample.crops[-1] for sample in samples}
    counts = Counter(crop.bucket for crop in crops.values())
    yield "buckets: " + ", ".join(f"{count:,} at {size}" for size, count in counts.most_common())
    if upscaled_names := [
        name for name, crop in crops.items() if crop.scale > UPSCALE_WARNING_FACTOR
    ]:
        yield (
            f"{format_count(len(upscaled_names), 'small image')} will be upscaled, "
            f"such as {upscaled_names[0]}"
        )
    if cropped_names := [
        name
        for name, crop in crops.items()
        if crop.bucket.pixels
        < (1 - CROP_WARNING_FRACTION) * crop.original_size.scale_by(crop.scale).pixels
    ]:
        yield (
            f"{format_count(len(cropped_names), 'elongated image')} will be cropped, "
            f"such as {cropped_names[0]}"
        )
