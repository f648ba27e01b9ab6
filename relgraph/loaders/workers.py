"""Processes that prepare batches, and last from one pass over the data to the next."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import torch

from relgraph.common.children import exit_with_parent

T = TypeVar("T")

AHEAD = 2
"""Batches under way, for each worker."""
GRACE_SECONDS = 30


class Workers:
    """They start at first use, and end with this object.

    Passes may overlap, as those of runs in one process do. A `DataLoader` with persistent workers
    would hand one pass the other's batches.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool: ProcessPoolExecutor | None = None

    def map(self, function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """In order. Tensors come back through shared memory."""
        if not self.count:
            yield from (function(*job) for job in jobs)
            return
        if self._pool is None:
            self._pool = ProcessPoolExecutor(self.count, initializer=_start)
            # A spawned process waits for its children as it ends. Queues close at priority 10.
            Finalize(self, self._pool.shutdown, kwargs={"cancel_futures": True}, exitpriority=20)
        pool = self._pool
        under_way: deque[Future[T]] = deque()
        try:
            for job in jobs:
                under_way.append(pool.submit(function, *job))
                if len(under_way) > AHEAD * self.count:
                    yield under_way.popleft().result()
            while under_way:
                yield under_way.popleft().result()
        except BrokenProcessPool:
            self._pool = None
            raise ChildProcessError(
                "a loader worker died; if memory or /dev/shm ran out, lower DATA_LOADER.NUM_WORKERS"
            ) from None
        finally:
            for future in under_way:
                future.cancel()


def _start() -> None:
    torch.set_num_threads(1)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    # Terminals and schedulers signal every process, but the trainer needs its batch to save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(GRACE_SECONDS))
