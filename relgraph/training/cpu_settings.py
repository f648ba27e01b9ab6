"""Settings of the process that make steps on a CPU faster. Each is undone afterwards."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from relgraph.nn.backends.threads import on_every_thread

# From glibc's malloc.h, with the values that its own tuning arrives at.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536}


@contextmanager
def flushed_denormals() -> Iterator[None]:
    """The momentum of a dead unit decays into numbers that many CPUs handle 100 times slower.

    The setting belongs to a thread, and torch changes only the caller's.
    """
    was_on = not torch.tensor(1e-40, device="cpu").mul(1).item()
    on_every_thread(lambda: torch.set_flush_denormal(True))
    try:
        yield
    finally:
        on_every_thread(lambda: torch.set_flush_denormal(was_on))


@contextmanager
def retained_memory() -> Iterator[None]:
    """glibc returns large tensors to the system, and the next step faults every page in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        for option, value in _USUAL.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
