"""Detection of kgen's files in a study that has no ownership manifest.

Version 0.4.0 wrote no such manifest, and a copy of a study may omit hidden files.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kgen.compare.anonymize import list_copies
from kgen.compare.sheet import SHEET_FILE, plan_sheets
from kgen.compare.study import BALLOT_PAGE, MANIFEST_FILE, REPORT_FILE, Study, read_study
from kgen.compare.votes import list_vote_files
from kgen.core.atomic import iter_numbered_paths
from kgen.core.hashing import compute_sha256
from kgen.core.ownership import OwnedDirectory
from kgen.errors import InputError
from kgen.media.images import open_image


def _find_sheets(root: Path, study: Study) -> Iterator[Path]:
    """Yield the sheets that match their layout's name and width and have only kgen's sRGB chunk."""
    with suppress(InputError):  # The layout cannot be computed if a preview is missing.
        for layout, path in zip(
            plan_sheets(root, study), iter_numbered_paths(root / SHEET_FILE), strict=False
        ):
            with suppress(InputError), open_image(path) as image:
                if image.width == layout.width and image.info == {"srgb": 0}:
                    yield path


def find_unrecorded_files(directory: OwnedDirectory) -> list[Path]:
    root = directory.root
    if not (root / MANIFEST_FILE).exists() or directory.get_recorded_digests(root / MANIFEST_FILE):
        return []
    study = read_study(root)
    # These names, and these markers in the pages, derive from the study's secret.
    paths = [*list_copies(root, study), *list_vote_files(root)]
    markers = {BALLOT_PAGE: study.study_id, REPORT_FILE: next(study.iter_cells())[2].blind_id}
    for name, marker in markers.items():
        if (root / name).is_file() and marker.encode() in (root / name).read_bytes():
            paths.append(root / name)
    return [*filter(Path.is_file, paths), *_find_sheets(root, study), root / MANIFEST_FILE]


def adopt_study(directory: OwnedDirectory) -> None:
    directory.adopt_files({path: compute_sha256(path) for path in find_unrecorded_files(directory)})
