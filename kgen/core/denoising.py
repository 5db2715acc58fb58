"""The signature that the sampling loop, the model families and the step caches share."""

from collections.abc import Callable

from torch import Tensor

type DenoiseFn = Callable[[Tensor, Tensor], Tensor]  # (model input, timestep) -> prediction
