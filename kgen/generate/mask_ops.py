"""Operations on selection masks, which are Pillow "L" images that are white where selected."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kgen.core.types import Size
from kgen.generate.crop_regions import Box

type Logits = NDArray[np.float32]  # A segmenter's low-resolution output, positive in the object.

# Islands and holes of up to this fraction of their object's area are segmentation noise.
MAX_SPECK_FRACTION = 0.005
# A mask that others cover by more than this fraction is a duplicate of them.
MAX_OVERLAP_FRACTION = 0.7


def remove_specks(logits: Logits) -> Logits:
    """Invert each small island and hole, so that none enlarges a crop or flickers in a video."""
    max_area = MAX_SPECK_FRACTION * np.count_nonzero(logits > 0)
    for sign in (1, -1):
        region = (sign * logits > 0).astype(np.uint8)
        _, labels, statistics, _ = cv2.connectedComponentsWithStats(region)
        is_small = statistics[:, cv2.CC_STAT_AREA] <= max_area
        is_speck = is_small[np.asarray(labels, np.intp)] & (region > 0)
        logits = np.where(is_speck, -logits, logits)
    return logits


def is_new_object(logits: Logits, known_logits: Sequence[Logits]) -> bool:
    """Return whether `logits` selects anything, and is not a duplicate of `known_logits`."""
    is_selected = logits > 0
    if not (known_logits and is_selected.any()):
        return bool(is_selected.any())
    return bool((np.max(known_logits, 0)[is_selected] > 0).mean() <= MAX_OVERLAP_FRACTION)


def render_mask(object_logits: Sequence[Logits], size: Size) -> Image.Image:
    """Return the binary union of the objects at `size`."""
    if not object_logits:
        return Image.new("L", size)
    # Objects that touch are segmented with a gap between them, which is filled.
    kernel = np.ones((3, 3), np.uint8)
    neighbor_count = np.sum([cv2.dilate(logits, kernel) > 0 for logits in object_logits], 0)
    union = np.max(object_logits, 0)
    union = np.where(neighbor_count > 1, cv2.morphologyEx(union, cv2.MORPH_CLOSE, kernel), union)
    logits = cv2.resize(union, size, interpolation=cv2.INTER_LINEAR)
    return Image.fromarray((logits > 0).astype(np.uint8) * 255)


def get_padded_bounds(mask: Image.Image, padding: float) -> Box | None:
    """Return the mask's bounding box, enlarged by `padding` pixels within the image."""
    if not (bounds := mask.getbbox()):
        return None
    margin = math.ceil(padding)
    return Box(
        max(bounds[0] - margin, 0),
        max(bounds[1] - margin, 0),
        min(bounds[2] + margin, mask.width),
        min(bounds[3] + margin, mask.height),
    )


def compute_distance(region: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Return each pixel's Euclidean distance to `region`, which is very large if that is empty."""
    distance = cv2.distanceTransform((~region).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return distance.astype(np.float32, copy=False)


def grow_mask(mask: Image.Image, radius: float) -> Image.Image:
    """Dilate a binary `mask` by a disk of `radius` pixels."""
    grown_mask = mask.copy()
    if bounds := get_padded_bounds(mask, radius):
        distance = compute_distance(np.asarray(mask.crop(bounds)) > 0)
        grown_mask.paste(Image.fromarray((distance <= radius).astype(np.uint8) * 255), bounds)
    return grown_mask


def feather_mask(mask: Image.Image, radius: float) -> Image.Image:
    """Add a falloff to zero within `radius` pixels outside the solid regions. Gray is kept."""
    levels = np.asarray(mask)
    ramp = (1 - compute_distance(levels > 240) / radius).clip(0, 1)
    falloff = (255 * ramp * ramp * (3 - 2 * ramp)).round().astype(np.uint8)
    return Image.fromarray(np.maximum(levels, falloff))
