"""A data set as it was read, and the description of where one comes from."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relgraph.common.errors import InputError
from relgraph.common.seeding import keyed_generator
from relgraph.datasets.images import read_bytes

log = logging.getLogger(__name__)

SAMPLED_IMAGES = 2048
AUGMENTATIONS = ("none", "crop", "flip_crop", "imagenet")
VAL_NAMES, TEST_NAMES = ("val", "valid", "validation"), ("test", "testing")
HELD_OUT_NAMES = {"val": VAL_NAMES + TEST_NAMES, "test": TEST_NAMES + VAL_NAMES}


class DataNotFound(InputError):
    """The files of a data set are missing. The message lists what was looked for."""


class Normalization(NamedTuple):
    """Each channel's mean and deviation, in the units of the pixels."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Split:
    images: NDArray[Any]
    """Images × channels × height × width, as bytes or floats; or one path for each image."""
    labels: NDArray[np.int64]

    @property
    def on_disk(self) -> bool:
        return self.images.ndim == 1

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: NDArray[Any]) -> "Split":
        return Split(self.images[chosen], self.labels[chosen])


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    classes: tuple[str, ...]
    origin: str
    """Where it was read from, for the log."""
    digest: str
    """Tells this copy of the data from any other, wherever it lies."""
    is_sampled: bool = False
    """Whether the files are too many for `digest` to cover them all."""
    all_files: str = ""
    """Then, the digest that does."""
    notes: tuple[str, ...] = ()
    """What was noticed while it was read."""
    validation: Split | None = None
    """The data's own, if it was asked for."""
    validation_digest: str = ""

    @cached_property
    def training_sample(self) -> NDArray[np.uint64]:
        """It lets a run know its training images again, after they have moved."""
        return image_hashes(evenly_spaced(self.train.images, SAMPLED_IMAGES))


@dataclass(frozen=True)
class Request:
    """Where to read a data set, and what to evaluate on."""

    root: Path
    test_split: str = "val"
    holdout: float = 0.1
    split_seed: int = 0
    validates: bool = False
    """Then data with two held-out splits is tested on `test`, and validated on `val`."""
    classes: tuple[str, ...] = ()
    """A trained model's. Then only a test set is wanted: the held-out split, or else everything."""


class DataShape(NamedTuple):
    """What a model must know of its data."""

    channels: int
    height: int
    width: int
    classes: int


@dataclass(frozen=True)
class Source:
    """How to read a data set, and what is known of it beforehand."""

    read: Callable[[Request], Dataset]
    shape: DataShape
    """With `inspect`, only what is assumed while the data is absent; 0 is unknown."""
    inspect: Callable[[Request], DataShape] | None = None
    """Finds the shape and classes of a user's own data."""
    augment: str = "none"
    """`auto` is `flip_crop` for small images and `imagenet` for large ones."""
    normalization: Normalization | None = None
    """None stands for the statistics of the training split."""
    torchvision_name: str = ""
    """The class in `torchvision.datasets` that can download it."""


def from_arrays(train: Split, test: Split, classes: tuple[str, ...], origin: object) -> Dataset:
    """A data set identified by its pixels, checked to have one valid label for each image."""
    digest = hashlib.sha256()
    for split in (train, test):
        if len(split.images) != len(split) or not len(split):
            raise InputError(
                f"{origin} has a split of {len(split.images):,} images and {len(split):,} labels"
            )
        if split.labels.min() < 0 or split.labels.max() >= len(classes):
            raise InputError(f"{origin} has labels outside 0 to {len(classes) - 1}")
        digest.update(np.ascontiguousarray(split.images).data)
        digest.update(split.labels.astype("<i8").data)
    return Dataset(train, test, classes, str(origin), digest.hexdigest()[:16])


def image_hashes(images: NDArray[Any]) -> NDArray[np.uint64]:
    """Of each file's or array's bytes."""
    contents = (read_bytes(x) if isinstance(x, str) else x.tobytes() for x in images)
    return np.frombuffer(b"".join(hashlib.sha256(c).digest()[:8] for c in contents), "<u8")


def choose_share(labels: NDArray[np.int64], share: float, seed: int) -> NDArray[np.bool_]:
    """Mark this share of each class at random: at least one image, and never the whole class."""
    chosen = np.zeros(len(labels), dtype=bool)
    order = keyed_generator(seed, "split").permutation(len(labels))
    by_class = order[np.argsort(labels[order], kind="stable")]
    for members in np.split(by_class, np.cumsum(np.bincount(labels))[:-1]):
        chosen[members[: min(max(1, round(share * len(members))), len(members) - 1)]] = True
    return chosen


def split_off(everything: Split, request: Request) -> tuple[Split, Split]:
    """A training and a held-out split, for data that has no held-out split of its own."""
    held_out = choose_share(everything.labels, request.holdout, request.split_seed)
    if not held_out.any():
        raise InputError(f"{request.root} has too few images to hold any out for evaluation")
    log.warning(
        "%s has no held-out split, so %d of its %d images are set aside for evaluation "
        "(DATA.HOLDOUT %g, DATA.SPLIT_SEED %d)",
        *(request.root, held_out.sum(), len(everything), request.holdout, request.split_seed),
    )
    return everything[~held_out], everything[held_out]


def evenly_spaced(items: NDArray[Any], most: int) -> NDArray[Any]:
    """A sample of at most so many items, the same every time."""
    return items[:: max(1, -(-len(items) // most))]
