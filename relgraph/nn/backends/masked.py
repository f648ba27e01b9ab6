"""The reference: torch's own operators on a dense weight with zeros."""

import platform
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.common.processor import has_amx, has_bf16
from relgraph.nn.backends.base import Backend, Operands, Shape, Workload
from relgraph.nn.layout import Blocks, Window, places_of


class Masked(Backend):
    def indices(self, blocks: Blocks, shape: Shape) -> tuple[Tensor, ...]:
        return (places_of(blocks.mask(shape.inputs, shape.outputs), shape.connections),)

    def linear(self, layer: Operands, features: Tensor) -> Tensor:
        return F.linear(features, layer.weight, layer.bias)

    def conv2d(self, layer: Operands, maps: Tensor, window: Window) -> Tensor:
        return F.conv2d(maps, layer.weight, layer.bias, *window[1:])


def time_on_cpu(shape: Shape, work: Workload) -> float:
    """Of a forward and backward pass, in units of one dense multiply-add."""
    dense, columns = shape.inputs * shape.outputs * shape.taps, work.batch * work.pixels
    products = dense * columns / dense_speedup(work.dtype)
    return products + 70 * dense + 40 * (shape.inputs + shape.outputs) * columns


@cache
def dense_speedup(dtype: torch.dtype) -> float:
    """Of matrix units that the kernel does not use. These follow their peak rates, unmeasured."""
    if platform.system() == "Darwin" or (dtype == torch.bfloat16 and has_amx()):
        return 8
    return 2.5 if dtype == torch.bfloat16 and has_bf16() else 1
