"""From a config to batches on a device."""

import logging
import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from relgraph.config.schema import Config
from relgraph.data.augment import Augmentation, Normalize
from relgraph.data.batches import EvalBatches, TrainBatches
from relgraph.data.download import download
from relgraph.data.pixels import Pixels, Resident, View, pixels_of
from relgraph.datasets.dataset import DataNotFound, Dataset, Normalization, evenly_spaced
from relgraph.datasets.sources import SOURCES
from relgraph.errors import InputError
from relgraph.files import MEGABYTE
from relgraph.runs.specs import DataSpec, check_classes, data_request, missing_data

log = logging.getLogger(__name__)

MAX_MEASURED_VALUES = 200_000_000


class Data(NamedTuple):
    train: TrainBatches
    test: EvalBatches
    normalization: Normalization


def read_dataset(config: Config, spec: DataSpec) -> Dataset:
    """Find the data, or download it, and hold it against the config. No image file is decoded."""
    dataset = _read_or_download(config)
    check_classes(spec.classes, len(dataset.classes), dataset.origin)
    if len(dataset.train) < config.train.batch_size:
        raise InputError(
            f"{dataset.origin} has {len(dataset.train):,} training images, fewer than one batch; "
            f"lower TRAIN.BATCH_SIZE ({config.train.batch_size:,}) to that or less"
        )
    images = dataset.train.images
    if not dataset.train.on_disk and not view_of(spec).leaves_unchanged(images):
        are_pictures = images.dtype == np.uint8 and images.shape[1] in (1, 3, 4)
        if not (are_pictures and spec.image.height == spec.image.width):
            raise InputError(
                f"{dataset.origin} holds {images.dtype} arrays of shape {images.shape[1:]}, and "
                "only grey or colour bytes can be cut to squares; leave TRAIN.IM_SIZE, "
                "DATA.CHANNELS and DATA.AUGMENT unset"
            )
    if dataset.train.on_disk and spec.image.channels not in (1, 3):
        raise InputError(f"DATA.CHANNELS is {spec.image.channels}; image files give 1 or 3")
    return dataset


def _read_or_download(config: Config) -> Dataset:
    source, request = SOURCES[config.train.dataset], data_request(config)
    try:
        return source.read(request)
    except DataNotFound as missing:
        if not (source.torchvision_name and config.data.download):
            raise missing_data(config, missing) from None
        log.warning("found no %s in %s; downloading it", config.train.dataset, request.root)
        if failure := download(source.torchvision_name, request.root):
            raise missing_data(config, missing, f" Downloading it failed: {failure}.") from None
    return source.read(request)


def view_of(spec: DataSpec) -> View:
    return View(spec.image, zoomed=spec.augment == "imagenet")


def load_data(config: Config, spec: DataSpec, dataset: Dataset, device: torch.device) -> Data:
    view, augmentation = view_of(spec), Augmentation.named(spec.augment, spec.image)
    load = partial(
        pixels_of,
        view=view,
        cache_bytes=config.data.cache_mb * MEGABYTE,
        loader=config.data_loader,
        device=device,
    )
    train = load(dataset.train.images, random_crops=augmentation.resized_crop)
    test = load(dataset.test.images, random_crops=False)

    normalization = SOURCES[spec.name].normalization
    if normalization is None or len(normalization.mean) != spec.image.channels:
        normalization = _measure(_sample(train, dataset.train.images, view))
    normalize = Normalize(normalization).to(device)
    return Data(
        TrainBatches(
            train, dataset.train.labels, config.train.batch_size, augmentation, normalize, device
        ),
        EvalBatches(test, dataset.test.labels, config.test.batch_size, normalize, device),
        normalization,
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
    return Normalization(tuple(mean.tolist()), tuple(np.where(std > 0, std, 1).tolist()))
