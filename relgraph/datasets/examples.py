"""Reads named arrays, from an `.npz` file or from a function that the user registered."""

import hashlib
import logging
import math
import random
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relgraph.common.errors import InputError, located
from relgraph.common.problems import (
    CLASSIFICATION,
    NEXT_TOKEN,
    REGRESSION,
    SEGMENTATION,
    UNLABELLED,
    Problem,
)
from relgraph.datasets.dataset import (
    HELD_OUT_NAMES,
    SAMPLED_IMAGES,
    TEST_NAMES,
    DataNotFound,
    Dataset,
    Pair,
    Request,
    Source,
    Split,
    evenly_spaced,
    find_splits,
    of_splits,
    short_digest,
)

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
        values, names = _label_names(pairs[0][1], arrays.get("classes"))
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
    return [_labelled(named, split) for split in splits]


def _labelled(named: Mapping[Any, NDArray[Any]], split: str) -> Pair:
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


def _label_names(
    labels: NDArray[Any], names: ArrayLike | None
) -> tuple[NDArray[Any], tuple[str, ...]]:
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


SAMPLED_EXAMPLES = 20_000
"""The most examples of a split that `Dataset.digest` covers. Stored runs depend on this number."""


@dataclass(frozen=True)
class Items(Split):
    """A split whose examples are fetched from `source` when they are due.

    `inputs` is a column of indices into `source`, and `labels` holds only zeros.
    """

    source: Any

    def sample(self, most: int) -> NDArray[Any]:
        return self.examples(evenly_spaced(np.arange(len(self)), min(most, SAMPLED_IMAGES)))[0]

    def examples(self, indices: NDArray[Any], seeds: NDArray[Any] | None = None) -> Pair:
        """Fetch each example under a seed of its own, since a transform may draw at random."""
        places, pairs = self.inputs[indices, 0], []
        if isinstance(self.source, Split):  # Plain arrays need neither seeds nor a loop.
            return _pair(self.source.examples(places), 0)
        with _own_generators() as seed:
            for place, number in zip(places, places if seeds is None else seeds, strict=True):
                seed(int(number) % 2**32)
                pairs.append(_pair(self.source[int(place)], place))
        for part in zip(*pairs, strict=True):
            if len(kinds := {(array.shape, array.dtype.name) for array in part}) > 1:
                raise InputError("examples differ: {} and {}; make them alike".format(*kinds))
        inputs, targets = map(np.stack, zip(*pairs, strict=True))
        return inputs, targets


@contextmanager
def _own_generators() -> Iterator[Callable[[int], None]]:
    """Yield a function that seeds the global generators, and restore their states afterwards."""
    torch = sys.modules.get("torch")  # A transform can only use it if the user imported it.
    states = random.getstate(), np.random.get_state()  # noqa: NPY002

    def seed(number: int) -> None:
        random.seed(number)
        np.random.seed(number)  # noqa: NPY002
        if torch:
            torch.default_generator.manual_seed(number)

    try:
        with torch.random.fork_rng(devices=[]) if torch else nullcontext():
            yield seed
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002


def _pair(item: Any, place: int) -> Pair:
    """Return an example's input and target as arrays of the types that training takes."""
    try:
        if isinstance(item, tuple | list) and len(item) == 2 and not hasattr(item[0], "getpixel"):
            inputs, target = map(np.asarray, item)
            if {inputs.dtype.kind, target.dtype.kind} <= set("biuf"):
                inputs = inputs.astype(np.float32) if inputs.dtype == np.float64 else inputs
                return inputs, target.astype(np.float32 if target.dtype.kind == "f" else np.int64)
    except (TypeError, ValueError, RuntimeError):
        pass
    parts = item if isinstance(item, tuple | list) else [item]
    raise InputError(
        f"example {place} is ({', '.join(type(part).__name__ for part in parts)}); it must be an "
        "input and a target, as tensors on the CPU, arrays or numbers"
    )


class Scan(NamedTuple):
    """What one pass over a split found."""

    split: Items
    problem: Problem
    """The shapes and types of its examples, and its vocabulary. The name is not settled yet."""
    targets: set[int]
    """The whole numbers that occur in its targets."""
    sample_digest: str
    full_digest: str


_SCANS: ContextVar[dict[Hashable, Scan] | None] = ContextVar("scans", default=None)


@contextmanager
def scanning_once() -> Iterator[None]:
    """Within this block, or a function decorated with it, scan each registered split only once.

    It is meant to span one command. Nothing is remembered after the outermost block has ended,
    because a notebook may change its data between two calls.
    """
    outer = _SCANS.get()
    token = _SCANS.set({} if outer is None else outer)
    try:
        yield
    finally:
        _SCANS.reset(token)


def _scan_once(key: Hashable, source: Any, *, sample_only: bool) -> Scan:
    scans = _SCANS.get()
    if scans is None or isinstance(source, Split):  # Arrays are quick to scan, and large to keep.
        return _scan(source, sample_only=sample_only)
    if key not in scans:
        scans[key] = _scan(source, sample_only=sample_only)
    return scans[key]


def _scan(source: Any, *, sample_only: bool) -> Scan:
    """Check and digest an evenly spaced sample of a split, and then all its other examples."""
    from tqdm import tqdm

    if not (hasattr(source, "__getitem__") and hasattr(source, "__len__") and len(source)):
        raise InputError("it needs a length and examples by index, unlike an IterableDataset")
    places = np.arange(len(source))
    split = Items(places[:, None], np.zeros_like(places), source)
    sample = evenly_spaced(places, SAMPLED_EXAMPLES)
    rest = np.delete(places, sample)
    digest, digests = hashlib.sha256(str(len(source)).encode()), []
    values, vocabulary = set[int](), 0
    for part in [sample] if sample_only or not len(rest) else [sample, rest]:
        chunks = np.array_split(part, 1 + len(part) // 64)
        for chunk in tqdm(chunks, "reading every example once", disable=None, leave=False, delay=5):
            # The first example joins each chunk, so that all are held to its shapes and types.
            inputs, targets = (each[1:] for each in split.examples(np.r_[0, chunk]))
            if not (np.isfinite(inputs).all() and np.isfinite(targets).all()):
                raise InputError(f"an example from {chunk[0]} to {chunk[-1]} is not finite")
            digest.update(inputs.tobytes() + targets.tobytes())
            if inputs.dtype.kind in "iu":
                vocabulary = max(vocabulary, int(inputs.max()) + 1)
            if targets.dtype.kind == "i":
                values.update(np.unique(targets).tolist())
        digests.append(digest.hexdigest()[:16])
    form = inputs.shape[1:], inputs.dtype.name, vocabulary, targets.shape[1:], targets.dtype.name
    return Scan(split, Problem("", "examples", *form), values, digests[0], digests[-1])


def item_dataset(
    given: Mapping[str, Any], request: Request, key: Hashable, *, sample_only: bool
) -> Dataset:
    """Return the data set of `given`, which has `train` and perhaps `val`, `test` and `classes`.

    `key` stands for the registration that it came from. With `sample_only`, the user vouches for
    the content, and no more than `SAMPLED_EXAMPLES` of each split are read.
    """
    names = find_splits("train", lambda name: name if name in given else None, request)
    if given.keys() - {"train", "classes", *HELD_OUT_NAMES["val"]} or names[0] not in given:
        raise InputError(f"expected the splits train, val and test, not {', '.join(given)}")
    scans = []
    for name in names:
        with located(f"the {name} split"):
            scans.append(_scan_once((key, name), given[name], sample_only=sample_only))
            first, own = (scans[n].problem._replace(vocabulary=0) for n in (0, -1))
            if own != first:
                raise InputError(f"it has {own.dtype} of {own.shape}, unlike the training split")
    problem = _problem(scans, request.problem)
    named = given.get("classes", getattr(given[names[0]], "classes", ()))
    classes = _classes(scans, problem, request, tuple(map(str, named)) or request.classes)

    def with_digests(dataset: Dataset) -> Dataset:
        samples, wholes = [s.sample_digest for s in scans], [s.full_digest for s in scans]
        split_by = "" if scans[1:] else f"{request.holdout} {request.split_seed}"
        return replace(
            dataset,
            digest=short_digest(f"{samples[:2]} {split_by}"),
            validation_digest=samples[2] if dataset.validation else "",
            full_digest="" if wholes == samples else short_digest(" ".join(wholes)),
        )

    splits = [scan.split for scan in scans]
    return of_splits(splits, classes, request, "the registered data", problem, with_digests)


def _problem(scans: Sequence[Scan], name: str) -> Problem:
    problem = scans[0].problem._replace(
        name=CLASSIFICATION if name == "auto" else name,
        vocabulary=max(scan.problem.vocabulary for scan in scans),
    )
    if name != NEXT_TOKEN:
        return problem
    if len(problem.shape) != 1 or problem.shape != problem.target_shape:
        raise InputError(
            "for next_token, an input is a row of ids, and its target those that follow"
        )
    return problem._replace(examples="tokens")


def _classes(
    scans: Sequence[Scan], problem: Problem, request: Request, names: tuple[str, ...]
) -> tuple[str, ...]:
    """Return a name for each of the model's outputs: each class, or each value of a quantity."""
    is_own, are_floats = problem.output_shape(1) is None, problem.target_dtype == "float32"
    if problem.name == REGRESSION or (is_own and are_floats):
        count = (is_own and request.num_classes) or math.prod(problem.target_shape)
        return names or tuple(map(str, range(count)))
    if are_floats or (problem.name == CLASSIFICATION and problem.target_shape):
        raise InputError(
            f"the targets are {problem.target_dtype} of shape {problem.target_shape}, which do "
            f"not suit {problem.name}; give register_dataset another `problem`"
        )
    values = set[int]().union(*(scan.targets for scan in scans))
    if problem.name == SEGMENTATION:
        values = values - {UNLABELLED} or {0}
    least = problem.vocabulary if problem.name == NEXT_TOKEN else 0
    count = len(names) or request.num_classes or max(max(values) + 1, least)
    if not is_own and (min(values) < 0 or max(values) >= count):
        raise InputError(f"the targets must be classes from 0 to {count - 1:,}")
    return names or tuple(map(str, range(count)))
