"""Opens an input video: a file, a directory of frames, or a pipe. Does not import torch.

Frames are decoded lazily, as RGB, or as RGBA if any pixel is transparent.
"""

import itertools
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Self

from PIL import Image

from kgen.core.types import Size, parse_path
from kgen.errors import InputError, KgenError
from kgen.media.decoding import create_frame_limit_error
from kgen.media.frame_directory import is_unfinished, scan_frame_directory
from kgen.media.image_streams import split_image_stream
from kgen.media.images import (
    IMAGE_SUFFIXES,
    MAX_PIPED_BYTES,
    open_image,
    read_image,
)
from kgen.media.subtitles import scale_times
from kgen.media.truncation import is_truncated
from kgen.media.video_reader import Y4M_SIGNATURE, VideoFileReader, Y4mPipeReader
from kgen.media.video_writer import (
    Tracks,
    convert_temporary_file_errors,
    create_temporary_directory,
)
from kgen.recipes.animation import MAX_FRAMES
from kgen.recipes.yaml_loader import STANDARD_STREAM

MAX_PIPED_VIDEO_BYTES = 2_000_000_000  # For formats that are spooled to a temporary file.
_BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class VideoSource:
    size: Size  # The size of the first frame.
    fps: Fraction | None  # None for an image sequence without a frame rate.
    frame_count: int  # 0 for a stream of unknown length.
    read_frames: Callable[[], Iterator[Image.Image]]  # For a pipe, this can be iterated only once.
    audio: Path | None = None
    tracks: Tracks | None = None
    has_alpha: bool = False  # Detected from the first frame.
    is_single_image: bool = False
    notes: tuple[str, ...] = ()  # Warnings about skipped streams and files.
    # The frames as kgen 0.4.0 read them, where that can differ.
    read_legacy_frames: Callable[[], Iterator[Image.Image]] | None = None

    def change_speed(self, fps: Fraction) -> Self:
        """Play the same frames at `fps`, with the subtitles in sync. There must be no audio."""
        if not (self.tracks and self.fps):
            return replace(self, fps=fps)
        subtitles = tuple(scale_times(t, float(self.fps / fps)) for t in self.tracks.subtitles)
        return replace(self, fps=fps, tracks=self.tracks._replace(subtitles=subtitles))

    def resample_fps(self, fps: Fraction) -> Self:
        """Drop or repeat frames to keep the duration at `fps`, or adopt `fps` if there is none."""
        step = (self.fps or fps) / fps

        def resample(read_frames: Callable[[], Iterator[Image.Image]]) -> Iterator[Image.Image]:
            for index, frame in enumerate(read_frames()):
                yield from [frame] * (math.ceil((index + 1) / step) - math.ceil(index / step))

        return replace(
            self,
            fps=fps,
            frame_count=math.ceil(self.frame_count / step),
            read_frames=partial(resample, self.read_frames),
            read_legacy_frames=partial(resample, self.read_legacy_frames)
            if self.read_legacy_frames
            else None,
        )


def to_rational_fps(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def _is_single_image(path: Path) -> bool:
    with suppress(InputError), open_image(path, require_single=True) as image:
        # Pillow reports a GIF that is truncated in its second frame as a single image.
        return not (image.format == "GIF" and is_truncated(path, "gif"))
    return False


def _read_metadata_fps(first_frame_path: Path) -> Fraction | None:
    """Return the fps in the job metadata that kgen writes to a directory's first frame."""
    with (
        suppress(ValueError, LookupError, TypeError, OverflowError),
        open_image(first_frame_path) as image,
    ):
        return max(to_rational_fps(json.loads(image.info["kgen"])["job"]["fps"]), Fraction(1))
    return None


def _create_image_source(
    first_frame: Image.Image, frames: Callable[[], Iterator[Image.Image]], frame_count: int
) -> VideoSource:
    return VideoSource(
        Size(*first_frame.size), None, frame_count, frames, has_alpha=first_frame.mode == "RGBA"
    )


def _open_directory(directory: Path) -> VideoSource:
    paths, notes = scan_frame_directory(directory)
    if not paths:
        raise InputError(f"{directory} holds no images; give a directory of frames, or a video")
    if len(paths) > MAX_FRAMES:
        raise create_frame_limit_error(directory)
    is_incomplete = is_unfinished(directory)

    def read_frames() -> Iterator[Image.Image]:
        yield from map(read_image, paths)
        if is_incomplete:
            raise InputError(
                f"{directory} is an unfinished render, cut short after frame {len(paths)}; finish "
                "it with --resume, or copy its frames to another directory to use them as they are"
            )

    video_source = _create_image_source(read_image(paths[0]), read_frames, len(paths))
    return replace(video_source, fps=_read_metadata_fps(paths[0]), notes=tuple(notes))


def _open_file(path: Path, name: object) -> VideoSource:
    if _is_single_image(path):
        image = read_image(path)
        return replace(_create_image_source(image, lambda: iter([image]), 1), is_single_image=True)
    reader = VideoFileReader(path, name)
    omitted_streams = ", ".join(reader.omitted_streams)
    return VideoSource(
        size=reader.size,
        fps=reader.timing.fps,
        frame_count=reader.timing.frame_count,
        read_frames=reader.read_frames,
        audio=reader.audio_path,
        tracks=reader.tracks,
        has_alpha=reader.is_transparent,
        notes=(f"not carried over from {name}: {omitted_streams}",) if omitted_streams else (),
        read_legacy_frames=partial(reader.read_frames, use_0_4_0_decoding=True),
    )


class _PipeReader:
    """Streams y4m and images from a pipe. Other formats need seeking, so are spooled to a file."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name

    @cached_property
    def _spool_path(self) -> Path:
        self._temporary_directory = create_temporary_directory()
        return Path(self._temporary_directory.name, "piped")

    def open_source(self) -> VideoSource:
        if not (head := self._file.read(len(Y4M_SIGNATURE))):
            raise InputError(f"{self._name} is empty; pipe a video or images into it")
        if head == Y4M_SIGNATURE:
            reader = Y4mPipeReader(self._file, self._name)
            return VideoSource(reader.size, reader.timing.fps, 0, reader.read_frames)
        encoded_images = split_image_stream(head, self._file, MAX_PIPED_BYTES)
        if len(first := list(itertools.islice(encoded_images, 2))) == 2:
            frames = itertools.starmap(
                self._decode_image, enumerate(itertools.chain(first, encoded_images))
            )
            return _create_image_source(self._decode_image(0, first[0]), lambda: frames, 0)
        self._store_blocks(itertools.chain(first, self._read_blocks()))
        video_source = _open_file(self._spool_path, self._name)
        return replace(video_source, read_frames=partial(self._read_spooled_frames, video_source))

    def _read_blocks(self) -> Iterator[bytes]:
        try:
            yield from iter(partial(self._file.read, _BLOCK_BYTES), b"")
        except OSError as error:  # Do not report this as a temporary directory error.
            raise InputError(f"cannot read {self._name}: {error.strerror}") from None

    def _store_blocks(self, blocks: Iterable[bytes]) -> None:
        path = self._spool_path
        try:
            with convert_temporary_file_errors(), path.open("wb") as spool_file:
                for block in blocks:
                    if spool_file.tell() + len(block) > MAX_PIPED_VIDEO_BYTES:
                        raise InputError(
                            f"{self._name} is past the limit of {MAX_PIPED_VIDEO_BYTES / 1e9:g} "
                            "GB for a piped video; give the file's name, or pipe y4m "
                            "(`ffmpeg -f yuv4mpegpipe`), which has no size limit"
                        )
                    spool_file.write(block)
        except KgenError:
            with suppress(OSError):
                path.unlink()  # Free the space now, since a batch continues with its next row.
            raise

    def _read_spooled_frames(self, video_source: VideoSource) -> Iterator[Image.Image]:
        """Read the frames through a bound method, whose `self` keeps the spooled file alive."""
        return video_source.read_frames()

    def _decode_image(self, index: int, content: bytes) -> Image.Image:
        self._store_blocks([content])
        try:
            return read_image(self._spool_path)
        except InputError as error:
            location = f"image {index + 1} of {self._name}"
            raise InputError(str(error).replace(str(self._spool_path), location)) from None


_probed_pipes: dict[Path, VideoSource] = {}  # Cached because a pipe cannot be rewound.


def _is_pipe(path: Path) -> bool:
    return path == STANDARD_STREAM or path.is_fifo()


def open_video_source(path: Path) -> VideoSource:
    if path in _probed_pipes:
        return _probed_pipes.pop(path)
    try:
        if path == STANDARD_STREAM:
            return _PipeReader(sys.stdin.buffer, "standard input").open_source()
        if (path := parse_path(path)).is_dir():
            return _open_directory(path)
        if _is_pipe(path):
            return _PipeReader(path.open("rb"), str(path)).open_source()
        path.open("rb").close()
        return _open_file(path, path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def is_video(path: Path) -> bool:
    """Return whether `path` is a video and not an image, by its suffix if it is unreadable."""
    if _is_pipe(path):
        _probed_pipes.pop(path, None)
        _probed_pipes[path] = open_video_source(path)
        return not _probed_pipes[path].is_single_image
    try:
        with open_image(path):
            return not _is_single_image(path)
    except InputError:
        return path.suffix.lower() not in IMAGE_SUFFIXES


def read_probed_image(path: Path) -> Image.Image:
    """Read an image, reusing the data if `is_video` has already consumed it from a pipe."""
    return (
        next(open_video_source(path).read_frames()) if path in _probed_pipes else read_image(path)
    )
