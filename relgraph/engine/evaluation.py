"""Scores a model on held-out images."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.data.batches import Batch


class Scores(NamedTuple):
    top1_err: float
    top5_err: float
    """In percent, like `top1_err`; 0 with five classes or fewer."""
    test_loss: float


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[Batch]) -> Scores:
    model.eval()
    rows = torch.cat([_per_image(model(batch.images), batch.labels) for batch in batches])
    top1_misses, top5_misses, loss = rows.cpu().double().sum(dim=0).tolist()
    return Scores(100 * top1_misses / len(rows), 100 * top5_misses / len(rows), loss / len(rows))


def _per_image(logits: Tensor, labels: Tensor) -> Tensor:
    """A row for each image: whether top-1 misses, whether top-5 misses, and the loss."""
    logits = logits.float()
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    loss = F.cross_entropy(logits, labels, reduction="none")
    return torch.stack([(~hits[:, 0]).float(), (~hits.any(dim=1)).float(), loss], dim=1)
