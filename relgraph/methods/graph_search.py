"""Learning a graph."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from relgraph.common.arguments import public
from relgraph.common.errors import InputError
from relgraph.common.problems import IMAGE_CLASSIFICATION, LOSS
from relgraph.common.seeding import keyed_seed
from relgraph.config.checks import check_batch_splits
from relgraph.config.schema import Config, Length, updated
from relgraph.datasets.dataset import Dataset
from relgraph.fits import fit as fit_config
from relgraph.fitting.fitted import Fit
from relgraph.graphs.generators import erdos_renyi, strongest_connected
from relgraph.graphs.graph import Graph, channel_owners
from relgraph.loaders.batches import Batch, RawBatch, TrainBatches
from relgraph.loaders.loader import Loader
from relgraph.loaders.reading import portions, read_dataset
from relgraph.models.structures import wired_by
from relgraph.nn.build import build
from relgraph.nn.rewiring import unwire
from relgraph.nn.wired import WiredLayer
from relgraph.training.criteria import evaluate
from relgraph.training.learner import Learner
from relgraph.training.loop import Diverged, Progress, Sink, unsaved_loop
from relgraph.training.runtime import pick_device, seed_torch, training_setup

FINAL_TEMPERATURE = 0.2
BISECTIONS = 24


class Gates:
    """A score for each pair of nodes. The gates always add up to the budget of `edges`."""

    def __init__(self, nodes: int, edges: int, device: torch.device) -> None:
        self.nodes, self.edges = nodes, edges
        self.pairs = tuple(torch.triu_indices(nodes, nodes, 1).to(device))
        self.scores = torch.zeros(len(self.pairs[0]), device=device, requires_grad=True)
        self.matrix = self.opened(1).detach()

    def opened(self, temperature: float, *, drawn: bool = False) -> Tensor:
        """Nodes × nodes, with the self-loops at 1.

        In training they are `drawn` with logistic noise. Weights could make up for a gate that is
        steadily half shut, but not for one that flickers, so an edge that matters must open.
        """
        noise = torch.rand_like(self.scores).logit(1e-6) if drawn else 0
        logits = (self.scores + noise) / temperature
        with torch.no_grad():
            low, high = logits.min() - 20, logits.max() + 20
            for _ in range(BISECTIONS):
                middle = (low + high) / 2
                is_low = torch.sigmoid(logits - middle).sum() > self.edges
                low, high = middle.where(is_low, low), high.where(is_low, middle)
        # A Newton step gives the threshold its gradient: what opens one gate closes the others.
        gates = torch.sigmoid(logits - low)
        slope = (gates * (1 - gates)).sum().detach().clamp(min=1e-6)
        gates = torch.sigmoid(logits - low - (gates.sum() - gates.sum().detach()) / slope)
        return self.symmetric(gates) + torch.eye(self.nodes, device=gates.device)

    def symmetric(self, values: Tensor) -> Tensor:
        upper = values.new_zeros(self.nodes, self.nodes).index_put(self.pairs, values)
        return upper + upper.T


class _Gated(nn.Module):
    def __init__(self, gates: Gates, layer: WiredLayer) -> None:
        super().__init__()
        self.gates = gates
        self.targets, self.sources = (
            torch.from_numpy(channel_owners(width, gates.nodes)).to(layer.live.device)
            for width in (layer.outputs, layer.inputs)
        )

    def forward(self, weight: Tensor) -> Tensor:
        gates = self.gates.matrix.index_select(0, self.targets).index_select(1, self.sources)
        return weight * gates.view(*gates.shape, *[1] * (weight.dim() - 2))


class GateLearner(Learner):
    """`model` is wired by the complete graph. Each step on the weights is followed by one on the
    gates, which sharpen until the last of `steps`."""

    def __init__(
        self, model: nn.Module, config: Config, gates: Gates, batches: Iterator[Batch], steps: int
    ) -> None:
        def gated(layer: WiredLayer) -> nn.Module:
            dense: nn.Module = layer.to_dense()
            parametrize.register_parametrization(dense, "weight", _Gated(gates, layer))
            return dense

        unwire(model, gated)
        super().__init__(model, config.optim, config.train)
        self.gates, self.batches, self.steps, self.steps_done = gates, batches, steps, 0
        self.warmup_steps = round(config.search.warmup * steps)
        self.gate_optimizer = torch.optim.Adam([gates.scores], config.search.lr)

    def step(self, batch: Batch | RawBatch, lr: float, seed: int) -> Tensor:
        share = max(0, self.steps_done - self.warmup_steps) / max(1, self.steps - self.warmup_steps)
        gates, temperature = self.gates, FINAL_TEMPERATURE**share
        seed_torch(keyed_seed(seed, "gates"), self.device)
        gates.matrix = gates.opened(temperature, drawn=True).detach()
        loss = super().step(batch, lr, seed)
        self.steps_done += 1
        if self.steps_done > self.warmup_steps:
            gates.matrix = gates.opened(temperature, drawn=True)
            self.gate_optimizer.zero_grad()
            self.loss(next(self.batches)).backward(inputs=[gates.scores])
            self.gate_optimizer.step()
        gates.matrix = gates.opened(temperature).detach()
        return loss


@public
def search(config: Config) -> Graph:
    """Learn a connected graph with the nodes and the density that the config's `RGRAPH` keys give.

    `RGRAPH.SEED_GRAPH` seeds the search.
    """
    config, rgraph = _checked(config), config.rgraph
    chance = erdos_renyi(rgraph.group_num, rgraph.sparsity, rgraph.seed_graph)
    nodes, edges = chance.nodes, len(chance.edges)
    if not nodes - 1 <= edges < math.comb(nodes, 2):
        raise InputError(
            f"RGRAPH.SPARSITY gives {edges} edges, but a search over {nodes} nodes needs from "
            f"{nodes - 1} to {math.comb(nodes, 2) - 1}"
        )
    # The widths are those that any graph of this density is fitted to.
    fit, device = fit_config(config, chance), pick_device(config.device)
    if fit.data.problem != IMAGE_CLASSIFICATION:
        raise InputError("a search learns its graph from image classification only")
    gates = Gates(nodes, edges, device)
    with training_setup(device, config):
        _learn(fit, gates, keyed_seed(rgraph.seed_graph, "search"), device)
    scores = gates.symmetric(gates.scores.detach()).cpu().numpy()
    return strongest_connected(scores, edges, rgraph.name or f"learned-{rgraph.seed_graph}")


def _checked(config: Config) -> Config:
    unsupported = {
        "RGRAPH.ENABLED": config.rgraph.enabled is False,
        "RGRAPH.DIRECTED": config.rgraph.directed,
        "RGRAPH.FILE": config.rgraph.file,
        "RGRAPH.CONTROL": config.rgraph.control != "none",
        "RGRAPH.KEEP_GRAPH": not config.rgraph.keep_graph,
        "TRAIN.WEIGHTS": config.train.weights,
        "DISTILL.TEACHER": config.distill.teacher,
        "NUM_GPUS": config.num_gpus > 1,
        "MODEL.PARAMETERIZATION": config.model.parameterization != "paper",
    }
    for name in (name for name, is_set in unsupported.items() if is_set):
        raise InputError(f"a search learns one undirected graph, alone and anew; unset {name}")
    check_batch_splits(config, 1)
    plain = {"OPTIM.EMA_DECAY": 0, "TRAIN.COMPILE": False, "TRAIN.CUDA_GRAPHS": False}
    return updated(config, plain)


def _learn(fit: Fit, gates: Gates, seed: int, device: torch.device) -> None:
    config = fit.given
    for_weights, for_gates = _portions(fit, read_dataset(config, fit.data))
    loader = Loader(
        updated(config, {"TRAIN.PORTION": 1, "TRAIN.VALIDATE": False}), fit.data, device
    )
    data = loader.data(for_weights)
    others = loader.data(for_gates).train
    assert isinstance(others, TrainBatches)
    assert isinstance(data.train, TrainBatches)
    others = replace(others, normalize=data.train.normalize)
    gate_seed = keyed_seed(seed, "gates")
    gate_batches = (b for epoch in itertools.count() for b in others.epoch(gate_seed, epoch))

    complete = wired_by([Graph(np.ones((gates.nodes,) * 2))])
    model = build(fit.model, complete, config.bn, seed).to(device)
    steps = Length(config.optim, len(data.train)).steps
    learner = GateLearner(model, config, gates, gate_batches, steps)
    sinks = [_Printer(gates)] if config.log_dest == "stdout" else []
    try:
        unsaved_loop(
            learner, data.train, seed, lambda _: evaluate(model, data.test or ()), sinks
        ).run()
    except Diverged as error:
        raise InputError(f"the search diverged: {error}; lower OPTIM.BASE_LR") from None


def _portions(fit: Fit, dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Both are scored on the gates' images."""
    config = fit.given
    train, _ = portions(config, fit.data, dataset)
    parts = train.divided(1 - config.search.portion, config.data.split_seed)
    if (fewest := min(map(len, parts))) < config.train.batch_size:
        raise InputError(
            f"SEARCH.PORTION {config.search.portion:g} leaves {fewest} images on one side, fewer "
            f"than TRAIN.BATCH_SIZE ({config.train.batch_size}); change either"
        )
    weights, gates = (
        replace(dataset, train=part, test=parts[1], validation=None) for part in parts
    )
    return weights, gates


class _Printer(Sink):
    def __init__(self, gates: Gates) -> None:
        self.gates = gates

    def on_epoch(self, progress: Progress) -> None:
        record, values = progress.history[-1], self.gates.matrix[self.gates.pairs]
        if record["epoch"] and LOSS in record:
            settled = values.topk(self.gates.edges).values.mean()
            lead = IMAGE_CLASSIFICATION.scoring.lead.show(
                record[IMAGE_CLASSIFICATION.scoring.lead.name]
            )
            print(
                f"epoch {record['epoch']}: loss {record['train_loss']:.4f}, error on the gates' "
                f"images {lead}, the leading gates are {settled:.0%} open",
                flush=True,
            )
