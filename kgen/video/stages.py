"""Runs the stages of a frame, which are pure functions of tensors, through CUDA graphs.

A stage has fixed shapes, reads no tensor on the host and changes no argument. Every value that
varies between frames is an argument, since a graph would freeze any other.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`. Only CUDA lets the source be freed during a non-blocking copy."""
    return tensor.to(device, non_blocking=device.type == "cuda")


class StageRunner(NamedTuple):
    # `ModelManager.run_captured`, or None to run every stage eagerly.
    run_captured: Callable[..., Any] | None = None

    def __call__[T](self, stage: Callable[..., T], *arguments: Any) -> T:
        """Return `stage(*arguments)`, where `stage` is a module-level function.

        The first argument is a tensor. Numbers and arrays become tensors of its dtype, and all
        tensors are moved to its device.
        """
        reference = arguments[0]
        tensors = [
            upload_tensor(
                argument
                if isinstance(argument, Tensor)
                else torch.tensor(np.asarray(argument), dtype=reference.dtype),
                reference.device,
            )
            for argument in arguments
        ]
        if self.run_captured is None:
            return stage(*tensors)
        result: T = self.run_captured(("a frame stage", stage), stage, *tensors)
        return result


EAGER_RUNNER = StageRunner()
