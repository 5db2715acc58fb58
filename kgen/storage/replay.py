"""Read the job that generated an image or a video from its metadata."""

import json
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path, PurePath
from typing import Any

from PIL import Image

from kgen.errors import InputError
from kgen.media.embedded_text import read_metadata_text
from kgen.media.images import open_image
from kgen.media.video_writer import AUDIO_SUFFIXES, read_comment
from kgen.recipes.annotations import PathAnnotation, map_paths
from kgen.recipes.importers.key_aliases import UNUSED_KEY
from kgen.recipes.prompts.resolution import escape_newer_syntax
from kgen.storage.fingerprints import SOURCES
from kgen.storage.foreign_metadata import read_foreign_job
from kgen.storage.metadata import FORMAT
from kgen.storage.migrations.jobs import (
    escape_job_wildcards,
    map_prompts,
    migrate_job_from_format_1,
)
from kgen.storage.resume import FRAME_PATTERN, get_frame_path
from kgen.tasks.registry import TASKS


def _read_first_frame_text(first_frame: Path) -> str:
    """Return a frame directory's metadata, which is in frame 0. A file with `parameters` is no
    frame.
    """
    with suppress(InputError), open_image(first_frame) as image:
        return "" if "parameters" in image.info else image.info.get("kgen", "")
    return ""


def _open_if_image(path: Path) -> AbstractContextManager[Image.Image | None]:
    """Open an image or a directory's first frame. Yield None for a video container."""
    if path.suffix.lower() in AUDIO_SUFFIXES and path.is_file():
        return nullcontext()
    return open_image(get_frame_path(path, 0) if path.is_dir() else path)


def _read_metadata_text(path: Path, image: Image.Image | None) -> str:
    if image is None:
        return read_comment(path)
    if not image.info.keys() & {"kgen", "parameters"} and path.match(FRAME_PATTERN):
        return _read_first_frame_text(get_frame_path(path.parent, 0))
    return read_metadata_text(image)


def _parse_metadata(path: Path, image: Image.Image | None) -> dict[str, Any] | None:
    text = _read_metadata_text(path, image)
    try:
        metadata = json.loads(text)
        if metadata["format"] == 1:
            metadata |= {"format": FORMAT, "job": migrate_job_from_format_1(metadata["job"])}
        format_number, task = metadata["format"], metadata["job"]["task"]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    if format_number != FORMAT or task not in list(TASKS):
        raise InputError(f"{path} was made by a newer kgen; upgrade to read it")
    return metadata


def read_metadata(path: Path) -> dict[str, Any] | None:
    """Return the file's metadata, migrated to the current format."""
    with _open_if_image(path) as image:
        return _parse_metadata(path, image)


def build_replay_row(path: Path) -> dict[str, Any]:
    """Return a batch row that regenerates the file, with its inputs resolved beside it.

    The file is untrusted, so its metadata cannot name an output or a path outside its directory.
    """
    with _open_if_image(path) as image:
        if metadata := _parse_metadata(path, image):
            job = escape_job_wildcards(metadata["job"])
        elif image and (imported_job := read_foreign_job(image)):
            # This prompt is already expanded.
            job = map_prompts(imported_job, escape_newer_syntax)
        else:
            raise InputError(
                f"{path} holds no record of its job and no `parameters` text; it was made by a "
                "tool that writes neither or with --no-metadata, or has been saved again"
            )
    job_class, sources = TASKS[job["task"]].job_class, metadata and metadata.get(SOURCES)

    def resolve_beside_file(raw_value: str, annotation: PathAnnotation) -> str:
        if annotation.kind in ("model", "network") and not raw_value.startswith((".", "/", "~")):
            return raw_value
        file = path.parent / PurePath(raw_value).name
        if file == path:  # A file is never its own input.
            return f"./{file.name}" if sources else f"./source-of-{file.name}"
        return str(file.absolute()) if file.exists() else f"./{file.name}"

    row = {key: job[key] for key in job if key in job_class.model_fields or key == UNUSED_KEY}
    return map_paths(job_class, row, resolve_beside_file) | ({SOURCES: sources} if sources else {})
