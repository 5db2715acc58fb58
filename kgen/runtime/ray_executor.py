"""Executors on a Ray cluster: one actor per GPU, or per node if there are no GPUs.

Plans carry their input images, and results return as events, so no shared file system is needed.
"""

import logging
import os
import queue
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import replace
from functools import cache
from typing import Any

from PIL import Image

from kgen import __version__
from kgen.core.environment import configure_own_process
from kgen.errors import InputError, KgenError, WorkerDiedError
from kgen.recipes.runtime import RuntimeConfig
from kgen.runtime.executor import Executor
from kgen.runtime.parallel_executor import ParallelExecutor
from kgen.runtime.profiling import is_profiling, measure_sink, send_timings
from kgen.runtime.serialization import FrameRequest, deserialize_message, serialize_message
from kgen.tasks.base import ExecutionPlan
from kgen.tasks.events import Event, EventCallback

LOCAL_ADDRESS = "local"
ACTOR_STARTUP_TIMEOUT_SECONDS = 300  # The batch fails if no actor has started within this time.


@contextmanager
def import_local_ray(is_local: bool = True) -> Iterator[Any]:
    """Import Ray with usage statistics and the dashboard disabled, on loopback if `is_local`."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if is_local:
        # This is Ray's setting for binding to loopback only.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    try:
        import ray
        from ray._private.node import Node
    except ImportError:
        if sys.version_info >= (3, 15):
            raise InputError(
                "--ray needs Ray, which has no build for Python 3.15 or later; install "
                "'kgen-cli[ray]' on Python 3.14"
            ) from None
        raise InputError("--ray needs Ray; pip install 'kgen-cli[ray]'") from None
    # With both disabled, Ray still starts the dashboard process, which queries cloud providers'
    # metadata endpoints. No setting prevents that.
    start_dashboard, Node.start_api_server = Node.start_api_server, lambda *_, **__: None
    try:
        yield ray
    finally:
        ray.shutdown()
        Node.start_api_server = start_dashboard


class Actor:
    """The Ray actor. It runs a plan on a thread while the driver polls for events."""

    def __init__(self, settings: dict[str, Any]) -> None:
        configure_own_process()
        self._executor = Executor(RuntimeConfig(**settings), keep_warm=0, is_persistent=True)
        self._events: queue.Queue[Event | FrameRequest | Exception | None] = queue.Queue(8)
        self._frames: queue.Queue[Image.Image | None] = queue.Queue()
        self._cancelled = False

    def get_version(self) -> str:
        return __version__

    def start_job(self, serialized_plan: list[bytes], profile: bool = False) -> None:
        plan = deserialize_message(iter(serialized_plan).__next__)
        self._cancelled = False
        threading.Thread(target=self._run_plan, args=[plan, profile], daemon=True).start()

    def _run_plan(self, plan: ExecutionPlan, profile: bool) -> None:
        def on_event(event: Event) -> None:
            if self._cancelled:
                raise KgenError("cancelled")
            self._events.put(event)

        def request_frame() -> Image.Image | None:
            self._events.put(FrameRequest())
            return self._frames.get()

        try:
            plan = replace(plan, input_frames=iter(request_frame, None))
            with send_timings(on_event, profile) as send_event:
                self._executor.run_plan(plan, send_event)
            self._events.put(None)
        except Exception as error:
            self._events.put(
                error if isinstance(error, KgenError) else WorkerDiedError(repr(error))
            )

    def put_frame(self, frame: Image.Image | None, cancel: bool) -> None:
        self._cancelled = cancel
        self._frames.put(frame)

    def get_events(self, cancel: bool = False) -> list[Event | FrameRequest | Exception | None]:
        """Return the queued events. A job's last event is None, or the exception that ended it."""
        self._cancelled = cancel
        return [self._events.get(), *(self._events.get() for _ in range(self._events.qsize()))]


class RayExecutor(Executor):
    def __init__(
        self,
        ray: Any,
        runtime_config: RuntimeConfig,
        resources: dict[str, float],
        actor_pool: list[Any],
    ) -> None:
        super().__init__(runtime_config)
        self._ray = ray
        self._actor_pool = actor_pool
        # Each node has its own cache directory.
        settings = runtime_config.model_dump(exclude={"cache"})
        self._create_actor = lambda: ray.remote(Actor).options(**resources).remote(settings)
        self._restart_actor()

    def _restart_actor(self) -> None:
        self._actor = self._create_actor()
        self._version_ref = self._actor.get_version.remote()
        self.missing_since: float | None = time.monotonic()

    def is_ready(self) -> bool:
        """Return False while the actor is unavailable, so that other executors take the rows."""
        if self.missing_since is None:
            return True
        with suppress(self._ray.exceptions.RayError):
            version = self._ray.get(self._version_ref, timeout=0.2)
            if version != __version__:
                raise KgenError(f"a Ray node has kgen {version}; install {__version__} on them all")
            self.missing_since = None
            return True
        failed_refs = self._ray.wait([self._version_ref], timeout=0)[0]
        if failed_refs:
            self._check_actor_startup()
        wait_seconds = [
            time.monotonic() - (executor.missing_since or time.monotonic())
            for executor in self._actor_pool
        ]
        if min(wait_seconds) > ACTOR_STARTUP_TIMEOUT_SECONDS:
            raise KgenError("Ray has no resources for a worker; check `ray status`")
        return False

    def _check_actor_startup(self) -> None:
        try:
            self._ray.get(self._version_ref)
        except self._ray.exceptions.RayError as error:
            if getattr(error, "actor_init_failed", True):
                reason = str(error).strip().splitlines()[-1]
                raise KgenError(f"kgen cannot start on a Ray node ({reason}); install it") from None
            self._restart_actor()

    def run_plan(self, plan: ExecutionPlan, on_event: EventCallback) -> None:
        try:
            self._ray.get(
                self._actor.start_job.remote(
                    serialize_message(replace(plan, input_frames=())), is_profiling()
                )
            )
            self._relay_events(iter(plan.input_frames), measure_sink(on_event))
        except (self._ray.exceptions.RayError, WorkerDiedError) as error:
            self._ray.kill(self._actor)
            self._restart_actor()
            raise WorkerDiedError(f"its Ray worker died ({str(error).splitlines()[0]})") from None

    def _relay_events(self, input_frames: Iterator[Image.Image], on_event: EventCallback) -> None:
        """Forward events. If `on_event` raises, cancel the job and drain it to free the actor."""
        callback_error: KgenError | None = None
        while True:
            for event in self._ray.get(self._actor.get_events.remote(callback_error is not None)):
                if event is None or isinstance(event, Exception):
                    if failure := callback_error or event:
                        raise failure
                    return
                frame = None
                try:
                    if isinstance(event, FrameRequest):
                        frame = None if callback_error else next(input_frames, None)
                    elif callback_error is None:
                        on_event(event)
                except KgenError as error:
                    callback_error = error
                if isinstance(event, FrameRequest):
                    self._actor.put_frame.remote(frame, callback_error is not None)


class _BinaryOnlyStdout:
    """Sends text, such as Ray's warnings, to stderr. `buffer` remains stdout's, for `-o -`."""

    def __init__(self) -> None:
        self._stdout = sys.stdout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stdout if name == "buffer" else sys.stderr, name)


def _connect_to_cluster(ray: Any, address: str) -> None:
    options = {"include_dashboard": False} if address == LOCAL_ADDRESS else {}
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    # Ray raises a bare Exception if a node is slow to start.
    except Exception as error:
        raise KgenError(f"cannot join Ray at {address}: {error}") from None
    # Raised by Ray's SIGTERM handler, which `init` installs in place of kgen's.
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def create_ray_executors(address: str, runtime_config: RuntimeConfig) -> Iterator[list[Executor]]:
    if ":" in runtime_config.device:
        raise InputError("Ray gives each worker its GPU; choose them with CUDA_VISIBLE_DEVICES")
    with redirect_stdout(_BinaryOnlyStdout()), import_local_ray(address == LOCAL_ADDRESS) as ray:
        _connect_to_cluster(ray, address)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpu_count = (
            0 if runtime_config.device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
        )
        resources = [{"num_gpus": 1.0}] * gpu_count or [
            {"num_cpus": node["CPU"]} for node in nodes if node.get("CPU")
        ]
        if not resources:
            raise KgenError(f"the Ray cluster at {address} has no CPUs or GPUs; add a node")
        actor_pool: list[Executor] = []
        actor_pool += [
            RayExecutor(ray, runtime_config, actor_resources, actor_pool)
            for actor_resources in resources
        ]
        yield actor_pool


@contextmanager
def create_video_executor(address: str, runtime_config: RuntimeConfig) -> Iterator[Executor]:
    """Yield an executor that divides one video among the actors of the cluster at `address`."""
    with ExitStack() as stack:
        connect = cache(lambda: stack.enter_context(create_ray_executors(address, runtime_config)))
        yield ParallelExecutor(runtime_config, connect)
