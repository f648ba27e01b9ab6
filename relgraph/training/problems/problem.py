"""What a problem is: its loss and its scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from relgraph.common.scores import Scoring
from relgraph.config.schema import TrainConfig
from relgraph.datasets.dataset import Normalization
from relgraph.loaders.batches import Batch

Forward = Callable[[Tensor], Tensor]
Objective = Callable[[Forward, Batch], Tensor]
"""What a learner minimises."""


@dataclass(frozen=True)
class Problem:
    scoring: Scoring
    normalization: Normalization
    can_replay: ClassVar[bool] = True
    """Whether a CUDA graph can hold its `tally`."""

    def loss(self, outputs: Tensor, targets: Tensor, train: TrainConfig) -> Tensor:
        """The mean over a batch."""
        raise NotImplementedError

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A row for each example. The rows decide the scores, over any batches and ranks."""
        raise NotImplementedError

    def scores(self, rows: Tensor) -> dict[str, float]:
        """Those of its `Scoring`, the loss, and the number of examples."""
        raise NotImplementedError

    def per_example(self, rows: Tensor) -> dict[str, Tensor]:
        """For each score that is a mean over the examples, their values."""
        return {}

    def per_class(self, rows: Tensor, classes: tuple[str, ...]) -> dict[str, dict[str, float]]:
        """Scores of the classes, which a run's result keeps."""
        return {}

    def objective(self, train: TrainConfig) -> Objective:
        return lambda forward, batch: self.loss(forward(batch.inputs).float(), batch.targets, train)


def columns(*each: Tensor) -> Tensor:
    """Tallies, and then a 1, which counts the examples."""
    stacked = torch.column_stack([column.float() for column in each])
    return torch.nn.functional.pad(stacked, (0, 1), value=1)
