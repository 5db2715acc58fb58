"""The cache of rendered segments, so that an edited recipe renders only what the edit affects.

An entry is a zip file of a segment's PNGs and final state. Its key covers the video's settings, the
environment, and the parameters of every frame since the last independent segment. A cache that
cannot be read or written only makes the job slower.
"""

import hashlib
import io
import itertools
import json
import os
import sys
import tempfile
import time
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from PIL import Image

from kgen.core.atomic import create_partial_path, write_file
from kgen.core.cache_formats import SCENES, count_scene_frames
from kgen.core.hashing import compute_fingerprint
from kgen.errors import KgenError
from kgen.recipes.runtime import get_cache
from kgen.storage.fingerprints import get_resume_identity
from kgen.storage.inputs import hash_weights
from kgen.storage.resume import encode_frame, get_frame_path
from kgen.tasks.base import ExecutionPlan, VideoSegment
from kgen.tasks.events import ImageGenerated, ResumeCheckpoint
from kgen.tasks.registry import TASKS

SEGMENT_FORMAT = 1
_STATE_MEMBER = "state"


def _iter_entry_names(
    plan: ExecutionPlan[Any], environment_fingerprint: str
) -> Iterator[tuple[VideoSegment, str]]:
    task, settings = (
        TASKS[plan.job.task],
        compute_fingerprint([environment_fingerprint, get_resume_identity(plan)]).encode(),
    )
    frame_keys, digest = iter(task.get_frame_cache_keys(plan) or ()), hashlib.sha256()
    for segment in task.get_segments(plan):
        digest = hashlib.sha256(settings) if segment.is_independent else digest
        digest.update(json.dumps(list(itertools.islice(frame_keys, len(segment.frames)))).encode())
        yield segment, f"{digest.hexdigest()}.zip"


def _select_entries(
    entries: dict[VideoSegment, str], start: int, stop: int
) -> dict[VideoSegment, str]:
    """Return the entries that the frames from `start` up to `stop` are in, or depend on."""
    independent_starts = (segment.frames.start for segment in entries if segment.is_independent)
    first_index = max((index for index in independent_starts if index <= start), default=0)
    return {
        segment: name
        for segment, name in entries.items()
        if first_index <= segment.frames.start < stop
    }


class SegmentCache(ExitStack):
    def __init__(
        self,
        plan: ExecutionPlan[Any],
        environment_fingerprint: str,
        frame_directory: Path | None,
        weights_digest: str,
    ) -> None:
        """`frame_directory` is where the video's PNGs are saved, or None if they are not.

        No entry is written while the weights differ from `weights_digest`, which predates the keys.
        """
        super().__init__()
        self._plan, self._weights_digest = plan, weights_digest
        self._cache, self._start_time_ns = get_cache(), time.time_ns()
        start, stop = plan.frame_range or (0, sys.maxsize)
        self._entries = _select_entries(
            dict(_iter_entry_names(plan, environment_fingerprint)), start, stop
        )
        # The frames to replay. Earlier ones are resumed, or are not part of the output.
        self._replayed_frames = range(plan.resume.frame_count if plan.resume else start, stop)
        self._segments_by_end = {segment.frames.stop: segment for segment in self._entries}
        self._uses_temporary_frames = frame_directory is None
        self._frame_directory = frame_directory or Path(
            self.enter_context(tempfile.TemporaryDirectory())
        )
        self._pinned_entries: dict[VideoSegment, Path] = {}
        is_chain_cached = True
        for segment in self._entries:
            is_chain_cached = (segment.is_independent or is_chain_cached) and self._pin_entry(
                segment
            )
        self._pending_segments = deque(
            cached_segment
            for cached_segment in self._pinned_entries
            if cached_segment.frames.stop > self._replayed_frames.start
        )
        with suppress(KgenError):
            self._cache.reserve_space(0)

    def _find_entry(self, segment: VideoSegment) -> Path:
        return self._cache.find_entry(SCENES, self._entries[segment])

    def _touch_entry(self, segment: VideoSegment) -> None:
        """Make later segments evict first, since they are useless without the earlier ones."""
        os.utime(
            self._find_entry(segment), ns=(self._start_time_ns - 1000 * segment.frames.start,) * 2
        )

    def _pin_entry(self, segment: VideoSegment) -> bool:
        """Hard-link a valid entry, so that another process's eviction cannot remove it."""
        path = self._find_entry(segment)
        if count_scene_frames(path) == len(segment.frames):
            with suppress(OSError):
                os.link(path, pinned_path := self.enter_context(create_partial_path(path)))
                self._touch_entry(segment)
                self._pinned_entries[segment] = pinned_path
        return segment in self._pinned_entries

    def count_cached_frames(self) -> int:
        return sum(
            index in self._replayed_frames
            for cached_segment in self._pending_segments
            for index in cached_segment.frames
        )

    def iter_checkpoints(self) -> Iterator[ResumeCheckpoint]:
        """Yield the plan's cached checkpoints. One that no frame continues from has no state."""
        for segment, next_segment in itertools.pairwise([*self._entries, None]):
            if segment not in self._pinned_entries:
                continue
            if next_segment is None or next_segment.is_independent:
                yield ResumeCheckpoint(segment.frames.stop, b"")
            elif next_segment not in self._pinned_entries:
                with zipfile.ZipFile(self._pinned_entries[segment]) as entry:
                    yield ResumeCheckpoint(segment.frames.stop, entry.read(_STATE_MEMBER))

    def replay_events(self, end_index: int) -> Iterator[ImageGenerated | ResumeCheckpoint]:
        """Yield the engine's events for the cached frames before `end_index` not yet replayed."""
        while self._pending_segments and self._pending_segments[0].frames.stop <= end_index:
            segment = self._pending_segments.popleft()
            with zipfile.ZipFile(self._pinned_entries[segment]) as entry:
                for offset, index in enumerate(segment.frames):
                    if index in self._replayed_frames:
                        png = io.BytesIO(entry.read(f"{offset}.png"))
                        yield ImageGenerated(index, Image.open(png).convert("RGB"))
                yield ResumeCheckpoint(segment.frames.stop, entry.read(_STATE_MEMBER))

    def add_frame(self, index: int, image: Image.Image) -> None:
        """Save a frame temporarily, for a video that has no resume store."""
        with suppress(KgenError):
            write_file(
                get_frame_path(self._frame_directory, index), encode_frame(image), replace=True
            )

    def add_checkpoint(self, checkpoint: ResumeCheckpoint) -> None:
        if segment := self._segments_by_end.get(checkpoint.frame_count):
            frame_paths = [get_frame_path(self._frame_directory, index) for index in segment.frames]
            if segment not in self._pinned_entries:
                with suppress(OSError, KgenError):
                    if hash_weights(self._plan) == self._weights_digest:
                        self._write_entry(segment, frame_paths, checkpoint.state)
            for png in frame_paths if self._uses_temporary_frames else ():
                png.unlink(missing_ok=True)

    def _write_entry(self, segment: VideoSegment, frame_paths: list[Path], state: bytes) -> None:
        # Include the zip file's headers.
        size = (
            sum(png.stat().st_size for png in frame_paths)
            + len(state)
            + 200 * (len(frame_paths) + 1)
        )
        if self._cache.reserve_space(size, keep=list(map(self._find_entry, self._entries))):
            with (
                self._cache.create_entry(SCENES, self._entries[segment]) as partial_path,
                zipfile.ZipFile(partial_path, "w") as entry,
            ):
                for offset, png in enumerate(frame_paths):
                    entry.writestr(f"{offset}.png", png.read_bytes())
                entry.writestr(_STATE_MEMBER, state)
            self._touch_entry(segment)
