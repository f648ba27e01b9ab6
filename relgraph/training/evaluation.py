"""Scores a model on held-out examples, never in mixed precision."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from relgraph.loaders.batches import Batch
from relgraph.training.cuda_graphs import CudaGraphs
from relgraph.training.distributed.world import ALONE, World
from relgraph.training.problems import PROBLEM


def evaluate(
    model: nn.Module,
    batches: Iterable[Batch],
    world: World = ALONE,
    graphs: CudaGraphs | None = None,
) -> dict[str, float]:
    return scores_of(tallies(model, batches, graphs), world)


@torch.no_grad()
def tallies(model: nn.Module, batches: Iterable[Batch], graphs: CudaGraphs | None) -> Tensor:
    """A row for each of this rank's examples."""

    def tally(inputs: Tensor, targets: Tensor) -> Tensor:
        return PROBLEM.tally(model(inputs), targets)

    model.eval()
    rows = [graphs.call(model, tally, **b._asdict()) if graphs else tally(*b) for b in batches]
    return torch.cat(rows).cpu() if rows else torch.zeros(0, PROBLEM.tallies)


def scores_of(own: Tensor, world: World) -> dict[str, float]:
    """Over the examples of all ranks, of which some may have none."""
    return PROBLEM.scores(world.sum(own.double().sum(dim=0)))
