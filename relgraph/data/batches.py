"""The batches that training and evaluation see."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relgraph.data.augment import Augmentation, Normalize
from relgraph.data.mixing import Mixing
from relgraph.data.pixels import Pixels
from relgraph.seeding import keyed_generator


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    """A class for each image; after mixing, a row of probabilities."""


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
    share: slice = field(default_factory=lambda: EVERYTHING)
    """This rank's part of each batch."""
    mixing: Mixing | None = None

    def __len__(self) -> int:
        return len(self.labels) // self.batch_size

    def epoch(self, seed: int, epoch: int, first_step: int = 0) -> Iterator[Batch]:
        batches = self._batches(keyed_generator(seed, "epoch", epoch), len(self), first_step)
        for step, batch in enumerate(batches, first_step):
            if self.mixing:
                batch = Batch(*self.mixing.apply(*batch, keyed_generator(seed, "mix", epoch, step)))
            yield batch

    def sample(self, seed: int, epoch: int, images: int) -> Iterator[Batch]:
        """Batches that hold at least so many images, or one epoch's; for precise batch norm."""
        steps = min(len(self), -(-images // self.batch_size))
        return self._batches(keyed_generator(seed, "sample", epoch), steps, 0)

    def _batches(self, rng: np.random.Generator, steps: int, first_step: int) -> Iterator[Batch]:
        def due(table: NDArray[Any]) -> NDArray[Any]:
            return table[first_step:, self.share]

        def on_device(table: NDArray[Any]) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(due(table))).to(self.device)

        # Everything is drawn and sent to the device at once, so that a step waits for nothing.
        size = (steps, self.batch_size)
        order = rng.permutation(len(self.labels))[: steps * self.batch_size].reshape(size)
        draws = {name: on_device(v) for name, v in self.augmentation.draw(rng, *size).items()}
        crop_seeds = due(rng.integers(2**63, size=size)) if self.augmentation.resized_crop else None
        labels = on_device(self.labels[order])
        for step, pixels in enumerate(self.pixels.batches(due(order), crop_seeds)):
            chosen = {name: values[step] for name, values in draws.items()}
            yield Batch(self.augmentation.apply(pixels, self.normalize, **chosen), labels[step])


@dataclass(frozen=True)
class EvalBatches:
    """Every image exactly once, in order."""

    pixels: Pixels
    labels: NDArray[np.int64]
    batch_size: int
    normalize: Normalize
    device: torch.device
    share: slice = field(default_factory=lambda: EVERYTHING)
    """This rank's part of the images. Parts may differ in size; nothing is padded."""

    def __iter__(self) -> Iterator[Batch]:
        indices = np.arange(len(self.labels))[self.share]
        rows = [
            indices[at : at + self.batch_size] for at in range(0, len(indices), self.batch_size)
        ]
        labels = torch.from_numpy(self.labels[indices]).to(self.device).split(self.batch_size)
        for pixels, batch_labels in zip(self.pixels.batches(rows), labels, strict=False):
            yield Batch(self.normalize(pixels), batch_labels)
