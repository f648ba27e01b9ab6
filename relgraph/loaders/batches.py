"""The batches that training and evaluation see."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from relgraph.common.problems import REGRESSION, UNLABELLED, Problem
from relgraph.common.seeding import keyed_generator
from relgraph.datasets.dataset import Normalization, Split
from relgraph.loaders.augment import Augmentation, Mixing, Normalize
from relgraph.loaders.pixels import Pixels


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    """A class for each image; after mixing, a row of probabilities."""


class RawBatch(NamedTuple):
    """Pixels and draws. The step makes the batch, so that its CUDA graph holds that work too."""

    tensors: dict[str, Tensor]
    prepare: Callable[..., Batch]

    def prepared(self) -> Batch:
        return self.prepare(**self.tensors)


EVERYTHING = slice(None)


@dataclass(frozen=True)
class TrainBatches:
    """Shuffled, augmented, whole batches: a function of the seed, the epoch and the step alone."""

    pixels: Pixels
    labels: NDArray[np.int64]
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
        tables = {}
        if self.mixing:
            rngs = (keyed_generator(seed, "mix", epoch, n) for n in range(first_step, len(self)))
            tables["mix"] = np.array([self.mixing.draw(rng) for rng in rngs], dtype=np.float32)
        return self._raw(keyed_generator(seed, "epoch", epoch), len(self), first_step, tables)

    def sample(self, seed: int, epoch: int, images: int) -> Iterator[Batch]:
        """Batches that hold at least so many images, or one epoch's; for precise batch norm."""
        steps = min(len(self), -(-images // self.batch_size))
        raw = self._raw(keyed_generator(seed, "sample", epoch), steps, 0, {})
        return map(RawBatch.prepared, raw)

    def _raw(
        self, rng: np.random.Generator, steps: int, first_step: int, tables: dict[str, NDArray[Any]]
    ) -> Iterator[RawBatch]:
        """`tables` have a row for each step that is due."""

        def due(table: NDArray[Any]) -> NDArray[Any]:
            return np.ascontiguousarray(table[first_step:, self.shard])

        # Everything is drawn and sent to the device at once, so that a step waits for nothing.
        size = (steps, self.batch_size)
        order = rng.permutation(len(self.labels))[: steps * self.batch_size].reshape(size)
        draws = {"labels": self.labels[order], **self.augmentation.draw(rng, *size)}
        tables = tables | {name: due(table) for name, table in draws.items()}
        rows = {name: torch.from_numpy(t).to(self.device).unbind() for name, t in tables.items()}
        crop_seeds = due(rng.integers(2**63, size=size)) if self.augmentation.resized_crop else None
        for step, pixels in enumerate(self.pixels.batches(due(order), crop_seeds)):
            chosen = {name: values[step] for name, values in rows.items()}
            yield RawBatch({"pixels": pixels, **chosen}, self._prepare)

    def _prepare(
        self, pixels: Tensor, labels: Tensor, mix: Tensor | None = None, **draws: Tensor
    ) -> Batch:
        batch = Batch(self.augmentation.apply(pixels, self.normalize, **draws), labels)
        return Batch(*self.mixing.apply(*batch, mix)) if self.mixing and mix is not None else batch


@dataclass(frozen=True)
class EvalBatches:
    """Every image exactly once, in order."""

    pixels: Pixels
    labels: NDArray[np.int64]
    batch_size: int
    normalize: Normalize
    device: torch.device
    shard: slice = field(default_factory=lambda: EVERYTHING)
    """This rank's part of the images. Parts may differ in size; nothing is padded."""

    @property
    def examples(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Batch]:
        indices = np.arange(len(self.labels))[self.shard]
        rows = [
            indices[at : at + self.batch_size] for at in range(0, len(indices), self.batch_size)
        ]
        labels = torch.from_numpy(self.labels[indices]).to(self.device).split(self.batch_size)
        for pixels, batch_labels in zip(self.pixels.batches(rows), labels, strict=False):
            yield Batch(self.normalize(pixels), batch_labels)


class Standardize(nn.Module):
    """Turns an example as it is stored into a model's input, and a target into its loss's."""

    mean: Tensor
    std: Tensor

    def __init__(self, normalization: Normalization, problem: Problem) -> None:
        super().__init__()
        self.problem, self.normalization = problem, normalization
        for name in ("mean", "std"):
            values = torch.tensor(getattr(normalization, name))
            self.register_buffer(name, values.view(len(values), *[1] * (len(problem.shape) - 1)))

    def forward(self, inputs: Tensor) -> Tensor:
        """An empty cell gets its column's mean."""
        if not self.normalization.mean:
            return inputs
        return ((inputs.float() - self.mean) / self.std).nan_to_num(0)

    def targets(self, targets: Tensor) -> Tensor:
        if self.problem.name != REGRESSION:
            return targets if targets.is_floating_point() else targets.long()
        scale = self.normalization
        return ((targets.float() - scale.target_mean) / scale.target_std).view(len(targets), -1)


def _tensors(
    problem: Problem, device: torch.device, inputs: NDArray[Any], targets: NDArray[Any]
) -> dict[str, Tensor]:
    """Tokens are stored in the fewest bytes."""
    if problem.dtype == "int64":
        inputs, targets = inputs.astype(np.int64), targets.astype(problem.target_dtype)
    arrays = {"inputs": inputs, "targets": targets}
    return {name: torch.from_numpy(np.array(a)).to(device) for name, a in arrays.items()}


@dataclass(frozen=True)
class TrainExamples:
    """Whole batches: a function of the seed, the epoch and the step alone."""

    split: Split
    batch_size: int
    standardize: Standardize
    device: torch.device
    shard: slice
    augmentation: Augmentation = field(default_factory=Augmentation)
    mixing: Mixing | None = None

    @property
    def examples(self) -> int:
        return len(self.split)

    def __len__(self) -> int:
        return len(self.split) // self.batch_size

    def epoch(self, seed: int, epoch: int, first_step: int = 0) -> Iterator[Batch]:
        return map(RawBatch.prepared, self.raw_epoch(seed, epoch, first_step))

    def raw_epoch(self, seed: int, epoch: int, first_step: int = 0) -> Iterator[RawBatch]:
        return self._raw(seed, "epoch", epoch, range(first_step, len(self)))

    def sample(self, seed: int, epoch: int, images: int) -> Iterator[Batch]:
        steps = range(min(len(self), -(-images // self.batch_size)))
        return map(RawBatch.prepared, self._raw(seed, "sample", epoch, steps))

    def _raw(self, seed: int, purpose: str, epoch: int, steps: range) -> Iterator[RawBatch]:
        split, size = self.split, self.batch_size
        order = keyed_generator(seed, purpose, epoch).permutation(
            0 if split.is_drawn else len(split)
        )
        for step in steps:
            rng = keyed_generator(seed, purpose, epoch, step)
            seeds = rng.integers(2**63, size=size)[self.shard]
            indices = order[step * size : (step + 1) * size][self.shard]
            arrays = split.drawn(seeds) if split.is_drawn else split.examples(indices, seeds)
            draws = {
                name: own[self.shard] for name, own in self.augmentation.draw(rng, size).items()
            }
            if self.mixing and purpose == "epoch":
                draws["mix"] = np.array(self.mixing.draw(rng), np.float32)
            tensors = _tensors(self.standardize.problem, self.device, *arrays)
            tensors |= {name: torch.tensor(own, device=self.device) for name, own in draws.items()}
            yield RawBatch(tensors, self._prepare)

    def _prepare(
        self, inputs: Tensor, targets: Tensor, mix: Tensor | None = None, **draws: Tensor
    ) -> Batch:
        inputs = self.augmentation.apply(inputs, self.standardize, **draws)
        targets = self.standardize.targets(targets)
        if draws:  # Padding is 0, and must come out as unlabelled.
            masks = self.augmentation.apply(targets[:, None] - UNLABELLED, nn.Identity(), **draws)
            targets = masks[:, 0] + UNLABELLED
        if self.mixing and mix is not None:
            maps = inputs if inputs.dim() == 4 else inputs.reshape(len(inputs), -1, 1, 1)
            mixed, targets = self.mixing.apply(maps, targets, mix)
            inputs = mixed.view(inputs.shape)
        return Batch(inputs, targets)


@dataclass(frozen=True)
class EvalExamples:
    """Every example exactly once, in order."""

    split: Split
    batch_size: int
    standardize: Standardize
    device: torch.device
    shard: slice

    @property
    def examples(self) -> int:
        return len(self.split)

    def __iter__(self) -> Iterator[Batch]:
        indices = np.arange(len(self.split))[self.shard]
        for start in range(0, len(indices), self.batch_size):
            arrays = self.split.examples(indices[start : start + self.batch_size])
            inputs, targets = _tensors(self.standardize.problem, self.device, *arrays).values()
            yield Batch(self.standardize(inputs), self.standardize.targets(targets))
