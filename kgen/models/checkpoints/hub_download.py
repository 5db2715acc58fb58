"""Hugging Face Hub client: repository listings, downloads with progress, and error messages."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

from kgen.errors import KgenError
from kgen.models.catalog import ModelSource
from kgen.models.checkpoints.url_download import TIMEOUT_SECONDS, DownloadCallback

RETRY_SECONDS = 60
MAX_CONCURRENT_DOWNLOADS = 8
LARGE_FILE_BYTES = 50_000_000
MIN_PROGRESS_BYTES = 10_000_000  # Smaller downloads report no progress.

type HubFile = tuple[ModelSource, str]


@contextmanager
def _translate_hub_errors(source: ModelSource) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:
        root_cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(root_cause, errors.GatedRepoError):
            cause = (
                f"it is gated, so accept its terms at https://huggingface.co/{source.location} "
                "and run `hf auth login`"
            )
        elif isinstance(root_cause, errors.RepositoryNotFoundError):
            cause = "the hub has no such repository, or it is private"
        elif isinstance(root_cause, errors.HfHubHTTPError):
            cause = (
                f"the hub answered {root_cause.response.status_code} "
                f"{root_cause.response.reason_phrase}"
            )
        elif isinstance(root_cause, errors.OfflineModeIsEnabled):
            cause = "HF_HUB_OFFLINE is set"
        elif type(root_cause).__module__.startswith(("httpx", "httpcore")):
            cause = f"the hub cannot be reached ({root_cause})"
        elif isinstance(error, OSError) and error.strerror:
            cause = error.strerror
        # Xet raises only built-in exception types.
        elif isinstance(error, OSError | RuntimeError | ValueError):
            cause = " ".join(str(error).split())[:200]
            cause += "; if a proxy is in the way, try HF_HUB_DISABLE_XET=1"
        else:
            raise
        raise KgenError(f"cannot download {source.location}: {cause}") from None


# Failures are cached, so that each row of a batch does not wait for the same timeout.
_recent_failures: dict[ModelSource, tuple[float, str]] = {}


@cache
def list_repository_files(source: ModelSource) -> dict[str, int]:
    """Return the size in bytes of each file in the repository."""
    from huggingface_hub import model_info

    retry_time, message = _recent_failures.get(source, (0, ""))
    if time.monotonic() < retry_time:
        raise KgenError(message)
    try:
        with _translate_hub_errors(source):
            info = model_info(
                str(source.location),
                revision=source.revision,
                files_metadata=True,
                timeout=TIMEOUT_SECONDS,
            )
    except KgenError as error:
        _recent_failures[source] = time.monotonic() + RETRY_SECONDS, str(error)
        raise
    return {file.rfilename: file.size or 0 for file in info.siblings or ()}


def find_cached_file(source: ModelSource, name: str) -> Path | None:
    if isinstance(source.location, Path):
        local_path = source.location / name
        return local_path if local_path.is_file() else None
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(str(source.location), name, revision=source.revision)
    return Path(path) if isinstance(path, str) else None


class _Transfer:
    """A download of several files, with one monotonic count of the bytes received."""

    def __init__(self, files: Sequence[HubFile], on_download: DownloadCallback | None) -> None:
        self.sizes = {(source, name): list_repository_files(source)[name] for source, name in files}
        self._downloaded_bytes = dict.fromkeys(files, 0)
        self._total_bytes = sum(self.sizes.values())
        self._name = " and ".join(dict.fromkeys(str(source.location) for source, _ in files))
        self._on_download = on_download if self._total_bytes > MIN_PROGRESS_BYTES else None
        self._lock = Lock()

    def _report_progress(self, file: HubFile, byte_count: int) -> None:
        with self._lock:
            if (
                self._on_download
                and (byte_count := min(byte_count, self.sizes[file])) > self._downloaded_bytes[file]
            ):
                self._downloaded_bytes[file] = byte_count
                self._on_download(
                    self._name, sum(self._downloaded_bytes.values()), self._total_bytes
                )

    def download_file(self, file: HubFile) -> Path:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import tqdm

        source, name = file
        report_progress = self._report_progress

        class Counter(tqdm):
            """Track Xet's counts of bytes written and received, either of which can be larger."""

            def __init__(self, **kwargs: Any) -> None:
                super().__init__(disable=True)
                self.written = self.received = kwargs.get("initial", 0)

            def update(self, n: float | None = 1) -> None:
                self.written += int(n or 0)
                report_progress(file, self.written)

            # Without this method, Xet creates a second progress bar.
            def update_transfer(self, n: int) -> None:
                self.received += n
                report_progress(file, self.received)

            def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
                pass

        with _translate_hub_errors(source):
            path = hf_hub_download(
                str(source.location), name, revision=source.revision, tqdm_class=Counter
            )
        report_progress(file, self.sizes[file])
        return Path(path)


def download_files(
    files: Sequence[HubFile],
    on_download: DownloadCallback | None,
    initial_files: Sequence[HubFile] = (),
) -> dict[HubFile, Path]:
    """Download small files concurrently, and large files sequentially over Xet's connections.

    `snapshot_download` would start eight large files at once. Ctrl-C would then wait for all of
    them, and a failure would lose all of them, because the Hub client cannot resume a file.
    """
    transfer = _Transfer([*initial_files, *files], on_download)
    paths: dict[HubFile, Path] = {}
    pool = ThreadPoolExecutor(MAX_CONCURRENT_DOWNLOADS)
    try:
        for stage in (initial_files, files):
            small_files = [file for file in stage if transfer.sizes[file] < LARGE_FILE_BYTES]
            paths |= dict(
                zip(small_files, pool.map(transfer.download_file, small_files), strict=True)
            )
            paths |= {file: transfer.download_file(file) for file in stage if file not in paths}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return paths
