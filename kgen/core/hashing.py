"""SHA-256 digests of files and of JSON values."""

import hashlib
import json
from pathlib import Path

FINGERPRINT_DIGITS = 20  # hexadecimal


def compute_sha256(path: Path, offset: int = 0) -> str:
    with path.open("rb") as file:
        file.seek(offset)
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(value: object) -> str:
    """Hash a JSON value. Default file names and stored manifests depend on the result."""
    encoded_value = json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(encoded_value).hexdigest()[:FINGERPRINT_DIGITS]
