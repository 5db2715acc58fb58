"""Construction of the `Study` manifest from a grid and its result files."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice
from pathlib import Path

from kgen.compare.grid import Grid, Trial, build_batch_row
from kgen.compare.redaction import InputCollector, PublicNames, map_axes
from kgen.compare.reproduce_command import format_reproduce_command
from kgen.compare.study import Case, Cell, Study, compute_blind_id
from kgen.compare.timings import TimingLog
from kgen.core.hashing import compute_fingerprint
from kgen.core.types import parse_path
from kgen.models.checkpoints.digests import hash_path
from kgen.recipes.annotations import map_paths
from kgen.recipes.jobs import Job
from kgen.recipes.loras import ensure_sequence
from kgen.tasks.events import EventCallback, Note

# Maps each job key whose input file is shown to voters to the suffix of its blind copy.
SOURCE_SUFFIXES = {"image": ".jpg", "video": ".mp4", "reference": ".jpg", "control_image": ".jpg"}
MAX_RENAME_NOTES = 10


def assign_public_names(grid: Grid, on_event: EventCallback) -> PublicNames:
    paths = InputCollector()
    map_axes(grid.axes, paths)
    for trial in grid.trials:
        for job in trial.jobs:
            map_paths(type(job), build_batch_row(job), paths)
    names = PublicNames(paths)
    for path, name in islice(names.renamed.items(), MAX_RENAME_NOTES):
        on_event(Note(f"the study shows {path} as {name}, since another input has its name"))
    if len(names.renamed) > MAX_RENAME_NOTES:
        on_event(Note(f"in all, {len(names.renamed)} inputs are numbered in this way"))
    return names


def _list_shared_sources(trial: Trial) -> Iterator[tuple[Path, str]]:
    """Yield (path, copy suffix) for each input that all jobs of `trial` have in common.

    An input that differs between jobs is omitted, because it would reveal the variant.
    """
    for key, suffix in SOURCE_SUFFIXES.items():
        values = {getattr(job, key, None) for job in trial.jobs}
        if len(values) == 1 and (value := values.pop()):
            files = [entry.file for entry in value] if key == "reference" else value
            paths = map(parse_path, ensure_sequence(files))
            # A pipe cannot be read again.
            yield from ((path, suffix) for path in paths if path.is_file() or path.is_dir())


def build_study(
    grid: Grid,
    secret: str,
    *,
    result_paths: Mapping[int, Path],
    timings: TimingLog,
    runtime_flags: Mapping[str, list[str]],
    names: PublicNames,
) -> tuple[Study, dict[str, Path]]:
    """Return the study, and a mapping from each source copy's name to its input path.

    `result_paths` is keyed by cell index, and `runtime_flags` by result file name.
    """
    sources: dict[str, Path] = {}

    @cache
    def add_source(path: Path, suffix: str) -> str:
        name = compute_fingerprint([secret, "source", hash_path(path)]) + suffix
        sources[name] = path
        return name

    def build_cell(index: int, job: Job, prompt: str | None) -> Cell | None:
        if (path := result_paths.get(index)) is None:
            return None
        seconds, includes_load_time = timings.get_timing(path.name)
        return Cell(
            file_name=path.name,
            blind_id=compute_blind_id(path, secret),
            command=format_reproduce_command(
                job, names.get_argument, runtime_flags.get(path.name, ())
            ),
            seconds=seconds,
            includes_load_time=includes_load_time,
            prompt=prompt,
        )

    prompt_ids: dict[str, int] = {}
    cases = []
    for trial_index, trial in enumerate(grid.trials):
        shares_prompt = len(set(trial.prompts)) == 1
        first_index = trial_index * len(trial.jobs)
        cells = [
            build_cell(first_index + index, job, None if shares_prompt else trial.prompts[index])
            for index, job in enumerate(trial.jobs)
        ]
        # The input of a case with no result may be missing or unreadable.
        shared_sources = _list_shared_sources(trial) if any(cells) else ()
        cases.append(
            Case(
                prompt=trial.prompts[0] if shares_prompt else "",
                category=trial.category,
                prompt_id=prompt_ids.setdefault(trial.prompt_key, len(prompt_ids)),
                seed=None if "seed" in grid.axes else trial.jobs[0].seed,
                cells=cells,
                sources=list(dict.fromkeys(add_source(*source) for source in shared_sources)),
            )
        )
    axes = map_axes(grid.axes, names.get_label)
    return Study(secret=secret, axes=axes, credit=grid.credit, cases=cases), sources
