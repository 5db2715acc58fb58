"""Count what a steady SDXL animation frame asks of a GPU. These are counts, and no GPU times."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.cases import run_cases
from benchmarks.checkpoints.random_models import write_sdxl
from benchmarks.simulated_gpu import OperatorCounter, simulate_gpu
from kgen.api import make
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.tasks import frame_stream
from kgen.tasks.events import Event, Progress


class FrameCounts(NamedTuple):
    """The mean per frame."""

    operator_calls: Counter[str]
    synchronizations: float
    blocking_uploads: float
    graph_replays: float


def count_frame_work(
    model: Path, output: Path, *, frame_count: int, steady_frame_count: int, **job: Any
) -> FrameCounts:
    """Animate on the stand-in GPU, and count over the frames just before the last two."""
    snapshots = {}
    with simulate_gpu() as gpu:
        counter = OperatorCounter(gpu)
        last_frame = frame_count - 2
        first_frame = last_frame - steady_frame_count

        def record_counts(event: Event) -> None:
            if isinstance(event, Progress) and event.unit == "frames":
                totals = len(gpu.synchronizations), gpu.blocking_uploads, gpu.replay_count
                snapshots[event.done] = totals
                # Counting slows every operator, so it covers only the steady frames.
                if event.done == first_frame:
                    counter.__enter__()
                elif event.done == last_frame:
                    counter.__exit__(None, None, None)

        scene = {"prompt": "a lake", "camera": "zoom-in", "seconds": frame_count / 24}
        make(
            scenes=[scene],
            model=str(model),
            depth=str(BUILT_IN_DIRECTORY / "depth"),
            size="64x64",
            seed=1,
            device="cuda",
            precision="fp32",
            output=output,
            cache=output.with_suffix(".cache"),  # Other settings get modules of their own.
            on_event=record_counts,
            **job,
        )
    return FrameCounts(
        Counter({name: count / steady_frame_count for name, count in counter.counts.items()}),
        *(
            (end - start) / steady_frame_count
            for start, end in zip(snapshots[first_frame], snapshots[last_frame], strict=True)
        ),
    )


def benchmark_frame(directory: Path) -> None:
    """A network's depth does not matter, since all of its calls are inside a graph."""
    frame_stream.CHECKPOINT_INTERVAL_SECONDS = 10**6  # The stand-in takes seconds per frame.
    model = write_sdxl(directory / "sdxl")
    for fast, frame_count, steady_frame_count in ((False, 44, 6), (True, 104, 12)):
        counts = count_frame_work(
            model,
            directory / f"{fast}.mp4",
            frame_count=frame_count,
            steady_frame_count=steady_frame_count,
            fast=fast,
        )
        print(
            f"{'--fast' if fast else 'default':10}{counts.operator_calls.total():6.0f} operator "
            f"calls, {counts.graph_replays:.1f} graph replays, {counts.synchronizations:.1f} "
            f"synchronizations, {counts.blocking_uploads:.1f} blocking uploads"
        )
        print(*(f"{name} {count:.0f}" for name, count in counts.operator_calls.most_common(12)))


if __name__ == "__main__":
    run_cases(__doc__, {"frame": benchmark_frame})
