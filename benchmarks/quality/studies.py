"""Measure the error rates, prompt alignment scorer and overhead of `kgen compare` studies."""

import json
import os
import random
import statistics
import time
from itertools import combinations, cycle
from pathlib import Path

from PIL import Image

from benchmarks.cases import run_cases
from benchmarks.processes import KGEN_COMMAND, measure_command
from kgen.batch.runner import run_batch
from kgen.compare.grid import Grid
from kgen.compare.prompts import PromptSet
from kgen.compare.rankings import Tally, tally_votes
from kgen.compare.runner import run_study
from kgen.compare.study import Case
from kgen.compare.votes import QUESTIONS, DecodedVote
from kgen.media.images import read_image
from kgen.recipes.lines import Row
from kgen.recipes.runtime import RuntimeConfig
from kgen.runtime.executor import Executor
from kgen.runtime.runner import RunOptions
from kgen.storage.paths import OutputTarget
from kgen.tasks.base import ExecutionPlan
from kgen.tasks.events import EventCallback, ImageGenerated

STUDY_COUNT = 1_000
CHROMIUM_FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip


def simulate_study(
    seed: int,
    prompt_count: int,
    voter_count: int,
    preference: float = 0.5,
    variant_count: int = 2,
    category_count: int = 0,
    tie_probability: float = 0,
) -> Tally:
    """Simulate a study in which each pair's first variant wins `preference` of the non-tie votes.

    `preference` is the mean of a wide beta distribution, which is sampled for each prompt.
    """
    rng = random.Random(seed)
    answers = []
    for prompt in range(prompt_count):
        category = str(prompt % category_count) if category_count else None
        case = Case(prompt="", category=category, prompt_id=prompt, seed=0, cells=[])
        for question in QUESTIONS:
            for pair in combinations(range(variant_count), 2):
                prompt_preference = rng.betavariate(2 * preference, 2 * (1 - preference))
                for voter in range(voter_count):
                    winner = (
                        None
                        if rng.random() < tie_probability
                        else pair[rng.random() > prompt_preference]
                    )
                    answers.append(
                        DecodedVote(str(voter), question, case=case, pair=pair, winner=winner)
                    )
    return tally_votes(answers, list("ABCDEFGH"[:variant_count]))


def has_any_winner(tally: Tally) -> bool:
    return any(s.winner for q in tally.questions for s in (q.overall, *q.categories))


def benchmark_error_rates(_: Path) -> None:
    for prompt_count, voter_count, variant_count, category_count in (
        (60, 1, 2, 0), (60, 1, 2, 12), (30, 10, 2, 0), (8, 3, 2, 0), (200, 1, 2, 4), (30, 1, 4, 0),
    ):  # fmt: skip
        studies = (
            simulate_study(
                n,
                prompt_count,
                voter_count,
                preference=0.5,
                variant_count=variant_count,
                category_count=category_count,
            )
            for n in range(STUDY_COUNT)
        )
        print(
            f"{variant_count} equal variants, {prompt_count} prompts, {voter_count} voters, "
            f"{category_count} "
            f"categories: any winner in {sum(map(has_any_winner, studies)) / STUDY_COUNT:.1%}"
        )
    for voter_count in (1, 3):
        winners = [
            q.overall.winner
            for n in range(STUDY_COUNT)
            for q in simulate_study(
                n, prompt_count=60, voter_count=voter_count, preference=0.7
            ).questions
        ]
        print(
            f"70:30, 60 prompts, {voter_count} voters: "
            f"found in {winners.count('A') / len(winners):.1%}"
        )


def benchmark_prompt_alignment(directory: Path) -> None:
    """Print how often an image scores higher with its prompt than with a dissimilar prompt.

    Dissimilar prompts differ in both terrain and time of day.
    """
    import torch

    from kgen.compare.prompt_alignment import download_alignment_model
    from kgen.generate.image_ops import pil_to_tensor
    from kgen.models.auxiliary.similarity import SiglipEncoder
    from kgen.models.loader import ModelManager

    terrains = "sand dunes", "snowy mountains", "green hills", "a forest", "the sea", "a canyon"
    scenes = [
        (terrain, time_of_day)
        for terrain in terrains
        for time_of_day in ("dawn", "noon", "sunset", "night")
    ]
    prompts = [f"{terrain} at {time_of_day}" for terrain, time_of_day in scenes]
    (directory / "prompts.txt").write_text("\n".join(prompts))
    command = "compare prompts.txt -m mini --vary seed=1,2 --json -q"
    results = map(
        json.loads,
        measure_command(*KGEN_COMMAND, *command.split(), directory=directory).stdout.splitlines(),
    )
    similarity = SiglipEncoder(
        download_alignment_model(lambda _: None), model_manager := ModelManager(RuntimeConfig())
    )
    texts = similarity.encode_texts(prompts)
    wins = []
    for result in (result for result in results if "variant" in result):
        image = pil_to_tensor(read_image(directory / result["path"]), model_manager.device)
        scores = texts @ similarity.encode_images([image])[0]
        prompt_index = prompts.index(result["prompt"])
        is_dissimilar = [set(scene).isdisjoint(scenes[prompt_index]) for scene in scenes]
        wins.append(scores[prompt_index] > scores[is_dissimilar])
    print(f"{len(wins)} images: matching prompt higher in {torch.cat(wins).float().mean():.1%}")


class _ReplayExecutor(Executor):
    """Executor that emits pregenerated images, which excludes model time and its variance."""

    def __init__(self, images: list[Image.Image]) -> None:
        super().__init__(RuntimeConfig())
        self._images = cycle(images)

    def run_plan(self, plan: ExecutionPlan, on_event: EventCallback) -> None:
        on_event(ImageGenerated(0, next(self._images)))


def benchmark_overhead(directory: Path) -> None:
    """Time a study against a batch of the same 2,000 images, relative to generation time."""
    command = "txt2img lake -m mini -s 0 --count 9 --json -q"
    lines = measure_command(
        *KGEN_COMMAND, *command.split(), directory=directory
    ).stdout.splitlines()
    results = list(map(json.loads, lines))
    generation_seconds = 2000 * statistics.median(result["seconds"] for result in results)
    executor = _ReplayExecutor([read_image(directory / result["path"]) for result in results])
    rows = [Row(n, {"prompt": f"a mountain lake {n}", "model": "mini"}) for n in range(1000)]
    variant_rows = [
        Row(n, values | {"guidance": guidance_scale})
        for guidance_scale in (3, 6)
        for n, values in rows
    ]
    ignore_event: EventCallback = lambda _: None  # noqa: E731

    start_time = time.perf_counter()
    run_batch(
        variant_rows,
        Path("rows"),
        flags={},
        options=RunOptions(OutputTarget(f"{directory}/batch/")),
        executor=executor,
        on_event=ignore_event,
    )
    batch_end_time = time.perf_counter()
    grid = Grid(PromptSet(rows), {"guidance": ["3", "6"]}, {}, ignore_event)
    run_study(
        grid,
        RunOptions(OutputTarget(f"{directory}/study/")),
        executor,
        on_event=ignore_event,
        ray_address=None,
        should_score=False,
    )
    overhead_seconds = time.perf_counter() - batch_end_time - (batch_end_time - start_time)
    print(
        f"a study adds {overhead_seconds:.1f} s to {generation_seconds:.0f} s, "
        f"{overhead_seconds / generation_seconds:.1%}"
    )
    browser = ["chromium", "--headless", "--log-level=3", f"--user-data-dir={directory}/profile"]
    browser += CHROMIUM_FLAGS
    if os.geteuid() == 0:
        browser.append("--no-sandbox")
    browser.append("--screenshot")
    (directory / "study" / "empty.html").touch()
    for name in ("empty.html", "report.html", "ballot/index.html"):
        runs = (
            measure_command(*browser, directory / "study" / name, directory=directory)
            for _ in range(3)
        )
        print(f"Chromium starts and draws {name} in {min(run.seconds for run in runs):.2f} s")


if __name__ == "__main__":
    run_cases(
        __doc__,
        {
            "error_rates": benchmark_error_rates,
            "prompt_alignment": benchmark_prompt_alignment,
            "overhead": benchmark_overhead,
        },
    )
