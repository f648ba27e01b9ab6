"""Reads named arrays, from an `.npz` file or from a function that the user registered."""

import logging
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relgraph.common.errors import InputError, located
from relgraph.common.problems import NEXT_TOKEN, REGRESSION, SEGMENTATION
from relgraph.datasets.dataset import (
    HELD_OUT_NAMES,
    TEST_NAMES,
    DataNotFound,
    Dataset,
    Pair,
    Request,
    Source,
    Split,
    find_splits,
    of_splits,
    short_digest,
)
from relgraph.datasets.items import item_dataset

log = logging.getLogger(__name__)

MAX_GIGABYTES = 16
MAX_CLASSES = 100_000
FEW_CLASSES, MAX_LONE_SHARE = 20, 0.1
_ROLES = {
    **dict.fromkeys(["x", "image", "images", "data", "inputs"], "images"),
    **dict.fromkeys(["y", "label", "labels", "target", "targets"], "labels"),
}


def array_source(
    read: Callable[[Request], Any], problem: str = "auto", version: str | None = None
) -> Source:
    """Return the source of what `read` gives, which is named arrays or torch `Dataset`s.

    Arrays are taken for images with a class each, unless a problem of another kind is named.
    """

    def read_dataset(request: Request) -> Dataset:
        given = read(request)
        if not isinstance(given, Mapping):
            given = {"train": given}
        are_images = problem == "auto" and request.problem not in (
            REGRESSION,
            NEXT_TOKEN,
            SEGMENTATION,
        )
        if request.problem == "auto":
            request = replace(request, problem=problem)
        if "train" not in given and are_images:
            dataset = _image_dataset(given, request)
        else:
            splits = given if "train" in given else _as_splits(given)
            dataset = item_dataset(splits, request, (read, request.root), sample_only=bool(version))
        return replace(dataset, full_digest=short_digest(version)) if version else dataset

    return Source.inspected(read_dataset, problem="" if problem == "auto" else problem)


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


def _meaning(name: str) -> tuple[str, str] | None:
    """Return the split and role that a name such as `x_train` or `val_images` stands for."""
    words = re.split(r"[_\-. ]|(?<=^[xy])(?=train|test|val)", name.lower())
    roles = [_ROLES[word] for word in words if word in _ROLES]
    splits = [word for word in words if word not in _ROLES] or ["train"]
    return (splits[0], roles[0]) if len(roles) == len(splits) == 1 else None


def _named(arrays: Mapping[str, ArrayLike]) -> dict[tuple[str, str], NDArray[Any]]:
    meanings = {name: meaning for name in arrays if (meaning := _meaning(name))}
    if twice := [name for name, own in meanings.items() if [*meanings.values()].count(own) > 1]:
        raise InputError(f"{' and '.join(twice)} stand for the same thing; keep one")
    return {meaning: np.asarray(arrays[name]) for name, meaning in meanings.items()}


def _as_splits(arrays: Mapping[str, ArrayLike]) -> dict[str, Any]:
    """Return each split's inputs and targets by its name, as `item_dataset` takes them."""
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


def _image_dataset(arrays: Mapping[str, ArrayLike], request: Request) -> Dataset:
    with located(request.root):
        pairs = _pairs(_named(arrays), request)
        if not request.classes:
            _check_labels(pairs[0][1], are_named="classes" in arrays)
        values, names = _classes(pairs[0][1], arrays.get("classes"))
        for pair in pairs[1:]:
            _check_held_out(pair, pairs[0][0], values)
        splits = [Split(_channels_first(x), np.searchsorted(values, y)) for x, y in pairs]
        if request.classes:
            splits = [_renumbered(splits[0], names, request.classes)]
    known = {"train", *HELD_OUT_NAMES["val"]}
    unused = [n for n in arrays if n != "classes" and (_meaning(n) or ("",))[0] not in known]
    if unused:
        log.warning("%s: the arrays %s are not used", request.root, ", ".join(unused))
    return of_splits(splits, request.classes or names, request, request.root)


def _pairs(named: Mapping[tuple[str, str], NDArray[Any]], request: Request) -> list[Pair]:
    def found(split: str) -> str | None:
        # Under validation, test images without labels are no split.
        may_be_unlabelled = request.validates and split in TEST_NAMES
        has_images = (split, "images") in named and not may_be_unlabelled
        return split if has_images or (split, "labels") in named else None

    splits = find_splits(found("train"), found, request)
    if not splits:
        raise InputError(
            "expected arrays named x_train, y_train, x_test and y_test (or train_images, "
            "train_labels and so on), or just x and y"
        )
    return [_pair(named, split) for split in splits]


def _pair(named: Mapping[Any, NDArray[Any]], split: str) -> Pair:
    """Return a split's images, with one label for each as a whole number or a name."""
    images, labels = named.get((split, "images")), named.get((split, "labels"))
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


def _check_held_out(pair: Pair, train: NDArray[Any], values: NDArray[Any]) -> None:
    images, labels = pair
    if (images.shape[1:], images.dtype) != (train.shape[1:], train.dtype):
        shapes = (f"{each.dtype} of shape {each.shape[1:]}" for each in (train, images))
        raise InputError("training images are {}, but held-out ones {}".format(*shapes))
    if len(unknown := np.setdiff1d(labels, values)):
        raise InputError(f"the held-out label {unknown[0]} never occurs in training")


def _renumbered(split: Split, names: tuple[str, ...], classes: tuple[str, ...]) -> Split:
    """Turn labels that index `names` into ones that index a trained model's `classes`."""
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := [names[n] for n in np.unique(split.labels) if names[n] not in numbers]:
        raise InputError(
            f"the run has no class {unknown[0]}, but {classes[0]} and so on; an array `classes` "
            "names the labels"
        )
    return Split(split.inputs, np.array([numbers.get(name, -1) for name in names])[split.labels])


def _classes(labels: NDArray[Any], names: ArrayLike | None) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Return the sorted values that a label can have, and their names."""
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
