"""Measure `kgen batch --dry-run` on 100,000 rows, against the checkout in BASELINE_CHECKOUT.

ROW_COUNT sets another number of rows.
"""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.cases import run_cases
from benchmarks.processes import KGEN_COMMAND, measure_command

ROOT = Path(__file__).parents[2]
# The header of each case's file, and the line of each row.
FORMATS: dict[str, tuple[str, Callable[[int], str]]] = {
    "json": ("", lambda n: json.dumps({"prompt": f"a lake {n}", "seed": n})),
    "weighted": ("", lambda n: f"a (misty:1.2) lake at dawn, number {n}"),
    "table": (
        "id,prompt,style,steps,output",
        lambda n: f"r{n},a lake {n},anime,{10 + n % 20},out/r{n}.png",
    ),
}


def benchmark_listing(name: str, directory: Path) -> None:
    header, format_row = FORMATS[name]
    row_count = int(os.environ.get("ROW_COUNT", 100_000))
    (directory / "rows.txt").write_text("\n".join([header, *map(format_row, range(row_count))]))
    cpu_seconds, paths = [], []
    for checkout in filter(None, (str(ROOT), os.environ.get("BASELINE_CHECKOUT"))):
        run = measure_command(
            *("env", f"PYTHONPATH={Path(checkout).absolute()}", *KGEN_COMMAND),
            *("batch", "rows.txt", "--dry-run", "--json"),
            directory=directory,
        )
        cpu_seconds.append(run.cpu_seconds)
        paths.append([json.loads(line)["path"] for line in run.stdout.splitlines()])
        print(f"{name}, {checkout}: {run.cpu_seconds:.1f} CPU s, {run.peak_gb:.2f} GB", flush=True)
    if len(paths[0]) != row_count or paths[0] != paths[-1]:
        raise SystemExit("the listings are incomplete, or differ in their file names")
    if len(cpu_seconds) > 1:
        print(f"{name}: {cpu_seconds[1] / cpu_seconds[0]:.1f} times as fast")


if __name__ == "__main__":
    run_cases(__doc__, {name: partial(benchmark_listing, name) for name in FORMATS})
