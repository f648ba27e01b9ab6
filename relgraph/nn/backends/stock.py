"""These two back ends use only torch's own operators, so they run on any device.

`masked` multiplies by a dense weight with zeros, and is the reference for all others. `gather`
collects each node's inputs, pads all nodes to one size, and does one grouped product.
"""

import platform
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.common.system import has_amx, has_bf16
from relgraph.nn.backends.base import Backend, Operands, Shape, Workload
from relgraph.nn.layout import Blocks, Window, places_of, scattered

GROUP_MULTIPLE = 8
"""Grouped convolutions have fast kernels only for multiples of this number of channels."""


class Masked(Backend):
    def indices(self, blocks: Blocks, shape: Shape) -> tuple[Tensor, ...]:
        return (places_of(blocks.mask(shape.inputs, shape.outputs), shape.connections),)

    def linear(self, layer: Operands, features: Tensor) -> Tensor:
        return F.linear(features, layer.weight, layer.bias)

    def conv2d(self, layer: Operands, maps: Tensor, window: Window) -> Tensor:
        return F.conv2d(maps, layer.weight, layer.bias, *window[1:])


def time_on_cpu(shape: Shape, work: Workload) -> float:
    """Estimate the time of `masked` for a forward and backward pass, in dense multiply-adds."""
    dense, columns = shape.inputs * shape.outputs * shape.taps, work.batch * work.pixels
    products = dense * columns / dense_speedup(work.dtype)
    return products + 70 * dense + 40 * (shape.inputs + shape.outputs) * columns


@cache
def dense_speedup(dtype: torch.dtype) -> float:
    """Estimate, from peak rates, what torch gains by matrix units that our kernel does not use."""
    if platform.system() == "Darwin" or (dtype == torch.bfloat16 and has_amx()):
        return 8
    return 2.5 if dtype == torch.bfloat16 and has_bf16() else 1


class Indices(NamedTuple):
    sources: Tensor  # The input channel in each column of each node.
    weights: Tensor  # The place of each live connection among nodes × rows × columns.
    results: Tensor  # The place of each output among nodes × rows.


class Gather(Backend):
    def relative_time(self, shape: Shape, work: Workload) -> float | None:
        if work.device != "cpu":
            return None
        sources, columns = shape.nodes * shape.padding.columns, work.batch * work.pixels
        padded = sources * shape.padding.rows * shape.taps
        products = padded * (columns / dense_speedup(work.dtype) + 180)
        time = products + 70 * (sources + shape.inputs + shape.outputs) * columns + 7e6
        return time / time_on_cpu(shape, work)

    def indices(self, blocks: Blocks, shape: Shape) -> Indices:
        (rows, columns), inputs = shape.padding, shape.inputs
        reads = F.pad(blocks.reads(inputs), (0, max(0, columns - inputs)))
        sources = reads.byte().argsort(dim=1, descending=True, stable=True)[:, :columns]
        is_row = torch.arange(rows, device="cpu") < blocks.output_starts.diff()[:, None]
        is_weight = is_row[:, :, None] & reads.gather(1, sources)[:, None, :]
        weights, results = places_of(is_weight, shape.connections), places_of(is_row, shape.outputs)
        return Indices(sources.flatten() % inputs, weights, results)

    def _linear(self, layer: Operands, rows: Tensor) -> Tensor:
        indices, weights = _padded(layer)
        nodes, padding = layer.shape.nodes, layer.shape.padding
        # With channels first, each index moves a whole row.
        sources = rows.T.contiguous().index_select(0, indices.sources)
        products = weights.view(nodes, *padding) @ sources.view(nodes, padding.columns, len(rows))
        return products.flatten(0, 1).index_select(0, indices.results).T.contiguous()

    def _conv2d(self, layer: Operands, maps: Tensor, window: Window) -> Tensor:
        indices, weights = _padded(layer)
        sources = maps.index_select(1, indices.sources)
        products = F.conv2d(sources, weights, None, *window[1:], layer.shape.nodes)
        return products.index_select(1, indices.results)


def _padded(layer: Operands) -> tuple[Indices, Tensor]:
    indices, (rows, columns) = Indices(*layer.indices("gather")), layer.shape.padding
    return indices, scattered(layer.live, indices.weights, layer.shape.nodes * rows, columns)
