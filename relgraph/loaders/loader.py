"""From a config to batches on a device."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from relgraph.common.files import MEGABYTE
from relgraph.config.schema import Config
from relgraph.datasets.dataset import (
    Dataset,
    Normalization,
    Split,
    evenly_spaced,
)
from relgraph.datasets.sources import SOURCES
from relgraph.fitting.specs import DataSpec
from relgraph.loaders.augment import Augmentation, Normalize
from relgraph.loaders.batches import EVERYTHING, EvalBatches, TrainBatches
from relgraph.loaders.mixing import Mixing
from relgraph.loaders.pixels import Pixels, Resident, View, pixels_of
from relgraph.loaders.reading import portions

log = logging.getLogger(__name__)

MAX_MEASURED_VALUES = 200_000_000


class Data(NamedTuple):
    train: TrainBatches
    test: EvalBatches
    validation: EvalBatches | None
    normalization: Normalization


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
        used, spare = portions(self.config, dataset.train)
        augmentation = Augmentation.named(spec.augment, spec.image)
        pixels = self._pixels(used, random_crops=augmentation.resized_crop)
        normalization = SOURCES[spec.name].normalization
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
        test = self.eval_batches(dataset.test, normalization)
        return Data(batches, test, validation, normalization)

    def eval_batches(self, split: Split, normalization: Normalization) -> EvalBatches:
        pixels, batch_size = self._pixels(split, random_crops=False), self.config.test.batch_size
        normalize = Normalize(normalization).to(self.device)
        return EvalBatches(pixels, split.labels, batch_size, normalize, self.device, self.shard)

    def _pixels(self, split: Split, *, random_crops: bool) -> Pixels:
        return pixels_of(
            split.images,
            view_of(self.spec),
            random_crops=random_crops,
            cache_bytes=self.config.data.cache_mb * MEGABYTE,
            loader=self.config.data_loader,
            device=self.device,
        )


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
