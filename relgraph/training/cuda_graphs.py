"""CUDA graphs record a function's kernels once, and then launch them all with one call."""

import gc
import pickle
import random
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from relgraph.common.errors import InputError

WARMUP_CALLS = 3
"""Compiling, cuDNN's choices and the optimiser's state must be there before a capture."""
_Recording = tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]
"""A recording is a graph with the tensors that it reads and the one that it writes."""


class CudaGraphs:
    """The graphs of one run share cuBLAS's workspace, so they are kept and freed together."""

    def __init__(self) -> None:
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}

    def call(self, name: Hashable, function: Callable[..., Tensor], **tensors: Tensor) -> Tensor:
        """Return `function(**tensors)`. One `name` must always mean the same work and state."""
        key = name, *(tensor.shape for tensor in tensors.values())
        if key not in self._recordings:
            self._calls[key] += 1
            if self._calls[key] < WARMUP_CALLS:
                return function(**tensors)
            if self._calls[key] == WARMUP_CALLS:
                with _refusing_host_work():
                    return function(**tensors)
            self._recordings[key] = _record(function, tensors)
        graph, inputs, output = self._recordings[key]
        torch._foreach_copy_(inputs, list(tensors.values()))
        graph.replay()
        return output.clone()

    def clear(self) -> None:
        self._calls.clear()
        self._recordings.clear()


class Scalar:
    """A number that changes between steps is kept on the device, or a graph would freeze it."""

    def __init__(self, device: torch.device | None) -> None:
        self.value: Tensor | float = 0.0 if device is None else torch.zeros((), device=device)
        self._number = 0.0

    def set(self, number: float) -> None:
        if number != self._number:
            self.value = self.value.fill_(number) if isinstance(self.value, Tensor) else number
            self._number = number


def _record(function: Callable[..., Tensor], tensors: dict[str, Tensor]) -> _Recording:
    inputs = {name: tensor.clone() for name, tensor in tensors.items()}
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    # Graphs that were captured on one stream share its workspace, and must not overlap.
    own = None if stream == torch.cuda.default_stream() else stream
    was_enabled = gc.isenabled()
    gc.disable()  # Freeing another graph would spoil the capture.
    try:
        with torch.cuda.graph(graph, stream=own, capture_error_mode="thread_local"):
            output = function(**inputs)
    finally:
        if was_enabled:
            gc.enable()
    return graph, list(inputs.values()), output


@contextmanager
def _refusing_host_work() -> Iterator[None]:
    """Refuse a sync, which would fail the capture, and a draw on the CPU, which it would freeze."""
    remedy = "so a CUDA graph cannot replay it; set TRAIN.CUDA_GRAPHS false"
    before, mode = _host_generators(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" in str(error):
            raise InputError(f"the model waits for the GPU, as `.item()` does, {remedy}") from error
        raise
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    if _host_generators() != before:
        raise InputError(f"the model draws random numbers on the CPU, {remedy}")


def _host_generators() -> bytes:
    numpy_state = np.random.get_state()  # noqa: NPY002 (a user's model may draw from it)
    return pickle.dumps((random.getstate(), numpy_state, torch.get_rng_state().tolist()))
