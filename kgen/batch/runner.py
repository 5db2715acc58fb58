"""Run a batch from start to finish, for the command line and for studies."""

import os
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from kgen.batch.dispatch import (
    LOCK_FILE_PATTERN,
    BatchDispatcher,
    create_skipped_result,
    get_conflict_message,
)
from kgen.batch.expansion import expand_rows
from kgen.batch.items import MAX_ERRORS, BatchItem, raise_input_errors
from kgen.batch.output_status import DirectoryIndex, OutputState, OutputStatus, OutputTracker
from kgen.batch.rows import RowFormatter
from kgen.batch.sheet import BatchSheet
from kgen.batch.source import BatchSource
from kgen.core.atomic import remove_orphaned_partials
from kgen.core.locks import acquire_file_lock
from kgen.errors import InputError, KgenError
from kgen.recipes.importers.batch_file import Row
from kgen.runtime.executor import Executor
from kgen.runtime.memory_check import ResourceReporter
from kgen.runtime.ray_executor import create_ray_executors
from kgen.runtime.runner import RunOptions
from kgen.storage.paths import check_writable
from kgen.tasks.events import EventCallback, Note, Result


def _collect_statuses(
    items: list[BatchItem], tracker: OutputTracker, options: RunOptions
) -> dict[BatchItem, OutputStatus]:
    """Return the status of each item whose path exists, or raise if any is in conflict."""
    statuses: dict[BatchItem, OutputStatus] = {}
    errors: list[str] = []
    reserved_names = {item.name for item in items if item.has_explicit_name}
    for item in filter(DirectoryIndex().may_have_files, items):
        has_pending_dependency = any(
            dependency not in statuses
            or statuses[dependency].state is not OutputState.CURRENT
            or not dependency.path.exists()
            for dependency in item.dependencies
        )
        status = tracker.get_status(item, has_pending_dependency)
        if (
            status.state is OutputState.MISSING
            and item.has_explicit_name
            and not has_pending_dependency
        ):
            status = tracker.renumber_output(item, reserved_names)
        if status.state is not OutputState.MISSING:
            statuses[item] = status
        # A pending dependency may be regenerated unchanged, in which case this item is current.
        if not (has_pending_dependency and status.state is OutputState.STALE) and (
            reason := get_conflict_message(item, status, options)
        ):
            errors.append(reason)
        if len(errors) >= MAX_ERRORS:
            break
    raise_input_errors(errors)
    return statuses


def _remove_orphaned_files(directory: Path) -> None:
    """Remove the partial files and locks that a killed run left in `directory`."""
    remove_orphaned_partials(directory)
    for lock in directory.glob(LOCK_FILE_PATTERN):
        with acquire_file_lock(lock):
            pass


def _list_directories(items: list[BatchItem]) -> list[Path]:
    return list(map(Path, {os.path.dirname(item.name) for item in items}))  # noqa: PTH120


def _select_unfinished_items(
    items: list[BatchItem], tracker: OutputTracker, options: RunOptions, on_event: EventCallback
) -> list[BatchItem]:
    """Check every output path, report the finished items, and return the others."""
    if options.output.to_stdout:
        return items
    statuses, force = _collect_statuses(items, tracker, options), options.output.force
    finished_items = {
        item
        for item, status in statuses.items()
        if status.state is OutputState.CURRENT and not force
    }
    remaining_items = [item for item in items if item not in finished_items]
    for directory in _list_directories(remaining_items):
        check_writable(directory)
    for directory in _list_directories(items) if not options.dry_run else ():
        with suppress(KgenError, OSError):
            _remove_orphaned_files(directory)
    for item, status in statuses.items():
        if item in finished_items:
            on_event(create_skipped_result(item, status))
        elif status.state is OutputState.FOREIGN:
            tracker.mark_stale(item)
    if finished_items:
        on_event(Note(f"{len(finished_items)} of {len(items)} were finished already"))
    return remaining_items


def run_batch(
    rows: Iterable[Row],
    source: Path,
    flags: dict[str, Any],
    options: RunOptions,
    executor: Executor,
    on_event: EventCallback,
    ray_address: str | None = None,
    format_row: RowFormatter | None = None,
    checks_memory: bool = True,
) -> None:
    """Generate the results that `rows` request and that are missing. Each has its row's `line`.

    `source` need not exist. The rows' paths are relative to its directory, it distinguishes this
    batch's results from another's (see `BatchSource`), and messages name it unless `format_row` is
    given. `flags` override the rows' values. With `checks_memory`, a dry run rejects a job
    that would not fit on this machine's device.
    """
    if ray_address and options.output.to_stdout:
        raise InputError("with --ray, images finish in any order; give -o a directory/")
    batch = BatchSource(source)
    format_row = format_row or (lambda line: f"{source}, line {line}")
    expanded_batch = expand_rows(
        batch.hash_rows(rows),
        source,
        format_row=format_row,
        flags=flags,
        options=options,
        on_event=on_event,
        resource_reporter=ResourceReporter(executor.runtime_config, on_event)
        if options.dry_run and checks_memory and not ray_address
        else None,
    )
    sheet = options.sheet and BatchSheet(options.sheet, expanded_batch.items, options.output)
    if sheet:
        sheet.check_paths(expanded_batch.input_ids)
    tracker = OutputTracker(batch, options, expanded_batch.seed_log)
    items = _select_unfinished_items(expanded_batch.items, tracker, options, on_event)
    if options.dry_run:
        for item in items:
            on_event(Result(item.describe_plan()))
        return
    dispatcher = BatchDispatcher(format_row, options, tracker, on_event)
    if items:
        executor_pool = (
            create_ray_executors(ray_address, executor.runtime_config)
            if ray_address
            else nullcontext([executor])
        )
        with executor_pool as executors:
            dispatcher.run_items(items, executors)
    if sheet:
        sheet.write_pages(dispatcher.failed_items, on_event)
    dispatcher.raise_if_failed()
