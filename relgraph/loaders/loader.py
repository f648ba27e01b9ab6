"""From a config to batches on a device."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray

from relgraph.common.files import MEGABYTE
from relgraph.common.system import usable_cores
from relgraph.common.text import noted
from relgraph.config.schema import Config
from relgraph.config.tree import data_settings
from relgraph.datasets.dataset import (
    Dataset,
    Normalization,
    Split,
    evenly_spaced,
)
from relgraph.datasets.images import open_image
from relgraph.datasets.sources import SOURCES
from relgraph.fitting.fitted import Fit
from relgraph.fitting.specs import DataSpec, disk_cache
from relgraph.loaders.augment import Augmentation, Mixing, Normalize
from relgraph.loaders.batches import (
    EVERYTHING,
    EvalBatches,
    EvalExamples,
    Standardize,
    TrainBatches,
    TrainExamples,
)
from relgraph.loaders.dali import DaliPixels
from relgraph.loaders.pixels import Pixels, Resident, Streamed, View, Workers
from relgraph.loaders.reading import MAX_MEASURED_VALUES, of_examples, of_images, portions

Training = TrainBatches | TrainExamples
HeldOut = EvalBatches | EvalExamples


class Data(NamedTuple):
    train: Training
    test: HeldOut | None
    """A trial has none."""
    validation: HeldOut | None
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
        used, spare = portions(self.config, spec, dataset)
        augmentation = Augmentation.named(spec.augment, spec.image)
        mixing = Mixing(train.mixup_alpha, train.cutmix_alpha, spec.classes, spec.image[1:])
        with noted() as notes:
            make = self._images if spec.problem.has_labelled_images else self._examples
            batches, normalization = make(used, augmentation)
        if train.mixup_alpha or train.cutmix_alpha:
            batches = replace(batches, mixing=mixing)
        validation = None if spare is None else self.held_out(spare, normalization)
        test = None if spec.trial_share else self.held_out(dataset.test, normalization)
        return Data(batches, test, validation, normalization, (*dataset.notes, *notes))

    def _images(self, used: Split, augmentation: Augmentation) -> tuple[Training, Normalization]:
        pixels = self._pixels(used, random_crops=augmentation.resized_crop)
        found, size = SOURCES[self.spec.name].normalization, self.config.train.batch_size
        if found is None or len(found.mean) != self.spec.image.channels:
            found = of_images(_sample(pixels, used.inputs, view_of(self.spec)))
        how = augmentation, Normalize(found).to(self.device), self.device, self.shard
        return TrainBatches(pixels, used.labels, size, *how), found

    def _examples(self, used: Split, augmentation: Augmentation) -> tuple[Training, Normalization]:
        found = of_examples(used, self.spec.problem)
        how = Standardize(found, self.spec.problem).to(self.device), self.device, self.shard
        return TrainExamples(used, self.config.train.batch_size, *how, augmentation), found

    def held_out(self, split: Split, normalization: Normalization) -> HeldOut:
        if self.spec.problem.has_labelled_images:
            return self.eval_batches(split, normalization)
        how = Standardize(normalization, self.spec.problem).to(self.device), self.device, self.shard
        return EvalExamples(split, self.config.test.batch_size, *how)

    def eval_batches(self, split: Split, normalization: Normalization) -> EvalBatches:
        pixels, batch_size = self._pixels(split, random_crops=False), self.config.test.batch_size
        normalize = Normalize(normalization).to(self.device)
        return EvalBatches(pixels, split.labels, batch_size, normalize, self.device, self.shard)

    def _pixels(self, split: Split, *, random_crops: bool) -> Pixels:
        """The fastest source that stays within the memory allowed."""
        images, view, loader = split.inputs, view_of(self.spec), self.config.data_loader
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


T = TypeVar("T")


class DataCache:
    """Keeps the latest, so that a worker which trains many models loads it once."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[object, Any]] = {}

    def get(self, kind: str, fit: Fit, load: Callable[[], T]) -> T:
        key = fit.data, data_settings(fit.given)
        if kind not in self._latest or self._latest[kind][0] != key:
            self._latest.pop(kind, None)  # Free it before the next is loaded.
            self._latest[kind] = key, load()
        return cast(T, self._latest[kind][1])
