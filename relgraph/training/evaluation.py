"""Scores a model on held-out examples, never in mixed precision."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from relgraph.loaders.batches import Batch
from relgraph.training.cuda_graphs import CudaGraphs
from relgraph.training.distributed.world import ALONE, World
from relgraph.training.problems import IMAGE_CLASSIFICATION
from relgraph.training.problems.problem import Problem


def evaluate(
    model: nn.Module, batches: Iterable[Batch], problem: Problem = IMAGE_CLASSIFICATION
) -> dict[str, float]:
    return problem.scores(tallies(model, batches, problem))


@torch.no_grad()
def tallies(
    model: nn.Module,
    batches: Iterable[Batch],
    problem: Problem,
    world: World = ALONE,
    graphs: CudaGraphs | None = None,
) -> Tensor:
    """A row for each example of all ranks, in order."""

    def tally(inputs: Tensor, targets: Tensor) -> Tensor:
        return problem.tally(model(inputs), targets)

    model.eval()
    graphs = graphs if problem.can_replay else None
    rows = [graphs.call(model, tally, **b._asdict()) if graphs else tally(*b) for b in batches]
    return world.collect(torch.cat(rows).cpu() if rows else torch.zeros(0))
