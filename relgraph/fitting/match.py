"""Fits the widths of any `widths -> nn.Module` function to a budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from torch import nn

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, located
from relgraph.config.schema import MatchConfig
from relgraph.config.tree import KEYS
from relgraph.fitting.build import check_cost
from relgraph.fitting.fitted import in_words, metrics_of
from relgraph.fitting.searches import Widths
from relgraph.fitting.widths import WidthSearch
from relgraph.graphs.graph import GraphLike
from relgraph.models.cost import MEASURES, count_cost, misfit
from relgraph.models.spec import Factory, Select
from relgraph.models.structures import DENSE, Layer
from relgraph.nn.attention import open_attention
from relgraph.nn.calls import example_for
from relgraph.nn.counting import Operators
from relgraph.nn.factories import factory_layers, made, settled, with_structure
from relgraph.nn.rewiring import fresh_seed, structure_for
from relgraph.nn.structured import Position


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
    acts: int = 0

    @cached_property
    def model(self) -> nn.Module:
        return self.build()


@public
def match(
    factory: Callable[[list[int]], nn.Module],
    graph: GraphLike | str | None,
    baseline: Sequence[int] | nn.Module | int | str,
    *,
    example: Any = None,
    start: Sequence[int] | None = None,
    metric: str = "flops",
    method: str = "stepwise",
    tolerance: float = 0.02,
    multiple: int | Sequence[int] = 1,
    upper: bool = True,
    select: Select | None = None,
    keep_ends: bool = True,
    operators: Operators | None = None,
    attention: bool = False,
) -> Match:
    """Scale the widths until the factory's model, wired by the graph, costs what `baseline` does.

    `baseline` is the widths of a dense model, which are also the `start`; or any dense module, or
    a number such as "4.1G". `example` is the shape of one input, or arguments for a batch of one.
    `graph` may also name a structure, and `multiple` may be one for each width.
    """
    if isinstance(factory, nn.Module):
        raise InputError("factory must be a function from widths to a module, not a module")
    given = {"METRIC": metric, "METHOD": method, "TOLERANCE": tolerance}
    options = MatchConfig(**{k.lower(): _checked(f"MATCH.{k}", v) for k, v in given.items()})
    if options.metric in MEASURES:
        raise InputError(f"match counts; for {metric}, use register_model and MATCH.METRIC")
    if not isinstance(baseline, nn.Module | int | float | str):
        widths = _checked("RGRAPH.DIM_LIST", baseline)
        start, baseline = widths if start is None else start, made(factory, widths)
    if start is None or not len(start):
        raise InputError("give the widths to begin from, as `start` or as the baseline")
    start = _checked("RGRAPH.DIM_LIST", start)
    each = multiple if isinstance(multiple, Sequence) else [multiple] * len(start)
    multiples = tuple(_checked("MATCH.MULTIPLE", own) for own in each)
    if len(multiples) != len(start):
        raise InputError(f"multiple must be one number, or one for each of the {len(start)} widths")
    how, structure = Factory(factory, select, keep_ends, operators or {}), structure_for(graph)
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

    def opened(model: nn.Module) -> nn.Module:
        if attention:
            open_attention(model)
        return model

    @cache
    def layers(widths: Widths) -> tuple[Layer, ...]:
        return factory_layers(how, opened(made(factory, widths)), inputs, structure is not DENSE)

    search = WidthSearch(layers, tuple(start), multiples, structure, options, upper)
    widths, _, met = search.counted(budgets)
    cost, (name, target) = count_cost(layers(widths), structure), next(iter(budgets.items()))
    gap = (cost[name] - target) / target
    if reason := misfit(layers(widths), structure):
        raise InputError(f"at the widths {list(widths)}, {reason}; leave it dense with `select`")
    if not met:
        raise InputError(
            f"cannot meet the budget of {in_words(budgets)}: the nearest widths are {list(widths)} "
            f"({gap:+.2%}); raise `tolerance` ({options.tolerance:g}), or change the budget"
        )

    def build() -> nn.Module:
        dense = opened(settled(factory(list(widths)), inputs))
        return with_structure(how, dense, structure, Position(0, 0, fresh_seed(structure)))

    if isinstance(graph, str):
        with torch.random.fork_rng(devices=[]):
            check_cost(build(), inputs.args or inputs.kwargs, cost, operators)
    counts = cost["flops"], cost["params"], cost["dense_flops"]
    return Match(widths, *counts, target, gap, build, cost["acts"])


def _checked(key: str, value: object) -> Any:
    """As the config key of that meaning is."""
    with located(key.rpartition(".")[2].lower()):
        return KEYS[key].convert(value)
