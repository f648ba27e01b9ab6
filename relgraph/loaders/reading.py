"""Reads a config's data set, and holds it against the config."""

import contextlib
import logging
import socket
import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relgraph.common.errors import InputError
from relgraph.common.problems import REGRESSION, Problem
from relgraph.common.text import noted
from relgraph.config.checks import NO_VALIDATION
from relgraph.config.schema import Config
from relgraph.datasets.dataset import (
    MAX_COMPARED,
    DataNotFound,
    Dataset,
    Normalization,
    Request,
    Split,
    evenly_spaced,
    image_hashes,
    note_overlap,
)
from relgraph.datasets.items import SAMPLED_EXAMPLES, Items
from relgraph.datasets.sources import SOURCES
from relgraph.fitting.specs import (
    DataSpec,
    check_classes,
    data_request,
    disk_cache,
    missing_data,
)

TIMEOUT_SECONDS = 10


def download(torchvision_name: str, root: Path) -> str | None:
    """Put the data set below `root`. Returns the reason if that fails."""
    from torchvision import datasets

    before = {folder for folder in (root, *root.glob("*"), *root.glob("*/*")) if folder.is_dir()}
    # torchvision sets no time limit, and a firewall that drops packets would hang it for minutes.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        getattr(datasets, torchvision_name)(str(root), download=True)
    except (OSError, RuntimeError, EOFError) as error:
        for folder in (*root.glob("*/*"), *root.glob("*"), root):
            if folder not in before:
                with contextlib.suppress(OSError):
                    folder.rmdir()  # Only what the attempt left empty.
        return str(error).strip().splitlines()[-1]
    finally:
        socket.setdefaulttimeout(timeout)
    return None


log = logging.getLogger(__name__)

MAX_DROPPED_SHARE = 0.2
_DOWNLOADING = "downloading it"


def read_dataset(
    config: Config, spec: DataSpec, *, for_training: bool = True, **of_a_run: Any
) -> Dataset:
    """Find the data, or download it, and hold it against the config. No image file is decoded.

    `of_a_run` are a trained model's `classes` and `encoding`; see `Request`.
    """
    with noted() as notes:
        dataset = _read_or_download(
            config, replace(data_request(config, spec.trial_share), **of_a_run)
        )
        _check(config, spec, dataset, for_training=for_training)
    if dataset.is_sampled:
        paths = np.concatenate([dataset.train.inputs, dataset.test.inputs])
        dataset = replace(dataset, full_digest=disk_cache(config).digest(paths))
    return replace(dataset, notes=tuple(note for note in notes if not note.endswith(_DOWNLOADING)))


def _check(config: Config, spec: DataSpec, dataset: Dataset, *, for_training: bool) -> None:
    if SOURCES[spec.name].is_built_in and config.data.root:
        log.warning("DATA.ROOT has no effect on %s; TRAIN.DATASET says what it holds", spec.name)
    if dataset.problem.has_labelled_images != spec.problem.has_labelled_images:
        raise InputError(
            f"{dataset.origin} is of another kind than the model takes; for a torch Dataset, leave "
            "TRAIN.IM_SIZE and DATA.CHANNELS unset"
        )
    if for_training:
        check_classes(spec.classes, len(dataset.classes), dataset.origin)
        _check_enough_images(config, spec, dataset)
    if not dataset.problem.has_labelled_images:
        if for_training and dataset.problem.examples != "tokens":  # Short windows recur by chance.
            known = image_hashes(dataset.train.sample(MAX_COMPARED))
            is_whole = len(known) == len(dataset.train)
            note_overlap(known, dataset.test, dataset.problem, is_whole=is_whole)
        return
    images = dataset.train.inputs
    needs_cutting = spec.augment == "imagenet" or images.shape[1:] != spec.image
    if needs_cutting and not dataset.train.on_disk:
        are_images = images.dtype == np.uint8 and images.shape[1] in (1, 3, 4)
        if not (are_images and spec.image.height == spec.image.width):
            raise InputError(
                f"{dataset.origin} holds {images.dtype} arrays of shape {images.shape[1:]}, and "
                "only grey or colour bytes can be cut to squares; leave TRAIN.IM_SIZE, "
                "DATA.CHANNELS and DATA.AUGMENT unset"
            )
    if config.data_loader.backend == "dali" and for_training:
        _check_dali(dataset)
    if dataset.train.on_disk and spec.image.channels not in (1, 3):
        raise InputError(f"DATA.CHANNELS is {spec.image.channels}; image files give 1 or 3")


def _check_dali(dataset: Dataset) -> None:
    if not dataset.train.on_disk:
        raise InputError(
            f"DATA_LOADER.BACKEND dali decodes class folders, and {dataset.origin} holds arrays"
        )
    require_dali()


def require_dali() -> None:
    if not (find_spec("nvidia") and find_spec("nvidia.dali")):
        raise InputError(
            "DATA_LOADER.BACKEND dali needs NVIDIA's DALI, on Linux: install the dali extra"
        )


def _check_enough_images(config: Config, spec: DataSpec, dataset: Dataset) -> None:
    (used, spare), noun = portions(config, spec, dataset), dataset.problem.batch_noun
    if len(used) < config.train.batch_size:
        raise InputError(
            f"{dataset.origin} gives {len(used):,} training {noun}, fewer than one batch; "
            f"lower TRAIN.BATCH_SIZE ({config.train.batch_size:,}) to that or less"
        )
    if (dropped := len(used) % config.train.batch_size) > MAX_DROPPED_SHARE * len(used):
        log.warning(
            "each epoch leaves out %d of the %d training %s, which fill no whole batch; "
            "a lower TRAIN.BATCH_SIZE uses more",
            *(dropped, len(used), noun),
        )
    if spare is None and config.train.validate:
        raise InputError(NO_VALIDATION)
    if spare is not None and not len(spare):
        raise InputError(f"{dataset.origin} has too few {noun} to spare any for validation")


def _read_or_download(config: Config, request: Request) -> Dataset:
    source = SOURCES[config.train.dataset]
    try:
        return source.read(request)
    except DataNotFound as missing:
        if not (source.torchvision_name and config.data.download):
            raise missing_data(config, missing) from None
        log.warning("found no %s in %s; %s", config.train.dataset, request.root, _DOWNLOADING)
        if failure := download(source.torchvision_name, request.root):
            raise missing_data(config, missing, f" Downloading it failed: {failure}.") from None
    return source.read(request)


def portions(config: Config, spec: DataSpec, dataset: Dataset) -> tuple[Split, Split | None]:
    """The images to train on, and those to validate on."""
    train, validation, seed = dataset.train, dataset.validation, config.data.split_seed
    if config.train.portion < 1:
        train, spare = train.divided(1 - config.train.portion, seed)
        if config.train.validate and validation is None:
            validation = spare
    if spec.trial_share and validation is None:
        return train.divided(spec.trial_share, seed)
    return train, validation


MAX_MEASURED_VALUES = 200_000_000


def of_images(images: NDArray[Any]) -> Normalization:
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


def of_examples(train: Split, problem: Problem) -> Normalization:
    """Tokens, and a user's own inputs, stay as they are."""
    found, targets = Normalization((), ()), train.labels
    if isinstance(train, Items):
        if problem.name == REGRESSION:
            places = evenly_spaced(np.arange(len(train)), SAMPLED_EXAMPLES)
            parts = np.array_split(places, 1 + len(places) // 256)
            targets = np.concatenate([train.examples(part)[1] for part in parts])
    elif problem.has_masks:
        found = of_images(evenly_spaced(train.inputs, MAX_MEASURED_VALUES // train.inputs[0].size))
    elif problem.dtype == "float32":
        means, stds = zip(*map(_of_a_column, train.inputs.T), strict=True)
        found = Normalization(means, stds)
    if problem.name != REGRESSION:
        return found
    mean, std = targets.mean(dtype=np.float64), targets.std(dtype=np.float64)
    return found._replace(target_mean=float(mean), target_std=float(std) or 1.0)


def _of_a_column(values: NDArray[Any]) -> tuple[float, float]:
    """One of zeros and ones stays, or a rare category would become a huge input."""
    if np.isin(values, (0, 1)).all():
        return 0.0, 1.0
    with warnings.catch_warnings(action="ignore"):  # It may be all empty in a part of the rows.
        mean, std = np.nanmean(values, dtype=np.float64), np.nanstd(values, dtype=np.float64)
    return float(np.nan_to_num(mean)), float(np.nan_to_num(std)) or 1.0
