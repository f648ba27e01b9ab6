"""The factors of low-rank and Monarch layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.nn.backends import BACKENDS, cpu
from relgraph.nn.backends.base import product_type
from relgraph.nn.layout import Blocks, Window
from relgraph.nn.tracing import is_traced

MIN_BATCH, MAX_CHANNELS = 16, 64
"""For the CPU kernel. oneDNN pads a group's channels to whole vectors, which costs narrow ones."""


class BlockConv(nn.Conv2d):
    """A grouped convolution is one that is wired by a graph without edges."""

    backend = "auto"

    def forward(self, maps: Tensor) -> Tensor:
        if not self._suits_the_kernel(maps):
            return super().forward(maps)
        nodes = torch.arange(self.groups + 1)
        starts = (nodes * (width // self.groups) for width in (self.in_channels, self.out_channels))
        blocks = Blocks(next(starts), next(starts), nodes[:-1, None].repeat(1, 2))
        pairs: Any = self.kernel_size, self.stride, self.padding, self.dilation
        live = self.weight.flatten(0, 1)
        return cpu.convolve(maps, live, self.out_channels, blocks, Window(*pairs))

    def _suits_the_kernel(self, maps: Tensor) -> bool:
        return (
            self.backend in ("auto", "kernel")
            and not is_traced(maps)
            and not BACKENDS["kernel"].obstacle(maps.device.type)
            and product_type(maps) == torch.float32
            and maps.dim() == 4
            and len(maps) >= MIN_BATCH
            and maps.shape[1] == self.in_channels
            and min(self.in_channels, self.out_channels) <= MAX_CHANNELS * self.groups
            and self.padding_mode == "zeros"
            and not isinstance(self.padding, str)
        )


class BlockLinear(nn.Module):
    """Block-diagonal, with the weight of a grouped convolution."""

    def __init__(self, inputs: int, outputs: int, blocks: int) -> None:
        super().__init__()
        self.weight, self.blocks = nn.Parameter(torch.empty(outputs, inputs // blocks)), blocks

    def forward(self, features: Tensor) -> Tensor:
        if self.blocks == 1:
            return F.linear(features, self.weight)
        outputs, inputs = self.weight.shape
        rows = features.reshape(-1, self.blocks, inputs).transpose(0, 1)
        result = torch.bmm(rows, self.weight.view(self.blocks, -1, inputs).transpose(1, 2))
        return result.transpose(0, 1).reshape(*features.shape[:-1], outputs)

    def extra_repr(self) -> str:
        outputs, inputs = self.weight.shape
        return f"{inputs * self.blocks}, {outputs}, blocks={self.blocks}"


class Shuffle(nn.Module):
    """Deals each group's channels out to all groups."""

    def __init__(self, groups: int, dim: int) -> None:
        super().__init__()
        self.groups, self.dim = groups, dim

    def forward(self, features: Tensor) -> Tensor:
        if self.groups == 1:
            return features
        dim = self.dim % features.dim()
        grouped: Tensor = features.unflatten(dim, (self.groups, -1))
        return grouped.transpose(dim, dim + 1).flatten(dim, dim + 1)
