"""Scores a model on held-out images, never in mixed precision."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.loaders.batches import Batch
from relgraph.training.cuda_graphs import CudaGraphs
from relgraph.training.distributed.world import ALONE, World


class Scores(NamedTuple):
    top1_err: float
    top5_err: float
    """In percent, like `top1_err`; 0 with five classes or fewer."""
    test_loss: float
    images: int

    @classmethod
    def of(cls, totals: Tensor) -> "Scores":
        """From a sum of the rows that `score_images` gives."""
        top1_misses, top5_misses, loss, count = totals.tolist()
        return cls(100 * top1_misses / count, 100 * top5_misses / count, loss / count, round(count))


@torch.no_grad()
def evaluate(
    model: nn.Module,
    batches: Iterable[Batch],
    world: World = ALONE,
    graphs: CudaGraphs | None = None,
) -> Scores:
    """Over the images of all ranks, of which some may have none."""

    def score(images: Tensor, labels: Tensor) -> Tensor:
        return score_images(model(images), labels)

    model.eval()
    rows = [graphs.call(model, score, **b._asdict()) if graphs else score(*b) for b in batches]
    own = torch.cat(rows).cpu() if rows else torch.zeros(0, 4)
    return Scores.of(world.sum(own.double().sum(dim=0)))


def score_images(logits: Tensor, labels: Tensor) -> Tensor:
    """A row for each image: whether top-1 misses, whether top-5 misses, the loss, and a 1."""
    misses = logits.topk(min(5, logits.shape[1])).indices != labels[:, None]
    loss = F.cross_entropy(logits, labels, reduction="none")
    columns = [misses[:, 0], misses.all(dim=1), loss, torch.ones_like(loss)]
    return torch.stack([column.float() for column in columns], dim=1)
