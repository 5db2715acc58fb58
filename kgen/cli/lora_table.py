"""What `kgen list loras` shows: the files in the LoRA directory, described by their metadata."""

import os
from pathlib import Path

from kgen.core.types import parse_path
from kgen.errors import InputError
from kgen.recipes.config import get_setting, get_setting_location

MAX_CELL_LENGTH = 80


def _describe_lora(path: Path, root: Path) -> dict[str, str]:
    from safetensors import SafetensorError, safe_open

    row = {"name": path.relative_to(root).with_suffix("").as_posix()}
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        size = f"{path.stat().st_size / 1e6:.1f} MB"
    except (SafetensorError, OSError):
        return row | {"size": "unreadable", "base_model": "", "trigger": ""}
    base_model = metadata.get("modelspec.architecture") or metadata.get("ss_base_model_version", "")
    return row | {
        "size": size,
        "base_model": base_model.removesuffix("/lora")[:MAX_CELL_LENGTH],
        "trigger": metadata.get("modelspec.trigger_phrase", "")[:MAX_CELL_LENGTH],
    }


def list_loras() -> list[dict[str, str]]:
    """Return a row for each LoRA, with a name that `--lora` and `<lora:name>` accept."""
    if not (directory := get_setting("lora_dir")):
        raise InputError("no LoRA directory is set; set KGEN_LORA_DIR, or lora_dir in the config")
    if not (root := parse_path(directory)).is_dir():
        raise InputError(f"{get_setting_location('lora_dir')}: {root} is not a directory")
    paths = (
        Path(parent, name)
        for parent, _, names in os.walk(root, followlinks=True)
        for name in names
        # macOS writes a `._` file beside each file on some drives.
        if name.lower().endswith(".safetensors") and not name.startswith("._")
    )
    return [_describe_lora(path, root) for path in sorted(paths)]
