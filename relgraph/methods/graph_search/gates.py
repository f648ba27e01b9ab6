"""A learner that also learns a gate for every edge, by a second optimiser on other images."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from relgraph.common.seeding import keyed_seed
from relgraph.config.schema import Config
from relgraph.graphs.wiring import channel_owners
from relgraph.loaders.batches import Batch, RawBatch
from relgraph.nn.rewiring import unwire
from relgraph.nn.wired import WiredLayer
from relgraph.training.learner import Learner
from relgraph.training.runtime import seed_torch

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
