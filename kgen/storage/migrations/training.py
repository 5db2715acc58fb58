"""Adds the training files that 0.4.0 wrote without a manifest to the ownership manifest."""

import json
import re
from contextlib import suppress
from pathlib import Path

from kgen.core.hashing import compute_sha256
from kgen.core.ownership import MANIFEST_NAME, OwnedDirectory
from kgen.errors import InputError
from kgen.media.images import open_image
from kgen.models.checkpoints.configs import read_json

_RUN_FILE = re.compile(
    r"settings\.json|state\.pt|finished|[0-9a-f]{16}/(picture|caption)-[0-9a-f]{64}"
)
_SETTINGS_KEYS = {"model", "pictures", "steps", "rank", "resolution"}
_PREVIEW_INFO_KEYS = {"srgb", "kgen", "parameters"}
_PNG_END = b"IEND\xaeB`\x82"
_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format


def _has_manifest(directory: OwnedDirectory) -> bool:
    return (directory.root / MANIFEST_NAME).exists()


def adopt_run_files(directory: OwnedDirectory) -> None:
    """Adopt the files of `NAME.safetensors.resume`, if its settings.json is a run's."""
    root = directory.root
    if _has_manifest(directory) or not (root / "settings.json").is_file():
        return
    with suppress(InputError, OSError):
        if read_json(root / "settings.json").keys() >= _SETTINGS_KEYS:
            paths = (path for path in (*root.glob("*"), *root.glob("*/*")) if path.is_file())
            directory.adopt_files(
                {
                    path: compute_sha256(path)
                    for path in paths
                    if _RUN_FILE.fullmatch(path.relative_to(root).as_posix())
                }
            )


def _is_snapshot(path: Path, stem: str, step: int) -> bool:
    """Return whether the LoRA's metadata matches `stem`, `step` and its tensors' digest."""
    with path.open("rb") as file:
        header_size = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
        metadata = json.loads(file.read(header_size))["__metadata__"]
    return bool(
        metadata["ss_training_comment"].startswith("kgen ")
        and (metadata["ss_output_name"], metadata["ss_steps"]) == (stem, str(step))
        and metadata["sshs_model_hash"] == compute_sha256(path, 8 + header_size)
    )


def _is_preview(path: Path, stem: str, step: str) -> bool:
    """Return whether the PNG is an unedited preview generated with this run's LoRA."""
    with open_image(path) as image:
        if image.info.keys() != _PREVIEW_INFO_KEYS or not path.read_bytes().endswith(_PNG_END):
            return False
        job = json.loads(image.info["kgen"])["job"]
    (lora,) = job["lora"]
    pattern = rf"{re.escape(stem)}(-{step})?\.safetensors(:1(\.0)?)?"
    return job["translate"] is False and bool(re.fullmatch(pattern, lora))


def adopt_previews(directory: OwnedDirectory, stem: str) -> None:
    """Adopt the previews and intermediate LoRAs of the run that wrote `STEM.safetensors`."""
    if _has_manifest(directory):
        return
    digests = {}
    for path in directory.root.glob("*"):
        name = re.fullmatch(rf"{re.escape(stem)}-(\d+)(\.safetensors|(?:-\d+)?\.png)", path.name)
        # Any of these errors means that the file has other metadata, and so is the user's.
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            if name and (
                _is_snapshot(path, stem, int(name[1]))
                if path.suffix == ".safetensors"
                else _is_preview(path, stem, name[1])
            ):
                digests[path] = compute_sha256(path)
    directory.adopt_files(digests)
