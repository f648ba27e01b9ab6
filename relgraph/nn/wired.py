"""Linear and convolution layers that keep only the weights which a graph allows."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.errors import InputError
from relgraph.graphs.wiring import Wiring


class WiredLayer(nn.Module):
    """Holds live weights only, so no optimiser or checkpoint ever sees a dead one.

    `live` has a row for each live connection, ordered by output and then by input channel: it is
    `weight[mask]`. That layout belongs to no kernel, and is the one that checkpoints store.
    """

    connections: Tensor
    graph_digest: Tensor

    def __init__(
        self, inputs: int, outputs: int, kernel: tuple[int, ...], wiring: Wiring, bias: bool
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.kernel = inputs, outputs, kernel
        connections = torch.from_numpy(np.flatnonzero(wiring.mask(inputs, outputs)))
        self.live = nn.Parameter(torch.zeros(len(connections), *kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.register_buffer("connections", connections, persistent=False)
        digest = list(bytes.fromhex(wiring.graph.digest))
        self.register_buffer("graph_digest", torch.tensor(digest, dtype=torch.uint8))
        self.register_load_state_dict_pre_hook(_refuse_other_graph)

    def scatter_at_random(self, seed: int) -> None:
        """Keep as many single weights, but anywhere. No graph gives these, so they are saved."""
        rng = np.random.default_rng(seed)
        places = np.sort(rng.choice(self.dense_size, self.live.numel(), replace=False))
        self.live = nn.Parameter(torch.zeros(len(places)))
        self.register_buffer("connections", torch.from_numpy(places))
        self.graph_digest = self.graph_digest ^ torch.tensor(
            list(seed.to_bytes(8)), dtype=torch.uint8
        )

    @property
    def dense_size(self) -> int:
        return self.outputs * self.inputs * math.prod(self.kernel)

    @property
    def weight(self) -> Tensor:
        """The weights as a dense layer holds them, with zeros for the dead ones."""
        unit = self.live.shape[1:]
        dense = self.live.new_zeros(self.dense_size // unit.numel(), *unit)
        dense.index_copy_(0, self.connections, self.live)
        return dense.view(self.outputs, self.inputs, *self.kernel)

    def as_stock(self) -> nn.Linear | nn.Conv2d:
        """torch's own layer, with the same weights."""
        with torch.device("meta"):
            layer = self._empty_stock()
        layer.weight, layer.bias = nn.Parameter(self.weight.detach()), self.bias
        return layer

    def _empty_stock(self) -> nn.Linear | nn.Conv2d:
        raise NotImplementedError

    def extra_repr(self) -> str:
        share = self.live.numel() / self.dense_size
        return f"{self.inputs}, {self.outputs}, live={share:.1%}"


class WiredLinear(WiredLayer):
    def __init__(self, inputs: int, outputs: int, wiring: Wiring, bias: bool = False) -> None:
        super().__init__(inputs, outputs, (), wiring, bias)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def _empty_stock(self) -> nn.Linear:
        return nn.Linear(self.inputs, self.outputs)


class WiredConv(WiredLayer):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int,
        wiring: Wiring,
        bias: bool = False,
    ) -> None:
        super().__init__(inputs, outputs, (kernel, kernel), wiring, bias)
        self.stride = stride

    def forward(self, maps: Tensor) -> Tensor:
        return F.conv2d(maps, self.weight, self.bias, self.stride, self.kernel[0] // 2)

    def _empty_stock(self) -> nn.Conv2d:
        side = self.kernel[0]
        return nn.Conv2d(self.inputs, self.outputs, side, self.stride, side // 2)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel={self.kernel}, stride={self.stride}"


def _refuse_other_graph(layer: WiredLayer, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Two graphs can have equally many live weights, so the shapes alone would not tell."""
    stored = state.get(f"{prefix}graph_digest")
    if stored is not None and stored.tolist() != layer.graph_digest.tolist():
        raise InputError(f"the weights of {prefix.rstrip('.')} were trained with another graph")
