"""Reads a user's own examples, from a torch `Dataset` or any other sequence of pairs."""

import hashlib
import math
import random
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    Dataset,
    Pair,
    Request,
    Split,
    evenly_spaced,
    find_splits,
    of_splits,
    short_digest,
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
