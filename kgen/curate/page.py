"""Writes the HTML curation report, which embeds its images and contains no absolute path."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from kgen.core.html import encode_data_url, write_page
from kgen.curate.checks import CHECKS, CurationRules, get_threshold_flag
from kgen.curate.feature_extraction import FeatureExtractor
from kgen.curate.metadata import get_orientation, read_without_metadata
from kgen.curate.results import UNREADABLE, CurationResult
from kgen.errors import InputError
from kgen.media.datasets.dataset import NOT_IN_CONFIG, Dataset, format_skipped_entries
from kgen.media.images import flatten_alpha, open_image, read_image

MAX_DISPLAYED_IMAGES = 1_000
MAX_FULL_RESOLUTION_BYTES = 50_000_000  # of all embedded full-resolution images together

_DISPLAY_ORDER = *CHECKS, UNREADABLE, None


def _select_displayed(results: Sequence[CurationResult]) -> list[CurationResult]:
    """Select up to MAX_DISPLAYED_IMAGES results, round-robin by check so rare failures appear."""
    counts = Counter[str | None]()
    ranks = {}
    for result in results:
        counts[result.failed_check] += 1
        ranks[result] = counts[result.failed_check]
    selected_results = sorted(results, key=ranks.__getitem__)[:MAX_DISPLAYED_IMAGES]
    return sorted(selected_results, key=lambda result: _DISPLAY_ORDER.index(result.failed_check))


def _encode_for_browser(path: Path) -> tuple[bytes, str]:
    """Return the image's content and MIME type. Only what a browser cannot show is transcoded."""
    with open_image(path) as image:
        is_jpeg = image.format in ("JPEG", "MPO")
        # Browsers apply the orientation tag reliably only in JPEG.
        if is_jpeg or (image.format in ("PNG", "WEBP") and get_orientation(image) == 1):
            subtype = "jpeg" if is_jpeg else str(image.format).lower()
            return read_without_metadata(path), f"image/{subtype}"
    flatten_alpha(read_image(path)).save(buffer := io.BytesIO(), "JPEG", quality=98, subsampling=0)
    return buffer.getvalue(), "image/jpeg"


def _iterate_full_resolution(results: Iterable[CurationResult]) -> Iterator[tuple[str, str]]:
    """Yield digests and data URLs, one at a time, while they fit in the size limit."""
    remaining_bytes = MAX_FULL_RESOLUTION_BYTES
    for digest, result in {result.digest: result for result in results}.items():
        if result.size.pixels and result.file_size <= remaining_bytes:
            with suppress(InputError):
                image_bytes, mime_type = _encode_for_browser(result.path)
                remaining_bytes -= len(image_bytes)
                if remaining_bytes >= 0:
                    yield digest, encode_data_url(image_bytes, mime_type)


def write_results_page(
    path: Path,
    overwrite: bool,
    dataset: Dataset,
    results: Sequence[CurationResult],
    rules: CurationRules,
    extractor: FeatureExtractor,
) -> Path:
    displayed_results = _select_displayed(results)
    thumbnail_results = dict.fromkeys(
        [*displayed_results, *(result.original for result in displayed_results if result.original)]
    )
    thumbnails = extractor.get_page_thumbnails(
        [result for result in thumbnail_results if result.size.pixels]
    )
    duplicate_counts = Counter(result.original for result in results if result.original)
    # Rejected images are embedded first, each followed by its kept duplicate.
    by_priority = [
        item for result in displayed_results for item in (result, result.original) if item
    ]
    counts = Counter(result.failed_check for result in results)
    return write_page(
        path,
        Path(__file__).with_name("page.html"),
        overwrite,
        total_count=len(results),
        kept_count=counts[None],
        failure_counts={name: counts[name] for name in _DISPLAY_ORDER if name and counts[name]},
        results=displayed_results,
        thumbnails=thumbnails,
        duplicate_counts=duplicate_counts,
        full_resolution=_iterate_full_resolution(by_priority),
        to_data_url=encode_data_url,
        score_names=[name for name in rules.thresholds if name != "duplicates"],
        thresholds={
            get_threshold_flag(name): threshold for name, threshold in rules.thresholds.items()
        },
        # Files next to a dataset config may be unrelated to the dataset, and private.
        notes=format_skipped_entries(
            tuple(entry for entry in dataset.skipped if entry.reason != NOT_IN_CONFIG)
        ),
    )
