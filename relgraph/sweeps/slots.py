"""Deals this machine's cores and GPUs out to a sweep's workers."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from relgraph.common.errors import InputError
from relgraph.common.system import usable_cores
from relgraph.config.schema import Config
from relgraph.config.tree import LaunchConfig

MAX_GPU_THREADS = 8


class Allocation(NamedTuple):
    """What one worker may use."""

    threads: int
    """For each of its ranks."""
    gpus: str | None
    """Its `CUDA_VISIBLE_DEVICES`."""
    streams: int = 1


def local_slots(launch: LaunchConfig, configs: Sequence[Config]) -> list[Allocation]:
    """The threads never depend on how much is left to do, as they decide a result's last bits."""
    if len(devices := sorted({config.device.lower() for config in configs})) > 1:
        raise InputError(f"the configs use {' and '.join(devices)}; set one DEVICE for all")
    widest = max(configs, key=lambda config: config.num_gpus)
    ranks, gpus = max(1, widest.num_gpus), _gpus(widest)
    if launch.streams > 1 and (ranks > 1 or gpus == [""]):
        raise InputError("LAUNCH.STREAMS needs NUM_GPUS 1, and CUDA or a CPU; set it to 1")
    if gpus is None:
        threads = launch.threads or 1
        return [Allocation(threads, None, launch.streams)] * (
            launch.workers or max(1, usable_cores() // (threads * ranks))
        )
    groups = [",".join(gpus[at : at + ranks]) for at in range(0, len(gpus) - ranks + 1, ranks)]
    shares = (groups * launch.runs_per_gpu)[: launch.workers or None]
    threads = launch.threads or max(
        1, min(MAX_GPU_THREADS, usable_cores() // (len(shares) * ranks))
    )
    return [Allocation(threads, share or None, launch.streams) for share in shares]


def _gpus(config: Config) -> list[str] | None:
    """The ids to deal out, of which Apple's GPU has none; None for the CPU."""
    if config.device.lower() == "cpu":
        return None
    import torch

    from relgraph.training.ranks import check_local_ranks
    from relgraph.training.runtime import pick_device

    check_local_ranks(config, config.num_gpus)
    device = pick_device(config.device)
    if device.type == "cpu":
        return None
    if device.type == "mps":
        return [""]
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES", "")
    ids = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    return ids if device.index is None else ids[device.index :][: max(1, config.num_gpus)]
