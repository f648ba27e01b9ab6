"""What a problem is: its batches, its loss and its scores."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from relgraph.config.schema import TrainConfig
from relgraph.datasets.dataset import Dataset
from relgraph.loaders.batches import Batch
from relgraph.loaders.loader import Data, Loader

Forward = Callable[[Tensor], Tensor]
Objective = Callable[[Forward, Batch], Tensor]
"""What a learner minimises."""


class Problem(Protocol):
    tallies: int
    """The columns of `tally`."""

    def batches(self, loader: Loader, dataset: Dataset) -> Data: ...

    def objective(self, train: TrainConfig) -> Objective: ...

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A row for each example. Their sum decides the scores, over any batches and ranks."""

    def scores(self, totals: Tensor) -> dict[str, float]:
        """Those of its `Scoring`, the loss, and the number of examples."""

    def per_example(self, rows: Tensor) -> dict[str, Tensor]:
        """For each score that is a mean over the examples, their values."""
