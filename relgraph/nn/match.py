"""Fits the widths of any `widths -> nn.Module` function to a budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from torch import nn

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, located
from relgraph.config.schema import MatchConfig
from relgraph.config.tree import KEYS
from relgraph.fitting.budget import in_words, metrics_of
from relgraph.fitting.fitter import fit_widths
from relgraph.fitting.searches.goal import Widths
from relgraph.graphs.graph import GraphLike, as_graph
from relgraph.models.cost import count_cost, too_narrow
from relgraph.models.families import Factory, Select
from relgraph.models.layers import Layer
from relgraph.models.structures import wired_by
from relgraph.nn.calls import example_for
from relgraph.nn.factories import factory_layers, made, settled, with_structure
from relgraph.nn.operators import Operators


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


@public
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
    if isinstance(factory, nn.Module):
        raise InputError("factory must be a function from widths to a module, not a module")
    given = {"METRIC": metric, "METHOD": method, "TOLERANCE": tolerance, "MULTIPLE": multiple}
    options = MatchConfig(**{k.lower(): _checked(f"MATCH.{k}", v) for k, v in given.items()})
    if not isinstance(baseline, nn.Module | int | float | str):
        widths = _checked("RGRAPH.DIM_LIST", baseline)
        start, baseline = widths if start is None else start, made(factory, widths)
    if start is None or not len(start):
        raise InputError("give the widths to begin from, as `start` or as the baseline")
    start = _checked("RGRAPH.DIM_LIST", start)
    how = Factory(factory, select, keep_ends, operators or {})
    structure = wired_by([] if graph is None else [as_graph(graph)])
    inputs = example_for(made(factory, start), example)

    if isinstance(baseline, nn.Module):
        dense = factory_layers(how, baseline, inputs, wired=False)
        budgets = count_cost(dense, metrics=metrics_of(options.metric))
    elif options.metric == "both":
        raise InputError("matching both metrics needs a baseline model, not one number")
    else:
        budgets = {options.metric: _checked("MATCH.TARGET", baseline)}
    if not all(budgets.values()):
        raise InputError("the baseline costs nothing")

    @cache
    def layers(widths: Widths) -> tuple[Layer, ...]:
        return factory_layers(how, made(factory, widths), inputs, graph is not None)

    widths, _, met = fit_widths(layers, tuple(start), structure, budgets, options, upper=upper)
    cost, (name, target) = count_cost(layers(widths), structure), next(iter(budgets.items()))
    gap = (cost[name] - target) / target
    if narrow := too_narrow(layers(widths), structure):
        raise InputError(
            f"at the widths {list(widths)}, {narrow.name} has {narrow.inputs} inputs and "
            f"{narrow.outputs} outputs, too few for {structure.min_channels} nodes; leave it dense "
            "with `select`"
        )
    if not met:
        raise InputError(
            f"cannot meet the budget of {in_words(budgets)}: the nearest widths are {list(widths)} "
            f"({gap:+.2%}); raise `tolerance` ({options.tolerance:g}), or change the budget"
        )

    def build() -> nn.Module:
        return with_structure(how, settled(factory(list(widths)), inputs), structure, "auto")

    return Match(widths, cost["flops"], cost["params"], cost["dense_flops"], target, gap, build)


def _checked(key: str, value: object) -> Any:
    """As the config key of that meaning is."""
    with located(key.rpartition(".")[2].lower()):
        return KEYS[key].convert(value)
