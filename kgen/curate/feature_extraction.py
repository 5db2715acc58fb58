"""Extracts per-image features on a thread pool, and caches them by content digest."""

import io
import json
import os
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import batched
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from kgen.core.types import Size
from kgen.curate import duplicates, provenance
from kgen.curate.quality_metrics import measure_quality
from kgen.curate.results import CurationResult
from kgen.curate.score_cache import ScoreCache
from kgen.errors import InputError
from kgen.media.images import flatten_alpha, read_draft_image, read_image
from kgen.models.checkpoints.digests import hash_file
from kgen.tasks.events import EventCallback, Progress

BATCH_SIZE = 8
MAX_THREADS = 4  # each thread may hold a full-resolution image
PAGE_THUMBNAIL_SIZE = 320

_SIZE_STRUCT = struct.Struct("<2H")


def read_downscaled(path: Path, max_short_side: int) -> Image.Image:
    """Read an RGB image, downscaled so that its shorter side is at most `max_short_side`."""
    image = flatten_alpha(read_draft_image(path, max_short_side)[0])
    size = Size(*image.size).scale_by(min(1, max_short_side / min(image.size)))
    return image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)


def _encode_size_and_thumbnail(path: Path) -> bytes:
    image, size = read_draft_image(path, duplicates.THUMBNAIL_SIZE)
    return (
        _SIZE_STRUCT.pack(*size) + duplicates.create_gray_thumbnail(flatten_alpha(image)).tobytes()
    )


def _encode_quality_metrics(path: Path) -> bytes:
    return json.dumps(measure_quality(flatten_alpha(read_image(path)))).encode()


def _encode_page_thumbnail(path: Path) -> bytes:
    image = flatten_alpha(read_draft_image(path, PAGE_THUMBNAIL_SIZE * 2 // 3)[0])
    image.thumbnail((PAGE_THUMBNAIL_SIZE, PAGE_THUMBNAIL_SIZE))
    image.save(buffer := io.BytesIO(), "JPEG", quality=75)
    return buffer.getvalue()


class FeatureExtractor:
    """Computes cached image features. An unreadable image is marked as such and not yielded."""

    def __init__(self, cache_directory: Path, on_event: EventCallback) -> None:
        self.score_cache = ScoreCache(cache_directory, on_event)
        self.on_event = on_event
        self._thread_pool = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1))
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        self._exit_stack.callback(self.score_cache.close)
        # The image reader swaps warning filters to silence Pillow, which is not thread-safe.
        self._exit_stack.enter_context(warnings.catch_warnings(action="ignore"))
        self._exit_stack.enter_context(self._thread_pool)
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def _read_in_parallel[T](
        self, results: Sequence[CurationResult], read: Callable[[Path], T]
    ) -> Iterator[tuple[CurationResult, T]]:
        for result, future in [
            (result, self._thread_pool.submit(read, result.path)) for result in results
        ]:
            try:
                yield result, future.result()
            except InputError as error:
                result.mark_unreadable(error)

    def extract_features(
        self,
        label: str,
        key_prefix: str,
        results: Sequence[CurationResult],
        read: Callable[[Path], Any],
        process_batch: Callable[[list[Any]], list[bytes]] = list,
    ) -> Iterator[tuple[CurationResult, bytes]]:
        """Yield each result with its serialized feature, cached under `key_prefix`.

        On a cache miss, `read` runs on the thread pool and `process_batch` serializes its outputs
        in batches. `label` is the progress label.
        """
        uncached_results = []
        for result in results:
            if (
                cached_value := self.score_cache.get_value(f"{key_prefix} {result.digest}")
            ) is None:
                uncached_results.append(result)
            else:
                yield result, cached_value
        for batch_index, batch in enumerate(batched(uncached_results, BATCH_SIZE)):
            self.on_event(
                Progress(label, batch_index * BATCH_SIZE, len(uncached_results), unit="images")
            )
            if inputs := dict(self._read_in_parallel(batch, read)):
                for result, value in zip(inputs, process_batch(list(inputs.values())), strict=True):
                    self.score_cache.put_value(f"{key_prefix} {result.digest}", value)
                    yield result, value

    def read_digests_and_sizes(self, results: Sequence[CurationResult]) -> None:
        """Set `digest`, `file_size` and `size` on each of `results`."""
        for batch_index, batch in enumerate(batched(results, BATCH_SIZE)):
            self.on_event(
                Progress("Listing", batch_index * BATCH_SIZE, len(results), unit="images")
            )
            for result, digest in self._read_in_parallel(batch, hash_file):
                result.digest = digest
                result.file_size = result.path.stat().st_size
        readable = [result for result in results if result.is_kept]
        for result, payload in self.extract_features(
            "Reading", "glance", readable, read=_encode_size_and_thumbnail
        ):
            result.size = Size(*_SIZE_STRUCT.unpack_from(payload))

    def get_gray_thumbnail(self, result: CurationResult) -> duplicates.GrayThumbnail:
        payload = self.score_cache.get_value(
            f"glance {result.digest}"
        ) or _encode_size_and_thumbnail(result.path)
        return np.frombuffer(payload, np.uint8, offset=_SIZE_STRUCT.size).reshape(
            -1, duplicates.THUMBNAIL_SIZE
        )

    def is_derived(self, result: CurationResult, source: CurationResult) -> bool:
        def read(path: Path) -> bytes:
            with suppress(InputError):  # the later checks report the one that cannot be read
                return bytes([provenance.is_derived(path, source.path)])
            return b"\0"

        key_prefix = f"derived {source.digest}"
        return (
            dict(self.extract_features("Comparing duplicates", key_prefix, [result], read=read))[
                result
            ]
            == b"\1"
        )

    def get_quality_metrics(
        self, results: Sequence[CurationResult]
    ) -> Iterator[tuple[CurationResult, dict[str, float]]]:
        for result, payload in self.extract_features(
            "Measuring quality", "flaws", results, read=_encode_quality_metrics
        ):
            yield result, json.loads(payload)

    def get_page_thumbnails(self, results: Sequence[CurationResult]) -> dict[CurationResult, bytes]:
        return dict(
            self.extract_features(
                "Creating thumbnails", "thumbnail", results, read=_encode_page_thumbnail
            )
        )
