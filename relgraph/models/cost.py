"""What a model costs, without building it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from relgraph.common.torch_hooks import TORCH_HOOKS
from relgraph.models.families import FAMILIES, Factory, plan_of
from relgraph.models.layers import Layer, list_layers
from relgraph.models.spec import ModelSpec
from relgraph.models.structures import DENSE, Structure

Cost = Mapping[str, int]
"""By the names in `METRICS`."""


class Metric(NamedTuple):
    unit: str
    of_layer: Callable[[Layer, int], int]
    """Given the number of its live weights."""
    is_budget: bool = True


METRICS = {
    "flops": Metric("FLOPs", lambda layer, live: live * layer.positions),
    "params": Metric("parameters", lambda layer, live: live + layer.other_params),
    "dense_flops": Metric("FLOPs", lambda layer, _: layer.dense_weights * layer.positions, False),
}
BUDGET_METRICS = tuple(name for name, metric in METRICS.items() if metric.is_budget)


def count_cost(
    layers: Sequence[Layer], structure: Structure = DENSE, metrics: Iterable[str] = METRICS
) -> Cost:
    live = [x.dense_weights if x.block is None else structure.weights(x) for x in layers]
    return {name: sum(map(METRICS[name].of_layer, layers, live)) for name in metrics}


@lru_cache(maxsize=2048)
def layers_of(spec: ModelSpec) -> tuple[Layer, ...]:
    """Cached, because fitting many graphs counts the same widths again and again."""
    if isinstance(plan := plan_of(spec), Factory):
        return tuple(TORCH_HOOKS["spec_layers"](plan, spec))
    return tuple(list_layers(plan, spec.image))


def forget_users_layers(family: str) -> None:
    """A notebook's cell can redefine a class that a registered factory uses."""
    if FAMILIES[family].is_users:
        layers_of.cache_clear()


def block_count(spec: ModelSpec) -> int:
    """How many graphs the model has room for."""
    return 1 + max((-1 if layer.block is None else layer.block) for layer in layers_of(spec))


def too_narrow(layers: Iterable[Layer], structure: Structure) -> Layer | None:
    """The first wirable layer that has too few channels for the structure."""
    wirable, fewest = (x for x in layers if x.block is not None), structure.min_channels
    return next((layer for layer in wirable if min(layer.inputs, layer.outputs) < fewest), None)
