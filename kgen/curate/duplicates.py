"""Detects resized, recompressed, recolored, mirrored and cropped duplicates, without torch.

As in pHash, an image's hash is the signs of the lowest DCT coefficients of a grayscale thumbnail.
Crop windows of the thumbnail are hashed too, to match cropped duplicates. Hashes collide among
thousands of images, so a match must also correlate at higher frequencies.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import Image

THUMBNAIL_SIZE = 64
HASH_FREQUENCIES = 8  # DCT frequencies per axis
CORRELATION_FREQUENCIES = 20
MIN_CORRELATION = 0.88
MAX_CANDIDATES = 3

type GrayThumbnail = NDArray[np.uint8]
# Each window is the fraction cropped from the start and from the end of one axis.
type CropWindows = tuple[tuple[float, float], ...]

_HASH_WINDOWS = (0, 0), (0.05, 0.05), (0.1, 0.1), (0.15, 0.15), (0, 0.1), (0.1, 0)
_CORRELATION_WINDOWS = tuple(product(np.linspace(0, 0.2, 17).tolist(), repeat=2))
HASHES_PER_IMAGE = len(_HASH_WINDOWS) ** 2 + 1


def create_gray_thumbnail(image: Image.Image) -> GrayThumbnail:
    """Return a (64, 64) uint8 grayscale thumbnail of `image`."""
    gray = image.convert("L").resize(
        (THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BICUBIC, reducing_gap=3
    )
    return np.asarray(gray)


@cache
def _compute_dct_basis(windows: CropWindows, frequency_count: int) -> NDArray[np.float32]:
    """Return each window's DCT basis without the DC term, as (windows, frequencies, pixels)."""
    start, end = np.array(windows).T[:, :, None, None]
    edges = np.clip(
        (np.arange(THUMBNAIL_SIZE + 1) / THUMBNAIL_SIZE - start) / (1 - start - end), 0, 1
    )
    wavenumbers = np.pi * np.arange(1, frequency_count + 1)[:, None]
    return np.diff(np.sin(wavenumbers * edges) / wavenumbers).astype(np.float32)


def compute_hashes(thumbnail: GrayThumbnail) -> NDArray[np.uint64]:
    """Return (HASHES_PER_IMAGE,) hashes: the full image, its crop windows, then its mirror."""
    basis = _compute_dct_basis(_HASH_WINDOWS, HASH_FREQUENCIES)
    spectra = (basis @ thumbnail)[:, None] @ basis.transpose(0, 2, 1)
    spectra = spectra.reshape(-1, HASH_FREQUENCIES, HASH_FREQUENCIES)
    mirrored_spectrum = spectra[:1] * (-1) ** np.arange(1, HASH_FREQUENCIES + 1)
    signs = np.concatenate([spectra, mirrored_spectrum]).reshape(HASHES_PER_IMAGE, -1) > 0
    return np.packbits(signs, axis=1).view(np.uint64)[:, 0]


def _compute_best_correlation(
    cropped: GrayThumbnail, uncropped: GrayThumbnail, window_index: int
) -> float:
    """Return the spectral correlation of `cropped` with the best window of `uncropped`.

    The search is coordinate ascent over the two axes, starting from hash window `window_index`.
    """
    basis = _compute_dct_basis(_CORRELATION_WINDOWS, CORRELATION_FREQUENCIES)
    wavenumbers = np.arange(1, CORRELATION_FREQUENCIES + 1, dtype=np.float32)
    # Weight high frequencies up, because low frequencies would otherwise dominate.
    weights = np.hypot(wavenumbers[:, None], wavenumbers) ** 1.5
    target_spectrum = (basis[0] @ cropped @ basis[0].T) * weights
    target_spectrum /= np.linalg.norm(target_spectrum) + 1e-3
    fixed_basis = _compute_dct_basis(_HASH_WINDOWS, CORRELATION_FREQUENCIES)[
        window_index % len(_HASH_WINDOWS)
    ]
    pixels = uncropped.astype(np.float32)
    best_correlation = 0.0
    for _ in range(4):  # two passes per axis
        spectra = (basis.reshape(-1, THUMBNAIL_SIZE) @ (pixels @ fixed_basis.T)).reshape(
            len(basis), -1
        )
        spectra *= weights.ravel()
        scores = (
            spectra
            @ target_spectrum.ravel()
            / (np.sqrt(np.einsum("ij,ij->i", spectra, spectra)) + 1e-3)
        )
        best_correlation = float(scores.max())
        fixed_basis = basis[scores.argmax()]
        pixels, target_spectrum = pixels.T, target_spectrum.T
    return best_correlation


def _find_candidates(
    query_hashes: NDArray[np.uint64], reference_hashes: NDArray[np.uint64], max_distance: int
) -> Iterator[tuple[int, int, bool, bool]]:
    """Yield (reference index, window index, mirrored, is_query_window) by Hamming distance."""
    candidates = []
    for mirrored_spectrum, is_query_window in product((False, True), repeat=2):
        hash_index = -1 if mirrored_spectrum else 0
        if is_query_window:
            distances = np.bitwise_count(query_hashes[:-1, None] ^ reference_hashes[hash_index])
        else:
            distances = np.bitwise_count(reference_hashes[:-1] ^ query_hashes[hash_index])
        min_distances = distances.min(0)
        matching_indices = np.flatnonzero(min_distances <= max_distance)
        for reference_index in matching_indices[
            np.argsort(min_distances[matching_indices], kind="stable")[:MAX_CANDIDATES]
        ].tolist():
            candidates.append(
                (
                    min_distances[reference_index],
                    reference_index,
                    int(distances[:, reference_index].argmin()),
                    mirrored_spectrum,
                    is_query_window,
                )
            )
    return (candidate[1:] for candidate in sorted(candidates)[: 2 * MAX_CANDIDATES])


def find_duplicates(
    image_count: int, get_thumbnail: Callable[[int], GrayThumbnail], max_distance: int
) -> Iterator[int]:
    """Yield, for each image, the index of the earlier image it duplicates, or its own index.

    Only originals are matched against, so the frames of a slow pan do not chain into one group.
    """
    original_indices: list[int] = []
    reference_hashes = np.empty((HASHES_PER_IMAGE, image_count), np.uint64)
    for index in range(image_count):
        thumbnail = get_thumbnail(index)
        query_hashes = compute_hashes(thumbnail)
        for reference_index, window_index, mirrored_spectrum, is_query_window in _find_candidates(
            query_hashes, reference_hashes[:, : len(original_indices)], max_distance
        ):
            reference_thumbnail = get_thumbnail(original_indices[reference_index])
            cropped_thumbnail, uncropped_thumbnail = (
                (reference_thumbnail, thumbnail)
                if is_query_window
                else (thumbnail, reference_thumbnail)
            )
            if np.array_equal(cropped_thumbnail, uncropped_thumbnail) or (
                _compute_best_correlation(
                    cropped_thumbnail[:, ::-1] if mirrored_spectrum else cropped_thumbnail,
                    uncropped_thumbnail,
                    window_index,
                )
                >= MIN_CORRELATION
            ):
                yield original_indices[reference_index]
                break
        else:
            reference_hashes[:, len(original_indices)] = query_hashes
            original_indices.append(index)
            yield index
