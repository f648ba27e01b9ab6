"""From a config to batches on a device."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from relgraph.common.files import MEGABYTE
from relgraph.common.notes import noted
from relgraph.common.processor import usable_cores
from relgraph.config.schema import Config
from relgraph.datasets.dataset import (
    Dataset,
    Normalization,
    Split,
    evenly_spaced,
)
from relgraph.datasets.images import open_image
from relgraph.datasets.sources import SOURCES
from relgraph.fitting.specs import DataSpec, disk_cache
from relgraph.loaders.augment import Augmentation, Normalize
from relgraph.loaders.batches import EVERYTHING, EvalBatches, TrainBatches
from relgraph.loaders.dali import DaliPixels
from relgraph.loaders.mixing import Mixing
from relgraph.loaders.pixels import Pixels, Resident, Streamed, View
from relgraph.loaders.reading import portions
from relgraph.loaders.workers import Workers

log = logging.getLogger(__name__)

MAX_MEASURED_VALUES = 200_000_000


class Data(NamedTuple):
    train: TrainBatches
    test: EvalBatches | None
    """A trial has none."""
    validation: EvalBatches | None
    normalization: Normalization
    notes: tuple[str, ...] = ()
    """All that was noticed about the data."""


def view_of(spec: DataSpec) -> View:
    return View(spec.image, zoomed=spec.augment == "imagenet")


@dataclass(frozen=True)
class Loader:
    """Puts splits on a device. `shard` picks this rank's images."""

    config: Config
    spec: DataSpec
    device: torch.device
    shard: slice = field(default_factory=lambda: EVERYTHING)

    def data(self, dataset: Dataset) -> Data:
        train, spec = self.config.train, self.spec
        used, spare = portions(self.config, dataset)
        augmentation = Augmentation.named(spec.augment, spec.image)
        pixels = self._pixels(used, random_crops=augmentation.resized_crop)
        normalization = SOURCES[spec.name].normalization
        with noted() as notes:
            if normalization is None or len(normalization.mean) != spec.image.channels:
                normalization = _measure(_sample(pixels, used.images, view_of(spec)))
        mixing = Mixing(train.mixup_alpha, train.cutmix_alpha, spec.classes, spec.image[1:])
        batches = TrainBatches(
            pixels,
            used.labels,
            train.batch_size,
            augmentation,
            Normalize(normalization).to(self.device),
            self.device,
            self.shard,
            mixing if train.mixup_alpha or train.cutmix_alpha else None,
        )
        validation = None if spare is None else self.eval_batches(spare, normalization)
        test = None if self.config.tuned.holdout else self.eval_batches(dataset.test, normalization)
        return Data(batches, test, validation, normalization, (*dataset.notes, *notes))

    def eval_batches(self, split: Split, normalization: Normalization) -> EvalBatches:
        pixels, batch_size = self._pixels(split, random_crops=False), self.config.test.batch_size
        normalize = Normalize(normalization).to(self.device)
        return EvalBatches(pixels, split.labels, batch_size, normalize, self.device, self.shard)

    def _pixels(self, split: Split, *, random_crops: bool) -> Pixels:
        """The fastest source that stays within the memory allowed."""
        images, view, loader = split.images, view_of(self.spec), self.config.data_loader
        if split.on_disk and loader.backend == "dali":
            return DaliPixels(images, view, self._workers, self.device)
        room, cache = self.config.data.cache_mb * MEGABYTE, disk_cache(self.config)
        value_bytes = 1 if split.on_disk else images.itemsize
        if not random_crops and len(split) * math.prod(view.shape) * value_bytes <= room:
            cut = partial(view.of_all, images)
            stacked = cache.images(images, view, cut) if split.on_disk else cut()
            return Resident(np.asarray(stacked), self.device)
        channels, workers = view.shape.channels, self._workers if split.on_disk else Workers(0)
        if random_crops and split.on_disk and _decoded_bytes(images, channels) <= room:
            whole = cache.images(images, channels, partial(_decode_whole, images, channels))
            images = np.fromiter((x.transpose(2, 0, 1) for x in whole), object, len(split))
            workers = Workers(0)
        return Streamed(images, view, workers, self.device, loader.pin_memory)

    @cached_property
    def _workers(self) -> Workers:
        return Workers(min(self.config.data_loader.num_workers, usable_cores()))


def _decode_whole(paths: NDArray[Any], channels: int) -> list[NDArray[np.uint8]]:
    """With the channels last, as Pillow takes them back."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        arrays = pool.map(lambda path: np.asarray(open_image(path, channels)), paths)
        return [np.atleast_3d(array) for array in arrays]


def _decoded_bytes(paths: NDArray[Any], channels: int) -> float:
    """An estimate from a sample."""
    sample = _decode_whole(evenly_spaced(paths, 32), channels)
    return len(paths) * float(np.mean([image.size for image in sample]))


def _sample(pixels: Pixels, images: NDArray[Any], view: View) -> NDArray[Any]:
    """All training images if they are few; otherwise an evenly spaced part."""
    most = max(1, MAX_MEASURED_VALUES // math.prod(view.shape))
    if isinstance(pixels, Resident):
        return evenly_spaced(pixels.on_host, most)
    return view.of_all(evenly_spaced(images, most))


def _measure(images: NDArray[Any]) -> Normalization:
    """Taken in pieces, so that no float copy of all images is made."""
    pieces = np.array_split(images, 1 + images.size // 2**22)
    count, axes = images.size // images.shape[1], (0, 2, 3)
    mean = np.sum([piece.sum(axes, dtype=np.float64) for piece in pieces], axis=0) / count
    squares = [np.square(piece - mean[:, None, None]).sum(axes) for piece in pieces]
    std = np.sqrt(np.sum(squares, axis=0) / count)
    if (images.dtype == np.uint8 and images.max() > 1 > std.max()) or not std.any():
        log.warning(
            "the training images are almost blank; 16-bit files are scaled from their full "
            "range, and transparent pixels become white"
        )
    return Normalization(tuple(mean.tolist()), tuple(np.where(std > 0, std, 1).tolist()))
