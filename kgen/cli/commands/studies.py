"""Commands for side-by-side studies."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kgen.cli.option_groups import CommandGroup
from kgen.cli.options import (
    CommonOptions,
    DurationOptions,
    ImageOptions,
    OptionalInt,
    OptionalPath,
    OptionalStr,
    OutputOptions,
    Ray,
    RuntimeOptions,
    SizeOptions,
    StrengthOptions,
    create_argument,
    merge_option_groups,
    task_option,
)
from kgen.cli.text import escape_control_characters

if TYPE_CHECKING:
    from kgen.compare.rankings import CategoryResult

commands = CommandGroup()


@commands.add
def compare(
    prompts: Annotated[
        str, create_argument("PROMPTS", "A prompt, a batch file, a recipe, or parti.")
    ],
    duration_options: DurationOptions,
    common_options: CommonOptions,
    size_options: SizeOptions,
    strength_options: StrengthOptions,
    image_options: ImageOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
    vary: Annotated[
        list[str] | None,
        task_option(
            "--vary KEY=A,B", "A job's key, and a list or a range such as 10-40 (+10); up to 3."
        ),
    ] = None,
    name: Annotated[
        OptionalStr, task_option("--task NAME", "What to run, such as txt2vid (txt2img).")
    ] = None,
    image: Annotated[
        OptionalPath, task_option("--image FILE", "The input image, for a task that takes one.")
    ] = None,
    sample: Annotated[
        OptionalInt,
        task_option("--sample N", "Take this many prompts (all of a file; 60 of parti).", min=1),
    ] = None,
    judge: Annotated[bool, task_option("--judge", "Score prompt alignment with SigLIP.")] = False,
    update: Annotated[
        bool, task_option("--update", "Let the study change or drop results.")
    ] = False,
    ray: Ray = None,
) -> None:
    """Compare settings side by side, on the same seeds.

    Writes sheet.png, report.html and a blind ballot/ into the directory -o (study/). Run it again
    to finish it, or with more values to extend it.

    \b
    kgen compare "a lake at dawn" --vary guidance=2,5,9 --vary steps=10,30
    kgen compare parti --vary model=sdxl,flux2-klein --judge -o models/
    """
    from kgen.cli.runner import prepare_run
    from kgen.compare.axes import parse_axes
    from kgen.compare.grid import Grid
    from kgen.compare.prompts import read_prompts
    from kgen.compare.runner import run_study

    flags = merge_option_groups(
        (duration_options, common_options, size_options, strength_options, image_options)
    )
    flags |= {key: value for key, value in {"task": name, "image": image}.items() if value}
    axes = parse_axes(vary or ())
    options, executor, display = prepare_run(output_options, runtime_options, persistent=True)
    with display:
        prompt_set = read_prompts(prompts, sample, bool(common_options.literal), display)
        grid = Grid(prompt_set, axes, flags, display)
        run_study(grid, replace(options, update=update), executor, display, ray, judge)


def _format_result_lines(category_result: "CategoryResult", variants: list[str]) -> Iterator[str]:
    from kgen.compare.plurals import format_count

    name = category_result.category or "Overall"
    counts = (
        f"{format_count(category_result.vote_count, 'vote')}, "
        f"{format_count(category_result.prompt_count, 'prompt')}"
    )
    yield f"  {name} ({counts}). {category_result.verdict}"
    # A category that has a ranking omits its pairwise scores.
    pairs = [] if category_result.category and category_result.ranking else category_result.pairs
    for rank, score in enumerate([*category_result.ranking, *pairs], 1):
        low, high = score.interval
        label = (
            f"{score.variant} against {score.opponent}"
            if score.opponent
            else f"{rank}. {score.variant} (rating {score.rating:.2f})"
        )
        yield (
            f"    {label}: {score.wins} won, {score.ties} tied, {score.losses} lost; "
            f"{score.win_rate:.0%} ({low:.0%} to {high:.0%})"
        )
    for variant in (
        category_result.get_unvoted_variants(variants) if category_result.vote_count else ()
    ):
        yield f"    {variant}: no votes yet"


@commands.add
def tally(
    study: Annotated[Path, create_argument("STUDY", "A directory that `kgen compare` wrote.")],
    votes: Annotated[
        list[Path] | None, create_argument("VOTES...", "Files that its ballot saved.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Add voters' files to a study's report, and print the result.

    kgen tally study/ ~/Downloads/votes-*.json
    """
    from kgen.cli.display import Display
    from kgen.compare.rankings import serialize_tally
    from kgen.compare.runner import run_tally

    result = run_tally(study, votes or (), Display())
    if as_json:
        print(json.dumps(serialize_tally(result)))
        return
    for question in result.questions:
        print(question.text)
        for category_result in (question.overall, *question.categories):
            print(
                *map(
                    escape_control_characters,
                    _format_result_lines(category_result, result.variants),
                ),
                sep="\n",
            )
