"""The kinds of cache entry, and how to recognize one that the manifest does not list.

Those are the entries of 0.4.0, which kept no manifest, and score databases, whose content changes
in place. Both the name and the content must match the format.
"""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SCENES = "scenes"
PROMPTS = "prompts"
SCORES = "scores"
DIGESTS = "digests"
CONVERTED = "converted"
ACCELERATION = "acceleration"  # Compiled kernels, and the optimizations that failed on a device.
KINDS = SCENES, PROMPTS, SCORES, DIGESTS, CONVERTED, ACCELERATION

SCORES_TABLE = "kept (key TEXT PRIMARY KEY, value BLOB)"
SHA256_PATTERN = re.compile(r"[0-9a-f]{64}")
# The exception that zipfile raises depends on which header is corrupt.
ZIP_ERRORS = OSError, zipfile.BadZipFile, EOFError, RuntimeError, ValueError
_SQLITE_HEADER_BYTES = 32_768  # several pages, which hold the schema
_CONVERSION_SECONDS = 600  # the longest interval between the files of one converted model


def append_checksum(content: bytes) -> bytes:
    return content + zlib.crc32(content).to_bytes(4)


def strip_checksum(entry: bytes) -> bytes | None:
    """Return None if the CRC-32 does not match."""
    entry_bytes = entry[:-4]
    return entry_bytes if entry_bytes and entry == append_checksum(entry_bytes) else None


def count_scene_frames(path: Path) -> int:
    """Return 0 unless `path` is an intact scene entry: uncompressed PNGs, then the state."""
    with suppress(*ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        expected = [*(f"{index}.png" for index in range(len(names) - 1)), "state"]
        is_stored = all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
        if names == expected and is_stored and not archive.testzip():
            return len(names) - 1
    return 0


def get_database_files(database: Path) -> list[Path]:
    """Return an SQLite database's path, then those of its write-ahead log and shared memory."""
    return [database.with_name(database.name + suffix) for suffix in ("", "-wal", "-shm")]


def _read_header(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_SQLITE_HEADER_BYTES)
    return b""


def has_foreign_sidecar(database: Path) -> bool:
    """Whether opening `database` would make SQLite overwrite a file that it did not write."""
    _, log, shared_memory = get_database_files(database)
    headers = {
        log: b"\x37\x7f\x06",  # the start of both WAL magic numbers
        shared_memory: (3_007_000).to_bytes(4, "little"),  # the WAL index version
        database.with_name(f"{database.name}-journal"): b"\0",
    }
    return any(
        (header := _read_header(path)).strip(b"\0") and not header.startswith(magic)
        for path, magic in headers.items()
    )


def is_score_database(path: Path) -> bool:
    # Until the first checkpoint, the schema may be in the write-ahead log only.
    header, log_header = map(_read_header, get_database_files(path)[:2])
    return (
        header.startswith(b"SQLite format 3\0")
        and SCORES_TABLE.encode() in header + log_header
        and not has_foreign_sidecar(path)
    )


def _is_torch_archive(path: Path) -> bool:
    with suppress(*ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        return "archive/data.pkl" in archive.namelist()
    return False


def _find_converted_files(directory: Path) -> Iterator[Path]:
    """Yield the weights, and the JSON files that were copied just before them."""
    weights = [path for path in directory.glob("*.bin") if _is_torch_archive(path)]
    if weights:
        converted_at = min(path.stat().st_mtime for path in weights)
        for path in directory.glob("*.json"):
            if 0 <= converted_at - path.stat().st_mtime < _CONVERSION_SECONDS:
                yield path
        yield from weights


def recognize_immutable_files(kind: str, path: Path) -> list[Path]:
    """Return the files of the entry at `path`, or none if it is not an entry of `kind`."""
    with suppress(OSError, ValueError):
        if kind == CONVERTED and re.fullmatch(r"[0-9a-f]{32}", path.name):
            return list(_find_converted_files(path))
        if not path.is_file():
            return []
        is_entry = False
        if kind == SCENES and re.fullmatch(r"[0-9a-f]{64}\.zip", path.name):
            is_entry = count_scene_frames(path) > 0
        elif kind == PROMPTS and re.fullmatch(r"[0-9a-f]{64}\.entry", path.name):
            is_safetensors = _read_header(path)[8:10] == b'{"'
            is_entry = is_safetensors and bool(strip_checksum(path.read_bytes()))
        elif kind == DIGESTS and re.fullmatch(r"[0-9a-f]+(--?[0-9a-f]+){4}", path.name):
            is_entry = bool(SHA256_PATTERN.fullmatch(_read_header(path).decode("ascii")))
        return [path] if is_entry else []
    return []
