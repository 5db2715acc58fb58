"""The trainer's input: an iterable of `Example`, grouped into buckets of equal-sized images.

The depth map and the sun or moon position follow each image's `kgen.train.buckets` crop.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import imagehash
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from kgen.core.types import Size
from kgen.models.catalog.specs import find_nearest_aspect
from kgen.train.buckets import BucketCrop

SIZES = ((256, 256), (320, 192), (192, 320))  # width, height
# Square crops are taken regardless of aspect ratio, so that training sees large crop offsets.
SQUARE_CROP_PROBABILITY = 0.25
CLOSE_UP_SIZE = 128  # Width and height in pixels.
HASH_SIZE = 16
# Hamming distance out of 256 bits. Unrelated images differ in about 128.
MAX_DUPLICATE_DISTANCE = 24


class Example(NamedTuple):
    image: Image.Image  # RGB, of any size
    captions: list[str]  # One is sampled each time the image is used.
    # Inverse depth in PIL mode F. Only the depth model needs it.
    disparity: Image.Image | None = None
    weight: float = 1  # Relative sampling weight.
    # Center (x, y) of a small round object, such as the sun, in pixels.
    disc: tuple[float, float] | None = None


class Bucket(NamedTuple):
    pixels: Tensor  # N×3×H×W uint8
    disparity: Tensor  # N×1×H/2×W/2; zero throughout where an example has none
    micro_conditioning: Tensor  # N×4: original height and width, then the crop's top and left
    disc_centers: (
        Tensor  # N×2: row and column; NaN where an example has none, or the crop left it out
    )
    captions: list[list[str]]
    weights: list[float]


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Convert uint8 `pixels` to floats in [-1, 1]."""
    return pixels.float() / 127.5 - 1


def drop_duplicates(examples: Iterable[Example]) -> Iterator[Example]:
    """Drop each image whose perceptual hash is close to an earlier one's, as in Kandinsky 3."""
    seen_hashes = np.empty((0, HASH_SIZE**2 // 64), np.uint64)
    for example in examples:
        image_hash = np.packbits(imagehash.phash(example.image, HASH_SIZE).hash).view(np.uint64)
        if (np.bitwise_count(seen_hashes ^ image_hash).sum(1) > MAX_DUPLICATE_DISTANCE).all():
            seen_hashes = np.vstack([seen_hashes, image_hash])
            yield example


def _crop_example(example: Example, size: tuple[int, int]) -> tuple[Tensor, ...]:
    width, height = size
    image = example.image
    crop = BucketCrop.from_sizes(
        Size(*image.size), Size(*size), lambda max_offset: random.randint(0, max_offset)
    )
    disparity = example.disparity or Image.new("F", image.size)
    rgb = crop.resize_and_crop(image, Image.Resampling.BICUBIC)
    depth = crop.resize_and_crop(disparity, Image.Resampling.BILINEAR).reduce(2)
    x, y = example.disc or (math.nan, math.nan)
    x, y = x * crop.scale - crop.left, y * crop.scale - crop.top
    return (
        torch.tensor(np.array(rgb)).permute(2, 0, 1),
        torch.tensor(np.array(depth))[None].half(),
        torch.tensor(crop.time_ids[:4]),
        torch.tensor([y, x] if 0 <= x < width and 0 <= y < height else [math.nan] * 2),
    )


def build_buckets(examples: Iterable[Example]) -> list[Bucket]:
    samples = defaultdict(list)
    for example in drop_duplicates(examples):
        sizes = SIZES[:1] if random.random() < SQUARE_CROP_PROBABILITY else SIZES
        size = find_nearest_aspect(sizes, example.image.width / example.image.height)
        samples[size].append((*_crop_example(example, size), example.captions, example.weight))
    buckets = []
    for size in sorted(samples):
        *tensors, captions, weights = map(list, zip(*samples.pop(size), strict=True))
        pixels, disparity, micro_conditioning, disc_centers = map(torch.stack, tensors)
        buckets.append(
            Bucket(
                pixels=pixels,
                disparity=disparity,
                micro_conditioning=micro_conditioning,
                disc_centers=disc_centers,
                captions=captions,
                weights=weights,
            )
        )
    return buckets


def build_close_up_buckets(buckets: list[Bucket]) -> list[Bucket]:
    """Return a bucket with two crops around each disc, or no bucket if there are no discs.

    A disc covers too little of a full image to be learned well.
    """
    rng = random.Random(0)
    samples = []
    for bucket in buckets:
        max_corner = torch.tensor(bucket.pixels.shape[2:]) - CLOSE_UP_SIZE
        for index in 2 * bucket.disc_centers[:, 0].isfinite().nonzero()[:, 0].tolist():
            margins = CLOSE_UP_SIZE * torch.tensor([rng.uniform(0.2, 0.8) for _ in range(2)])
            top, left = corner = (
                (bucket.disc_centers[index] - margins).long().clamp(0 * max_corner, max_corner)
            )
            pixels = bucket.pixels[index, :, top : top + CLOSE_UP_SIZE, left : left + CLOSE_UP_SIZE]
            micro_conditioning = bucket.micro_conditioning[index] + torch.tensor([0, 0, top, left])
            samples.append(
                (
                    pixels,
                    micro_conditioning,
                    bucket.disc_centers[index] - corner,
                    bucket.captions[index],
                )
            )
    if not samples:
        return []
    *tensors, captions = map(list, zip(*samples, strict=True))
    pixels, micro_conditioning, disc_centers = map(torch.stack, tensors)
    return [
        Bucket(
            pixels=pixels,
            disparity=torch.empty(0),
            micro_conditioning=micro_conditioning,
            disc_centers=disc_centers,
            captions=captions,
            weights=[1] * len(samples),
        )
    ]


def sample_batch_indices(buckets: list[Bucket], count: int) -> tuple[Bucket, list[int]]:
    """Sample a bucket and `count` indices into it, in proportion to the sampling weights."""
    (selected_bucket,) = random.choices(buckets, [sum(bucket.weights) for bucket in buckets])
    return selected_bucket, random.choices(
        range(len(selected_bucket.weights)), selected_bucket.weights, k=count
    )
