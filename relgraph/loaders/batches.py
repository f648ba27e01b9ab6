"""The batches that training and evaluation see, for every kind of problem.

Their `source` is either a `Pixels`, which supplies images that have one label each, or a `Split`,
which is asked for the inputs and targets of each batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from relgraph.common.problems import UNLABELLED
from relgraph.common.seeding import keyed_generator
from relgraph.datasets.dataset import Pair, Split
from relgraph.loaders.augment import Augmentation, Mixing, Normalize

EVERYTHING = slice(None)
Tensors = dict[str, Tensor]


class Batch(NamedTuple):
    """A model's inputs and their targets. After mixing, each target is a row of probabilities."""

    inputs: Tensor
    targets: Tensor


class RawBatch(NamedTuple):
    """Stored examples and their random draws, which a step prepares inside its CUDA graph."""

    tensors: Tensors
    prepare: Callable[..., Batch]

    def prepared(self) -> Batch:
        return self.prepare(**self.tensors)


@dataclass(frozen=True)
class TrainBatches:
    """Shuffled, augmented, whole batches that depend only on the seed, the epoch and the step."""

    source: Any
    labels: NDArray[Any]
    batch_size: int
    augmentation: Augmentation
    normalize: Normalize
    device: torch.device
    shard: slice = field(default_factory=lambda: EVERYTHING)
    """This rank's part of each batch."""
    mixing: Mixing | None = None

    @property
    def examples(self) -> int:
        return len(self.labels)

    def __len__(self) -> int:
        return len(self.labels) // self.batch_size

    def epoch(self, seed: int, epoch: int, first_step: int = 0) -> Iterator[Batch]:
        return map(RawBatch.prepared, self.raw_epoch(seed, epoch, first_step))

    def raw_epoch(self, seed: int, epoch: int, first_step: int = 0) -> Iterator[RawBatch]:
        return self._raw(seed, "epoch", epoch, range(first_step, len(self)))

    def sample(self, seed: int, epoch: int, images: int) -> Iterator[Batch]:
        """Return unmixed batches for precise batch norm: so many images, or at most an epoch."""
        steps = range(min(len(self), -(-images // self.batch_size)))
        return map(RawBatch.prepared, self._raw(seed, "sample", epoch, steps))

    def _raw(self, seed: int, purpose: str, epoch: int, steps: range) -> Iterator[RawBatch]:
        draw = self._step_by_step if isinstance(self.source, Split) else self._all_at_once
        return (RawBatch(tensors, self._prepare) for tensors in draw(seed, purpose, epoch, steps))

    def _all_at_once(self, seed: int, purpose: str, epoch: int, steps: range) -> Iterator[Tensors]:
        """Send a whole epoch's draws to the device at once, so that a step waits for nothing."""

        def due(table: NDArray[Any]) -> NDArray[Any]:
            return np.ascontiguousarray(table[steps.start :, self.shard])

        rng, size = keyed_generator(seed, purpose, epoch), (steps.stop, self.batch_size)
        order = rng.permutation(len(self.labels))[: steps.stop * self.batch_size].reshape(size)
        draws = {"targets": self.labels[order], **self.augmentation.draw(rng, *size)}
        tables = {name: due(table) for name, table in draws.items()}
        if self.mixing and purpose == "epoch":
            rngs = (keyed_generator(seed, "mix", epoch, step) for step in steps)
            tables["mix"] = np.array([self.mixing.draw(each) for each in rngs], np.float32)
        rows = {name: torch.from_numpy(t).to(self.device).unbind() for name, t in tables.items()}
        crop_seeds = due(rng.integers(2**63, size=size)) if self.augmentation.resized_crop else None
        for step, pixels in enumerate(self.source.batches(due(order), crop_seeds)):
            yield {"inputs": pixels} | {name: values[step] for name, values in rows.items()}

    def _step_by_step(self, seed: int, purpose: str, epoch: int, steps: range) -> Iterator[Tensors]:
        """Draw for each step when it is due, since an epoch of text may be too long for a table."""
        size, count = self.batch_size, 0 if self.source.is_drawn else len(self.labels)
        order = keyed_generator(seed, purpose, epoch).permutation(count)
        for step in steps:
            rng = keyed_generator(seed, purpose, epoch, step)
            seeds = rng.integers(2**63, size=size)[self.shard]
            indices = order[step * size : (step + 1) * size][self.shard]
            draws = {
                name: own[self.shard] for name, own in self.augmentation.draw(rng, size).items()
            }
            if self.mixing and purpose == "epoch":
                draws["mix"] = np.array(self.mixing.draw(rng), np.float32)
            tensors = {name: torch.tensor(own, device=self.device) for name, own in draws.items()}
            yield _on_device(self.source.examples(indices, seeds), self)._asdict() | tensors

    def _prepare(
        self, inputs: Tensor, targets: Tensor, mix: Tensor | None = None, **draws: Tensor
    ) -> Batch:
        inputs = self.augmentation.apply(inputs, self.normalize, **draws)
        targets = self.normalize.targets(targets)
        if draws and targets.dim() > 1:  # A mask moves with its image, and is padded as unlabelled.
            masks = self.augmentation.apply(targets[:, None] - UNLABELLED, nn.Identity(), **draws)
            targets = masks[:, 0] + UNLABELLED
        if self.mixing and mix is not None:
            maps = inputs if inputs.dim() == 4 else inputs.reshape(len(inputs), -1, 1, 1)
            mixed, targets = self.mixing.apply(maps, targets, mix)
            inputs = mixed.view_as(inputs)
        return Batch(inputs, targets)


@dataclass(frozen=True)
class EvalBatches:
    """Batches that hold every example exactly once, in order."""

    source: Any
    labels: NDArray[Any]
    batch_size: int
    normalize: Normalize
    device: torch.device
    shard: slice = field(default_factory=lambda: EVERYTHING)
    """This rank's part of the examples. Parts may differ in size; nothing is padded."""

    @property
    def examples(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Batch]:
        indices, size = np.arange(len(self.labels))[self.shard], self.batch_size
        rows = [indices[start : start + size] for start in range(0, len(indices), size)]
        stored: Iterator[Batch]
        if isinstance(self.source, Split):
            stored = (_on_device(self.source.examples(row), self) for row in rows)
        else:
            labels = torch.from_numpy(self.labels[indices]).to(self.device).split(size)
            stored = map(Batch, self.source.batches(rows), labels)
        for inputs, targets in stored:
            yield Batch(self.normalize(inputs), self.normalize.targets(targets))


def _on_device(arrays: Pair, batches: TrainBatches | EvalBatches) -> Batch:
    problem = batches.normalize.problem
    if problem.dtype == "int64":  # Tokens are stored in the fewest bytes.
        arrays = arrays[0].astype(np.int64), arrays[1].astype(problem.target_dtype)
    return Batch(*(torch.from_numpy(np.array(array)).to(batches.device) for array in arrays))
