import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kgen.core.types import Size
from kgen.train.buckets import BucketCrop, create_epoch_batches
from kgen.train.plan import insert_trigger

sizes = st.builds(Size, st.integers(1, 300), st.integers(1, 300))


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5)), min_size=1), st.integers(1, 6))
def test_epoch_includes_every_image_of_every_bucket(images, size):
    buckets, repeats = [Size(n, n) for n, _ in images], [count for _, count in images]
    batches = create_epoch_batches(buckets, repeats, size, random.Random(0))
    index_counts = Counter(index for batch in batches for index in batch)
    assert {len(batch) for batch in batches} == {size} and index_counts.total() < sum(
        repeats
    ) + size
    assert all(index_counts[index] >= count for index, count in enumerate(repeats))
    mixed_batches = [batch for batch in batches if len({buckets[index] for index in batch}) > 1]
    assert len(mixed_batches) <= len(set(buckets))


@given(sizes, sizes, st.sampled_from([lambda n: 0, lambda n: n // 2, lambda n: n]))
def test_crop_fills_any_bucket(original, bucket, select_offset):
    crop = BucketCrop.from_sizes(original, bucket, select_offset)
    cropped = crop.resize_and_crop(Image.new("L", original, 200), Image.Resampling.LANCZOS)
    assert cropped.size == bucket and cropped.getextrema() == (200, 200)
    assert min(crop.left, crop.top) == 0


@pytest.mark.parametrize(
    ("caption", "trigger", "expected"),
    [
        ("a lake", "ohwx", "ohwx, a lake"),
        ("a [trigger] lake", "ohwx", "a ohwx lake"),
        ("[trigger], a lake", "", "a lake"),
        ("a lake by ohwx", "ohwx", "a lake by ohwx"),
        ("pink hills", "ink", "ink, pink hills"),
        ("", "ohwx", "ohwx"),
        ("a lake", "", "a lake"),
    ],
)
def test_insert_trigger(caption, trigger, expected):
    assert insert_trigger(caption, trigger) == expected
