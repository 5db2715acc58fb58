"""Train `mini` on rendered landscapes. Run again to resume."""

import argparse
from pathlib import Path

from training.landscapes import generate_landscapes
from training.stages import train_mini

IMAGE_COUNT = 19_200


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m training", description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/mini"), help="data and checkpoints")
    parser.add_argument("--output", type=Path, default=Path("kgen/models/mini"))
    parser.add_argument("--scale", type=float, default=1, help="multiplies every stage's steps")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    count = max(4, round(IMAGE_COUNT * min(options.scale, 1)))
    train_mini(
        generate_landscapes(count, options.seed),
        work_directory=options.work,
        output_directory=options.output,
        scale=options.scale,
        seed=options.seed,
    )


if __name__ == "__main__":
    main()
