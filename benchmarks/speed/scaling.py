"""Measure the time and peak memory of commands on a large input and on one ten times as large."""

import json
from collections.abc import Callable
from pathlib import Path

from PIL import Image
from skimage import data

from benchmarks.cases import run_cases
from benchmarks.processes import KGEN_COMMAND, measure_command

MINI_FLAGS = "-m", "mini", "-q", "--steps", 2


def _compare_scales(
    label: str, count: int, directory: Path, prepare_command: Callable[[int], list[object]]
) -> None:
    runs = [
        measure_command(*KGEN_COMMAND, *prepare_command(n), directory=directory)
        for n in (count, 10 * count)
    ]
    summary = " and ".join(f"{run.seconds:.1f} s, {run.peak_gb:.2f} GB" for run in runs)
    print(f"{count} and {10 * count} {label}: {summary}", flush=True)


def _prepare_dry_run(directory: Path, scenes: list[dict[str, object]]) -> list[object]:
    (directory / "a.yaml").write_text(json.dumps({"scenes": scenes}))
    return ["animate", "a.yaml", "--dry-run", "--json"]


def benchmark_scene_count(directory: Path) -> None:
    scene = {"prompt": "a (misty:1.2) lake", "camera": "sway", "seconds": 0.5}
    _compare_scales(
        "scenes planned", 200, directory, lambda n: _prepare_dry_run(directory, [scene] * n)
    )


def benchmark_frame_count(directory: Path) -> None:
    def prepare_command(count: int) -> list[object]:
        return _prepare_dry_run(
            directory, [{"prompt": "a lake", "camera": "live", "seconds": count / 24}]
        )

    _compare_scales("frames planned", 5_000, directory, prepare_command)


def benchmark_row_count(directory: Path) -> None:
    def prepare_command(count: int) -> list[object]:
        lines = (json.dumps({"prompt": f"a lake {n}", "seed": n}) for n in range(count))
        (directory / "rows.jsonl").write_text("\n".join(lines))
        return ["batch", "rows.jsonl", "--dry-run", "--json"]

    _compare_scales("batch rows checked and listed", 10_000, directory, prepare_command)


def benchmark_finished_rows(directory: Path) -> None:
    """Time the rerun of a finished batch. At strength 0 the first run loads no model."""
    Image.new("RGB", (16, 16)).save(directory / "a.png")

    def prepare_command(count: int) -> list[object]:
        row = {"task": "img2img", "image": "a.png", "strength": 0}
        lines = (json.dumps(row | {"prompt": f"a lake {n}"}) for n in range(count))
        (directory / "rows.jsonl").write_text("\n".join(lines))
        measure_command(
            *KGEN_COMMAND,
            *(command := ["batch", "rows.jsonl", *MINI_FLAGS, "-o", "out/"]),
            directory=directory,
        )
        return command

    _compare_scales("finished rows checked", 1_000, directory, prepare_command)


def benchmark_prompt_length(directory: Path) -> None:
    def prepare_command(count: int) -> list[object]:
        return ["txt2img", ("a (misty:1.2) lake, " * count)[:count], *MINI_FLAGS]

    _compare_scales("characters of a prompt generated", 1_000, directory, prepare_command)


def benchmark_image_size(directory: Path) -> None:
    def prepare_command(megapixels: int) -> list[object]:
        resolution = round(1000 * megapixels**0.5)
        Image.fromarray(data.astronaut()).resize((resolution, resolution)).save(directory / "a.jpg")
        mask = Image.new("1", (resolution, resolution))
        mask.paste(1, (0, 0, resolution // 4, resolution // 4))
        mask.save(directory / "mask.png")
        return [
            "inpaint",
            "a.jpg",
            "a lake",
            "--mask",
            "mask.png",
            "-o",
            f"{resolution}.jpg",
            *MINI_FLAGS,
        ]

    _compare_scales("megapixels inpainted", 12, directory, prepare_command)


def benchmark_animation_length(directory: Path) -> None:
    def prepare_command(count: int) -> list[object]:
        _prepare_dry_run(directory, [{"prompt": "sea", "camera": "spiral", "seconds": count / 24}])
        return ["animate", "a.yaml", "--size", "64x64", *MINI_FLAGS]

    _compare_scales("frames of 64×64 rendered", 384, directory, prepare_command)


if __name__ == "__main__":
    run_cases(
        __doc__,
        {
            "scenes": benchmark_scene_count,
            "frames": benchmark_frame_count,
            "rows": benchmark_row_count,
            "finished": benchmark_finished_rows,
            "prompt": benchmark_prompt_length,
            "photo": benchmark_image_size,
            "animation_length": benchmark_animation_length,
        },
    )
