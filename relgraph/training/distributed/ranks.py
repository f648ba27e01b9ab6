"""Finds a process's place among the ranks of a run, and joins them."""

import logging
import os
import re
import subprocess
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from relgraph.common.errors import InputError
from relgraph.common.processor import usable_cores
from relgraph.config.schema import Config
from relgraph.training.distributed.world import World
from relgraph.training.runtime import pick_device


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
