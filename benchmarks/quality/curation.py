"""Measure the detection rate and speed of `kgen curate` on photos with injected defects.

    python -m benchmarks.quality.curation accuracy|duplicates|speed PHOTOS WORK

The directory PHOTOS contains, at any depth:
- the repository lizhogn/tiny_coco_dataset: 100 of COCO's photographs, with their captions
- the repository BIDS/BSDS500: the Berkeley segmentation set
- Debian 12's lomiri-wallpapers-16.04, fonts-liberation2, fonts-lobster and fonts-kaushanscript,
  unpacked with `dpkg-deb -x`

The thresholds were tuned on the `train` splits of the first two, and on other wallpapers. None of
the photos, fonts or texts in `accuracy` was used to tune them or to fit the watermark probe.
"""

import json
import os
import random
import resource
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from benchmarks.processes import KGEN_COMMAND, measure_command
from benchmarks.quality.degradations import DEGRADATIONS, DUPLICATE_TRANSFORMS
from kgen.curate.quality_metrics import QUALITY_METRICS
from kgen.media.images import read_image

ROLES = "good", "copy", "caption", "watermark", "spoiled"
EXPECTED_CHECKS = {
    "caption": {"similarity"},
    "watermark": {"watermark"},
    "spoiled": {*QUALITY_METRICS, "aesthetic"},
}
FONT_PATTERNS = "Liberation*.ttf", "Liberation*Bold.ttf", "lobster.otf", "Kaushan*.otf"
WATERMARK_TEXTS = (
    "SAMPLE", "© Maria Lind 2021", "snapmarket", "www.lensworks.example", "@wild_frames",
    "Do not copy", "P. Novak Images", "watermark",
)  # fmt: skip
# These captions were written by a model. Keys are file name prefixes.
WALLPAPER_CAPTIONS = {
    "Bridge": "the cables of a bridge over a river and a blue sky",
    "Dragonfly": "a dragonfly on a twig in front of a leafy tree",
    "Picture_0B": "half a fig in a red bowl",
    "Picture_1A": "paintbrushes covered in bright paint",
    "Wine": "a drum on a beanbag and a bottle of wine on a table",
    "aitzgorri": "a green field and autumn woods below a mountain",
    "free_": "a toy bird hanging from a lamp",
    "friends": "two dogs looking out of a window",
    "greentock": "a close-up of a white clock",
    "life": "a stream running over rocks in a forest",
    "picosdeeuropa": "a trail towards rocky peaks",
    "seeding": "dandelions in a meadow at sunset",
    "sunset": "the sun setting over hills",
}
BASELINE_COMMAND = [sys.executable, "-m", "benchmarks.baselines.transformers_curation"]


class Photo(NamedTuple):
    path: Path
    caption: str | None


def list_test_photos(root: Path) -> list[Photo]:
    annotations = json.loads(next(root.rglob("captions_val2017.json")).read_bytes())["annotations"]
    captions = {entry["image_id"]: entry["caption"] for entry in annotations}
    return [
        *(Photo(path, captions[int(path.stem)]) for path in sorted(root.rglob("val2017/*.jpg"))),
        *(
            Photo(next(root.rglob(f"{name}*by_*.jpg")), text)
            for name, text in WALLPAPER_CAPTIONS.items()
        ),
        *(Photo(path, None) for path in sorted(root.rglob("images/test/*.jpg"))[::2]),
    ]


def write_labeled_dataset(
    root: Path, photos: list[Photo], rotation: int, directory: Path
) -> dict[str, tuple[str, str]]:
    """Write a dataset with injected defects, and return each photo's (role, variant) by file stem.

    The five values of `rotation` assign every role to every photo.
    """
    from training.watermarks import add_watermark

    directory.mkdir(parents=True, exist_ok=True)
    fonts = [sorted(root.rglob(pattern)) for pattern in FONT_PATTERNS]
    rng = random.Random(rotation)
    ground_truth = {}
    variants = {"copy": cycle(DUPLICATE_TRANSFORMS), "spoiled": cycle(DEGRADATIONS)}
    for index, (path, caption) in enumerate(photos):
        role = ROLES[(index + rotation) % len(ROLES)]
        name = f"{index:03}"
        variant = next(variants[role]) if role in variants else ""
        if role == "caption" and not caption:
            continue
        if role == "caption":
            caption = rng.choice([p.caption for p in photos if p.caption not in (None, caption)])
        if role in ("good", "copy", "caption"):
            shutil.copyfile(path, directory / f"{name}.jpg")
        if role in ("copy", "watermark", "spoiled"):
            image = read_image(path)
            if role == "watermark":
                image = add_watermark(image, rng.choice(fonts), WATERMARK_TEXTS, rng)[0]
            else:
                image = (DUPLICATE_TRANSFORMS | DEGRADATIONS)[variant](image, rng)
            suffix = "b" if role == "copy" else ""
            image.save(directory / f"{name}{suffix}.jpg", quality=90)
        if caption:
            for file in list(directory.glob(f"{name}*.jpg")):
                file.with_suffix(".txt").write_text(caption)
        ground_truth[name] = role, variant
    return ground_truth


def _run_curate(directory: Path, *flags: object) -> dict[str, dict[str, Any]]:
    lines = measure_command(
        *KGEN_COMMAND, "curate", directory, "--json", "-q", "--no-page", *flags
    ).stdout.splitlines()
    return {Path(result["path"]).stem: result for result in map(json.loads, lines)}


def _iterate_outcomes(
    ground_truth: dict[str, tuple[str, str]], results: dict[str, dict[str, Any]]
) -> Iterator[tuple[str, bool]]:
    for name, (role, variant) in ground_truth.items():
        check = results[name]["check"]
        if role == "good":
            yield "good: rejected", bool(check)
            if check:
                yield f"good: rejected for {check}", True
        elif role == "copy":
            checks = check, results[f"{name}b"]["check"]
            yield "copy: no more than one stays", any(checks)
            # Skip pairs in which a different check rejected one of the images.
            if "duplicates" in checks or not any(checks):
                yield "copy: matched, where both were fit", "duplicates" in checks
            if "duplicates" in checks and variant in ("shrunk", "enlarged", "trimmed"):
                yield f"copy: the original stays, {variant}", not check
        else:
            yield f"{role}: rejected", bool(check)
            yield f"{role}: rejected for that", check in EXPECTED_CHECKS[role]
            if variant:
                yield f"{role}: rejected, {variant}", bool(check)


def benchmark_accuracy(root: Path, work_directory: Path) -> None:
    photos = list_test_photos(root)
    ground_truths = [
        write_labeled_dataset(root, photos, rotation, work_directory / f"turn-{rotation}")
        for rotation in range(len(ROLES))
    ]
    # The Berkeley photos are 321 pixels high, so `--min-size` overrides the strict tier's limit.
    for tier_flags in (), ("--strict", "--min-size", 256):
        occurrence_counts = Counter[str]()
        total_counts = Counter[str]()
        for rotation, ground_truth in enumerate(ground_truths):
            results = _run_curate(
                work_directory / f"turn-{rotation}", "--skip", "captions", *tier_flags
            )
            for label, occurred in _iterate_outcomes(ground_truth, results):
                occurrence_counts[label] += occurred
                total_counts[label] += 1
        print("strict" if tier_flags else "default")
        for label, count in sorted(total_counts.items()):
            print(f"  {label}: {occurrence_counts[label]} of {count}", flush=True)


def _measure_command(label: str, *command: object) -> str:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run = measure_command(*command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"{label}: {seconds:.1f} CPU s, {run.seconds:.1f} s, {run.peak_gb:.3f} GB", flush=True)
    return run.stdout


def _write_mosaics(root: Path, directory: Path, count: int) -> None:
    """Write `count` 1024×768 mosaics of four photos. Every twentieth duplicates its predecessor."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = sorted(root.rglob("images/*/[0-9]*.jpg"))
    tiles = [ImageOps.fit(read_image(path), (512, 384)) for path in paths]
    rng = random.Random(0)
    transforms = cycle(DUPLICATE_TRANSFORMS.values())
    image = Image.new("RGB", (1, 1))
    for index in range(count):
        if index % 20 == 19:
            image = next(transforms)(image, rng)
        else:
            image = Image.new("RGB", (1024, 768))
            for corner, tile in enumerate(rng.sample(tiles, 4)):
                image.paste(tile, (corner % 2 * 512, corner // 2 * 384))
        image.save(directory / f"{index:05}.jpg", quality=85)


def benchmark_duplicates(root: Path, work_directory: Path) -> None:
    page_flags = "--page", work_directory / "page.html", "--force"
    for count, flags in (1_000, ("--no-page",)), (10_000, ("--no-page",)), (10_000, page_flags):
        if not (directory := work_directory / f"mosaics-{count}").exists():
            # Build the mosaics in a subprocess, because a child inherits its parent's peak memory.
            with ProcessPoolExecutor(1) as executor:
                executor.submit(_write_mosaics, root, directory, count).result()
        shutil.rmtree(os.environ["KGEN_CACHE"], ignore_errors=True)
        command = *KGEN_COMMAND, "curate", directory, "--only", "duplicates", "--json", "-q"
        stdout = _measure_command(f"kgen {flags[0]}, {count}", *command, *flags)
        pairs = [
            sorted(int(Path(result[key]).stem) for key in ("path", "copy_of"))
            for result in map(json.loads, stdout.splitlines())
            if result["copy_of"]
        ]
        correct_count = sum(second % 20 == 19 and first == second - 1 for first, second in pairs)
        print(
            f"  found {correct_count} of {count // 20}, and {len(pairs) - correct_count} wrongly",
            flush=True,
        )
    duplicate_paths = _measure_command(
        "ImageHash, 1000", *BASELINE_COMMAND, work_directory / "mosaics-1000", "duplicates"
    ).split()
    correct_count = sum(int(Path(path).stem) % 20 == 19 for path in duplicate_paths)
    print(f"  found {correct_count} of 50, and {len(duplicate_paths) - correct_count} wrongly")


def benchmark_speed(root: Path, work_directory: Path) -> None:
    """Time curation of the captioned photos, with a fifth of them in each role."""
    photos = [photo for photo in list_test_photos(root) if photo.caption]
    write_labeled_dataset(root, photos, 0, directory := work_directory / "captioned")
    shutil.rmtree(os.environ["KGEN_CACHE"], ignore_errors=True)
    print(len(list(directory.glob("*.jpg"))), "images")
    command = *KGEN_COMMAND, "curate", "-q", "--page", work_directory / "page.html", "--force"
    _measure_command("transformers and ImageHash", *BASELINE_COMMAND, directory, "scores")
    _measure_command("kgen", *command, directory)
    _measure_command("kgen, with another limit", *command, directory, "--min-aesthetic", 3)
    (uncaptioned_directory := work_directory / "bare").mkdir(exist_ok=True)
    for path, _ in photos[::8]:
        shutil.copy(path, uncaptioned_directory)
    _measure_command(
        "captions for 8, transformers", *BASELINE_COMMAND, uncaptioned_directory, "captions"
    )
    _measure_command("captions for 8, kgen", *command, uncaptioned_directory, "--only", "captions")


if __name__ == "__main__":
    task = sys.argv[1]
    (photos_directory, work_directory) = map(Path, sys.argv[2:])
    os.environ["KGEN_CACHE"] = str(work_directory / f"cache-{task}")
    {"accuracy": benchmark_accuracy, "duplicates": benchmark_duplicates, "speed": benchmark_speed}[
        task
    ](photos_directory, work_directory)
