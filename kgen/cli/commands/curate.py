"""The `kgen curate` command."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from kgen.cli.option_groups import CommandGroup
from kgen.cli.options import (
    DeviceName,
    OptionalFloat,
    OptionalInt,
    OptionalPath,
    OptionGroup,
    create_argument,
    limit_option,
    output_option,
    task_option,
)
from kgen.cli.text import escape_control_characters
from kgen.errors import InputError

commands = CommandGroup()


@dataclass(frozen=True)
class ThresholdOptions(OptionGroup):
    """Threshold overrides. The field names are the keys of `CHECKS`."""

    size: Annotated[
        OptionalInt, limit_option("--min-size PIXELS", "Length of the shorter side.")
    ] = None
    duplicates: Annotated[
        OptionalInt,
        limit_option("--max-distance BITS", "Hamming distance of duplicates' 64-bit hashes."),
    ] = None
    contrast: Annotated[
        OptionalFloat, limit_option("--min-contrast LEVELS", "Luma range, 0 to 255.")
    ] = None
    glare: Annotated[OptionalFloat, limit_option("--max-glare FRACTION", "Overexposed area.")] = (
        None
    )
    blocks: Annotated[
        OptionalFloat, limit_option("--max-blocks RATIO", "JPEG blocking; 1 is none.")
    ] = None
    blur: Annotated[
        OptionalFloat, limit_option("--max-blur PIXELS", "Width of the sharpest edges.")
    ] = None
    noise: Annotated[
        OptionalFloat, limit_option("--max-noise LEVELS", "Noise standard deviation.")
    ] = None
    watermark: Annotated[OptionalFloat, limit_option("--max-watermark SCORE", "From 0 to 1.")] = (
        None
    )
    aesthetic: Annotated[OptionalFloat, limit_option("--min-aesthetic SCORE", "From 0 to 10.")] = (
        None
    )
    similarity: Annotated[
        OptionalFloat, limit_option("--min-similarity SCORE", "Between an image and its caption.")
    ] = None


@commands.add
def curate(
    dataset: Annotated[Path, create_argument("DATASET", "Image directory or kohya dataset.toml.")],
    threshold_options: ThresholdOptions,
    strict: Annotated[bool, task_option("--strict", "Use the stricter thresholds.")] = False,
    only: Annotated[
        list[str] | None, task_option("--only CHECK,...", "Run only these, such as duplicates.")
    ] = None,
    skip: Annotated[
        list[str] | None, task_option("--skip CHECK,...", "Skip these, such as noise or captions.")
    ] = None,
    output: Annotated[
        OptionalPath, output_option("-o --output DIR", "Copy the kept images here.")
    ] = None,
    page: Annotated[
        OptionalPath, output_option("--page FILE", "Report (DATASET-curated.html).")
    ] = None,
    no_page: Annotated[bool, output_option("--no-page", "Write no HTML report.")] = False,
    force: Annotated[bool, output_option("--force", "Replace --page; add to a full DIR.")] = False,
    as_json: Annotated[
        bool, output_option("--json", "Print a JSON object for each image.")
    ] = False,
    quiet: Annotated[bool, output_option("-q --quiet", "Show no progress.")] = False,
    dry_run: Annotated[
        bool, output_option("--dry-run", "Check the job and print thresholds.")
    ] = False,
    device: DeviceName = None,
) -> None:
    """Filter a dataset's images for training, and generate missing captions.

    Rejects duplicates, watermarks, wrong captions, and small or low-quality images. Prints a
    verdict and a reason for each, and writes an HTML report. DATASET is never changed.

    \b
    kgen curate photos/ -o good/
    kgen curate photos/ --only duplicates --json
    """
    from kgen.cli.display import Display
    from kgen.curate import runner
    from kgen.curate.checks import build_rules
    from kgen.recipes.merge import format_flag_location
    from kgen.recipes.runtime import resolve_runtime_config
    from kgen.recipes.yaml_loader import STANDARD_STREAM
    from kgen.tasks.events import Result

    if page and no_page:
        raise InputError("--page and --no-page disagree; choose one")
    if STANDARD_STREAM in (dataset, output):
        raise InputError("curate reads and writes directories, so it cannot take -")
    rules = build_rules(
        threshold_options.get_set_values(), strict=strict, only=only or (), skip=skip or ()
    )
    job = runner.CurationJob(
        dataset, rules, output_directory=output, page=page or not no_page, force=force
    )
    runtime_config = resolve_runtime_config(
        {"device": device} if device else {}, format_flag_location
    )
    with Display(quiet, as_json, is_dry_run=True) as display:
        if dry_run:
            runner.prepare_curation(job, display)
            display(Result({**rules.thresholds, "captions": rules.writes_captions}))
            return
        curation_results = runner.run_curation(job, runtime_config, display)
    for image_result in curation_results:
        fields = image_result.to_dict()
        line = "\t".join(
            escape_control_characters(fields[key]) for key in ("verdict", "path", "reason")
        )
        print(json.dumps(fields) if as_json else line)
