"""A data set as it was read, and the description of where one comes from."""

import hashlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from relgraph.common.errors import InputError
from relgraph.common.problems import IMAGE_CLASSIFICATION, Problem
from relgraph.common.seeding import keyed_generator
from relgraph.datasets.images import entries, read_bytes

log = logging.getLogger(__name__)

T = TypeVar("T")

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
    target_mean: float = 0.0
    target_std: float = 1.0
    """Of a quantity that is predicted."""

    def in_units(self, outputs: Any) -> Any:
        """A model learns a quantity standardised."""
        is_plain = (self.target_mean, self.target_std) == (0, 1)
        return outputs if is_plain else outputs * self.target_std + self.target_mean

    def record(self) -> dict[str, Any]:
        return {n: v for n, v in self._asdict().items() if v != self._field_defaults.get(n)}


@dataclass(frozen=True)
class Split:
    inputs: NDArray[Any]
    """The inputs. Images × channels × height × width, or one path for each image, or rows."""
    labels: NDArray[Any]
    is_drawn: ClassVar[bool] = False
    """Whether training takes `drawn` examples, not each one once an epoch."""

    @property
    def on_disk(self) -> bool:
        return self.inputs.ndim == 1

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: NDArray[Any]) -> "Split":
        return Split(self.inputs[chosen], self.labels[chosen])

    def examples(
        self, indices: NDArray[Any], seeds: NDArray[Any] | None = None
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        return self.inputs[indices], self.labels[indices]

    def drawn(self, seeds: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[Any]]:
        raise NotImplementedError

    def sample(self, most: int) -> NDArray[Any]:
        return evenly_spaced(self.inputs, most)

    @property
    def strata(self) -> NDArray[np.int64]:
        """The classes, where each example has one."""
        has_classes = self.labels.ndim == 1 and self.labels.dtype.kind in "iu"
        return self.labels if has_classes else np.zeros(len(self), np.int64)

    def divided(self, share: float, seed: int) -> tuple["Split", "Split"]:
        """The rest, and this share."""
        spare = choose_share(self.strata, share, seed)
        return self[~spare], self[spare]

    def split_off(self, request: "Request", noun: str = "images") -> tuple["Split", "Split"]:
        """A training and a held-out split, for data that has no held-out split of its own."""
        train, held_out = self.divided(request.holdout, request.split_seed)
        if not len(held_out):
            raise InputError(f"{request.root} has too few {noun} to hold any out for evaluation")
        log.warning(
            "%s has no held-out split, so %d of its %d %s are set aside for evaluation "
            "(DATA.HOLDOUT %g, DATA.SPLIT_SEED %d)",
            *(request.root, len(held_out), len(self), noun, request.holdout, request.split_seed),
        )
        return train, held_out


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
    full_digest: str = ""
    """A digest of everything where `digest` covers only a sample, or of the user's `version`."""
    notes: tuple[str, ...] = ()
    """What was noticed while it was read."""
    validation: Split | None = None
    """The data's own, if it was asked for."""
    validation_digest: str = ""
    problem: Problem = IMAGE_CLASSIFICATION
    encoding: Mapping[str, Any] | None = None
    """How a table's columns became features."""

    @property
    def layout(self) -> dict[str, Any]:
        """The shapes and types of one example, which a digest of its bytes does not cover."""
        shape, dtype = self.problem.shape, self.problem.dtype
        if self.train.on_disk:
            shape, dtype = (), "uint8"
        elif self.problem.examples == "images":
            shape, dtype = self.train.inputs.shape[1:], self.train.inputs.dtype.name
        return {
            "shape": list(shape),
            "dtype": dtype,
            "target_shape": list(self.problem.target_shape),
            "target_dtype": self.problem.target_dtype,
        }

    @cached_property
    def training_sample(self) -> NDArray[np.uint64]:
        """It lets a run know its training images again, after they have moved."""
        return image_hashes(self.train.sample(SAMPLED_IMAGES))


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
    encoding: Mapping[str, Any] | None = None
    """That model's, too."""
    problem: str = "auto"
    target: str = ""
    decimal: str = "auto"
    ignored: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    context: int = 64
    num_classes: int = 0
    size: tuple[int, ...] = ()
    channels: int = 0


class DataShape(NamedTuple):
    """What a model must know of its data."""

    channels: int
    height: int
    width: int
    classes: int
    problem: Problem = IMAGE_CLASSIFICATION

    @classmethod
    def of(cls, dataset: Dataset) -> "DataShape":
        """Of data that has a form. What is no map counts as channels."""
        shape = dataset.problem.shape
        channels, height, width = shape if len(shape) == 3 else (math.prod(shape), 1, 1)
        return cls(channels, height, width, len(dataset.classes), dataset.problem)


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
    problem: str = ""
    """Its own, if its examples are other than images with a class."""
    keys: tuple[str, ...] = ()
    """The config keys that only some data sets heed."""
    is_built_in: bool = False
    """Whether it needs no `DATA.ROOT`."""
    revision: int = 1
    """Raised when the way it splits or reads data changes, so that its runs get a new identity."""


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def from_arrays(train: Split, test: Split, classes: tuple[str, ...], origin: object) -> Dataset:
    """A data set identified by its pixels, checked to have one valid label for each image."""
    for split in (train, test):
        if len(split.inputs) != len(split) or not len(split):
            raise InputError(
                f"{origin} has a split of {len(split.inputs):,} images and {len(split):,} labels"
            )
        if split.labels.min() < 0 or split.labels.max() >= len(classes):
            raise InputError(f"{origin} has labels outside 0 to {len(classes) - 1}")
    return Dataset(train, test, classes, str(origin), _digest(train, test))


def _digest(*splits: Split) -> str:
    digest = hashlib.sha256()
    for split in splits:
        digest.update(np.ascontiguousarray(split.inputs).data)
        is_plain = split.labels is split.strata
        digest.update(np.ascontiguousarray(split.labels, "<i8" if is_plain else None).data)
    return digest.hexdigest()[:16]


def of_splits(
    splits: Sequence[Split], classes: tuple[str, ...], request: Request, origin: object
) -> Dataset:
    """That for training, and any that `held_out_among` found; for a trained model, its test set."""
    train, *held_out = splits
    if request.classes:
        return Dataset(train, train, classes, str(origin), "")
    train, test = (train, held_out[0]) if held_out else train.split_off(request)
    dataset = Dataset(train, test, classes, str(origin), _digest(train, test))
    if val := held_out[1:]:
        return replace(dataset, validation=val[0], validation_digest=_digest(*val, *val))
    return dataset


def held_out_among(found: Callable[[str], T | None], request: Request) -> list[T]:
    """What is found by a split's name: the one to test on, and then any to validate on."""

    def first(names: tuple[str, ...]) -> list[T]:
        return list(islice(filter(None, map(found, names)), 1))

    if request.validates and (test := first(TEST_NAMES)):
        return test + first(VAL_NAMES)
    return first(HELD_OUT_NAMES[request.test_split])


def split_files(request: Request, endings: tuple[str, ...]) -> list[Path]:
    """For `of_splits`: `DATA.ROOT` itself, the only file in it, or those named as splits."""
    if request.root.is_file():
        return [request.root]
    files = [Path(e.path) for e in entries(request.root) if e.name.lower().endswith(endings)]

    def found(name: str) -> Path | None:
        named = [file for file in files if file.name.lower().split(".")[0] == name]
        if named[1:]:
            raise InputError(f"{named[0]} and {named[1].name} are both the {name} split; keep one")
        return next(iter(named), None)

    if not (train := found("train") or (files[0] if len(files) == 1 else None)):
        raise DataNotFound(
            f"one {endings[0]} file, or train{endings[0]} beside val{endings[0]} or "
            f"test{endings[0]} (DATA.ROOT may be the file itself)"
        )
    held_out = [file for file in held_out_among(found, request) if file != train]
    return [*held_out, train][:1] if request.classes else [train, *held_out]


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


def evenly_spaced(items: NDArray[Any], most: int) -> NDArray[Any]:
    """A sample of at most so many items, the same every time."""
    return items[:: max(1, -(-len(items) // most))]


MAX_COMPARED = 200_000


def note_overlap(
    known: NDArray[np.uint64], test: Split, problem: Problem, *, is_whole: bool
) -> None:
    """`known` are hashes of training inputs, and `is_whole` says whether of all."""
    noun, inputs = (
        problem.batch_noun,
        test.inputs if problem == IMAGE_CLASSIFICATION else test.sample(MAX_COMPARED),
    )
    if len(shared := np.flatnonzero(np.isin(image_hashes(inputs), known))):
        log.warning(
            "%s%d of the %d %s are also training %s%s",
            "" if is_whole and len(inputs) == len(test) else "at least ",
            *(len(shared), len(test), noun, noun),
            f", such as {test.inputs[shared[0]]}" if test.on_disk else "",
        )
