"""These types tell every back end where a wired layer's live weights lie."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relgraph.graphs.graph import Wiring, channel_owners

Pair = tuple[int, int]


class Window(NamedTuple):
    """A window says how a convolution slides, down and across. The default is a linear layer."""

    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def numbers(self) -> list[int]:
        return [number for pair in self for number in pair]

    def output_size(self, height: int, width: int) -> Pair:
        down, across = (
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, padding, dilation in zip((height, width), *self, strict=True)
        )
        return down, across


class Blocks(NamedTuple):
    """Each node owns a range of inputs and of outputs, and each edge is a dense block of weights.

    The tensors are small, and stay on the CPU.
    """

    input_starts: Tensor  # Each node's first channel, and then the number of channels.
    output_starts: Tensor
    edges: Tensor  # Sorted (target, source) pairs, with every self-loop.

    @classmethod
    def of(cls, wiring: Wiring, inputs: int, outputs: int) -> "Blocks":
        nodes = wiring.graph.nodes
        starts = (
            np.searchsorted(channel_owners(width, nodes), np.arange(nodes + 1))
            for width in (inputs, outputs)
        )
        return cls(*map(torch.from_numpy, (*starts, wiring.edges)))

    @property
    def nodes(self) -> int:
        return len(self.input_starts) - 1

    def reads(self, inputs: int) -> Tensor:
        """Return a nodes × inputs matrix that is true for the channels that a node reads."""
        links = torch.zeros(self.nodes, self.nodes, dtype=torch.bool, device="cpu")
        links[self.edges[:, 0], self.edges[:, 1]] = True
        return links.repeat_interleave(self.input_starts.diff(), dim=1, output_size=inputs)

    def mask(self, inputs: int, outputs: int) -> Tensor:
        """Return an outputs × inputs matrix that is true for the live connections."""
        rows = self.output_starts.diff()
        return self.reads(inputs).repeat_interleave(rows, dim=0, output_size=outputs)


class Padding(NamedTuple):
    """Padded nodes have as many rows (outputs) and columns (inputs) as the largest one needs."""

    rows: int
    columns: int

    @classmethod
    def of(cls, blocks: Blocks, multiple: int) -> "Padding":
        targets, sources = blocks.edges.T
        reads = torch.bincount(targets, blocks.input_starts.diff()[sources])
        largest = (int(sizes.max()) for sizes in (blocks.output_starts.diff(), reads))
        return cls(*(-(-size // multiple) * multiple for size in largest))


def places_of(mask: Tensor, count: int) -> Tensor:
    """Return the flat indices of the `count` true entries. Unlike `nonzero`, this can be traced."""
    return torch.nonzero_static(mask.flatten(), size=count).flatten()


def scattered(live: Tensor, places: Tensor, *shape: int) -> Tensor:
    """Return a matrix of this shape, with the rows of `live` at flat `places` and else zeros."""
    unit = live.shape[1:]
    dense = live.new_zeros(shape[0] * shape[1], *unit).index_copy_(0, places, live)
    return dense.view(*shape, *unit)
