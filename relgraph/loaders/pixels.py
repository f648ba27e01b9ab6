"""Where the raw pixels of a batch come from: the device, memory or the disk.

Every way gives the same pixels, so the cache's size and the number of workers change no result.
"""

import math
import signal
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from relgraph.common.errors import InputError
from relgraph.common.processor import usable_cores
from relgraph.config.schema import LoaderConfig
from relgraph.datasets.crops import IMAGENET_ZOOM, central_crop, random_resized_crop
from relgraph.datasets.dataset import evenly_spaced
from relgraph.datasets.images import as_array, to_pil
from relgraph.models.nodes import ImageShape

Rows = Iterable[NDArray[np.int64]]

# Below this side, decoding is mostly Python, and threads would only queue for the interpreter.
MIN_THREADED_SIZE = 64
WORKER_GRACE_SECONDS = 30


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


class Streamed(Dataset[Tensor | InputError]):
    """Each batch is cut from files or cached images when it is due."""

    def __init__(
        self, images: NDArray[Any], view: View, loader: LoaderConfig, device: torch.device
    ) -> None:
        self.images, self.view, self.loader, self.device = images, view, loader, device

    def __getitem__(self, job: tuple[NDArray[np.int64], Any]) -> Tensor | InputError:
        indices, crop_seeds = job
        try:
            return torch.from_numpy(self.view.of_all(self.images[indices], crop_seeds))
        except InputError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.

    def batches(self, rows: Rows, crop_seeds: Rows | None = None) -> Iterator[Tensor]:
        rows = list(rows)
        jobs = list(
            zip(rows, [None] * len(rows) if crop_seeds is None else crop_seeds, strict=True)
        )
        on_disk = isinstance(self.images[0], str)
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=jobs,
            num_workers=min(self.loader.num_workers, len(jobs), usable_cores()) if on_disk else 0,
            pin_memory=self.loader.pin_memory and self.device.type == "cuda",
            worker_init_fn=_outlive_stop_signals,
            generator=torch.Generator(),  # Otherwise starting it draws from the global one.
        )
        for batch in loader:
            if isinstance(batch, InputError):
                raise batch
            yield batch.to(self.device, non_blocking=loader.pin_memory)


def _outlive_stop_signals(worker: int) -> None:
    """Terminals and schedulers signal every process, but the trainer needs its batch to save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(WORKER_GRACE_SECONDS))


def pixels_of(
    images: NDArray[Any],
    view: View,
    *,
    random_crops: bool,
    cache_bytes: int,
    loader: LoaderConfig,
    device: torch.device,
) -> Pixels:
    """The fastest source that stays within the cache."""
    if not random_crops:
        if len(images) * math.prod(view.shape) * _pixel_bytes(images) <= cache_bytes:
            return Resident(view.of_all(images), device)
    elif images.ndim == 1 and _decoded_bytes(images, view) <= cache_bytes:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            decoded = pool.map(lambda path: to_pil(path, view.shape.channels), images)
            images = np.fromiter(decoded, dtype=object, count=len(images))
    return Streamed(images, view, loader, device)


def _pixel_bytes(images: NDArray[Any]) -> int:
    return 1 if images.ndim == 1 else images.itemsize


def _decoded_bytes(paths: NDArray[Any], view: View) -> float:
    """An estimate from a sample. Pillow keeps four bytes for a colour pixel."""
    sizes = [to_pil(path, view.shape.channels).size for path in evenly_spaced(paths, 32)]
    return 4 * len(paths) * float(np.prod(sizes, axis=1).mean())
