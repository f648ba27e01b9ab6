"""What a model costs, without building it."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from relgraph.graphs.wiring import Wiring
from relgraph.models.families import Factory, plan_of
from relgraph.models.layers import Layer, list_layers
from relgraph.models.spec import ModelSpec


class Cost(NamedTuple):
    flops: int
    """Multiply-adds of live convolution and linear weights, for one image."""
    params: int
    """Live weights, biases, norm scales and norm shifts."""
    dense_flops: int
    """Multiply-adds with the dead weights counted too."""


@lru_cache(maxsize=2048)
def layers_of(spec: ModelSpec) -> tuple[Layer, ...]:
    """Cached, because fitting many graphs prices the same widths again and again."""
    if isinstance(plan := plan_of(spec), Factory):
        from relgraph.nn.factories import spec_layers

        return spec_layers(plan, spec)
    return tuple(list_layers(plan, spec.image))


def block_count(spec: ModelSpec) -> int:
    """How many graphs the model has room for."""
    return 1 + max((-1 if layer.block is None else layer.block) for layer in layers_of(spec))


def wiring_of(block: int, wirings: Sequence[Wiring]) -> Wiring:
    """`wirings` holds one for each block, or a single one for all."""
    return wirings[block % len(wirings)]  # At other widths, a factory may make more layers.


def price(layers: Iterable[Layer], wirings: Sequence[Wiring] = ()) -> Cost:
    flops = params = dense_flops = 0
    for layer in layers:
        live = layer.connections
        if layer.block is not None:
            live = wiring_of(layer.block, wirings).count(layer.inputs, layer.outputs)
        flops += live * layer.kernel_area * layer.positions
        params += live * layer.kernel_area + layer.other_params
        dense_flops += layer.connections * layer.kernel_area * layer.positions
    return Cost(flops, params, dense_flops)


def too_narrow(layers: Iterable[Layer], nodes: int) -> Layer | None:
    """The first wired layer in which some node would own no channel."""
    wired = (layer for layer in layers if layer.block is not None)
    return next((layer for layer in wired if min(layer.inputs, layer.outputs) < nodes), None)
