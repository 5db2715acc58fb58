"""Runs `kgen curate`: filters a dataset, then writes the HTML report and the export."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from kgen.curate.checks import CurationRules
from kgen.curate.export import (
    check_output_directory,
    export_kept_images,
    get_source_directories,
    is_inside_directories,
)
from kgen.curate.feature_extraction import FeatureExtractor
from kgen.curate.filtering import ImageFilter
from kgen.curate.page import write_results_page
from kgen.curate.results import UNREADABLE, CurationResult
from kgen.curate.scoring_models import ScoringModels
from kgen.errors import InputError
from kgen.media.datasets.dataset import Dataset, Example, format_count, read_dataset
from kgen.recipes.runtime import RuntimeConfig
from kgen.storage.paths import OutputTarget, check_writable, create_slug
from kgen.tasks.events import EventCallback, Note

MAX_IMAGES = 100_000  # duplicate detection is quadratic in this count


@dataclass(frozen=True)
class CurationJob:
    dataset_path: Path
    rules: CurationRules
    output_directory: Path | None = None
    page: Path | bool = True  # True selects an unused name in the working directory
    force: bool = False


def _resolve_page_path(job: CurationJob, dataset: Dataset) -> Path | None:
    sources = get_source_directories(dataset)
    if isinstance(job.page, Path):
        if job.page.suffix.lower() not in (".html", ".htm") or job.page.is_dir():
            raise InputError(f"--page {job.page} should be a file that ends in .html")
        path = job.page
        OutputTarget(force=job.force).check_available(path)
    elif job.page:
        resolved_directory = dataset.directory.resolve()
        path = Path(f"{create_slug(resolved_directory.name)}-curated.html")
        path = resolved_directory.parent / path if is_inside_directories(path, sources) else path
    else:
        return None
    if is_inside_directories(path, sources):
        raise InputError(
            f"{path} is in {dataset.directory}, which is never changed; give --page FILE"
        )
    check_writable(path.parent, "--page")
    return path


def prepare_curation(job: CurationJob, on_event: EventCallback) -> tuple[Dataset, Path | None]:
    """Validate `job`, report the dataset's contents, and return it with the report's path."""
    dataset = read_dataset(job.dataset_path)
    if len(dataset.examples) > MAX_IMAGES:
        raise InputError(f"{job.dataset_path} is past the limit of {MAX_IMAGES:,} images; split it")
    if job.output_directory:
        check_output_directory(job.output_directory, dataset, job.force)
    page_path = _resolve_page_path(job, dataset)
    for line in *dataset.notes, dataset.format_summary(), *dataset.format_skipped():
        on_event(Note(line))
    if config := dataset.config:
        values, conflicts = config.get_settings()
        values.pop("enable_wildcard", None)
        if keys := sorted({*config.unused_keys, *values, *conflicts}):
            on_event(Note(f"{config.path.name}: not used by `kgen curate`: {', '.join(keys)}"))
    return dataset, page_path


def _create_unreadable_results(dataset: Dataset) -> list[CurationResult]:
    return [
        CurationResult(
            Example(dataset.directory / name, name, caption=None, source=None, repeats=0),
            caption=None,
            caption_source=None,
            failed_check=UNREADABLE,
            failure_reason=reason,
        )
        for name, reason, is_image in dataset.skipped
        if is_image
    ]


def _format_summary(results: list[CurationResult]) -> str:
    counts = Counter(result.failed_check for result in results)
    summary = f"kept {counts.pop(None, 0):,} of {format_count(len(results), 'image')}"
    rejection_counts = ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
    return f"{summary}; rejected for {rejection_counts}" if rejection_counts else summary


def run_curation(
    job: CurationJob, runtime_config: RuntimeConfig, on_event: EventCallback
) -> list[CurationResult]:
    dataset, page_path = prepare_curation(job, on_event)
    results = [
        CurationResult(example, example.caption, example.source) for example in dataset.examples
    ]
    with FeatureExtractor(runtime_config.cache, on_event) as extractor:
        scoring_models = ScoringModels(extractor, runtime_config)
        scoring_models.download_models(job.rules, results)
        ImageFilter(job.rules, extractor, scoring_models).filter_images(results)
        results += _create_unreadable_results(dataset)
        on_event(Note(_format_summary(results)))
        if page_path:
            # a default name is never overwritten
            overwrite = job.force and isinstance(job.page, Path)
            page_path = write_results_page(
                page_path, overwrite, dataset, results=results, rules=job.rules, extractor=extractor
            )
            on_event(Note(f"look through them in {page_path}"))
    if job.output_directory:
        export_kept_images(
            dataset, results, output_directory=job.output_directory, on_event=on_event
        )
        on_event(Note(f"the kept images and their captions are in {job.output_directory}"))
    return results
