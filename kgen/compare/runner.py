"""Entry points of the `compare` and `tally` commands."""

import os
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kgen.batch.runner import run_batch
from kgen.compare.adoption import adopt_study, find_unrecorded_files
from kgen.compare.anonymize import BALLOT_MEDIA_DIRECTORY, write_copies
from kgen.compare.grid import Grid
from kgen.compare.pages import write_ballot, write_report
from kgen.compare.plurals import format_count
from kgen.compare.prompt_alignment import download_alignment_model, score_prompt_alignment
from kgen.compare.rankings import Tally, tally_votes
from kgen.compare.redaction import migrate_study
from kgen.compare.reproduce_command import get_runtime_flags
from kgen.compare.sheet import list_sheets, write_sheets
from kgen.compare.study import (
    BALLOT_DIRECTORY,
    BALLOT_PAGE,
    LOCK_FILE,
    MANIFEST_FILE,
    PREVIEWS_DIRECTORY,
    REPORT_FILE,
    RESULTS_DIRECTORY,
    KeyValueLog,
    Study,
    read_study,
    write_versioned_json,
)
from kgen.compare.study_builder import assign_public_names, build_study
from kgen.compare.timings import TimingLog
from kgen.compare.votes import add_votes, iter_decoded_votes
from kgen.core.atomic import remove_orphaned_partials
from kgen.core.hashing import FINGERPRINT_DIGITS
from kgen.core.locks import acquire_file_lock
from kgen.core.ownership import OwnedDirectory
from kgen.errors import InputError, KgenError
from kgen.runtime.executor import Executor
from kgen.runtime.runner import RunOptions
from kgen.storage.paths import OutputTarget, check_writable
from kgen.tasks.events import Event, EventCallback, Result

DEFAULT_DIRECTORY = "study"
RUNTIME_FLAGS_FILE = ".kgen-machine-flags"
_NO_TIMEOUT = -1


def _resolve_study_directory(output: OutputTarget) -> Path:
    study_directory = output.path if output.target else Path(DEFAULT_DIRECTORY)
    is_file = study_directory.exists() or (study_directory.suffix and not output.to_directory)
    if output.to_stdout or (is_file and not study_directory.is_dir()):
        raise InputError(
            f"a study is a directory, and {study_directory} is not; give one, as in -o study/"
        )
    check_writable(study_directory)
    return study_directory


def _check_replaceable(directory: OwnedDirectory, *names: str) -> None:
    for path in sorted(
        {directory.root / name for name in names} - set(find_unrecorded_files(directory))
    ):
        directory.check_replaceable(path)


def _check_results_preserved(study_directory: Path, planned_names: set[str]) -> None:
    """Raise InputError if the stored study has a result that is not in `planned_names`.

    A study may be extended, but a different study would overwrite its report, ballot and sheets.
    """
    file_names = [cell.file_name for *_, cell in read_study(study_directory).iter_cells()]
    if dropped_count := sum(file not in planned_names for file in file_names):
        raise InputError(
            f"{study_directory} holds a study, "
            f"and this one would change or drop {dropped_count} of its "
            f"{format_count(len(file_names), 'result')}, with any votes on them; "
            "add --update to do "
            "that, or give -o another directory"
        )


def _write_manifest(directory: OwnedDirectory, study: Study) -> None:
    """Write study.json. The sheets are deleted first, so a killed run leaves no stale sheet."""
    directory.remove_files(list_sheets(directory))
    write_versioned_json(directory, directory.root / MANIFEST_FILE, study)


def _write_ballot_and_sheets(
    directory: OwnedDirectory, study: Study, sources: Mapping[str, Path], on_event: EventCallback
) -> None:
    for name in ("", BALLOT_DIRECTORY, BALLOT_MEDIA_DIRECTORY, PREVIEWS_DIRECTORY):
        remove_orphaned_partials(directory.root / name)
    write_copies(directory, study, sources, on_event=on_event)
    for path in (*write_sheets(directory, study), write_ballot(directory, study)):
        on_event(Result({"path": str(path)}))


def _update_report(directory: OwnedDirectory, study: Study, on_event: EventCallback) -> Tally:
    tally = tally_votes(iter_decoded_votes(directory.root, study, on_event), study.labels)
    write_report(directory, study, tally)
    return tally


def run_study(
    grid: Grid,
    options: RunOptions,
    executor: Executor,
    on_event: EventCallback,
    ray_address: str | None,
    should_score: bool,
) -> None:
    """Generate the missing results of `grid`, then write the sheets, ballot and report.

    A failed job leaves its cell empty, and the error is raised after the report is written.
    """
    study_directory = _resolve_study_directory(options.output)
    directory = OwnedDirectory(study_directory)
    _check_replaceable(directory, MANIFEST_FILE, REPORT_FILE, BALLOT_PAGE)
    options = replace(
        options,
        output=replace(
            options.output, target=f"{study_directory / RESULTS_DIRECTORY}{os.sep}", is_literal=True
        ),
    )
    # A segment cache hit would distort the variant's timing.
    options = replace(options, use_segment_cache=False)
    timings = TimingLog(study_directory, options.batch_size)
    result_paths: dict[int, Path] = {}
    runtime_flags = KeyValueLog[list[str]](study_directory / RUNTIME_FLAGS_FILE, list)
    current_flags = get_runtime_flags(executor.runtime_config)

    def run_grid(run_options: RunOptions, on_event: EventCallback) -> None:
        run_batch(
            grid.iter_batch_rows(),
            Path(DEFAULT_DIRECTORY),
            {},
            run_options,
            executor,
            on_event,
            ray_address,
            grid.get_cell_location,
            checks_memory=options.dry_run,
        )

    def handle_event(event: Event) -> None:
        if isinstance(event, Result):
            record = event.record
            result_paths[record["line"]] = path = Path(record["path"])
            trial, variant, job = grid.get_cell(record["line"])
            if not (options.dry_run or record.get("skipped")):
                seconds = None if record.get("resumed") else record["seconds"]
                timings.add_timing(path.name, seconds, job=job, variant=variant)
                if runtime_flags.get(path.name, []) != current_flags:
                    runtime_flags.add(path.name, current_flags)
            event = Result(record | {"line": trial.line_number, "variant": variant})
        on_event(event)

    if (study_directory / MANIFEST_FILE).exists() and not (options.update or options.output.force):
        events: list[Event] = []
        run_grid(replace(options, dry_run=True), events.append)
        planned_names = {
            Path(event.record["path"]).name for event in events if isinstance(event, Result)
        }
        _check_results_preserved(study_directory, planned_names)
    weights_path = (
        download_alignment_model(on_event) if should_score and not options.dry_run else None
    )
    failure = None
    try:
        run_grid(options, handle_event)
    except KgenError as error:
        if isinstance(error, InputError) or not result_paths:
            raise
        failure = error
    if options.dry_run:
        return
    with acquire_file_lock(study_directory / LOCK_FILE, _NO_TIMEOUT):
        adopt_study(directory)
        previous_study = (
            read_study(study_directory) if (study_directory / MANIFEST_FILE).exists() else None
        )
        study, sources = build_study(
            grid,
            previous_study.secret if previous_study else secrets.token_hex(FINGERPRINT_DIGITS // 2),
            result_paths=result_paths,
            timings=timings,
            runtime_flags=runtime_flags,
            names=assign_public_names(grid, on_event),
        )
        if study != previous_study:
            _write_manifest(directory, study)
        _write_ballot_and_sheets(directory, study, sources, on_event=on_event)
        try:
            if weights_path:
                executor.release_models()
                score_prompt_alignment(
                    study_directory,
                    study,
                    weights_path,
                    runtime_config=executor.runtime_config,
                    on_event=on_event,
                )
        finally:
            _update_report(directory, study, on_event)
    on_event(Result({"path": str(study_directory / REPORT_FILE)}))
    if failure:
        raise failure


def run_tally(study_directory: Path, vote_files: Sequence[Path], on_event: EventCallback) -> Tally:
    # Validate before locking, since the lock would create a missing directory.
    read_study(study_directory)
    with acquire_file_lock(study_directory / LOCK_FILE, _NO_TIMEOUT):
        directory = OwnedDirectory(study_directory)
        adopt_study(directory)
        directory.check_replaceable(study_directory / REPORT_FILE)
        stored_study = read_study(study_directory)
        study = migrate_study(stored_study)
        add_votes(directory, study, vote_files, on_event=on_event)
        if study != stored_study:
            _write_manifest(directory, study)
            # Raised for a missing preview, which only `compare` can regenerate.
            with suppress(InputError):
                write_sheets(directory, study)
        return _update_report(directory, study, on_event)
