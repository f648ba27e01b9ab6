"""What a learner minimises."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from relgraph.data.batches import Batch

Forward = Callable[[Tensor], Tensor]
Objective = Callable[[Forward, Batch], Tensor]


@dataclass(frozen=True)
class CrossEntropy:
    label_smoothing: float = 0.0

    def __call__(self, forward: Forward, batch: Batch) -> Tensor:
        logits = forward(batch.images).float()
        return F.cross_entropy(logits, batch.labels, label_smoothing=self.label_smoothing)
