"""Fits the widths of any `widths -> nn.Module` function to a budget."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from relgraph.common.errors import InputError, located
from relgraph.config.schema import MAX_WIDTH
from relgraph.config.tree import KEYS
from relgraph.fitting.budget import UNITS, in_words
from relgraph.fitting.fitter import SMALL_ROUNDS
from relgraph.fitting.searches import search
from relgraph.fitting.searches.goal import Problem, Widths
from relgraph.graphs.graph import GraphLike, as_graph
from relgraph.graphs.wiring import Wiring
from relgraph.models.cost import Cost, price, too_narrow
from relgraph.models.families import Factory, Select
from relgraph.models.layers import Layer
from relgraph.nn.factories import factory_layers, made, wire_fresh
from relgraph.nn.operators import Example, Operators


@dataclass(frozen=True)
class Match:
    """The outcome of `match`. Where both metrics are matched, `target` and `gap` are in FLOPs."""

    widths: tuple[int, ...]
    flops: int
    params: int
    dense_flops: int
    target: int
    gap: float
    build: Callable[[], nn.Module] = field(repr=False)
    """Makes a fresh wired model, with weights from torch's generator."""

    @cached_property
    def model(self) -> nn.Module:
        return self.build()


def match(
    factory: Callable[[list[int]], nn.Module],
    graph: GraphLike | None,
    baseline: Sequence[int] | nn.Module | int | str,
    *,
    example: Any = None,
    start: Sequence[int] | None = None,
    metric: str = "flops",
    method: str = "stepwise",
    tolerance: float = 0.02,
    multiple: int = 1,
    upper: bool = True,
    select: Select | None = None,
    keep_ends: bool = True,
    operators: Operators | None = None,
) -> Match:
    """Scale the widths until the factory's model, wired by the graph, costs what `baseline` does.

    `baseline` is the widths of a dense model, which are also the `start`; or any dense module, or
    a number such as "4.1G". `example` is the shape of one input, or arguments for a batch of one.
    """
    given = {"METRIC": metric, "METHOD": method, "TOLERANCE": tolerance, "MULTIPLE": multiple}
    metric, method, tolerance, multiple = (_checked(f"MATCH.{k}", v) for k, v in given.items())
    metrics = tuple(UNITS) if metric == "both" else (metric,)
    if not isinstance(baseline, nn.Module | int | float | str):
        widths = _checked("RGRAPH.DIM_LIST", baseline)
        start, baseline = widths if start is None else start, made(factory, widths)
    if start is None or not len(start):
        raise InputError("give the widths to begin from, as `start` or as the baseline")
    start = _checked("RGRAPH.DIM_LIST", start)
    how = Factory(factory, select, keep_ends, operators or {})
    wirings = [] if graph is None else [Wiring(as_graph(graph))]
    nodes, inputs = (
        wirings[0].graph.nodes if wirings else 0,
        _call_for(example, made(factory, start)),
    )

    if isinstance(baseline, nn.Module):
        dense = price(factory_layers(how, baseline, inputs, wired=False))
        budgets = {name: getattr(dense, name) for name in metrics}
    elif metric == "both":
        raise InputError("matching both metrics needs a baseline model, not one number")
    else:
        budgets = {metric: _checked("MATCH.TARGET", baseline)}
    if not all(budgets.values()):
        raise InputError("the baseline costs nothing")

    @cache
    def layers(units: Widths) -> tuple[Layer, ...]:
        model = made(factory, [count * multiple for count in units])
        return factory_layers(how, model, inputs, bool(wirings))

    def cost(units: Widths) -> Cost:
        return price(layers(units), wirings)

    problem = Problem(
        price=lambda units: tuple(getattr(cost(units), name) for name in metrics),
        budgets=tuple(budgets.values()),
        upper=upper,
        max_width=MAX_WIDTH // multiple,
        allows=lambda units: not too_narrow(layers(units), nodes),
    )
    units, _, met = search(
        problem,
        tuple(max(1, round(width / multiple)) for width in start),
        method=method,
        tolerance=tolerance,
        rounds=SMALL_ROUNDS,
        depths=[stage / max(1, len(start) - 1) for stage in range(len(start))],
    )
    widths, gap = tuple(count * multiple for count in units), problem.gaps(units)[0]
    if narrow := too_narrow(layers(units), nodes):
        raise InputError(
            f"at the widths {list(widths)}, {narrow.name} has {narrow.inputs} inputs and "
            f"{narrow.outputs} outputs, too few for {nodes} nodes; leave it dense with `select`"
        )
    if not met:
        raise InputError(
            f"cannot meet the budget of {in_words(budgets)}: the nearest widths are "
            f"{list(widths)} ({gap:+.2%}); raise `tolerance` ({tolerance:g}), or change the budget"
        )

    def build() -> nn.Module:
        return wire_fresh(how, factory(list(widths)), wirings, "auto")

    return Match(widths, *cost(units), problem.budgets[0], gap, build)


def _checked(key: str, value: object) -> Any:
    """As the config key of that meaning is."""
    with located(key.rpartition(".")[2].lower()):
        return KEYS[key].convert(value)


def _call_for(example: Any, model: nn.Module) -> Example:
    if example is None:
        first = next((m for m in model.modules() if list(m.parameters(recurse=False))), None)
        if not (isinstance(model, nn.Sequential) and isinstance(first, nn.Linear)):
            raise InputError("give the shape of one input, as in example=(3, 224, 224)")
        example = first.in_features
    if isinstance(example, Mapping):
        call = Example((), dict(example))
    else:
        items = tuple(example) if isinstance(example, tuple | list) else (example,)
        is_shape = all(isinstance(item, Integral) for item in items)
        call = Example((torch.zeros(1, *items),) if is_shape else items)
    tensors = [leaf for leaf in tree_leaves(call) if isinstance(leaf, Tensor)]
    if not tensors or tensors[0].shape[:1] != (1,):
        raise InputError(
            "the example must be a shape, or arguments with tensors for a batch of one"
        )
    return call
