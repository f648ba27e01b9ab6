"""Wired layers from stock operators, on any device: gather each node's inputs, then multiply.

Every node is padded with zero weights to the size of the largest.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.nn.layout import Blocks, Window, places_of, scattered

GROUP_MULTIPLE = 8
"""Grouped convolutions have fast kernels only for such numbers of channels."""


class Padding(NamedTuple):
    """The most outputs and the most inputs that any node has."""

    rows: int
    columns: int

    @classmethod
    def of(cls, blocks: Blocks, multiple: int) -> "Padding":
        targets, sources = blocks.edges.T
        reads = torch.bincount(targets, blocks.input_starts.diff()[sources])
        largest = (int(sizes.max()) for sizes in (blocks.output_starts.diff(), reads))
        return cls(*(-(-size // multiple) * multiple for size in largest))


class Indices(NamedTuple):
    sources: Tensor
    """The input channel in each column of each node."""
    weights: Tensor
    """The place of each live connection among nodes × rows × columns."""
    results: Tensor
    """The place of each output among nodes × rows."""

    @classmethod
    def of(
        cls, blocks: Blocks, padding: Padding, inputs: int, outputs: int, live: int
    ) -> "Indices":
        reads = F.pad(blocks.reads(inputs), (0, max(0, padding.columns - inputs)))
        sources = reads.byte().argsort(dim=1, descending=True, stable=True)[:, : padding.columns]
        is_row = torch.arange(padding.rows, device="cpu") < blocks.output_starts.diff()[:, None]
        is_weight = is_row[:, :, None] & reads.gather(1, sources)[:, None, :]
        return cls(
            sources.flatten() % inputs, places_of(is_weight, live), places_of(is_row, outputs)
        )


def linear(features: Tensor, live: Tensor, indices: Indices, padding: Padding) -> Tensor:
    nodes = len(indices.sources) // padding.columns
    weights = scattered(live, indices.weights, nodes * padding.rows, padding.columns)
    # With channels first, each index moves a whole row.
    sources = features.T.contiguous().index_select(0, indices.sources)
    products = weights.view(nodes, *padding) @ sources.view(nodes, padding.columns, len(features))
    return products.flatten(0, 1).index_select(0, indices.results).T.contiguous()


def convolve(
    maps: Tensor, live: Tensor, indices: Indices, padding: Padding, window: Window
) -> Tensor:
    nodes = len(indices.sources) // padding.columns
    weights = scattered(live, indices.weights, nodes * padding.rows, padding.columns)
    products = F.conv2d(maps.index_select(1, indices.sources), weights, None, *window[1:], nodes)
    return products.index_select(1, indices.results)
