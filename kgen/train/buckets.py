"""Aspect-ratio bucketing for LoRA training and for `mini`. Does not import torch.

Follows Podell et al. 2023, "SDXL", sections 2.2 and 2.3: no image is discarded for its size or
aspect ratio. Each is scaled to cover a bucket and cropped, and the UNet is conditioned on the
original size and the crop offset.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import batched, chain
from typing import NamedTuple, Self

from PIL import Image

from kgen.core.types import Size


class BucketCrop(NamedTuple):
    """The resize and crop that fit an image to `bucket`. Offsets are in scaled pixels."""

    original_size: Size
    bucket: Size
    left: int = 0
    top: int = 0

    @classmethod
    def from_sizes(
        cls,
        original_size: Size,
        bucket: Size,
        select_offset: Callable[[int], int] = lambda n: n // 2,
    ) -> Self:
        """Create a crop, centered by default.

        `select_offset` maps the number of excess pixels to an offset, for `left` and then `top`.
        """
        width, height = original_size.scale_by(cls(original_size, bucket).scale)
        return cls(
            original_size,
            bucket,
            select_offset(width - bucket.width),
            select_offset(height - bucket.height),
        )

    @property
    def scale(self) -> float:
        return max(
            bucket_length / original_length
            for bucket_length, original_length in zip(self.bucket, self.original_size, strict=True)
        )

    @property
    def time_ids(self) -> list[int]:
        """SDXL's micro-conditioning: original size, crop offset and bucket size, each as (y, x)."""
        return [*self.original_size[::-1], self.top, self.left, *self.bucket[::-1]]

    def resize_and_crop(self, image: Image.Image, resample: Image.Resampling) -> Image.Image:
        """Resize only the cropped region, so a thin image needs no large intermediate buffer."""
        scale_x, scale_y = (
            length / scaled_length
            for length, scaled_length in zip(
                image.size, self.original_size.scale_by(self.scale), strict=True
            )
        )
        right, bottom = self.left + self.bucket.width, self.top + self.bucket.height
        box = self.left * scale_x, self.top * scale_y, right * scale_x, bottom * scale_y
        return image.resize(self.bucket, resample, box)


def create_epoch_batches(
    buckets: Sequence[Size], repeats: Sequence[int], batch_size: int, generator: random.Random
) -> list[tuple[int, ...]]:
    """Return shuffled batches of image indices, with index i at least `repeats[i]` times.

    A batch comes from one bucket where possible. The buckets' remainders form mixed batches, and
    the last of those is padded to `batch_size` by resampling.
    """
    repeated_indices = [index for index, count in enumerate(repeats) for _ in range(count)]
    generator.shuffle(repeated_indices)
    indices_by_bucket = defaultdict(list)
    for index in repeated_indices:
        indices_by_bucket[buckets[index]].append(index)
    batches = [
        batch for indices in indices_by_bucket.values() for batch in batched(indices, batch_size)
    ]
    remainder_indices = list(
        chain.from_iterable(batch for batch in batches if len(batch) < batch_size)
    )
    remainder_indices += generator.choices(repeated_indices, k=-len(remainder_indices) % batch_size)
    batches = [
        *(batch for batch in batches if len(batch) == batch_size),
        *batched(remainder_indices, batch_size),
    ]
    generator.shuffle(batches)
    return batches
