"""An unfinished video on disk: its frames as PNGs, and the state to resume from.

state.json      the format, the job's settings, the last checkpoint, digests of it and of the
                frame parameters up to it, and the digest of the video that this one will replace
key-N.state     that checkpoint's state
frame_N.png     every frame so far
sound-N.wav     the generated audio from frame N on; state.json has its digest
sound.wav       those chunks joined, for ffmpeg
.kgen-files     the ownership manifest of all these
"""

import hashlib
import itertools
import json
import wave
from pathlib import Path
from typing import Any

from PIL import Image

from kgen.core.atomic import convert_write_errors, create_partial_path
from kgen.core.hashing import compute_fingerprint
from kgen.core.ownership import OwnedDirectory
from kgen.errors import InputError
from kgen.media.images import open_image, read_image
from kgen.models.checkpoints.configs import read_json
from kgen.models.checkpoints.digests import hash_file
from kgen.models.checkpoints.safetensors_header import read_tensor_shapes
from kgen.storage.fingerprints import get_resume_identity
from kgen.storage.migrations.jobs import migrate_resume_settings
from kgen.tasks.base import ExecutionPlan
from kgen.tasks.events import AudioChunk, ResumeCheckpoint
from kgen.tasks.registry import TASKS

FORMAT = 3  # In formats 1 and 2, an animation's state has a pooled noise field.
STATE_FILE = "state.json"
FRAME_PATTERN = "frame_" + "[0-9]" * 6 + ".png"
AUDIO_FILE = "sound.wav"
STATE_PATTERNS = STATE_FILE, "key-*.state", "sound-*.wav", AUDIO_FILE
_REQUIRED_KEYS = {"frame": int, "settings": dict, "digest": str}


def get_frame_path(directory: Path, index: int) -> Path:
    return directory / f"frame_{index:06}.png"


def get_checkpoint_name(frame_count: int, step: int) -> str:
    return f"key-{frame_count}-{step}.state" if step else f"key-{frame_count - 1}.state"


def encode_frame(image: Image.Image) -> bytes:
    """Encode as PNG with OpenCV, whose default settings are faster and smaller than Pillow's."""
    import cv2
    import numpy as np

    pixels = np.asarray(image)  # RGB, RGBA, or grayscale of 8 or 16 bits.
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(
            pixels, cv2.COLOR_RGB2BGR if image.mode == "RGB" else cv2.COLOR_RGBA2BGRA
        )
    return cv2.imencode(".png", pixels)[1].tobytes()


def read_state(directory: Path) -> dict[str, Any] | None:
    if not (directory / STATE_FILE).exists():
        return None
    state = read_json(directory / STATE_FILE)
    if state.get("format") not in range(1, FORMAT + 1):
        raise InputError(f"{directory} was written by a newer kgen; upgrade to resume it")
    if not all(
        isinstance(state.get(key), expected_type) for key, expected_type in _REQUIRED_KEYS.items()
    ):
        raise InputError(
            f"{directory / STATE_FILE} is damaged; restore it, or choose another name with -o"
        )
    return state


def read_saved_seed(directory: Path) -> int | None:
    state = read_state(directory)
    return state["settings"].get("seed") if state else None


def may_replace(directory: Path, video: Path) -> bool:
    """Return whether the unfinished video was started with --force over this exact `video`."""
    if not (video.is_file() and (state := read_state(directory))):
        return False
    # Format 1 does not record this, but only --force starts a video over an older one.
    if state["format"] == 1:
        return video.stat().st_ctime_ns <= (directory / STATE_FILE).stat().st_ctime_ns
    return state.get("replaces") == hash_file(video)


class ResumeStore:
    def __init__(
        self,
        state_files: OwnedDirectory,
        frame_files: OwnedDirectory,
        plan: ExecutionPlan[Any],
        replaces: Path | None,
        environment_fingerprint: str | None,
    ) -> None:
        """`replaces` is the video, or the directory of frames, that --force will replace.

        `environment_fingerprint` is the segment cache's. It is cleared when resuming from frames
        that another environment rendered.
        """
        self.environment_fingerprint = environment_fingerprint
        self._state_files, self._frame_files = state_files, frame_files
        self.directory, self.frame_directory, self._plan = state_files.root, frame_files.root, plan
        self._replaces_frames, self._has_started = replaces == self.frame_directory, False
        self._checkpoint_path: Path | None = None
        self._replaced_digest = hash_file(replaces) if replaces and replaces.is_file() else None
        self._settings = get_resume_identity(plan)
        if TASKS[plan.job.task].get_frame_cache_keys(plan) is None:
            self._settings["wording"] = compute_fingerprint(plan.prompts)
        self._reset_digest()
        self._audio_digests: dict[str, str] = {}
        # Whether this run, or the one that it resumes, has saved any work.
        self.has_work = False

    def _reset_digest(self) -> None:
        frame_keys = TASKS[self._plan.job.task].get_frame_cache_keys(self._plan)
        self._frame_keys, self._digest, self._hashed_count = (
            iter(frame_keys or ()),
            hashlib.sha256(),
            0,
        )

    def _hash_frame_keys(self, frame_count: int) -> str:
        for frame_key in itertools.islice(self._frame_keys, frame_count - self._hashed_count):
            self._digest.update(json.dumps(frame_key).encode())
        self._hashed_count = frame_count
        return self._digest.hexdigest()

    def load_checkpoint(self) -> ResumeCheckpoint | None:
        """Return the checkpoint to resume from, or raise if the job no longer matches it.

        Return None if there is no state, or if scenes were edited and the segment cache has the
        rest.
        """
        state = read_state(self.directory)
        if state is None:
            return None
        frame_count, step = state["frame"] + 1, state.get("step", 0)
        settings = migrate_resume_settings(state, self._plan, self._settings)
        changed_keys = sorted(
            key for key in settings | self._settings if settings.get(key) != self._settings.get(key)
        )
        if (
            changed_keys
            or frame_count > self._plan.video_spec.frame_count > 0
            or self._hash_frame_keys(frame_count) != state["digest"]
        ):
            if (
                self.environment_fingerprint
                and state.get("maker") == self.environment_fingerprint
                and not changed_keys
            ):
                self._reset_digest()
                return None
            raise InputError(
                f"the {changed_keys[0] if changed_keys else 'scenes'} changed since the work in "
                f"{self.directory} was done; put that back, or choose another name with -o"
            )
        path = self.directory / get_checkpoint_name(frame_count, step)
        try:  # Verify everything now, before the partial video is overwritten.
            file_bytes = path.read_bytes()
            if state["format"] == 1:
                read_tensor_shapes(path)
            elif hashlib.sha256(file_bytes).hexdigest() != state.get("checksum"):
                raise InputError
            for path in (
                get_frame_path(self.frame_directory, index) for index in range(frame_count)
            ):
                with open_image(path) as frame:
                    frame.verify()
            self._audio_digests = state.get("sounds", {})
            for name, digest in self._audio_digests.items():
                if (
                    hashlib.sha256((path := self.directory / name).read_bytes()).hexdigest()
                    != digest
                ):
                    raise InputError
        except (InputError, OSError, SyntaxError):
            raise InputError(
                f"{path} is missing or damaged, so the video cannot be resumed; restore it, "
                "or choose "
                "another name with -o"
            ) from None
        self.has_work = True
        if state.get("maker") != self.environment_fingerprint:
            self.environment_fingerprint = None
        return ResumeCheckpoint(frame_count, file_bytes, step)

    def read_frame(self, index: int) -> Image.Image:
        return read_image(get_frame_path(self.frame_directory, index))

    def _start_writing(self) -> None:
        """Mark the video as unfinished, and take over the frames that --force is to replace."""
        if self._has_started:
            return
        self._has_started = True
        with convert_write_errors(self.directory):
            self.directory.mkdir(parents=True, exist_ok=True)
        if self._replaces_frames:  # so that --resume can replace the rest
            end = get_frame_path(self.frame_directory, self._plan.video_spec.frame_count)
            paths = set(self.frame_directory.glob(FRAME_PATTERN)) - set(
                self._frame_files.list_files()
            )
            self._frame_files.claim_files(sorted(path for path in paths if path < end))

    def add_frame(self, index: int, png: bytes) -> None:
        """Save a frame from `encode_frame`."""
        # Otherwise an abandoned video could be resumed with these frames in it.
        if not self.has_work:
            self._state_files.remove_files([self.directory / STATE_FILE])
            self.has_work = True
        self._start_writing()
        path = get_frame_path(self.frame_directory, index)
        self._frame_files.write_file(path, png, force=self._replaces_frames)

    def add_audio(self, chunk: AudioChunk) -> None:
        path = self.directory / f"sound-{chunk.start_frame}.wav"
        self._state_files.write_file(path, chunk.wav)
        self._audio_digests[path.name] = hashlib.sha256(chunk.wav).hexdigest()

    def join_audio(self) -> Path | None:
        """Join the audio chunks so far into one WAV file, and return its path."""
        if not self._audio_digests:
            return None
        with (
            convert_write_errors(path := self.directory / AUDIO_FILE),
            create_partial_path(path) as partial_path,
        ):
            with wave.open(str(partial_path), "wb") as joined_file:
                for name in self._audio_digests:
                    with wave.open(str(self.directory / name)) as chunk_file:
                        if not joined_file.getnframes():
                            joined_file.setparams(chunk_file.getparams())
                        joined_file.writeframes(chunk_file.readframes(chunk_file.getnframes()))
            self._state_files.publish_file(partial_path, path)
        return path

    def add_checkpoint(self, checkpoint: ResumeCheckpoint) -> None:
        frame_count, file_bytes, step = checkpoint
        self._start_writing()
        self._state_files.write_file(
            checkpoint_path := self.directory / get_checkpoint_name(frame_count, step), file_bytes
        )
        state = {
            "format": FORMAT,
            "frame": frame_count - 1,
            "step": step,
            "checksum": hashlib.sha256(file_bytes).hexdigest(),
            "settings": self._settings,
            "digest": self._hash_frame_keys(frame_count),
            "replaces": self._replaced_digest,
            "maker": self.environment_fingerprint,
            "sounds": self._audio_digests,
        }
        self._state_files.write_file(self.directory / STATE_FILE, json.dumps(state).encode())
        self.has_work = True
        older_checkpoints = (
            {self._checkpoint_path}
            if self._checkpoint_path
            else set(self.directory.glob("key-*.state"))
        )
        self._state_files.remove_files(older_checkpoints - {checkpoint_path})
        self._checkpoint_path = checkpoint_path
