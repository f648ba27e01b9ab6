"""The batches that training and evaluation see, normalised, augmented and mixed on the device.

Their `source` is either a `Pixels`, which supplies images that have one label each, or a `Split`,
which is asked for the inputs and targets of each batch.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from relgraph.common.problems import IMAGE_CLASSIFICATION, REGRESSION, UNLABELLED, Problem
from relgraph.common.seeding import keyed_generator
from relgraph.datasets.dataset import Normalization, Split
from relgraph.models.plans import ImageShape

Tensors = dict[str, Tensor]
LIGHTING_STD = 0.1
# The principal components of ImageNet's colours (Krizhevsky et al., 2012), one in each column.
_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])
_EIGENVECTORS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)


class Normalize(nn.Module):
    """A module that turns stored inputs into a model's. It never changes the tensor it is given."""

    def __init__(self, normalization: Normalization, problem: Problem = IMAGE_CLASSIFICATION):
        super().__init__()
        self.problem, self.normalization = problem, normalization
        shape = [len(normalization.mean)] + ([1, 1] if problem.examples == "images" else [])
        self.mean = nn.Buffer(torch.tensor(normalization.mean).view(shape))
        self.std = nn.Buffer(torch.tensor(normalization.std).view(shape))

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.normalization.mean:
            return inputs
        inputs = inputs.to(torch.float32, copy=True).sub_(self.mean).div_(self.std)
        # An empty cell of a table gets its column's mean.
        return inputs.nan_to_num(0) if self.problem.examples == "rows" else inputs

    def targets(self, targets: Tensor) -> Tensor:
        """Return stored targets as the loss takes them. A regression's are standardised."""
        if self.problem.name != REGRESSION:
            return targets if targets.is_floating_point() else targets.long()
        scale = self.normalization
        return ((targets.float() - scale.target_mean) / scale.target_std).view(len(targets), -1)


class Augmentation(NamedTuple):
    """The random changes that are made to each training image."""

    flip: bool = False
    pad: int = 0
    lighting: bool = False
    resized_crop: bool = False
    """Whether the source of the pixels crops each image, before the batch is stacked."""

    @classmethod
    def named(cls, name: str, image: ImageShape) -> "Augmentation":
        pad = max(1, min(image.height, image.width) // 8)
        return {
            "none": cls(),
            "crop": cls(pad=pad),
            "flip_crop": cls(flip=True, pad=pad),
            "imagenet": cls(flip=True, lighting=image.channels == 3, resized_crop=True),
        }[name]

    def draw(self, rng: np.random.Generator, *size: int) -> dict[str, NDArray[np.generic]]:
        """Return the random choices for `size` images, which `apply` takes by their names."""
        draws: dict[str, NDArray[np.generic]] = {}
        if self.flip:
            draws["flips"] = rng.random(size) < 0.5
        if self.pad:
            draws["corners"] = rng.integers(2 * self.pad + 1, size=(*size, 2))
        if self.lighting:
            strengths = rng.normal(0, LIGHTING_STD, (*size, 3)) * _EIGENVALUES
            draws["tints"] = (255 * strengths @ _EIGENVECTORS.T).astype(np.float32)
        return draws

    def apply(self, pixels: Tensor, normalize: nn.Module, **draws: Tensor) -> Tensor:
        flips, corners, tints = draws.get("flips"), draws.get("corners"), draws.get("tints")
        if flips is not None:
            chosen = torch.arange(len(flips), device=flips.device) + len(flips) * flips
            pixels = torch.cat([pixels, pixels.flip(-1)]).index_select(0, chosen)
        images: Tensor = normalize(pixels if tints is None else pixels + tints[:, :, None, None])
        if corners is None:
            return images
        # The padded images are cropped at their corners by copying whole rows of pixels.
        padded, (height, width) = F.pad(images, [self.pad] * 4), images.shape[2:]
        row_starts = torch.arange(0, padded.numel(), padded.shape[3], device=images.device)
        offsets = corners[:, 1].add(corners[:, 0], alpha=padded.shape[3])[:, None, None]
        starts = (row_starts.view(padded.shape[:3])[..., :height] + offsets).flatten()
        runs = padded.flatten().unfold(0, width, 1)
        # On a CPU, indexing moves single numbers. Elsewhere, `index_select` may copy all runs.
        return (runs.index_select(0, starts) if runs.is_cpu else runs[starts]).view(images.shape)


class Mixing(NamedTuple):
    """Mixup and CutMix, which both blend a box of each image with its neighbour in the batch."""

    mixup_alpha: float
    cutmix_alpha: float
    classes: int
    size: tuple[int, int]

    def draw(self, rng: np.random.Generator) -> list[float]:
        """Return the box's top, bottom, left and right, and the neighbour's share of it and all."""
        height, width = self.size
        if self.cutmix_alpha and (not self.mixup_alpha or rng.random() < 0.5):
            side_share = math.sqrt(rng.beta(self.cutmix_alpha, self.cutmix_alpha))
            box = []
            for side in self.size:  # The box has a random centre, and is cut off at the edges.
                centre, reach = rng.uniform(0, side), side_share * side / 2
                box += [max(0, round(centre - reach)), min(side, round(centre + reach))]
            top, bottom, left, right = box
            return [*box, 1, (bottom - top) * (right - left) / (height * width)]
        share = rng.beta(self.mixup_alpha, self.mixup_alpha)
        return [0, height, 0, width, share, share]

    def apply(self, images: Tensor, labels: Tensor, drawn: Tensor) -> tuple[Tensor, Tensor]:
        top, bottom, left, right, share_in_box, share = drawn
        rows, columns = (torch.arange(side, device=images.device) for side in self.size)
        box = ((top <= rows) & (rows < bottom))[:, None] & (left <= columns) & (columns < right)
        one_hot = (labels[:, None] == torch.arange(self.classes, device=labels.device)).float()
        mixed = images.lerp(images.roll(1, dims=0), box * share_in_box)
        return mixed, one_hot.lerp(one_hot.roll(1, dims=0), share)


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
class _Batches:
    source: Any
    labels: NDArray[Any]
    batch_size: int

    @property
    def examples(self) -> int:
        return len(self.labels)

    def _fetched(self, device: torch.device, indices: NDArray[Any], seeds: Any = None) -> Batch:
        arrays = self.source.examples(indices, seeds)
        return Batch(*(torch.from_numpy(np.array(array)).to(device) for array in arrays))


@dataclass(frozen=True)
class TrainBatches(_Batches):
    """Shuffled, augmented, whole batches that depend only on the seed, the epoch and the step."""

    augmentation: Augmentation
    normalize: Normalize
    device: torch.device
    shard: slice = field(default_factory=lambda: slice(None))  # This rank's part of each batch.
    mixing: Mixing | None = None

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
            draws = self.augmentation.draw(rng, size)
            draws = {name: own[self.shard] for name, own in draws.items()}
            if self.mixing and purpose == "epoch":
                draws["mix"] = np.array(self.mixing.draw(rng), np.float32)
            tensors = {name: torch.tensor(own, device=self.device) for name, own in draws.items()}
            yield self._fetched(self.device, indices, seeds)._asdict() | tensors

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
class EvalBatches(_Batches):
    """Batches that hold every example exactly once, in order. Nothing is padded."""

    normalize: Normalize
    device: torch.device
    shard: slice = field(default_factory=lambda: slice(None))  # This rank's part of the examples.

    def __iter__(self) -> Iterator[Batch]:
        indices, size = np.arange(len(self.labels))[self.shard], self.batch_size
        rows = [indices[start : start + size] for start in range(0, len(indices), size)]
        if isinstance(self.source, Split):
            stored: Iterator[Batch] = (self._fetched(self.device, row) for row in rows)
        else:
            labels = torch.from_numpy(self.labels[indices]).to(self.device).split(size)
            stored = map(Batch, self.source.batches(rows), labels)
        for inputs, targets in stored:
            yield Batch(self.normalize(inputs), self.normalize.targets(targets))
