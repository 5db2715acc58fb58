"""Render a video's independent segments on several executors at once, and emit them in order.

A *chain* is an independent segment and the segments that continue it, and runs on one executor. Its
frames are buffered in a temporary file until the chains before it are finished.
"""

import heapq
import itertools
import queue
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any

from kgen.core.stage_timer import activate_timer, get_active_timer
from kgen.errors import KgenError, WorkerDiedError
from kgen.media.video_writer import convert_temporary_file_errors
from kgen.recipes.runtime import RuntimeConfig
from kgen.runtime.executor import Executor
from kgen.runtime.serialization import deserialize_message, serialize_message
from kgen.tasks.base import ExecutionPlan
from kgen.tasks.events import (
    AudioChunk,
    Event,
    EventCallback,
    ImageFiltered,
    ImageGenerated,
    Note,
    Progress,
    PromptsResolved,
    ResumeCheckpoint,
)
from kgen.tasks.registry import TASKS

MAX_ATTEMPTS = 3  # For a chain whose executor's process dies.
# Chains per executor that may be started ahead of the output, which bounds the temporary files.
LOOKAHEAD_CHAINS = 3
POLL_SECONDS = 0.1


class _EventBuffer:
    """A first-in, first-out buffer of events in a temporary file."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._event_count = 0

    def append(self, event: Event) -> None:
        with convert_temporary_file_errors():
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            for blob in serialize_message(event):
                self._file.writelines([len(blob).to_bytes(8), blob])
            self._file.flush()
        self._event_count += 1

    def drain(self) -> Iterator[Event]:
        if file := self._file:
            file.seek(0)
            for _ in range(self._event_count):
                yield deserialize_message(lambda: file.read(int.from_bytes(file.read(8))))
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._event_count = None, 0


@dataclass
class _Chain:
    frames: range
    checkpoint: ResumeCheckpoint | None  # The latest, from which the next attempt continues.
    next_index: int  # The first frame that has not been received.
    attempt_count: int = 0
    is_finished: bool = False
    buffer: _EventBuffer = field(default_factory=_EventBuffer)


def _list_unfinished_chains(plan: ExecutionPlan[Any]) -> list[_Chain]:
    """Return the chains that have frames which are neither resumed nor cached."""
    segments = TASKS[plan.job.task].get_segments(plan)
    starts = [segment.frames.start for segment in segments if segment.is_independent]
    checkpoints = sorted(filter(None, [plan.resume, *plan.cached_checkpoints]), reverse=True)
    resumed_count, chains = plan.resume.frame_count if plan.resume else 0, []
    for frames in map(range, starts, [*starts[1:], plan.video_spec.frame_count]):
        checkpoint = None
        while checkpoints and checkpoints[-1].frame_count <= frames.stop:
            checkpoint = checkpoints.pop()
        next_index = checkpoint.frame_count if checkpoint else frames.start
        if max(next_index, resumed_count) < frames.stop:
            chains.append(_Chain(frames, checkpoint, next_index))
    return chains


class _ParallelRender:
    """One video's render. Executors run on threads, and all events are emitted on the caller's."""

    def __init__(
        self, plan: ExecutionPlan[Any], chains: list[_Chain], on_event: EventCallback
    ) -> None:
        self._plan, self._chains, self._on_event = plan, chains, on_event
        self._segment_ends = {
            segment.frames.stop for segment in TASKS[plan.job.task].get_segments(plan)
        }
        self._output_index = 0  # The chain whose frames are emitted without buffering.
        self._pending_indices = list(range(len(chains)))
        self._lookahead = 0
        self._lock, self._stopped = threading.Lock(), threading.Event()
        # Each item is a chain's index with an event, None at its end, or a fatal exception.
        self._queue: queue.Queue[tuple[int, Event | BaseException | None]] = queue.Queue(8)
        self._timer = get_active_timer()
        self._notes: set[Note] = set()
        self._has_prompts = False
        remaining_count = sum(chain.frames.stop - chain.next_index for chain in chains)
        self._done_count = plan.video_spec.frame_count - remaining_count

    def run_on(self, executors: Sequence[Executor]) -> None:
        self._lookahead = LOOKAHEAD_CHAINS * len(executors)
        with ThreadPoolExecutor(len(executors)) as threads:
            try:
                for executor in executors:
                    threads.submit(self._serve_chains, executor)
                while self._output_index < len(self._chains):
                    self._handle_message(*self._queue.get())
            finally:
                self._stopped.set()
                for chain in self._chains:
                    chain.buffer.close()

    def _send_message(self, chain_index: int, message: Event | BaseException | None) -> None:
        while not self._stopped.is_set():
            with suppress(queue.Full):
                self._queue.put((chain_index, message), timeout=POLL_SECONDS)
                return
        raise KgenError("cancelled")

    def _take_chain(self) -> int | None:
        with self._lock:
            pending = self._pending_indices
            is_due = pending and pending[0] < self._output_index + self._lookahead
            return heapq.heappop(pending) if is_due else None

    def _serve_chains(self, executor: Executor) -> None:
        """Run chains until the video ends, since one may return after its executor died."""
        try:
            while not self._stopped.is_set():
                if executor.is_ready() and (chain_index := self._take_chain()) is not None:
                    self._attempt_chain(chain_index, executor)
                else:
                    self._stopped.wait(POLL_SECONDS)
        except BaseException as error:
            self._send_message(0, error)

    def _attempt_chain(self, chain_index: int, executor: Executor) -> None:
        chain = self._chains[chain_index]
        plan = replace(
            self._plan,
            resume=None,
            cached_checkpoints=[chain.checkpoint] if chain.checkpoint else [],
            frame_range=(chain.frames.start, chain.frames.stop),
        )

        def forward_event(event: Event) -> None:
            # A new attempt repeats the frames that followed the last checkpoint.
            if isinstance(event, ImageGenerated):
                if event.image_index < chain.next_index:
                    return
                chain.next_index = event.image_index + 1
            elif isinstance(event, ResumeCheckpoint):
                chain.checkpoint = event
            self._send_message(chain_index, event)

        try:
            with activate_timer() if self._timer else nullcontext() as thread_timer:
                executor.run_plan(plan, forward_event)
        except WorkerDiedError:
            chain.attempt_count += 1
            if chain.attempt_count == MAX_ATTEMPTS:
                raise
            with self._lock:
                heapq.heappush(self._pending_indices, chain_index)
            return
        if self._timer and thread_timer:
            self._timer.add_seconds(thread_timer.pop_seconds())
        chain.checkpoint = None
        self._send_message(chain_index, None)

    def _handle_message(self, chain_index: int, message: Event | BaseException | None) -> None:
        chain = self._chains[chain_index]
        match message:
            case BaseException():
                raise message
            case None:
                chain.is_finished = True
                self._advance_output()
            case ImageGenerated() | ImageFiltered() | ResumeCheckpoint() | AudioChunk():
                self._emit_in_order(chain_index, message)
            case Progress(unit="frames"):
                pass  # It counts one chain's frames, and is replaced by the count of all.
            case PromptsResolved():
                if not self._has_prompts:
                    self._has_prompts = True
                    self._on_event(message)
            case Note():
                if message not in self._notes:
                    self._notes.add(message)
                    self._on_event(message)
            case _:
                self._on_event(message)

    def _emit_in_order(self, chain_index: int, event: Event) -> None:
        if chain_index == self._output_index:
            self._on_event(event)
        elif not isinstance(event, ResumeCheckpoint) or event.frame_count in self._segment_ends:
            self._chains[chain_index].buffer.append(event)
        if isinstance(event, ImageGenerated):
            self._done_count += 1
            total = self._plan.video_spec.frame_count
            self._on_event(Progress("Rendering", self._done_count, total, "frames"))

    def _advance_output(self) -> None:
        chains = self._chains
        while self._output_index < len(chains) and chains[self._output_index].is_finished:
            self._output_index += 1
            for chain in chains[self._output_index : self._output_index + 1]:
                for event in chain.buffer.drain():
                    self._on_event(event)


class ParallelExecutor(Executor):
    def __init__(
        self, runtime_config: RuntimeConfig, get_executors: Callable[[], Sequence[Executor]]
    ) -> None:
        """`get_executors` is not called before a valid plan arrives, since it may be slow."""
        super().__init__(runtime_config)
        self.get_executors = get_executors

    def run_plan(self, plan: ExecutionPlan, on_event: EventCallback) -> None:
        executors = self.get_executors()
        is_divisible = not (plan.options.preview or plan.frame_range)
        if is_divisible and len(chains := _list_unfinished_chains(plan)) > 1:
            _ParallelRender(plan, chains, on_event).run_on(executors)
            return
        executor = next(ready for ready in itertools.cycle(executors) if ready.is_ready())
        executor.run_plan(plan, on_event)
