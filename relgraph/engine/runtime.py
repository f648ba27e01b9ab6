"""The device that a run uses, and a record of it."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from relgraph.errors import InputError
from relgraph.version import __version__


def pick_device(name: str) -> torch.device:
    """`auto` takes CUDA, then MPS, then the CPU. A device that is named must exist."""
    counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name.lower() == "auto":
        return torch.device(next(kind for kind, count in counts.items() if count))
    device = torch.device(name.lower())
    if (device.index or 0) >= counts[device.type]:
        raise InputError(
            f"DEVICE is {name}, but torch finds {counts[device.type]} {device.type} device(s) "
            "here; set DEVICE auto"
        )
    return device


def seed_torch(seed: int, device: torch.device) -> None:
    """Modules such as dropout draw from torch's own generator, so each step keys that anew."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.default_generators[index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


@contextmanager
def borrowed_torch(device: torch.device, cudnn_benchmark: bool) -> Iterator[None]:
    """Give torch's generators and settings back to the caller as they were."""
    is_gpu = device.type in ("cuda", "mps")
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, cudnn_benchmark
    try:
        with torch.random.fork_rng([device] * is_gpu, device_type=device.type if is_gpu else "cpu"):
            yield
    finally:
        torch.backends.cudnn.benchmark = before


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info = Path("/proc/cpuinfo")
    for line in cpu_info.read_text().splitlines() if cpu_info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def hardware(device: torch.device) -> dict[str, Any]:
    return {
        "device": device.type,
        "device_name": device_name(device),
        "threads": torch.get_num_threads(),
        "platform": platform.platform(),
    }


def versions() -> dict[str, str]:
    return {
        "relgraph": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }
