"""Data-parallel training under `accelerate launch` or `torchrun`. The default is one process."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from torch import Tensor

# The other ranks block at a barrier while rank 0 generates previews.
COLLECTIVE_TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_environment(cls) -> Self:
        """Read the rank without importing torch, so rank 0 can check and lock the outputs first."""
        rank, world_size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
        is_distributed = rank.isdigit() and world_size.isdigit() and "MASTER_ADDR" in os.environ
        return cls(int(rank), int(world_size)) if is_distributed else cls()

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def init_process_group(self, device: str) -> str:
        """Join the process group, blocking for the other ranks, and return this rank's device."""
        if self.world_size == 1:
            return device
        import torch
        from accelerate import PartialState

        on_cpu = device == "cpu" or (device == "auto" and not torch.cuda.is_available())
        state = PartialState(cpu=on_cpu, timeout=COLLECTIVE_TIMEOUT)
        return "cpu" if on_cpu else str(state.device)

    def destroy_process_group(self) -> None:
        if self.world_size > 1:
            from accelerate import PartialState

            PartialState().destroy_process_group()

    def barrier(self) -> None:
        if self.world_size > 1:
            from accelerate import PartialState

            PartialState().wait_for_everyone()

    def broadcast_from_main[T](self, create_value: Callable[[], T]) -> T:
        if self.world_size == 1:
            return create_value()
        from accelerate.utils import broadcast_object_list

        return broadcast_object_list([create_value() if self.is_main_process else None])[0]

    def all_reduce_sum(self, tensors: Sequence["Tensor"]) -> None:
        """Replace each tensor in place with its sum over all ranks, using one all-reduce."""
        if self.world_size > 1:
            import torch
            from accelerate.utils import reduce

            sums = reduce(torch.cat([tensor.flatten() for tensor in tensors]), "sum")
            for tensor, total in zip(
                tensors, sums.split([tensor.numel() for tensor in tensors]), strict=True
            ):
                tensor.copy_(total.view(tensor.shape))
