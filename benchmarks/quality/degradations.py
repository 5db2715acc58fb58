"""Duplicate transforms and degradations of random strength, for the curation benchmark."""

import io
import random
from collections.abc import Callable

import cv2
import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

type ImageTransform = Callable[[Image.Image, random.Random], Image.Image]


def _resize_image(image: Image.Image, scale: float) -> Image.Image:
    size = round(image.width * scale), round(image.height * scale)
    return image.resize(size, Image.Resampling.LANCZOS)


def _compress_jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


def _crop_borders(image: Image.Image, rng: random.Random) -> Image.Image:
    left, top, right, bottom = (round(rng.uniform(0, 0.08) * length) for length in image.size * 2)
    return ImageOps.crop(image, (left, top, right, bottom))


def _add_motion_blur(image: Image.Image, rng: random.Random) -> Image.Image:
    length = round(max(image.size) * rng.uniform(0.02, 0.04)) | 1
    line = Image.new("F", (length, length))
    line.paste(1, (0, length // 2, length, length // 2 + 1))
    kernel = np.asarray(line.rotate(rng.uniform(0, 180), Image.Resampling.BILINEAR))
    return Image.fromarray(cv2.filter2D(np.asarray(image), -1, kernel / kernel.sum()))


def _add_gaussian_noise(image: Image.Image, rng: random.Random) -> Image.Image:
    generator = np.random.default_rng(rng.getrandbits(32))
    noise = generator.normal(0, rng.uniform(20, 50), (image.height, image.width, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


DUPLICATE_TRANSFORMS: dict[str, ImageTransform] = {
    "same": lambda image, _: image,
    "shrunk": lambda image, rng: _resize_image(image, rng.uniform(0.5, 0.9)),
    "enlarged": lambda image, rng: _resize_image(image, rng.uniform(1.3, 2)),
    "recompressed": lambda image, rng: _compress_jpeg(image, rng.randint(35, 70)),
    "mirrored": lambda image, _: ImageOps.mirror(image),
    "trimmed": _crop_borders,
    "brightened": lambda image, _: ImageEnhance.Brightness(image).enhance(1.2),
    "grey": lambda image, _: image.convert("L"),
}
DEGRADATIONS: dict[str, ImageTransform] = {
    "blurred": lambda image, rng: image.filter(
        ImageFilter.GaussianBlur(max(image.size) * rng.uniform(0.004, 0.012))
    ),
    "shaken": _add_motion_blur,
    "noisy": _add_gaussian_noise,
    "compressed": lambda image, rng: _compress_jpeg(image, rng.randint(3, 12)),
    "dark": lambda image, rng: ImageEnhance.Brightness(image).enhance(rng.uniform(0.08, 0.2)),
    "burnt": lambda image, rng: ImageEnhance.Brightness(image).enhance(rng.uniform(3, 5)),
    "washed out": lambda image, rng: ImageEnhance.Contrast(image).enhance(rng.uniform(0.1, 0.2)),
    "blown up": lambda image, rng: _resize_image(
        image, rng.randint(50, 110) / max(image.size)
    ).resize(image.size, Image.Resampling.BICUBIC),
}
