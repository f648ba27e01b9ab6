"""A user's own examples, as a torch `Dataset` or any other sequence of pairs gives them."""

import hashlib
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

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
    Request,
    Split,
    evenly_spaced,
    held_out_among,
)

MAX_READ = 20_000
"""Of each split, to check and identify it."""


@dataclass(frozen=True)
class Items(Split):
    """`inputs` has the places in `source`, in a column. `labels` are the targets that were read."""

    source: Any

    @property
    def strata(self) -> NDArray[np.int64]:
        return np.zeros(len(self), np.int64)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, chosen: NDArray[Any]) -> "Items":
        return replace(self, inputs=self.inputs[chosen])

    def sample(self, most: int) -> NDArray[Any]:
        return self.examples(evenly_spaced(np.arange(len(self)), min(most, SAMPLED_IMAGES)))[0]

    def examples(
        self, indices: NDArray[Any], seeds: NDArray[Any] | None = None
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """A transform may draw at random, so each example has its seed."""
        places, pairs = self.inputs[indices, 0].tolist(), []
        with _own_generators() as seed:
            for place, number in zip(places, places if seeds is None else seeds, strict=True):
                seed(int(number) % 2**32)
                pairs.append(_pair(self.source[place], place))
        for part in zip(*pairs, strict=True):
            if len(kinds := {(array.shape, array.dtype.name) for array in part}) > 1:
                raise InputError("examples differ: {} and {}; make them alike".format(*kinds))
        inputs, targets = map(np.stack, zip(*pairs, strict=True))
        return inputs, targets


@contextmanager
def _own_generators() -> Iterator[Any]:
    """Those that a transform draws from. torch's counts only if the user has imported torch."""
    torch = sys.modules.get("torch")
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


def _pair(item: Any, place: int) -> tuple[NDArray[Any], NDArray[Any]]:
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


def item_dataset(given: Mapping[str, Any], request: Request) -> Dataset:
    """`given` has `train`, and perhaps `val`, `test` and the `classes`' names."""
    known = {"train", "classes", *HELD_OUT_NAMES["val"]}
    names = held_out_among(lambda name: name if name in given else None, request)
    if given.keys() - known or not ("train" in given or (names and request.classes)):
        raise InputError(f"expected the splits train, val and test, not {', '.join(given)}")
    if request.classes:  # A trained model is scored on all of one split.
        given, names = {**given, "train": given[[*names, "train"][0]]}, []
    read = []
    for name in ("train", *names):
        with located(f"the {name} split"):
            read.append(_read(given[name], request.problem))
            first, problem = (read[n][2]._replace(vocabulary=0) for n in (0, -1))
            if problem != first:
                raise InputError(
                    f"it has {problem.dtype} of {problem.shape}, unlike the training split"
                )
    splits, digests, problems = map(list, zip(*read, strict=True))
    problem = problems[0]._replace(vocabulary=max(problem.vocabulary for problem in problems))
    named = given.get("classes", getattr(given["train"], "classes", ()))
    classes = _classes(splits, problem, request, tuple(map(str, named)) or request.classes)
    if request.classes:
        return Dataset(splits[0], splits[0], classes, "the given data", "", problem=problem)
    train, test = splits[:2] if names else splits[0].split_off(request, "examples")
    split_by = "" if names else f"{request.holdout} {request.split_seed}"
    digest = hashlib.sha256(f"{digests[:2]} {split_by}".encode()).hexdigest()[:16]
    dataset = Dataset(train, test, classes, "the registered data", digest, problem=problem)
    if splits[2:]:
        return replace(dataset, validation=splits[2], validation_digest=digests[2])
    return dataset


def _read(source: Any, name: str) -> tuple[Items, str, Problem]:
    if not (hasattr(source, "__getitem__") and hasattr(source, "__len__") and len(source)):
        raise InputError("it needs a length and examples by index, unlike an IterableDataset")
    split = Items(np.arange(len(source))[:, None], np.empty(0), source)
    digest, targets, largest = hashlib.sha256(str(len(source)).encode()), [], -1
    places = evenly_spaced(np.arange(len(source)), MAX_READ)
    for indices in np.array_split(places, 1 + len(places) // 64):
        inputs, own = (each[1:] for each in split.examples(np.r_[0, indices]))
        if not (np.isfinite(inputs).all() and np.isfinite(own).all()):
            raise InputError(f"an example from {indices[0]} to {indices[-1]} is not finite")
        digest.update(inputs.tobytes() + own.tobytes())
        targets.append(own.astype(np.uint8) if _is_bytes(own) else own)
        largest = max(largest, int(inputs.max())) if inputs.dtype.kind in "iu" else -1
    name = CLASSIFICATION if name == "auto" else name
    kinds = inputs.shape[1:], inputs.dtype.name, largest + 1, own.shape[1:], own.dtype.name
    labels = np.concatenate(targets)
    if name == NEXT_TOKEN and not (inputs.ndim == 2 and inputs.shape == own.shape):
        raise InputError(
            "for next_token, an input is a row of ids, and its target those that follow"
        )
    problem = Problem(name, "tokens" if name == NEXT_TOKEN else "examples", *kinds)
    return replace(split, labels=labels), digest.hexdigest()[:16], problem


def _is_bytes(targets: NDArray[Any]) -> bool:
    return bool(targets.dtype.kind == "i" and targets.min() >= 0 and targets.max() <= UNLABELLED)


def _classes(
    splits: Sequence[Split], problem: Problem, request: Request, names: tuple[str, ...]
) -> tuple[str, ...]:
    """For a quantity, one for each of its values."""
    is_own = problem.output_shape(1) is None
    if problem.name == REGRESSION or (is_own and problem.target_dtype == "float32"):
        size = int(np.prod(problem.target_shape))
        return names or tuple(map(str, range((is_own and request.num_classes) or size)))
    if problem.target_dtype == "float32" or (
        problem.name == CLASSIFICATION and problem.target_shape
    ):
        raise InputError(
            f"the targets are {problem.target_dtype} of shape {problem.target_shape}, which do not suit "
            f"{problem.name}; give register_dataset another `problem`"
        )
    values = np.unique(np.concatenate([np.unique(split.labels) for split in splits])).tolist()
    values = [v for v in values if v != UNLABELLED or problem.name != SEGMENTATION] or [0]
    least = problem.vocabulary if problem.name == NEXT_TOKEN else 0
    count = len(names) or request.num_classes or max(values[-1] + 1, least)
    if not is_own and (values[0] < 0 or values[-1] >= count):
        raise InputError(f"the targets must be classes from 0 to {count - 1:,}")
    return names or tuple(map(str, range(count)))
