"""The layer that each structure puts in place of a dense one."""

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
from relgraph.nn.factored import Chained, DenseLayer, Factored, gain_of
from relgraph.nn.layout import Window
from relgraph.nn.wired import MaskedConv, WiredConv, WiredLayer, WiredLinear

_COMPLETE = Wiring(Graph(np.ones((2, 2))))


class Position(NamedTuple):
    """A layer's place in its model, and how that is built."""

    block: int
    number: int
    """Among the model's wirable layers."""
    seed: int = 0
    backend: str = "auto"
    rescale: bool = True
    """Whether the weights that a mask keeps are enlarged, so that outputs keep their variance."""

    @property
    def own_seed(self) -> int:
        return keyed_seed(self.seed, "structure", self.number)


@singledispatch
def structured(structure: Structure, dense: DenseLayer, at: Position) -> nn.Module:
    """A mask keeps `dense`'s weights. Factors are drawn anew, with the variance of its outputs."""
    return dense


@structured.register
def _relational(structure: Relational, dense: DenseLayer, at: Position) -> WiredLayer:
    return wired_like(dense, structure.wiring(at.block), at.backend, at.rescale)


@structured.register
def _control(structure: RandomMask, dense: DenseLayer, at: Position) -> WiredLayer:
    layer, seed = _relational(structure, dense, at), keyed_seed(structure.seed, "mask", at.number)
    layer.keep_only(_random_places(layer.dense_size, layer.live.numel(), seed), layer.live)
    layer.graph_digest ^= layer.graph_digest.new_tensor(list(seed.to_bytes(8)))
    return layer


@structured.register
def _sparse(structure: Sparse, dense: DenseLayer, at: Position) -> WiredLayer:
    count = structure.flops(sizes_of(dense))
    layer = _masked(dense, _random_places(dense.weight.numel(), count, at.own_seed), at)
    layer.growth = structure.growth
    return layer


@structured.register
def _two_factors(structure: TwoFactors, dense: DenseLayer, at: Position) -> Factored:
    inner = structure.inner(sizes_of(dense))
    return _like(dense, Chained(dense, inner, structure.groups, at.own_seed, at.backend))


@structured.register
def _users(structure: UsersStructure, dense: DenseLayer, at: Position) -> nn.Module:
    made = users_layer(structure, dense, at.own_seed)
    if isinstance(made, Tensor):
        places, planned = made.flatten().nonzero().flatten(), structure.flops(sizes_of(dense))
        if len(places) != planned:
            raise InputError(
                f"the structure's mask keeps {len(places):,} weights of {dense}, but its cost "
                f"is {planned:,}; it must keep that many with every seed"
            )
        return _masked(dense, places, at)
    with _blamed_for(dense):
        return _like(dense, Factored(dense, made))


def users_layer(structure: UsersStructure, dense: DenseLayer, seed: int) -> nn.Module | Tensor:
    bare = copy.deepcopy(dense).cpu()
    bare.register_parameter("bias", None)
    with torch.random.fork_rng(devices=[]), _blamed_for(dense):
        torch.default_generator.manual_seed(seed)
        made = structure.make(bare, structure.value)
    if isinstance(made, nn.Module) or (
        isinstance(made, Tensor) and made.shape == bare.weight.shape
    ):
        return made
    raise InputError("the structure's layer must be a module, or a mask of the weight's shape")


def gives_a_mask(structure: UsersStructure, layer: Layer) -> bool:
    with torch.random.fork_rng(devices=[]):
        dense = dense_layer(layer.kind, layer.inputs, layer.outputs)
    return isinstance(users_layer(structure, dense, 0), Tensor)


def dense_layer(kind: str, inputs: int, outputs: int) -> DenseLayer:
    """Of a kind such as `conv 3x3`."""
    kernel = tuple(int(size) for size in re.findall(r"\d+", kind))
    make: Any = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(kernel)]
    return cast(DenseLayer, make(inputs, outputs, *([kernel] if kernel else []), bias=False))


@contextmanager
def _blamed_for(dense: DenseLayer) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the structure's layer fails for {dense}: {error}") from error


def _random_places(size: int, count: int, seed: int) -> Tensor:
    return torch.from_numpy(np.sort(np.random.default_rng(seed).choice(size, count, replace=False)))


def _masked(dense: DenseLayer, places: Tensor, at: Position) -> WiredLayer:
    layer, weights = wired_like(dense, _COMPLETE, "masked", False), dense.weight.flatten()
    scale = math.sqrt(len(weights) / max(1, len(places))) if at.rescale else 1
    layer.keep_only(places, weights[places] * scale)
    return layer


def _like(dense: DenseLayer, layer: Factored) -> Factored:
    layer.set_gain(gain_of(dense.weight))
    layer.factors.to(dense.weight).requires_grad_(dense.weight.requires_grad)
    return layer.train(dense.training)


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


def sizes_of(layer: DenseLayer, name: str = "", block: int = 0, positions: int = 1) -> Layer:
    (inputs, outputs), kernel = channels_of(layer), layer.weight.shape[2:]
    kind = f"conv {'x'.join(map(str, kernel))}" if kernel else "linear"
    return Layer(name, kind, inputs, outputs, block, inputs * outputs, math.prod(kernel), positions)


def moving_layers(model: nn.Module) -> list[WiredLayer]:
    return [m for m in model.modules() if isinstance(m, WiredLayer) and m.growth]


@public
def regrowing(
    model: nn.Module, optimizer: torch.optim.Optimizer, step: int, steps: int
) -> AbstractContextManager[None]:
    """Encloses one training step of your own loop, so that `set` and `rigl` weights move.

    `step` counts from 1 to `steps`. Ranks must all call it.
    """
    ranks = torch.distributed.is_available() and torch.distributed.is_initialized()

    def total(gradient: Tensor) -> Tensor:
        if ranks:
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
    """`total` sums over the ranks. The layers of the `copies` move as the model's do."""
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
            twins = [moving_layers(copy)[number] for copy in copies]
            _move([layer, *twins], optimizer_state.get(layer.live, {}), scores, share)
    finally:
        for layer in layers:
            layer.probe = None


@torch.no_grad()
def _move(layers: list[WiredLayer], state: dict[str, Tensor], scores: Tensor, share: float) -> None:
    """The smallest weights go to the free places of the highest scores, and start from zero.

    All is done in place, as a CUDA graph needs. Stable sorts break ties alike on all ranks.
    """
    live, connections = layers[0].live, layers[0].connections
    assert connections is not None
    count = min(round(share * len(live)), len(scores) - len(live))
    leaving = live.abs().argsort(stable=True)[:count]
    arriving = scores.index_fill(0, connections, -1).argsort(descending=True, stable=True)[:count]
    places, order = connections.index_copy(0, leaving, arriving).sort()
    moments = [v for v in state.values() if isinstance(v, Tensor) and v.shape == live.shape]
    for values in (*(layer.live for layer in layers), *moments):
        values.copy_(values.index_fill(0, leaving, 0)[order])
    for layer in layers:
        layer.get_buffer("connections").copy_(places)
