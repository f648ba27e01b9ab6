"""Where the raw pixels of a batch come from: the device, memory or the disk.

Every way gives the same pixels, so the cache's size and the number of workers change no result.
"""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relgraph.datasets.crops import (
    IMAGENET_ZOOM,
    central_box,
    central_crop,
    random_box,
    random_resized_crop,
)
from relgraph.datasets.images import as_array, to_pil
from relgraph.loaders.workers import Workers
from relgraph.models.nodes import ImageShape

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
