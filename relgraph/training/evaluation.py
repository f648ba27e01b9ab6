"""Scores a model on held-out examples, never in mixed precision."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from relgraph.loaders.batches import Batch
from relgraph.training.criteria import CROSS_ENTROPY, Criterion
from relgraph.training.cuda_graphs import CudaGraphs
from relgraph.training.ranks import ALONE, World


def evaluate(
    model: nn.Module, batches: Iterable[Batch], criterion: Criterion = CROSS_ENTROPY
) -> dict[str, float]:
    return criterion.scores(tallies(model, batches, criterion))


@torch.no_grad()
def tallies(
    model: nn.Module,
    batches: Iterable[Batch],
    criterion: Criterion,
    world: World = ALONE,
    graphs: CudaGraphs | None = None,
) -> Tensor:
    """A row for each example of all ranks, in order."""

    def tally(inputs: Tensor, targets: Tensor) -> Tensor:
        return criterion.tally(model(inputs), targets)

    model.eval()
    graphs = graphs if criterion.can_replay else None
    rows = [graphs.call(model, tally, **b._asdict()) if graphs else tally(*b) for b in batches]
    return world.collect(torch.cat(rows).cpu() if rows else torch.zeros(0))


@torch.no_grad()
def update_norm_statistics(
    model: nn.Module, batches: Iterable[Batch], world: World = ALONE
) -> None:
    """Give every norm the mean and variance of its inputs over all ranks' equal batches.

    Norms use each batch's own statistics meanwhile, as in training; dropout is off.
    """
    moments: dict[nn.Module, list[Tensor]] = defaultdict(list)
    values_per_batch: dict[nn.Module, int] = {}

    def observe(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features = inputs[0].float()
        axes = [0, *range(2, features.dim())]
        moments[norm].append(torch.stack(torch.var_mean(features, axes, correction=0)))
        values_per_batch[norm] = features.numel() // features.shape[1]

    norms = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]
    model.eval()
    if not norms:
        return
    with ExitStack() as undo:
        for norm in norms:
            undo.enter_context(norm.register_forward_pre_hook(observe))
            undo.callback(setattr, norm, "track_running_stats", True)
            undo.callback(norm.eval)
            norm.train().track_running_stats = False
        for batch in batches:
            model(batch.inputs)

    for observed, seen in moments.items():
        variances, means = world.gather(torch.stack(seen).cpu()).unbind(dim=1)
        count = len(means) * values_per_batch[observed]
        variance = variances.mean(dim=0) + means.var(dim=0, correction=0)
        observed.get_buffer("running_mean").copy_(means.mean(dim=0))
        observed.get_buffer("running_var").copy_(variance * (count / (count - 1)))
