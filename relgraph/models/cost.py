"""What a model costs, without building it."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from relgraph.models.layers import Layer
from relgraph.models.structures import DENSE, Structure

Cost = Mapping[str, int]
"""By the names in `METRICS`."""


class Metric(NamedTuple):
    unit: str
    of_layer: Callable[[Layer, Structure], int]
    is_budget: bool = True


METRICS = {
    "flops": Metric("FLOPs", lambda x, structure: structure.flops(x) * x.positions),
    "params": Metric("parameters", lambda x, structure: structure.params(x) + x.other_params),
    "dense_flops": Metric("FLOPs", lambda x, s: s.dense_flops(x) * x.positions, is_budget=False),
    "acts": Metric("activations", lambda x, s: s.acts(x) * x.positions + x.other_acts),
}


class Measure(NamedTuple):
    """A cost that only the built model shows."""

    unit: str
    is_noisy: bool = False
    function: Callable[[Any, Any], object] | None = None
    """A user's, of the model and a batch of inputs."""

    @property
    def is_measured(self) -> bool:
        """On a device, so that it holds only for that one."""
        return self.is_noisy or self.function is None


MEASURES = {"latency": Measure("ns", is_noisy=True), "memory": Measure("bytes")}
BUDGET_METRICS = ChainMap[str, Any](
    {"both": None}, MEASURES, {name: m for name, m in METRICS.items() if m.is_budget}
).keys()
"""A view, so that it has later entries too."""


def count_cost(
    layers: Sequence[Layer], structure: Structure = DENSE, metrics: Iterable[str] = METRICS
) -> Cost:
    structures = [DENSE if layer.block is None else structure for layer in layers]
    cost = {name: sum(map(METRICS[name].of_layer, layers, structures)) for name in metrics}
    return per_token(cost, layers[0].tokens) if layers and layers[0].tokens > 1 else cost


def per_token(cost: Cost, tokens: int) -> Cost:
    return {name: value if name == "params" else value // tokens for name, value in cost.items()}


def misfit(layers: Iterable[Layer], structure: Structure) -> str | None:
    """Words for the first wirable layer whose channels do not suit the structure."""
    for x in layers:
        if x.block is not None and (reason := structure.misfit(x)):
            return f"the layer {x.name} has {x.inputs} inputs and {x.outputs} outputs, {reason}"
    return None
