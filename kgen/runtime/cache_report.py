"""The report of `kgen cache info`."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kgen.core.cache_formats import KINDS
from kgen.models.checkpoints.url_download import RELEASES
from kgen.recipes.runtime import get_cache


def _list_file_sizes(directory: Path) -> Iterator[int]:
    for path in directory.glob("[!.]*"):
        with suppress(FileNotFoundError):
            if path.is_file():
                yield path.stat().st_size


def describe_cache() -> Iterator[dict[str, Any]]:
    """Yield a row for each kind. The rows with a `limit` share it; downloads have none."""
    cache = get_cache()
    entries = [entry for entry in cache.list_entries() if entry.last_used_ns]
    for kind in KINDS:
        selected_entries = [entry for entry in entries if entry.kind == kind]
        yield {
            "kind": kind,
            "path": str(cache.directory / kind),
            "files": sum(path.exists() for entry in selected_entries for path in entry.paths),
            "bytes": sum(entry.size for entry in selected_entries),
            "limit": cache.limit_bytes,
        }
    downloads = cache.directory / RELEASES
    sizes = list(_list_file_sizes(downloads))
    yield {"kind": RELEASES, "path": str(downloads), "files": len(sizes), "bytes": sum(sizes)}
