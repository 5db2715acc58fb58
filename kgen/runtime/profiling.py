"""Implements `--profile`: collects stage times across processes, and adds them to results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from kgen.core.stage_timer import Stage, activate_timer, get_active_timer, measure_stage
from kgen.tasks.events import Event, EventCallback, Note, Progress, Result

if TYPE_CHECKING:
    import torch


class RemoteTimings(NamedTuple):
    """The stage times of a worker or a Ray actor since its previous message."""

    seconds: dict[Stage, float]


def is_profiling() -> bool:
    return get_active_timer() is not None


def _format_timings(path: str, timings: dict[str, float]) -> str:
    stages = (
        f"{stage.replace('_', ' ')} {seconds:.3f} s"
        for stage, seconds in timings.items()
        if seconds
    )
    return f"{path}: {', '.join(stages)}"


@contextmanager
def profile_results(on_event: EventCallback, is_enabled: bool) -> Iterator[EventCallback]:
    """Yield a callback that adds `timings` to each result: the time since the previous result."""
    if not is_enabled or is_profiling():
        yield on_event
        return
    start_time = time.perf_counter()

    def add_timings(event: Event) -> None:
        nonlocal start_time
        if not isinstance(event, Result):
            on_event(event)
            return
        stage_seconds, end_time = timer.pop_seconds(), time.perf_counter()
        total_seconds, start_time = end_time - start_time, end_time
        # A worker's stages can overlap the client's saving, and then exceed the total.
        other_seconds = max(0.0, total_seconds - sum(stage_seconds.values()))
        entries = *stage_seconds.items(), ("other", other_seconds), ("total", total_seconds)
        timings = {stage: round(seconds, 4) for stage, seconds in entries}
        on_event(Result(event.record | {"timings": timings}))
        on_event(Note(_format_timings(event.record["path"], timings)))

    with activate_timer() as timer:
        yield add_timings


def measure_sink(sink: EventCallback) -> Callable[[Any], None]:
    """Wrap the callback of a plan, so that its time counts as saving and remote times are added."""
    if (timer := get_active_timer()) is None:
        return sink

    def handle_message(message: Event | RemoteTimings) -> None:
        if isinstance(message, RemoteTimings):
            timer.add_seconds(message.seconds)
        elif isinstance(message, Note | Progress):
            sink(message)
        else:
            with measure_stage("saving"):
                sink(message)

    return handle_message


@contextmanager
def send_timings(send: Callable[[Any], None], is_enabled: bool) -> Iterator[Callable[[Any], None]]:
    """In a worker or a Ray actor, yield a callback that sends its stage times before each event."""
    if not is_enabled:
        yield send
        return

    def send_with_timings(event: Event) -> None:
        send(RemoteTimings(timer.pop_seconds()))
        send(event)

    with activate_timer() as timer:
        yield send_with_timings
        send(RemoteTimings(timer.pop_seconds()))


def synchronize_stages(device: "torch.device") -> None:
    """Make the active timer, if any, wait for `device` at each stage boundary."""
    if (timer := get_active_timer()) and device.type != "cpu":
        import torch

        timer.synchronize = partial(torch.accelerator.synchronize, device)
