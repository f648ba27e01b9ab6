"""Where the raw pixels of a batch come from: the device, memory or the disk.

Every way gives the same pixels, so the cache's size and the number of workers change no result.
"""

import itertools
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing.util import Finalize
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relgraph.common.system import exit_with_parent
from relgraph.datasets.images import (
    IMAGENET_ZOOM,
    as_array,
    central_box,
    central_crop,
    random_box,
    random_resized_crop,
    to_pil,
)
from relgraph.models.nodes import ImageShape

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


Rows = Iterable[NDArray[np.int64]]

# Below this side, decoding is mostly Python, and threads would only queue for the interpreter.
MIN_THREADED_SIZE = 64


@dataclass(frozen=True)
class View:
    """How an entry of a split becomes an array of the model's shape."""

    shape: ImageShape
    zoomed: bool
    """Whether evaluation leaves out a margin, as on ImageNet."""

    def of(self, image: Any, crop_seed: int | None = None) -> NDArray[np.uint8]:
        """The central view, or with a seed a random one."""
        image, size = to_pil(image, self.shape.channels), self.shape.height
        if crop_seed is not None:
            return as_array(random_resized_crop(image, size, np.random.default_rng(crop_seed)))
        return as_array(central_crop(image, size, IMAGENET_ZOOM if self.zoomed else 1))

    def box(self, sides: tuple[int, int], crop_seed: int | None) -> tuple[float, ...]:
        """The part of an image that `of` shows."""
        if crop_seed is None:
            return central_box(sides, IMAGENET_ZOOM if self.zoomed else 1)
        return random_box(sides, np.random.default_rng(crop_seed)) or central_box(sides, 1)

    def of_all(self, images: NDArray[Any], crop_seeds: Iterable[int] | None = None) -> NDArray[Any]:
        if crop_seeds is None and self.leaves_unchanged(images):
            return images
        seeds = [None] * len(images) if crop_seeds is None else crop_seeds
        stacked = np.empty((len(images), *self.shape), dtype=np.uint8)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            apply = pool.map if self.shape.height > MIN_THREADED_SIZE else map
            for index, array in enumerate(apply(self.of, images, seeds)):
                stacked[index] = array
        return stacked

    def leaves_unchanged(self, images: NDArray[Any]) -> bool:
        return not self.zoomed and images.shape[1:] == self.shape


class Pixels(Protocol):
    def batches(self, rows: Rows, crop_seeds: Rows | None = None) -> Iterator[Tensor]:
        """For each row of indices, those images on the device."""


class Resident:
    """All images lie on the device, as bytes where the data has bytes."""

    def __init__(self, images: NDArray[Any], device: torch.device) -> None:
        self.on_host = np.require(images, requirements=["C", "W"])
        self.images = torch.from_numpy(self.on_host).to(device)

    def batches(self, rows: Rows, crop_seeds: Rows | None = None) -> Iterator[Tensor]:
        rows = list(rows)
        if rows:
            indices = torch.from_numpy(np.concatenate(rows)).to(self.images.device)
            for chosen in indices.split([len(row) for row in rows]):
                yield self.images.index_select(0, chosen)


@dataclass(frozen=True)
class Streamed:
    """Each batch is cut from files or decoded images when it is due."""

    images: NDArray[Any]
    view: View
    workers: Workers
    device: torch.device
    pin_memory: bool = False

    def batches(self, rows: Rows, crop_seeds: Rows | None = None) -> Iterator[Tensor]:
        for batch in self.workers.map(_cut, jobs_of(self.images, self.view, rows, crop_seeds)):
            is_pinned = self.pin_memory and self.device.type == "cuda"
            yield (batch.pin_memory() if is_pinned else batch).to(
                self.device, non_blocking=is_pinned
            )


def jobs_of(
    images: NDArray[Any], view: View, rows: Rows, crop_seeds: Rows | None
) -> Iterator[tuple[Any, ...]]:
    """All that a worker needs for each batch."""
    seeds = itertools.repeat(None) if crop_seeds is None else crop_seeds
    return ((view, images[row], own) for row, own in zip(rows, seeds, strict=False))


def _cut(view: View, images: NDArray[Any], crop_seeds: Iterable[int] | None) -> Tensor:
    return torch.from_numpy(view.of_all(images, crop_seeds))
