"""What a learner minimises."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.loaders.batches import Batch

Forward = Callable[[Tensor], Tensor]
Objective = Callable[[Forward, Batch], Tensor]


@dataclass(frozen=True)
class CrossEntropy:
    label_smoothing: float = 0.0

    def __call__(self, forward: Forward, batch: Batch) -> Tensor:
        logits = forward(batch.images).float()
        return F.cross_entropy(logits, batch.labels, label_smoothing=self.label_smoothing)


@dataclass(frozen=True)
class Distillation:
    """Hinton, Vinyals and Dean (2015). The squared temperature keeps the gradients' size."""

    teacher: Forward
    temperature: float
    weight: float
    label_smoothing: float = 0.0

    def __call__(self, forward: Forward, batch: Batch) -> Tensor:
        logits, taught = forward(batch.images).float(), self.teacher(batch.images).float()
        ours, theirs = (F.log_softmax(each / self.temperature, dim=1) for each in (logits, taught))
        soft = F.kl_div(ours, theirs, reduction="batchmean", log_target=True) * self.temperature**2
        hard = F.cross_entropy(logits, batch.labels, label_smoothing=self.label_smoothing)
        return torch.lerp(hard, soft, self.weight)


def entropy(forward: Forward, batch: Batch) -> Tensor:
    """Of the predictions. It needs no labels."""
    logs = F.log_softmax(forward(batch.images).float(), dim=1)
    return -(logs.exp() * logs).sum(dim=1).mean()
