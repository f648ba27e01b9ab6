"""Data sets given as named arrays, in an `.npz` file or by a registered function."""

import logging
import re
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relgraph.common.errors import InputError, located
from relgraph.datasets.dataset import (
    HELD_OUT_NAMES,
    TEST_NAMES,
    DataNotFound,
    Dataset,
    DataShape,
    Request,
    Split,
    held_out_among,
    of_splits,
)

log = logging.getLogger(__name__)

MAX_GIGABYTES = 16
MAX_CLASSES = 100_000
FEW_CLASSES, MAX_LONE_SHARE = 20, 0.1
_EXPECTED = (
    "expected arrays named x_train, y_train, x_test and y_test (or train_images, train_labels and "
    "so on), or just x and y"
)
_ROLES = {
    **dict.fromkeys(["x", "image", "images", "data", "inputs"], "images"),
    **dict.fromkeys(["y", "label", "labels", "target", "targets"], "labels"),
}
_Pair = tuple[NDArray[Any], NDArray[Any]]


def read_npz(request: Request) -> Mapping[str, ArrayLike]:
    files = sorted(request.root.glob("[!.]*.npz")) if request.root.is_dir() else [request.root]
    if len(files) != 1 or not files[0].is_file():
        raise DataNotFound("exactly one .npz file (DATA.ROOT may be the file itself)")
    try:
        with zipfile.ZipFile(files[0]) as archive:
            gigabytes = sum(member.file_size for member in archive.infolist()) / 2**30
        if gigabytes > MAX_GIGABYTES:
            raise ValueError(f"it unpacks to {gigabytes:.0f} GB; the limit is {MAX_GIGABYTES} GB")
        with np.load(files[0], allow_pickle=False) as arrays:
            return {name: _member(arrays, name) for name in arrays}
    except (OSError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {files[0]} as arrays of numbers: {error}") from None


def _member(arrays: Mapping[str, NDArray[Any]], name: str) -> ArrayLike:
    if not _meaning(name) and name != "classes":
        return ()  # Only its name is needed, to say that it is not used.
    try:
        return arrays[name]
    except ValueError:
        raise ValueError(f"{name} holds Python objects; save it as numbers or str") from None


def array_shape(arrays: Mapping[str, ArrayLike], request: Request) -> DataShape:
    with located(request.root):
        train, _, classes = _splits(arrays, request)
    channels, height, width = train.inputs.shape[1:]
    return DataShape(channels, height, width, len(classes))


def array_dataset(arrays: Mapping[str, ArrayLike], request: Request) -> Dataset:
    with located(request.root):
        if request.classes:
            whole = _test_set(arrays, request)
            return Dataset(whole, whole, request.classes, str(request.root), "")
        train, held_out, classes = _splits(arrays, request)
    known = {"train", *HELD_OUT_NAMES["val"]}
    unused = [n for n in arrays if n != "classes" and (_meaning(n) or ("",))[0] not in known]
    if unused:
        log.warning("%s: the arrays %s are not used", request.root, ", ".join(unused))
    return of_splits([train, *held_out], classes, request, request.root)


def as_examples(arrays: Mapping[str, ArrayLike]) -> dict[str, Any]:
    """For a problem other than that of images with a class: each split's inputs and targets."""
    named = _named(arrays)
    splits: dict[str, Any] = {"classes": arrays["classes"]} if "classes" in arrays else {}
    for split in {split for split, _ in named}:
        inputs, targets = (np.atleast_1d(named.get((split, r), ())) for r in ("images", "labels"))
        if len(inputs) != len(targets):
            raise InputError(
                f"the {split} split has {len(inputs)} inputs and {len(targets)} targets"
            )
        inputs = _channels_first(inputs).astype(inputs.dtype) if inputs.ndim == 4 else inputs
        splits[split] = Split(inputs, targets)
    return splits


def _meaning(name: str) -> tuple[str, str] | None:
    """The split and role that a name such as `x_train` or `val_images` stands for."""
    words = re.split(r"[_\-. ]|(?<=^[xy])(?=train|test|val)", name.lower())
    roles = [_ROLES[word] for word in words if word in _ROLES]
    splits = [word for word in words if word not in _ROLES] or ["train"]
    return (splits[0], roles[0]) if len(roles) == len(splits) == 1 else None


def _named(arrays: Mapping[str, ArrayLike]) -> dict[tuple[str, str], NDArray[Any]]:
    meanings = {name: meaning for name in arrays if (meaning := _meaning(name))}
    if twice := [name for name, own in meanings.items() if [*meanings.values()].count(own) > 1]:
        raise InputError(f"{' and '.join(twice)} stand for the same thing; keep one")
    return {meaning: np.asarray(arrays[name]) for name, meaning in meanings.items()}


def _pairs(arrays: Mapping[str, ArrayLike], request: Request) -> tuple[_Pair | None, list[_Pair]]:
    """That for training; and that for testing, followed by any for validation."""
    named = _named(arrays)

    def found(name: str) -> _Pair | None:
        is_unlabelled = name in TEST_NAMES and (name, "labels") not in named
        return None if request.validates and is_unlabelled else _pair(named, name)

    return _pair(named, "train"), held_out_among(found, request)


def _test_set(arrays: Mapping[str, ArrayLike], request: Request) -> Split:
    train, held_out = _pairs(arrays, request)
    if not (pair := next(iter(held_out), train)):
        raise InputError(_EXPECTED)
    values, names = _classes(pair[1], arrays.get("classes"))
    numbers = {name: number for number, name in enumerate(request.classes)}
    places = np.searchsorted(values, pair[1])
    if unknown := [names[place] for place in np.unique(places) if names[place] not in numbers]:
        raise InputError(
            f"the run has no class {unknown[0]}, but {request.classes[0]} and so on; an array "
            "`classes` names the labels"
        )
    return Split(_channels_first(pair[0]), np.array([numbers.get(n, -1) for n in names])[places])


def _splits(
    arrays: Mapping[str, ArrayLike], request: Request
) -> tuple[Split, list[Split], tuple[str, ...]]:
    train, held_out = _pairs(arrays, request)
    if train is None:
        raise InputError(_EXPECTED)
    _check_labels(train[1], are_named="classes" in arrays)
    values, names = _classes(train[1], arrays.get("classes"))
    for test in held_out:
        if (test[0].shape[1:], test[0].dtype) != (train[0].shape[1:], train[0].dtype):
            shapes = (f"{images.dtype} of shape {images.shape[1:]}" for images, _ in (train, test))
            raise InputError("training images are {}, but held-out ones {}".format(*shapes))
        if len(unknown := np.setdiff1d(test[1], values)):
            raise InputError(f"the held-out label {unknown[0]} never occurs in training")

    def split(pair: _Pair) -> Split:
        return Split(_channels_first(pair[0]), np.searchsorted(values, pair[1]).astype(np.int64))

    return split(train), list(map(split, held_out)), names


def _pair(named: Mapping[Any, NDArray[Any]], split: str) -> _Pair | None:
    images, labels = named.get((split, "images")), named.get((split, "labels"))
    if images is None and labels is None:
        return None
    if images is None or labels is None:
        raise InputError(f"the {split} split lacks its {'images' if images is None else 'labels'}")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim != 1 or images.shape[:1] != labels.shape or not len(labels):
        raise InputError(
            f"the {split} split has images of shape {images.shape} and labels of shape "
            f"{labels.shape}; it needs one label for each image"
        )
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels).all() and np.array_equal(labels, np.round(labels))):
            raise InputError(f"the {split} labels are not whole numbers, so they name no classes")
        labels = labels.astype(np.int64)
    return images, labels.astype(str) if labels.dtype.kind == "S" else labels


def _check_labels(labels: NDArray[Any], *, are_named: bool) -> None:
    counts = np.unique(labels, return_counts=True)[1]
    if not 2 <= len(counts) <= MAX_CLASSES:
        raise InputError(f"there must be from 2 to {MAX_CLASSES:,} classes, not {len(counts):,}")
    is_sparse = len(counts) > FEW_CLASSES and np.mean(counts == 1) > MAX_LONE_SHARE
    if is_sparse and labels.dtype.kind != "U" and not are_named:
        raise InputError(
            f"the target has {len(counts):,} values in {len(labels):,} rows, {sum(counts == 1):,} "
            "of them once, so it looks like a quantity; if they are classes, name them in an "
            "array `classes`"
        )


def _classes(labels: NDArray[Any], names: ArrayLike | None) -> tuple[NDArray[Any], tuple[str, ...]]:
    """The sorted label values and their names."""
    values = np.unique(labels)
    if names is None or values.dtype.kind == "U":
        return values, tuple(map(str, values))
    listed = tuple(np.ravel(names).astype(str).tolist())
    if values[0] < 0 or values[-1] >= len(listed):
        raise InputError(f"`classes` names labels 0 to {len(listed) - 1}, but others occur")
    return np.arange(len(listed)), listed


def _channels_first(images: NDArray[Any]) -> NDArray[Any]:
    if images.dtype.kind not in "biuf" or not np.isfinite(images).all():
        raise InputError("the images must hold finite numbers only")
    is_bytes = images.dtype.kind != "f" and images.min() >= 0 and images.max() <= 255
    images = images.astype(np.uint8 if is_bytes else np.float32, copy=False)
    match images.shape[1:]:
        case (_,):
            return images[:, :, None, None]
        case (_, _):
            return images[:, None]
        case (first, middle, last) if first != last or first == middle == 1:
            # The two equal axes are height and width; failing that, the channels are the fewest.
            channels_last = first == middle or (middle != last and last < first)
            return np.ascontiguousarray(images.transpose(0, 3, 1, 2) if channels_last else images)
    raise InputError(
        f"cannot tell the channels in images of shape {images.shape}; give them as "
        "N × H × W, N × H × W × C or N × C × H × W, with C unlike H and W"
    )
