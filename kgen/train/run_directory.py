"""The files of a run that trains `look.safetensors`. Does not import torch.

`look.safetensors.resume/` contains the settings, the latent cache and the last valid checkpoint
until the run ends. `look-previews/` contains the intermediate LoRAs and their preview images.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kgen.core.atomic import iter_numbered_paths, remove_orphaned_partials, write_file
from kgen.core.hashing import compute_sha256
from kgen.core.locks import acquire_file_lock
from kgen.core.ownership import FileStatus, OwnedDirectory
from kgen.errors import InputError
from kgen.media.datasets.layouts import PREVIEWS_SUFFIX
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.checkpoints.configs import read_json
from kgen.models.checkpoints.digests import hash_file, hash_path
from kgen.storage.migrations.training import adopt_previews, adopt_run_files
from kgen.storage.paths import OutputTarget, check_writable
from kgen.train.plan import RUN_FORMAT, TrainingPlan

# Keys of `TrainingPlan.to_dict`. The learning rate may change so that a diverged run can recover.
_KEYS_IGNORED_ON_RESUME = "learning_rate", "previews", "keep_captions", "vae"
_KEYS_IN_CAPTIONS_DIGEST = ("caption_lines",)


def _hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _compute_model_digest(checkpoint: Checkpoint) -> str:
    component_digests = {name: hash_path(path) for name, path in sorted(checkpoint.paths.items())}
    return _hash_value(
        (component_digests, checkpoint.model.clip_skip, checkpoint.model.scheduler_overrides)
    )


def _get_resume_identity(plan: TrainingPlan, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the values that must match on resume. Files are identified by content digest."""
    excluded_keys = *_KEYS_IGNORED_ON_RESUME, *_KEYS_IN_CAPTIONS_DIGEST
    identity = {key: value for key, value in plan.to_dict().items() if key not in excluded_keys}
    identity["model"] = _compute_model_digest(checkpoint)
    identity["pictures"] = _hash_value(
        [(hash_file(example.path), example.caption, example.repeats) for example in plan.examples]
    )
    return json.loads(json.dumps(identity))


@dataclass(frozen=True)
class TrainingRunDirectory:
    lora_path: Path
    force: bool

    @classmethod
    def from_output(cls, output: OutputTarget) -> "TrainingRunDirectory":
        if output.to_stdout or not (path := output.get_file_path([".safetensors"])):
            raise InputError("name the LoRA's file, as with -o look.safetensors")
        if len(os.fsencode(path.name)) > 230:
            raise InputError(f"the name {path.name[:40]}... is too long for a LoRA; shorten it")
        return cls(path, output.force)

    @property
    def resume_directory(self) -> Path:
        return self.lora_path.with_name(f"{self.lora_path.name}.resume")

    @property
    def state_path(self) -> Path:
        return self.resume_directory / "state.pt"

    def get_cache_directory(self, plan: TrainingPlan, checkpoint: Checkpoint) -> Path:
        """Return the latent cache's directory, named by a digest of the model and resolution.

        The digest prevents reuse of a stale cache that an earlier run left on another node.
        """
        return (
            self.resume_directory
            / _hash_value((_compute_model_digest(checkpoint), plan.resolution))[:16]
        )

    @property
    def _settings_path(self) -> Path:
        return self.resume_directory / "settings.json"

    @property
    def _finished_marker_path(self) -> Path:
        return self.resume_directory / "finished"

    @property
    def previews_directory(self) -> Path:
        return self.lora_path.with_name(self.lora_path.stem + PREVIEWS_SUFFIX)

    @cached_property
    def resume_files(self) -> OwnedDirectory:
        return OwnedDirectory(self.resume_directory)

    @cached_property
    def _preview_files(self) -> OwnedDirectory:
        return OwnedDirectory(self.previews_directory)

    def write_preview(self, path: Path, content: bytes) -> Path:
        """Write `content` to `path`, or to the next free name if a user's file is there."""
        directory, replaceable = self._preview_files, (FileStatus.MISSING, FileStatus.OWNED)
        if directory.get_status(path) not in replaceable:
            path = next(
                candidate
                for candidate in iter_numbered_paths(path)
                if not os.path.lexists(candidate)
            )
        directory.write_file(path, content)
        return path

    def clear_previews(self) -> None:
        """Delete an earlier run's previews and LoRAs, unless this run is resumed."""
        if not self.state_path.exists():
            self._preview_files.remove_directory()

    def publish_state(self, source: Path) -> None:
        """Rename `source` to the checkpoint path, which `lock_run` has already checked.

        The write is forced because the manifest's digest may be stale after a power failure.
        """
        self.resume_files.publish_file(source, self.state_path, force=True)

    def get_snapshot_path(self, step: int, total_steps: int) -> Path:
        return (
            self.previews_directory
            / f"{self.lora_path.stem}-{step:0{len(str(total_steps))}}.safetensors"
        )

    def _has_written_lora(self) -> bool:
        """Return whether this run wrote the LoRA and was interrupted during its last preview."""
        marker_path = self._finished_marker_path
        return (
            marker_path.is_file()
            and self.lora_path.is_file()
            and marker_path.read_text() == compute_sha256(self.lora_path)
        )

    def check_outputs(self, resume: bool) -> None:
        """Raise if the run would overwrite existing files. Writes nothing.

        A previous run without a checkpoint has no progress to lose, so it may be replaced.
        """
        check_writable(self.lora_path.parent)
        output = OutputTarget(force=self.force)
        has_started = self._settings_path.exists()
        if self.state_path.exists() and not resume and not self.force:
            raise InputError(
                f"{self.lora_path} is partly trained; add --resume to go on, "
                "or --force to start again"
            )
        if not (resume and self._has_written_lora()):
            output.check_available(self.lora_path)
        if (
            not has_started
            and self.resume_directory.is_dir()
            and any(self.resume_directory.glob("[!.]*"))
        ):
            output.check_available(self.resume_directory)
        if not has_started:
            output.check_available(self.previews_directory)
        for directory in (self.resume_directory, self.previews_directory):
            if os.path.lexists(directory) and not directory.is_dir():
                raise InputError(
                    f"{directory} exists and is not a directory; move it, or change -o"
                )

    def read_run_format(self, resume: bool) -> int:
        """Return the format of the run that will be resumed, or else the current format."""
        if not (resume and self._settings_path.exists()):
            return RUN_FORMAT
        run_format = read_json(self._settings_path).get("format", 1)
        if run_format not in range(1, RUN_FORMAT + 1):
            raise InputError(
                f"{self._settings_path} has format {run_format}; upgrade kgen to resume it"
            )
        return int(run_format)

    def _check_resume_identity(self, identity: dict[str, Any]) -> None:
        saved_identity = read_json(self._settings_path)
        for key in (key for key in identity if saved_identity.get(key) != identity[key]):
            saved_value = saved_identity.get(key)
            if isinstance(saved_value, list):
                saved_value = ",".join(map(str, saved_value))
            flag = "--" + key.replace("_", "-")
            difference = {"model": "another model", "pictures": "other images or captions"}.get(
                key, f"no {flag}" if saved_value is None else f"{flag} {saved_value}"
            )
            raise InputError(
                f"{self.lora_path} was begun with {difference}; resume it with the same, or start "
                "again with --force and without --resume"
            )

    @contextmanager
    def lock_run(self, plan: TrainingPlan, checkpoint: Checkpoint, resume: bool) -> Iterator[None]:
        """Lock the run against other processes, and clear its saved files unless resuming."""
        with acquire_file_lock(
            self.lora_path.with_name(f".{self.lora_path.name}.lock")
        ) as is_acquired:
            if not is_acquired:
                raise InputError(f"another kgen is training {self.lora_path}; wait, or change -o")
            self.check_outputs(resume)
            identity = _get_resume_identity(plan, checkpoint)
            adopt_run_files(self.resume_files)
            adopt_previews(self._preview_files, self.lora_path.stem)
            if resume and self._settings_path.exists():
                self._check_resume_identity(identity)
            else:
                for path in self._settings_path, self.state_path, self._finished_marker_path:
                    self.resume_files.check_replaceable(path)
                self.clear_resume_files()
                self.resume_files.write_file(
                    self._settings_path, json.dumps({"format": RUN_FORMAT} | identity).encode()
                )
            for directory in (
                self.lora_path.parent,
                self.resume_directory,
                self.previews_directory,
            ):
                remove_orphaned_partials(directory)
            try:
                yield
            except InputError:
                if not self.state_path.exists():
                    self.clear_resume_files()
                raise

    def clear_resume_files(self) -> None:
        """Delete the resume files, checkpoint first, so it never exists without its settings."""
        self.resume_files.remove_files([self.state_path])
        self.resume_files.remove_directory()

    def write_lora(self, lora_bytes: bytes) -> Path:
        """Write the final LoRA, under the next free name if another file now has its path."""
        overwrite = self.force or self._has_written_lora()
        self.resume_files.write_file(
            self._finished_marker_path, hashlib.sha256(lora_bytes).hexdigest().encode()
        )
        return write_file(self.lora_path, lora_bytes, overwrite)
