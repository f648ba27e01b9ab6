"""The processes that train one run together. Alone, every operation here is the plain one."""

import logging
import os
import re
import subprocess
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from relgraph.common.errors import InputError
from relgraph.common.system import usable_cores
from relgraph.config.schema import Config
from relgraph.training.runtime import pick_device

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


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    """The number of its GPU on this machine."""
    rendezvous: str


def launched_place(num_gpus: int) -> Place | None:
    """This process's place if torchrun or srun started it as one of several."""
    env = os.environ
    if int(env.get("WORLD_SIZE", 1)) > 1 and "RANK" in env:
        size = int(env["WORLD_SIZE"])
        if num_gpus not in (0, 1, size, int(env.get("LOCAL_WORLD_SIZE", size))):
            raise InputError(f"NUM_GPUS is {num_gpus}, but {size} ranks were started; set it to 1")
        return Place(int(env["RANK"]), size, int(env.get("LOCAL_RANK", 0)), "env://")
    # Slurm's tasks are often separate jobs, so they are joined only on request.
    size = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1 or num_gpus <= 1:
        return None
    if num_gpus != size:
        raise InputError(f"NUM_GPUS is {num_gpus}, but srun started {size} tasks; set it to {size}")
    # With --gpus-per-task, each task sees only its own GPU.
    local_rank = int(env["SLURM_LOCALID"]) if torch.cuda.device_count() > 1 else 0
    return Place(int(env["SLURM_PROCID"]), size, local_rank, _slurm_rendezvous())


def _slurm_rendezvous() -> str:
    """The step's first node, at a port that all its tasks derive alike."""
    env = os.environ
    host = env.get("MASTER_ADDR") or _first_address(env["SLURM_STEP_NODELIST"])
    step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    return f"tcp://{host}:{env.get('MASTER_PORT') or 20_000 + zlib.crc32(step.encode()) % 10_000}"


def _first_address(nodes: str) -> str:
    """Slurm's name for a node need not be one that the network knows."""
    first = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
    node = subprocess.check_output(["scontrol", "show", "node", first], text=True)
    return next(iter(re.findall(r"NodeAddr=(\S+)", node)), first)


def check_local_ranks(config: Config, count: int) -> None:
    """Refuse more ranks on this machine than it has devices for."""
    device = pick_device(config.device)
    if device.type == "cpu":
        if config.device.lower() == "auto" and count > max(2, usable_cores()):
            raise InputError(
                f"NUM_GPUS is {count}, but there is no GPU here, and {usable_cores()} cores; "
                f"set NUM_GPUS 1, or DEVICE cpu for {count} processes all the same"
            )
        return
    present = torch.cuda.device_count() - (device.index or 0) if device.type == "cuda" else 1
    if count > present:
        raise InputError(
            f"{count} GPUs are asked for, but there are {present} here; set NUM_GPUS {present} "
            "(TRAIN.BATCH_SIZE stays the size of the whole batch)"
        )


@contextmanager
def joined(place: Place, config: Config) -> Iterator[tuple[World, torch.device]]:
    """GPUs talk through NCCL; CPUs, and all small messages, through gloo."""
    device = pick_device(config.device)
    if device.type != "cpu":
        check_local_ranks(config, place.local_rank + 1)
    if device.type == "cuda":
        device = torch.device("cuda", (device.index or 0) + place.local_rank)
        torch.cuda.set_device(device)
    has_nccl = device.type == "cuda" and dist.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    if place.rank:
        logging.getLogger("relgraph").setLevel(logging.ERROR)
    dist.init_process_group(backend, place.rendezvous, rank=place.rank, world_size=place.size)
    yield World(place.rank, place.size), device
    # Not after an error: the others may be waiting, and this rank must exit to end them.
    dist.destroy_process_group()
