"""The processes that train one run together. Alone, every operation here is the plain one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """Tensors given to it lie on the CPU, so that asking the others never stalls a GPU."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def shard(self) -> slice:
        """This rank's part of anything that is dealt out."""
        return slice(self.rank, None, self.size)

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values := values.clone())
        return values

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor(int(flag)))) if self.size > 1 else flag

    def gather(self, rows: Tensor) -> Tensor:
        """The equally many rows of all ranks."""
        if self.size == 1:
            return rows
        gathered = [torch.empty_like(rows) for _ in range(self.size)]
        dist.all_gather(gathered, rows)
        return torch.cat(gathered)

    def collect(self, own: Tensor) -> Tensor:
        """Joins the rows that were dealt out by `shard`. Any rank but the first may have none."""
        if self.size == 1:
            return own
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, own)
        rows: Tensor = parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:])
        for rank, part in enumerate(filter(len, parts)):
            rows[rank :: self.size] = part
        return rows

    def on_main(self, action: Callable[[], T]) -> T:
        """Only the main rank acts, but every rank gets its result, or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = action()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0)
        if outcome[1] is not None:
            raise outcome[1]
        return cast(T, outcome[0])

    def copy_main_statistics(self, model: nn.Module) -> None:
        """Each rank's norms have followed its own batches, but only one model is saved."""
        for buffer in model.buffers():
            if self.size > 1 and buffer.is_floating_point():
                dist.broadcast(buffer, src=0)


ALONE = World()
