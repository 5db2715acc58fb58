"""Download a file that is published at a URL and not on the hub. Does not import torch."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from kgen.core.atomic import create_partial_path, rename_exclusive
from kgen.errors import KgenError
from kgen.models.catalog import ModelSource
from kgen.recipes.runtime import get_cache_directory

RELEASES = "releases"  # the subdirectory of the cache directory; it is never evicted
TIMEOUT_SECONDS = 8

# (file name, downloaded bytes, total bytes)
type DownloadCallback = Callable[[str, int, int], None]


def is_url(source: ModelSource) -> bool:
    return "://" in str(source.location)


def get_download_path(source: ModelSource) -> Path:
    return get_cache_directory() / RELEASES / PurePosixPath(source.location).name


def download_url(source: ModelSource, on_download: DownloadCallback | None) -> Path:
    from http.client import HTTPException
    from urllib.request import urlopen

    url, path, digest = str(source.location), get_download_path(source), hashlib.sha256()
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise KgenError(f"cannot download {url}: HF_HUB_OFFLINE is set")
    try:
        with (
            urlopen(url, timeout=TIMEOUT_SECONDS) as response,
            create_partial_path(path) as partial_path,
            partial_path.open("wb") as file,
        ):
            total = response.length
            while block := response.read(1 << 20):
                digest.update(block)
                file.write(block)
                if on_download and total:
                    on_download(path.name, file.tell(), total)
            if digest.hexdigest() != source.revision:
                raise KgenError(f"cannot download {url}: what arrived has the wrong checksum")
            file.close()
            rename_exclusive(partial_path, path)  # another process may have finished first
            return path
    except (OSError, HTTPException) as error:
        raise KgenError(f"cannot download {url}: {error}") from None
