"""Fits a config's model to its budget."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from relgraph.common.errors import InputError, located
from relgraph.config.loading import load_config
from relgraph.config.precedence import GRAPH_KEYS
from relgraph.config.schema import MAX_WIDTH, Config
from relgraph.config.shipped import find_config
from relgraph.config.tree import KEYS, updated
from relgraph.fitting.budget import Budget, budget_from_cost, in_words, own_budget
from relgraph.fitting.config_graphs import block_graphs, controlled
from relgraph.fitting.fitted import Fit, gaps, graph_name
from relgraph.fitting.searches import search
from relgraph.fitting.searches.goal import Problem, Widths
from relgraph.fitting.specs import data_spec, starting_spec, warn_of_idle_keys
from relgraph.graphs.graph import Graph, GraphLike, as_graph
from relgraph.graphs.wiring import Wiring
from relgraph.models.cost import Cost, block_count, layers_of, price, too_narrow
from relgraph.models.spec import ModelSpec

log = logging.getLogger(__name__)

SMALL_ROUNDS, LARGE_ROUNDS = 15, 9


def fit(config: Config, graph: GraphLike | None = None) -> Fit:
    """Scale the config's widths until its model meets the budget.

    A `graph` (relgraph's, networkx's, or an adjacency matrix) replaces the config's own.
    """
    fitter = Fitter(config)
    return fitter.fit() if graph is None else fitter.fit_graph(as_graph(graph))


class Fitter:
    """Fits one config's model to one budget, wired by any number of graphs in turn."""

    def __init__(self, config: Config, baseline_of: tuple[Path, ...] = ()) -> None:
        warn_of_idle_keys(config)
        self.config = config
        self.data = data_spec(config)
        self.start = starting_spec(config, self.data)
        self.blocks = block_count(replace(self.start, wired=True))
        self.budget = own_budget(config.match, self.start) or self._baseline_budget(baseline_of)

    def fit(self, graph_values: Mapping[str, Any] | None = None) -> Fit:
        """`graph_values` replace the config's `RGRAPH` keys, as a catalogue's row does."""
        config = self.config
        if graph_values is not None:
            config = updated(config, {"RGRAPH.ENABLED": True, **graph_values})
        graphs = block_graphs(config.rgraph, self.blocks) if config.rgraph.enabled else ()
        return self._fit(config, graphs)

    def fit_graph(self, graph: Graph) -> Fit:
        own_graph = {"RGRAPH.ENABLED": True, "RGRAPH.MESSAGE_TYPE": "file"}
        defaults = {name: KEYS[name].default for name in (*GRAPH_KEYS, "RGRAPH.NAME")}
        return self._fit(updated(self.config, defaults | own_graph), (graph,))

    def _baseline_budget(self, baseline_of: tuple[Path, ...]) -> Budget:
        match = self.config.match
        with located("MATCH.BASELINE"):
            path = find_config(match.baseline).resolve()
            if path in baseline_of:
                raise InputError(f"{path} is its own baseline; break the circle")
            baseline = Fitter(load_config(path), (*baseline_of, path)).fit()
        if baseline.data.image != self.data.image:
            sizes = ("x".join(map(str, data.image)) for data in (baseline.data, self.data))
            log.warning("MATCH.BASELINE is priced on %s images, and this model on %s", *sizes)
        return budget_from_cost(match, baseline.cost, match.baseline)

    def _fit(self, config: Config, graphs: tuple[Graph, ...]) -> Fit:
        control = config.rgraph.control if graphs else "none"
        graphs = controlled(graphs, control, config.rgraph.seed_graph)
        is_fitted = config.train.auto_match and control != "unfitted"
        start = replace(self.start, wired=bool(graphs))
        multiple = config.match.multiple if is_fitted else 1
        scales = _Scales(start, config.match.scale_stem, multiple)
        wirings = [Wiring(graph) for graph in graphs]
        nodes = graphs[0].nodes if graphs else 0

        @cache
        def cost(widths: Widths) -> Cost:
            return price(layers_of(scales.model(widths)), wirings)

        widths, method, met = scales.start, "none", True
        if is_fitted:
            problem = Problem(
                price=lambda widths: tuple(getattr(cost(widths), m) for m in self.budget.amounts),
                budgets=tuple(self.budget.amounts.values()),
                upper=config.rgraph.upper,
                max_width=MAX_WIDTH // multiple,
                allows=lambda widths: not too_narrow(layers_of(scales.model(widths)), nodes),
            )
            widths, method, met = search(
                problem,
                scales.start,
                method=config.match.method,
                tolerance=config.match.tolerance,
                rounds=LARGE_ROUNDS if start.large else SMALL_ROUNDS,
                depths=scales.depths,
            )
        model = scales.model(widths)
        result = Fit(config, self.data, start, model, self.budget, cost(widths), graphs, method)
        _judge(result, met, nodes)
        return result


class _Scales:
    """The numbers that a search moves: the stage widths, then the stem's if it scales too.

    They count in units of `multiple` channels.
    """

    def __init__(self, spec: ModelSpec, scale_stem: bool, multiple: int) -> None:
        self._spec, self._multiple = spec, multiple
        self._stages = stages = len(spec.widths)
        widths = spec.widths + (spec.stem,) * scale_stem
        self.start = tuple(max(1, round(width / multiple)) for width in widths)
        self.depths = [stage / max(1, stages - 1) for stage in range(stages)] + [0.0] * scale_stem

    def model(self, units: Widths) -> ModelSpec:
        widths = tuple(count * self._multiple for count in units)
        stem = widths[-1] if len(widths) > self._stages else self._spec.stem
        return _resized(self._spec, widths[: self._stages], stem)


@lru_cache(maxsize=4096)
def _resized(spec: ModelSpec, widths: Widths, stem: int) -> ModelSpec:
    return replace(spec, widths=widths, stem=stem)


def _judge(fit: Fit, met: bool, nodes: int) -> None:
    """Refuse a fit that misses its budget or cannot be wired; say if it took another method."""
    match = fit.given.match
    narrow = too_narrow(layers_of(fit.model), nodes)
    too_narrow_text = narrow and (
        f"at widths {list(fit.dim_list)}, the wired layer {narrow.name} has {narrow.inputs} "
        f"inputs and {narrow.outputs} outputs, too few for {nodes} nodes; use a wider stem "
        "(RGRAPH.DIM_FIRST), wider stages or a larger budget, or fewer nodes (RGRAPH.GROUP_NUM)"
    )
    if not met:
        raise InputError(_missed(fit) + (f". Also, {too_narrow_text}" if narrow else ""))
    if too_narrow_text:
        raise InputError(too_narrow_text)
    if fit.method == "tight" and match.method == "stepwise":
        log.warning(
            "%s %s at %s: stepwise missed MATCH.TOLERANCE (%g), so the fit went on with tight",
            *(graph_name(fit), fit.model.family, in_words(fit.budget.amounts), match.tolerance),
        )


def _missed(fit: Fit) -> str:
    match = fit.given.match
    nearest = in_words({metric: getattr(fit.cost, metric) for metric in fit.budget.amounts})
    misses = ", ".join(f"{gap:+.2%}" for gap in gaps(fit).values())
    remedies = ["change the budget", f"raise MATCH.TOLERANCE ({match.tolerance:g})"]
    if match.multiple > 1:
        remedies.append("lower MATCH.MULTIPLE")
    if not match.scale_stem:
        remedies.append("set MATCH.SCALE_STEM true")
    if match.metric == "both":
        remedies.append("match one metric only")
    else:
        remedies.append(f"set RGRAPH.UPPER {str(not fit.given.rgraph.upper).lower()}")
    cannot_tilt = match.metric == "both" and len(fit.dim_list) == 1
    return (
        f"cannot meet the budget of {in_words(fit.budget.amounts)}"
        + (", as a family with one width cannot tilt its stages" if cannot_tilt else "")
        + f": the nearest cost is {nearest} ({misses}), at widths {list(fit.dim_list)}; "
        + f"{', '.join(remedies[:-1])} or {remedies[-1]}"
    )
