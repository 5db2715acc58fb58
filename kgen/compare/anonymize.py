"""Anonymized copies of results and sources for the ballot, and previews for the report.

A copy contains only pixels and audio, without the metadata of the original file.
"""

import io
import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from PIL import Image

from kgen.compare.study import (
    BALLOT_DIRECTORY,
    COPY_PATTERN,
    PREVIEWS_DIRECTORY,
    RESULTS_DIRECTORY,
    Cell,
    Study,
)
from kgen.core.atomic import convert_write_errors, create_partial_path
from kgen.core.ownership import OwnedDirectory
from kgen.media.images import flatten_alpha, read_image
from kgen.media.video_source import open_video_source
from kgen.media.video_writer import EncoderConfig, VideoWriter, copy_without_metadata
from kgen.storage.metadata import QUALITY
from kgen.tasks.events import EventCallback, Progress
from kgen.tasks.video_input import DEFAULT_FPS

MAX_PREVIEW_SIZE = 512
MAX_SOURCE_SIZE = 2048
BALLOT_MEDIA_DIRECTORY = f"{BALLOT_DIRECTORY}/pictures"
# Every copy gets this modification time. Variants are generated sequentially, so real timestamps
# would reveal the variant.
_FIXED_TIMESTAMP = 1_577_880_000


def get_blind_name(cell: Cell) -> str:
    return f"{cell.blind_id}{'.mp4' if cell.is_video else '.jpg'}"


def get_cell_preview_name(cell: Cell) -> str:
    return get_preview_name(get_blind_name(cell))


def get_preview_name(copy_name: str) -> str:
    return Path(copy_name).with_suffix(".jpg").name


def list_copy_names(study: Study) -> list[str]:
    """Return the blind copy name of every result and source, sorted to hide the variant order."""
    sources = {name for case in study.cases for name in case.sources}
    return sorted({get_blind_name(cell) for *_, cell in study.iter_cells()} | sources)


def _get_copy_paths(study_directory: Path, copy_name: str) -> tuple[Path, Path]:
    return (
        study_directory / BALLOT_MEDIA_DIRECTORY / copy_name,
        study_directory / PREVIEWS_DIRECTORY / get_preview_name(copy_name),
    )


def list_copies(study_directory: Path, study: Study) -> list[Path]:
    return [
        path for name in list_copy_names(study) for path in _get_copy_paths(study_directory, name)
    ]


def read_sample_frames(path: Path, is_video: bool) -> list[Image.Image]:
    """Return the image at `path`, or four evenly spaced frames if `is_video` is true."""
    if not is_video:
        return [flatten_alpha(read_image(path))]
    video_source = open_video_source(path)
    frame_indices = [round(step * (video_source.frame_count - 1) / 3) for step in range(4)]
    return [
        flatten_alpha(frame)
        for index, frame in enumerate(video_source.read_frames())
        for _ in range(frame_indices.count(index))
    ]


def _encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=QUALITY, subsampling=0)
    return buffer.getvalue()


def _tile_frames(frames: list[Image.Image]) -> Image.Image:
    """Return four frames of equal size as one 2x2 mosaic, in row-major order."""
    width, height = frames[0].size
    mosaic = Image.new("RGB", (2 * width, 2 * height))
    for index, frame in enumerate(frames):
        mosaic.paste(frame, (index % 2 * width, index // 2 * height))
    return mosaic


def _transcode_video(path: Path, destination: Path, is_source: bool) -> None:
    """Encode as H.264, which browsers play. A source is scaled down and loses its audio."""
    video_source = open_video_source(path)
    size, fps = video_source.size, float(video_source.fps or DEFAULT_FPS)
    if is_source:
        size = size.scale_by(min(1, MAX_SOURCE_SIZE / max(size))).round_up(2)
        encoder_config = EncoderConfig(".mp4", size, fps, frame_count=video_source.frame_count)
    else:
        encoder_config = EncoderConfig(
            ".mp4",
            size,
            fps,
            frame_count=video_source.frame_count,
            audio=video_source.audio,
            tracks=video_source.tracks,
        )
    with closing(VideoWriter(destination, encoder_config)) as writer:
        for frame in video_source.read_frames():
            writer.write(frame.resize(size))


@contextmanager
def _write_blind_copy(directory: OwnedDirectory, path: Path) -> Iterator[Path]:
    with convert_write_errors(path), create_partial_path(path) as partial_path:
        yield partial_path
        with suppress(PermissionError):  # Some network file systems reject utime.
            os.utime(partial_path, (_FIXED_TIMESTAMP, _FIXED_TIMESTAMP))
        directory.publish_file(partial_path, path)


def _derive_copies(directory: OwnedDirectory, name: str, original: Path, is_source: bool) -> None:
    """Write whichever of the blind copy and the preview is missing."""
    blind_path, preview_path = _get_copy_paths(directory.root, name)
    file_bytes = b""
    if blind_path.suffix == ".mp4":
        if not blind_path.exists():
            with _write_blind_copy(directory, blind_path) as partial_path:
                if is_source or original.suffix != ".mp4":
                    _transcode_video(original, partial_path, is_source)
                else:
                    copy_without_metadata(original, partial_path)
        image = _tile_frames(read_sample_frames(blind_path, is_video=True))
    else:
        (image,) = read_sample_frames(original, is_video=False)
        if is_source:
            image.thumbnail((MAX_SOURCE_SIZE, MAX_SOURCE_SIZE))
        if not blind_path.exists():
            with _write_blind_copy(directory, blind_path) as partial_path:
                file_bytes = _encode_jpeg(image)
                partial_path.write_bytes(file_bytes)
    if max(image.size) > MAX_PREVIEW_SIZE or not file_bytes:
        image.thumbnail((MAX_PREVIEW_SIZE, MAX_PREVIEW_SIZE))
        file_bytes = _encode_jpeg(image)
    if not preview_path.exists():
        directory.write_file(preview_path, file_bytes)


def write_copies(
    directory: OwnedDirectory, study: Study, sources: Mapping[str, Path], on_event: EventCallback
) -> None:
    """Write the missing copies and previews, and delete obsolete ones.

    `sources` maps each source copy's name to its input path.
    """
    study_directory = directory.root
    # The filter excludes files that other kgen commands wrote to this directory.
    recorded_paths = {
        path
        for path in directory.list_files()
        if path.parent
        in (study_directory / BALLOT_MEDIA_DIRECTORY, study_directory / PREVIEWS_DIRECTORY)
        and re.match(COPY_PATTERN, path.name)
    }
    directory.remove_files(recorded_paths - set(list_copies(study_directory, study)))
    originals = {
        get_blind_name(cell): study_directory / RESULTS_DIRECTORY / cell.file_name
        for *_, cell in study.iter_cells()
    }
    originals |= sources
    missing_names = [
        name
        for name in list_copy_names(study)
        if not all(path.exists() for path in _get_copy_paths(study_directory, name))
    ]

    def derive_copies(name: str) -> None:
        _derive_copies(directory, name, originals[name], is_source=name in sources)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as thread_pool:
        for done_count, _ in enumerate(thread_pool.map(derive_copies, missing_names), 1):
            on_event(Progress("Ballot", done_count, len(missing_names), "copies"))
