"""Reaches the threads on which torch computes."""

import ctypes
from collections.abc import Callable
from functools import cache

import torch

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Parallel = ctypes.CFUNCTYPE(None, _Work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


@cache
def parallel_address() -> int:
    """Of `GOMP_parallel` in torch's own OpenMP runtime, be that GNU's, LLVM's or Intel's; or 0."""
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def on_every_thread(action: Callable[[], object]) -> None:
    """On this thread alone if the others cannot be reached."""

    def work(_: object) -> None:
        action()

    if parallel_address():
        _Parallel(parallel_address())(_Work(work), None, torch.get_num_threads(), 0)
    else:
        action()
