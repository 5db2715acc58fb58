"""Find, start and communicate with workers. Does not import torch.

A worker's socket is named after its device and a fingerprint of everything else in the process that
affects results. The socket for `auto` is a symlink to the device that the latest worker selected.
"""

import json
import os
import re
import stat
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

import psutil

from kgen import __version__
from kgen.core.stage_timer import measure_stage
from kgen.errors import InputError, KgenError, WorkerDiedError, create_error
from kgen.runtime.serialization import (
    FrameRequest,
    JobRequest,
    JobResult,
    receive_message,
    send_message,
)
from kgen.tasks.events import EventCallback, Note

MAX_SOCKET_PATH_BYTES = 100  # Slightly below the limit of Unix socket paths.
# After this long without a message, the client checks whether the worker is suspended.
POLL_INTERVAL_SECONDS = 1
_SERVER_MODULE = "kgen.runtime.worker.server"
# The libraries read these once at startup. They select GPUs, threads or kernels, and so affect
# rounding.
_NUMERIC_ENVIRONMENT_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUBLAS_WORKSPACE_CONFIG"),
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "PYTORCH_MPS_FAST_MATH"),
    *("OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "OMP_DYNAMIC", "MKL_NUM_THREADS", "MKL_DYNAMIC"),
    *("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "ATEN_CPU_CAPABILITY", "MKL_CBWR"),
    *("MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA", "ONEDNN_DEFAULT_FPMATH_MODE"),
)
_PACKAGE_DIRECTORY = Path(__file__).parents[2]


def _get_socket_directory() -> Path:
    base = os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()
    return Path(base, f"kgen-{os.getuid()}").absolute()


def _is_socket_directory_private() -> bool:
    """Check the directory's owner and mode, since some systems ignore a socket's permissions."""
    if os.name != "posix":
        return False
    try:
        status = _get_socket_directory().lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and (status.st_uid, status.st_mode & 0o777) == (
        os.getuid(),
        0o700,
    )


@cache
def _get_code_version() -> tuple[object, ...]:
    """Identify the installed code. Commits can share a version, so source mtimes are included."""
    latest_mtime_ns = max(path.stat().st_mtime_ns for path in _PACKAGE_DIRECTORY.rglob("*.py"))
    return __version__, sys.prefix, _PACKAGE_DIRECTORY, latest_mtime_ns


def get_process_fingerprint() -> str:
    # The CPU affinity, which taskset may restrict.
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else None
    properties = (
        _get_code_version(),
        core_count,
        [os.environ.get(name) for name in _NUMERIC_ENVIRONMENT_VARIABLES],
    )
    return f"{zlib.crc32(repr(properties).encode()):08x}"


def get_socket_path(device: str, fingerprint: str | None = None) -> Path:
    """Return a socket's path. Workers pass `fingerprint`, since importing torch changes it."""
    name = device.removesuffix(":0").replace(":", "")
    return _get_socket_directory() / f"{fingerprint or get_process_fingerprint()}-{name}.sock"


def get_pid_file(address: Path) -> Path:
    """Return the file with a worker's PID and device, which is read if it cannot respond."""
    return address.resolve().with_suffix(".json")


def _find_suspended_worker(address: Path) -> dict[str, Any] | None:
    """Return the PID file of a suspended worker, whose socket still accepts connections."""
    with suppress(OSError, ValueError, psutil.Error):
        worker_info = json.loads(get_pid_file(address).read_bytes())
        process = psutil.Process(worker_info["pid"])
        is_stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        # The PID may have been reused. Releases differ in the package of the server module.
        if is_stopped and any(
            re.fullmatch(r"kgen\.\w+\.worker\.server", a) for a in process.cmdline()
        ):
            return worker_info
    return None


def _format_resume_hint(worker_info: dict[str, Any]) -> str:
    return f"`kill -CONT {worker_info['pid']}` wakes it, and `kgen worker stop` ends it"


def connect_to_worker(address: Path) -> Connection | None:
    try:
        return Client(str(address), "AF_UNIX")
    except OSError:
        return None


@measure_stage("import")
def _start_worker(device: str, idle_seconds: float) -> None:
    """Return once a worker accepts connections for `device`, whichever process started it."""
    if os.name != "posix":
        raise InputError("--keep-warm needs Linux or macOS; use `kgen batch` instead")
    import fcntl

    address = get_socket_path(device)
    with suppress(OSError):
        address.parent.mkdir(0o700)
    if not _is_socket_directory_private() or len(bytes(address)) > MAX_SOCKET_PATH_BYTES:
        raise KgenError(
            f"the worker needs {address.parent} to be a short path to a directory that only you "
            "can "
            "open; remove it, or set XDG_RUNTIME_DIR to another directory"
        )
    lock_path, log_path = address.with_name("start.lock"), address.with_suffix(".log")
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if connection := connect_to_worker(address):
            connection.close()
            return
        command = [
            sys.executable,
            "-m",
            _SERVER_MODULE,
            device,
            get_process_fingerprint(),
            str(idle_seconds),
        ]
        search_paths = filter(None, [os.environ.get("PYTHONPATH"), str(_PACKAGE_DIRECTORY.parent)])
        with log_path.open("wb") as log:
            # The worker inherits none of the caller's pipes, or `$(kgen ...)` would wait for it. It
            # inherits the lock, which stays held until it listens, even if this command dies.
            worker = subprocess.Popen(
                [*command, str(lock.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=os.environ | {"PYTHONPATH": os.pathsep.join(search_paths)},
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    if connection := connect_to_worker(address):
        connection.close()
    elif code := worker.wait():
        last_lines = log_path.read_text(errors="replace").splitlines()[-1:]
        raise create_error(
            code, last_lines[0] if code == 2 else f"the worker failed; see {log_path}"
        )


def submit_to_worker(request: JobRequest, on_event: EventCallback) -> bool:
    """Run the job in a worker, starting one if requested. Return False if there is no worker."""
    # A worker that is shutting down may accept the connection and then close it.
    for _attempt in range(3):
        if _is_socket_directory_private() and (
            worker_info := _find_suspended_worker(get_socket_path(request.runtime_config.device))
        ):
            on_event(
                Note(
                    "the worker is suspended, so this job runs without it; "
                    f"{_format_resume_hint(worker_info)}"
                )
            )
            return False
        if request.keep_warm:
            _start_worker(request.runtime_config.device, request.keep_warm)
        connection = (
            connect_to_worker(get_socket_path(request.runtime_config.device))
            if _is_socket_directory_private()
            else None
        )
        if connection is None and not request.keep_warm:
            return False
        if connection:
            with connection:
                if _run_request(connection, request, on_event):
                    return True
    raise WorkerDiedError(
        f"the worker keeps ending; see the log in {_get_socket_directory()}, or use --keep-warm 0"
    )


def _wait_for_message(connection: Connection, device: str, on_event: EventCallback) -> None:
    is_reported = False
    while not connection.poll(POLL_INTERVAL_SECONDS):
        worker_info = _find_suspended_worker(get_socket_path(device))
        if worker_info and not is_reported:
            on_event(
                Note(
                    "waiting for the worker, which is suspended; "
                    f"{_format_resume_hint(worker_info)}"
                )
            )
        is_reported = bool(worker_info)


def _run_request(connection: Connection, request: JobRequest, on_event: EventCallback) -> bool:
    has_started, input_frames = False, iter(request.plan.input_frames)
    with suppress(OSError):
        send_message(connection, request._replace(plan=replace(request.plan, input_frames=())))
    while True:
        _wait_for_message(connection, request.runtime_config.device, on_event)
        try:
            message = receive_message(connection)
        except (EOFError, OSError):
            if not has_started:
                return False
            raise WorkerDiedError(
                "the worker was stopped or ran out of memory; run the job again"
            ) from None
        if isinstance(message, JobResult):
            if message.exit_code:
                raise create_error(*message)
            return True
        has_started = True
        if isinstance(message, FrameRequest):
            frame = next(input_frames, None)
            with suppress(OSError):
                send_message(connection, frame)
        else:
            on_event(message)


def broadcast_command(command: str) -> Iterator[dict[str, Any]]:
    """Send "status" or "stop" to each of this user's workers, of any version, and yield the
    replies.
    """
    for address in (
        sorted(_get_socket_directory().glob("*.sock")) if _is_socket_directory_private() else ()
    ):
        if address.is_symlink():
            continue
        if worker_info := _find_suspended_worker(address):
            if command == "status":
                yield worker_info | {"suspended": True}
                continue
            with suppress(psutil.Error):
                psutil.Process(worker_info["pid"]).resume()
        if connection := connect_to_worker(address):
            with connection, suppress(EOFError, OSError):
                send_message(connection, command)
                yield receive_message(connection)
                # Block until the connection closes, which for "stop" is when the worker has exited.
                connection.recv_bytes()
