"""Lets several runs take turns in one process, without noticing each other."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from relgraph.training.runtime import default_generator

T = TypeVar("T")

Turns = Generator[None, None, T]
"""Work that yields wherever it would next wait for its device."""


def run_to_end(turns: Turns[T]) -> T:
    while True:
        try:
            next(turns)
        except StopIteration as end:
            result: T = end.value
            return result


class Stream:
    """A random state, and on CUDA a stream, for one run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._shared, self._own = default_generator(device), torch.Generator(device)

    @contextmanager
    def current(self) -> Iterator[None]:
        if self._cuda is None:
            self._shared.set_state(self._own.get_state())
            yield
            self._own.set_state(self._shared.get_state())
            return
        # Graphs read their seed from memory that belongs to the state object, so swap that.
        outer = self._shared.graphsafe_get_state()
        self._shared.graphsafe_set_state(self._own)
        try:
            with torch.cuda.stream(self._cuda):
                yield
        finally:
            self._shared.graphsafe_set_state(outer)
