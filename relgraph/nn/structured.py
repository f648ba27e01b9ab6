"""The layer that each structure puts in place of a dense one."""

import math
from functools import singledispatch
from typing import NamedTuple, cast

import torch
from torch import nn

from relgraph.common.seeding import keyed_seed
from relgraph.graphs.wiring import Wiring
from relgraph.models.structures import RandomMask, Relational, Structure
from relgraph.nn.layout import Window
from relgraph.nn.wired import MaskedConv, WiredConv, WiredLayer, WiredLinear

DenseLayer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d


class Position(NamedTuple):
    block: int
    number: int
    """Among the model's wirable layers."""


@singledispatch
def structured(structure: Structure, dense: DenseLayer, at: Position, backend: str) -> nn.Module:
    """It starts from `dense`'s weights, and keeps the variance of a fresh layer's outputs."""
    return dense


@structured.register
def _relational(structure: Relational, dense: DenseLayer, at: Position, backend: str) -> WiredLayer:
    return wired_like(dense, structure.wiring(at.block), backend, rescale=True)


@structured.register
def _mask(structure: RandomMask, dense: DenseLayer, at: Position, backend: str) -> WiredLayer:
    layer = _relational(structure, dense, at, backend)
    layer.scatter_at_random(keyed_seed(structure.seed, "mask", at.number))
    return layer


def wired_like(dense: DenseLayer, wiring: Wiring, backend: str, rescale: bool) -> WiredLayer:
    """A layer on the `meta` device gives one on the CPU, whose weights are zero."""
    sizes, weight, has_bias = channels_of(dense), dense.weight, dense.bias is not None
    layer: WiredLayer
    if isinstance(dense, nn.Linear):
        layer = WiredLinear(*sizes, wiring, has_bias, backend)
    elif weight.dim() == 4 and dense.padding_mode == "zeros" and not isinstance(dense.padding, str):
        pairs = dense.kernel_size, dense.stride, dense.padding, dense.dilation
        layer = WiredConv(*sizes, Window(*((a, b) for a, b in pairs)), wiring, has_bias, backend)
    else:
        layer = MaskedConv(dense, wiring)
    if weight.is_meta:
        return layer
    live = weight.detach()[torch.from_numpy(wiring.mask(*sizes)).to(weight.device)]
    scale = math.sqrt(weight.numel() / live.numel()) if rescale else 1
    layer.live = nn.Parameter(live * scale, weight.requires_grad)
    layer.bias = cast(nn.Parameter | None, dense.bias)
    return layer.to(weight.device).train(dense.training)


def channels_of(layer: DenseLayer) -> tuple[int, int]:
    return layer.weight.shape[1], layer.weight.shape[0]
