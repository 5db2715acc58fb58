"""The training loop, shared by LoRA training and `mini`'s pretraining.

Each step reseeds the RNGs, so a resumed run has the same batches and noise as an uninterrupted one.
"""

import math
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kgen.core.atomic import convert_write_errors, create_partial_path, rename_atomically
from kgen.errors import InputError, KgenError, is_out_of_memory
from kgen.train.distributed import ProcessGroup

MAX_GRAD_NORM = 1
# The learning rate decays linearly to zero over this final fraction of the steps.
LR_DECAY_FRACTION = 1 / 1.7

# Maps the step index and the progress in [0, 1] to microbatch losses. They are computed lazily, so
# that only one microbatch's activations are in memory at a time.
type LossFn = Callable[[int, float], Iterable[Tensor]]


class DivergenceError(KgenError):
    """The loss or the gradient is not finite. Raised before the optimizer step."""


def seed_everything(seed: str) -> None:
    random.seed(seed)
    torch.manual_seed(random.getrandbits(63))


def save_atomically(
    value: object, path: Path, publish_file: Callable[[Path], None] | None = None
) -> None:
    """Save `value` to `path` with `torch.save`, through a temporary file.

    `publish_file`, if set, renames the temporary file to `path` instead of the default replace.
    """
    with convert_write_errors(path), create_partial_path(path) as partial_path:
        with partial_path.open("wb") as file:
            try:
                torch.save(value, file)
            except RuntimeError as error:  # torch wraps a disk-full OSError
                raise error.__context__ or error from None
            file.flush()
            # This file replaces the only checkpoint, so it must survive a power failure.
            os.fsync(file.fileno())
        if publish_file:
            publish_file(partial_path)
        else:
            rename_atomically(partial_path, path, replace=True)


@dataclass
class TrainingLoop:
    parameters: Sequence[nn.Parameter]
    optimizers: Sequence[torch.optim.Optimizer]
    stateful_objects: Sequence[Any]  # checkpointed through `state_dict`
    checkpoint_path: Path
    total_steps: int
    learning_rate: float
    warmup_steps: int
    seed: int
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    # Loss scaling prevents fp16 gradient underflow. Also list the scaler in `stateful_objects`.
    scaler: torch.amp.GradScaler = field(
        default_factory=lambda: torch.amp.GradScaler("cpu", enabled=False)
    )
    completed_steps: int = 0
    publish_checkpoint: Callable[[Path], None] | None = None

    def save_checkpoint(self) -> None:
        if self.process_group.is_main_process:
            # The tuple's layout and the order of the states are the stored checkpoint format.
            states = [
                stateful.state_dict() for stateful in (*self.stateful_objects, *self.optimizers)
            ]
            save_atomically(
                (self.completed_steps, states), self.checkpoint_path, self.publish_checkpoint
            )

    def _read_checkpoint(self) -> Any:
        try:
            return torch.load(self.checkpoint_path, map_location="cpu", weights_only=True)
        except FileNotFoundError:
            return None
        except Exception as error:  # torch.load raises many exception types
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{self.checkpoint_path} is damaged; delete it to start again"
            ) from None

    def load_checkpoint(self) -> None:
        """Restore the checkpoint, if it exists. Only the main process reads the file."""
        if checkpoint := self.process_group.broadcast_from_main(self._read_checkpoint):
            self.completed_steps, states = checkpoint
            for stateful, state in zip(
                (*self.stateful_objects, *self.optimizers), states, strict=True
            ):
                if state:
                    stateful.load_state_dict(state)

    def _check_finite(self, value: Tensor, label: str) -> float:
        if not math.isfinite(scalar := float(value)):
            raise DivergenceError(f"the {label} is not finite after step {self.completed_steps}")
        return scalar

    def _compute_gradients(self, microbatch_losses: Iterable[Tensor]) -> float:
        """Accumulate, all-reduce and clip the parameters' gradients, and return the total loss."""
        for parameter in self.parameters:
            parameter.grad = None
        total_loss = torch.zeros((), device=self.parameters[0].device)
        for microbatch_loss in microbatch_losses:
            self.scaler.scale(microbatch_loss).backward()
            total_loss += microbatch_loss.detach()
        self.process_group.all_reduce_sum(
            [
                total_loss,
                *(parameter.grad for parameter in self.parameters if parameter.grad is not None),
            ]
        )
        loss = self._check_finite(total_loss, "loss")
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(self.parameters, MAX_GRAD_NORM)
        # GradScaler overflows deliberately while it searches for a scale, and skips those steps.
        if not self.scaler.is_enabled():
            self._check_finite(grad_norm, "gradient")
        return loss

    def run_steps(self, loss_fn: LossFn, max_seconds: float = math.inf) -> Iterator[float]:
        """Train, yielding each loss before its optimizer step.

        At each yield the current parameters have produced a finite loss, so the caller can safely
        call `save_checkpoint` or stop. If the steps would take longer than `max_seconds`, elapsed
        time determines the progress instead.
        """
        start_time = time.monotonic()
        while self.completed_steps < self.total_steps:
            progress = min(
                1,
                max(
                    self.completed_steps / self.total_steps,
                    (time.monotonic() - start_time) / max_seconds,
                ),
            )
            # Resuming depends on this seed string, and so on the checkpoint's file name.
            seed_everything(f"{self.seed} {self.checkpoint_path.stem} {self.completed_steps}")
            yield self._compute_gradients(loss_fn(self.completed_steps, progress))
            lr_multiplier = min(
                (self.completed_steps + 1) / self.warmup_steps,
                1,
                (1 - progress) / LR_DECAY_FRACTION,
            )
            for optimizer in self.optimizers:
                optimizer.param_groups[0]["lr"] = self.learning_rate * lr_multiplier
                self.scaler.step(optimizer)
            self.scaler.update()
            self.completed_steps = self.total_steps if progress == 1 else self.completed_steps + 1

    @torch.no_grad()
    def check_final_loss(self, loss_fn: LossFn) -> None:
        """Raise `DivergenceError` if the parameters after the last step give a non-finite loss."""
        total_loss = torch.stack(list(loss_fn(self.completed_steps, 1))).sum()
        self.process_group.all_reduce_sum([total_loss])
        self._check_finite(total_loss, "loss")
