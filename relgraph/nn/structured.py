"""This module makes the layer that each structure puts in place of a dense one.

It also moves the weights of the two structures that change in training, SET and RigL.
"""

import copy
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import singledispatch
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from relgraph.common.arguments import public
from relgraph.common.errors import InputError
from relgraph.common.seeding import keyed_generator, keyed_seed
from relgraph.graphs.graph import Graph, Wiring
from relgraph.models.structures import (
    Layer,
    RandomMask,
    Relational,
    Sparse,
    Structure,
    TwoFactors,
    UsersStructure,
    moving_share,
)
from relgraph.nn.factored import DenseLayer, Factored, TwoFactorLayer, gain_of
from relgraph.nn.layout import Window
from relgraph.nn.wired import MaskedConv, WiredConv, WiredLayer, WiredLinear

_COMPLETE = Wiring(Graph(np.ones((2, 2))))


class Position(NamedTuple):
    """A position gives a layer's place in its model, and the options for building the model."""

    block: int
    number: int  # This counts the model's wirable layers.
    seed: int = 0
    backend: str = "auto"
    rescale: bool = True  # Enlarge the weights that a mask keeps, to keep the outputs' variance.

    @property
    def layer_seed(self) -> int:
        return keyed_seed(self.seed, "structure", self.number)


@singledispatch
def structured(structure: Structure, dense: DenseLayer, at: Position) -> nn.Module:
    """Return the layer that takes the place of `dense` under this structure.

    A mask keeps the values of the live weights. Factors are drawn anew, and are scaled to give
    outputs of the same variance.
    """
    return dense


@structured.register
def _relational(structure: Relational, dense: DenseLayer, at: Position) -> WiredLayer:
    return _wired_like(dense, structure.wiring(at.block), at.backend, at.rescale)


@structured.register
def _random_mask(structure: RandomMask, dense: DenseLayer, at: Position) -> WiredLayer:
    layer = _relational(structure, dense, at)
    seed = keyed_seed(structure.seed, "mask", at.number)
    layer.keep_only(_random_places(layer.dense_size, layer.live.numel(), seed), layer.live)
    layer.graph_digest ^= layer.graph_digest.new_tensor(list(seed.to_bytes(8)))
    return layer


@structured.register
def _sparse(structure: Sparse, dense: DenseLayer, at: Position) -> WiredLayer:
    count = structure.flops(sizes_of(dense))
    layer = _masked(dense, _random_places(dense.weight.numel(), count, at.layer_seed), at)
    layer.growth = structure.growth
    return layer


@structured.register
def _two_factors(structure: TwoFactors, dense: DenseLayer, at: Position) -> Factored:
    inner = structure.inner(sizes_of(dense))
    layer = TwoFactorLayer(dense, inner, structure.multiple, at.layer_seed, at.backend)
    return _matched_to(dense, layer)


@structured.register
def _users(structure: UsersStructure, dense: DenseLayer, at: Position) -> nn.Module:
    result = users_layer(structure, dense, at.layer_seed)
    if isinstance(result, Tensor):
        places, planned = result.flatten().nonzero().flatten(), structure.flops(sizes_of(dense))
        if len(places) != planned:
            raise InputError(
                f"the structure's mask keeps {len(places):,} weights of {dense}, but its cost "
                f"is {planned:,}; it must keep that many with every seed"
            )
        return _masked(dense, places, at)
    with _reporting_errors(dense):
        return _matched_to(dense, Factored(dense, result))


def users_layer(structure: UsersStructure, dense: DenseLayer, seed: int) -> nn.Module | Tensor:
    unbiased = copy.deepcopy(dense).cpu()
    unbiased.register_parameter("bias", None)
    with torch.random.fork_rng(devices=[]), _reporting_errors(dense):
        torch.default_generator.manual_seed(seed)
        result = structure.make(unbiased, structure.value)
    is_mask = isinstance(result, Tensor) and result.shape == unbiased.weight.shape
    if not (is_mask or isinstance(result, nn.Module)):
        raise InputError("the structure's layer must be a module, or a mask of the weight's shape")
    return cast(nn.Module | Tensor, result)


def gives_a_mask(structure: UsersStructure, layer: Layer) -> bool:
    with torch.random.fork_rng(devices=[]):
        dense = dense_layer(layer.kind, layer.inputs, layer.outputs)
    return isinstance(users_layer(structure, dense, 0), Tensor)


def dense_layer(kind: str, inputs: int, outputs: int) -> DenseLayer:
    """Return a new dense layer of a kind such as `linear` or `conv 3x3`."""
    kernel = tuple(int(size) for size in re.findall(r"\d+", kind))
    if not kernel:
        return nn.Linear(inputs, outputs, bias=False)
    conv: Any = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(kernel) - 1]
    return cast(DenseLayer, conv(inputs, outputs, kernel, bias=False))


@contextmanager
def _reporting_errors(dense: DenseLayer) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the structure's layer fails for {dense}: {error}") from error


def _random_places(size: int, count: int, seed: int) -> Tensor:
    return torch.from_numpy(np.sort(np.random.default_rng(seed).choice(size, count, replace=False)))


def _masked(dense: DenseLayer, places: Tensor, at: Position) -> WiredLayer:
    layer, weights = _wired_like(dense, _COMPLETE, "masked", False), dense.weight.flatten()
    scale = math.sqrt(len(weights) / max(1, len(places))) if at.rescale else 1
    layer.keep_only(places, weights[places] * scale)
    return layer


def _matched_to(dense: DenseLayer, layer: Factored) -> Factored:
    layer.set_gain(gain_of(dense.weight))
    layer.factors.to(dense.weight).requires_grad_(dense.weight.requires_grad)
    return layer.train(dense.training)


def _wired_like(dense: DenseLayer, wiring: Wiring, backend: str, rescale: bool) -> WiredLayer:
    """Return a wired copy of `dense`. One on the `meta` device gives zero weights on the CPU."""
    weight, has_bias = dense.weight, dense.bias is not None
    sizes = weight.shape[1], weight.shape[0]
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


def sizes_of(layer: DenseLayer, name: str = "", block: int = 0, positions: int = 1) -> Layer:
    outputs, inputs, *kernel = layer.weight.shape
    kind = f"conv {'x'.join(map(str, kernel))}" if kernel else "linear"
    return Layer(name, kind, inputs, outputs, block, inputs * outputs, math.prod(kernel), positions)


def moving_layers(model: nn.Module) -> list[WiredLayer]:
    return [m for m in model.modules() if isinstance(m, WiredLayer) and m.growth]


@public
def regrowing(
    model: nn.Module, optimizer: torch.optim.Optimizer, step: int, steps: int
) -> AbstractContextManager[None]:
    """Enclose one step of your own training loop, so that `set` and `rigl` weights move.

    Args:
        model: A model that was wired by `set:DENSITY` or `rigl:DENSITY`.
        optimizer: The model's optimiser. Its state starts from zero for each new weight.
        step: The number of this step, from 1.
        steps: The number of steps in the whole training.

    Returns:
        A context manager for the forward pass, the backward pass and the optimiser's step.
        In distributed training, every rank must enter it.
    """
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()

    def total(gradient: Tensor) -> Tensor:
        if is_distributed:
            torch.distributed.all_reduce(gradient)
        return gradient

    share = moving_share(step, steps)
    return moving(moving_layers(model), optimizer.state, step, share, 0, total)


@contextmanager
def moving(
    layers: list[WiredLayer],
    optimizer_state: Mapping[Tensor, dict[str, Tensor]],
    step: int,
    share: float,
    seed: int,
    total: Callable[[Tensor], Tensor],
    copies: Sequence[nn.Module] = (),
) -> Iterator[None]:
    """Enclose a training step, after which this `share` of each layer's weights moves.

    `total` sums a gradient over the ranks. `copies` of the model, such as an EMA, move with it.
    """
    layers = layers if share else []
    for layer in layers:
        if layer.growth == "gradient":
            layer.probe = layer.live.new_zeros(layer.dense_size, requires_grad=True)
    try:
        yield
        for number, layer in enumerate(layers):
            if not layer.live.requires_grad:
                continue
            if layer.probe is None:
                draws = keyed_generator(seed, "growth", step, number).random(layer.dense_size)
                scores = torch.from_numpy(draws).to(layer.live.device, torch.float32)
            elif layer.probe.grad is None:  # The layer took no part.
                continue
            else:
                scores = total(layer.probe.grad).abs().nan_to_num(0)
            copied = [moving_layers(copy)[number] for copy in copies]
            _move([layer, *copied], optimizer_state.get(layer.live, {}), scores, share)
    finally:
        for layer in layers:
            layer.probe = None


@torch.no_grad()
def _move(layers: list[WiredLayer], state: dict[str, Tensor], scores: Tensor, share: float) -> None:
    """Drop the smallest weights, and grow as many from zero where the `scores` are highest.

    All is done in place, as a CUDA graph needs. Stable sorts break ties alike on all ranks.
    """
    live, connections = layers[0].live, layers[0].connections
    assert connections is not None
    count = min(round(share * len(live)), len(scores) - len(live))
    dropped = live.abs().argsort(stable=True)[:count]
    grown = scores.index_fill(0, connections, -1).argsort(descending=True, stable=True)[:count]
    places, order = connections.index_copy(0, dropped, grown).sort()
    moments = [v for v in state.values() if isinstance(v, Tensor) and v.shape == live.shape]
    for values in (*(layer.live for layer in layers), *moments):
        values.copy_(values.index_fill(0, dropped, 0)[order])
    for layer in layers:
        layer.get_buffer("connections").copy_(places)
