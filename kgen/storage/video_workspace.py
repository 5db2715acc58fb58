"""The lock on a video's name, and the ownership of the files that its render writes."""

import hashlib
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kgen.core.atomic import convert_write_errors, create_partial_path, rename_atomically
from kgen.core.locks import acquire_file_lock
from kgen.core.ownership import FileStatus, OwnedDirectory
from kgen.core.signatures import find_file_signature
from kgen.errors import InputError, KgenError
from kgen.storage.migrations.video_files import adopt_video_files
from kgen.storage.paths import OutputTarget
from kgen.storage.resume import FRAME_PATTERN, STATE_FILE, STATE_PATTERNS, get_frame_path
from kgen.storage.video_paths import VideoPaths, check_video_files, list_default_names

FRAMES_MANIFEST = ".kgen-frames"
_EMPTY_SHA256 = hashlib.sha256().hexdigest()
# How ffmpeg starts MP4, fragmented MP4 and QuickTime (from byte 4), then the other formats.
_FFMPEG_BRANDS = b"ftypisom\0\0\2\0", b"ftypiso5\0\0\2\0", b"ftypqt  \0\0\2\0"
_FFMPEG_MAGICS = b"\x1a\x45\xdf\xa3", b"GIF89a", b"RIFF", b"YUV4MPEG2"
_FFMPEG_FLUSH_NS = 600 * 10**9  # how long ffmpeg may keep writing after kgen is killed


class PartialVideo:
    """`NAME.partial.EXT`, which ffmpeg writes in place.

    It is recorded as empty when it is created, and by its content when the render fails. After
    SIGKILL there is no digest of its content, so its header and ctime identify it.
    """

    def __init__(self, files: VideoPaths) -> None:
        self.path, self._is_open = files.partial, False
        name_hash = zlib.crc32(ascii(files.path.name).encode())
        manifest = self.path.with_name(f".kgen-partial-{name_hash:08x}")
        self._owned = OwnedDirectory(self.path.parent, manifest)
        self._was_unfinished = files.is_unfinished()
        signatures = filter(None, map(find_file_signature, (manifest, files.resume_directory)))
        self._last_active_ns = max((signature.ctime_ns for signature in signatures), default=0)

    def _was_abandoned(self) -> bool:
        digests = self._owned.get_recorded_digests(self.path)
        if not (_EMPTY_SHA256 in digests if digests else self._was_unfinished):
            return False
        with suppress(OSError), self.path.open("rb") as file:
            header = file.read(16)
            is_from_ffmpeg = header[4:] in _FFMPEG_BRANDS or header.startswith(_FFMPEG_MAGICS)
            is_in_time = self.path.stat().st_ctime_ns < self._last_active_ns + _FFMPEG_FLUSH_NS
            return (is_from_ffmpeg or not header) and is_in_time and not self.path.is_symlink()
        return False

    def check_replaceable(self) -> None:
        if not self._was_abandoned():
            self._owned.check_replaceable(self.path)

    def create_empty(self) -> Path:
        """Use a new inode, since a killed run's ffmpeg may still be writing to the old one."""
        self._owned.write_file(self.path, b"", force=self._is_open or self._was_abandoned())
        self._is_open = True
        return self.path

    def rewrite_file(self, convert: Callable[[Path, Path], None]) -> None:
        """Replace the file by the one that `convert(source, destination)` writes."""
        with convert_write_errors(self.path), create_partial_path(self.path) as destination:
            convert(self.path, destination)
            self._owned.publish_file(destination, self.path, force=True)

    def record_content(self) -> None:
        if self._is_open:
            is_empty = self.path.exists() and not self.path.stat().st_size
            if is_empty or not self.path.exists():
                self._owned.remove_files([self.path])
            else:
                self._owned.claim_files([self.path])

    def publish_as(self, path: Path, replace: bool) -> Path:
        published_path = rename_atomically(self.path, path, replace)
        self._owned.remove_files([self.path])
        return published_path


class VideoWorkspace:
    """Use it only under the lock that `lock_workspace` takes."""

    def __init__(self, files: VideoPaths) -> None:
        self.files = files
        self.partial = None if files.is_directory else PartialVideo(files)
        self.state_files = self.frame_files = OwnedDirectory(files.resume_directory)
        if files.is_directory:
            self.frame_files = OwnedDirectory(files.path, files.path / FRAMES_MANIFEST)
        self._was_unfinished = files.is_unfinished()

    def prepare_files(self, frame_count: int, resume: bool) -> None:
        """Raise NotOwnedError, before any work, if the render would have to replace such a file."""
        resume_directory = self.files.resume_directory
        if self.partial:
            self.partial.check_replaceable()
        adopt_video_files(self.files, self.state_files, self.frame_files)
        # Damaged state is kgen's to replace, or --force could not start the video again.
        patterns = (STATE_FILE,) if resume else STATE_PATTERNS
        self.state_files.claim_files(
            path
            for path in self.state_files.list_files()
            if any(map(path.match, patterns))
            and self.state_files.get_status(path) is FileStatus.MODIFIED
        )
        if not (resume and (resume_directory / STATE_FILE).exists()):
            for pattern in (*STATE_PATTERNS, FRAME_PATTERN):
                for path in resume_directory.glob(pattern):
                    self.state_files.check_replaceable(path)
        if self.files.is_directory and frame_count:
            # ffmpeg would read this file as a continuation of the video.
            self.frame_files.check_replaceable(get_frame_path(self.files.path, frame_count))

    def remove_surplus_frames(self, frame_count: int) -> list[Path]:
        """Delete the frames from index `frame_count` on. Return those that kgen does not own."""
        first_surplus = get_frame_path(self.files.path, frame_count)
        paths = {*self.files.path.glob(FRAME_PATTERN), *self.frame_files.list_files()}
        return self.frame_files.remove_files(
            sorted(path for path in paths if path >= first_surplus)
        )

    def remove_state(self) -> None:
        """Delete the resume state, state.json first, so that it never names a deleted file."""
        self.state_files.remove_files([self.files.resume_directory / STATE_FILE])
        self.state_files.remove_directory()

    def close_after_failure(self, has_work: bool) -> None:
        with suppress(KgenError, OSError):
            if self.partial:
                self.partial.record_content()
            if not (self._was_unfinished or has_work):
                self.remove_state()


@contextmanager
def lock_workspace(
    files: VideoPaths, output: OutputTarget, resume: bool
) -> Iterator[VideoWorkspace]:
    """Lock `files` and check them again. A default name that was taken meanwhile gets a number."""
    candidates = list_default_names(files.default_name) if files.default_name else [files]
    for candidate in candidates:
        with acquire_file_lock(candidate.lock) as is_locked:
            if files.default_name and (not is_locked or candidate.list_existing()):
                continue
            if not is_locked:
                raise InputError(
                    f"another kgen is rendering {files.path}; choose another name with -o"
                )
            yield VideoWorkspace(check_video_files(candidate, output, resume))
            return
