"""The worker process. It runs jobs one at a time, and exits after an idle timeout."""

import gc
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from PIL import Image

from kgen import __version__
from kgen.core.environment import configure_own_process, freeze_imported_objects
from kgen.errors import InputError, KgenError
from kgen.recipes.runtime import RuntimeConfig, use_cache_settings
from kgen.runtime.cold_start import prepare_cold_start
from kgen.runtime.downloads import DownloadedModels
from kgen.runtime.profiling import send_timings, synchronize_stages
from kgen.runtime.serialization import (
    FrameRequest,
    JobRequest,
    JobResult,
    receive_message,
    send_message,
)
from kgen.runtime.worker.client import connect_to_worker, get_pid_file, get_socket_path
from kgen.tasks.events import Note

if TYPE_CHECKING:
    from kgen.runtime.engine import Engine

# A client that has not read for this long releases the engine to other clients.
STALL_SECONDS = 1
QUEUE_NOTICE_SECONDS = 10  # A client that has waited this long for the engine gets a note.
MAX_CLIENTS = 512


class Worker:
    def __init__(self, address: Path, device: str, idle_seconds: float) -> None:
        self._address, self._device, self._idle_seconds = address, device, idle_seconds
        self._engine: Engine | None = None
        self._engine_lock = threading.Lock()
        self._connections: set[Connection] = set()
        self._last_used = time.monotonic()
        self._threads = ThreadPoolExecutor(2 * MAX_CLIENTS)

    def serve_forever(self, listener: socket.socket) -> NoReturn:
        listener.settimeout(0.2)
        while self._connections or self._get_remaining_seconds() > 0:
            with suppress(TimeoutError):
                client = listener.accept()[0]
                self._connections.add(connection := Connection(client.detach()))
                self._threads.submit(self._handle_connection, connection)
        self._shut_down()

    def _get_remaining_seconds(self) -> float:
        return self._last_used + self._idle_seconds - time.monotonic()

    def _shut_down(self) -> NoReturn:
        get_pid_file(self._address).unlink(missing_ok=True)
        self._address.unlink(missing_ok=True)
        # Clients write all output files, so the worker has nothing to flush.
        os._exit(0)

    def _handle_connection(self, connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):
            try:
                message = receive_message(connection)
                if isinstance(message, JobRequest):
                    self._run_request(connection, message)
                else:
                    send_message(connection, self._get_status())
                    if message == "stop":
                        self._shut_down()
            finally:
                self._connections.remove(connection)

    def _get_status(self) -> dict[str, Any]:
        job_count = len(self._connections) - 1
        return {
            "pid": os.getpid(),
            "kgen": __version__,
            "device": self._device,
            "jobs": job_count,
            "bytes": self._engine.model_manager.total_resident_bytes if self._engine else 0,
            "seconds_left": round(
                self._idle_seconds if job_count else self._get_remaining_seconds()
            ),
        }

    @contextmanager
    def _acquire_engine(self, connection: Connection) -> Iterator[None]:
        if not self._engine_lock.acquire(timeout=QUEUE_NOTICE_SECONDS):
            send_message(
                connection, Note("waiting for the worker; --keep-warm 0 runs a job beside it")
            )
            self._engine_lock.acquire()
        try:
            yield
        finally:
            self._last_used = time.monotonic()
            self._engine_lock.release()

    def _call_client(self, exchange: Callable[..., Any], *arguments: Any) -> Any:
        """Call `exchange`. If the client has died, raise EOFError, which cancels its job."""
        future = self._threads.submit(exchange, *arguments)
        if wait([future], STALL_SECONDS).not_done:
            # The client may be piping into another kgen process that is waiting for this worker.
            self._engine_lock.release()
            wait([future])
            self._engine_lock.acquire()
        if future.exception():
            raise EOFError
        return future.result()

    def _run_request(self, connection: Connection, request: JobRequest) -> None:
        on_event = partial(self._call_client, send_message, connection)

        def iter_input_frames() -> Iterator[Image.Image]:
            while True:
                on_event(FrameRequest())
                if (frame := self._call_client(receive_message, connection)) is None:
                    return
                yield frame

        plan = replace(request.plan, input_frames=iter_input_frames())
        with self._acquire_engine(connection):
            self._idle_seconds = request.keep_warm or self._idle_seconds
            job_result, is_healthy = JobResult(), True
            try:
                runtime_config = request.runtime_config.model_copy(update={"device": self._device})
                with (
                    use_cache_settings(runtime_config),
                    send_timings(on_event, request.profile) as send_event,
                ):
                    engine = self._get_engine(runtime_config, request.downloads)
                    synchronize_stages(engine.model_manager.device)
                    engine.run_plan(
                        plan, request.downloads, send_event, request.runtime_config.device
                    )
            except EOFError:
                return
            except KgenError as error:
                job_result = JobResult(error.exit_code, str(error))
            except Exception as error:
                traceback.print_exc()
                job_result = JobResult(1, f"the worker failed with {error!r}, and has exited")
                is_healthy = False
        try:
            send_message(connection, job_result)
        finally:
            # Some errors leave the CUDA context unusable for the rest of the process.
            if not is_healthy:
                self._shut_down()

    def _get_engine(self, runtime_config: RuntimeConfig, downloads: DownloadedModels) -> "Engine":
        if self._engine and self._engine.runtime_config != runtime_config:
            import torch

            self._engine = None
            gc.collect()
            torch.cuda.empty_cache()
        if self._engine is None:
            with prepare_cold_start(downloads, is_single_job=False):
                from kgen.runtime.engine import Engine

            self._engine = Engine(runtime_config, is_persistent=True)
        return self._engine


def main(requested_device: str, fingerprint: str, idle_seconds: str, start_lock: str) -> None:
    configure_own_process()
    with freeze_imported_objects():
        from kgen.models.devices import select_device

    try:
        device = str(select_device(requested_device))
    except InputError as error:
        print(error)
        sys.exit(error.exit_code)
    link, address = get_socket_path("auto", fingerprint), get_socket_path(device, fingerprint)
    link.unlink(missing_ok=True)
    link.symlink_to(get_socket_path(str(select_device("auto")), fingerprint).name)
    if connect_to_worker(address):
        return
    address.unlink(missing_ok=True)
    get_pid_file(address).write_text(json.dumps({"pid": os.getpid(), "device": device}))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen(MAX_CLIENTS)
        os.close(int(start_lock))
        Worker(address, device, float(idle_seconds)).serve_forever(listener)


if __name__ == "__main__":
    main(*sys.argv[1:])
