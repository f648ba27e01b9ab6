"""The batches that training and evaluation see."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relgraph.common.seeding import keyed_generator
from relgraph.loaders.augment import Augmentation, Normalize
from relgraph.loaders.mixing import Mixing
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
