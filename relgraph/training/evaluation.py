"""Scores a model on held-out examples, never in mixed precision."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from relgraph.loaders.batches import Batch
from relgraph.training.cuda_graphs import CudaGraphs
from relgraph.training.distributed.world import ALONE, World
from relgraph.training.problems import PROBLEM


@torch.no_grad()
def evaluate(
    model: nn.Module,
    batches: Iterable[Batch],
    world: World = ALONE,
    graphs: CudaGraphs | None = None,
) -> dict[str, float]:
    """Over the examples of all ranks, of which some may have none."""

    def tally(inputs: Tensor, targets: Tensor) -> Tensor:
        return PROBLEM.tally(model(inputs), targets)

    model.eval()
    rows = [graphs.call(model, tally, **b._asdict()) if graphs else tally(*b) for b in batches]
    own = torch.cat(rows).cpu() if rows else torch.zeros(0, PROBLEM.tallies)
    return PROBLEM.scores(world.sum(own.double().sum(dim=0)))
