"""Train the watermark probe that `kgen curate` applies to SigLIP's patch features.

    python -m training.watermarks ROOT

ROOT contains these Debian 12 packages, unpacked with `dpkg-deb -x`: plasma-workspace-wallpapers,
mate-backgrounds, ukui-wallpapers, opencv-doc, fonts-dejavu-core, fonts-dejavu-extra,
fonts-comfortaa and fonts-dancingscript. Watermarks are drawn on crops of their images, so each
patch's label is known. Signs and book covers serve as negative examples that contain text.
"""

import io
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from safetensors.torch import save_file
from torch import Tensor

from kgen.generate.image_ops import grayscale_to_tensor, pil_to_tensor
from kgen.media.images import flatten_alpha, read_image
from kgen.models.auxiliary.similarity import SiglipEncoder
from kgen.models.auxiliary.watermarks import SIGLIP_LAYERS, WatermarkProbe
from kgen.models.catalog.auxiliary_models import SIMILARITY, WATERMARK_PROBE
from kgen.models.checkpoints.hub import fetch_component
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig

CROPS_PER_IMAGE = 4  # The first crop of each image has no watermark.
PATCH_GRID_SIZE = 14
STEPS = 800
BATCH_SIZE = 256
# Patches with more coverage are positive. Those with less, but not zero, are ignored.
MIN_COVERAGE = 0.04
FONT_PATTERNS = "DejaVu[S]*.ttf", "Comfortaa*.ttf", "DancingScript*.otf"
WATERMARK_TEXTS = (
    "© Anna Weber", "photobank", "PREVIEW", "www.pixfolio.net", "@lena.shoots", "stockfoto",
    "DRAFT", "© 2019 M. Okafor Photography", "imagevault.com", "Proof", "J. Tanaka", "Studio North",
    "ID 48213907", "Copyright", "artbyrio", "All rights reserved", "FOTO24", "Demo version",
)  # fmt: skip
IMAGE_PATTERNS = (
    "wallpapers/*/contents/images/[2-5]???x*", "backgrounds/mate/nature/*.jpg",
    "backgrounds/firstgeneration.jpg", "backgrounds/the-mouse.jpg", "backgrounds/city.png",
    "doc/opencv-doc/examples/text/scenetext*.jpg",
    *(f"doc/opencv-doc/examples/data/{name}" for name in (
        "aero1.jpg", "aloeL.jpg", "baboon.jpg", "board.jpg", "building.jpg", "butterfly.jpg",
        "fruits.jpg", "home.jpg", "left.jpg", "right.jpg", "left03.jpg", "leuvenA.jpg",
        "messi5.jpg", "squirrel_cls.jpg", "starry_night.jpg", "stuff.jpg", "graf1.png",
        "box_in_scene.png", "basketball1.png", "rubberwhale1.png", "smarties.png", "sudoku.png",
        "chicky_512.png",
    )),
)  # fmt: skip


def _draw_watermark(text: str, font: Path, height: int, rng: random.Random) -> Image.Image:
    """Draw `text` in white on black, optionally inverted or with an emblem or a second line."""
    typeface = ImageFont.truetype(font, height)
    emblem_width = 2 * height if rng.random() < 0.25 else 0
    has_second_line = rng.random() < 0.15
    watermark = Image.new(
        "L",
        (
            round(typeface.getlength(text)) + emblem_width + height,
            round(height * (1.6 + 0.6 * has_second_line)),
        ),
    )
    draw = ImageDraw.Draw(watermark)
    draw.text((emblem_width + height / 2, height / 5), text, 255, typeface)
    if has_second_line:
        small_typeface = ImageFont.truetype(font, height * 0.55)
        draw.text((emblem_width + height / 2, height * 1.4), "PHOTOGRAPHY", 255, small_typeface)
    if emblem_width:
        center = height * 1.2, height * 0.8, height * 0.7
        draw.regular_polygon(center, rng.choice((3, 4, 6, 40)), 0, None, 255, height // 6 + 1)
    return watermark.point(lambda level: 255 - level) if rng.random() < 0.1 else watermark


def add_watermark(
    image: Image.Image, fonts: Sequence[Path], texts: Sequence[str], rng: random.Random
) -> tuple[Image.Image, Image.Image]:
    """Return `image` with a corner, centered or tiled watermark, and its mode L mask."""
    width, height = image.size
    layout = rng.choice(("corner", "corner", "middle", "tiled"))
    size_range = {"corner": (0.03, 0.07), "middle": (0.07, 0.18), "tiled": (0.035, 0.08)}[layout]
    font_size = round(rng.uniform(*size_range) * min(width, height))
    watermark = _draw_watermark(rng.choice(texts), rng.choice(fonts), font_size, rng)
    watermark.thumbnail((round(0.9 * width), height))
    if layout != "corner" and rng.random() < 0.6:
        watermark = watermark.rotate(rng.uniform(-20, 45), Image.Resampling.BICUBIC, expand=True)
    max_offsets = width - watermark.width, height - watermark.height
    if layout == "tiled":
        strides = [round(length + font_size * rng.uniform(0.5, 4)) for length in watermark.size]
        positions = [
            (left + row % 2 * strides[0] // 2, top)
            for row, top in enumerate(range(-font_size, height, strides[1]))
            for left in range(-strides[0] // 2, width, strides[0])
        ]
    else:
        corner_fractions = ((0.02, 0.5, 0.98, 0.98), (0.02, 0.98, 0.98, 0.9))
        fractions = (
            map(rng.choice, corner_fractions)
            if layout == "corner"
            else (0.5, rng.uniform(0.3, 0.7))
        )
        left, top = (
            round(max_offset * fraction)
            for max_offset, fraction in zip(max_offsets, fractions, strict=True)
        )
        positions = [(left, top)]
    mask = Image.new("L", image.size)
    for position in positions:
        mask.paste(255, position, watermark)
    # Choose a color that contrasts with the background, as real watermarks do.
    background_histogram = image.convert("L").histogram(mask)
    level = sum(n * count for n, count in enumerate(background_histogram)) / sum(
        background_histogram
    )
    text_color = (0, 0, 0) if level > rng.uniform(140, 200) else (255, 255, 255)
    if rng.random() < 0.12:
        text_color = rng.choice(((230, 30, 30), (250, 210, 40)))
    opacity = rng.uniform(0.55, 1) if layout == "corner" else rng.uniform(0.3, 0.8)
    result = image.copy()
    result.paste(text_color, mask=mask.point(lambda level: round(level * opacity)))
    return result, mask


def _sample_crop(image: Image.Image, rng: random.Random) -> Image.Image:
    aspect_ratio = rng.choice((2 / 3, 1, 4 / 3, 3 / 2, 16 / 9))
    height = min(image.height, image.width / aspect_ratio) * rng.uniform(0.6, 1)
    left = rng.uniform(0, image.width - height * aspect_ratio)
    top = rng.uniform(0, image.height - height)
    box = left, top, left + height * aspect_ratio, top + height
    return image.resize((round(480 * aspect_ratio), 480), box=box)


def generate_examples(root: Path) -> Iterator[tuple[Image.Image, Image.Image]]:
    fonts = [sorted(root.rglob(pattern)) for pattern in FONT_PATTERNS]
    rng = random.Random(0)
    for pattern in IMAGE_PATTERNS:
        for path in sorted((root / "usr/share").glob(pattern)):
            if path.is_symlink():
                continue
            source_image = flatten_alpha(read_image(path))
            source_image.thumbnail((1600, 1600))
            for index in range(CROPS_PER_IMAGE):
                image = _sample_crop(source_image, rng)
                mask = Image.new("L", image.size)
                if index:
                    image, mask = add_watermark(image, rng.choice(fonts), WATERMARK_TEXTS, rng)
                image.save(buffer := io.BytesIO(), "JPEG", quality=rng.randint(70, 95))
                yield Image.open(buffer), mask


def fit_probe(patches: Tensor, coverage: Tensor) -> WatermarkProbe:
    """Train the probe on patch features. `coverage` is each patch's watermarked fraction."""
    torch.manual_seed(0)
    selected = (coverage > MIN_COVERAGE) | ((coverage == 0) & (torch.rand(coverage.shape) < 0.4))
    patches = patches[selected].float()
    labels = (coverage[selected] > 0).float()
    probe = WatermarkProbe()
    optimizer = torch.optim.AdamW(probe.parameters(), weight_decay=1)
    lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEPS)
    for _ in range(STEPS):
        indices = torch.randint(len(labels), (BATCH_SIZE,))
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(probe(patches[indices]), labels[indices]).backward()
        optimizer.step()
        lr_scheduler.step()
    return probe.eval()


def main(root: Path) -> None:
    siglip = SiglipEncoder(
        fetch_component(SIMILARITY), model_manager := ModelManager(RuntimeConfig())
    )
    patches = []
    coverage = []
    for image, mask in generate_examples(root):
        patches.append(
            siglip.encode_images_with_patches(
                [pil_to_tensor(image, model_manager.device)], SIGLIP_LAYERS
            )[1]
        )
        coverage.append(
            grayscale_to_tensor(
                mask.resize((PATCH_GRID_SIZE, PATCH_GRID_SIZE), Image.Resampling.BOX),
                patches[0].device,
            )
        )
    save_file(
        fit_probe(torch.cat(patches), torch.cat(coverage).flatten(1)).state_dict(), WATERMARK_PROBE
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
