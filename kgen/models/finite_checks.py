"""Reject NaN and infinite model outputs, without making the host wait for the GPU."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from kgen.errors import KgenError


def _create_error(source: str) -> KgenError:
    return KgenError(
        f"the {source} gave values that are not finite, so nothing was saved; try "
        "--precision fp32 or a lower --guidance, and check the model's files"
    )


class _PendingCheck(NamedTuple):
    source: str
    is_finite: Tensor  # On the host, and valid once `event` has completed.
    event: torch.cuda.Event


class DeferredChecks:
    """A stream runs in order, so a result reaches the host only after the checks before it."""

    def __init__(self) -> None:
        self._pending: deque[_PendingCheck] = deque()

    def add_check(self, values: Tensor, source: str) -> None:
        is_finite = values.isfinite().all().to("cpu", non_blocking=True)
        event = torch.cuda.current_stream(values.device).record_event()
        self._pending.append(_PendingCheck(source, is_finite, event))

    def raise_if_failed(self) -> None:
        """Examine the checks that have completed. Call this before any result is saved."""
        while self._pending and self._pending[0].event.query():
            if not self._pending[0].is_finite:
                raise _create_error(self._pending[0].source)
            self._pending.popleft()


_deferred_checks: ContextVar[DeferredChecks | None] = ContextVar("deferred_checks", default=None)


@contextmanager
def defer_finite_checks() -> Iterator[DeferredChecks]:
    token = _deferred_checks.set(checks := DeferredChecks())
    try:
        yield checks
    finally:
        _deferred_checks.reset(token)


def check_finite(values: Tensor, source: str) -> Tensor:
    """Return `values`, or raise if any is NaN or infinite. `source` names the component."""
    if values.is_cuda and (checks := _deferred_checks.get()):
        checks.add_check(values, source)
        # Until the error is raised, a NaN must not reach an index, which would crash the device.
        return values.nan_to_num(0, 0, 0)
    # The extremes propagate NaN, and are found ten times as fast as `isfinite` runs on a CPU.
    if values.numel() and not torch.stack(values.detach().aminmax()).isfinite().all():
        raise _create_error(source)
    return values
