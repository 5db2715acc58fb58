"""The ballot and report pages: HTML files with inline scripts and styles, for offline use."""

import mimetypes
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from kgen.compare.anonymize import (
    BALLOT_MEDIA_DIRECTORY,
    get_blind_name,
    get_cell_preview_name,
    get_preview_name,
    list_copy_names,
)
from kgen.compare.plurals import format_count
from kgen.compare.prompt_alignment import SCORES_FILE, get_score_key
from kgen.compare.rankings import Tally
from kgen.compare.sheet import list_sheets
from kgen.compare.study import (
    BALLOT_DIRECTORY,
    BALLOT_PAGE,
    FORMAT_VERSION,
    PREVIEWS_DIRECTORY,
    REPORT_FILE,
    RESULTS_DIRECTORY,
    Cell,
    MetricLog,
    Study,
)
from kgen.compare.votes import QUESTIONS
from kgen.core.atomic import convert_write_errors, create_partial_path
from kgen.core.html import encode_data_url, render_page
from kgen.core.ownership import OwnedDirectory
from kgen.media.images import open_image

# Media up to this total size is embedded in the ballot as data URLs, because phones often open a
# page without access to adjacent files.
MAX_EMBEDDED_BYTES = 15_000_000


class VariantSummary(NamedTuple):
    """The timing and prompt alignment statistics of one variant."""

    label: str
    result_count: int
    median_seconds: float | None
    includes_load_time: bool  # True if every recorded timing includes model loading.
    # The mean alignment score over the cases in which every variant has a score.
    mean_score: float | None
    # The number of those cases in which this variant has the highest score.
    top_score_count: int


def _write_page(directory: OwnedDirectory, name: str, template: str, **values: Any) -> Path:
    path = directory.root / name
    with convert_write_errors(path), create_partial_path(path) as partial_path:
        render_page(partial_path, Path(__file__).with_name(template), **values)
        directory.publish_file(partial_path, path)
    return path


def _get_media_path(cell: Cell) -> str:
    """Return the result, or its H.264 copy if it is ProRes, which browsers do not play."""
    return (
        f"{BALLOT_MEDIA_DIRECTORY}/{get_blind_name(cell)}"
        if cell.file_name.endswith(".mov")
        else f"{RESULTS_DIRECTORY}/{cell.file_name}"
    )


def _read_data_url(path: Path) -> str:
    return encode_data_url(path.read_bytes(), mimetypes.types_map[path.suffix])


def write_ballot(directory: OwnedDirectory, study: Study) -> Path:
    """Write the ballot page. Files are sorted by blind ID, which hides the variant order."""
    groups = [
        {
            "prompt": case.prompt,
            "files": sorted(map(get_blind_name, filter(None, case.cells))),
            "sources": case.sources,
        }
        for case in study.cases
    ]
    paths = [directory.root / BALLOT_MEDIA_DIRECTORY / name for name in list_copy_names(study)]
    captions = {get_blind_name(cell): cell.prompt for *_, cell in study.iter_cells() if cell.prompt}
    should_embed = sum(path.stat().st_size for path in paths) <= MAX_EMBEDDED_BYTES
    data = {
        "format": FORMAT_VERSION,
        "study": study.study_id,
        "questions": list(QUESTIONS.items()),
        "groups": groups,
        "captions": dict(sorted(captions.items())),
        "embedded": {path.name: _read_data_url(path) for path in paths if should_embed},
    }
    return _write_page(directory, BALLOT_PAGE, "ballot.html", data=data, credit=study.credit)


def _summarize_variants(study: Study, scores: dict[str, float]) -> tuple[list[VariantSummary], int]:
    """Return a summary per variant, and the number of cases in which every variant has a score."""
    score_rows = (
        [scores[cell.blind_id] for cell in case.cells if cell and cell.blind_id in scores]
        for case in study.cases
    )
    complete_rows = [(row, max(row)) for row in score_rows if len(row) == len(study.labels)]
    summaries = []
    for variant_index, label in enumerate(study.labels):
        cells = [cell for case in study.cases if (cell := case.cells[variant_index])]
        includes_load_time = all(cell.includes_load_time or cell.seconds is None for cell in cells)
        durations = [
            cell.seconds
            for cell in cells
            if cell.seconds is not None and cell.includes_load_time == includes_load_time
        ]
        seconds = statistics.median(durations) if durations else None
        score = (
            statistics.fmean(row[variant_index] for row, _ in complete_rows)
            if complete_rows
            else None
        )
        top_score_count = sum(row[variant_index] == max_score for row, max_score in complete_rows)
        summaries.append(
            VariantSummary(
                label,
                result_count=len(cells),
                median_seconds=seconds,
                includes_load_time=includes_load_time,
                mean_score=score,
                top_score_count=top_score_count,
            )
        )
    return summaries, len(complete_rows)


def write_report(directory: OwnedDirectory, study: Study, tally: Tally) -> Path:
    study_directory = directory.root
    score_log = MetricLog(study_directory / SCORES_FILE)
    score_keys = {
        cell.blind_id: get_score_key(case, cell)
        for case, _, cell in study.iter_cells()
        if score_log
    }
    scores = {blind_id: score_log[key] for blind_id, key in score_keys.items() if key in score_log}
    summaries, scored_case_count = _summarize_variants(study, scores)
    preview_size = 1, 1
    first_preview = (
        study_directory / PREVIEWS_DIRECTORY / get_cell_preview_name(next(study.iter_cells())[2])
    )
    if first_preview.exists():
        with open_image(first_preview) as image:
            preview_size = image.size
    return _write_page(
        directory,
        REPORT_FILE,
        "report.html",
        study=study,
        tally=tally,
        summaries=summaries,
        scored_case_count=scored_case_count,
        scores=scores,
        preview_size=preview_size,
        sheets=[path.name for path in list_sheets(directory)],
        get_cell_preview=lambda cell: f"{PREVIEWS_DIRECTORY}/{get_cell_preview_name(cell)}",
        get_media_path=_get_media_path,
        get_source_preview=lambda key: f"{PREVIEWS_DIRECTORY}/{get_preview_name(key)}",
        format_count=format_count,
        media_directory=BALLOT_MEDIA_DIRECTORY,
        ballot_directory=BALLOT_DIRECTORY,
    )
